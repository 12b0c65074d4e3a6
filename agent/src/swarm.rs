//! Agents without processes, for the benchmarks. Their decisions and their links are the real ones.

use std::cell::Cell;
use std::collections::VecDeque;
use std::net::Ipv4Addr;
use std::rc::Rc;
use std::time::{Duration, Instant};

use paceline_core::lifecycle::{Action, Event, Lifecycle};
use paceline_model::{
    Collective, Failure, FailureKind, Group, Health, Hello, Memory, Presence, Probed, Process, Readings,
    Report, Samples, Stack, Stacks, Stage, Steps, Timing, Training, Usage, samples,
};
use paceline_plan::config::{Config, Mode};
use paceline_plan::host::Host;
use paceline_plan::identity::Meeting;
use paceline_plan::settings::Env;
use paceline_plan::usage;
use paceline_process::PROGRESS_AGE;
use paceline_support::clock;
use tokio::sync::Notify;

use crate::link::{News, Remote, Route, Uplink};

const TRAINERS: u32 = 8;
const STEP: Duration = Duration::from_millis(50);

pub struct Swarm {
    config: Config,
    shared: Rc<Shared>,
    attempts: u64,
}

#[derive(Default)]
struct Shared {
    starts: Cell<u64>,
    all_started: Notify,
    streams_dropped: Cell<u64>,
    stuck_since: Cell<Option<Instant>>,
    /// For the last machine.
    kill: Notify,
}

struct Imitation {
    lifecycle: Lifecycle,
    uplink: Option<Uplink>,
    events: VecDeque<Event>,
    started: Option<Instant>,
    shared: Rc<Shared>,
}

impl Swarm {
    pub fn new(size: u32, coordinator: &str) -> Result<Self, String> {
        let line = format!(
            "--job=swarm --machines={size} --machine-id=0 --coordinator={coordinator} --procs={TRAINERS} --max-restarts=1000 -- none"
        );
        let flags =
            usage::run_command().try_get_matches_from(line.split(' ')).map_err(|error| error.to_string())?;
        let (config, _) =
            crate::settings::read(&flags, &Env::default(), Host::default(), Mode::Run(Vec::new()))?;
        Ok(Self { config, shared: Rc::default(), attempts: 0 })
    }

    /// Call it once, within a `LocalSet`.
    pub fn attend(&self) {
        let (config, Meeting::Standalone(coordinator)) = (&self.config, &self.config.identity.meeting) else {
            return;
        };
        for machine in 0..config.identity.size.most {
            let hello = Hello {
                machine: Some(machine),
                node: Some(format!("gpu-{machine}")),
                ..config.hello(fastrand::u64(..))
            };
            let lifecycle = Lifecycle::new(Instant::now(), hello, crate::settings::rules(config));
            let imitation = Imitation {
                lifecycle,
                uplink: None,
                events: VecDeque::new(),
                started: None,
                shared: self.shared.clone(),
            };
            tokio::task::spawn_local(
                imitation.live(Route::Remote(Remote::new(config, &Default::default(), coordinator).into())),
            );
        }
    }

    pub fn kill_a_trainer(&self) {
        self.shared.kill.notify_one();
    }

    pub fn stall(&self) {
        self.shared.stuck_since.set(Some(Instant::now()));
    }

    /// Until every machine has been told to start it.
    pub async fn await_next_attempt(&mut self) {
        self.attempts += 1;
        while self.shared.starts.get() < self.attempts * u64::from(self.config.identity.size.most) {
            self.shared.all_started.notified().await;
        }
    }

    /// Of agents that were running.
    pub fn streams_dropped(&self) -> u64 {
        self.shared.streams_dropped.get()
    }
}

impl Imitation {
    async fn live(mut self, route: Route) {
        let (mut link, shared, hello) = (route.keep_connected(), self.shared.clone(), self.lifecycle.hello());
        let (machine, is_last) = (hello.machine, hello.machine == Some(hello.shape.size.most - 1));
        loop {
            self.settle();
            tokio::select! {
                () = clock::sleep_until(self.lifecycle.next_deadline()) => self.lifecycle.tick(Instant::now()),
                Some(news) = link.recv() => self.hear(news),
                () = shared.kill.notified(), if is_last => {
                    let cause = Failure::new(FailureKind::Killed, machine, "was killed by SIGKILL").with_detail(&"step 1 loss 0.5\n".repeat(20));
                    self.events.push_back(Event::Failed(cause.during(self.lifecycle.state().attempt.unwrap_or(0), self.running_for())));
                }
            }
        }
    }

    fn hear(&mut self, news: News) {
        match news {
            News::Connected(uplink) => {
                self.shared
                    .streams_dropped
                    .update(|count| count + u64::from(self.lifecycle.state().attempt.is_some()));
                self.uplink = Some(uplink);
                self.events.push_back(Event::Connected);
            }
            News::Event(event) => self.events.push_back(event),
        }
    }

    fn settle(&mut self) {
        loop {
            self.lifecycle.take_actions().into_iter().for_each(|action| self.perform(action));
            let Some(event) = self.events.pop_front() else { return };
            self.lifecycle.handle(Instant::now(), event);
        }
    }

