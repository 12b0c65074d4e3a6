//! Groups equal stacks, and names the ranks that are somewhere else than the rest.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;

use paceline_model::libraries::{WAITING_IN, own_frame};
use paceline_model::{Stack, text};

const MAX_GROUPS: usize = 256;
const GROUPS_NAMED: usize = 3;
const FRAMES_SHOWN: usize = 12;

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Position {
    role: String,
    condition: String,
    frames: Vec<String>,
}

#[derive(Default)]
struct Ranks {
    ranks: BTreeSet<u32>,
    machines: BTreeSet<u32>,
}

#[derive(Default)]
pub(crate) struct StackGroups {
    groups: BTreeMap<Position, Ranks>,
    left_out: usize,
}

pub(crate) struct Analysis {
    /// Who is the odd one out, and where.
    pub summary: String,
    /// Every group's stack, the most suspect first.
    pub detail: String,
    /// Where to look, as far as there is just one machine, and just one role and rank on it.
    pub machine: Option<u32>,
    pub process: Option<(String, u32)>,
}

/// One machine's stacks, for an agent that has no coordinator to ask.
pub fn describe(machine: u32, stacks: Vec<Stack>) -> String {
    let mut groups = StackGroups::default();
    stacks.into_iter().for_each(|stack| groups.add(machine, stack));
    groups.analyse(&[]).text()
}

impl Analysis {
    pub(crate) fn text(&self) -> String {
        format!("{}\n{}", self.summary, self.detail).trim_end().to_owned()
    }
}

impl StackGroups {
    pub(crate) fn add(&mut self, machine: u32, Stack { role, rank, condition, frames }: Stack) {
        let position = Position { role, condition, frames };
        if self.groups.len() >= MAX_GROUPS && !self.groups.contains_key(&position) {
            self.left_out += 1;
            return;
        }
        let members = self.groups.entry(position).or_default();
        members.ranks.insert(rank);
        members.machines.insert(machine);
    }

    pub(crate) fn analyse(&self, unanswered: &[u32]) -> Analysis {
        let mut groups: Vec<Group> =
            self.groups.iter().map(|(position, members)| Group { position, members }).collect();
        groups.sort_by_key(|group| (!group.matters(), Reverse(group.suspicion()), group.members.ranks.len()));
        let (mattering, _) = groups.split_at(groups.partition_point(Group::matters));
        let odd = match mattering {
            [.., last] if last.suspicion() == Suspicion::Impaired => mattering,
            [odd @ .., _crowd] => odd,
            [] => &[],
        };

        let mut sentences = Vec::new();
        if !unanswered.is_empty() {
            sentences
                .push(format!("{} did not answer", text::numbered("machine", unanswered, unanswered.len())));
        }
        sentences.extend(odd.iter().take(GROUPS_NAMED).map(Group::sentence));
        if odd.len() > GROUPS_NAMED {
            sentences.push(format!("{} more groups differ", odd.len() - GROUPS_NAMED));
        }
        if let Some(crowd) = mattering.get(odd.len()) {
            let who = if sentences.is_empty() { "every trainer is" } else { "the other trainers are" };
            sentences.push(format!("{who} {}", crowd.position.whereabouts()));
        }
        if sentences.is_empty() {
            sentences.push("no trainer is running".into());
        }

        let mut detail: String = groups.iter().map(Group::listing).collect();
        if self.left_out > 0 {
            let _ = writeln!(detail, "{} more processes have other stacks", self.left_out);
        }
        let suspects = most_suspect(mattering, odd.len());
        let machines = suspects.iter().flat_map(|group| group.members.machines.iter().copied());
        let processes = suspects
            .iter()
            .flat_map(|group| group.members.ranks.iter().map(|rank| (group.position.role.clone(), *rank)));
        // A machine that does not answer explains more than any rank that is merely somewhere else.
        let is_impaired = suspects.first().is_some_and(|group| group.suspicion() == Suspicion::Impaired);
        let (machine, process) = match unanswered.is_empty() || is_impaired {
            true => (only(machines), only(processes)),
            false => (only(unanswered.iter().copied()), None),
        };
        Analysis { summary: sentences.join("; "), detail, machine, process }
    }
}

fn only<T: Ord>(items: impl Iterator<Item = T>) -> Option<T> {
    Some(BTreeSet::from_iter(items)).filter(|items| items.len() == 1)?.pop_first()
}

