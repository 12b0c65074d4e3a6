//! Tells what becomes of the pods after `up`.

use std::collections::{HashMap, HashSet};
use std::process::ExitCode;
use std::time::{Duration, Instant, SystemTime};

use kube::api::GetParams;
use kube::core::Request;
use paceline_model::{Figures, exit_code};
use paceline_support::console;
use serde_json::Value;

use super::logs::Logs;
use super::progress::{self, Exit};
use super::{Cluster, Refusal, replacement, standing};
use crate::inject;
use crate::manifest::Object;

const POLL: Duration = Duration::from_millis(500);
/// So that a large job is listed less often.
const POLL_FOR_EACH_POD: Duration = Duration::from_millis(10);
const LONGEST_OUTAGE: Duration = Duration::from_secs(600);
const STATUS_LAG: Duration = Duration::from_secs(10);
const FIRST_POD_WITHIN: Duration = Duration::from_secs(20);

pub(crate) struct Watched {
    cluster: Cluster,
    workload: Value,
    /// Its result is the command's.
    is_decisive: bool,
    collection: Request,
    pods: Vec<Value>,
    /// The last thing said of each pod, by its uid.
    states: HashMap<String, String>,
    /// How many pods have had each name.
    made: HashMap<String, u64>,
    said: HashSet<String>,
    exits: Vec<Exit>,
    outcome: Option<Exit>,
    figures: Option<Figures>,
    since: Instant,
    last_answer: Instant,
}

impl Watched {
    pub(crate) fn new(cluster: Cluster, collection: Request, workload: Value, is_decisive: bool) -> Self {
        Self {
            cluster,
            workload,
            is_decisive,
            collection,
            pods: Vec::new(),
            states: HashMap::new(),
            made: HashMap::new(),
            said: HashSet::new(),
            exits: Vec::new(),
            outcome: None,
            figures: None,
            since: Instant::now(),
            last_answer: Instant::now(),
        }
    }

    fn started(&self) -> u64 {
        let hosts: HashSet<_> =
            self.pods.iter().filter(|pod| progress::has_started(pod)).map(progress::host_name).collect();
        hosts.len() as u64
    }

    fn is_up(&self) -> bool {
        self.outcome.is_some()
            || self.started() >= inject::least_pods(&self.workload, progress::size(&self.workload))
    }

    fn say_once(&mut self, line: String) {
        if self.said.insert(line.clone()) {
            console::note(&line);
        }
    }

    /// Rides out an API server that is away for a while, as it is during an upgrade.
    async fn update(&mut self) -> Result<(), String> {
        match self.look().await {
            Ok(()) => self.last_answer = Instant::now(),
            Err(refusal) if refusal.code == 403 || self.last_answer.elapsed() > LONGEST_OUTAGE => {
                return Err(format!("cannot follow {}, which goes on: {refusal}", self.workload.title()));
            }
            Err(refusal) => self.say_once(format!("warning: cannot ask {}: {refusal}", self.cluster.context)),
        }
        Ok(())
    }

    async fn look(&mut self) -> Result<(), Refusal> {
        // Before the pods, so that they are at least as new as its verdict.
        let request = self.collection.get(self.workload.name(), &GetParams::default());
        let now = match self.cluster.send(request).await {
            Err(refusal) if refusal.is_absence() => None,
            now => Some(now?).filter(|now| now.at("metadata.uid") == self.workload.at("metadata.uid")),
        };
        self.pods = self.cluster.pods_of(self.workload.stem()).await?;
        let born = self.workload.text("metadata.creationTimestamp");
        self.pods.retain(|pod| pod.text("metadata.creationTimestamp") >= born);
        self.tell_of_pods();
        if !self.is_up() {
            self.tell_of_events().await;
        }
        let deleted = || {
            let verdict = self.exits.iter().rfind(|exit| exit.is_verdict()).cloned();
            verdict.unwrap_or(Exit { code: exit_code::FAILURE, message: "it was deleted".into() })
        };
        let outcome = now.as_ref().map_or_else(|| Some(deleted()), |now| progress::outcome(now, &self.exits));
        let held_up = || progress::verdict_behind_sidecars(&self.workload, &self.pods);
        self.outcome = self.outcome.take().or(outcome).or_else(held_up);
        Ok(())
    }

