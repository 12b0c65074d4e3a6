//! What a controller says about this pod. Each platform is one pure function.

mod indexed_job;
mod jax_job;
mod jobset;
mod leader_worker_set;
mod mpi;
mod pytorch_job;
pub(crate) mod slurm;
mod stateful_set;
#[cfg(test)]
mod tests;
pub(crate) mod tfjob;
mod tpu_slice;
mod train_job;
mod volcano;

use paceline_model::{DEFAULT_PORT, limits, text};

use crate::address::HostPort;
use crate::host::Host;
use crate::parse;
use crate::settings::{Env, Parser, Sourced};

/// A machine's place among several on one node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NodeShare {
    pub place: u32,
    pub sharers: u32,
    /// The node's number, and how many nodes there are.
    pub node: Option<(u32, u32)>,
    /// The scheduler has divided the GPUs already.
    pub has_own_gpus: bool,
}

/// `Ok(None)` means that the pod is not this platform's.
type Detector = fn(&Pod) -> Result<Option<Facts>, String>;

/// One controller builds on another, so the more specific comes first.
const PLATFORMS: &[Detector] = &[
    mpi::detect,
    tfjob::detect,
    train_job::detect,
    jax_job::detect,
    leader_worker_set::detect,
    volcano::detect,
    pytorch_job::detect,
    slurm::detect,
    tpu_slice::detect,
    jobset::detect,
    indexed_job::detect,
    stateful_set::detect,
    tpu_slice::detect_unlisted,
];

const HOST_NAME: &str = "the host name";
/// Jobs share nodes, so each step's coordinator has a port of its own, below the ephemeral ones.
const STEP_PORTS: std::ops::Range<u64> = 21_000..29_000;

/// All that a platform may look at.
pub(crate) struct Pod<'a> {
    pub env: &'a Env,
    pub host: &'a Host,
    /// TensorFlow's evaluator is a machine of the job. To other frameworks it is a job apart.
    pub counts_evaluator: bool,
    /// As the user gave them. The spares are among the machines.
    pub machines: Option<u32>,
    pub child_jobs: Option<u32>,
    pub slices: Option<u32>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Facts {
    pub platform: Option<&'static str>,
    pub job: Option<Sourced<String>>,
    pub namespace: Option<String>,
    /// How many pods there are, or with `least_machines` how many there may be.
    pub machines: Option<Sourced<u32>>,
    pub least_machines: Option<u32>,
    pub machine: Option<Sourced<u32>>,
    pub leader: Option<Sourced<HostPort>>,
    /// As `--procs` would give it.
    pub procs: Option<Sourced<String>>,
    pub node_share: Option<NodeShare>,
    /// The controller reruns any container that exits.
    pub reruns: bool,
    /// How to supply the size, on a platform whose pods are plainly some of many without saying so.
    pub size_advice: Option<String>,
    pub leader_advice: Option<String>,
}

impl Facts {
    /// With several tasks on a node, the launcher has started one for each rank already.
    fn sharing(self, share: Option<NodeShare>) -> Self {
        let node_share = share.filter(|share| share.sharers > 1);
        Self {
            procs: node_share.map(|_| Sourced::new("1".into(), "several tasks on a node")),
            node_share,
            ..self
        }
    }

    /// On a coordinator that is `shared`, two namespaces may each have a job of one name.
    pub(crate) fn job_name(&self, shared: bool) -> Option<Sourced<String>> {
        let Sourced { value, origin } = self.job.clone()?;
        let name = self
            .namespace
            .as_ref()
            .filter(|_| shared)
            .map_or(value.clone(), |space| format!("{space}/{value}"));
        text::check_job_name(&name).ok().map(|()| Sourced::new(name, origin))
    }
}

pub(crate) fn detect(pod: &Pod) -> Result<Facts, String> {
    let facts = PLATFORMS.iter().find_map(|detect| detect(pod).transpose()).transpose()?.unwrap_or_default();
    Ok(Facts { namespace: facts.namespace.clone().or_else(|| pod.host.namespace.clone()), ..facts })
}

pub(crate) fn is_one_step(env: &Env, machines: u32) -> bool {
    let sizes = ["SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE"];
    sizes.iter().any(|name| env.get(name).and_then(|size| size.parse().ok()) == Some(machines))
}

