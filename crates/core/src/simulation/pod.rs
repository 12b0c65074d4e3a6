//! One agent, with a model of its processes.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use paceline_model::{
    Failure, FailureKind, Health, Hello, Ledger, Memory, Probed, Process, Readings, Report, Samples, Shape,
    Stacks, State, Training, samples,
};

use super::blame::Fault;
use super::network::address_of;
use super::state::{FATAL_CODE, LOST_AFTER, Listener, Pod, Processes, TRAINERS, Trouble};
use super::storage::{CheckpointManager, Chore};
use super::{Happening, JOB, World, seconds};
use crate::lifecycle::{Action, Command, Event, Hosting, Lifecycle, Rules, Step};

impl World {
    pub(super) fn start_pod(&mut self, machine: u32) -> usize {
        self.start_altered_pod(machine, |_| {})
    }

    pub(super) fn start_altered_pod(&mut self, machine: u32, alter: impl FnOnce(&mut Hello)) -> usize {
        let (id, setup) = (self.pods.len(), &self.setup);
        let has_bucket = setup.layout.is_some_and(|layout| layout.has_bucket);
        let settings =
            has_bucket.then(|| ("--checkpoint-url".into(), "gs://b/x".into())).into_iter().collect();
        let mut hello = Hello {
            age: Duration::ZERO,
            silence: Duration::ZERO,
            job: JOB.into(),
            machine: Some(machine).filter(|_| !setup.gives_ids || (machine == 0 && !setup.standalone)),
            incarnation: id as u64,
            admission: 0,
            trainers: TRAINERS,
            role: 0,
            lost_after: LOST_AFTER,
            shape: Shape { size: setup.size(), needs_roster: true, settings },
            policy: setup.policy,
            ledger: Ledger::default(),
            node: Some(format!("node-{id}")),
            host_memory: None,
            host_node: None,
        };
        alter(&mut hello);
        let hosting = match machine {
            _ if setup.standalone => Hosting::Standalone,
            0 => Hosting::Here,
            _ => Hosting::Leader,
        };
        let rules = Rules {
            hosting,
            coordinator: "the coordinator".into(),
            disconnected_timeout: seconds(900),
            restart_grace: seconds(10),
            shutdown_grace: seconds(25),
            prepares_each_restart: setup.before_restart || setup.has_check || setup.has_gpus,
            max_errors: None,
            fatal_exit_codes: [FATAL_CODE].into(),
            stays_after_verdict: true,
            is_task: setup.is_task,
            has_checkpoint_dir: setup.layout.is_some(),
            auto_resume: setup.save_time.is_some(),
            prepares_each_slot: setup.slot_data.is_some(),
        };
        self.pods.push(Pod {
            machine,
            born: self.now,
            concluded_at: None,
            stuck_at: None,
            agent: Lifecycle::new(self.now, hello, rules),
            exit: None,
            verdict: None,
            frozen: false,
            cut_off: false,
            deaf: false,
            is_busy: false,
            link: None,
            redial_pause: Duration::from_millis(2),
            last_good: None,
            agenda: vec![(self.now, Happening::Dial)],
            processes: None,
            defect: None,
            evidence: None,
            trouble: Trouble::default(),
            manager: CheckpointManager::default(),
            checks: 0,
            has_failed_check: false,
            is_firewalled: false,
            fetched: Vec::new(),
            store_port: id as u16 * 1000,
            starts: Vec::new(),
            saved_steps: Vec::new(),
            log: Vec::new(),
        });
        self.note(|| format!("pod {id} starts as machine {machine}"));
        self.end_faults(|world, _, on| {
            on.is_some_and(|old| world.pods[old].machine == machine && !world.pods[old].is_alive())
        });
        if hosting == Hosting::Here {
            self.start_coordinator(Some(id));
        } else {
            self.schedule(id, seconds(7), Happening::RecheckName);
        }
        self.with_agent(id, |_, _| {});
        id
    }

    pub(super) fn handle(&mut self, pod: usize, event: Event) {
        self.with_agent(pod, |agent, now| agent.handle(now, event));
    }

