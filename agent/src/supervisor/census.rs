//! Whose descendant each process is.

use std::collections::{HashMap, HashSet};

use crate::host::processes::Entry;

/// A process, told apart from a later one with its pid.
pub(super) type Identity = (u32, u64);

pub(super) struct Member {
    pub process: Entry,
    /// Which child it came from. `None` for an orphan that left its session.
    pub owner: Option<usize>,
}

/// `descendants` has parents first, and `children` the pids that we started, dead ones too.
/// What `kept` names is left out, with its descendants and its session.
pub(super) fn attribute(descendants: Vec<Entry>, children: &[u32], kept: &HashSet<Identity>) -> Vec<Member> {
    let by_session: HashMap<u32, usize> = children.iter().copied().zip(0..).collect();
    let (mut owners, mut exempt, mut members) = (HashMap::new(), HashSet::new(), Vec::new());
    exempt.extend(
        descendants
            .iter()
            .filter(|process| kept.contains(&process.identity()))
            .flat_map(|process| [process.pid, process.session]),
    );
    for process in descendants {
        let owner = by_session.get(&process.session).or_else(|| owners.get(&process.parent)).copied();
        if owner.is_none()
            && [process.pid, process.parent, process.session].iter().any(|id| exempt.contains(id))
        {
            exempt.insert(process.pid);
            continue;
        }
        owners.extend(owner.map(|owner| (process.pid, owner)));
        members.push(Member { process, owner });
    }
    members
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_process_belongs_by_session_or_by_descent_and_the_set_ups_daemons_are_left_out() {
        let entry =
            |(pid, parent, session)| Entry { pid, parent, group: session, session, ..Entry::default() };
        let (child, orphan, setsid_child, setsid_orphan) =
            ((10, 1, 10), (21, 1, 20), (11, 10, 11), (30, 1, 30));
        let (daemon, daemons_child) = ((5, 1, 4), (6, 5, 6));
        let tree = [child, orphan, setsid_orphan, daemon, setsid_child, daemons_child].map(entry);
        let members = attribute(tree.into(), &[10, 20], &[(5, 0)].into());
        let owners: Vec<_> = members.iter().map(|member| (member.process.pid, member.owner)).collect();
        assert_eq!(owners, [(10, Some(0)), (21, Some(1)), (30, None), (11, Some(0))]);
    }
}
