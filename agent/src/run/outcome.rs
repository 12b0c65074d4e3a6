//! Telling how an attempt or the job ended: in the log, the termination message and the report.

use std::io::Write;

use paceline_model::{Verdict, exit_code};
use serde_json::Value;

use super::driver::Driver;
use super::summary;

impl Driver<'_> {
    /// After each order, as only those change the ledger.
    pub(super) fn note_ledger(&mut self) {
        let ledger = &self.lifecycle.hello().ledger;
        let has_news = self.journal.absorb(&ledger.account.spans, &ledger.failures);
        if has_news && ledger.verdict.is_none() && self.evidence.is_some() && self.lifecycle.writes_report() {
            let (attempts, status) = (ledger.attempts, self.knowledge());
            self.upload_report(&self.journal.report(&status, attempts, None));
        }
    }

    pub(super) fn conclude(&mut self, verdict: &Verdict) {
        if let Some(variables) = self.exported.take().filter(|_| verdict.exit_code == exit_code::SUCCESS) {
            let _ = self.console.out.write_all(variables.as_bytes());
            return;
        }
        if (exit_code::FAILURE..=exit_code::NOT_FOUND).contains(&verdict.exit_code) {
            tracing::error!("{verdict}")
        } else {
            tracing::info!("{verdict}")
        }
        self.termination_log.write(&verdict.to_string());
        let is_only_this_pod = verdict.exit_code > 128 && verdict.exit_code != exit_code::CANCELLED;
        if self.config.export.is_none() && !is_only_this_pod {
            self.summarize(verdict);
        }
    }

    /// Says what the job cost.
    fn summarize(&mut self, verdict: &Verdict) {
        let (status, ledger) = (self.knowledge(), &self.lifecycle.hello().ledger);
        self.journal.absorb(&status.attempts, &status.failures);
        let report = self.journal.report(&status, ledger.attempts, Some(verdict));
        tracing::info!("{}", self.journal.for_people(&status, ledger.attempts));
        if self.lifecycle.writes_report() || ledger.verdict.is_none() {
            self.upload_report(&report);
        }
        if let Some(path) = self.config.report.clone() {
            self.reporting.spawn_blocking(move || {
                let written = summary::write_report(&path, &report);
                written.unwrap_or_else(|error| {
                    tracing::warn!("cannot write the report {}: {error}", path.display())
                });
            });
        }
    }

    fn upload_report(&mut self, report: &Value) {
        let (hello, writes_report) = (self.lifecycle.hello(), self.lifecycle.writes_report());
        self.evidence.iter_mut().for_each(|evidence| evidence.keep_report(hello, writes_report, report));
    }
}