    pub(super) fn with_agent(&mut self, pod: usize, step: impl FnOnce(&mut Lifecycle, Instant)) {
        if !self.pods[pod].is_alive() {
            return;
        }
        let known = self.pods[pod].ledger().account.failures.values().sum::<u32>();
        step(&mut self.pods[pod].agent, self.now);
        self.check_ledger(pod);
        let ledger = self.pods[pod].ledger();
        if self.checks_causes && ledger.account.failures.values().sum::<u32>() != known {
            ledger.failures.last().into_iter().for_each(|cause| self.check_cause(pod, cause));
        }
        for action in self.pods[pod].agent.take_actions() {
            self.perform(pod, action);
        }
    }

    fn perform(&mut self, pod: usize, action: Action) {
        match action {
            Action::Report { hello, state } => self.report(pod, hello, state, None),
            Action::RenewPort => self.pods[pod].store_port += 1,
            Action::Redial if self.pods[pod].link.is_some() => self.hang_up(pod),
            Action::Redial => {}
            Action::Prepare(step) => {
                let takes = match step {
                    Step::Fetch { stages: false, .. } => self.setup.slot_data.unwrap(),
                    Step::Command { command, .. } => {
                        self.pods[pod].log.push(format!("running --{}", command.option()));
                        self.up_to(self.setup.stop_time / 2)
                    }
                    Step::Gpus { patience } if self.setup.has_gpus => patience.min(seconds(2)),
                    _ => Duration::ZERO,
                };
                self.schedule(pod, takes, Happening::Prepared(step));
            }
            Action::Collect(_) => {
                assert!(
                    self.pods[pod].processes.as_ref().is_some_and(|own| !own.asked_to_stop),
                    "evidence is collected too late"
                );
                let takes = self.up_to(self.setup.collect_time);
                self.schedule(pod, takes, Happening::Collected);
            }
            Action::CloseProbePort
            | Action::ReleaseClients
            | Action::UploadLogs { .. }
            | Action::UploadReport
            | Action::Summarize { .. } => {
                self.pods[pod].log.push(format!("{action:?}").chars().take(25).collect());
            }
            Action::Probe(peer) => {
                self.pods[pod].agenda.retain(|(_, happening)| !matches!(happening, Happening::Probe(..)));
                let takes = self.up_to(self.setup.latency);
                peer.into_iter().for_each(|peer| self.schedule(pod, takes, Happening::Probe(peer, self.now)));
            }
            Action::TakeInventory { attempt } => self.take_inventory(pod, attempt),
            Action::OfferDisk => self.schedule(pod, Duration::ZERO, Happening::Chore(Chore::OfferDisk)),
            Action::DiskTask(disk_task) => self.take_up(pod, disk_task),
            Action::Announce(it) => self.pods[pod].log.push(format!("announcing {}", it.topic.name())),
            Action::LogLastStacks => self.pods[pod].log.push("taking the last stacks".into()),
            Action::StandBy => self.pods[pod].log.push("warming up".into()),
            Action::Start(assignment) => {
                self.check_start(pod, &assignment);
                self.resume(pod, &assignment);
                self.pods[pod].starts.push((self.now, assignment.clone()));
                self.pods[pod].processes = Some(Processes {
                    assignment,
                    since: self.now,
                    training: true,
                    asked_to_stop: false,
                    stuck_since: None,
                    resists: None,
                    is_killed: false,
                    listener: Listener::default(),
                });
                let takes = self.up_to(self.setup.latency);
                self.schedule(pod, takes, Happening::Arrives(Event::Started.into()));
                if self.setup.save_time.is_some() {
                    self.schedule(pod, takes + seconds(1), Happening::Arrives(Event::Listens(true).into()));
                }
                self.schedule(pod, self.setup.work, Happening::WorkDone);
            }
            Action::SaveRequest(call) => self.call(pod, call),
            Action::Save { deadline } => self.signal_processes(pod, deadline, Happening::TrainersSaved),
            Action::Stop { deadline } | Action::Abort { deadline } => {
                self.signal_processes(pod, deadline, Happening::Reaped)
            }
            Action::TakeStacks { request } => {
                let stacks = Stacks { stack_request: request, stacks: self.stacks(pod) };
                self.report(pod, None, self.pods[pod].agent.state().clone(), Some(stacks));
            }
            Action::Log(_, text) => {
                self.note(|| format!("pod {pod}: {text}"));
                self.pods[pod].log.push(text);
            }
            Action::Conclude(verdict) => {
                self.note(|| format!("pod {pod} concludes: {verdict}"));
                if verdict.exit_code == 0 {
                    self.check_delivered(pod);
                }
                (self.pods[pod].verdict, self.pods[pod].concluded_at) = (Some(verdict), Some(self.now));
            }
            Action::Exit(code) => {
                self.check_exit(pod, code);
                self.upload(pod);
                self.end_pod(pod, code, true);
            }
        }
    }

