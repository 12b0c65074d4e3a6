//! The process tree, from /proc.

use std::collections::HashMap;
use std::fs;

/// Among the kernel's flags for a process.
const PF_EXITING: u64 = 4;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Entry {
    pub pid: u32,
    pub parent: u32,
    pub group: u32,
    pub session: u32,
    pub state: char,
    pub is_exiting: bool,
    pub name: String,
    /// With the pid, it tells this process from a later one.
    pub started: u64,
}

impl Entry {
    pub(crate) fn read(pid: u32) -> Option<Self> {
        Self::parse(&String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/stat")).ok()?))
    }

    fn parse(stat: &str) -> Option<Self> {
        // The name is the process's to choose, brackets and spaces included.
        let (head, rest) = stat.rsplit_once(") ")?;
        let (pid, name) = head.split_once(" (")?;
        let mut fields = rest.split(' ');
        Some(Self {
            pid: pid.parse().ok()?,
            name: name.into(),
            state: fields.next()?.chars().next()?,
            parent: fields.next()?.parse().ok()?,
            group: fields.next()?.parse().ok()?,
            session: fields.next()?.parse().ok()?,
            is_exiting: fields.nth(2)?.parse::<u64>().ok()? & PF_EXITING != 0,
            started: fields.nth(12)?.parse().ok()?,
        })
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

/// Every pid in sight. None if /proc is missing, or shows another PID namespace than ours.
pub(crate) fn pids() -> impl Iterator<Item = u32> {
    let is_ours =
        fs::read_link("/proc/self").is_ok_and(|link| link.as_os_str() == &*std::process::id().to_string());
    let entries = is_ours.then(|| fs::read_dir("/proc").ok()).flatten().into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

/// Our descendants, each after its parent.
pub(crate) fn descendants() -> Vec<Entry> {
    let mut children: HashMap<u32, Vec<Entry>> = HashMap::new();
    for entry in pids().filter_map(Entry::read) {
        children.entry(entry.parent).or_default().push(entry);
    }
    let mut found = children.remove(&std::process::id()).unwrap_or_default();
    let mut next = 0;
    while let Some(pid) = found.get(next).map(|entry| entry.pid) {
        found.extend(children.remove(&pid).unwrap_or_default());
        next += 1;
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_name_can_pass_for_other_fields() {
        let mut rng = fastrand::Rng::with_seed(5);
        for _ in 0..2000 {
            let name: String =
                (0..rng.usize(..8)).filter_map(|_| rng.choice(["a", " ", ") ", " (", "Z 1", "\n"])).collect();
            let stat = format!("7 ({name}) S 3 4 5 0 -1 4 0 0 0 0 0 0 0 0 20 0 1 0 99 0 0");
            let expected = Entry {
                pid: 7,
                parent: 3,
                group: 4,
                session: 5,
                state: 'S',
                is_exiting: true,
                name,
                started: 99,
            };
            assert_eq!(Entry::parse(&stat), Some(expected));
            let _ = Entry::parse(&stat.chars().take(rng.usize(..40)).collect::<String>());
        }
    }
}
