//! Reads what Python and torch write about a failure.

use std::sync::LazyLock;

use nix::sys::signal::Signal;
use paceline_model::libraries::{ABORT_PREFIXES, is_ours};
use paceline_model::{limits, text};
use regex_lite::Regex;

const HEADLINE_BYTES: usize = 240;
pub const FRAME_BYTES: usize = 300;

/// One short line for an exception. For one that passes on a worker's traceback, it is the worker's own error.
pub fn headline(summary: &str, traceback: &str) -> String {
    static PASSED_ON: LazyLock<Option<Regex>> =
        LazyLock::new(|| Regex::new(r"Caught \w+ in ([^.\n]+)|-- (Process \d+) terminated").ok());
    let has_traceback = summary.contains("Traceback (most recent call last)");
    // The summary may have been cut short, and the traceback ends with the same text.
    let last_frame = [traceback, summary].into_iter().find_map(|text| text.rsplit_once("\n  File \""));
    let message = match last_frame {
        Some((_, rest)) if has_traceback => rest.split_once('\n').map_or(summary, |(_, rest)| rest),
        _ => summary,
    };
    // A SyntaxError begins with its place, and any frame with its source.
    let mut lines = message
        .lines()
        .skip_while(|line| line.starts_with(' '))
        .map(str::trim)
        .filter(|line| !line.is_empty());
    let mut headline = lines.next().unwrap_or(message.trim()).to_owned();
    if headline.ends_with(':') {
        headline.extend(lines.next().map(|next| format!(" {next}")));
    }
    let place = PASSED_ON.as_ref().filter(|_| has_traceback).and_then(|place| place.captures(summary));
    let place = place.map(|place| format!(" (in {})", place.extract::<1>().1.concat()));
    text::line(&headline, HEADLINE_BYTES) + &place.unwrap_or_default()
}

/// The last words of a native library that aborted the process.
pub fn abort_message(output: &str) -> Option<&str> {
    let message = |line| ABORT_PREFIXES.iter().find_map(|prefix| str::rsplit_once(line, prefix));
    let message = output.lines().rev().find_map(message)?.1.trim();
    // Where gloo was built is of no use to anybody.
    let past_place = message.strip_prefix("[enforce fail at ").and_then(|rest| rest.split_once("] "));
    Some(past_place.map_or(message, |(_, rest)| rest))
}

/// faulthandler writes `  File "NAME", line N in FUNCTION`.
pub fn frames(dump: &str) -> impl Iterator<Item = String> {
    dump.lines().filter_map(|line| {
        let (file, place) = line.trim_start().strip_prefix("File \"")?.rsplit_once("\", line ")?;
        Some(text::line(&format!("{file}:{place}"), FRAME_BYTES)).filter(|frame| !is_ours(frame))
    })
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Crash {
    pub signal: Signal,
    /// Innermost first.
    pub frames: Vec<String>,
}

/// From what faulthandler wrote. If a thread with no Python crashed, the frames are those of the main thread.
pub fn crash(dump: &str) -> Option<Crash> {
    let (_, dump) = dump.rsplit_once("Fatal Python error: ")?;
    let names = [
        ("Segmentation", Signal::SIGSEGV),
        ("Aborted", Signal::SIGABRT),
        ("Bus", Signal::SIGBUS),
        ("Illegal", Signal::SIGILL),
        ("Floating", Signal::SIGFPE),
    ];
    let (_, signal) = names.into_iter().find(|(name, _)| dump.starts_with(name))?;
    let threads = || dump.split("\n\n").filter(|thread| thread.contains("most recent call first"));
    let thread = threads().find(|thread| thread.starts_with("Current thread")).or(threads().last());
    Some(Crash { signal, frames: frames(thread.unwrap_or_default()).take(limits::FRAMES).collect() })
}

/// The summary and the traceback in the file that `@record` writes.
pub fn recorded_exception(json: &[u8]) -> Option<(String, String)> {
    let json: serde_json::Value = serde_json::from_slice(json).ok()?;
    let text = |pointer| json.pointer(pointer)?.as_str().map(String::from);
    let summary = text("/message/message").or_else(|| text("/message"))?;
    Some((summary, text("/message/extraInfo/py_callstack").unwrap_or_default()))
}

/// The first rank to fail and its code, from the table in torchrun's ChildFailedError. A negative code is a signal.
pub fn first_failed_worker(traceback: &str) -> Option<(u32, Option<i32>)> {
    static ROOT_CAUSE: LazyLock<Option<Regex>> =
        LazyLock::new(|| Regex::new(r"(?s)Root Cause.*?rank\s*: (\d+).*?exitcode\s*: (-?\d+)").ok());
    let (_, [rank, code]) = ROOT_CAUSE.as_ref()?.captures(traceback)?.extract();
    Some((rank.parse().ok()?, code.parse().ok()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_headline_is_the_error_itself_on_one_line() {
        let inner = "Traceback (most recent call last):\n  File \"d.py\", line 3, in f\n    x[y]\n    ~^^^\nKeyError: 'y'\n";
        let loader = format!("KeyError: Caught KeyError in DataLoader worker process 0.\nOriginal {inner}");
        let spawn =
            format!("ProcessRaisedException: \n\n-- Process 1 terminated with the following error:\n{inner}");
        for (summary, expected) in [
            (&*loader, "KeyError: 'y' (in DataLoader worker process 0)"),
            (&spawn, "KeyError: 'y' (in Process 1)"),
            (
                "  File \"a.py\", line 1\n    x x\n      ^\nSyntaxError: invalid syntax\n",
                "SyntaxError: invalid syntax",
            ),
            (
                "RuntimeError: CUDA error: assert\nCUDA kernel errors might be",
                "RuntimeError: CUDA error: assert",
            ),
            (
                "RuntimeError: in loading state_dict:\n\tMissing key\n\tMore",
                "RuntimeError: in loading state_dict: Missing key",
            ),
        ] {
            let cut_short = summary.get(..110).unwrap_or(summary);
            assert_eq!(headline(cut_short, &format!("Traceback:\n  File \"t.py\"\n{summary}")), expected);
        }
    }

    #[test]
    fn a_dump_cut_anywhere_gives_the_frames_before_the_cut() {
        let dump = "Stack (most recent call first):\n  File \"/a \"b\".py\", line 3 in f\n  File \"c.py\", line 9 in <module>\n";
        let whole: Vec<_> = frames(dump).collect();
        assert_eq!(whole, ["/a \"b\".py:3 in f", "c.py:9 in <module>"]);
        for cut in 0..dump.len() {
            assert!(frames(dump.split_at(cut).0).zip(&whole).all(|(part, frame)| frame.starts_with(&part)));
        }
    }

    #[test]
    fn both_forms_of_torchs_error_file_are_read() {
        let read = |json: &str| recorded_exception(json.as_bytes());
        let recorded =
            r#"{"message": {"message": "E: boom", "extraInfo": {"py_callstack": "T", "timestamp": "1"}}}"#;
        assert_eq!(read(recorded), Some(("E: boom".into(), "T".into())));
        assert_eq!(read(r#"{"message": "text", "timestamp": 1}"#), Some(("text".into(), String::new())));
        assert_eq!(read(r#"{"message": 3}"#).or(read("")), None);
    }
}
