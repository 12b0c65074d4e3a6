//! The pod's memory and CPU throttling, from cgroup v1 or v2.

use std::fs;
use std::path::{Path, PathBuf};

use paceline_model::Memory;

/// v1 says "no limit" with a huge number.
const UNLIMITED: u64 = 1 << 60;

/// The names of the same files in each version.
struct Layout {
    usage: &'static str,
    limit: &'static str,
    /// In `memory.stat`: cache that the kernel drops before it kills anything.
    reclaimable: &'static str,
    /// Has the counter `oom_kill`.
    events: &'static str,
}

const V1: Layout = Layout {
    usage: "memory.usage_in_bytes",
    limit: "memory.limit_in_bytes",
    reclaimable: "total_inactive_file",
    events: "memory.oom_control",
};
const V2: Layout = Layout {
    usage: "memory.current",
    limit: "memory.max",
    reclaimable: "inactive_file",
    events: "memory.events",
};

#[derive(Clone)]
pub(crate) struct Cgroup {
    folder: PathBuf,
    layout: &'static Layout,
    /// Under v1 it is a folder apart.
    cpu_folder: Option<PathBuf>,
}

/// The scheduling periods in which the pod wanted to run, and those in which its limit stopped it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Periods {
    all: u64,
    throttled: u64,
}

impl Periods {
    /// In thousandths. With no limit, the kernel counts no periods.
    pub(crate) fn throttled_since(self, before: Self) -> Option<u32> {
        let share = self.throttled.saturating_sub(before.throttled).saturating_mul(1000)
            / self.all.saturating_sub(before.all).max(1);
        (self.all > 0).then_some(share.min(1000) as u32)
    }
}

/// Our folder for a controller, which has the file that `file` names, and its version.
fn folder_of(
    mounts: &Path,
    membership: &str,
    controller: &str,
    file: fn(&Layout) -> &str,
) -> Option<(PathBuf, &'static Layout)> {
    membership.lines().find_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        let (mount, layout) = match controllers {
            "" => (mounts.to_owned(), &V2),
            _ if controllers.split(',').any(|name| name == controller) => (mounts.join(controller), &V1),
            _ => return None,
        };
        // Without a cgroup namespace the path is the node's, and the mount is our own folder.
        let folders = [mount.join(path.trim_start_matches('/')), mount];
        Some((folders.into_iter().find(|folder| folder.join(file(layout)).exists())?, layout))
    })
}

fn counter(file: PathBuf, name: &str) -> Option<u64> {
    fs::read_to_string(file)
        .ok()?
        .lines()
        .find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.trim().parse().ok())
}

impl Cgroup {
    pub(crate) fn find() -> Option<Self> {
        Self::locate(Path::new("/sys/fs/cgroup"), &fs::read_to_string("/proc/self/cgroup").ok()?)
    }

    fn locate(mounts: &Path, membership: &str) -> Option<Self> {
        let (folder, layout) = folder_of(mounts, membership, "memory", |layout| layout.usage)?;
        let cpu_folder = folder_of(mounts, membership, "cpu", |_| "cpu.stat").map(|(folder, _)| folder);
        Some(Self { folder, layout, cpu_folder })
    }

    pub(crate) fn periods(&self) -> Option<Periods> {
        let count = |name| counter(self.cpu_folder.as_ref()?.join("cpu.stat"), name);
        Some(Periods { all: count("nr_periods")?, throttled: count("nr_throttled")? })
    }

    /// The working set, as Kubernetes counts it.
    pub(crate) fn memory(&self) -> Option<Memory> {
        let number = |file| fs::read_to_string(self.folder.join(file)).ok()?.trim().parse::<u64>().ok();
        let reclaimable = counter(self.folder.join("memory.stat"), self.layout.reclaimable).unwrap_or(0);
        let used = number(self.layout.usage)?.saturating_sub(reclaimable);
        Some(Memory { used, limit: number(self.layout.limit).filter(|&limit| limit < UNLIMITED) })
    }

    pub(crate) fn oom_kills(&self) -> Option<u64> {
        counter(self.folder.join(self.layout.events), "oom_kill")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(membership: &str, files: &[(&str, &str)]) -> (Option<Memory>, Option<u64>) {
        let root = tempfile::tempdir().unwrap();
        for (name, text) in files {
            let path = root.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        let cgroup = Cgroup::locate(root.path(), membership).unwrap();
        (cgroup.memory(), cgroup.oom_kills())
    }

    #[test]
    fn v2_in_its_own_namespace() {
        let files = [
            ("memory.current", "900\n"),
            ("memory.max", "1000\n"),
            ("memory.stat", "active_file 7\ninactive_file 100\n"),
            ("memory.events", "oom 3\noom_kill 2\noom_group_kill 0\n"),
        ];
        assert_eq!(read("0::/\n", &files), (Some(Memory { used: 800, limit: Some(1000) }), Some(2)));
    }

    #[test]
    fn v2_counts_throttled_periods_beside_the_memory() {
        let root = tempfile::tempdir().unwrap();
        fs::write(root.path().join("memory.current"), "1").unwrap();
        fs::write(root.path().join("cpu.stat"), "usage_usec 9\nnr_periods 120\nnr_throttled 45\n").unwrap();
        let periods = Cgroup::locate(root.path(), "0::/\n").unwrap().periods().unwrap();
        assert_eq!(periods.throttled_since(Periods { all: 100, throttled: 40 }), Some(250));
    }

    #[test]
    fn v2_below_the_root_and_unlimited() {
        let files = [("a/b/memory.current", "5\n"), ("a/b/memory.max", "max\n")];
        assert_eq!(read("0::/a/b\n", &files), (Some(Memory { used: 5, limit: None }), None));
    }

    #[test]
    fn v1_with_the_nodes_path_and_an_empty_v2_beside_it() {
        let files = [
            ("memory/memory.usage_in_bytes", "50\n"),
            ("memory/memory.limit_in_bytes", "9223372036854771712\n"),
            ("memory/memory.oom_control", "oom_kill_disable 0\nunder_oom 0\noom_kill 1\n"),
        ];
        let membership = "0::/\n3:cpu,cpuacct:/kubepods/x\n2:memory:/kubepods/x\n";
        assert_eq!(read(membership, &files), (Some(Memory { used: 50, limit: None }), Some(1)));
    }
}
