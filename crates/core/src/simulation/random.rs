//! Seeded runs through random faults.
//!
//! PACELINE_TEST_SEEDS sets how many, and PACELINE_TEST_SEED replays one and prints its story.

use std::io::Write;
use std::panic::catch_unwind;
use std::sync::Arc;
use std::time::Duration;

use paceline_model::saving::SaveEvery;
use paceline_model::{FailureKind, HangTimeout, Order, Policy, Report, Stage, Want};

use super::blame::Fault;
use super::state::{FATAL_CODE, Pod};
use super::storage::Layout;
use super::{Setup, World, seconds};

/// A deliberate fault in the protocol, to show that the oracle can fail.
#[derive(Clone, Copy, Debug)]
pub(super) enum Sabotage {
    SharedRanks,
    ReadyBeforeReaped,
    ForgottenBudget,
    StoppedCountsAsSuccess,
    ForgottenAdmission,
    HastyProof,
}

impl Sabotage {
    pub(super) fn alter_report(self, Report { hello, state, readings, .. }: &mut Report, elapsed: Duration) {
        match (self, hello) {
            (Self::ReadyBeforeReaped, _) if state.stage == Stage::Stopping => state.stage = Stage::Ready,
            (Self::StoppedCountsAsSuccess, _) if state.stage == Stage::Ready => state.succeeded = true,
            (Self::ForgottenBudget, Some(hello)) => hello.ledger.spent = 0,
            (Self::HastyProof, _) => {
                let saves =
                    state.inventory.iter_mut().flat_map(|inventory| &mut Arc::make_mut(inventory).saves);
                saves.for_each(|save| save.is_proven = true);
            }
            (Self::ForgottenAdmission, hello) => {
                hello.iter_mut().for_each(|hello| hello.admission = 0);
                // All agents seem to be of one age, so age cannot make up for the number.
                readings.uptime = elapsed;
            }
            _ => {}
        }
    }

    pub(super) fn alter_order(self, order: &mut Order) {
        if let (Self::SharedRanks, Want::Start(assignment)) = (self, &mut order.want) {
            assignment.first_rank = 0;
        }
    }
}

fn random_setup(rng: &mut fastrand::Rng) -> Setup {
    let mut millis = |choices: &[u64]| Duration::from_millis(*rng.choice(choices).unwrap());
    let (latency, stop_time) = (millis(&[1, 1, 50, 1500]), millis(&[5, 500, 12_000]));
    let (stale_dns, replace_after) = (millis(&[0, 30_000]), millis(&[1, 2000, 20_000, 120_000]));
    let collect_time = millis(&[0, 0, 2000, 15_000]);
    let machines = rng.u32(1..=4);
    let (is_elastic, spares) = *rng
        .choice(&[(false, 0), (false, 0), (true, 0), (true, 0), (false, 1), (false, 2), (true, 1)])
        .unwrap();
    Setup {
        machines,
        least: is_elastic.then(|| rng.u32(1..=machines)),
        step: if machines > 1 && machines.is_multiple_of(2) && rng.u8(..4) == 0 { 2 } else { 1 },
        spares,
        slot_data: (spares > 0 && !is_elastic && rng.bool()).then(|| seconds(rng.u64(0..20))),
        has_check: rng.u8(..3) == 0,
        standalone: rng.bool(),
        gives_ids: rng.u8(..5) == 0,
        policy: Policy {
            max_restarts: *rng.choice(&[0, 2, 1000, 1000]).unwrap(),
            join_timeout: seconds(300),
            hang_timeout: if rng.bool() { HangTimeout::After(seconds(20)) } else { HangTimeout::Off },
            startup_timeout: seconds(30),
            set_aside_after: Some(rng.u32(1..=3)),
            ..Setup::default().policy
        },
        work: seconds(rng.u64(5..40)),
        step_time: rng.bool().then_some(Duration::from_millis(100)),
        has_gpus: rng.u8(..4) == 0,
        is_task: false,
        has_services: rng.bool(),
        peers_notice: rng.bool(),
        before_restart: rng.u8(..4) == 0,
        latency,
        stop_time,
        collect_time,
        stale_dns,
        replace_after: Some(replace_after),
        layout: None,
        save_time: None,
        sabotage: None,
    }
}

