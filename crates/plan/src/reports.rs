//! Reads what torch's own tools write about a failure.

use std::sync::LazyLock;

use regex_lite::Regex;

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
    fn both_forms_of_torchs_error_file_are_read() {
        let read = |json: &str| recorded_exception(json.as_bytes());
        let recorded =
            r#"{"message": {"message": "E: boom", "extraInfo": {"py_callstack": "T", "timestamp": "1"}}}"#;
        assert_eq!(read(recorded), Some(("E: boom".into(), "T".into())));
        assert_eq!(read(r#"{"message": "text", "timestamp": 1}"#), Some(("text".into(), String::new())));
        assert_eq!(read(r#"{"message": 3}"#).or(read("")), None);
    }
}