    fn tell_of_pods(&mut self) {
        let mut news = Vec::new();
        for pod in &self.pods {
            let advice = replacement::advice(pod, &self.pods, SystemTime::now());
            let state =
                progress::describe(pod) + &advice.map_or(String::new(), |advice| format!("; {advice}"));
            let old = self.states.insert(pod.text("metadata.uid").into(), state.clone());
            *self.made.entry(pod.name().into()).or_default() += u64::from(old.is_none());
            if old.is_none_or(|old| old != state) {
                self.exits.extend(Exit::of(pod));
                self.figures = self.figures.take().or_else(|| progress::figures(pod));
                news.push((pod.name().to_owned(), state));
            }
        }
        progress::grouped(news).iter().for_each(|line| console::note(line));
        if self.states.is_empty() && self.since.elapsed() > FIRST_POD_WITHIN {
            self.say_once(format!(
                "{} has no pods yet; is it suspended, in a queue, or without its controller?",
                self.workload.title()
            ));
        }
    }

    /// A volume that cannot be mounted, or a pod that a quota forbids, shows nowhere else.
    async fn tell_of_events(&mut self) {
        let mut news = Vec::new();
        for event in self.cluster.warnings().await {
            let subject = event.at("involvedObject");
            let is_waiting_pod =
                |pod: &Value| pod.at("metadata.uid") == subject.at("uid") && !progress::has_started(pod);
            let is_ours = standing::is_about(&event, &self.workload) || self.pods.iter().any(is_waiting_pod);
            // These are in the pod's status too.
            let is_news = !matches!(event.text("reason"), "FailedScheduling" | "Failed" | "BackOff");
            let (name, said) = (subject.text("name").to_owned(), progress::explanation(&event));
            if is_ours && is_news && self.said.insert(format!("{name} {}", event.text("reason"))) {
                news.push((name, said));
            }
        }
        progress::grouped(news).iter().for_each(|line| console::note(line));
    }

    /// A StatefulSet or a LeaderWorkerSet never ends, but its agents know the verdicts of its jobs.
    async fn ask_parked_agents(&mut self) {
        let jobs = match self.workload.kind() {
            _ if self.outcome.is_some() => return,
            "StatefulSet" => 1,
            "LeaderWorkerSet" => self.workload.at("spec.replicas").as_u64().unwrap_or(1),
            _ => return,
        };
        let mut verdicts = Vec::new();
        for job in (0..jobs).map(|job| job.to_string()) {
            let group = |pod: &&Value| {
                pod.lookup("metadata.labels", "leaderworkerset.sigs.k8s.io/group-index")
                    .is_none_or(|it| it == job)
            };
            let status = self.cluster.agents_status(self.pods.iter().filter(group)).await;
            let Some(code) = status.at("verdict.exit_code").as_u64().and_then(|code| code.try_into().ok())
            else {
                return;
            };
            verdicts.push(Exit { code, message: progress::explanation(status.at("verdict")) });
        }
        self.outcome = verdicts.into_iter().max_by_key(|verdict| verdict.code);
    }

    /// Only while the job waits, since a node whose kubelet is cut off may well be training.
    async fn replace_stranded_pods(&mut self) {
        let is_stranded = |pod: &&Value| replacement::is_stranded(pod, SystemTime::now());
        let stranded = Vec::from_iter(self.pods.iter().filter(is_stranded).cloned());
        if stranded.is_empty() || self.cluster.agents_status(&self.pods).await.text("phase") != "waiting" {
            return;
        }
        for pod in stranded {
            self.say_once(match self.cluster.give_up_on(&pod).await {
                Ok(()) => format!("{}: the job has lost it too, so it is deleted by force", pod.name()),
                Err(refusal) => format!("warning: cannot delete {} by force: {refusal}", pod.name()),
            });
        }
    }

