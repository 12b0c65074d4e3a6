//! Puts equal stacks together, and finds the ranks that are somewhere else than the rest.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::fmt::Write;
use std::sync::Arc;

use paceline_model::libraries::{BACKWARD, WAITING_IN, is_exiting, is_librarys, own_frame};
use paceline_model::{Activity, Group, Presence, Stack};

use super::{Rank, exchanges_on_gpu, verb, with_machines};

const CLUSTERS_NAMED: usize = 3;
const CLUSTERS_LISTED: usize = 256;
const FRAMES_SHOWN: usize = 12;
/// Of a longer stack, these innermost are shown, with the user's own and the first that differs.
const INNERMOST_SHOWN: usize = 6;

#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Position {
    pub role: String,
    pub condition: String,
    pub frames: Vec<String>,
    pub worker_frames: Vec<String>,
    pub activity: Activity,
    pub has_exited: bool,
    pub waits: bool,
}

/// Whether a rank is inside a call to another.
pub(super) fn waits(Stack { frames, groups, presence, .. }: &Stack) -> bool {
    let is_in = |module: &&str| frames.first().is_some_and(|frame| frame.contains(module));
    let has_nothing_open = |group: &Group| group.is_recorded && group.open.is_empty() && !group.is_exchanging;
    // DDP waits inside the backward pass, so there only the records tell a wait from the rank's own work.
    let computes =
        *presence == Presence::Answered && !groups.is_empty() && groups.iter().all(has_nothing_open);
    exchanges_on_gpu(groups) || WAITING_IN.iter().any(is_in) || (is_in(&BACKWARD) && !computes)
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Suspicion {
    WaitingForOthers,
    Elsewhere,
    Impaired,
}

impl Position {
    pub(super) fn shorten(&mut self) {
        for frames in [&mut self.frames, &mut self.worker_frames] {
            *frames = frames.first().into_iter().chain(own_frame(frames)).cloned().collect();
            frames.dedup();
        }
    }

    pub(super) fn suspicion(&self) -> Suspicion {
        if !self.condition.is_empty() {
            Suspicion::Impaired
        } else if self.waits {
            Suspicion::WaitingForOthers
        } else {
            Suspicion::Elsewhere
        }
    }

    /// The user's innermost frame that `other` does not have, or else the one at which the two stacks part.
    fn telling_frame(&self, other: Option<&Self>) -> Option<&String> {
        let differing =
            || self.frames.iter().filter(|frame| other.is_some_and(|it| !it.frames.contains(frame)));
        differing().find(|frame| !is_librarys(frame)).or(differing().next_back()).or(own_frame(&self.frames))
    }

    /// What follows "is", to tell it from `other`.
    pub(super) fn whereabouts(&self, other: Option<&Self>) -> String {
        let doing = match self.activity {
            _ if is_exiting(&self.frames) => "finished, but held up ",
            Activity::Unknown => "",
            Activity::Loading => "waiting for its data loader ",
            Activity::Evaluating => "evaluating ",
            Activity::Saving => "saving ",
            Activity::Compiling => "compiling ",
            Activity::Debugging => "in a debugger ",
        };
        let [own, workers] = [self.telling_frame(other), own_frame(&self.worker_frames)];
        match (own.map(|it| brief(it)), workers.map(|it| brief(it))) {
            _ if self.has_exited => "finished".into(),
            _ if !self.condition.is_empty() => self.condition.clone(),
            (_, Some(frame)) => format!("waiting for its data loader, whose worker is at {frame}"),
            (Some(frame), None) => format!("{doing}at {frame}"),
            (None, None) => "at an unknown place, with no Python stack".into(),
        }
    }

    fn listing(&self, other: Option<&Self>) -> String {
        if self.frames.is_empty() {
            return if self.has_exited { "\n    (finished)" } else { "\n    (no Python stack)" }.into();
        }
        let mut listing = list_frames(&self.frames, self.telling_frame(other));
        if !self.worker_frames.is_empty() {
            let _ = write!(listing, "\n  its loader's worker:{}", list_frames(&self.worker_frames, None));
        }
        listing
    }
}

/// For a summary, which is one line: a package's frame without the way to the package.
fn brief(frame: &str) -> &str {
    frame.rsplit_once("-packages/").map_or(frame, |(_, within)| within)
}

fn list_frames(frames: &[String], telling: Option<&String>) -> String {
    let (mut lines, mut room) = (Vec::new(), FRAMES_SHOWN);
    for (depth, frame) in frames.iter().enumerate() {
        let is_wanted = frames.len() <= FRAMES_SHOWN || depth < INNERMOST_SHOWN || !is_librarys(frame);
        if (is_wanted && room > 0) || Some(frame) == telling {
            room = room.saturating_sub(1);
            lines.push(&**frame);
        } else if lines.last() != Some(&"...") {
            lines.push("...");
        }
    }
    lines.iter().map(|line| format!("\n    {line}")).collect()
}

/// The ranks that are in one place.
pub(super) struct Cluster<'a> {
    pub position: &'a Position,
    pub ranks: Vec<&'a Rank>,
}

