//! What the agent still waits for, once its part in the job is over.

use std::time::{Duration, Instant};

use futures_util::future::OptionFuture;
use paceline_model::exit_code;
use paceline_process::supervisor;
use paceline_process::sys::Signal;
use paceline_store::checkpoint::Ending;

use super::Driver;

/// For what the set-up left running, when the agent exits.
const DAEMON_GRACE: Duration = Duration::from_secs(2);

/// Kubernetes is given 5 s more than the grace.
const LAST_UPLOAD: Duration = Duration::from_secs(3);

const LAST_POST: Duration = Duration::from_secs(20);
/// Prometheus has found a new pod and scraped it by then, if it is going to.
const FIRST_SCRAPE_WITHIN: Duration = Duration::from_secs(25);
/// A little more than the longest usual interval.
const NEXT_SCRAPE_WITHIN: Duration = Duration::from_secs(65);
/// For the reply to a scrape to leave.
const REPLY_SENT_WITHIN: Duration = Duration::from_millis(200);

impl Driver<'_> {
    /// Ends what is left of our processes, and waits for our last files.
    pub(in crate::run) async fn clear_up(&mut self) {
        self.supervisor.stop_everything(Instant::now() + DAEMON_GRACE);
        loop {
            tokio::select! {
                signal = self.signals.next() => self.signalled(signal),
                event = self.supervisor.next_event() => if matches!(event, supervisor::Event::Reaped) { break },
            }
        }
        self.outcome.finish_writing().await;
        // The leader is last because it waits for this connection, which closes with the process.
        std::mem::forget(self.uplink.take().filter(|_| !self.config.stays_after_verdict));
    }

    pub(in crate::run) async fn finish_uploads(&mut self) {
        let Self { config, lifecycle, manager, outcome, .. } = self;
        let (ledger, signalled_at) = (&lifecycle.hello().ledger, lifecycle.signalled_at());
        let last_moment = signalled_at.map(|at| at + config.shutdown_grace + LAST_UPLOAD);
        let ending = Ending {
            is_final: (ledger.verdict.is_some() || config.identity.size.pods() == 1)
                && !lifecycle.is_superseded(),
            has_succeeded: ledger.has_succeeded(),
            deadline: last_moment.filter(|_| !ledger.has_succeeded()),
        };
        let logs = OptionFuture::from(outcome.uploader.take().map(|uploader| uploader.finish(signalled_at)));
        let posted_by = last_moment.unwrap_or(Instant::now() + LAST_POST);
        let posts = OptionFuture::from(outcome.notifier.take().map(|notifier| notifier.finish(posted_by)));
        let mut signals = Vec::new();
        {
            let finish = futures_util::future::join3(logs, posts, manager.finish(ending));
            tokio::pin!(finish);
            // SIGTERM does not cut this short: a controller sends it to every pod once the first has ended.
            while signals.last() != Some(&Signal::SIGINT) {
                tokio::select! {
                    biased;
                    _ = &mut finish => break,
                    signal = self.signals.next() => signals.push(signal),
                }
            }
        }
        signals.into_iter().for_each(|signal| self.signalled(signal));
    }

    /// Serves the metrics of a job that has failed until they have been read.
    /// A leader that exited at once would take the failure with it, between two of Prometheus's scrapes.
    pub(in crate::run) async fn await_last_scrape(&mut self) {
        let Self { config, lifecycle, scrapes, born, .. } = self;
        let code = lifecycle.hello().ledger.verdict.as_ref().map(|verdict| verdict.exit_code);
        let has_failed = code.is_some_and(|code| (exit_code::FAILURE..=exit_code::NOT_FOUND).contains(&code));
        let deadline = match *scrapes.borrow_and_update() {
            // Only on Kubernetes is a port scraped without its owner's doing.
            _ if config.workload.env.get("KUBERNETES_SERVICE_HOST").is_none() => *born,
            Some(scraped) => scraped + NEXT_SCRAPE_WITHIN,
            None => *born + FIRST_SCRAPE_WITHIN,
        };
        if !has_failed || config.http.is_none() || lifecycle.should_stay() || deadline <= Instant::now() {
            return;
        }
        tracing::info!("waiting for Prometheus to read the failure from /metrics");
        let (mut scrapes, grace) = (scrapes.clone(), config.shutdown_grace);
        loop {
            // The controller sends SIGTERM as soon as another pod has exited.
            let until = self.lifecycle.signalled_at().map_or(deadline, |at| deadline.min(at + grace));
            tokio::select! {
                _ = scrapes.changed() => return tokio::time::sleep(REPLY_SENT_WITHIN).await,
                () = tokio::time::sleep_until(until.into()) => return,
                signal = self.signals.next() => match signal {
                    Signal::SIGINT => return,
                    _ => self.signalled(signal),
                },
                Some(query) = self.queries.recv() => self.answer(query),
            }
        }
    }

    /// Answers for the finished job until a signal comes, if the lifecycle says so.
    pub(in crate::run) async fn stay(&mut self) {
        if self.lifecycle.should_stay() {
            tracing::info!(
                "staying until this pod is told to stop, because its controller would run the job again"
            );
        }
        while self.lifecycle.should_stay() {
            tokio::select! {
                signal = self.signals.next() => self.signalled(signal),
                Some(query) = self.queries.recv() => self.answer(query),
            }
        }
    }
}
