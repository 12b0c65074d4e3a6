//! Reads this machine's Python stacks, and notes the processes that cannot answer.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use paceline_model::{Occasion, Stack, limits};
use paceline_plan::reports;

use super::{Found, Monitor, Rank, Scene};
use crate::host::processes::Entry;
use crate::sys::{self, STACK_SIGNAL};

const POLL: Duration = Duration::from_millis(20);
const POLLS: u32 = 100;
/// Shared among the ranks, so that the answer fits in a report.
const TOTAL_FRAMES: usize = 2048;

/// One rank to look at.
struct Subject<'a> {
    role: &'static str,
    rank: u32,
    /// Its Python process, if that said that it had registered.
    python: Option<&'a Entry>,
    /// All its processes, the outermost first.
    family: Vec<&'a Entry>,
}

pub(super) fn monitor() -> Monitor {
    let monitor = Monitor::new(&[], |scene| Found { stacks: take(scene), ..Found::default() });
    monitor.when(2 * POLLS * POLL, |occasion, _| occasion == Occasion::Request)
}

fn subjects<'a>(child: &Rank, family: &'a [Entry]) -> Vec<Subject<'a>> {
    let (role, find) = (child.role, |pid: u32| family.iter().find(|process| process.pid == pid));
    // Under a nested launcher, its workers are the ranks.
    let worker = |&(pid, rank): &(u32, u32)| {
        let family = family.iter().filter(|process| pid == process.pid || pid == process.parent).collect();
        Some(Subject { role, rank, python: Some(find(pid)?), family })
    };
    let mut found = Vec::from_iter(child.workers.iter().filter_map(worker));
    if found.is_empty() {
        let subject = |python| Subject { role, rank: child.rank, python, family: family.iter().collect() };
        found.extend(child.pythons.iter().filter_map(|&pid| find(pid)).map(Some).map(subject));
        found.extend(found.is_empty().then(|| subject(None)));
    }
    found
}

fn take(scene: &Scene) -> Vec<Stack> {
    let subjects = Vec::from_iter(scene.ranks.iter().flat_map(|rank| subjects(rank, scene.family(rank.pid))));
    let files = Vec::from_iter(subjects.iter().map(|subject| request(subject, &scene.folder)));
    let read = || {
        files
            .iter()
            .map(|file| file.as_ref().map(|file| fs::read(file).unwrap_or_default()))
            .collect::<Vec<_>>()
    };
    // A dump is many small writes and has no end mark, so it is whole once it stops growing.
    let mut dumps = read();
    for _ in 0..POLLS {
        std::thread::sleep(POLL);
        let before = std::mem::replace(&mut dumps, read());
        if before == dumps && dumps.iter().flatten().all(|dump| dump.ends_with(b"\n")) {
            break;
        }
    }
    let most = limits::FRAMES.min(TOTAL_FRAMES / subjects.len().max(1));
    let stack = |(subject, dump): (&Subject, Option<Vec<u8>>)| Stack {
        role: subject.role.into(),
        rank: subject.rank,
        condition: condition(subject)
            .or(scene.is_output_blocked.then(|| "on a machine where nothing reads the agent's output".into()))
            .unwrap_or_default(),
        frames: reports::frames(&String::from_utf8_lossy(&dump.unwrap_or_default())).take(most).collect(),
    };
    subjects.iter().zip(dumps).map(stack).collect()
}

fn request(subject: &Subject, folder: &Path) -> Option<PathBuf> {
    // A process that has since run another program, or is shutting down, has no handler.
    let python = subject.python.filter(|python| !is_stopped(python) && python.catches(STACK_SIGNAL))?;
    let file = folder.join(format!("stack-{}", python.pid));
    fs::OpenOptions::new().write(true).truncate(true).open(&file).ok()?;
    sys::request_stack(python.pid);
    Some(file)
}

fn is_stopped(process: &Entry) -> bool {
    matches!(process.state, 'T' | 't')
}

/// A state counts if it lasted while we waited: any disk read is uninterruptible for a moment.
fn condition(subject: &Subject) -> Option<String> {
    let describe = |before: &Entry| {
        let state = match Entry::read(before.pid).filter(|now| now.state == before.state)?.state {
            'T' => "stopped by a signal",
            't' => "stopped by a debugger",
            'D' => "in uninterruptible sleep",
            _ => return None,
        };
        Some(format!("{state} (pid {}, {})", before.pid, before.name))
    };
    subject.family.iter().copied().find_map(describe)
}