impl<'a> Cluster<'a> {
    /// In the order of their first ranks.
    pub(super) fn all(ranks: impl Iterator<Item = &'a Rank>) -> Vec<Self> {
        let mut by_position = HashMap::<_, Self>::new();
        for rank in ranks {
            let empty = || Self { position: &rank.position, ranks: Vec::new() };
            by_position.entry(Arc::as_ptr(&rank.position)).or_insert_with(empty).ranks.push(rank);
        }
        let mut clusters = Vec::from_iter(by_position.into_values());
        clusters.sort_by_cached_key(|it| (it.ranks.iter().map(|rank| rank.rank).min(), it.position));
        clusters
    }

    /// A service is always somewhere else than the trainers, and a rank that has finished holds up only a collective.
    fn matters(&self) -> bool {
        (self.position.role == "trainer" && !self.position.has_exited)
            || self.suspicion() == Suspicion::Impaired
    }

    fn suspicion(&self) -> Suspicion {
        self.position.suspicion()
    }

    fn who(&self) -> String {
        format!("{} {}", self.position.role, with_machines(&self.ranks))
    }
}

/// The most suspect first.
pub(super) struct Clusters<'a>(Vec<Cluster<'a>>);

impl<'a> Clusters<'a> {
    pub(super) fn of(ranks: &'a [Rank]) -> Self {
        let mut clusters = Cluster::all(ranks.iter());
        clusters.sort_by_key(|it| (!it.matters(), Reverse(it.suspicion()), it.ranks.len()));
        Self(clusters)
    }

    /// Those that differ from the crowd, and the crowd if there is one.
    fn split(&self) -> (&[Cluster<'a>], Option<&Cluster<'a>>) {
        match self.0.split_at(self.0.partition_point(Cluster::matters)).0 {
            [odd @ .., crowd] if crowd.suspicion() != Suspicion::Impaired => (odd, Some(crowd)),
            all => (all, None),
        }
    }

    pub(super) fn sentences(&self) -> Vec<String> {
        let (odd, crowd) = self.split();
        let sentence = |it: &Cluster| {
            let place = it.position.whereabouts(crowd.map(|crowd| crowd.position));
            format!("{} {} {place}", it.who(), verb(&it.ranks, "is", "are"))
        };
        let mut sentences = Vec::from_iter(odd.iter().take(CLUSTERS_NAMED).map(sentence));
        if odd.len() > CLUSTERS_NAMED {
            sentences.push(format!("{} more groups differ", odd.len() - CLUSTERS_NAMED));
        }
        if let Some(held) = crowd.filter(|crowd| is_exiting(&crowd.position.frames)) {
            sentences.push(sentence(held));
            return sentences;
        }
        let who = match odd {
            [] if self.0.iter().any(|it| it.position.has_exited) => "every trainer that has not finished is",
            [] => "every trainer is",
            _ => "the other trainers are",
        };
        let first = odd.first().map(|first| first.position);
        sentences.extend(crowd.map(|crowd| format!("{who} {}", crowd.position.whereabouts(first))));
        sentences
    }

    pub(super) fn impaired(&self) -> Vec<&'a Rank> {
        self.0
            .iter()
            .filter(|it| it.suspicion() == Suspicion::Impaired)
            .flat_map(|it| it.ranks.clone())
            .collect()
    }

    pub(super) fn suspects(&self) -> Vec<&'a Rank> {
        let (odd, crowd) = self.split();
        let Some(first) = odd.first().or(crowd) else { return Vec::new() };
        let is_alike = |it: &&Cluster| it.suspicion() == first.suspicion();
        let tied = crowd.filter(|crowd| is_alike(crowd) && crowd.ranks.len() == first.ranks.len());
        if tied.is_some() && first.suspicion() == Suspicion::WaitingForOthers {
            // They all wait for a rank that is not among them.
            return Vec::new();
        }
        odd.iter().filter(is_alike).chain(tied).flat_map(|it| it.ranks.clone()).collect()
    }

    pub(super) fn listing(&self, suspects: &[&Rank]) -> String {
        let suspect = suspects.first().map(|rank| &*rank.position);
        let (first, rest): (Vec<_>, Vec<_>) = self.0.iter().partition(|it| Some(it.position) == suspect);
        let crowd = rest.iter().copied().filter(|it| it.matters()).max_by_key(|it| it.ranks.len());
        let entry = |it: &Cluster| {
            let other =
                if Some(it.position) == suspect { crowd.map(|crowd| crowd.position) } else { suspect };
            let heading = format!("{}: {}", it.who(), it.position.condition);
            format!("{}{}\n", heading.trim_end(), it.position.listing(other))
        };
        let mut listing = String::from_iter(first.into_iter().chain(rest).take(CLUSTERS_LISTED).map(entry));
        if let left_out @ 1.. = self.0.iter().skip(CLUSTERS_LISTED).map(|it| it.ranks.len()).sum::<usize>() {
            let _ = writeln!(listing, "{left_out} more processes have other stacks");
        }
        listing
    }
}
