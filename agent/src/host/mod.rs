//! What the agent reads about the pod that it runs in.

pub(crate) mod cgroup;
pub(crate) mod network;
pub(crate) mod processes;
pub(crate) mod shm;

use paceline_support::settings::Env;

/// The facts that settings depend on, as a value that tests can make up.
#[derive(Clone, Debug, Default)]
pub(crate) struct Host {
    /// Within the container's CPU quota and affinity.
    pub cpus: u32,
    pub gpus: u32,
}

impl Host {
    pub(crate) fn read(env: &Env) -> Self {
        // The standard library reads the quota of cgroup v1 and v2, up through the parents.
        let cpus = std::thread::available_parallelism().map_or(1, |cpus| cpus.get() as u32);
        let is_gpu =
            |name: &str| name.strip_prefix("nvidia").is_some_and(|number| number.parse::<u32>().is_ok());
        let devices = std::fs::read_dir("/dev").into_iter().flatten().flatten();
        let devices = devices.filter(|device| device.file_name().to_str().is_some_and(is_gpu)).count();
        Self { cpus, gpus: visible_gpus(devices as u32, env) }
    }
}

/// CUDA reads its list up to the first entry that names no device.
fn visible_gpus(devices: u32, env: &Env) -> u32 {
    let Some(list) = env.raw("CUDA_VISIBLE_DEVICES") else { return devices };
    let is_uuid = |entry: &str| devices > 0 && (entry.starts_with("GPU-") || entry.starts_with("MIG-"));
    let exists = |entry: &&str| is_uuid(entry) || entry.parse::<u32>().is_ok_and(|index| index < devices);
    list.to_string_lossy().split(',').map(str::trim).take_while(exists).count() as u32
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn visible_gpus_are_those_that_cuda_would_see() {
        assert_eq!(visible_gpus(4, &Env::default()), 4);
        for (devices, list, expected) in
            [(4, "", 0), (4, "-1", 0), (4, "3, 1", 2), (4, "0,9,1", 1), (1, "MIG-a,MIG-b", 2), (0, "0,1", 0)]
        {
            assert_eq!(
                visible_gpus(devices, &Env::from_iter([("CUDA_VISIBLE_DEVICES", list)])),
                expected,
                "{list}"
            );
        }
    }
}