    fn report(&mut self, id: usize, hello: Option<Box<Hello>>, state: State, stacks: Option<Stacks>) {
        let pod = &self.pods[id];
        let is_host = !self.setup.standalone && pod.machine == 0;
        let quiet_for = pod.processes.as_ref().and_then(|processes| self.quiet_for(processes));
        let readings = Readings {
            address: (!is_host).then(|| address_of(id).into()),
            store_port: pod.store_port,
            service_port: 30050,
            probe_port: 40_000,
            processes: Vec::from_iter(
                pod.trouble.warmth.map(|it| Process { warmth: Some(it), ..Process::default() }),
            ),
            health: Health {
                samples: Samples::default()
                    .with_space(samples::MEMORY, Some(Memory { used: 950 << 20, limit: Some(1 << 30) })),
                gpu_fault: pod.trouble.gpu_fault.clone(),
                gpus: pod.trouble.gpu.into_iter().collect(),
                ..Health::default()
            },
            quiet_for,
            first_progress_after: quiet_for.map(|_| seconds(1)),
            training: Training { saves: self.save_times(id), ..self.training(id) },
            ..Readings::default()
        };
        let readings = pod.agent.timed(self.now, readings);
        self.send_up(id, Some(Report { hello, state, readings, stacks, excerpt: None }));
    }

    /// One stuck rank silences them all. Stuck from the start, they never made any progress.
    fn quiet_for(&self, processes: &Processes) -> Option<Duration> {
        let stuck =
            self.pods_in(processes.assignment.store).filter_map(|(_, member)| member.stuck_since).min();
        match stuck {
            Some(since) if since < processes.since + seconds(1) => None,
            Some(since) => Some(self.now - since),
            None => Some(Duration::ZERO).filter(|_| self.now >= processes.since + seconds(1)),
        }
    }

    /// The pods that have processes of the attempt with this store.
    pub(super) fn pods_in(&self, store: SocketAddr) -> impl Iterator<Item = (usize, &Processes)> {
        let all = self.pods.iter().enumerate().filter_map(|(id, pod)| Some((id, pod.processes.as_ref()?)));
        all.filter(move |(_, processes)| processes.assignment.store == store)
    }

    fn signal_processes(&mut self, pod: usize, deadline: Instant, outcome: Happening) {
        self.pods[pod].agenda.retain(|(_, happening)| {
            !matches!(
                happening,
                Happening::Prepared(_) | Happening::Collected | Happening::WorkDone | Happening::PeerError
            )
        });
        if let Some(processes) = &mut self.pods[pod].processes {
            processes.asked_to_stop = true;
        }
        let grace = deadline.saturating_duration_since(self.now);
        let resists = self.pods[pod]
            .processes
            .as_mut()
            .filter(|_| matches!(outcome, Happening::Reaped))
            .and_then(|it| it.resists);
        match resists {
            Some(lasts) => {
                self.schedule(pod, grace + seconds(5), Happening::Stuck);
                self.schedule(
                    pod,
                    grace + lasts.min(seconds(60)),
                    if lasts < seconds(60) { outcome } else { Happening::Unkillable },
                );
            }
            None => {
                let takes = self.up_to(self.setup.stop_time).min(grace);
                self.schedule(pod, takes, outcome);
            }
        }
    }

