//! Why an attempt or a job ended, and which of several causes came first.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::checkpoint::Unreadable;
use crate::{Cost, FailureKind, Fatality, Footprint, Scope, libraries, limits, text, traceback};

pub const SHM_IS_MEMORY: &str = "files in /dev/shm count toward the pod's memory limit; raise that limit, or use fewer loader workers or a smaller prefetch";

pub const OUT_OF_MEMORY: &str = "the pod is out of memory";

/// The hint when a task of `srun` or `mpirun` is gone.
pub const NO_REPLACEMENT: &str = "no task is started again, so submit the job again; with --spares it could have gone on, unless that was machine 0";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Failure {
    pub kind: FailureKind,
    /// Absent for a failure that belongs to no attempt, such as a failed check.
    pub attempt: Option<u32>,
    pub machine: Option<u32>,
    /// Where that machine was at the time.
    pub node: Option<String>,
    pub role: Option<String>,
    pub rank: Option<u32>,
    pub exit_code: Option<u8>,
    pub signal: Option<u8>,
    /// Since the attempt started.
    #[serde(rename = "after_seconds", with = "crate::serial::seconds")]
    pub after: Duration,
    pub fatal: Fatality,
    pub summary: String,
    /// A traceback, the last lines of output, or the stacks of a hang.
    pub detail: String,
    /// What to try.
    pub hint: String,
    #[serde(skip)]
    pub unreadable: Option<Box<Unreadable>>,
}

impl Failure {
    pub fn new(kind: FailureKind, machine: Option<u32>, summary: impl AsRef<str>) -> Self {
        Self {
            kind,
            attempt: None,
            machine,
            node: None,
            role: None,
            rank: None,
            exit_code: None,
            signal: None,
            after: Duration::ZERO,
            fatal: Fatality::of(kind, false),
            summary: text::line(summary.as_ref(), limits::LINE_BYTES),
            detail: String::new(),
            hint: String::new(),
            unreadable: None,
        }
    }

    /// The same evidence, as a failure of another kind.
    pub fn of_kind(self, kind: FailureKind) -> Self {
        Self { kind, fatal: Fatality::of(kind, false), ..self }
    }

    /// No retry can help, whatever its kind.
    pub fn permanent(self) -> Self {
        Self { fatal: Fatality::of(self.kind, true), ..self }
    }

    /// The job can try again without the machine, whatever its kind.
    pub fn retried(self) -> Self {
        Self { fatal: Fatality::as_reported(false), ..self }
    }

    /// `is_preparing` says that it was found as its machine got ready for an attempt.
    pub fn scope(&self, is_preparing: bool) -> Scope {
        self.fatal.scope(self.kind, is_preparing)
    }

    /// Whether the command failed by itself. SIGKILL comes from outside.
    pub fn is_the_commands_error(&self) -> bool {
        use FailureKind::*;
        matches!(self.kind, Exception | Exited | BadOutput | FinishedEarly)
            || (self.kind == Killed && self.shells_code().is_some_and(|code| code != 128 + 9))
    }

    /// Its exit code, or the one that a shell gives for its signal.
    pub fn shells_code(&self) -> Option<u8> {
        self.exit_code.or(self.signal.map(|signal| signal.saturating_add(128)))
    }

    pub fn is_fatal(&self) -> bool {
        self.scope(false) == Scope::Job
    }

    pub fn during(self, attempt: u32, after: Duration) -> Self {
        Self { attempt: Some(attempt), after, ..self }
    }

    /// Unless it names one already.
    pub fn on_node(self, node: Option<&str>) -> Self {
        Self { node: self.node.or(node.map(Into::into)), ..self }
    }

    /// For a table that has a column for the node.
    pub fn without_node(&self) -> Self {
        Self { node: None, ..self.clone() }
    }

    pub fn with_summary(self, summary: &str) -> Self {
        Self { summary: text::line(summary, limits::LINE_BYTES), ..self }
    }

    pub fn with_detail(self, detail: &str) -> Self {
        Self { detail: text::block(detail.trim_end(), limits::DETAIL_BYTES), ..self }
    }

