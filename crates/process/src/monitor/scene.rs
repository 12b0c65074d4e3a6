//! What the monitors are to look at.

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use crate::host::processes::{self, Entry};
use crate::host::{family, shm};
use crate::sys::Helpers;
use crate::training::Progress;

/// The supervisor's processes at one moment.
pub struct Scene {
    /// The attempt's, as far as they are running.
    pub(crate) ranks: Vec<Rank>,
    /// Of all the latest attempt's trainers, since one that has exited may have left a touch, a child or an answer.
    pub(crate) progress: Vec<Arc<Progress>>,
    /// The pids of the parked interpreters.
    pub(crate) parked: Vec<u32>,
    /// What the set-up left running.
    pub(crate) kept: HashSet<family::Identity>,
    pub(crate) leftovers: Option<Arc<shm::Leftovers>>,
    /// The attempt's.
    pub(crate) folder: PathBuf,
    pub(crate) is_output_blocked: bool,
    pub(crate) helpers: Helpers,
    /// Looked up for the first monitor that asks.
    pub(crate) families: OnceLock<HashMap<u32, Vec<Entry>>>,
}

pub(crate) struct Rank {
    pub role: &'static str,
    pub rank: u32,
    pub pid: u32,
    /// Where it should listen.
    pub port: Option<u16>,
    /// The pids of its outermost Python processes.
    pub pythons: Vec<u32>,
    /// Under a nested launcher, each worker's pid and rank.
    pub workers: Vec<(u32, u32)>,
    pub progress: Option<Arc<Progress>>,
}

impl Scene {
    pub(crate) fn children(&self) -> impl Iterator<Item = u32> {
        self.ranks.iter().map(|rank| rank.pid).chain(self.parked.iter().copied())
    }

    /// With the orphans that have left their session, but not what the set-up left running.
    pub(crate) fn attempt_pids(&self) -> Vec<u32> {
        let all = family::attribute(processes::descendants(), &Vec::from_iter(self.children()), &self.kept);
        all.iter().map(|one| one.process.pid).collect()
    }

    /// A child and its descendants, the outermost first.
    pub(crate) fn family(&self, child: u32) -> &[Entry] {
        let families = self.families.get_or_init(|| {
            let (children, mut families) = (Vec::from_iter(self.children()), HashMap::<_, Vec<_>>::new());
            for one in family::attribute(processes::descendants(), &children, &HashSet::new()) {
                if let Some(&child) = one.owner.and_then(|owner| children.get(owner)) {
                    families.entry(child).or_default().push(one.process);
                }
            }
            families
        });
        families.get(&child).map_or(&[], Vec::as_slice)
    }
}