/// Of groups in the order of suspicion, the first `odd` of which differ from the crowd.
fn most_suspect<'a>(groups: &'a [Group<'a>], odd: usize) -> &'a [Group<'a>] {
    let Some(first) = groups.first() else { return groups };
    let is_alike = |group: &&Group| group.suspicion() == first.suspicion();
    let alike = groups.iter().take_while(is_alike).count();
    let is_tie = groups
        .last()
        .is_some_and(|crowd| is_alike(&crowd) && crowd.members.ranks.len() == first.members.ranks.len());
    let count = match first.suspicion() {
        // They all wait for a rank that is not among them.
        Suspicion::WaitingForOthers if is_tie => 0,
        _ if is_tie => alike,
        _ => alike.min(odd),
    };
    groups.get(..count).unwrap_or_default()
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Suspicion {
    WaitingForOthers,
    Elsewhere,
    Impaired,
}

struct Group<'a> {
    position: &'a Position,
    members: &'a Ranks,
}

impl Group<'_> {
    /// A service is always somewhere else than the trainers, which says nothing.
    fn matters(&self) -> bool {
        self.position.role == "trainer" || self.suspicion() == Suspicion::Impaired
    }

    fn suspicion(&self) -> Suspicion {
        let waits = |frame: &String| WAITING_IN.iter().any(|module| frame.contains(module));
        if !self.position.condition.is_empty() {
            Suspicion::Impaired
        } else if self.position.frames.first().is_some_and(waits) {
            Suspicion::WaitingForOthers
        } else {
            Suspicion::Elsewhere
        }
    }

    fn who(&self) -> String {
        let list =
            |noun, ids: &BTreeSet<u32>| text::numbered(noun, &Vec::from_iter(ids.iter().copied()), ids.len());
        let Ranks { ranks, machines } = self.members;
        format!("{} {} ({})", self.position.role, list("rank", ranks), list("machine", machines))
    }

    fn sentence(&self) -> String {
        let verb = if self.members.ranks.len() == 1 { "is" } else { "are" };
        format!("{} {verb} {}", self.who(), self.position.whereabouts())
    }

    fn listing(&self) -> String {
        let Position { condition, frames, .. } = self.position;
        let mut listing = format!("{}: {condition}", self.who()).trim_end().to_owned();
        for frame in frames.iter().take(FRAMES_SHOWN) {
            let _ = write!(listing, "\n    {frame}");
        }
        let _ = match frames.len() {
            0 => write!(listing, "\n    (no Python stack)"),
            1..=FRAMES_SHOWN => Ok(()),
            _ => write!(listing, "\n    ..."),
        };
        listing + "\n"
    }
}

impl Position {
    fn whereabouts(&self) -> String {
        match own_frame(&self.frames) {
            _ if !self.condition.is_empty() => self.condition.clone(),
            Some(frame) => format!("at {frame}"),
            None => "without a Python stack".into(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const COLLECTIVE: &[&str] =
        &["/usr/lib/python3/torch/distributed/distributed_c10d.py:9 in all_reduce", "train.py:20 in main"];

    fn analyse(stacks: &[(&str, &str, &[&str])], unanswered: &[u32]) -> Analysis {
        let mut groups = StackGroups::default();
        for (rank, (role, condition, frames)) in (0..).zip(stacks) {
            let frames = frames.iter().map(|frame| frame.to_string()).collect();
            groups.add(
                rank / 2,
                Stack { role: role.to_string(), rank, condition: condition.to_string(), frames },
            );
        }
        groups.analyse(unanswered)
    }

    #[test]
    fn the_rank_outside_the_collective_is_the_odd_one_even_in_a_tie() {
        let found = analyse(&[("trainer", "", COLLECTIVE), ("trainer", "", &["train.py:7 in load"])], &[]);
        assert_eq!(
            found.summary,
            "trainer rank 1 (machine 0) is at train.py:7 in load; the other trainers are at train.py:20 in main"
        );
        assert_eq!((found.machine, found.process), (Some(0), Some(("trainer".into(), 1))));
    }

    #[test]
    fn the_minority_is_odd_when_nothing_else_tells() {
        let (many, few): (&[&str], &[&str]) = (&["a.py:1 in f"], &["a.py:2 in f"]);
        let found = analyse(&[("trainer", "", many), ("trainer", "", many), ("trainer", "", few)], &[]);
        assert_eq!((found.machine, found.process), (Some(1), Some(("trainer".into(), 2))));
        assert_eq!(
            found.detail,
            "trainer rank 2 (machine 1):\n    a.py:2 in f\ntrainer ranks 0 and 1 (machine 0):\n    a.py:1 in f\n"
        );
    }

    #[test]
    fn the_fields_name_as_much_as_is_known_and_no_more() {
        let (waits, barrier) = (("trainer", "", COLLECTIVE), ("trainer", "", &COLLECTIVE[..1]));
        let (here, there) = (("trainer", "", &["a.py:1 in f"][..]), ("trainer", "", &["a.py:2 in f"][..]));
        let (stopped, stopped_too) =
            (("trainer", "stopped (pid 1)", &[][..]), ("trainer", "stopped (pid 2)", &[][..]));
        for (stacks, unanswered, machine, rank) in [
            (&[here, there, there, stopped][..], &[][..], Some(1), Some(3)),
            (&[barrier, waits, here, waits], &[], Some(1), Some(2)),
            (&[waits, waits, stopped, stopped_too], &[], Some(1), None),
            (&[waits, waits], &[1], Some(1), None),
            (&[here], &[], Some(0), Some(0)),
            (&[here, here, there, there], &[], None, None),
            (&[waits], &[], None, None),
        ] {
            let found = analyse(stacks, unanswered);
            assert_eq!((found.machine, found.process.map(|(_, rank)| rank)), (machine, rank), "{stacks:?}");
        }
    }

    #[test]
    fn a_service_is_named_only_when_it_is_impaired() {
        let trainer = ("trainer", "", COLLECTIVE);
        let healthy = analyse(&[trainer, ("server", "", &["rpc.py:1 in recv"])], &[]);
        assert_eq!(healthy.summary, "every trainer is at train.py:20 in main");
        let stopped = analyse(&[trainer, ("server", "stopped", &[])], &[3]);
        assert!(
            stopped.summary.starts_with("machine 3 did not answer; server rank 1 (machine 0) is stopped;")
        );
    }
}
