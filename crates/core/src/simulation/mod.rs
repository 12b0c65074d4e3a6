//! The real agent and coordinator state machines, together on simulated time.
//!
//! Only processes, the network and the controller are modelled. [`Oracle`] checks the invariants of
//! docs/architecture.md at every step, in the scenarios as in the random runs.

mod blame;
mod faults;
mod history;
mod knowledge;
mod network;
mod oracle;
mod pod;
mod random;
mod save_requests;
mod scenarios;
mod state;
mod storage;
mod training;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use blame::Injected;
use network::Link;
use oracle::Oracle;
use paceline_model::saving::{Reply, SaveEvery};
use paceline_model::{Announcement, Detail, HangTimeout, JobStatus, Peer, Policy, Record, Size};
use random::Sabotage;
use state::Pod;
use storage::{Chore, Layout, Storage};

use crate::coordinator::{Coordinator, Effect};
use crate::lifecycle::{self, Event};

const JOB: &str = "job";
const MAX_STEPS: u32 = 2_000_000;

const fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

#[derive(Clone, Debug)]
struct Setup {
    /// The most that train. With `least`, the size is elastic.
    machines: u32,
    least: Option<u32>,
    step: u32,
    spares: u32,
    /// How long a machine takes to fetch a slot's data, in a job that has any.
    slot_data: Option<Duration>,
    has_check: bool,
    standalone: bool,
    /// As under c10d, only a pod that hosts the coordinator knows its machine.
    gives_ids: bool,
    policy: Policy,
    /// How long the trainers need, all running together.
    work: Duration,
    /// How long a step takes, in a job whose training the hook sees.
    step_time: Option<Duration>,
    has_gpus: bool,
    /// Its pods are the tasks of a Slurm step.
    is_task: bool,
    has_services: bool,
    /// When a rank dies, its peers fail with a connection error. Otherwise they hang.
    peers_notice: bool,
    before_restart: bool,
    /// The longest that a message takes, and that a process takes to stop.
    latency: Duration,
    stop_time: Duration,
    /// The longest that the monitors take before a stop.
    collect_time: Duration,
    /// How long DNS may go on giving a coordinator's old address.
    stale_dns: Duration,
    /// How long the controller takes to replace a pod, if it does.
    replace_after: Option<Duration>,
    /// In a job with `--checkpoint-dir`.
    layout: Option<Layout>,
    /// In a job whose ranks save on a call.
    save_time: Option<Duration>,
    sabotage: Option<Sabotage>,
}

impl Default for Setup {
    fn default() -> Self {
        Self {
            machines: 2,
            least: None,
            step: 1,
            spares: 0,
            slot_data: None,
            has_check: false,
            standalone: false,
            gives_ids: false,
            policy: Policy {
                max_restarts: 3,
                refill_after: seconds(3600),
                join_timeout: seconds(3600),
                return_timeout: None,
                hang_timeout: HangTimeout::Off,
                replaces_stragglers: false,
                save_every: SaveEvery::Off,
                asks_for_copies: false,
                startup_timeout: seconds(900),
                last_call: seconds(5),
                set_aside_after: Some(3),
            },
            work: seconds(100),
            step_time: None,
            has_gpus: false,
            is_task: false,
            has_services: false,
            peers_notice: true,
            before_restart: false,
            latency: Duration::from_millis(1),
            stop_time: Duration::from_millis(50),
            collect_time: Duration::ZERO,
            stale_dns: Duration::ZERO,
            replace_after: None,
            layout: None,
            save_time: None,
            sabotage: None,
        }
    }
}

impl Setup {
    fn size(&self) -> Size {
        Size {
            least: self.least.unwrap_or(self.machines),
            most: self.machines,
            step: self.step,
            spares: self.spares,
        }
    }
}

/// One life of one coordinator.
struct Site {
    core: Option<Coordinator>,
    /// The pod that it is embedded in.
    host: Option<usize>,
    born: Instant,
    frozen: bool,
    cut_off: bool,
}

struct World {
    setup: Setup,
    began: Instant,
    now: Instant,
    rng: fastrand::Rng,
    /// Every incarnation, the dead too.
    pods: Vec<Pod>,
    sites: Vec<Site>,
    links: BTreeMap<u64, Link>,
    streams: u64,
    /// Machines that the controller is about to give a new pod.
    replacements: Vec<(Instant, u32)>,
    storage: Storage,
    verdicts: save_requests::Verdicts,
    /// What the standalone coordinators have written down, by run.
    history: BTreeMap<String, Record>,
    announced: Vec<Announcement>,
    oracle: Oracle,
    /// Only a random run keeps these, and has its causes checked against them.
    injected: Vec<Injected>,
    checks_causes: bool,
    steps: u32,
    trace: bool,
}

/// What is to come for one pod.
#[derive(Debug)]
enum Happening {
    Dial,
    RecheckName,
    Prepared(lifecycle::Step),
    Collected,
    Probe(Peer, Instant),
    Chore(Chore),
    /// The ranks give up waiting for a decision on this call.
    Impatient(u32),
    Settled(u32, Reply),
    WorkDone,
    PeerError,
    TrainersSaved,
    Reaped,
    /// Processes have outlived SIGKILL, for some seconds and then for good.
    Stuck,
    Unkillable,
    /// A signal, which waits while the agent is frozen.
    Arrives(Box<Event>),
}

