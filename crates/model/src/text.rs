//! Text that is safe to print, and the wording that agent and coordinator share.

use std::fmt::Write;
use std::time::Duration;

use crate::limits;

/// One line of at most `max` bytes that cannot steer a terminal.
pub fn line(text: &str, max: usize) -> String {
    clean(text, max, |_| false)
}

/// Like [`line`], but keeps line breaks.
pub fn block(text: &str, max: usize) -> String {
    clean(text, max, |c| c == '\n')
}

fn clean(text: &str, max: usize, keep: impl Fn(char) -> bool) -> String {
    const ELLIPSIS: &str = "...";
    // The usual case, which a coordinator meets for every process of every report.
    if text.len() <= max && text.bytes().fold(true, |all, byte| all & matches!(byte, b' '..=b'~')) {
        return text.into();
    }
    let mut out = String::with_capacity(text.len().min(max));
    for c in text.chars() {
        let reorders = matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        let c = match c {
            _ if keep(c) => c,
            '\t' | '\n' | '\r' | '\u{2028}' | '\u{2029}' => ' ',
            _ if c.is_control() || reorders => char::REPLACEMENT_CHARACTER,
            _ => c,
        };
        if out.len() + c.len_utf8() > max {
            while out.len() + ELLIPSIS.len() > max && out.pop().is_some() {}
            out.extend(ELLIPSIS.chars().take(max));
            break;
        }
        out.push(c);
    }
    out
}

/// Writes a byte that is not UTF-8 as `\xNN`, so that none is lost.
pub fn decoded(bytes: &[u8]) -> String {
    let mut out = String::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        out.push_str(chunk.valid());
        chunk.invalid().iter().for_each(|byte| _ = write!(out, "\\x{byte:02x}"));
    }
    out
}

