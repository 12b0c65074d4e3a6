//! What the agent reads about the pod that it runs in.

pub(crate) mod cgroup;
pub(crate) mod family;
pub mod network;
pub mod own_shm;
pub(crate) mod processes;
pub mod shm;
pub mod space;

use std::fs;
use std::io::IsTerminal;
use std::path::Path;

use paceline_model::Memory;
use paceline_plan::host::{Gpus, Host};
use paceline_plan::settings::Env;
use procfs::{Current, Meminfo};

/// Where GKE mounts the driver. Only NVIDIA's own images look there by themselves.
const DRIVER_FOLDERS: [&str; 2] = ["/usr/local/nvidia", "/home/kubernetes/bin/nvidia"];
const NAMESPACE_FILE: &str = "/var/run/secrets/kubernetes.io/serviceaccount/namespace";

pub fn read(env: &Env) -> Host {
    let own = nix::unistd::gethostname().unwrap_or_default();
    // srun passes the first node's HOSTNAME on to every node.
    let full_name = env
        .get("HOSTNAME")
        .filter(|_| env.get("SLURM_JOB_ID").is_none())
        .map_or(own.to_string_lossy(), Into::into);
    // With setHostnameAsFQDN the name has the domain in it.
    let name = full_name.split('.').next().unwrap_or_default().to_owned();
    let domain = cluster_domain(&name, &fs::read_to_string("/etc/hosts").unwrap_or_default());
    let namespace = domain.as_ref().and_then(|domain| domain.split('.').nth(1)).map(String::from);
    Host {
        // The standard library reads the quota of cgroup v1 and v2, up through the parents.
        cpus: std::thread::available_parallelism().map_or(1, |cpus| cpus.get() as u32),
        gpus: gpus(env),
        name,
        node: own.to_string_lossy().into(),
        domain,
        namespace: namespace.or_else(|| Some(fs::read_to_string(NAMESPACE_FILE).ok()?.trim().into())),
        is_interactive: std::io::stdin().is_terminal(),
    }
}

/// Found without loading a driver.
fn gpus(env: &Env) -> Gpus {
    let is_gpu = |name: &str| name.strip_prefix("nvidia").is_some_and(|number| number.parse::<u32>().is_ok());
    let devices = std::fs::read_dir("/dev").into_iter().flatten().flatten();
    let devices = devices.filter(|device| device.file_name().to_str().is_some_and(is_gpu)).count();
    let paths = DRIVER_FOLDERS
        .map(Path::new)
        .map(|driver| [("LD_LIBRARY_PATH", driver.join("lib64")), ("PATH", driver.join("bin"))]);
    let drivers = DRIVER_FOLDERS.map(|driver| Path::new(driver).join("bin"));
    let mut folders = env.raw("PATH").into_iter().flat_map(std::env::split_paths).chain(drivers);
    let amd = amd_gpus(Path::new("/"));
    Gpus {
        uncounted: Path::new("/dev/dxg").exists() || (amd == 0 && Path::new("/dev/kfd").exists()),
        has_nvidia_smi: folders.any(|folder| folder.join("nvidia-smi").exists()),
        driver_paths: paths.into_iter().flatten().filter(|(_, folder)| folder.is_dir()).collect(),
        ..Gpus::count(devices as u32, amd, env)
    }
}

/// The driver lists the whole node's processors, and a container has the render devices of its own GPUs.
fn amd_gpus(root: &Path) -> u32 {
    let is_ours = |properties: &String| {
        let number =
            |name| properties.lines().find_map(|line| line.strip_prefix(name)?.trim().parse::<u32>().ok());
        let device = number("drm_render_minor ").map(|minor| root.join(format!("dev/dri/renderD{minor}")));
        number("simd_count ") > Some(0) && device.is_some_and(|device| device.exists())
    };
    let nodes = fs::read_dir(root.join("sys/class/kfd/kfd/topology/nodes")).into_iter().flatten().flatten();
    nodes.filter_map(|node| fs::read_to_string(node.path().join("properties")).ok()).filter(is_ours).count()
        as u32
}

/// The kubelet writes a pod's full name into its hosts file.
fn cluster_domain(name: &str, hosts: &str) -> Option<String> {
    let mut domains = hosts.split_whitespace().filter_map(|host| host.strip_prefix(name)?.strip_prefix('.'));
    domains.find(|domain| domain.split('.').nth(2) == Some("svc")).map(String::from)
}

/// The whole machine's, for a pod that has no limit of its own.
pub(crate) fn memory() -> Option<Memory> {
    let info = Meminfo::current().ok()?;
    Some(Memory { used: info.mem_total.saturating_sub(info.mem_available?), limit: Some(info.mem_total) })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn under_slurm_the_name_is_the_kernels() {
        let name =
            |more: &[_]| read(&[("HOSTNAME", "first-node")].iter().chain(more).copied().collect()).name;
        assert!(name(&[]) == "first-node" && name(&[("SLURM_JOB_ID", "7")]) != "first-node");
    }

    #[test]
    fn amds_gpus_are_the_processors_with_simds_whose_device_is_here() {
        let root = tempfile::tempdir().unwrap();
        let write = |path: &str, text: &str| {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(path, text)).unwrap();
        };
        for (node, simds, minor) in [(0, 0, 0), (1, 1216, 128), (2, 1216, 136), (3, 1216, 144)] {
            let properties = format!("cpu_cores_count 0\nsimd_count {simds}\ndrm_render_minor {minor}\n");
            write(&format!("sys/class/kfd/kfd/topology/nodes/{node}/properties"), &properties);
        }
        [0, 128, 144].iter().for_each(|minor| write(&format!("dev/dri/renderD{minor}"), ""));
        assert_eq!(amd_gpus(root.path()), 2);
    }

    #[test]
    fn only_a_kubernetes_name_of_this_host_gives_the_domain() {
        let hosts = "127.0.1.1 j-1.example.org j-1\n10.0.0.9 j-10.other.ns.svc.x\n10.0.0.2\tj-1.peers.ns.svc.cluster.local\tj-1\n";
        assert_eq!(cluster_domain("j-1", hosts).as_deref(), Some("peers.ns.svc.cluster.local"));
        assert_eq!(cluster_domain("j-2", hosts), None);
    }
}
