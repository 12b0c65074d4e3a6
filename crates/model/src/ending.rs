//! The last line of a pod's termination message, which `paceline status` and `list` read.

use serde::{Deserialize, Serialize};

use crate::{JobStatus, Verdict};

const MARK: &str = "\nfigures: ";
const VERSION: u32 = 1;

/// What is worth knowing of a job whose agents are gone.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Figures {
    version: u32,
    pub attempt: u32,
    pub restarts: u32,
    pub step: Option<u64>,
    pub goodput: f64,
    /// Without its traceback, which the text has.
    pub verdict: Option<Verdict>,
}

impl Figures {
    pub fn of(status: &JobStatus) -> Self {
        let JobStatus { attempt, restarts, step, goodput, .. } = *status;
        let mut verdict = status.verdict.clone();
        verdict.iter_mut().flat_map(|it| &mut it.cause).for_each(|cause| cause.detail.clear());
        Self { version: VERSION, attempt, restarts, step, goodput: (goodput * 1e3).round() / 1e3, verdict }
    }

    pub fn line(&self) -> String {
        format!("{MARK}{}", serde_json::json!(self))
    }

    /// Parts a termination message into its text and its figures.
    pub fn split(message: &str) -> (&str, Option<Self>) {
        let found =
            message.rsplit_once(MARK).and_then(|(text, json)| Some((text, serde_json::from_str(json).ok()?)));
        found.map_or((message, None), |(text, figures)| (text, Some(figures)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_is_read_and_so_is_a_message_from_before_it() {
        let message = "it failed\nfigures: {\"version\":1,\"attempt\":2,\"restarts\":1,\"step\":40,\"goodput\":0.5,\"verdict\":null}\n";
        let (text, figures) = Figures::split(message);
        assert_eq!(
            (text, figures.map(|it| it.line() + "\n").as_deref()),
            ("it failed", message.get(text.len()..))
        );
        assert_eq!(Figures::split("it failed\nfigures: none"), ("it failed\nfigures: none", None));
    }
}