fn random_layout(rng: &mut fastrand::Rng) -> Layout {
    let mut millis = |choices: &[u64]| Duration::from_millis(*rng.choice(choices).unwrap());
    let (save_every, save_time, copy_time) =
        (millis(&[1000, 5000]), millis(&[10, 3000]), millis(&[10, 8000]));
    let (is_shared, copies, has_bucket) = (rng.u8(..3) == 0, rng.u32(1..=2), rng.u8(..3) == 0);
    Layout {
        is_shared,
        copies,
        has_bucket,
        has_token: !is_shared || rng.bool(),
        is_sharded: true,
        save_every,
        save_time,
        copy_time,
    }
}

impl World {
    fn pod_fault(&mut self) {
        let living: Vec<usize> = (0..self.pods.len()).filter(|&pod| self.pods[pod].is_alive()).collect();
        let Some(pod) = self.rng.choice(living) else { return };
        let (fault, machine) = (self.rng.u8(..14), self.pods[pod].machine);
        self.note(|| format!("FAULT {fault} on pod {pod}"));
        let has_processes = self.pods[pod].processes.is_some();
        let injected = match fault {
            0 => {
                if self.setup.has_check && self.rng.bool() {
                    self.break_machine(pod);
                }
                self.fail_trainer(pod, FailureKind::Exited, Some(7));
                Fault::Process(FailureKind::Exited)
            }
            1 => {
                self.fail_trainer(pod, FailureKind::Killed, None);
                Fault::Process(FailureKind::Killed)
            }
            2 | 3 => {
                self.end_pod(pod, 137, fault == 2);
                Fault::Gone
            }
            4 => {
                self.sigterm(pod);
                Fault::Terminated
            }
            5 => {
                self.freeze(pod, !self.pods[pod].frozen);
                Fault::Gone
            }
            6 => {
                self.partition(pod, !self.pods[pod].cut_off);
                Fault::Gone
            }
            // That is to disturb nothing, so it explains nothing.
            7 if !self.setup.gives_ids => return self.reset_connection(pod),
            // A pod with no id that starts just then passes for a replacement.
            7 => {
                self.reset_connection(pod);
                Fault::Gone
            }
            8 if self.setup.policy.hang_timeout != HangTimeout::Off => {
                self.get_stuck(pod);
                Fault::Process(FailureKind::Hang)
            }
            9 => {
                self.fail_trainer(pod, FailureKind::Exception, Some(FATAL_CODE));
                Fault::Process(FailureKind::Exception)
            }
            10 => {
                self.fill_disk(pod);
                Fault::Process(FailureKind::Check)
            }
            11 => {
                let lasts = seconds(self.rng.u64(6..120));
                self.resist_sigkill(pod, lasts);
                Fault::Process(FailureKind::Unkillable)
            }
            _ => self.replace_early(pod, machine),
        };
        if has_processes || !matches!(injected, Fault::Process(_)) {
            self.inject(injected, Some(pod));
        }
    }

    /// The replacement comes while the old pod is terminating, or is only thought to be gone.
    fn replace_early(&mut self, pod: usize, machine: u32) -> Fault {
        let how = self.rng.u8(..4);
        let is_terminated = how == 0 || (how == 3 && machine == 0 && !self.setup.standalone);
        match how {
            _ if is_terminated => self.sigterm(pod),
            1 => self.partition(pod, true),
            2 => self.freeze(pod, true),
            _ => {}
        }
        self.start_pod(machine);
        if is_terminated { Fault::Terminated } else { Fault::Gone }
    }

