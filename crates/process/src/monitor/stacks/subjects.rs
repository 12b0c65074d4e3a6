//! Which processes are the ranks.

use std::collections::HashSet;
use std::sync::Arc;

use paceline_plan::process::Role;

use crate::host::processes::Entry;
use crate::monitor::{Rank, Scene};
use crate::training::{Page, Progress};

/// One rank to look at.
#[derive(Default)]
pub(super) struct Subject<'a> {
    pub role: &'static str,
    pub rank: u32,
    /// Its Python process, if that lives and has the hook.
    pub python: Option<&'a Entry>,
    /// All its processes, the outermost first.
    pub family: Vec<&'a Entry>,
    pub page: Option<Arc<Page>>,
    pub progress: Option<&'a Progress>,
}

pub(super) fn all(scene: &Scene) -> Vec<Subject<'_>> {
    let mut subjects =
        Vec::from_iter(scene.ranks.iter().flat_map(|child| of_child(child, scene.family(child.pid))));
    let mut ranks = HashSet::<_>::from_iter(subjects.iter().filter(|it| it.page.is_some()).map(|it| it.rank));
    // A rank that has gone still has its counters. The newest of each rank is the one that others may wait for.
    for page in scene.progress.iter().flat_map(|progress| progress.pages().into_iter().rev()) {
        let Some(rank) = page.read().rank().filter(|rank| page.process().is_none() && ranks.insert(*rank))
        else {
            continue;
        };
        subjects.push(Subject { role: Role::Trainer.name(), rank, page: Some(page), ..Subject::default() });
    }
    subjects
}

fn of_child<'a>(child: &'a Rank, family: &'a [Entry]) -> Vec<Subject<'a>> {
    let (role, progress) = (child.role, child.progress.as_deref());
    let (pages, find) =
        (progress.map(Progress::pages).unwrap_or_default(), |pid| family.iter().find(|it| it.pid == pid));
    let subject = |rank, python: Option<&'a Entry>, family| {
        let page = python.and_then(|python| pages.iter().rfind(|page| page.pid == python.pid)).cloned();
        Subject { role, rank, python, family, page, progress }
    };
    // Under a nested launcher, its workers are the ranks. So are those that a script starts to form a group.
    let is_known =
        |pid| child.pythons.contains(&pid) || child.workers.iter().any(|(worker, _)| *worker == pid);
    let joined = pages
        .iter()
        .filter(|page| !is_known(page.pid))
        .filter_map(|page| Some((page.pid, page.read().rank()?)));
    let inner = |(pid, rank)| Some(subject(rank, Some(find(pid)?), descendants(pid, family)));
    let mut found = Vec::from_iter(child.workers.iter().copied().chain(joined).filter_map(inner));
    let taken = HashSet::<_>::from_iter(found.iter().flat_map(|it| &it.family).map(|process| process.pid));
    let rest = || family.iter().filter(|process| !taken.contains(&process.pid)).collect();
    let outer = child.pythons.iter().filter_map(|&pid| Some(subject(child.rank, Some(find(pid)?), rest())));
    // A script may be rank 0 itself, and start the others.
    let has_joined = |it: &Subject| it.page.as_ref().is_some_and(|page| page.read().rank().is_some());
    found.extend(outer.filter(|it| taken.is_empty() || has_joined(it)));
    found.extend(found.is_empty().then(|| subject(child.rank, None, family.iter().collect())));
    found
}

/// With the process itself. `family` has parents first.
fn descendants(pid: u32, family: &[Entry]) -> Vec<&Entry> {
    let mut pids = HashSet::from([pid]);
    family.iter().filter(|it| it.pid == pid || (pids.contains(&it.parent) && pids.insert(it.pid))).collect()
}

impl Subject<'_> {
    pub(super) fn running_python(&self) -> Option<&Entry> {
        self.python.filter(|python| !matches!(python.state, 'T' | 't'))
    }

    /// A state counts if it has lasted since the look began.
    pub(super) fn condition(&self) -> Option<String> {
        let describe = |before: &&Entry| {
            let state = match Entry::read(before.pid).filter(|now| now.state == before.state)?.state {
                'T' => "stopped by a signal",
                't' => "stopped by a debugger",
                'D' => "in uninterruptible sleep",
                _ => return None,
            };
            Some(format!("{state} (pid {}, {})", before.pid, before.name))
        };
        self.family.iter().find_map(describe)
    }
}
