//! What people are told of a job, by `--notify` and by Kubernetes Events.

use std::time::SystemTime;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::serial::{named, timestamp};
use crate::{Failure, RunId, Verdict, exit_code, text};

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

impl Topic {
    pub fn is_verdict(self) -> bool {
        matches!(self, Self::Succeeded | Self::Failed | Self::Cancelled)
    }
}

impl Verdict {
    /// How people are told of it.
    pub fn announced(&self) -> (Topic, String) {
        let topic = match self.exit_code {
            exit_code::SUCCESS => Topic::Succeeded,
            exit_code::CANCELLED => Topic::Cancelled,
            _ => Topic::Failed,
        };
        let cause = self.cause.as_ref().map(|cause| format!(": {}", cause.headline()));
        (topic, format!("{}{}", self.reason, cause.unwrap_or_default()))
    }
}

/// An announcement, as a standalone coordinator lists it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct JobEvent {
    /// Random.
    pub id: u64,
    pub job: String,
    pub topic: Topic,
    pub text: String,
    #[serde(with = "timestamp")]
    pub at: SystemTime,
}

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
