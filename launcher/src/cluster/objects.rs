//! Makes a target's objects, and deletes them again. Labels say which are ours, so nothing is stored.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use kube::api::{DeleteParams, GetParams, ListParams, Patch, PatchParams, Preconditions};
use kube::core::Request;
use paceline_support::console;
use serde_json::Value;

use super::{Cluster, Refusal, workloads};
use crate::inject;
use crate::manifest::Object;

const MADE_FOR: &str = "paceline/made-for";
const TARGET: &str = "paceline/target";
/// On each object, the kinds of all that were made with it, since a manifest may have any.
const KINDS: &str = "paceline/kinds";
/// Where `down` begins to look, beside the workloads.
const OTHER_KINDS: [&str; 3] = ["apps/v1 Deployment", "v1 Service", "v1 Secret"];
/// These hold data or serve other objects, so they outlive the job.
const KEPT: [&str; 5] = [
    "ClusterTrainingRuntime",
    "Namespace",
    "PersistentVolume",
    "PersistentVolumeClaim",
    "CustomResourceDefinition",
];
/// However short the wait for a start is, pods have this long to save and go.
const SHORTEST_WAIT: Duration = Duration::from_secs(600);
const POLL: Duration = Duration::from_millis(250);

/// An object, and the collection that has it.
pub(super) type Placed = (Request, Value);

/// What objects are made for.
pub(crate) struct Maker<'a> {
    pub job: &'a str,
    pub target: &'static str,
}

impl Maker<'_> {
    fn owns(&self, object: &Value) -> bool {
        let label = |name| object.lookup("metadata.labels", name);
        (label(MADE_FOR), label(TARGET)) == (Some(self.job), Some(self.target))
    }

    fn marked(&self, object: &Value, all: &[Value]) -> Value {
        let mut object = object.clone();
        if !KEPT.contains(&object.kind()) {
            let kinds: BTreeSet<_> = all.iter().map(full_kind).collect();
            *object.slot("metadata.labels").entry(MADE_FOR) = self.job.into();
            *object.slot("metadata.labels").entry(TARGET) = self.target.into();
            *object.slot("metadata.annotations").entry(KINDS) = Vec::from_iter(kinds).join(",").into();
        }
        object
    }

    /// Anything else in a manifest, such as a ConfigMap, may be there already, and is applied.
    fn must_be_new(&self, object: &Value) -> bool {
        has_pods(object)
            || self.target != "trainer"
            || (object.kind(), object.name()) == ("Secret", &token_secret_name(self.job))
    }
}

pub(crate) fn token_secret_name(job: &str) -> String {
    format!("{job}-agent-token")
}

fn full_kind(object: &Value) -> String {
    format!("{} {}", object.text("apiVersion"), object.kind())
}

fn has_pods(object: &Value) -> bool {
    inject::is_workload(object) || object.kind() == "Deployment"
}

/// The old job still holds its names, its share of the quota, and its node ports.
fn is_held_by_old_job(Refusal { code, text }: &Refusal) -> bool {
    (*code == 409 && text.contains("already exists"))
        || ["exceeded quota", "already allocated"].iter().any(|words| text.contains(words))
}

impl Cluster {
    pub(super) async fn collection_of(&self, object: &Value) -> Result<Request, String> {
        let (found, kind) =
            (self.collection(object.text("apiVersion"), object.kind()).await, full_kind(object));
        found.map_err(|refusal| match refusal.is_absence() {
            true => format!("{} has no kind {kind}; is its controller installed?", self.context),
            false => self.refused(object, &refusal),
        })
    }

    fn refused(&self, object: &Value, refusal: &Refusal) -> String {
        format!("{} in {self}: {refusal}", object.title())
    }

    pub(super) async fn existing(
        &self,
        collection: &Request,
        object: &Value,
    ) -> Result<Option<Value>, String> {
        if object.name().is_empty() {
            return Ok(None);
        }
        match self.send(collection.get(object.name(), &GetParams::default())).await {
            Err(refusal) if refusal.is_absence() => Ok(None),
            found => found.map(Some).map_err(|refusal| self.refused(object, &refusal)),
        }
    }

