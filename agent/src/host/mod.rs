//! What the agent reads about the pod that it runs in.

pub(crate) mod cgroup;
mod gpus;
pub(crate) mod network;
pub(crate) mod nvidia_smi;
pub(crate) mod patience;
pub(crate) mod processes;
pub(crate) mod shm;

use std::fs;
use std::io::IsTerminal;

pub(crate) use gpus::Gpus;
use paceline_support::settings::Env;

const NAMESPACE_FILE: &str = "/var/run/secrets/kubernetes.io/serviceaccount/namespace";

/// The facts that settings depend on, as a value that tests can make up.
#[derive(Clone, Debug, Default)]
pub(crate) struct Host {
    /// Within the container's CPU quota and affinity.
    pub cpus: u32,
    pub gpus: Gpus,
    pub name: String,
    /// SUBDOMAIN.NAMESPACE.svc.CLUSTER, for a pod that has a subdomain.
    pub domain: Option<String>,
    pub namespace: Option<String>,
    /// A person started the agent, and not a controller.
    pub is_interactive: bool,
}

impl Host {
    pub(crate) fn read(env: &Env) -> Self {
        let own = nix::unistd::gethostname().unwrap_or_default();
        let full_name = env.get("HOSTNAME").map_or(own.to_string_lossy(), Into::into);
        // With setHostnameAsFQDN the name has the domain in it.
        let name = full_name.split('.').next().unwrap_or_default().to_owned();
        let domain = cluster_domain(&name, &fs::read_to_string("/etc/hosts").unwrap_or_default());
        let namespace = domain.as_ref().and_then(|domain| domain.split('.').nth(1)).map(String::from);
        Self {
            // The standard library reads the quota of cgroup v1 and v2, up through the parents.
            cpus: std::thread::available_parallelism().map_or(1, |cpus| cpus.get() as u32),
            gpus: Gpus::read(env),
            name,
            domain,
            namespace: namespace.or_else(|| Some(fs::read_to_string(NAMESPACE_FILE).ok()?.trim().into())),
            is_interactive: std::io::stdin().is_terminal(),
        }
    }
}

/// The kubelet writes a pod's full name into its hosts file.
fn cluster_domain(name: &str, hosts: &str) -> Option<String> {
    let mut domains = hosts.split_whitespace().filter_map(|host| host.strip_prefix(name)?.strip_prefix('.'));
    domains.find(|domain| domain.split('.').nth(2) == Some("svc")).map(String::from)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_kubernetes_name_of_this_host_gives_the_domain() {
        let hosts = "127.0.1.1 j-1.example.org j-1\n10.0.0.9 j-10.other.ns.svc.x\n10.0.0.2\tj-1.peers.ns.svc.cluster.local\tj-1\n";
        assert_eq!(cluster_domain("j-1", hosts).as_deref(), Some("peers.ns.svc.cluster.local"));
        assert_eq!(cluster_domain("j-2", hosts), None);
    }
}
