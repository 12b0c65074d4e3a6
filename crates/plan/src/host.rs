//! What settings depend on of the machine: its CPUs, its name, and the GPUs that the trainers will see.

use std::path::PathBuf;

use crate::settings::Env;

pub const LIST: &str = "CUDA_VISIBLE_DEVICES";
/// AMD's runtime applies this one first, and then the second, or without that `LIST`.
const AMD_LISTS: [&str; 2] = ["ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"];

/// The facts that settings depend on, as a value that tests can make up.
#[derive(Clone, Debug, Default)]
pub struct Host {
    /// Within the container's CPU quota and affinity.
    pub cpus: u32,
    pub gpus: Gpus,
    /// Up to its first dot.
    pub name: String,
    /// The kernel's name, whole: hosts may differ only after a dot, and mpirun passes HOSTNAME on.
    pub node: String,
    /// SUBDOMAIN.NAMESPACE.svc.CLUSTER, for a pod that has a subdomain.
    pub domain: Option<String>,
    pub namespace: Option<String>,
    /// A person started the agent, and not a controller.
    pub is_interactive: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Gpus {
    pub visible: u32,
    pub are_amd: bool,
    /// Those of the node, when Slurm has given this step none.
    pub withheld: u32,
    /// There are GPUs that we cannot count, as under WSL.
    pub uncounted: bool,
    pub has_nvidia_smi: bool,
    /// Each variable, and a folder that exists and belongs in it.
    pub driver_paths: Vec<(&'static str, PathBuf)>,
}

impl Gpus {
    /// From the numbers of devices of each make.
    pub fn count(nvidia: u32, amd: u32, env: &Env) -> Self {
        let are_amd = nvidia == 0 && amd > 0;
        let devices = if are_amd { listed(amd, env, AMD_LISTS[0]) } else { nvidia };
        let mut gpus = Self { are_amd, ..Self::default() };
        let is_granted =
            || [LIST, "SLURM_GPUS_ON_NODE"].iter().chain(&AMD_LISTS).any(|it| env.raw(it).is_some());
        match env.get("SLURM_PROCID").and(env.get("SLURM_JOB_ID")) {
            Some(_) if !is_granted() => gpus.withheld = devices,
            _ => gpus.visible = listed(devices, env, gpus.list(env)),
        }
        gpus
    }

    /// The variable that has the last word on which are visible.
    fn list(&self, env: &Env) -> &'static str {
        if self.are_amd && env.raw(AMD_LISTS[1]).is_some() { AMD_LISTS[1] } else { LIST }
    }

    /// The list in the environment, if it asks for a GPU and there is none.
    pub(crate) fn missing<'a>(&self, env: &'a Env) -> Option<&'a str> {
        let asks = |list: &&str| list.starts_with(|c: char| c.is_ascii_digit()) || is_uuid(list);
        env.get(LIST).filter(asks).filter(|_| self.visible == 0 && !self.uncounted && !self.are_amd)
    }

    /// Narrows the GPUs to those of one of several machines on this node, who all see them all.
    pub(crate) fn keep_share(&mut self, env: &mut Env, place: u32, sharers: u32) {
        if self.visible > 1 {
            let share = (self.visible / sharers.max(1)).max(1);
            let by_number = (0..self.visible).map(|number| number.to_string()).collect::<Vec<_>>().join(",");
            let list = self.list(env);
            let all = env.get(list).unwrap_or(&by_number).split(',').map(str::trim);
            let own: Vec<_> =
                all.skip((place * share % self.visible) as usize).take(share as usize).collect();
            self.visible = own.len() as u32;
            env.set(list, own.join(","));
        }
    }

    /// Last, so that the image's own choices come first.
    pub(crate) fn add_drivers(&self, env: &mut Env) {
        for (variable, folder) in &self.driver_paths {
            let mut folders: Vec<PathBuf> =
                env.get(variable).into_iter().flat_map(std::env::split_paths).collect();
            // An unset PATH has a default, which ours would replace.
            if !folders.contains(folder) && (*variable != "PATH" || !folders.is_empty()) {
                folders.push(folder.clone());
                std::env::join_paths(folders).into_iter().for_each(|joined| env.set(variable, joined));
            }
        }
    }
}

fn is_uuid(entry: &str) -> bool {
    entry.starts_with("GPU-") || entry.starts_with("MIG-")
}

/// CUDA reads its list up to the first entry that names no device.
fn listed(devices: u32, env: &Env, variable: &str) -> u32 {
    let Some(list) = env.raw(variable) else { return devices };
    let exists = |entry: &&str| {
        (devices > 0 && is_uuid(entry)) || entry.parse::<u32>().is_ok_and(|index| index < devices)
    };
    list.to_string_lossy().split(',').map(str::trim).take_while(exists).count() as u32
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn visible_gpus_are_those_that_cuda_would_see() {
        assert_eq!(Gpus::count(4, 0, &Env::default()).visible, 4);
        for (devices, list, expected) in
            [(4, "", 0), (4, "-1", 0), (4, "3, 1", 2), (4, "0,9,1", 1), (1, "MIG-a,MIG-b", 2), (0, "0,1", 0)]
        {
            assert_eq!(Gpus::count(devices, 0, &Env::from_iter([(LIST, list)])).visible, expected, "{list}");
        }
    }

    fn env(words: &str) -> Env {
        words.split_whitespace().filter_map(|pair| pair.split_once('=')).collect()
    }

    #[test]
    fn amds_lists_apply_one_after_the_other() {
        for (words, expected) in [
            ("", 8),
            ("ROCR_VISIBLE_DEVICES=4,5,6", 3),
            ("ROCR_VISIBLE_DEVICES=4,5,6 CUDA_VISIBLE_DEVICES=0,1,5", 2),
            ("HIP_VISIBLE_DEVICES=7 CUDA_VISIBLE_DEVICES=0,1", 1),
        ] {
            assert_eq!(Gpus::count(0, 8, &env(words)).visible, expected, "{words}");
        }
    }

    #[test]
    fn a_slurm_step_has_only_the_gpus_that_it_was_given() {
        for (words, expected) in
            [("", (0, 4)), ("CUDA_VISIBLE_DEVICES=2", (1, 0)), ("SLURM_GPUS_ON_NODE=4", (4, 0))]
        {
            let gpus = Gpus::count(4, 0, &env(&format!("SLURM_JOB_ID=7 SLURM_PROCID=0 {words}")));
            assert_eq!((gpus.visible, gpus.withheld), expected, "{words}");
        }
    }

    #[test]
    fn driver_folders_join_the_paths_once_and_last() {
        let gpus = Gpus {
            driver_paths: vec![("LD_LIBRARY_PATH", "/d/lib64".into()), ("PATH", "/d/bin".into())],
            ..Gpus::default()
        };
        let mut env = Env::from_iter([("PATH", "/usr/bin")]);
        (0..2).for_each(|_| gpus.add_drivers(&mut env));
        assert_eq!(env, Env::from_iter([("PATH", "/usr/bin:/d/bin"), ("LD_LIBRARY_PATH", "/d/lib64")]));
    }
}