    async fn end_a_loop_of_kills(&mut self) {
        let restarts = inject::max_restarts(&self.workload);
        let is_suspect =
            self.outcome.is_none() && self.made.values().all(|made| *made > restarts.saturating_add(1));
        if !is_suspect || self.made.is_empty() {
            return;
        }
        let exits = self.cluster.exits_told_of(&self.workload).await;
        if replacement::are_all_killed_again_and_again(&self.made, &exits, restarts) {
            let ended = self.cluster.expire(&self.collection, &self.workload).await;
            let refusal =
                ended.err().map_or(String::new(), |it| format!("; it goes on, so delete it ({it})"));
            let message = format!("every pod is killed again and again, as for want of memory{refusal}");
            self.outcome = Some(Exit { code: exit_code::FAILURE, message });
        }
    }

    /// The pods have the result only until they are deleted. A workload that reruns its pods may yet have another.
    async fn record_outcome(&self) {
        let reruns = matches!(self.workload.kind(), "StatefulSet" | "LeaderWorkerSet" | "Deployment");
        let Some(exit) = self.outcome.as_ref().filter(|_| !reruns) else { return };
        let record = standing::record(&self.workload, exit, self.figures.as_ref());
        let recorded = self.cluster.patch(&self.collection, &self.workload, &record).await;
        if let Err(refusal @ Refusal { code: 403, .. }) = recorded {
            console::note(&format!("note: the result will go with the pods: {refusal}"));
        }
    }

    fn failure(&self) -> Option<ExitCode> {
        let failure = self.outcome.as_ref().filter(|outcome| outcome.code != 0)?;
        Some(console::fail(failure.code, &format!("{} failed: {}", self.workload.title(), failure.message)))
    }
}

async fn pause(all: &[Watched]) {
    let pods: usize = all.iter().map(|watched| watched.pods.len()).sum();
    tokio::time::sleep(POLL + POLL_FOR_EACH_POD * pods as u32).await;
}

pub(crate) async fn await_start(mut all: Vec<Watched>, wait: Duration) -> Result<ExitCode, String> {
    let deadline = Instant::now() + wait;
    loop {
        for watched in &mut all {
            watched.update().await?;
        }
        if let Some(code) = all.iter().find_map(Watched::failure) {
            return Ok(code);
        }
        match all.iter().find(|watched| !watched.is_up()) {
            Some(late) if Instant::now() > deadline => {
                let (title, started, size) =
                    (late.workload.title(), late.started(), progress::size(&late.workload));
                let text = format!(
                    "only {started} of the {size} pods of {title} started within --wait. The job is not deleted, and trains once its pods start"
                );
                return Ok(console::fail(exit_code::NEVER_CAME, &text));
            }
            Some(_) => pause(&all).await,
            None => break,
        }
    }
    for watched in all.iter().filter(|watched| watched.is_decisive) {
        console::note(&format!(
            "{} pods have started; `paceline status {}/{}` shows the job",
            if watched.started() < progress::size(&watched.workload) { "enough" } else { "all" },
            watched.workload.text("metadata.namespace"),
            watched.workload.stem()
        ));
    }
    Ok(ExitCode::SUCCESS)
}

pub(crate) async fn follow(mut all: Vec<Watched>) -> Result<ExitCode, String> {
    let mut logs = Logs::new(None, true);
    loop {
        for watched in &mut all {
            watched.update().await?;
            watched.ask_parked_agents().await;
            watched.replace_stranded_pods().await;
            watched.end_a_loop_of_kills().await;
            logs.keep_up(&watched.cluster, &watched.pods);
        }
        if all.iter().all(|watched| !watched.is_decisive || watched.outcome.is_some()) {
            break;
        }
        pause(&all).await;
    }
    for watched in &all {
        watched.record_outcome().await;
    }
    // A short job can end before the kubelet has said that all its pods run, and only then have they a log.
    let deadline = Instant::now() + STATUS_LAG;
    let is_behind = |watched: &Watched| watched.is_decisive && watched.pods.iter().any(progress::is_starting);
    while all.iter().any(is_behind) && Instant::now() < deadline {
        pause(&all).await;
        for watched in &mut all {
            let _ = watched.look().await;
            logs.keep_up(&watched.cluster, &watched.pods);
        }
    }
    logs.finish().await;
    let decisive = || all.iter().filter(|watched| watched.is_decisive);
    Ok(decisive().find_map(Watched::failure).unwrap_or_else(|| {
        decisive().for_each(|watched| console::note(&format!("{} succeeded", watched.workload.title())));
        ExitCode::SUCCESS
    }))
}
