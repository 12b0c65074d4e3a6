//! What a pod says to get a TPU on GKE, and how many pods that takes.

use serde_json::Value;

use crate::manifest::Object;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Tpu {
    /// A machine apart, which one pod drives over the network. `kind` is such as `preemptible-v3`.
    Node {
        kind: String,
        cores: u32,
    },
    Slice {
        accelerator: &'static str,
        topology: String,
        hosts: u32,
        chips_per_host: u32,
    },
}

struct Family {
    names: &'static [&'static str],
    accelerator: &'static str,
    /// The usual topologies. All of a family have one number of dimensions.
    shapes: &'static [&'static str],
    /// The number in a type's name counts these for each chip.
    cores_per_chip: u32,
}

const FLAT: &[&str] = &["1x1", "2x2", "2x4", "4x4", "4x8", "8x8", "8x16", "16x16"];
const SOLID: &[&str] =
    &["2x2x1", "2x2x2", "2x2x4", "2x4x4", "4x4x4", "4x4x8", "4x8x8", "8x8x8", "8x8x16", "8x16x16"];
const FAMILIES: &[Family] = &[
    Family { names: &["v4"], accelerator: "tpu-v4-podslice", shapes: SOLID, cores_per_chip: 2 },
    Family { names: &["v5p"], accelerator: "tpu-v5p-slice", shapes: SOLID, cores_per_chip: 2 },
    Family {
        names: &["v5e", "v5litepod"],
        accelerator: "tpu-v5-lite-podslice",
        shapes: FLAT,
        cores_per_chip: 1,
    },
    Family { names: &["v6e"], accelerator: "tpu-v6e-slice", shapes: FLAT, cores_per_chip: 1 },
    Family { names: &["7x"], accelerator: "tpu7x", shapes: SOLID, cores_per_chip: 2 },
];
const CHIPS_PER_HOST: u32 = 4;

fn chips(topology: &str) -> Option<u32> {
    topology
        .split('x')
        .try_fold(1u32, |chips, side| chips.checked_mul(side.parse().ok().filter(|side| *side > 0)?))
}

impl Tpu {
    /// `hosts` is the number that the user asked for in one slice, which settles what 2x4 means.
    pub(super) fn parse(kind: &str, topology: Option<&str>, hosts: Option<u32>) -> Result<Self, String> {
        let kind = kind.to_ascii_lowercase();
        let sized =
            kind.rsplit_once('-').and_then(|(family, size)| Some((family, Some(size.parse::<u32>().ok()?))));
        let (name, size) = sized.unwrap_or((&kind, None));
        if matches!(name.trim_start_matches("preemptible-"), "v2" | "v3") {
            return match (size, topology) {
                (_, Some(_)) => Err(format!("{kind} is a TPU Node, which has no --tpu-topology")),
                (Some(cores @ 8..), None) if cores.is_power_of_two() => {
                    Ok(Self::Node { kind: name.into(), cores })
                }
                _ => Err(format!("a TPU Node has 8, 32 or more cores, as in {name}-8, and not as in {kind}")),
            };
        }
        let family =
            FAMILIES.iter().find(|family| family.names.contains(&name) || family.accelerator == name);
        let family = family.ok_or(format!(
            "{kind} is no TPU type; they are v2, v3, v4, v5e, v5p, v6e and tpu7x, as in v5e-16"
        ))?;
        family.slice(&kind, size, topology, hosts)
    }

    pub(super) fn hosts(&self) -> u32 {
        if let Self::Slice { hosts, .. } = self { *hosts } else { 1 }
    }

    pub(super) fn request(&self, template: &mut Value, container: &mut Value, node_version: &str) {
        let limits = container.slot("resources.limits");
        match self {
            Self::Node { kind, cores } => {
                *limits.entry(&format!("cloud-tpus.google.com/{kind}")) = (*cores).into();
                *template.slot("metadata.annotations").entry("tf-version.cloud-tpus.google.com") =
                    node_version.into();
            }
            Self::Slice { accelerator, topology, chips_per_host, .. } => {
                *limits.entry("google.com/tpu") = (*chips_per_host).into();
                let selector = template.slot("spec.nodeSelector");
                *selector.entry("cloud.google.com/gke-tpu-accelerator") = (*accelerator).into();
                *selector.entry("cloud.google.com/gke-tpu-topology") = topology.clone().into();
            }
        }
    }
}

impl Family {
    fn slice(
        &self,
        kind: &str,
        size: Option<u32>,
        topology: Option<&str>,
        hosts: Option<u32>,
    ) -> Result<Tpu, String> {
        let size_of = |shape: &str| chips(shape)?.checked_mul(self.cores_per_chip);
        let usual = self.shapes.iter().copied().find(|shape| size_of(shape) == size);
        let examples = self.shapes.join(", ");
        let topology = topology
            .or(usual)
            .ok_or(format!("the shape of {kind} is not known: give --tpu-topology, such as {examples}"))?;
        let topology = topology.to_ascii_lowercase();
        let is_solid = self.shapes == SOLID && topology.split('x').count() == 3;
        let chips = chips(&topology)
            .filter(|chips| {
                self.shapes.contains(&&*topology) || (is_solid && chips.is_multiple_of(CHIPS_PER_HOST))
            })
            .ok_or(format!("{kind} has no topology {topology}; it has such as {examples}"))?;
        if size.is_some_and(|size| Some(size) != size_of(&topology)) {
            return Err(format!("{kind} does not have the {chips} chips of the topology {topology}"));
        }
        // Eight flat chips come as one host or as two.
        let is_one_host = chips <= CHIPS_PER_HOST || (topology == "2x4" && hosts != Some(2));
        let chips_per_host = if is_one_host { chips } else { CHIPS_PER_HOST };
        Ok(Tpu::Slice {
            accelerator: self.accelerator,
            topology,
            hosts: chips / chips_per_host,
            chips_per_host,
        })
    }
}
