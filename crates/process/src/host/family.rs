//! Whose descendant each process is.

use std::collections::{HashMap, HashSet};

use super::processes::Entry;

/// A process, told apart from a later one with its pid.
pub(crate) type Identity = (u32, u64);

pub(crate) struct Descendant {
    pub process: Entry,
    /// Which child it came from. `None` for an orphan that left its session.
    pub owner: Option<usize>,
}

/// `descendants` has parents first, and `children` the pids that we started, dead ones too.
/// What `kept` names is left out, with its descendants and its session.
pub(crate) fn attribute(
    descendants: Vec<Entry>,
    children: &[u32],
    kept: &HashSet<Identity>,
) -> Vec<Descendant> {
    let by_session: HashMap<u32, usize> = children.iter().copied().zip(0..).collect();
    let kept = descendants.iter().filter(|process| kept.contains(&process.identity()));
    let mut exempt: HashSet<u32> = kept.flat_map(|process| [process.pid, process.session]).collect();
    let (mut owners, mut found) = (HashMap::new(), Vec::new());
    for process in descendants {
        // Just after its start, a child has yet to make its session.
        let own = by_session
            .get(&process.session)
            .or(by_session.get(&process.pid).filter(|_| process.parent == std::process::id()));
        let owner = own.or_else(|| owners.get(&process.parent)).copied();
        if owner.is_none()
            && [process.pid, process.parent, process.session].iter().any(|id| exempt.contains(id))
        {
            exempt.insert(process.pid);
            continue;
        }
        owners.extend(owner.map(|owner| (process.pid, owner)));
        found.push(Descendant { process, owner });
    }
    found
}

/// The process group of a descendant that is not `kept`. A pid from another namespace may be a stranger's here.
pub(crate) fn group_of(pid: u32, kept: &HashSet<Identity>) -> Option<u32> {
    const DEEPEST: usize = 64;
    let process = Entry::read(pid)?;
    let line = std::iter::successors(Some(process.clone()), |process| Entry::read(process.parent));
    let mut line = line.take(DEEPEST).take_while(|process| !kept.contains(&process.identity()));
    // Just after its start, a child is still in our own group.
    let is_apart = process.group != nix::unistd::getpgrp().as_raw().unsigned_abs();
    (is_apart && line.any(|process| process.parent == std::process::id())).then_some(process.group)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_process_that_is_not_our_descendant_has_no_group_to_kill() {
        for pid in [1, std::os::unix::process::parent_id(), std::process::id()] {
            assert_eq!(group_of(pid, &HashSet::new()), None);
        }
    }

    #[test]
    fn a_process_belongs_by_session_or_by_descent_and_the_set_ups_daemons_are_left_out() {
        let entry =
            |(pid, parent, session)| Entry { pid, parent, group: session, session, ..Entry::default() };
        let (child, orphan, setsid_child, setsid_orphan) =
            ((10, 1, 10), (21, 1, 20), (11, 10, 11), (30, 1, 30));
        let (daemon, daemons_child) = ((5, 1, 4), (6, 5, 6));
        let tree = [child, orphan, setsid_orphan, daemon, setsid_child, daemons_child].map(entry);
        let found = attribute(tree.into(), &[10, 20], &[(5, 0)].into());
        let owners: Vec<_> = found.iter().map(|one| (one.process.pid, one.owner)).collect();
        assert_eq!(owners, [(10, Some(0)), (21, Some(1)), (30, None), (11, Some(0))]);
    }
}
