//! The last of a process's output, for its diagnosis and for the status.

use std::collections::VecDeque;

use paceline_model::{limits, text};

use super::without_colours;

/// Enough to reach an error's message past the C++ backtraces that follow it.
const TAIL_BYTES: usize = 16 << 10;

#[derive(Default)]
pub(super) struct Tail {
    bytes: VecDeque<u8>,
}

impl Tail {
    pub(super) fn keep(&mut self, lines: &[u8]) {
        self.bytes.extend(lines.get(lines.len().saturating_sub(TAIL_BYTES)..).unwrap_or_default());
        self.bytes.drain(..self.bytes.len().saturating_sub(TAIL_BYTES));
    }

    pub(super) fn text(&mut self) -> String {
        String::from_utf8_lossy(self.bytes.make_contiguous()).into()
    }

    /// The last line that says something. One that is `unfinished` is later still.
    pub(super) fn last_line(&mut self, unfinished: &[u8]) -> String {
        let lines =
            [unfinished].into_iter().chain(self.bytes.make_contiguous().rsplit(|byte| *byte == b'\n'));
        let start =
            |line: &[u8]| String::from_utf8_lossy(line.get(..TAIL_BYTES).unwrap_or(line)).into_owned();
        let line = lines.map(|line| without_colours(start(line).into())).find(|line| !line.trim().is_empty());
        text::line(line.unwrap_or_default().trim(), limits::LAST_LINE_BYTES)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_line_is_one_that_says_something() {
        let mut tail = Tail::default();
        tail.keep(b"first\n\x1b[1;32mloss\x1b[0m 0.4\n\x1b[A\n \n");
        assert_eq!((tail.last_line(b""), tail.last_line(b" 40%")), ("loss 0.4".into(), "40%".into()));
    }
}
