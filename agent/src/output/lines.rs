//! Cuts a byte stream into lines.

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
    pub(super) fn feed(&mut self, mut bytes: &[u8], mut emit: impl FnMut(&[u8])) {
        while !bytes.is_empty() {
            let room = LONGEST_LINE - self.partial.len();
            let end = memchr::memchr2(b'\n', b'\r', bytes.get(..room).unwrap_or(bytes));
            let (text, rest) = bytes.split_at(end.unwrap_or(bytes.len().min(room)));
            let newline = end.is_some() && rest.first() == Some(&b'\n');
            bytes = rest.get(usize::from(end.is_some())..).unwrap_or_default();

            if end.is_none() {
                self.partial.extend_from_slice(text);
                if self.partial.len() == LONGEST_LINE {
                    self.emit_whole_characters(&mut emit);
                }
                continue;
            }
            if !self.partial.is_empty() {
                self.partial.extend_from_slice(text);
                self.finish(&mut emit);
            } else if !text.is_empty() || (newline && !self.cut) {
                emit(text);
            }
            self.cut = !newline;
        }
    }

    pub(super) fn unfinished(&self) -> &[u8] {
        &self.partial
    }

    /// Gives up the line that a process died in.
    pub(super) fn finish(&mut self, mut emit: impl FnMut(&[u8])) {
        if !self.partial.is_empty() {
            emit(&self.partial);
            self.partial.clear();
            self.cut = true;
        }
    }

    fn emit_whole_characters(&mut self, emit: impl FnMut(&[u8])) {
        let last_start = self.partial.iter().rev().take(4).position(|byte| byte & 0xc0 == 0xc0);
        let carried = self.partial.split_off(self.partial.len() - last_start.map_or(0, |back| back + 1));
        self.finish(emit);
        self.partial.extend(carried);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn split<'a>(chunks: impl IntoIterator<Item = &'a [u8]>) -> Vec<Vec<u8>> {
        let (mut lines, mut out) = (Lines::default(), Vec::new());
        chunks.into_iter().for_each(|chunk| lines.feed(chunk, |line| out.push(line.to_vec())));
        lines.finish(|line| out.push(line.to_vec()));
        out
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
