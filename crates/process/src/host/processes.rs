//! The process tree, from /proc.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::path::Path;
use std::sync::LazyLock;

use procfs::FromRead;
use procfs::process::{FDTarget, Process, Stat, StatFlags};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Entry {
    pub pid: u32,
    pub parent: u32,
    pub group: u32,
    pub session: u32,
    pub state: char,
    pub is_exiting: bool,
    /// Of one that is exiting. Zero is left out, since the kernel gives that also where it will not tell.
    pub wait_status: Option<i32>,
    pub name: String,
    /// With the pid, it tells this process from a later one.
    pub started: u64,
    /// Its CPU time, with that of the children that it has reaped.
    pub ticks: u64,
    pub resident_bytes: u64,
}

impl Entry {
    pub(crate) fn read(pid: u32) -> Option<Self> {
        Stat::from_file(format!("/proc/{pid}/stat")).ok().map(Self::of)
    }

    fn of(stat: Stat) -> Self {
        Self {
            pid: stat.pid.unsigned_abs(),
            parent: stat.ppid.unsigned_abs(),
            group: stat.pgrp.unsigned_abs(),
            session: stat.session.unsigned_abs(),
            state: stat.state,
            is_exiting: StatFlags::from_bits_retain(stat.flags).contains(StatFlags::PF_EXITING),
            wait_status: stat.exit_code.filter(|status| *status != 0),
            started: stat.starttime,
            ticks: (stat.utime + stat.stime).saturating_add_signed(stat.cutime + stat.cstime),
            resident_bytes: stat.rss.saturating_mul(procfs::page_size()),
            name: stat.comm,
        }
    }

    pub(crate) fn identity(&self) -> (u32, u64) {
        (self.pid, self.started)
    }

    pub(crate) fn is_python(&self) -> bool {
        let program = fs::read_link(format!("/proc/{}/exe", self.pid));
        program.is_ok_and(|path| {
            path.file_name().is_some_and(|name| name.to_string_lossy().starts_with("python"))
        })
    }

    /// Whether its input is a pipe that it did not inherit from us.
    pub(crate) fn reads_a_pipeline(&self) -> bool {
        let input = fs::read_link(format!("/proc/{}/fd/0", self.pid)).ok();
        input.as_ref().is_some_and(|input| input.to_string_lossy().starts_with("pipe:"))
            && input != fs::read_link("/proc/self/fd/0").ok()
    }

    /// Whether it has a file open that a kill could cut off, outside the folder `ours`. It touches no disk.
    pub(crate) fn is_writing_a_file(&self, ours: &Path) -> bool {
        let is_users = |path: &Path| {
            ![Path::new("/dev"), Path::new("/proc"), ours].iter().any(|it| path.starts_with(it))
        };
        let is_written = |fd| {
            let info = fs::read_to_string(format!("/proc/{}/fdinfo/{fd}", self.pid)).unwrap_or_default();
            let flags = info
                .lines()
                .find_map(|line| i32::from_str_radix(line.strip_prefix("flags:")?.trim(), 8).ok());
            // A file that is appended to is a log.
            flags
                .is_some_and(|flags| flags & libc::O_ACCMODE != libc::O_RDONLY && flags & libc::O_APPEND == 0)
        };
        let open =
            Process::new(self.pid as i32).and_then(|process| process.fd()).into_iter().flatten().flatten();
        open.filter(|it| it.fd > 2 && matches!(&it.target, FDTarget::Path(path) if is_users(path)))
            .any(|it| is_written(it.fd))
    }

    /// Whether it has a handler, without which the signal would kill it.
    pub(crate) fn catches(&self, signal: i32) -> bool {
        let status = fs::read(format!("/proc/{}/status", self.pid)).unwrap_or_default();
        let status = String::from_utf8_lossy(&status);
        let mask = status
            .lines()
            .find_map(|line| u64::from_str_radix(line.strip_prefix("SigCgt:")?.trim(), 16).ok());
        mask.is_some_and(|mask| mask >> (signal - 1) & 1 == 1)
    }
}

