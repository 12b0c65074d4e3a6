//! What people see of a job: the real state machine on simulated time, with made-up machines.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use paceline_core::coordinator::{Coordinator, Effect, StreamId};
use paceline_model::samples::{CPU, CPU_THROTTLED, MEMORY, RESIDENT, SHM};
use paceline_model::*;
use paceline_support::screen;

const GIB: u64 = 1 << 30;
const HEARTBEAT: Duration = Duration::from_secs(2);
const WAITING: &[&str] =
    &["/usr/lib/python3/torch/distributed/distributed_c10d.py:2806 in all_reduce", "train.py:88 in main"];

struct Machine {
    state: State,
    readings: Readings,
    ledger: Ledger,
    admission: u64,
    age: Duration,
    is_connected: bool,
    is_up: bool,
    stack_request: Option<u64>,
    frames: &'static [&'static str],
}

struct Fleet {
    core: Coordinator,
    now: Instant,
    machines: Vec<Machine>,
    policy: Policy,
    /// Each attempt's first progress comes after this long, and goes on for as long as this is set.
    warm_up: Option<Duration>,
}

fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

fn space(used: u64, limit: u64) -> Option<Memory> {
    Some(Memory { used: used * GIB, limit: Some(limit * GIB) })
}

impl Machine {
    fn new(id: u32) -> Self {
        let gpu = |index| Gpu {
            index,
            utilization_percent: Some(97),
            memory_used_bytes: Some(61 * GIB),
            memory_total_bytes: Some(80 * GIB),
            uncorrected_errors: Some(0),
            throttling: None,
        };
        let samples = Samples::default()
            .with_space(MEMORY, space(20, 64))
            .with_space(SHM, space(1, 32))
            .with(CPU_THROTTLED, Some(0.02));
        let readings = Readings {
            address: Some(std::net::Ipv4Addr::from(0x0a00_0001 + id).into()),
            health: Health { samples, gpus: vec![gpu(0), gpu(1)], ..Health::default() },
            ..Readings::default()
        };
        let (state, ledger) = (State { stage: Stage::Ready, ..State::default() }, Ledger::default());
        Self {
            state,
            readings,
            ledger,
            admission: 0,
            age: Duration::ZERO,
            is_connected: false,
            is_up: true,
            stack_request: None,
            frames: WAITING,
        }
    }

    fn stop(&mut self, stage: Stage) {
        (self.state.stage, self.readings.processes, self.readings.running_for) =
            (stage, Vec::new(), Duration::ZERO);
        (self.readings.quiet_for, self.readings.first_progress_after) = (None, None);
    }

    /// Whether it has something new to report.
    fn obey(&mut self, directive: Directive) -> bool {
        (self.stack_request, self.age) = (directive.stack_request, directive.age);
        let Some(order) = directive.order else { return self.stack_request.is_some() };
        let before = self.state.clone();
        (self.ledger, self.admission) = ((*order.ledger).clone(), order.admission);
        match order.want {
            Want::Start(assignment) => {
                self.state =
                    State { stage: Stage::Training, attempt: Some(assignment.attempt), ..State::default() };
                let process = |rank| Process {
                    role: "trainer".into(),
                    rank,
                    pid: 100 + rank % 2,
                    usage: Usage {
                        samples: Samples::default()
                            .with(CPU, Some(1.03))
                            .with(RESIDENT, Some((9 * GIB) as f64)),
                        ..Usage::default()
                    },
                    last_line: "step 4100 loss 0.412".into(),
                    ..Process::default()
                };
                self.readings.processes = [0, 1].map(|local| process(assignment.first_rank + local)).into();
            }
            Want::Stop(_) => self.stop(Stage::Ready),
            Want::Finish => self.stop(Stage::Finished),
            _ => {}
        }
        self.state != before
    }
}

pub(crate) fn policy() -> Policy {
    let hour = seconds(3600);
    Policy {
        last_call: seconds(5),
        set_aside_after: None,
        max_restarts: 2,
        refill_after: hour,
        join_timeout: hour,
        return_timeout: None,
        hang_timeout: HangTimeout::Off,
        replaces_stragglers: false,
        save_every: Default::default(),
        asks_for_copies: false,
        startup_timeout: hour,
    }
}

pub(crate) fn hello(id: u32, size: u32, policy: Policy) -> Hello {
    Hello {
        role: 0,
        job: "team/bert".into(),
        machine: Some(id),
        incarnation: id.into(),
        admission: 0,
        trainers: 2,
        lost_after: seconds(10),
        shape: Shape { size: Size::fixed(size), needs_roster: false, settings: Default::default() },
        policy,
        ledger: Ledger::default(),
        node: Some(format!("gpu-{id}")),
        host_memory: None,
        host_node: None,
        age: Duration::ZERO,
        silence: Duration::ZERO,
    }
}

