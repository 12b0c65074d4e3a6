//! The last checkpoint as people are told of it: which loss it would survive, and what is at risk.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::serial::optional_seconds;
use crate::text;

/// The last complete checkpoint. A field with a default is one that an earlier release does not send.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct CheckpointStatus {
    /// 0 where nobody counts steps.
    pub step: u64,
    /// Absent for one that came from a copy, and that no machine here saw saved.
    #[serde(rename = "age_seconds", with = "optional_seconds")]
    pub age: Option<Duration>,
    /// Those that have some of its files.
    pub machines: Vec<u32>,
    /// They have one folder, by `--checkpoint-dir`.
    pub shared: bool,
    /// How many further disks have each of its files.
    pub copies: u32,
    pub in_bucket: bool,
    /// The job has no `--checkpoint-dir`, so we do not know what storage it is on.
    #[serde(default)]
    pub unmanaged: bool,
    #[serde(default)]
    pub awaits_copies: bool,
    #[serde(default)]
    pub awaits_upload: bool,
    /// Of the last checkpoint that has its copies, or is in the bucket, or needs neither.
    #[serde(default)]
    pub safe_step: Option<u64>,
    /// Since that one. 0 where nobody counts steps.
    pub steps_at_risk: u64,
    #[serde(rename = "seconds_at_risk", with = "optional_seconds")]
    pub time_at_risk: Option<Duration>,
}

/// "the checkpoint of step 20", unless the step is unknown.
pub fn checkpoint_of(step: u64) -> String {
    match step {
        0 => "the checkpoint".into(),
        step => format!("the checkpoint of step {step}"),
    }
}

fn whole_seconds(time: Duration) -> String {
    text::duration(Duration::from_secs(time.as_secs()))
}

impl CheckpointStatus {
    fn survival(&self) -> String {
        let machines = text::numbered("machine", &self.machines, self.machines.len());
        let yet = if self.awaits_copies { " yet" } else { "" };
        match (self.copies, self.machines.len()) {
            _ if self.in_bucket => "in the bucket, so it survives the loss of every machine".into(),
            _ if self.unmanaged => {
                "not copied without --checkpoint-dir, so it survives only if the script's own storage does"
                    .into()
            }
            _ if self.shared => "in the shared folder, so it survives any loss but that folder's".into(),
            (0, 0 | 1) => {
                format!("no copy{yet}, so it survives a restart but not the loss of the disk of {machines}")
            }
            (0, _) => {
                format!("no copy{yet}, so it survives a restart but not the loss of any disk of {machines}")
            }
            (1, _) => format!("copied, so it survives the loss of any one of {machines}"),
            (copies, _) => format!("copied, so it survives the loss of any {copies} of {machines}"),
        }
    }

    fn risk(&self) -> Option<String> {
        if self.step == 0 {
            return Some(format!("{} of work at risk", whole_seconds(self.time_at_risk?)));
        }
        let since = self.safe_step.filter(|safe| (1..self.step).contains(safe));
        let since = since.map(|safe| format!(", as a lost disk would send the job back to step {safe}"));
        Some(format!("{} at risk{}", text::counted(self.steps_at_risk, "step"), since.unwrap_or_default()))
    }
}

impl fmt::Display for CheckpointStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let step = (self.step > 0).then(|| format!("step {}", self.step));
        let age = self.age.map(|age| format!("{} old", whole_seconds(age)));
        let which = Vec::from_iter(step.into_iter().chain(age)).join(", ");
        let upload = self.awaits_upload.then(|| "not in the bucket yet".into());
        let parts = [Some(which).filter(|it| !it.is_empty()), Some(self.survival()), upload, self.risk()];
        f.write_str(&Vec::from_iter(parts.into_iter().flatten()).join("; "))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_arrangement_says_which_loss_it_survives() {
        let two = CheckpointStatus { step: 20, machines: vec![0, 1], steps_at_risk: 5, ..Default::default() };
        let like_it = || two.clone();
        for (status, words) in [
            (like_it(), "no copy, so it survives a restart but not the loss of any disk of machines 0 and 1"),
            (CheckpointStatus { machines: vec![0], ..like_it() }, "not the loss of the disk of machine 0;"),
            (CheckpointStatus { awaits_copies: true, ..like_it() }, "no copy yet, so"),
            (CheckpointStatus { safe_step: Some(10), ..like_it() }, "would send the job back to step 10"),
            (CheckpointStatus { copies: 1, ..like_it() }, "survives the loss of any one of machines 0 and 1"),
            (CheckpointStatus { shared: true, ..like_it() }, "survives any loss but that folder's"),
            (CheckpointStatus { awaits_upload: true, ..like_it() }, "; not in the bucket yet; 5 steps"),
            (CheckpointStatus { in_bucket: true, ..like_it() }, "survives the loss of every machine"),
            (CheckpointStatus { unmanaged: true, ..like_it() }, "only if the script's own storage does"),
        ] {
            assert!(status.to_string().contains(words), "{status}");
        }
    }

    #[test]
    fn without_steps_the_risk_is_a_time() {
        let time = Some(Duration::from_secs(180));
        let status =
            CheckpointStatus { age: time, time_at_risk: time, in_bucket: true, ..Default::default() };
        let line = "3m old; in the bucket, so it survives the loss of every machine; 3m of work at risk";
        assert_eq!(status.to_string(), line);
    }
}
