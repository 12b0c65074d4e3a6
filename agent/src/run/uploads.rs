//! What `--upload` keeps of a job, and under which names. docs/buckets.md shows the layout.

use std::time::{Duration, Instant};

use paceline_model::{Hello, Stack};
use paceline_plan::config::Config;
use paceline_process::output::Console;
use paceline_store::bucket::{Content, Uploads};
use serde_json::Value;

/// Even if the trainers took the whole grace. Kubernetes is given 5 s more than that.
const LEAST_TIME: Duration = Duration::from_secs(2);

pub(super) struct Uploader {
    uploads: Uploads,
    grace: Duration,
    /// The latest that were taken in this attempt.
    stacks: Vec<Stack>,
}

fn folder(hello: &Hello) -> String {
    let run = hello.ledger.run.map_or("unstarted".into(), |run| run.to_string());
    format!("{}/{run}", hello.job.trim_start_matches('/').replace("..", "_"))
}

impl Uploader {
    pub(super) fn new(config: &Config) -> Option<Self> {
        let grace = config.shutdown_grace.max(LEAST_TIME);
        let uploads = Uploads::new(&config.buckets, grace)?;
        Some(Self { uploads, grace, stacks: Vec::new() })
    }

    pub(super) fn note_stacks(&mut self, stacks: Vec<Stack>) {
        self.stacks = stacks;
    }

    /// Those of a stall say more than those of its stop.
    pub(super) fn note_last_stacks(&mut self, stacks: Vec<Stack>) {
        if self.stacks.is_empty() {
            self.stacks = stacks;
        }
    }

    /// Call it when the attempt's processes are gone.
    pub(super) fn keep_attempt(&mut self, hello: &Hello, attempt: u32, console: &Console) {
        let (folder, machine) = (format!("{}/attempt-{attempt}", folder(hello)), hello.machine.unwrap_or(0));
        let stacks = std::mem::take(&mut self.stacks);
        let logs = console.archive.files(attempt);
        self.uploads.add(async move {
            let stacks = (!stacks.is_empty()).then(|| {
                let text = paceline_core::stacks::describe(machine, stacks) + "\n";
                (format!("stacks-machine-{machine}.txt"), Content::Text(text.into()))
            });
            let logs = logs.await.into_iter().map(|(name, files)| (name, Content::Files(files)));
            logs.chain(stacks).map(|(name, content)| (format!("{folder}/{name}"), content)).collect()
        });
    }

    pub(super) fn keep_report(&mut self, hello: &Hello, writes_report: bool, report: &Value) {
        let name = match writes_report {
            true => "report.json".into(),
            false => format!("report-machine-{}.json", hello.machine.unwrap_or(0)),
        };
        let file = (format!("{}/{name}", folder(hello)), Content::Text(format!("{report:#}\n").into()));
        self.uploads.add(async { vec![file] });
    }

    /// A signal begins the pod's grace period.
    pub(super) async fn finish(self, signalled_at: Option<Instant>) {
        let now = Instant::now();
        self.uploads.finish((signalled_at.unwrap_or(now) + self.grace).max(now + LEAST_TIME)).await;
    }
}
