//! Which TPU the job has, and the variables that each of its runtimes wants.

mod kind;
#[cfg(test)]
mod tests;
mod variables;

use kind::Kind;
use paceline_model::limits;

use crate::address::HostPort;
use crate::launch::Needs;
use crate::options::{SLICES, TPU, TPU_TYPE};
use crate::settings::{Reader, Sourced};
use crate::tpu_api::{Lookup, NODE_PORT, check_fit};
use crate::{parse, platform};

pub(crate) const LOCAL_SERVICE_PORT: u16 = 51011;
/// Any of these says that the pod is on a slice.
const SLICE_VARIABLES: [&str; 4] =
    ["TPU_WORKER_ID", "TPU_WORKER_HOSTNAMES", "TPU_ACCELERATOR_TYPE", "MEGASCALE_NUM_SLICES"];

#[derive(Clone, Debug, Default)]
enum Access {
    /// Each machine is a host of a slice, with PJRT.
    #[default]
    Slice,
    /// Each machine is a TPU VM, with XRT.
    Local,
    /// Each machine drives one worker of a TPU Node, with XRT.
    Endpoints(Vec<HostPort>),
    /// The API tells.
    Named(Box<Lookup>),
    /// The user has written XRT_TPU_CONFIG.
    Configured,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Tpu {
    access: Access,
    kind: Option<Kind>,
    /// Absent unless it was asked for.
    slices: Option<u32>,
}

impl Tpu {
    pub(crate) fn is_asked_for(reader: &Reader) -> bool {
        let others = ["KUBE_GOOGLE_CLOUD_TPU_ENDPOINTS", "TPU_NAME", "TPU_IP_ADDRESS", "XRT_TPU_CONFIG"];
        let env = reader.env();
        [TPU, TPU_TYPE, SLICES].iter().any(|&setting| reader.has(setting))
            || SLICE_VARIABLES.iter().chain(&others).any(|name| env.get(name).is_some())
            || env.get("PJRT_DEVICE") == Some("TPU")
    }

    pub(crate) fn read(reader: &mut Reader, machines: u32) -> Option<Self> {
        Self::read_for(reader, machines, false)
    }

    /// One TensorFlow process can drive all the workers of a TPU Node.
    pub(crate) fn read_for_tensorflow(reader: &mut Reader, machines: u32) -> Option<Self> {
        Self::read_for(reader, machines, machines == 1)
    }

    fn read_for(reader: &mut Reader, machines: u32, drives_whole_node: bool) -> Option<Self> {
        if !Self::is_asked_for(reader) {
            return None;
        }
        let access = Self::read_access(reader, machines);
        // GKE may name a type that is newer than we are, and that is no mistake of the user's.
        let kind = reader.sourced(TPU_TYPE, Kind::parse).or_else(|| {
            Some(Sourced::new(
                Kind::parse(reader.env().get("TPU_ACCELERATOR_TYPE")?).ok()?,
                "TPU_ACCELERATOR_TYPE",
            ))
        });
        let slices = reader
            .or_variable(SLICES, "MEGASCALE_NUM_SLICES", parse::number(1..=limits::MACHINES))
            .map(|slices| slices.value);

        let listed = |count: usize, origin: &str| (vec![count as u32], format!("{origin} lists"));
        let hosts = [
            kind.as_ref().map(|kind| (kind.value.hosts(), format!("{kind} has"))),
            reader
                .env()
                .get("TPU_WORKER_HOSTNAMES")
                .map(|names| listed(platform::listed(names).count(), "TPU_WORKER_HOSTNAMES")),
            access.as_ref().and_then(|access| match &access.value {
                Access::Endpoints(endpoints) => Some(listed(endpoints.len(), &access.origin)),
                Access::Configured if machines > 1 => reader
                    .env()
                    .get(&access.origin)
                    .map(|list| listed(list.split('|').count(), &access.origin)),
                _ => None,
            }),
        ];
        let is_node = access.as_ref().is_some_and(|access| matches!(access.value, Access::Endpoints(_)));
        let misfit = hosts
            .into_iter()
            .flatten()
            .filter(|_| !(drives_whole_node && is_node))
            .find_map(|(hosts, what)| check_fit(&what, &hosts, slices.unwrap_or(1), machines).err());
        let uneven = slices
            .filter(|slices| !machines.is_multiple_of(*slices))
            .map(|slices| format!("{machines} machines do not make {slices} equal slices"));
        let tpu = Self {
            access: access.map(|access| access.value).unwrap_or_default(),
            kind: kind.map(|kind| kind.value),
            slices,
        };
        let unbounded = (matches!(tpu.access, Access::Local) && machines > 1 && tpu.host_bounds(machines).is_none())
            .then(|| format!("XRT knows no pod of TPU VMs with {machines} hosts of this type; check --tpu-type, or use --tpu slice"));
        let sliced = (slices > Some(1) && !matches!(tpu.access, Access::Slice))
            .then(|| "several slices need `--tpu slice`, and no TPU's name or address".into());
        sliced.or(misfit).or(uneven).or(unbounded).into_iter().for_each(|mistake| reader.mistake(mistake));
        Some(tpu)
    }

