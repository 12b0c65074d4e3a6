//! Cuts a byte stream into lines.

use std::borrow::Cow;

/// A longer line comes out in pieces, so that memory stays bounded.
const LONGEST_LINE: usize = 64 * 1024;

#[derive(Default)]
pub(super) struct Lines {
    partial: Vec<u8>,
    /// A line has just ended without a newline, so a newline next would not be an empty line.
    cut: bool,
}

impl Lines {
    /// A carriage return ends a line too, so that a progress bar shows and counts as progress.
    /// Each line is added to `out` with a newline.
    pub(super) fn feed(&mut self, mut bytes: &[u8], out: &mut Vec<u8>) {
        while !bytes.is_empty() {
            bytes = self.pass_whole_lines(bytes, out);
            let room = LONGEST_LINE - self.partial.len();
            let end = memchr::memchr2(b'\n', b'\r', bytes.get(..room).unwrap_or(bytes));
            let (text, rest) = bytes.split_at(end.unwrap_or(bytes.len().min(room)));
            let newline = end.is_some() && rest.first() == Some(&b'\n');
            bytes = rest.get(usize::from(end.is_some())..).unwrap_or_default();

            if end.is_none() {
                self.partial.extend_from_slice(text);
                if self.partial.len() == LONGEST_LINE {
                    self.emit_whole_characters(out);
                }
                continue;
            }
            if !self.partial.is_empty() {
                self.partial.extend_from_slice(text);
                self.finish(out);
            } else if !text.is_empty() || (newline && !self.cut) {
                emit(text, out);
            }
            self.cut = !newline;
        }
    }

    /// Most output needs no change, and is copied in one piece. Gives the rest.
    fn pass_whole_lines<'a>(&self, bytes: &'a [u8], out: &mut Vec<u8>) -> &'a [u8] {
        if self.cut || !self.partial.is_empty() {
            return bytes;
        }
        let near = bytes.get(..LONGEST_LINE).unwrap_or(bytes);
        let (plain, _) = near.split_at(memchr::memchr(b'\r', near).unwrap_or(near.len()));
        let (whole, rest) = bytes.split_at(memchr::memrchr(b'\n', plain).map_or(0, |last| last + 1));
        out.extend_from_slice(whole);
        rest
    }

    pub(super) fn unfinished(&self) -> &[u8] {
        &self.partial
    }

    /// Prints the line that a process died in.
    pub(super) fn finish(&mut self, out: &mut Vec<u8>) {
        if !self.partial.is_empty() {
            emit(&self.partial, out);
            self.partial.clear();
            self.cut = true;
        }
    }

    fn emit_whole_characters(&mut self, out: &mut Vec<u8>) {
        let last_start = self.partial.iter().rev().take(4).position(|byte| byte & 0xc0 == 0xc0);
        let carried = self.partial.split_off(self.partial.len() - last_start.map_or(0, |back| back + 1));
        self.finish(out);
        self.partial.extend(carried);
    }
}

fn emit(line: &[u8], out: &mut Vec<u8>) {
    out.extend_from_slice(line);
    out.push(b'\n');
}

/// The lines of what [`Lines`] has put out, each with its newline.
pub(super) fn each(lines: &[u8]) -> impl Iterator<Item = &[u8]> {
    let mut start = 0;
    memchr::memchr_iter(b'\n', lines)
        .filter_map(move |end| lines.get(std::mem::replace(&mut start, end + 1)..=end))
}

/// Drops a terminal's control sequences, which end at their first letter.
pub(crate) fn without_colours(line: Cow<str>) -> Cow<str> {
    let Some((first, rest)) = line.split_once("\x1b[") else { return line };
    let after_sequence =
        |part| str::split_once(part, |c: char| c.is_ascii_alphabetic()).map(|(_, rest)| rest);
    [first].into_iter().chain(rest.split("\x1b[").filter_map(after_sequence)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn split<'a>(chunks: impl IntoIterator<Item = &'a [u8]>) -> Vec<Vec<u8>> {
        let (mut lines, mut out) = (Lines::default(), Vec::new());
        chunks.into_iter().for_each(|chunk| lines.feed(chunk, &mut out));
        lines.finish(&mut out);
        each(&out).map(|line| line.strip_suffix(b"\n").unwrap().to_vec()).collect()
    }

    #[test]
    fn every_kind_of_ending_makes_one_line() {
        let expected: [&[u8]; 7] = [b"a", b"", b"b", b"10%", b"20%", b"\xff", b"dying"];
        assert_eq!(split([&b"a\n\nb\r\n\r10%\r20%\r\n\xff\ndying"[..]]), expected);
    }

    #[test]
    fn an_endless_line_is_cut_between_characters() {
        let text = format!("a{}\n", "é".repeat(LONGEST_LINE));
        let pieces = split(text.as_bytes().chunks(1000));
        assert!(pieces.iter().all(|piece| piece.len() <= LONGEST_LINE && str::from_utf8(piece).is_ok()));
        assert_eq!(pieces.concat(), text.trim_end().as_bytes());
    }

    #[test]
    fn no_byte_is_lost_and_the_sizes_of_writes_do_not_matter() {
        let mut rng = fastrand::Rng::with_seed(6);
        for _ in 0..3000 {
            let bytes: Vec<u8> = (0..rng.usize(..60)).filter_map(|_| rng.choice(*b"ab\n\r\xc3\0")).collect();
            let whole = split([&bytes[..]]);
            assert_eq!(split(bytes.chunks(rng.usize(1..9))), whole);
            assert_eq!(
                whole.concat(),
                bytes.iter().copied().filter(|byte| !b"\r\n".contains(byte)).collect::<Vec<_>>()
            );
        }
    }
}
