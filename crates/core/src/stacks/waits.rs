//! Who waits for whom. Only numbers within one process group are compared.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashSet};

use paceline_model::{Group, Presence};

use super::positions::{Cluster, Suspicion};
use super::{Rank, exchanges_on_gpu, ranks_of, verb, wait_in, with_machines};

const CLUSTERS_NAMED: usize = 3;

pub(super) type Member<'a> = (&'a Rank, &'a Group);

/// A group's first collective that has not ended.
pub(super) struct Wait<'a> {
    pub number: u64,
    pub members: Vec<Member<'a>>,
    waiters: Vec<&'a Rank>,
    awaited: Vec<&'a Rank>,
}

pub(super) struct Waits<'a> {
    /// The largest first.
    pub all: Vec<Wait<'a>>,
    waiting: HashSet<*const Rank>,
}

/// Each group's members.
pub(super) fn by_group(ranks: &[Rank]) -> impl Iterator<Item = Vec<Member<'_>>> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for rank in ranks {
        rank.groups.iter().for_each(|group| groups.entry(group.id).or_default().push((rank, group)));
    }
    groups.into_values()
}

/// The collective that a member waits in. Where there are no records, its counter and its stack must tell.
fn pending((rank, group): Member, least_entered: u64) -> Option<u64> {
    let suspicion = rank.position.suspicion();
    let next = least_entered.checked_add(1).filter(|next| *next <= group.entered);
    match group.open.first() {
        // Gloo gave up the wait, as it does when a peer has gone.
        _ if rank.presence == Presence::Failed => next,
        _ if rank.presence != Presence::Answered || suspicion == Suspicion::Impaired => None,
        Some(open) => Some(open.number),
        None if group.is_recorded => None,
        // NCCL only queues a collective, so its rank may wait anywhere.
        None if group.is_gloo && suspicion != Suspicion::WaitingForOthers => None,
        None => next,
    }
}

impl<'a> Wait<'a> {
    fn of(members: Vec<Member<'a>>) -> Option<Self> {
        let least = members.iter().map(|(_, group)| group.entered).min()?;
        let number = members.iter().filter_map(|&member| pending(member, least)).min()?;
        let (waiters, others): (Vec<Member>, Vec<_>) =
            members.iter().partition(|&&it| pending(it, least).is_some());
        let is_behind = |(_, group): &Member| group.entered < number;
        let cannot_go_on = |(rank, _): &Member| {
            rank.position.suspicion() == Suspicion::Impaired || rank.presence == Presence::Silent
        };
        let is_any_behind = others.iter().any(is_behind);
        let awaited = others.iter().filter(|it| if is_any_behind { is_behind(it) } else { cannot_go_on(it) });
        let (waiters, awaited) = (waiters.iter().map(|it| it.0).collect(), awaited.map(|it| it.0).collect());
        Some(Self { number, members, waiters, awaited })
    }

    fn sentence(&self) -> String {
        let mut open = self.members.iter().flat_map(|(_, group)| &group.open);
        let name = open.find(|it| it.number == self.number).map_or("collective", |it| &it.name);
        wait_in(&self.waiters, &format!("{name} {}", self.number))
    }

    pub(super) fn is_entered_by_all(&self) -> bool {
        self.members.iter().all(|(_, group)| group.entered >= self.number)
    }
}

impl<'a> Waits<'a> {
    pub(super) fn of(ranks: &'a [Rank]) -> Self {
        let mut all = Vec::from_iter(by_group(ranks).filter_map(Wait::of));
        all.sort_by_key(|wait| Reverse(wait.waiters.len()));
        let waiting =
            all.iter().flat_map(|wait| &wait.waiters).map(|&rank| std::ptr::from_ref(rank)).collect();
        Self { all, waiting }
    }