    fn coordinator_fault(&mut self) {
        let (fault, site) = (self.rng.u8(..4), self.sites.len() - 1);
        self.note(|| format!("FAULT {fault} on coordinator {site}"));
        self.inject(Fault::Outage, None);
        match fault {
            _ if self.sites[site].core.is_none() => self.start_coordinator(None),
            0 => self.freeze_coordinator(site, !self.sites[site].frozen),
            1 => self.partition_coordinator(site, !self.sites[site].cut_off),
            _ => self.kill_coordinator(fault == 2),
        }
    }

    /// Faults close together land inside each other's recovery.
    fn pause(&mut self) {
        let longest = *self.rng.choice(&[self.setup.latency * 3, seconds(2), seconds(25)]).unwrap();
        let pause = self.up_to(longest);
        self.run_for(pause);
    }

    fn heal(&mut self) {
        self.note(|| "HEAL".into());
        for pod in 0..self.pods.len() {
            if self.pods[pod].frozen {
                self.freeze(pod, false);
            }
            if self.pods[pod].cut_off {
                self.partition(pod, false);
            }
        }
        for site in 0..self.sites.len() {
            if self.sites[site].frozen || self.sites[site].cut_off {
                self.freeze_coordinator(site, false);
                self.partition_coordinator(site, false);
            }
        }
        let stays = |world: &Self, pod: usize| {
            world.pods[pod].is_alive() && world.pod_of(world.pods[pod].machine) == pod
        };
        self.end_faults(|world, fault, pod| {
            fault == Fault::Outage || (fault == Fault::Gone && pod.is_some_and(|pod| stays(world, pod)))
        });
        if self.setup.standalone && self.sites.last().is_some_and(|site| site.core.is_none()) {
            self.start_coordinator(None);
        }
    }
}

fn run(seed: u64, sabotage: Option<Sabotage>, trace: bool) {
    let mut rng = fastrand::Rng::with_seed(seed);
    // With numbers of its own, so that it changes no other seed's story.
    let layout = (seed % 16 == 9).then(|| random_layout(&mut fastrand::Rng::with_seed(!seed)));
    let mut setup = Setup { sabotage, layout, ..random_setup(&mut rng) };
    if seed % 16 == 3 || seed % 64 == 9 {
        setup.save_time = Some(Duration::from_millis(if seed % 32 != 19 { 100 } else { 4000 }));
        setup.policy.save_every = SaveEvery::Interval(seconds(2));
    }
    let mut world = World::new(setup, rng.u64(..));
    (world.trace, world.checks_causes) = (trace, true);
    world.note(|| format!("{:?}", world.setup));
    let mut machines: Vec<u32> = (0..world.setup.size().pods()).collect();
    rng.shuffle(&mut machines);
    for machine in machines {
        world.start_pod(machine);
        world.pause();
    }
    let only_the_coordinator = world.setup.standalone && rng.u8(..4) == 0;
    let size = world.setup.size();
    let is_whole = |world: &World| {
        let is_in_it = |pod: &&Pod| {
            pod.processes.as_ref().is_some_and(|own| Some(own.assignment.machines) == size.fit(size.most))
        };
        // A pod that has never heard of the run could begin a second group under the next coordinator.
        world.pods.iter().all(|pod| pod.ledger().run.is_some())
            && Some(world.pods.iter().filter(is_in_it).count() as u32) == size.fit(size.most)
    };
    // With only one, the first cause has only one right value.
    let faults = if rng.u8(..4) == 0 { 1 } else { rng.u8(1..10) };
    if only_the_coordinator || faults == 1 {
        world
            .run(seconds(300), |world| is_whole(world) || world.pods.iter().any(|pod| pod.verdict.is_some()));
    }
    let undisturbed = is_whole(&world).then_some(world.now);
    for _ in 0..faults {
        if only_the_coordinator || (world.setup.standalone && rng.u8(..3) == 0) {
            world.coordinator_fault();
        } else {
            world.pod_fault();
        }
        world.pause();
    }
    world.heal();

    assert!(world.run(seconds(3000), World::is_over), "invariant 7: the job never ends");
    let succeeded = world.pods.iter().any(|pod| pod.exit.is_some_and(|(_, code)| code == 0));
    world.check_outcome();
    if let Some(since) = undisturbed.filter(|_| only_the_coordinator) {
        // The end is not atomic: a coordinator that is lost in it may leave a spare to finish the job again.
        let end = world.pods.iter().filter_map(|pod| Some(pod.exit?.0)).min();
        let mut starts = world.pods.iter().flat_map(|pod| &pod.starts);
        assert!(
            !starts.any(|(at, _)| *at > since && Some(*at) < end) && succeeded,
            "invariant 5: the coordinator's faults disturbed a trainer"
        );
    }
}