    /// Strictly, as kubectl does, so that a misspelt field is an error and is not dropped.
    pub(super) async fn create(
        &self,
        collection: &Request,
        object: &Value,
        is_rehearsal: bool,
    ) -> Result<Value, Refusal> {
        let rehearsal = if is_rehearsal { "&dryRun=All" } else { "" };
        let url = format!("{}?fieldManager=paceline&fieldValidation=Strict{rehearsal}", collection.url_path);
        let request = http::Request::post(url)
            .header("content-type", "application/json")
            .body(object.to_string().into());
        self.send(request.map_err(kube::core::request::Error::BuildRequest)).await
    }

    /// For an object that was there before. If another job made it, it is now shared, and neither deletes it.
    async fn update(
        &self,
        collection: &Request,
        object: &Value,
        old: &Value,
        dry_run: bool,
    ) -> Result<Value, Refusal> {
        // The user's own Service for the pods has a selector that we should not touch.
        if inject::is_generated_service(object) && old.text("spec.clusterIP") == "None" {
            return Ok(old.clone());
        }
        let mut changes = object.clone();
        [MADE_FOR, TARGET]
            .into_iter()
            .for_each(|label| *changes.slot("metadata.labels").entry(label) = Value::Null);
        if old.lookup("metadata.labels", MADE_FOR).is_some() {
            changes.set("metadata.ownerReferences", Value::Null);
        }
        let how = PatchParams { dry_run, ..PatchParams::apply("paceline").validation_strict() };
        self.send(collection.patch(object.name(), &how, &Patch::Merge(changes))).await
    }

    /// Has the server try everything and change nothing, so that a mistake leaves no half of a job.
    pub(crate) async fn check(
        &self,
        maker: &Maker<'_>,
        objects: &[Value],
        replaces: bool,
    ) -> Result<(), String> {
        let brings_namespace = objects.iter().any(|object| object.kind() == "Namespace");
        for object in objects {
            let (collection, title) = (self.collection_of(object).await?, object.title());
            let tried = match self.existing(&collection, object).await? {
                Some(old) if maker.owns(&old) && !replaces => {
                    return Err(format!(
                        "{title} is already up in {self}; `paceline reload` replaces that job, and another name starts a second"
                    ));
                }
                Some(old) if !maker.owns(&old) && maker.must_be_new(object) => {
                    return Err(format!(
                        "{title} is already in {self}, and `up` did not make it for this job; choose another name"
                    ));
                }
                Some(old) if !maker.owns(&old) => self.update(&collection, object, &old, true).await,
                // The server validates first, and only then finds the name taken.
                _ => self.create(&collection, &maker.marked(object, objects), true).await,
            };
            match tried {
                Err(refusal) if replaces && is_held_by_old_job(&refusal) => {}
                Err(refusal) if refusal.is_absence() && brings_namespace => {}
                tried => _ = tried.map_err(|refusal| self.refused(object, &refusal))?,
            }
        }
        Ok(())
    }

    /// Gives the objects as the server has them.
    pub(crate) async fn make(&self, maker: &Maker<'_>, objects: &[Value]) -> Result<Vec<Placed>, String> {
        let (mut in_order, mut made) = (Vec::from_iter(objects), Vec::new());
        // A pod that comes before its Service may be remembered as unknown by DNS.
        in_order.sort_by_key(|object| (object.kind() != "Namespace", has_pods(object)));
        for object in in_order {
            let collection = self.collection_of(object).await?;
            let (verb, outcome) = match self.existing(&collection, object).await? {
                Some(old) if !maker.must_be_new(object) => {
                    ("using", self.update(&collection, object, &old, false).await)
                }
                _ => ("made", self.create(&collection, &maker.marked(object, objects), false).await),
            };
            let object = outcome.map_err(|refusal| self.refused(object, &refusal))?;
            let is_kept = if maker.owns(&object) { "" } else { "; `down` will leave it" };
            console::note(&format!("{verb} {} in {self}{is_kept}", object.title()));
            made.push((collection, object));
        }
        Ok(made)
    }