    pub(super) fn happen(&mut self, pod: usize) {
        let agenda = &mut self.pods[pod].agenda;
        let next = (0..agenda.len()).min_by_key(|&index| agenda[index].0).unwrap();
        match agenda.remove(next).1 {
            Happening::Dial => self.dial(pod),
            Happening::RecheckName => {
                let attached = self.pods[pod]
                    .link
                    .map(|link| &self.links[&link])
                    .filter(|link| !self.pods[pod].is_busy && self.now > link.opened + seconds(5))
                    .map(|link| link.site);
                let answers = |world: &Self, site: usize| {
                    world.sites[site].core.is_some() && world.can_reach(pod, site)
                };
                if attached.is_some()
                    && self.resolve().is_some_and(|site| Some(site) != attached && answers(self, site))
                {
                    self.pods[pod].last_good = None;
                    self.lose_link(pod, "its name now resolves to another address");
                }
                self.schedule(pod, seconds(7), Happening::RecheckName);
            }
            Happening::Collected => {
                let cause = self.pods[pod].evidence.take();
                self.handle(pod, Event::Collected(cause));
            }
            Happening::Prepared(step) => {
                let here = &mut self.pods[pod];
                let is_checked = matches!(step, Step::Command { command: Command::Check, .. });
                here.checks += u32::from(is_checked);
                if let Step::Fetch { stages: false, part } = step {
                    here.fetched.extend(part);
                }
                let defect = here.defect.take_if(|_| is_checked);
                here.has_failed_check |= defect.is_some();
                self.handle(pod, Event::Prepared(defect));
            }
            Happening::Probe(peer, since) => {
                let target = (0..self.pods.len()).find(|&id| address_of(id) == peer.address.ip());
                let is_reached =
                    target.is_some_and(|id| self.pods[id].is_alive() && !self.pods[id].is_firewalled);
                if is_reached || self.now >= since + seconds(30) {
                    self.handle(
                        pod,
                        Event::Probed(Probed { peer, error: (!is_reached).then(|| "no answer".into()) }),
                    );
                } else {
                    self.schedule(pod, seconds(1), Happening::Probe(peer, since));
                }
            }
            Happening::Chore(chore) => self.do_chore(pod, chore),
            Happening::Impatient(call) => self.decide(pod, call, None),
            Happening::Settled(call, reply) => self.settle(pod, call, reply),
            Happening::WorkDone => self.finish_work(pod),
            Happening::PeerError => self.fail_trainer(pod, FailureKind::PeerError, Some(1)),
            Happening::TrainersSaved => {
                if self.end_trainers(pod) {
                    self.handle(
                        pod,
                        Event::TrainersGone { succeeded: false, serving: self.setup.has_services },
                    );
                }
            }
            Happening::Stuck => {
                self.end_trainers(pod);
                self.pods[pod].stuck_at = Some(self.now);
                self.pods[pod].processes.iter_mut().for_each(|processes| processes.is_killed = true);
                self.handle(pod, Event::Stuck(self.unkillable(pod)));
            }
            Happening::Unkillable => {
                self.handle(pod, Event::Unfit(self.unkillable(pod)));
                self.reap(pod);
            }
            Happening::Reaped => self.reap(pod),
            Happening::Arrives(event) => self.handle(pod, *event),
        }
    }

    fn unkillable(&self, pod: usize) -> Failure {
        Failure::new(FailureKind::Unkillable, self.pods[pod].id(), "python outlived SIGKILL")
    }

    fn reap(&mut self, pod: usize) {
        self.end_processes(pod);
        self.pods[pod].agenda.retain(|(_, happening)| {
            !matches!(
                happening,
                Happening::Reaped | Happening::TrainersSaved | Happening::Stuck | Happening::Unkillable
            )
        });
        self.handle(pod, Event::Reaped);
    }