    pub fn with_traceback(self, traceback: &str) -> Self {
        let printable = text::block(traceback.trim_end(), usize::MAX);
        Self { detail: traceback::shortened(&printable, limits::DETAIL_BYTES), ..self }
    }

    /// A hung job mostly ends by a deadline or a deletion, which must not hide where it hung.
    pub fn during_stall(self, stall: &str) -> Self {
        if self.kind == FailureKind::Hang {
            return self;
        }
        let own = traceback::shortened(&self.detail, limits::DETAIL_BYTES / 2);
        let summary = format!("{}, during a stall", self.summary);
        self.with_summary(&summary).with_detail(format!("{own}\nBefore that, {stall}").trim())
    }

    pub fn with_hint(self, hint: &str) -> Self {
        Self { hint: text::line(hint, limits::LINE_BYTES), ..self }
    }

    /// Its kind, machine and time, and nothing that the job wrote.
    pub fn without_text(&self) -> Self {
        let bare = Self::new(self.kind, self.machine, self.kind.name().replace('_', " "));
        Self { attempt: self.attempt, after: self.after, fatal: self.fatal, ..bare }
    }

    /// For a machine that vanished. Kubernetes kills the agent too when a pod runs out of memory,
    /// so the last reading is the only evidence left.
    pub fn with_last_memory(self, footprint: Option<Footprint>) -> Self {
        let Some(footprint @ Footprint { memory, shm }) = footprint else { return self };
        if footprint.is_mostly_shm() {
            let summary = format!(
                "/dev/shm was filling its memory, with {} of the {memory} in use: {}",
                text::bytes(shm),
                self.summary
            );
            return self.with_summary(&summary).with_hint(SHM_IS_MEMORY);
        }
        let summary = format!("{}; its last known memory use was {memory}", self.summary);
        let failure = self.with_summary(&summary);
        match memory.is_nearly_full() {
            true => failure.with_hint("it was near its memory limit: look for OOMKilled in the pod's status"),
            false => failure,
        }
    }

    /// Whether this is the better explanation. Within a rank the earlier one is: all count from
    /// the coordinator's start of the attempt, so no clocks are compared.
    pub fn outranks(&self, other: &Self) -> bool {
        let key = |failure: &Self| (failure.kind.treatment().rank, failure.after);
        key(self) < key(other)
    }

    /// Whether the trainers are given the chance to write a checkpoint.
    pub fn lets_trainers_save(&self) -> bool {
        self.kind.treatment().cost == Cost::Free
    }

    /// Whether gloo aborted this rank over a collective of the wrong size, which may have been another's.
    pub fn is_mismatch(&self) -> bool {
        self.kind == FailureKind::Killed && self.summary.starts_with(libraries::MISMATCH)
    }

    /// A peer's error may be known before the abort that led to it.
    pub fn may_be_mismatch(&self) -> bool {
        self.is_mismatch() || (self.kind == FailureKind::PeerError && self.summary.contains("gloo"))
    }

    pub fn may_be_of_a_gpu(&self) -> bool {
        self.kind == FailureKind::Hang || libraries::GPU_WORDS.iter().any(|word| self.summary.contains(word))
    }

    /// Such as "trainer rank 3".
    pub fn process(&self) -> Option<String> {
        self.role.as_ref().zip(self.rank).map(|(role, rank)| format!("{role} rank {rank}"))
    }

    /// Where and what, on one line.
    pub fn headline(&self) -> String {
        let machine = self.machine.map(|machine| format!("machine {machine}"));
        let place = machine.into_iter().chain(self.process()).collect::<Vec<_>>().join(", ");
        let joint = if place.is_empty() { "" } else { ": " };
        format!("{place}{joint}{}{}", self.summary, text::on_node(self.node.as_deref()))
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // The hint comes before the detail, because Kubernetes cuts the termination message short.
        write!(f, "{}", self.headline())?;
        if !self.hint.is_empty() {
            write!(f, "\n  try: {}", self.hint)?;
        }
        write!(f, "{}", text::quoted(&self.detail))
    }
}
