//! What people are told of a job, by `--notify`.

use serde_json::{Value, json};

use crate::serial::named;
use crate::{Failure, RunId, text};

/// Slack cuts a message at 4,000 characters, and the escapes add some.
const TEXT_BYTES: usize = 3000;

named!(Topic {
    Restart = "restart",
    Stall = "stall",
    Straggler = "straggler",
    SetAside = "set_aside",
    Finding = "finding",
    Succeeded = "succeeded",
    Failed = "failed",
    Cancelled = "cancelled",
});

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Announcement {
    pub topic: Topic,
    pub text: String,
    pub run: Option<RunId>,
    pub attempt: Option<u32>,
    pub cause: Option<Box<Failure>>,
}

impl Announcement {
    /// `text` and the two switches are Slack's. With those escapes, no trainer's words can mention anyone or make a link.
    pub fn body(&self, job: &str) -> Value {
        let message = text::block(&format!("{job}: {}", self.text), TEXT_BYTES);
        json!({
            "event": self.topic,
            "job": job,
            "text": message.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;"),
            "mrkdwn": false,
            "unfurl_links": false,
            "message": message,
            "run": self.run.map(|run| run.to_string()),
            "attempt": self.attempt,
            "cause": self.cause,
        })
    }
}
