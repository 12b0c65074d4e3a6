//! The only code that talks to the Kubernetes API.

pub(crate) mod checkpoint;
mod destination;
mod events;
mod exec;
mod images;
pub(crate) mod list;
mod logs;
mod lost_volume;
mod objects;
mod owners;
mod progress;
mod proxy;
pub(crate) mod read_logs;
mod repairs;
mod replacement;
mod standing;
pub(crate) mod status;
mod watch;
mod workloads;

use std::fmt;
use std::process::ExitCode;
use std::time::Duration;

use clap::{Arg, ArgMatches, Command};
pub(crate) use destination::{Destination, NAMESPACE, SETTINGS};
use k8s_openapi::api::core::v1::Pod;
use kube::api::{ApiResource, DynamicObject, GetParams, GroupVersionKind, ListParams, Patch, PatchParams};
use kube::core::Request;
use kube::discovery::Scope;
use kube::{Api, Client, Resource};
pub(crate) use objects::{Maker, token_secret_name};
use paceline_model::{exit_code, text};
use paceline_plan::settings::{Env, Reader, Setting};
use paceline_support::console;
pub(crate) use proxy::{Proxy, Service};
use serde_json::Value;
pub(crate) use watch::{Watched, await_start, follow};

use crate::manifest::Object;

const LONGEST_CALL: Duration = Duration::from_secs(60);

type Exited = Result<ExitCode, String>;

#[derive(Clone)]
pub(crate) struct Cluster {
    client: Client,
    context: String,
    /// Empty for all of them.
    namespace: String,
}

#[derive(Debug, thiserror::Error)]
#[error("{text}")]
struct Refusal {
    /// The HTTP status, or 0 if there was no answer.
    code: u16,
    text: String,
}

impl Refusal {
    fn is_absence(&self) -> bool {
        self.code == 404
    }
}

impl From<kube::Error> for Refusal {
    fn from(error: kube::Error) -> Self {
        match error {
            kube::Error::Api(status) => Self { code: status.code, text: status.message },
            kube::Error::Discovery(error) => Self { code: 404, text: error.to_string() },
            other => Self { code: 0, text: text::explain(&other) },
        }
    }
}

impl fmt::Display for Cluster {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &*self.namespace {
            "" => f.write_str(&self.context),
            namespace => write!(f, "namespace {namespace} of {}", self.context),
        }
    }
}

async fn in_time<T>(call: impl Future<Output = kube::Result<T>>) -> Result<T, Refusal> {
    let silence = |_| Refusal {
        code: 0,
        text: format!("the API server did not answer in {} s", LONGEST_CALL.as_secs()),
    };
    Ok(tokio::time::timeout(LONGEST_CALL, call).await.map_err(silence)??)
}

impl Cluster {
    pub(crate) async fn connect(destination: &Destination) -> Result<Self, String> {
        let (context, config) = destination.config().await?;
        let namespace = destination.namespace.clone().unwrap_or_else(|| config.default_namespace.clone());
        let client = Client::try_from(config)
            .map_err(|error| format!("cannot use {context}: {}", text::explain(&error)))?;
        let cluster = Self { client, context, namespace };
        let version = in_time(cluster.client.apiserver_version()).await;
        version.map_err(|refusal| format!("cannot reach {}: {refusal}", cluster.context))?;
        Ok(cluster)
    }

    /// Objects are plain JSON here, since a manifest may have any kind.
    async fn send(
        &self,
        request: Result<http::Request<Vec<u8>>, kube::core::request::Error>,
    ) -> Result<Value, Refusal> {
        in_time(self.client.request(request.map_err(kube::Error::BuildRequest)?)).await
    }

    /// Where the objects of a kind are.
    async fn collection(&self, api_version: &str, kind: &str) -> Result<Request, Refusal> {
        let (group, version) = api_version.split_once('/').unwrap_or(("", api_version));
        let wanted = GroupVersionKind::gvk(group, version, kind);
        let (resource, abilities): (ApiResource, _) =
            in_time(kube::discovery::pinned_kind(&self.client, &wanted)).await?;
        let namespace = Some(&*self.namespace)
            .filter(|_| abilities.scope == Scope::Namespaced && !self.namespace.is_empty());
        Ok(Request::new(DynamicObject::url_path(&resource, namespace)))
    }

    async fn list(&self, collection: &Request, selection: &ListParams) -> Result<Vec<Value>, Refusal> {
        let mut list = self.send(collection.list(selection)).await?;
        Ok(list.each("items").map(Value::take).collect())
    }

    async fn patch(&self, collection: &Request, object: &Value, changes: &Value) -> Result<(), Refusal> {
        let request = collection.patch(object.name(), &PatchParams::default(), &Patch::Merge(changes));
        self.send(request).await.map(drop)
    }