impl Fleet {
    fn new(size: u32) -> Self {
        let machines = (0..size).map(Machine::new).collect();
        Self {
            core: Coordinator::new(None, 1),
            now: Instant::now(),
            machines,
            policy: policy(),
            warm_up: Some(seconds(30)),
        }
    }

    fn report(&mut self, id: u32) {
        let (size, machine) = (self.machines.len() as u32, &mut self.machines[id as usize]);
        let hello = (!std::mem::replace(&mut machine.is_connected, true)).then(|| Hello {
            admission: machine.admission,
            ledger: machine.ledger.clone(),
            age: machine.age,
            ..hello(id, size, self.policy)
        });
        let stack = |process: &Process| {
            let frames = if process.rank % 2 == 1 { machine.frames } else { WAITING };
            Stack {
                role: process.role.clone(),
                rank: process.rank,
                frames: frames.iter().map(|frame| frame.to_string()).collect(),
                ..Stack::default()
            }
        };
        let stacks = machine.stack_request.map(|stack_request| Stacks {
            stack_request,
            stacks: machine.readings.processes.iter().map(stack).collect(),
        });
        let (state, readings) = (machine.state.clone(), machine.readings.clone());
        self.core.report(
            self.now,
            StreamId(id.into()),
            None,
            Report { hello: hello.map(Box::new), state, readings, stacks, excerpt: None },
        );
    }

    fn exchange(&mut self) {
        let mut reporting: VecDeque<_> =
            (0..).zip(&self.machines).filter(|(_, machine)| machine.is_up).map(|(id, _)| id).collect();
        while let Some(id) = reporting.pop_front() {
            self.report(id);
            for effect in self.core.take_effects() {
                let Effect::Send(StreamId(to), directive) = effect else { continue };
                let (machine, is_answer) =
                    (&mut self.machines[to as usize], to == u64::from(id) && directive.order.is_none());
                if machine.is_up && machine.obey(directive) && !is_answer {
                    reporting.push_back(to as u32);
                }
            }
        }
    }

    fn pass(&mut self, time: Duration) {
        self.exchange();
        for _ in 0..time.as_secs() / HEARTBEAT.as_secs() {
            self.now += HEARTBEAT;
            for Machine { state, readings, age, .. } in &mut self.machines {
                *age += HEARTBEAT;
                if state.stage == Stage::Training {
                    readings.running_for += HEARTBEAT;
                    let first_progress = self.warm_up.filter(|warm_up| readings.running_for >= *warm_up);
                    readings.quiet_for = first_progress
                        .map(|_| Duration::ZERO)
                        .or(readings.quiet_for.map(|quiet| quiet + HEARTBEAT));
                    readings.first_progress_after = readings.first_progress_after.or(first_progress);
                    readings.processes.iter_mut().for_each(|process| process.quiet_for = readings.quiet_for);
                }
            }
            self.exchange();
        }
    }

    fn raise(&mut self, id: u32) {
        let machine = &mut self.machines[id as usize];
        let cause = Failure::new(FailureKind::Exception, Some(id), "ValueError: the loss is NaN")
            .with_detail("Traceback (most recent call last):\n  File \"train.py\", line 90, in main\nValueError: the loss is NaN")
            .during(machine.state.attempt.unwrap(), machine.readings.running_for);
        machine.state.cause = Some(Failure {
            role: Some("trainer".into()),
            rank: Some(2 * id + 1),
            exit_code: Some(1),
            ..cause
        });
        machine.stop(Stage::Ready);
    }

    fn status(&self) -> JobStatus {
        self.core.status(self.now, "team/bert", Detail::Only(Some(0))).unwrap()
    }

    fn screen(&self) -> String {
        screen::job(&self.status(), Some(0), false)
    }

    fn times(&self) -> [u64; 4] {
        self.status().time.named().map(|(_, time)| time.as_secs())
    }
}

#[test]
fn waiting() {
    let mut fleet = Fleet::new(12);
    [2, 7, 8, 9].into_iter().for_each(|id| fleet.machines[id].is_up = false);
    fleet.pass(seconds(42));
    insta::assert_snapshot!(fleet.screen());
}

#[test]
fn running() {
    let mut fleet = Fleet::new(2);
    fleet.pass(seconds(600));
    fleet.raise(1);
    fleet.pass(seconds(7200));
    fleet.warm_up = None;
    fleet.pass(seconds(4));
    insta::assert_snapshot!(fleet.screen());

    let mut status = fleet.status();
    assert!(screen::job(&status, None, true).starts_with("\x1b[32mAttempt 1 running"));
    status.machines[0].processes[0].last_line = "\x1b[2J\nforged".into();
    let shown = screen::job(&status, Some(0), false);
    assert!(!shown.contains('\x1b') && !shown.contains("\nforged"));
}