    fn finish_work(&mut self, pod: usize) {
        let Some(processes) = self.pods[pod].processes.as_ref().filter(|processes| processes.training) else {
            return;
        };
        let (store, slot) = (processes.assignment.store, processes.assignment.slot);
        if !self.oracle.is_whole(store) || self.pods_in(store).any(|(_, member)| member.stuck_since.is_some())
        {
            return self.schedule(pod, seconds(5), Happening::WorkDone);
        }
        if self.has_save_to_finish(pod, store) {
            return self.schedule(pod, seconds(1), Happening::WorkDone);
        }
        self.oracle.succeeded(store, slot);
        self.pods[pod].processes.as_mut().unwrap().training = false;
        self.handle(pod, Event::TrainersGone { succeeded: true, serving: self.setup.has_services });
    }

    pub(super) fn fail_trainer(&mut self, pod: usize, kind: FailureKind, exit_code: Option<u8>) {
        self.end_trainers_with(
            pod,
            Failure { exit_code, ..Failure::new(kind, None, format!("{kind:?}")) },
            Event::Failed,
        );
    }

    pub(super) fn end_trainers_with(&mut self, pod: usize, failure: Failure, event: fn(Failure) -> Event) {
        let Some(processes) = self.pods[pod].processes.as_ref().filter(|processes| !processes.asked_to_stop)
        else {
            return;
        };
        let failure = Failure {
            machine: self.pods[pod].id(),
            ..failure.during(processes.assignment.attempt, self.now - processes.since)
        };
        if self.end_trainers(pod) {
            self.pods[pod]
                .agenda
                .retain(|(_, happening)| !matches!(happening, Happening::WorkDone | Happening::PeerError));
            self.schedule(pod, Duration::ZERO, Happening::Arrives(event(failure).into()));
        }
    }

    /// Says whether any were running.
    fn end_trainers(&mut self, pod: usize) -> bool {
        let Some(processes) = self.pods[pod].processes.as_mut().filter(|processes| processes.training) else {
            return false;
        };
        processes.training = false;
        let store = processes.assignment.store;
        self.break_attempt(store);
        true
    }

    fn end_processes(&mut self, pod: usize) {
        self.pods[pod].agenda.retain(|(_, it)| {
            !matches!(it, Happening::Chore(Chore::BeginSave(_) | Chore::EndSave(_) | Chore::Pass(_)))
        });
        self.end_trainers(pod);
        if let Some(processes) = self.pods[pod].processes.take().filter(|_| self.setup.has_services) {
            self.break_attempt(processes.assignment.store);
        }
        self.end_faults(|_, fault, on| {
            on == Some(pod) && matches!(fault, Fault::Process(kind) if kind != FailureKind::Unkillable)
        });
    }

    fn break_attempt(&mut self, store: SocketAddr) {
        self.oracle.broken(store);
        let peers = self
            .pods_in(store)
            .filter(|(_, peer)| self.setup.peers_notice && peer.training && !peer.asked_to_stop);
        for peer in peers.map(|(id, _)| id).collect::<Vec<_>>() {
            let takes = self.up_to(self.setup.latency);
            self.schedule(peer, takes, Happening::PeerError);
        }
    }

    /// With `reset`, the peers see its connections close.
    pub(super) fn end_pod(&mut self, pod: usize, code: u8, reset: bool) {
        self.note(|| format!("pod {pod} ends with {code}"));
        self.end_processes(pod);
        if reset {
            self.send_up(pod, None);
        }
        if let Some(site) = self.sites.iter().position(|site| site.host == Some(pod)) {
            self.end_coordinator(site, reset);
        }
        self.taint_links(|link| link.pod == pod);
        let ended = &mut self.pods[pod];
        (ended.exit, ended.link, ended.frozen) = (Some((self.now, code)), None, false);

        let machine = ended.machine;
        // A controller knows only the newest pod of each machine.
        let is_replaced = code > 128 && code != 130 && self.pod_of(machine) == pod;
        // It takes the first verdict for that of a job which may do without some pods.
        let has_verdict =
            |pod: &Pod| pod.exit.is_some_and(|(_, code)| code < 128) && pod.ledger().verdict.is_some();
        let is_replaced =
            is_replaced && !(self.setup.size().is_flexible() && self.pods.iter().any(has_verdict));
        if let Some(after) = self.setup.replace_after.filter(|_| is_replaced) {
            self.replacements.push((self.now + after, machine));
        }
    }
}