    fn core(&self, plural: &str) -> Request {
        Request::new(match &*self.namespace {
            "" => format!("/api/v1/{plural}"),
            namespace => format!("/api/v1/namespaces/{namespace}/{plural}"),
        })
    }

    /// The events with these fields, if we may read them.
    async fn events(&self, fields: &str) -> Vec<Value> {
        self.list(&self.core("events"), &ListParams::default().fields(fields)).await.unwrap_or_default()
    }

    async fn warnings(&self) -> Vec<Value> {
        self.events("type=Warning").await
    }

    pub(crate) fn namespace(&self) -> &str {
        &self.namespace
    }

    pub(crate) fn in_namespace(&self, namespace: &str) -> Self {
        Self { namespace: namespace.into(), ..self.clone() }
    }

    pub(crate) async fn own_namespace(&self) -> Result<Value, String> {
        let request = self.in_namespace("").core("namespaces").get(&self.namespace, &GetParams::default());
        self.send(request).await.map_err(|refusal| refusal.text)
    }

    /// Null if it is gone.
    pub(crate) async fn cron_job(&self, name: &str) -> Result<Value, String> {
        let all = Request::new(format!("/apis/batch/v1/namespaces/{}/cronjobs", self.namespace));
        match self.send(all.get(name, &GetParams::default())).await {
            Err(refusal) if refusal.is_absence() => Ok(Value::Null),
            found => found.map_err(|refusal| refusal.text),
        }
    }

    /// Makes one of the core objects, or brings it up to date. That needs no right to read it.
    pub(crate) async fn apply(&self, plural: &str, object: &Value) -> Result<(), String> {
        let how = PatchParams::apply("paceline").force();
        let made = self.send(self.core(plural).patch(object.name(), &how, &Patch::Apply(object))).await;
        made.map(drop).map_err(|refusal| format!("cannot make {}: {refusal}", object.title()))
    }

    async fn pods(&self, labels: &str) -> Result<Vec<Value>, Refusal> {
        self.list(&self.core("pods"), &ListParams::default().labels(labels)).await
    }

    async fn pods_of(&self, job: &str) -> Result<Vec<Value>, Refusal> {
        let pods = self.pods(&format!("{}={job}", crate::inject::JOB_LABEL)).await?;
        if !pods.is_empty() {
            return Ok(pods);
        }
        // A TrainJob's pods have their runtime's label.
        let mut pods = self.pods(&format!("jobset.sigs.k8s.io/jobset-name={job}")).await?;
        pods.retain(|pod| crate::inject::training_container(pod.at("spec")).is_some());
        Ok(pods)
    }

    /// The client and the namespace, for work with typed objects.
    pub(crate) fn into_parts(self) -> (Client, String) {
        (self.client, self.namespace)
    }

    fn pod_api(&self) -> Api<Pod> {
        Api::namespaced(self.client.clone(), &self.namespace)
    }
}

/// A command about one job that is there.
fn job_command(name: &'static str) -> Command {
    let job = Arg::new("job")
        .value_name("NAME")
        .required(true)
        .help("The job's name, or NAMESPACE/NAME as `paceline list -A` shows it");
    cluster_command(name).arg(job)
}

pub(crate) fn cluster_command(name: &'static str) -> Command {
    Command::new(name)
        .args(SETTINGS.iter().map(Setting::arg))
        .mut_arg(NAMESPACE.name, |namespace| namespace.short('n'))
}

fn destination(flags: &ArgMatches, env: &Env) -> Result<Destination, String> {
    let destination = Reader::read(flags, env, Destination::read)?;
    destination.context()?;
    Ok(destination)
}

pub(crate) fn on_cluster(destination: &Destination, work: impl AsyncFnOnce(Cluster) -> Exited) -> ExitCode {
    console::try_block_on(exit_code::FAILURE, async { work(Cluster::connect(destination).await?).await })
}

/// Runs a [`job_command`]. `work` gets the job's name.
fn on_job(flags: &ArgMatches, env: &Env, work: impl AsyncFnOnce(Cluster, &str) -> Exited) -> Exited {
    let mut destination = destination(flags, env)?;
    let mut name = flags.get_one::<String>("job").map_or("", String::as_str);
    if let Some((namespace, job)) = name.split_once('/') {
        let wrong = |why| format!("the namespace in {name:?} is wrong: {why}");
        destination.namespace = Some(destination::namespace(namespace).map_err(wrong)?);
        name = job;
    }
    Ok(on_cluster(&destination, async |cluster| work(cluster, name).await))
}