/// Each seed that breaks an invariant, with the message.
fn violations(
    seeds: impl Iterator<Item = u64>,
    sabotage: Option<Sabotage>,
) -> impl Iterator<Item = (u64, String)> {
    seeds.filter_map(move |seed| {
        let panic = catch_unwind(|| run(seed, sabotage, false)).err()?;
        let text = panic
            .downcast_ref::<String>()
            .cloned()
            .or_else(|| panic.downcast_ref::<&str>().map(ToString::to_string));
        Some((seed, text.unwrap_or_default()))
    })
}

fn sweep(count: u64) {
    let threads = std::thread::available_parallelism().map_or(1, usize::from);
    let share = move |thread| {
        // A long sweep is worth little if it tells of a seed only at its end.
        let tell = |(seed, _): &(u64, String)| _ = writeln!(std::io::stderr(), "seed {seed} fails");
        violations((thread as u64..count).step_by(threads), None).inspect(tell).take(10).collect::<Vec<_>>()
    };
    let workers: Vec<_> = (0..threads).map(|thread| std::thread::spawn(move || share(thread))).collect();
    let found: Vec<_> = workers.into_iter().flat_map(|worker| worker.join().unwrap()).collect();
    assert!(
        found.is_empty(),
        "replay one with PACELINE_TEST_SEED=N cargo test -p paceline-core a_few_seeds: {found:#?}"
    );
}

fn setting(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|value| value.parse().unwrap())
}

#[test]
fn a_few_seeds_keep_every_invariant() {
    match setting("PACELINE_TEST_SEED") {
        Some(seed) => run(seed, None, true),
        None => sweep(300),
    }
}

#[test]
fn seeds_that_a_long_sweep_has_found_keep_every_invariant() {
    for seed in [
        9593, 10745, 27716, 61369, 81909, 137657, 144009, 357942, 454375, 602095, 618428, 642500, 663936,
        700451, 733820, 857682, 126457, 389193, 445977, 479721, 770409, 879241, 25655, 192361, 425945,
        616053, 842794, 998887, 631075,
    ] {
        run(seed, None, false);
    }
}

#[test]
#[ignore = "is slow: run `make test`"]
fn random_faults_keep_every_invariant() {
    sweep(setting("PACELINE_TEST_SEEDS").unwrap_or(5000));
}

#[test]
fn each_sabotage_is_caught_by_the_invariant_that_it_breaks() {
    for (sabotage, invariant) in [
        (Sabotage::SharedRanks, "invariant 1"),
        (Sabotage::ReadyBeforeReaped, "invariant 2"),
        (Sabotage::ForgottenBudget, "invariant 3"),
        (Sabotage::StoppedCountsAsSuccess, "invariant 4"),
        (Sabotage::ForgottenAdmission, "invariant 6"),
        (Sabotage::HastyProof, "invariant 9"),
    ] {
        let caught = violations(0..2000, Some(sabotage)).any(|(_, message)| message.contains(invariant));
        assert!(caught, "{sabotage:?} went unnoticed");
    }
}