/// False if /proc is missing, or shows another PID namespace than ours.
fn is_proc_ours() -> bool {
    fs::read_link("/proc/self").is_ok_and(|link| link.as_os_str() == &*std::process::id().to_string())
}

/// Every pid in sight.
fn pids() -> impl Iterator<Item = u32> {
    let entries =
        is_proc_ours().then(|| fs::read_dir("/proc").ok()).flatten().into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

/// Our descendants, each after its parent.
pub(crate) fn descendants() -> Vec<Entry> {
    static HAS_LISTS: LazyLock<bool> =
        LazyLock::new(|| is_proc_ours() && Path::new("/proc/thread-self/children").exists());
    if *HAS_LISTS { by_lists() } else { by_scan() }
}

/// `children_of` gives each process only once.
fn walk(mut children_of: impl FnMut(u32) -> Vec<Entry>) -> Vec<Entry> {
    let mut found = Vec::<Entry>::new();
    // Twice, for an orphan that came to us while we were looking for it at its parent's.
    for _ in 0..2 {
        let (mut next, mut parent) = (found.len(), Some(std::process::id()));
        while let Some(pid) = parent {
            found.extend(children_of(pid));
            (parent, next) = (found.get(next).map(|entry| entry.pid), next + 1);
        }
    }
    found
}

/// Its cost does not grow with what else the host runs. Not every kernel has these lists.
fn by_lists() -> Vec<Entry> {
    let mut read = HashSet::new();
    walk(|pid| {
        let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
        let lists: String =
            threads.filter_map(|thread| fs::read_to_string(thread.path().join("children")).ok()).collect();
        lists
            .split(' ')
            .filter_map(|pid| pid.parse().ok())
            .filter(|pid| read.insert(*pid))
            .filter_map(Entry::read)
            .collect()
    })
}

fn by_scan() -> Vec<Entry> {
    let mut children: HashMap<u32, Vec<Entry>> = HashMap::new();
    for entry in pids().filter_map(Entry::read) {
        children.entry(entry.parent).or_default().push(entry);
    }
    walk(|pid| children.remove(&pid).unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_ways_find_a_grandchild_after_its_parent() {
        use std::io::{BufRead, BufReader};
        use std::process::{Command, Stdio};
        let mut shell = Command::new("sh");
        let mut shell = shell
            .args(["-c", "sh -c 'echo $$; exec cat'; :"])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let grandchild: u32 =
            BufReader::new(shell.stdout.as_mut().unwrap()).lines().next().unwrap().unwrap().parse().unwrap();
        for found in [descendants(), by_scan()] {
            let ours: Vec<_> = found
                .iter()
                .map(|entry| entry.pid)
                .filter(|pid| [shell.id(), grandchild].contains(pid))
                .collect();
            assert_eq!(ours, [shell.id(), grandchild]);
        }
        shell.wait().unwrap();
    }

    #[test]
    fn no_name_can_pass_for_other_fields() {
        let mut rng = fastrand::Rng::with_seed(5);
        for _ in 0..2000 {
            let name: String =
                (0..rng.usize(..8)).filter_map(|_| rng.choice(["a", " ", ") ", " (", "Z 1", "\n"])).collect();
            let stat =
                format!("7 ({name}) S 3 4 5 0 -1 4 0 0 0 9 1 2 3 4 20 0 1 0 99 0 8{}", " 0".repeat(28));
            let expected = Entry {
                pid: 7,
                parent: 3,
                group: 4,
                session: 5,
                state: 'S',
                is_exiting: true,
                wait_status: None,
                name,
                started: 99,
                ticks: 10,
                resident_bytes: 8 * procfs::page_size(),
            };
            assert_eq!(Entry::of(Stat::from_read(stat.as_bytes()).unwrap()), expected);
        }
    }
}