    /// One that waits in several groups comes several times.
    fn each_wait(&self) -> impl Iterator<Item = &'a Rank> {
        self.all.iter().flat_map(|wait| wait.waiters.iter().copied())
    }

    pub(super) fn waiters(&self) -> impl Iterator<Item = &'a Rank> {
        distinct(self.each_wait())
    }

    pub(super) fn is_waiter(&self, rank: &Rank) -> bool {
        self.waiting.contains(&std::ptr::from_ref(rank))
    }

    /// The ends of the chains of waits: the most suspect of those that are awaited, and wait for nobody.
    pub(super) fn roots(&self) -> Vec<&'a Rank> {
        let awaited = self.all.iter().flat_map(|wait| wait.awaited.iter().copied());
        let mut roots = Vec::from_iter(distinct(awaited).filter(|rank| !self.is_waiter(rank)));
        let suspicion = |rank: &&Rank| (rank.position.has_exited, rank.position.suspicion());
        let worst = roots.iter().map(suspicion).max();
        roots.retain(|rank| Some(suspicion(rank)) == worst);
        roots
    }

    /// Every member of a group on GPUs is in one and the same collective, and no rank waits for another.
    pub(super) fn is_stuck_below(&self) -> bool {
        let is_joint = |wait: &Wait| {
            let open = wait.members.iter().flat_map(|(_, group)| &group.open);
            let names =
                HashSet::<_>::from_iter(open.filter(|it| it.number == wait.number).map(|it| &it.name));
            let is_in_it = |(rank, group): &Member| {
                !group.is_gloo && group.size as usize == wait.waiters.len() && !exchanges_on_gpu(&rank.groups)
            };
            names.len() == 1 && wait.members.iter().all(is_in_it)
        };
        self.all.iter().all(Wait::is_entered_by_all) && self.all.iter().any(is_joint)
    }

    /// Where ranks wait only for each other, those that have left their routine, unless all have.
    pub(super) fn strays(&self) -> Vec<&'a Rank> {
        let is_unusual = |(_, group): &&Member| group.open.first().is_some_and(|it| it.is_unusual);
        let unusual = self.all.iter().flat_map(|wait| &wait.members).filter(is_unusual).map(|it| it.0);
        let strays = Vec::from_iter(distinct(unusual).filter(|rank| self.is_waiter(rank)));
        if strays.len() < self.waiting.len() { strays } else { Vec::new() }
    }

    /// For when no rank is at the end of a chain.
    pub(super) fn headline(&self) -> Vec<String> {
        let sentence = |wait: &Wait| match &*wait.awaited {
            [] => wait.sentence(),
            awaited => format!("{} for {}", wait.sentence(), ranks_of(awaited)),
        };
        self.all.iter().take(CLUSTERS_NAMED).map(sentence).collect()
    }

    pub(super) fn sentences(&self, roots: &[&'a Rank]) -> Vec<String> {
        let awaits_first = |wait: &&Wait| {
            wait.awaited.iter().any(|&it| roots.first().is_some_and(|&root| std::ptr::eq(it, root)))
        };
        let Some(wait) = self.all.iter().find(awaits_first) else { return Vec::new() };
        let crowd = wait.waiters.first().map(|rank| &*rank.position);
        let awaited = HashSet::<_>::from_iter(wait.awaited.iter().map(|&rank| std::ptr::from_ref(rank)));
        let sentence = |Cluster { position, ranks }: &Cluster| {
            let (who, has, is) = (with_machines(ranks), verb(ranks, "has", "have"), verb(ranks, "is", "are"));
            let is_behind = !wait.is_entered_by_all()
                && ranks.iter().all(|&it| awaited.contains(&std::ptr::from_ref(it)));
            match (position.has_exited, is_behind) {
                (true, _) => format!("{who} {has} finished without entering it"),
                (_, true) => format!("{who} {has} not entered it, and {is} {}", position.whereabouts(crowd)),
                (_, false) => format!("{who} {is} {}", position.whereabouts(crowd)),
            }
        };
        let clusters = Cluster::all(roots.iter().copied());
        let mut sentences = vec![wait.sentence()];
        sentences.extend(clusters.iter().take(CLUSTERS_NAMED).map(sentence));
        let more = Vec::from_iter(clusters.iter().skip(CLUSTERS_NAMED).flat_map(|it| it.ranks.clone()));
        sentences.extend(
            more.first().map(|_| format!("{} {} awaited too", ranks_of(&more), verb(&more, "is", "are"))),
        );
        let all = distinct(wait.waiters.iter().copied().chain(self.each_wait()));
        let behind = Vec::from_iter(all.skip(wait.waiters.len()));
        let waits = verb(&behind, "waits in another group", "wait in other groups");
        sentences.extend(behind.first().map(|_| format!("{} {waits}", ranks_of(&behind))));
        sentences
    }
}

fn distinct<'a>(ranks: impl Iterator<Item = &'a Rank>) -> impl Iterator<Item = &'a Rank> {
    let mut seen = HashSet::new();
    ranks.filter(move |&rank| seen.insert(std::ptr::from_ref(rank)))
}
