//! Hides from libyaml the three things that kubectl's port of it reads differently.
//!
//! Each is swapped for one of Unicode's noncharacters, which are meant for such use, and comes back in its scalar.

/// In `\'`, which only kubectl takes for an escape.
const BACKSLASH: char = '\u{fdd0}';
/// In `[a:, b]`, where kubectl takes it for part of the word.
const COLON: char = '\u{fdd1}';
/// In `[!tag, b]`, on which the parser would panic.
const BANG: char = '\u{fdd2}';

pub(super) fn mask(text: &str) -> Result<String, String> {
    if text.contains([BACKSLASH, COLON, BANG]) {
        return Err("it has a noncharacter from U+FDD0 to U+FDD2".into());
    }
    let mut masked = String::with_capacity(text.len());
    for word in text.split_inclusive([' ', '\t', '\n']) {
        // A comma is part of a tag such as `!<tag:yaml.org,2002:str>`.
        let is_verbatim = word.matches('!').count() == 1 && word.contains("!<") && !word.contains(">,");
        let last_comma = word.rfind(',').filter(|_| !is_verbatim);
        let (mut letters, mut before, mut escapes) = (word.char_indices().peekable(), ' ', false);
        while let Some((at, letter)) = letters.next() {
            escapes = letter == '\\' && !escapes;
            masked.push(match (letter, letters.peek().map(|(_, after)| after)) {
                ('\\', Some('\'')) if escapes => BACKSLASH,
                (':', Some(',' | ']' | '}')) if !" \"'[]{},".contains(before) => COLON,
                ('!', _) if Some(at) < last_comma => BANG,
                _ => letter,
            });
            before = letter;
        }
    }
    Ok(masked)
}

/// Whether an unquoted scalar was a tag with a comma after it.
pub(super) fn is_masked_tag(scalar: &str) -> bool {
    scalar.starts_with(BANG)
}

pub(super) fn unmask(scalar: &str, has_escapes: bool) -> String {
    let unmasked = |letter| match letter {
        BACKSLASH => (!has_escapes).then_some('\\'),
        COLON => Some(':'),
        BANG => Some('!'),
        _ => Some(letter),
    };
    scalar.chars().filter_map(unmasked).collect()
}