    fn read_access(reader: &mut Reader, machines: u32) -> Option<Sourced<Access>> {
        let env = reader.env();
        // On a slice, some controllers put a group's name in TPU_NAME that the API has never heard of.
        let is_on_slice = SLICE_VARIABLES.iter().take(2).any(|name| env.get(name).is_some());
        let is_direct = |name: &str| name.contains("://") || name == "local";
        let target = if reader.has(TPU) {
            reader.sourced(TPU, parse::text)
        } else {
            let named = env
                .get("TPU_NAME")
                .filter(|name| is_direct(name) || (!is_on_slice && env.get("TPU_IP_ADDRESS").is_none()));
            let variables = [
                ("KUBE_GOOGLE_CLOUD_TPU_ENDPOINTS", env.get("KUBE_GOOGLE_CLOUD_TPU_ENDPOINTS")),
                ("TPU_NAME", named),
                ("TPU_IP_ADDRESS", env.get("TPU_IP_ADDRESS")),
            ];
            let found =
                variables.into_iter().find_map(|(name, value)| Some(Sourced::new(value?.to_owned(), name)));
            if env.get("XRT_TPU_CONFIG").is_some() && (machines == 1 || found.is_none()) {
                return Some(Sourced::new(Access::Configured, "XRT_TPU_CONFIG"));
            }
            found
        }?;
        let is_address = target.value.contains([':', '.', ','])
            || !["--tpu", "PACELINE_TPU", "TPU_NAME"].contains(&&*target.origin);
        let access = match &*target.value {
            "local" => Ok(Access::Local),
            "slice" => Ok(Access::Slice),
            list if is_address && !list.starts_with("projects/") => {
                list.split(',').map(endpoint).collect::<Result<_, _>>().map(Access::Endpoints)
            }
            name => Lookup::read(reader, name, machines).map(|lookup| Access::Named(lookup.into())),
        };
        let access =
            access.map_err(|why| reader.mistake(format!("{} is \"{}\": {why}", target.origin, target.value)));
        Some(Sourced::new(access.ok()?, target.origin))
    }

    pub(crate) fn add_needs(tpu: Option<&Self>, mut needs: Needs) -> Needs {
        let Some(tpu) = tpu else { return needs };
        needs.settings.push(("--slices", tpu.slices.unwrap_or(1).to_string()));
        needs.tpu = if let Access::Named(lookup) = &tpu.access { Some((**lookup).clone()) } else { None };
        Needs { roster: true, fixed_slots: Some("a TPU has one machine for each of its hosts"), ..needs }
    }

    fn host_bounds(&self, hosts: u32) -> Option<&'static str> {
        self.kind.clone().unwrap_or_else(|| Kind::v3(hosts)).host_bounds()
    }
}

/// torch_xla's Python takes neither a scheme nor IPv6 in its list.
fn endpoint(text: &str) -> Result<HostPort, String> {
    let endpoint = HostPort::parse(text.trim().trim_start_matches("grpc://"), NODE_PORT)?;
    if endpoint.host.contains(':') { Err("XRT takes no IPv6 address".into()) } else { Ok(endpoint) }
}
