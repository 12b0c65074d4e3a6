//! Groups equal stacks, and names the ranks that are somewhere else than the rest.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;

use paceline_model::libraries::WAITING_IN;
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
    /// The machine, role and rank to look at, if there is just one.
    pub suspect: Option<(u32, String, u32)>,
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
        let suspect = match odd {
            [only] => only.sole_member(),
            _ => None,
        };
        Analysis { summary: sentences.join("; "), detail, suspect }
    }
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

    fn sole_member(&self) -> Option<(u32, String, u32)> {
        let Ranks { ranks, machines } = self.members;
        let rank = ranks.first().filter(|_| ranks.len() == 1)?;
        Some((*machines.first()?, self.position.role.clone(), *rank))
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
        let in_library = |frame: &&String| frame.contains("/lib/python") || frame.starts_with('<');
        let own_code = self.frames.iter().find(|frame| !in_library(frame));
        match own_code.or(self.frames.first()) {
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
        assert_eq!(found.suspect, Some((0, "trainer".into(), 1)));
    }

    #[test]
    fn the_minority_is_odd_when_nothing_else_tells() {
        let (many, few): (&[&str], &[&str]) = (&["a.py:1 in f"], &["a.py:2 in f"]);
        let found = analyse(&[("trainer", "", many), ("trainer", "", many), ("trainer", "", few)], &[]);
        assert_eq!(found.suspect, Some((1, "trainer".into(), 2)));
        assert_eq!(
            found.detail,
            "trainer rank 2 (machine 1):\n    a.py:2 in f\ntrainer ranks 0 and 1 (machine 0):\n    a.py:1 in f\n"
        );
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
