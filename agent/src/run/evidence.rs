//! What `--upload` keeps of a job, and under which names. docs/buckets.md shows the layout.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use paceline_model::{Hello, Stack};
use paceline_plan::config::Config;
use paceline_store::bucket::{Content, Uploads};
use serde_json::Value;

use crate::output::Console;

/// Even if the trainers took the whole grace. Kubernetes is given 5 s more than that.
const LEAST_TIME: Duration = Duration::from_secs(2);

pub(super) struct Evidence {
    uploads: Uploads,
    grace: Duration,
    /// The latest that were taken in this attempt.
    stacks: Arc<Mutex<Vec<Stack>>>,
    /// The attempt whose logs are yet to be kept.
    unkept: Option<u32>,
    /// When a signal began the pod's grace period.
    told_to_stop: Option<Instant>,
}

fn folder(hello: &Hello) -> String {
    let run = hello.ledger.run.map_or("unstarted".into(), |run| run.to_string());
    format!("{}/{run}", hello.job.trim_start_matches('/').replace("..", "_"))
}

impl Evidence {
    pub(super) fn new(config: &Config) -> Option<Self> {
        let grace = config.shutdown_grace.max(LEAST_TIME);
        let uploads = Uploads::new(&config.buckets, grace).filter(|_| config.export.is_none())?;
        Some(Self { uploads, grace, stacks: Arc::default(), unkept: None, told_to_stop: None })
    }

    pub(super) fn attempt_started(&mut self, attempt: u32) {
        (self.unkept, self.stacks) = (Some(attempt), Arc::default());
    }

    pub(super) fn signalled(&mut self) {
        self.told_to_stop.get_or_insert_with(Instant::now);
    }

    /// Takes note of stacks whenever they arrive.
    pub(super) fn witness(&self) -> impl Fn(&[Stack]) + use<> {
        let latest = self.stacks.clone();
        move |stacks| *latest.lock().unwrap_or_else(PoisonError::into_inner) = stacks.into()
    }

    /// Call it when the attempt's processes are gone.
    pub(super) fn keep_attempt(&mut self, hello: &Hello, console: &Console) {
        let Some(attempt) = self.unkept.take() else { return };
        let (folder, machine) = (format!("{}/attempt-{attempt}", folder(hello)), hello.machine.unwrap_or(0));
        let stacks = std::mem::take(&mut *self.stacks.lock().unwrap_or_else(PoisonError::into_inner));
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

    /// The job's own report has one writer. A machine that ends out of touch adds its own.
    pub(super) fn keep_report(&mut self, hello: &Hello, writes_report: bool, report: &Value) {
        let name = match writes_report {
            true => "report.json".into(),
            false => format!("report-machine-{}.json", hello.machine.unwrap_or(0)),
        };
        let file = (format!("{}/{name}", folder(hello)), Content::Text(format!("{report:#}\n").into()));
        self.uploads.add(async { vec![file] });
    }

    pub(super) async fn finish(self) {
        let now = Instant::now();
        self.uploads.finish((self.told_to_stop.unwrap_or(now) + self.grace).max(now + LEAST_TIME)).await;
    }
}
