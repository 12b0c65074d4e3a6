//! Writes a run's record as it goes. A job neither fails nor waits for that, and hears nothing of a home that takes no file.

use std::time::{Duration, Instant, SystemTime};

use paceline_core::lifecycle::Lifecycle;
use paceline_model::checkpoint::fingerprint;
use paceline_model::{JobStatus, Ledger, Record, RunId, RunState, Size, Verdict, exit_code, limits, text};
use paceline_plan::config::Config;
use paceline_process::disk::Disk;
use tokio::task::JoinHandle;

use super::folder::{Folder, REFRESH};

/// A sound disk takes a thousandth of this. It counts from the first write that has not returned.
const WRITTEN_WITHIN: Duration = Duration::from_millis(500);
/// While no attempt runs well, the record is checked after this time, and then after twice as long each time.
/// That keeps a cause which is known early, and corrects an agent that has left the job and recorded its own end.
const FIRST_CHECK: Duration = Duration::from_secs(1);

/// The ledger's attempts, and whether the last is open, and in a stall.
type Position = (u32, bool, bool);

struct Written {
    position: Position,
    at: Instant,
    next_check: Duration,
}

pub(crate) struct Recorder {
    /// `None` once the last record is on its way.
    folder: Option<Folder>,
    job: (String, Size),
    command: String,
    workdir: String,
    disk: Disk,
    written: Option<Written>,
    pending: Option<(Instant, JoinHandle<Option<()>>)>,
}

impl Recorder {
    pub(crate) fn new(config: &Config) -> Self {
        let words = Vec::from_iter(config.workload.command.iter().map(|word| word.to_string_lossy()));
        let command = shlex::try_join(words.iter().map(AsRef::as_ref)).unwrap_or_default();
        let mut workdir = std::env::current_dir().unwrap_or_default();
        workdir.extend(&config.workload.workdir);
        Self {
            folder: Folder::of(&config.workload.env).filter(|_| config.keeps_history),
            job: (config.identity.job.clone(), config.identity.size),
            command: text::line(&command, limits::DETAIL_BYTES),
            workdir: text::line(&workdir.to_string_lossy(), limits::LINE_BYTES),
            disk: Disk::default(),
            written: None,
            pending: None,
        }
    }

    fn busy_since(&self) -> Option<Instant> {
        self.pending.as_ref().filter(|(_, write)| !write.is_finished()).map(|(since, _)| *since)
    }

    pub(crate) fn is_due(&self, lifecycle: &Lifecycle) -> bool {
        let ledger = &lifecycle.hello().ledger;
        let is_stale = |it: &Written| {
            it.position != position(lifecycle)
                || it.at.elapsed() >= if runs_well(lifecycle) { REFRESH } else { it.next_check }
        };
        let goes_on = ledger.run.is_some() && ledger.verdict.is_none();
        self.folder.is_some()
            && goes_on
            && self.written.as_ref().is_none_or(is_stale)
            && self.busy_since().is_none()
    }

    /// With a `verdict`, which may be only this agent's, it is the last.
    pub(crate) fn note(&mut self, lifecycle: &Lifecycle, status: &JobStatus, verdict: Option<&Verdict>) {
        let ledger = &lifecycle.hello().ledger;
        let position = position(lifecycle);
        let checked = self.written.take().filter(|it| it.position == position && !runs_well(lifecycle));
        let next_check = checked.map_or(FIRST_CHECK, |it| REFRESH.min(2 * it.next_check));
        self.written = Some(Written { position, at: Instant::now(), next_check });
        // A spare's stop is not the job's, and in a shared home it would pass for that.
        if ledger.run.is_some()
            && ledger.verdict.is_none()
            && status.machines.iter().all(|it| it.slot.is_none())
        {
            return;
        }
        let record = Record::new(String::new(), status, lifecycle.history());
        let remarks = if verdict.is_some() { lifecycle.remarks() } else { Vec::new() };
        let has_own_word = verdict.is_some() || (ledger.open && lifecycle.state().cause.is_some());
        self.write(
            ledger.run,
            Record { remarks, ..record },
            verdict,
            has_own_word && ledger.verdict.is_none(),
        );
    }

    /// For an agent that could not begin.
    pub(crate) async fn note_refusal(&mut self, mistake: &str) {
        let status = JobStatus::new(&self.job.0, self.job.1, 0, &Ledger::default());
        let verdict = Verdict { exit_code: exit_code::BAD_SETTINGS, reason: mistake.into(), cause: None };
        self.write(None, Record::new(String::new(), &status, &Default::default()), Some(&verdict), true);
        self.finish().await;
    }

    fn write(&mut self, run: Option<RunId>, record: Record, verdict: Option<&Verdict>, is_provisional: bool) {
        let Some(folder) = self.folder.clone() else { return };
        self.folder.take_if(|_| verdict.is_some());
        let record = Record {
            phase: verdict.map_or(record.phase, RunState::of),
            verdict: verdict.cloned(),
            command: Some(self.command.clone()),
            folder: Some(self.workdir.clone()),
            ..record.dated(SystemTime::now())
        };
        let record = Record { run: run.unwrap_or_else(|| stand_in(&record)).to_string(), ..record };
        let since = self.busy_since().unwrap_or_else(Instant::now);
        let write = self.disk.run(limits::DURATION, move || drop(folder.write(record, is_provisional)));
        self.pending = Some((since, tokio::spawn(write)));
    }

    pub(crate) async fn finish(&mut self) {
        if let Some((since, write)) = self.pending.take() {
            let _ = tokio::time::timeout_at((since + WRITTEN_WITHIN).into(), write).await;
        }
    }
}

fn position(lifecycle: &Lifecycle) -> Position {
    let ledger = &lifecycle.hello().ledger;
    (ledger.attempts, ledger.open, lifecycle.is_stalled())
}

fn runs_well(lifecycle: &Lifecycle) -> bool {
    lifecycle.hello().ledger.open && lifecycle.state().cause.is_none()
}

/// For a job that had no attempt. Its agents mostly come to the same one, or they would fill a shared home's history.
fn stand_in(Record { job, command, folder, verdict, ended_at, size, .. }: &Record) -> RunId {
    let minute = ended_at.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs() / 60;
    let why = verdict.as_ref().map(|it| (it.exit_code, it.cause.as_ref().map(|cause| cause.kind)));
    RunId(if *size > 1 {
        fingerprint(format!("{:?}", (job, command, folder, minute, why)))
    } else {
        fastrand::u64(..)
    })
}