fn step_port(number: u64) -> u16 {
    (STEP_PORTS.start + number % (STEP_PORTS.end - STEP_PORTS.start)) as u16
}

impl Pod<'_> {
    fn has(&self, name: &str) -> bool {
        self.env.get(name).is_some()
    }

    fn read<T>(&self, name: &str, parse: impl Parser<T>) -> Result<Option<Sourced<T>>, String> {
        let read =
            |value| parse(value).map_err(|why| format!("{name} is \"{}\": {why}", text::line(value, 200)));
        self.env.get(name).map(|value| Ok(Sourced::new(read(value)?, name))).transpose()
    }

    fn size(&self, name: &str) -> Result<Option<Sourced<u32>>, String> {
        self.read(name, machines)
    }

    /// If the variable is an elastic size.
    fn least_size(&self, name: &str) -> Option<u32> {
        parse::machines(self.env.get(name)?).ok().filter(|(least, most)| least < most).map(|(least, _)| least)
    }

    fn index(&self, name: &str) -> Result<Option<Sourced<u32>>, String> {
        self.read(name, parse::number(0..=limits::MACHINES - 1))
    }

    /// Any port in the variable is the framework's, and not the coordinator's.
    fn leader(&self, name: &str) -> Result<Option<Sourced<HostPort>>, String> {
        self.read(name, |value| Ok(HostPort { port: DEFAULT_PORT, ..HostPort::parse(value, DEFAULT_PORT)? }))
    }

    /// A pod of our headless Service, which we have if Kubernetes gave us a subdomain.
    fn sibling(&self, name: String) -> Option<Sourced<HostPort>> {
        let host = format!("{name}.{}", self.host.domain.as_ref()?);
        Some(Sourced::new(HostPort { host, port: DEFAULT_PORT }, HOST_NAME))
    }
}

/// The names in a list with commas.
pub(crate) fn listed(list: &str) -> impl Iterator<Item = &str> {
    list.split(',').map(str::trim).filter(|name| !name.is_empty())
}

/// How many pods a job may have: `N`, or the second of torchrun's `MIN:MAX`.
fn machines(value: &str) -> Result<u32, String> {
    parse::machines(value).map(|(_, most)| most)
}

/// A machine's id. Kubernetes can put a pod's indexes in a variable but cannot add them up, so we do.
pub(crate) fn machine_id(value: &str) -> Result<u32, String> {
    let product = |term: &str| {
        term.split('*').try_fold(1i64, |product, factor| product.checked_mul(factor.trim().parse().ok()?))
    };
    let sum = |text: String| text.split('+').try_fold(0i64, |sum, term| sum.checked_add(product(term)?));
    let id = sum(value.replace('-', "+-1*")).and_then(|id| u32::try_from(id).ok());
    id.filter(|&id| id < limits::MACHINES)
        .ok_or_else(|| format!("expected a whole number from 0 to {}", limits::MACHINES - 1))
}

/// "j-worker-3" is "j-worker" and 3.
fn split_index(name: &str) -> Option<(&str, u32)> {
    let (stem, index) = name.rsplit_once('-')?;
    Some((stem, index.parse().ok().filter(|&index| index < limits::MACHINES)?))
}

/// The job's name, from its leader's host name without the first `suffixes` that fits.
fn job_of(leader: Option<&Sourced<HostPort>>, suffixes: &[&str]) -> Option<Sourced<String>> {
    let leader = leader.filter(|leader| leader.value.ip().is_none())?;
    let pod = leader.value.host.split('.').next()?;
    let name = suffixes.iter().find_map(|suffix| pod.strip_suffix(suffix)).unwrap_or(pod);
    Some(Sourced::new(name.into(), leader.origin.clone()))
}

fn size_advice(equal_to: &str) -> Option<String> {
    Some(format!(
        "add this to the container:\n    env:\n    - name: PACELINE_MACHINES\n      value: \"4\"  # {equal_to}"
    ))
}

fn service_advice(selector: &str, subdomain_field: &str) -> Option<String> {
    Some(format!(
        "give the pods names in DNS, with `{subdomain_field}: peers` and this Service:\n    apiVersion: v1\n    kind: Service\n    \
         metadata: {{name: peers}}\n    spec:\n      clusterIP: None\n      publishNotReadyAddresses: true\n      selector: {{{selector}}}"
    ))
}
