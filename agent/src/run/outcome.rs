//! Telling how an attempt or the job ended: in the log, the termination message, the report and the bucket.

use std::path::PathBuf;
use std::time::Duration;

use paceline_core::lifecycle::Lifecycle;
use paceline_model::{Figures, JobStatus, Verdict, exit_code};
use paceline_plan::config::Config;
use paceline_store::notifier::Notifier;
use tokio::task::JoinSet;

use super::summary;
use super::termination::TerminationLog;
use super::uploads::Uploader;
use crate::history::Recorder;

const WRITTEN_WITHIN: Duration = Duration::from_secs(10);

pub(super) struct Outcome {
    termination_log: TerminationLog,
    report: Option<PathBuf>,
    pub uploader: Option<Uploader>,
    pub notifier: Option<Notifier>,
    pub recorder: Recorder,
    writing: JoinSet<()>,
}

impl Outcome {
    pub(super) fn new(config: &Config, termination_log: TerminationLog) -> Result<Self, String> {
        let notifier = config.notify.clone().map(|url| Notifier::start(url, &config.buckets));
        Ok(Self {
            notifier: notifier.transpose()?,
            termination_log,
            report: config.report.clone(),
            uploader: Uploader::new(config),
            recorder: Recorder::new(config),
            writing: JoinSet::new(),
        })
    }

    pub(super) fn conclude(&mut self, verdict: &Verdict, figures: Figures) {
        if (exit_code::FAILURE..=exit_code::NOT_FOUND).contains(&verdict.exit_code) {
            tracing::error!("{verdict}")
        } else {
            tracing::info!("{verdict}")
        }
        let (log, verdict) = (self.termination_log.clone(), verdict.clone());
        self.writing.spawn_blocking(move || log.write_verdict(verdict, &figures.line()));
    }

    /// With no verdict, it is a report of the job so far.
    pub(super) fn report(
        &mut self,
        lifecycle: &Lifecycle,
        status: &JobStatus,
        verdict: Option<&Verdict>,
        uploads: bool,
    ) {
        let (mut history, attempts) = (lifecycle.history().clone(), lifecycle.hello().ledger.attempts);
        // A machine that ends out of touch knows of an attempt's end that no ledger has.
        history.absorb(&status.attempts, &status.failures);
        let remarks = lifecycle.remarks();
        let report = summary::report(&history, status, attempts, verdict, &remarks);
        if let Some(uploader) = self.uploader.as_mut().filter(|_| uploads) {
            uploader.keep_report(lifecycle.hello(), lifecycle.writes_report(), &report);
        }
        if verdict.is_none() {
            return;
        }
        tracing::info!("{}", summary::for_people(&history, status, attempts, &remarks));
        if let Some(path) = self.report.clone() {
            self.writing.spawn_blocking(move || {
                let written = summary::write_report(&path, &report);
                written.unwrap_or_else(|error| {
                    tracing::warn!("cannot write the report {}: {error}", path.display())
                });
            });
        }
    }

    pub(super) async fn finish_writing(&mut self) {
        self.recorder.finish().await;
        let all = async { while self.writing.join_next().await.is_some() {} };
        if tokio::time::timeout(WRITTEN_WITHIN, all).await.is_err() {
            tracing::warn!("the disk that --report or --termination-log is on does not answer");
        }
    }
}