    pub(super) async fn find(&self, maker: &Maker<'_>) -> Result<Vec<Placed>, String> {
        let ours =
            ListParams::default().labels(&format!("{MADE_FOR}={},{TARGET}={}", maker.job, maker.target));
        let mut pending = Vec::from_iter(workloads::KINDS.into_iter().chain(OTHER_KINDS).map(String::from));
        let (mut seen, mut made) = (BTreeSet::new(), BTreeSet::new());
        let (mut found, mut forbidden) = (Vec::new(), Vec::new());
        let is_controlled =
            |it: &Value| it.items("metadata.ownerReferences").iter().any(|it| it.at("controller") == true);
        while let Some(full_kind) = pending.pop() {
            let Some((_, kind)) = full_kind.split_once(' ').filter(|_| seen.insert(full_kind.clone())) else {
                continue;
            };
            match self.list_kind(&full_kind, &ours).await {
                Ok((collection, objects)) => {
                    for object in objects.into_iter().filter(|object| !is_controlled(object)) {
                        let kinds = object.lookup("metadata.annotations", KINDS).unwrap_or_default();
                        made.extend(kinds.split(',').map(String::from));
                        found.push((collection.clone(), object));
                    }
                }
                Err(refusal) if refusal.is_absence() => {}
                Err(refusal) if refusal.code == 403 => forbidden.push((full_kind.clone(), refusal.text)),
                Err(refusal) => return Err(format!("cannot list each {kind} in {self}: {refusal}")),
            }
            pending.extend(made.difference(&seen).cloned());
        }
        // An account may be allowed only the kinds that it uses. Nearly every job has a Service.
        let is_needed = |kind: &str| made.contains(kind) || (found.is_empty() && kind == "v1 Service");
        forbidden.into_iter().find(|(kind, _)| is_needed(kind)).map_or(Ok(found), |(_, why)| Err(why))
    }

    /// Says how many objects there were. The pods go first, since they need the rest while they save.
    pub(super) async fn delete_all(&self, objects: Vec<Placed>, wait: Duration) -> Result<usize, String> {
        let (first, last): (Vec<_>, Vec<_>) = objects.into_iter().partition(|(_, object)| has_pods(object));
        let deadline = Instant::now() + wait.max(SHORTEST_WAIT);
        for batch in [&first, &last] {
            for (collection, object) in batch {
                let same =
                    Preconditions { uid: Some(object.text("metadata.uid").into()), resource_version: None };
                let how =
                    if is_remade(object) { DeleteParams::background() } else { DeleteParams::foreground() };
                match self.send(collection.delete(object.name(), &how.preconditions(same))).await {
                    Err(refusal) if !refusal.is_absence() => return Err(self.refused(object, &refusal)),
                    _ => console::note(&format!("deleting {} in {self}", object.title())),
                }
            }
            for (collection, object) in batch {
                while let Some(left) = self.what_is_left(collection, object).await? {
                    if Instant::now() > deadline {
                        return Err(format!("{left} is still there; run this again to go on waiting"));
                    }
                    tokio::time::sleep(POLL).await;
                }
            }
        }
        Ok(first.len() + last.len())
    }

    async fn what_is_left(&self, collection: &Request, object: &Value) -> Result<Option<String>, String> {
        let pods = if has_pods(object) { self.pods_of(object.stem()).await } else { Ok(Vec::new()) };
        let pods = pods.map_err(|refusal| self.refused(object, &refusal))?;
        let is_to_go = |pod: &&Value| {
            !pod.at("metadata.deletionTimestamp").is_null()
                || (is_remade(object) && super::workloads::is_pod_of(pod, object))
        };
        if let Some(pod) = pods.iter().find(is_to_go) {
            return Ok(Some(format!("pod {}", pod.name())));
        }
        let now = self.existing(collection, object).await?;
        Ok(now.filter(|now| now.at("metadata.uid") == object.at("metadata.uid")).map(|_| object.title()))
    }
}

/// Kubeflow Trainer makes a deleted TrainJob's pods again for as long as the TrainJob waits for them.
fn is_remade(object: &Value) -> bool {
    object.kind() == "TrainJob"
}