#[derive(Clone, Copy, Debug)]
enum Step {
    Deliver { link: u64, upward: bool },
    Happen { pod: usize },
    TickPod(usize),
    TickSite(usize),
    Replace(usize),
}

impl World {
    fn new(setup: Setup, seed: u64) -> Self {
        let now = Instant::now() + seconds(86_400);
        let mut world = Self {
            setup,
            began: now,
            now,
            rng: fastrand::Rng::with_seed(seed),
            pods: Vec::new(),
            sites: Vec::new(),
            links: BTreeMap::new(),
            streams: 0,
            replacements: Vec::new(),
            storage: Storage::default(),
            verdicts: BTreeMap::new(),
            history: BTreeMap::new(),
            announced: Vec::new(),
            oracle: Oracle::default(),
            injected: Vec::new(),
            checks_causes: false,
            steps: 0,
            trace: false,
        };
        if world.setup.standalone {
            world.start_coordinator(None);
        }
        world
    }

    fn start_coordinator(&mut self, host: Option<usize>) {
        let core = Coordinator::new(host.map(|pod| pod as u64), self.rng.u64(..));
        self.sites.push(Site { core: Some(core), host, born: self.now, frozen: false, cut_off: false });
    }

    fn up_to(&mut self, most: Duration) -> Duration {
        Duration::from_micros(self.rng.u64(1..=most.as_micros().max(1) as u64))
    }

    fn note(&self, text: impl FnOnce() -> String) {
        if self.trace {
            println!("{:>10.3}  {}", (self.now - self.began).as_secs_f64(), text());
        }
    }

    fn next_step(&self) -> Option<(Instant, Step)> {
        let pods = self.pods.iter().enumerate().filter(|(_, pod)| pod.is_alive() && !pod.frozen).flat_map(
            |(id, pod)| {
                let happening =
                    pod.agenda.iter().map(|(at, _)| *at).min().map(|at| (at, Step::Happen { pod: id }));
                happening.into_iter().chain(pod.agent.next_deadline().map(|at| (at, Step::TickPod(id))))
            },
        );
        let sites = self.sites.iter().enumerate().filter(|(_, site)| !site.frozen);
        let sites =
            sites.filter_map(|(id, site)| Some((site.core.as_ref()?.next_deadline()?, Step::TickSite(id))));
        let replacements =
            self.replacements.iter().enumerate().map(|(index, (at, _))| (*at, Step::Replace(index)));
        self.deliveries().chain(pods).chain(sites).chain(replacements).min_by_key(|(at, _)| *at)
    }

    /// Runs until `until` holds, and says whether it did within `limit`.
    fn run(&mut self, limit: Duration, until: impl Fn(&Self) -> bool) -> bool {
        let end = self.now + limit;
        while !until(self) {
            let Some((at, step)) = self.next_step().filter(|(at, _)| *at <= end) else {
                self.now = end;
                return false;
            };
            self.now = self.now.max(at);
            self.steps += 1;
            assert!(self.steps < MAX_STEPS, "invariant 7: something spins, at {step:?}");
            match step {
                Step::Deliver { link, upward } => self.deliver(link, upward),
                Step::Happen { pod } => self.happen(pod),
                Step::TickPod(pod) => self.with_agent(pod, |agent, now| agent.tick(now)),
                Step::TickSite(site) => self.with_coordinator(site, Coordinator::tick),
                Step::Replace(index) => {
                    let (_, machine) = self.replacements.swap_remove(index);
                    self.start_pod(machine);
                }
            }
        }
        true
    }

    fn run_for(&mut self, duration: Duration) {
        self.run(duration, |_| false);
    }

    fn is_over(&self) -> bool {
        self.replacements.is_empty() && self.pods.iter().all(|pod| !pod.is_alive())
    }

    fn with_coordinator(&mut self, site: usize, step: impl FnOnce(&mut Coordinator, Instant)) {
        let Some(core) = &mut self.sites[site].core else { return };
        step(core, self.now);
        for effect in core.take_effects() {
            match effect {
                Effect::Send(stream, directive) => self.send_down(site, stream.0, Some(directive)),
                Effect::HangUp(stream) => self.send_down(site, stream.0, None),
                Effect::Log { text, .. } | Effect::Warn { text, .. } => {
                    self.note(|| format!("coordinator {site}: {text}"))
                }
                Effect::Record(record) => self.keep(*record),
                Effect::Announce { announcement, .. } => self.announced.push(announcement),
                Effect::Stacks { .. } => {}
            }
        }
    }

    fn schedule(&mut self, pod: usize, after: Duration, happening: Happening) {
        self.pods[pod].agenda.push((self.now + after, happening));
    }

    /// The newest pod of a machine.
    fn pod_of(&self, machine: u32) -> usize {
        self.pods.iter().rposition(|pod| pod.machine == machine).unwrap()
    }

    fn status(&self) -> Option<JobStatus> {
        self.sites.last()?.core.as_ref()?.status(self.now, JOB, Detail::All)
    }
}