    fn perform(&mut self, action: Action) {
        match action {
            Action::Report { hello, state } => self.report(Report { hello, state, ..Report::default() }),
            Action::TakeStacks { request } => {
                let stacks = Some(Stacks { stack_request: request, stacks: self.stacks() });
                self.report(Report { state: self.lifecycle.state().clone(), stacks, ..Report::default() });
            }
            Action::Redial => self.uplink = None,
            Action::Prepare(_) => self.events.push_back(Event::Prepared(None)),
            // The round through the coordinator is real, and the dialing is not.
            Action::Probe(Some(peer)) => self.events.push_back(Event::Probed(Probed { peer, error: None })),
            Action::Start(assignment) => {
                self.started = Some(Instant::now());
                self.events.push_back(Event::Started);
                self.shared.starts.update(|starts| starts + 1);
                if self.shared.starts.get().is_multiple_of(assignment.machines.into()) {
                    self.shared.all_started.notify_one();
                }
            }
            Action::Collect(_) => self.events.push_back(Event::Collected(None)),
            Action::Stop { .. } => {
                self.started = None;
                self.events.push_back(Event::Reaped);
            }
            _ => {}
        }
    }

    fn running_for(&self) -> Duration {
        self.started.map_or(Duration::ZERO, |started| started.elapsed())
    }

    /// The first rank of the last machine is a straggler.
    fn training(&self, first_rank: u32) -> Training {
        let last = (self.lifecycle.hello().shape.size.most - 1) * TRAINERS;
        let timing = |rank| {
            let median = STEP.mul_f64(if rank == last { 0.99 } else { 0.9 });
            let (lower_quartile, upper_quartile) = (median.mul_f64(0.99), median.mul_f64(1.01));
            Timing {
                rank,
                lower_quartile,
                median,
                upper_quartile,
                data: STEP / 50,
                cpu_wait: STEP / 500,
                between_steps: STEP / 100,
                page_faults: 10,
                writes: false,
                is_on_gpu: true,
                is_timed_on_gpu: true,
            }
        };
        let latest = 1 + self.running_for().div_duration_f64(STEP) as u64;
        let steps = Steps { first: 1, latest, total: Some(1 << 20), time: Some(STEP), ..Steps::default() };
        Training {
            expects_steps: true,
            steps: Some(steps),
            idle_for: Some(self.shared.stuck_since.get().map_or(Duration::ZERO, |since| since.elapsed())),
            timings: (first_rank..first_rank + TRAINERS).map(timing).collect(),
            ..Training::default()
        }
    }

    /// Every rank waits for rank 1, under as many frames as a real one.
    fn stacks(&self) -> Vec<Stack> {
        let hello = self.lifecycle.hello();
        let stack = |rank| {
            let collective = Collective { number: 4812, name: "all_reduce".into(), ..Collective::default() };
            let open = Vec::from_iter((rank != 1).then_some(collective));
            let (size, entered) = (hello.shape.size.most * TRAINERS, 4811 + open.len() as u64);
            let outer = (0..16).map(|line| {
                format!("/usr/lib/python3/site-packages/transformers/trainer.py:{line} in train")
            });
            let frames = [format!("train.py:{entered} in main")].into_iter().chain(outer).collect();
            let groups = vec![Group {
                id: 1,
                size,
                entered,
                is_recorded: true,
                is_gloo: false,
                is_plain: true,
                is_exchanging: false,
                open,
            }];
            Stack {
                role: "trainer".into(),
                rank,
                frames,
                presence: Presence::Answered,
                groups,
                ..Stack::default()
            }
        };
        (0..TRAINERS).map(|local| stack(hello.machine.unwrap_or(0) * TRAINERS + local)).collect()
    }

    /// As large as a real machine's.
    fn report(&self, report: Report) {
        let (is_training, first_rank) =
            (report.state.stage == Stage::Training, self.lifecycle.hello().machine.unwrap_or(0) * TRAINERS);
        let process = |rank| Process {
            role: "trainer".into(),
            rank,
            pid: 100 + rank,
            usage: Usage {
                samples: Samples::default()
                    .with(samples::CPU, Some(1.0))
                    .with(samples::RESIDENT, Some(8e9))
                    .with(PROGRESS_AGE, Some(0.3)),
                ..Usage::default()
            },
            quiet_for: Some(Duration::from_millis(300)),
            last_line: "step 1234 of 100000: loss 0.412345, accuracy 0.912345".into(),
            ..Process::default()
        };
        let readings = Readings {
            probe_port: 1,
            address: Some(Ipv4Addr::LOCALHOST.into()),
            processes: (first_rank..first_rank + TRAINERS).filter(|_| is_training).map(process).collect(),
            health: Health {
                samples: Samples::default()
                    .with_space(samples::MEMORY, Some(Memory { used: 80 << 30, limit: Some(256 << 30) })),
                ..Health::default()
            },
            running_for: self.running_for(),
            quiet_for: is_training.then_some(Duration::ZERO),
            training: if is_training { self.training(first_rank) } else { Training::default() },
            ..Readings::default()
        };
        if let Some(uplink) = &self.uplink {
            uplink.send(Report { readings, ..report });
        }
    }
}