/// An error and its causes, without the repeats that wrappers add.
pub fn explain(error: &(dyn std::error::Error + 'static)) -> String {
    let mut parts: Vec<String> = Vec::new();
    for cause in std::iter::successors(Some(error), |error| error.source()).map(ToString::to_string) {
        if cause != "transport error" && !parts.iter().any(|part| part.contains(&cause)) {
            parts.push(cause);
        }
    }
    parts.join(": ")
}

/// Marks each line as quoted, so that none can pass for a log line of ours.
pub fn quoted(text: &str) -> String {
    text.lines().map(|line| format!("\n  | {line}")).collect()
}

/// Job names appear in gRPC metadata and metric labels, so their alphabet is small.
pub fn check_job_name(name: &str) -> Result<(), String> {
    if (1..=limits::JOB_NAME_BYTES).contains(&name.len()) && name.chars().all(fits_a_label) {
        return Ok(());
    }
    Err(format!("a job name is 1 to {} letters, digits or ._-:/@+=", limits::JOB_NAME_BYTES))
}

fn fits_a_label(c: char) -> bool {
    c.is_ascii_alphanumeric() || "._-:/@+=".contains(c)
}

/// In the alphabet of job names. An odd host name is no reason to refuse a job.
pub fn node_name(name: &str) -> Option<String> {
    let kept = name.chars().take(limits::NODE_NAME_BYTES).map(|c| if fits_a_label(c) { c } else { '_' });
    Some(String::from_iter(kept)).filter(|name| !name.is_empty())
}

/// It ends a line about a machine.
pub fn on_node(node: Option<&str>) -> String {
    node.map(|node| format!(" (node {node})")).unwrap_or_default()
}

/// "machine 3", or "machines 2 and 7-9". `ids` is sorted, and is the start of `total` ids.
pub fn numbered(noun: &str, ids: &[u32], total: usize) -> String {
    const RANGES_SHOWN: usize = 8;
    let runs = ids.chunk_by(|a, b| a.checked_add(1) == Some(*b)).take(RANGES_SHOWN);
    let (mut parts, mut shown) = (Vec::new(), 0);
    for run in runs {
        shown += run.len();
        match run {
            [first, _, .., last] => parts.push(format!("{first}-{last}")),
            _ => parts.extend(run.iter().map(u32::to_string)),
        }
    }
    if total > shown {
        parts.push(format!("{} more", total - shown));
    }
    let noun = format!("{noun}{}", if total == 1 { "" } else { "s" });
    match parts.as_slice() {
        [] => noun,
        [only] => format!("{noun} {only}"),
        [others @ .., last] => format!("{noun} {} and {last}", others.join(", ")),
    }
}

/// "1 machine", or "3 machines".
pub fn counted(count: impl Into<u64>, noun: &str) -> String {
    let count = count.into();
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// A duration with no more precision than a reader wants.
pub fn duration(value: Duration) -> String {
    const DAY: u64 = 24 * 3600;
    let rounded = match value.as_secs() {
        0 => Duration::from_millis(value.subsec_millis().into()),
        seconds @ 1..3600 => Duration::from_secs(seconds),
        seconds @ 3600..DAY => Duration::from_secs(seconds - seconds % 60),
        // humantime would give months of 30.44 days, and the seconds that those leave over.
        seconds => return format!("{}d {}h", seconds / DAY, seconds % DAY / 3600).replace(" 0h", ""),
    };
    humantime::format_duration(rounded).to_string()
}

/// For a step's time, where a tenth matters.
pub fn precise_duration(value: Duration) -> String {
    match value.as_millis() {
        ..100 => format!("{:.1}ms", value.as_secs_f64() * 1e3),
        1000..60_000 => format!("{:.2}s", value.as_secs_f64()),
        _ => duration(value),
    }
}

/// Rounded down, so that 100% is only ever all.
pub fn percent(share: f64) -> String {
    format!("{:.0}%", (share * 100.0 + 1e-6).floor())
}

pub fn bytes(value: u64) -> String {
    match value {
        ..0x400 => format!("{value} B"),
        0x400..0x10_0000 => format!("{} KiB", value >> 10),
        0x10_0000..0x4000_0000 => format!("{} MiB", value >> 20),
        _ => format!("{:.1} GiB", value as f64 / f64::from(1 << 30)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_fold_into_ranges() {
        assert_eq!(numbered("machine", &[3], 1), "machine 3");
        assert_eq!(numbered("machine", &[0, 1], 2), "machines 0 and 1");
        assert_eq!(numbered("machine", &[2, 7, 8, 9], 4), "machines 2 and 7-9");
        assert_eq!(numbered("rank", &[1, 2, 3, 5], 100), "ranks 1-3, 5 and 96 more");
    }

    #[test]
    fn a_duration_has_two_units_at_most() {
        let texts = [61, 3661, 7 * 86400, 59 * 86400 + 36061].map(|it| duration(Duration::from_secs(it)));
        assert_eq!(texts, ["1m 1s", "1h 1m", "7d", "59d 10h"]);
    }

    #[test]
    fn escapes_and_line_breaks_do_not_survive() {
        assert_eq!(line("a\x1b[2Jb\nc\u{202e}", 99), "a\u{fffd}[2Jb c\u{fffd}");
        assert_eq!(block("a\r\nb", 99), "a \nb");
        assert_eq!(line("abcdefgh", 6), "abc...");
    }

    #[test]
    fn any_text_comes_out_bounded_printable_and_stable() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..5000 {
            let top = rng.choice(['\x7f', '\u{2100}', char::MAX]).unwrap();
            let input: String = (0..rng.usize(..40)).map(|_| rng.char('\0'..=top)).collect();
            let max = rng.usize(..60);
            let out = line(&input, max);
            assert!(out.len() <= max && !out.contains(char::is_control), "{input:?} gave {out:?}");
            assert_eq!(line(&out, max), out);
        }
    }

    #[test]
    fn job_names_cannot_break_out_of_a_label() {
        assert!(check_job_name("team/train-1.a").is_ok());
        for name in ["", "a b", "a\"}", "a\n", &"a".repeat(254)] {
            assert!(check_job_name(name).is_err(), "{name:?}");
        }
    }
}
