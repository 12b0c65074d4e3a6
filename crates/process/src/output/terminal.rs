//! Shows several streams on one terminal. Whole lines scroll, and one that has not ended stays in place below them.

/// Clears the line that the cursor is in.
const ERASE: &[u8] = b"\r\x1b[K";
const CLEAR: &[u8] = b"\x1b[K";
/// A line that wrapped could not be erased.
const NO_WRAP: &[u8] = b"\x1b[?7l";
const WRAP: &[u8] = b"\x1b[?7h";
/// With it, a second bar goes back to the line of the first.
const UP: &[u8] = b"\x1b[A";
const LONGEST_LINE: usize = 64 * 1024;
const PROMPTS: [&[u8]; 4] = [b"(Pdb) ", b"(Pdb++) ", b"ipdb> ", b"(com) "];

/// Tells an agent that its output reaches a terminal, though it writes to a pipe.
pub const VARIABLE: &str = "PACELINE_HOOK_TERMINAL";

pub(super) fn is_prompt(line: &[u8]) -> bool {
    PROMPTS.iter().any(|prompt| line.ends_with(prompt))
}

#[derive(Default)]
pub struct Terminal {
    /// The number of the stream whose line stays in place, and that line with its tag.
    shown: Option<(u64, Vec<u8>)>,
    streams: u64,
}

pub struct Stream {
    number: u64,
    tag: Vec<u8>,
    line: Vec<u8>,
    /// The next text replaces the line, as after a carriage return.
    is_spent: bool,
}

impl Terminal {
    pub fn stream(&mut self, tag: &str) -> Stream {
        self.streams += 1;
        Stream { number: self.streams, tag: tag.into(), line: Vec::new(), is_spent: false }
    }

    /// Each of these gives what to write to the terminal.
    pub fn lines(&mut self, lines: &[u8]) -> Vec<u8> {
        let erase = if self.shown.is_some() { ERASE } else { b"" };
        self.with_shown([erase, lines].concat())
    }

    pub fn feed(&mut self, stream: &mut Stream, bytes: &[u8]) -> Vec<u8> {
        let mut out = Vec::from(if self.shown.is_some() { ERASE } else { b"" });
        for piece in bytes.split_inclusive(|byte| b"\r\n".contains(byte)) {
            let text = piece.strip_suffix(b"\n").or(piece.strip_suffix(b"\r")).unwrap_or(piece);
            if !text.is_empty() && std::mem::take(&mut stream.is_spent) {
                stream.line.clear();
            }
            stream.line.extend(text);
            stream.is_spent |= piece.ends_with(b"\r");
            if piece.ends_with(b"\n") || stream.line.len() >= LONGEST_LINE {
                out.extend([&*stream.tagged(), b"\n"].concat());
                (stream.line, stream.is_spent) = (Vec::new(), false);
            }
        }
        // The user's own Enter ends that line.
        stream.is_spent |= is_prompt(&stream.line);
        let line = Some(stream.tagged()).filter(|line| line.len() > stream.tag.len());
        self.shown.take_if(|(number, _)| *number == stream.number);
        // Another rank's bar must not cover a prompt.
        if line.as_deref().is_some_and(is_prompt) || !self.shown.as_ref().is_some_and(|(_, it)| is_prompt(it))
        {
            self.shown = line.map(|line| (stream.number, line)).or(self.shown.take());
        }
        self.with_shown(out)
    }

    /// Lets the stream's last line scroll.
    pub fn finish(&mut self, stream: &mut Stream) -> Vec<u8> {
        if stream.tagged().len() > stream.tag.len() { self.feed(stream, b"\n") } else { Vec::new() }
    }

    fn with_shown(&self, mut out: Vec<u8>) -> Vec<u8> {
        match &self.shown {
            Some((_, line)) if is_prompt(line) => out.extend(line),
            Some((_, line)) => out.extend([NO_WRAP, line, WRAP].concat()),
            None => {}
        }
        out
    }
}

impl Stream {
    /// Without what would move the cursor, which an agent below `paceline local` writes too.
    fn tagged(&self) -> Vec<u8> {
        let (mut tagged, mut rest) = (self.tag.clone(), &*self.line);
        while let Some((first, others)) = rest.split_first() {
            let moves = [CLEAR, NO_WRAP, WRAP, UP].into_iter().find_map(|it| rest.strip_prefix(it));
            tagged.extend(moves.is_none().then_some(first));
            rest = moves.unwrap_or(others);
        }
        tagged
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What a terminal shows after these writes of two streams, also through a second one above it.
    fn screen(writes: &[(usize, &str)]) -> [String; 2] {
        let (mut terminal, mut above) = (Terminal::default(), Terminal::default());
        let (mut streams, mut relayed) = (["a ", "b "].map(|tag| terminal.stream(tag)), above.stream(""));
        let direct =
            Vec::from_iter(writes.iter().map(|(it, text)| terminal.feed(&mut streams[*it], text.as_bytes())));
        let indirect = Vec::from_iter(direct.iter().map(|bytes| above.feed(&mut relayed, bytes)));
        [direct, indirect].map(|bytes| {
            let text =
                String::from_utf8(bytes.concat()).unwrap().replace("\x1b[?7l", "").replace("\x1b[?7h", "");
            Vec::from_iter(text.split('\n').map(|line| line.rsplit("\r\x1b[K").next().unwrap())).join("|")
        })
    }

    #[test]
    fn a_bar_stays_in_one_line_below_the_others_and_a_prompt_shows_at_once() {
        for (writes, shown) in [
            (&[(0, "\r10%"), (0, "\r20%")][..], "a 20%"),
            (
                &[(0, "\r10%"), (1, "loss"), (1, " 3\n"), (0, "\r20%"), (1, "loss 2\r\n")],
                "b loss 3|b loss 2|a 20%",
            ),
            (&[(0, "\r10%"), (0, "\r100%"), (0, "\n"), (0, "\n")], "a 100%|a |"),
            (&[(0, "(Pdb) "), (1, "\r10%")], "a (Pdb) "),
            (&[(0, "(Pdb) "), (0, "42\n(Pdb) ")], "a 42|a (Pdb) "),
        ] {
            assert_eq!(screen(writes), [shown, shown]);
        }
    }
}
