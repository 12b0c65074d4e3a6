//! The document that `agent status --json` prints.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::checkpoint::CheckpointStatus;
use crate::samples::{CPU, CPU_THROTTLED, MEMORY, RESIDENT, SHM};
use crate::serial::{named, optional_seconds, seconds};
use crate::{
    Account, Concern, ConcernKind, Failure, FailureKind, Feature, Fetched, Finding, Gpu, Ledger, Process,
    Readings, Samples, Size, Span, Stage, State, Steps, Straggler, Times, Verdict, Warmth, exit_code, limits,
    text,
};

/// Which machines come with their processes and GPUs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Detail {
    All,
    Only(Option<u32>),
}

impl Detail {
    pub fn includes(self, machine: u32) -> bool {
        self == Self::All || self == Self::Only(Some(machine))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct JobStatus {
    pub job: String,
    pub run: Option<String>,
    pub phase: Phase,
    #[serde(rename = "phase_seconds", with = "seconds")]
    pub phase_for: Duration,
    /// The attempt under way, or the one that the job waits to start.
    pub attempt: u32,
    /// Restarts after a failure. A preemption is not one.
    pub restarts: u32,
    pub restarts_left: u32,
    /// The machines of that attempt. It is between the next two.
    pub size: u32,
    pub min_size: u32,
    pub max_size: u32,
    pub spares: u32,
    pub waiting_for: Vec<u32>,
    /// Since the latest progress anywhere in the running attempt. Absent before the first.
    #[serde(rename = "progress_age_seconds", with = "optional_seconds")]
    pub progress_age: Option<Duration>,
    /// A long silence that has stopped nothing so far.
    pub stall: Option<Failure>,
    /// The gravest of its machines' concerns, its findings, its repeated failures and its silence. Only a coordinator fills it in.
    pub trouble: Option<Trouble>,
    /// The latest, of whichever attempt.
    pub step: Option<u64>,
    pub total_steps: Option<u64>,
    /// These two are known only while an attempt runs.
    pub step_seconds: Option<f64>,
    #[serde(rename = "time_left_seconds", with = "optional_seconds")]
    pub time_left: Option<Duration>,
    pub steps_redone: u64,
    /// The slowest first.
    pub stragglers: Vec<Straggler>,
    /// The next two are absent from the last release's.
    #[serde(default)]
    pub findings: Vec<Finding>,
    #[serde(default)]
    pub hook: Vec<Feature>,
    pub checkpoint: Option<CheckpointStatus>,
    pub time: Times,
    pub goodput: f64,
    pub attempts: Vec<Span>,
    pub machines: Vec<MachineStatus>,
    pub failures: Vec<Failure>,
    pub failure_counts: BTreeMap<FailureKind, u32>,
    pub verdict: Option<Verdict>,
    /// Set when an agent answers from its own knowledge.
    pub coordinator_error: Option<String>,
}

impl JobStatus {
    /// What the ledger alone tells. The caller adds the machines and the time.
    pub fn new(job: &str, bounds: Size, max_restarts: u32, ledger: &Ledger) -> Self {
        let phase = match ledger.verdict.as_ref().map(|verdict| verdict.exit_code) {
            Some(exit_code::SUCCESS) => Phase::Succeeded,
            Some(exit_code::CANCELLED) => Phase::Cancelled,
            Some(_) => Phase::Failed,
            None if ledger.open => Phase::Running,
            None => Phase::Waiting,
        };
        Self {
            job: job.to_owned(),
            run: ledger.run.map(|run| run.to_string()),
            phase,
            attempt: if phase == Phase::Waiting { ledger.attempts } else { ledger.attempt().unwrap_or(0) },
            restarts: ledger.restarts,
            restarts_left: max_restarts.saturating_sub(ledger.spent),
            size: Some(ledger.members.size()).filter(|size| *size > 0).unwrap_or(bounds.most),
            min_size: bounds.least,
            max_size: bounds.most,
            spares: bounds.spares,
            failure_counts: ledger.account.failures.clone(),
            failures: ledger.failures.clone(),
            verdict: ledger.verdict.clone(),
            findings: ledger.findings.clone(),
            ..Self::default()
        }
    }

    pub fn set_time(&mut self, account: Account, age: Duration) {
        (self.time, self.step, self.steps_redone) =
            (account.times(age), account.step(), account.steps_redone());
        (self.goodput, self.attempts) = (self.time.goodput(), account.spans);
    }

    /// For the latest attempt's steps.
    pub fn set_pace(&mut self, steps: Option<Steps>) {
        let Some(Steps { latest, total, time, .. }) = steps else { return };
        let time = time.filter(|_| self.phase == Phase::Running);
        (self.total_steps, self.step_seconds) = (total, time.map(|time| time.as_micros() as f64 / 1e6));
        let left = total.map(|total| u32::try_from(total.saturating_sub(latest)).unwrap_or(u32::MAX));
        self.time_left = time.zip(left).map(|(time, left)| time.saturating_mul(left).min(limits::DURATION));
    }

    /// Adds one machine's. A feature that is off on any machine is off.
    pub fn add_features(&mut self, features: &[Feature]) {
        for new in features {
            let has_room = self.hook.len() < limits::FEATURES;
            match self.hook.iter_mut().find(|known| known.name == new.name) {
                Some(known) if known.why_off.is_none() => known.clone_from(new),
                None if has_room => self.hook.push(new.clone()),
                _ => {}
            }
        }
    }

    /// "step 4100 of 10000, 250ms each, 24m left".
    pub fn steps_in_words(&self) -> Option<String> {
        let time = self.step_seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
        let parts = [
            Some(format!("step {}", self.step?)),
            self.total_steps.map(|total| format!(" of {total}")),
            time.map(|time| format!(", {} each", text::precise_duration(time))),
            self.time_left.map(|left| format!(", {} left", text::duration(left))),
            (self.steps_redone > 0).then(|| format!(", {} redone", self.steps_redone)),
        ];
        Some(parts.into_iter().flatten().collect())
    }

    /// "4 machines", "3 machines (2 to 4)" or "4 machines and 1 spare".
    pub fn size_in_words(&self) -> String {
        let range =
            (self.min_size < self.max_size).then(|| format!(" ({} to {})", self.min_size, self.max_size));
        let spares = (self.spares > 0).then(|| format!(" and {}", text::counted(self.spares, "spare")));
        [Some(text::counted(self.size, "machine")), range, spares].into_iter().flatten().collect()
    }

    /// Every failure that it holds.
    pub fn failures_mut(&mut self) -> impl Iterator<Item = &mut Failure> {
        let cause = self.verdict.as_mut().and_then(|verdict| verdict.cause.as_mut());
        self.failures.iter_mut().chain(&mut self.stall).chain(cause)
    }

    pub fn is_training(&self) -> bool {
        self.phase == Phase::Running && self.stall.is_none()
    }

    /// The job waits for it, or something is amiss with it.
    pub fn needs_attention(&self, machine: &MachineStatus) -> bool {
        machine.state.is_absent()
            || matches!(machine.state, MachineState::SetAside | MachineState::Leaving)
            || !machine.concerns.is_empty()
            || self.waiting_for.binary_search(&machine.id).is_ok()
    }

    /// Call it when the machines and the findings are in place.
    pub fn find_trouble(&mut self) {
        let mut machines = if self.verdict.is_none() { self.unhealthy() } else { Vec::new() };
        machines.retain(|machine| !machine.concerns.is_empty());
        let of_a_machine =
            machines.first().and_then(|it| Some((it, it.concerns.first()?))).map(|(machine, concern)| {
                let others = (machines.len() > 1).then(|| format!("; and {} more", machines.len() - 1));
                let node = text::on_node(machine.node.as_deref());
                Trouble {
                    grave: machines
                        .iter()
                        .filter(|it| it.slot.is_some())
                        .flat_map(|it| &it.concerns)
                        .any(|it| it.kind.is_grave()),
                    text: format!(
                        "machine {}: {}{node}{}",
                        machine.id,
                        concern.text,
                        others.unwrap_or_default()
                    ),
                }
            });
        let finding =
            self.findings.first().map(|it| Trouble { grave: false, text: it.kind.in_general().into() });
        self.trouble = of_a_machine.or(finding).or_else(|| self.crash_loop());
    }

    fn crash_loop(&self) -> Option<Trouble> {
        const LATELY: Duration = Duration::from_secs(1800);
        let is_recent = |failure: &&Failure| {
            let span = self.attempts.iter().find(|span| Some(span.attempt) == failure.attempt);
            span.and_then(|span| span.ended)
                .is_some_and(|ended| self.time.total().saturating_sub(ended) < LATELY)
        };
        let count = self.failures.iter().filter(|it| !it.lets_trainers_save()).filter(is_recent).count();
        let text = format!("{count} failures within {}", text::duration(LATELY));
        (count > 1 && self.verdict.is_none()).then_some(Trouble { grave: false, text })
    }

    /// The machines to look at, the most urgent first.
    pub fn unhealthy(&self) -> Vec<&MachineStatus> {
        let mut machines: Vec<_> =
            self.machines.iter().filter(|machine| self.needs_attention(machine)).collect();
        machines.sort_by_key(|machine| {
            let gravest = machine.concerns.first().map(|concern| concern.kind);
            (machine.state.min(MachineState::Stopping), gravest.is_none(), gravest, machine.state)
        });
        machines
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Trouble {
    /// A rank cannot go on, or should not.
    pub grave: bool,
    pub text: String,
}

named!(#[derive(Default)] Phase {
    #[default]
    Waiting = "waiting",
    Running = "running",
    Stopping = "stopping",
    Succeeded = "succeeded",
    Failed = "failed",
    Cancelled = "cancelled",
});

// In the order in which they deserve a reader's attention.
named!(MachineState {
    Lost = "lost",
    Missing = "missing",
    SetAside = "set_aside",
    Leaving = "leaving",
    Stopping = "stopping",
    Preparing = "preparing",
    Ready = "ready",
    /// Ready, and not needed for now.
    Spare = "spare",
    Running = "running",
    Done = "done",
    Finished = "finished",
});

impl MachineState {
    pub fn is_absent(self) -> bool {
        matches!(self, Self::Lost | Self::Missing)
    }
}

named!(SetAsideReason {
    /// Or the set-up, or a fetch.
    Check = "check",
    Failures = "failures",
});

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SetAside {
    pub reason: SetAsideReason,
    pub text: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct MachineStatus {
    pub id: u32,
    /// It gives the ranks, `MACHINE_ID` and the partition. Absent for a machine that has no part for now.
    pub slot: Option<u32>,
    pub set_aside: Option<SetAside>,
    pub node: Option<String>,
    pub address: Option<IpAddr>,
    pub state: MachineState,
    pub memory_used_bytes: Option<u64>,
    pub memory_limit_bytes: Option<u64>,
    pub shm_used_bytes: Option<u64>,
    pub shm_size_bytes: Option<u64>,
    /// From 0 to 1.
    pub cpu_throttled: Option<f64>,
    /// The mean of its GPUs.
    pub gpu_utilization_percent: Option<u32>,
    #[serde(rename = "progress_age_seconds", with = "optional_seconds")]
    pub progress_age: Option<Duration>,
    /// Only while it fetches its data.
    pub fetched: Option<Fetched>,
    /// The gravest first.
    pub concerns: Vec<Concern>,
    pub gpus: Vec<Gpu>,
    pub processes: Vec<ProcessStatus>,
    /// Those that have no field above.
    pub samples: Samples,
}

impl MachineStatus {
    /// `readings` were taken `age` ago.
    pub fn new(
        id: u32,
        slot: Option<u32>,
        state: &State,
        readings: &Readings,
        age: Duration,
        detail: Detail,
    ) -> Self {
        let (health, is_detailed) = (&readings.health, detail.includes(id));
        let utilizations = || health.gpus.iter().filter_map(|gpu| gpu.utilization_percent);
        let processes = readings.processes.iter().filter(|_| is_detailed);
        let mut samples = health.samples.clone().aged(age);
        let (memory, shm) = (samples.take_space(MEMORY), samples.take_space(SHM));
        let mut status = Self {
            id,
            slot,
            set_aside: None,
            node: None,
            address: readings.address,
            state: match state.stage {
                Stage::Finished => MachineState::Finished,
                _ if state.leaving => MachineState::Leaving,
                Stage::Preparing => MachineState::Preparing,
                Stage::Ready if slot.is_none() => MachineState::Spare,
                Stage::Ready => MachineState::Ready,
                Stage::Training | Stage::Serving if state.cause.is_some() => MachineState::Stopping,
                Stage::Training | Stage::Serving => MachineState::Running,
                Stage::Done => MachineState::Done,
                Stage::Stopping => MachineState::Stopping,
            },
            memory_used_bytes: memory.map(|memory| memory.used),
            memory_limit_bytes: memory.and_then(|memory| memory.limit),
            shm_used_bytes: shm.map(|shm| shm.used),
            shm_size_bytes: shm.and_then(|shm| shm.limit),
            cpu_throttled: samples.take(CPU_THROTTLED),
            gpu_utilization_percent: utilizations().sum::<u32>().checked_div(utilizations().count() as u32),
            progress_age: readings.quiet_for.map(|quiet| quiet + age),
            fetched: readings.fetched,
            concerns: readings.concerns(),
            gpus: if is_detailed { health.gpus.clone() } else { Vec::new() },
            processes: processes.map(|process| ProcessStatus::new(process, age)).collect(),
            samples,
        };
        if let Some(unfit) = &state.unfit {
            status.put_aside(SetAsideReason::Check, unfit.summary.clone());
        }
        status
    }

    pub fn put_aside(&mut self, reason: SetAsideReason, text: String) {
        // The job has gone on without one whose processes cannot be killed.
        let is_stuck = self.state == MachineState::Stopping && self.slot.is_none();
        if is_stuck
            || matches!(self.state, MachineState::Preparing | MachineState::Ready | MachineState::Spare)
        {
            self.state = MachineState::SetAside;
            self.concerns.insert(0, Concern { kind: ConcernKind::SetAside, text: text.clone() });
            self.set_aside = Some(SetAside { reason, text });
        }
    }

    pub fn missing(id: u32, slot: Option<u32>) -> Self {
        let unknown =
            Self::new(id, slot, &State::default(), &Readings::default(), Duration::ZERO, Detail::All);
        Self { state: MachineState::Missing, ..unknown }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ProcessStatus {
    pub role: String,
    pub rank: u32,
    pub pid: u32,
    /// `running`, `exited` or `killed`; or under `--warm`, `warming` or `parked`.
    pub state: String,
    pub exit_code: Option<u8>,
    pub signal: Option<u8>,
    pub cpu_cores: Option<f64>,
    pub memory_bytes: Option<u64>,
    pub listening: Option<bool>,
    pub condition: Option<String>,
    #[serde(rename = "output_age_seconds", with = "optional_seconds")]
    pub output_age: Option<Duration>,
    pub last_line: String,
    /// Those that have no field above.
    pub samples: Samples,
}

impl ProcessStatus {
    fn new(process: &Process, age: Duration) -> Self {
        let Process { role, rank, pid, exit_code, signal, usage, quiet_for, last_line, warmth } =
            process.clone();
        let state = match (exit_code, signal, warmth) {
            (Some(_), ..) => "exited",
            (_, Some(_), _) => "killed",
            (.., Some(Warmth::Warming)) => "warming",
            (.., Some(Warmth::Parked)) => "parked",
            _ => "running",
        };
        let mut samples = usage.samples.aged(age);
        Self {
            role,
            rank,
            pid,
            state: state.into(),
            exit_code,
            signal,
            cpu_cores: samples.take(CPU),
            memory_bytes: samples.take(RESIDENT).map(|bytes| bytes as u64),
            listening: usage.listening,
            condition: usage.condition,
            output_age: quiet_for.map(|quiet| quiet + age),
            last_line,
            samples,
        }
    }
}