#[test]
fn a_thousand_machines_fit_a_screen_with_the_unhealthy_first() {
    let mut fleet = Fleet::new(1000);
    fleet.machines[100..400].iter_mut().for_each(|machine| {
        machine.readings.health.samples.extend(Samples::default().with(CPU_THROTTLED, Some(0.7)))
    });
    fleet.machines[512].readings.health.samples.extend(Samples::default().with_space(MEMORY, space(63, 64)));
    fleet.machines[870].readings.health.gpus[1].uncorrected_errors = Some(3);
    fleet.pass(seconds(34));
    fleet.machines[999].is_up = false;
    fleet.pass(seconds(6));
    insta::assert_snapshot!(fleet.screen());
    assert!(fleet.screen().lines().count() <= 24);
}

#[test]
fn hung() {
    let mut fleet = Fleet::new(64);
    fleet.pass(seconds(300));
    (fleet.warm_up, fleet.machines[17].frames) =
        (None, &["loader.py:31 in read_shard", "train.py:80 in main"]);
    fleet.pass(seconds(720));
    insta::assert_snapshot!(fleet.screen());

    // It was only slow, so the silence was work after all.
    fleet.warm_up = Some(Duration::ZERO);
    fleet.pass(seconds(2));
    assert_eq!((fleet.status().is_training(), fleet.times()), (true, [0, 30, 992, 0]));
}

#[test]
fn failed() {
    let mut fleet = Fleet::new(3);
    for id in [2, 0, 2] {
        fleet.pass(seconds(90));
        fleet.raise(id);
    }
    fleet.pass(seconds(60));
    insta::assert_snapshot!(fleet.screen());
    insta::assert_snapshot!("jobs", screen::jobs(&fleet.core.summaries(fleet.now), false));
}

#[test]
fn a_job_that_keeps_failing_is_trouble_until_it_has_settled() {
    let (mut fleet, trouble) = (Fleet::new(2), |fleet: &Fleet| fleet.status().trouble.map(|it| it.text));
    for expected in [None, Some("2 failures within 30m".to_owned())] {
        fleet.pass(seconds(60));
        fleet.raise(1);
        fleet.pass(seconds(60));
        assert_eq!(trouble(&fleet), expected);
    }
    fleet.pass(seconds(1800));
    assert_eq!(trouble(&fleet), None);
}

#[test]
fn a_count_that_begins_again_in_each_epoch_is_no_work_redone_and_its_silence_is_trouble() {
    fn step(fleet: &mut Fleet, latest: u64, latest_ago: Duration) {
        let steps =
            Steps { first: 1, latest, latest_ago, time: Some(HEARTBEAT), is_named: true, ..Steps::default() };
        fleet.machines[0].readings.training.steps = Some(steps);
        fleet.pass(HEARTBEAT);
    }
    let mut fleet = Fleet::new(1);
    fleet.pass(HEARTBEAT);
    (1..=60).for_each(|latest| step(&mut fleet, latest, Duration::ZERO));
    fleet.raise(0);
    fleet.exchange();
    (1..=60).chain(1..=30).for_each(|latest| step(&mut fleet, latest, Duration::ZERO));
    assert_eq!((fleet.status().steps_redone, fleet.status().trouble), (0, None));
    fleet.warm_up = None;
    (1..=20).for_each(|beats| step(&mut fleet, 30, HEARTBEAT * beats));
    assert_eq!(fleet.status().trouble.unwrap().text, "no progress for 40s");
}

#[test]
fn a_hangs_silence_is_lost_time_and_a_new_coordinator_keeps_the_books() {
    let mut fleet = Fleet::new(2);
    (fleet.policy.hang_timeout, fleet.machines[1].is_up) = (HangTimeout::After(seconds(60)), false);
    fleet.pass(seconds(20));
    fleet.machines[1].is_up = true;
    fleet.pass(seconds(100));
    fleet.warm_up = None;
    fleet.pass(seconds(62));
    fleet.warm_up = Some(seconds(10));
    fleet.pass(seconds(50));
    assert_eq!(
        (fleet.times(), fleet.status().failure_counts),
        ([20, 40, 110, 62], [(FailureKind::Hang, 1)].into())
    );

    fleet.core = Coordinator::new(None, 2);
    fleet.machines.iter_mut().for_each(|machine| machine.is_connected = false);
    fleet.pass(seconds(8));
    assert_eq!((fleet.times(), fleet.status().attempt), ([20, 40, 118, 62], 1));
}
