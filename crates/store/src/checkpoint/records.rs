//! The records that the hook keeps of each save. Its end is in record.py.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use paceline_model::checkpoint::{Save, SaveId};
use serde::{Deserialize, Serialize};

use super::home::{self, Home, VERSION};

/// Flags a save whose ranks were on several disks.
pub(super) const SPREAD: &str = "spread";
/// Of complete saves, whatever their series.
const RECORDS_KEPT: usize = 8;
/// A record shows when its save began, and a large one may go on for this long.
const LONGEST_SAVE: Duration = Duration::from_secs(3600);

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct Mark {
    version: u32,
    step: u64,
    ranks: u32,
    is_sharded: bool,
    paths: Vec<Written>,
    /// Earlier checkpoints that the script will load again.
    #[serde(default)]
    best: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Written {
    /// In the script's folder.
    pub path: String,
    /// Nothing was there before the save.
    pub is_new: bool,
    /// Nothing will write into its files again, so a hard link keeps them.
    pub is_stable: bool,
}

#[derive(Clone, Debug)]
pub(super) struct Record {
    pub home: Home,
    pub id: SaveId,
    /// Each rank with its state.
    states: Vec<(u32, String)>,
    /// The lowest rank's.
    first: Mark,
    at: SystemTime,
}

fn folder_of(home: &Home, id: SaveId) -> PathBuf {
    home.path("saves").join(id.to_string())
}

impl Record {
    fn read(home: &Home, id: SaveId) -> Option<Self> {
        let (folder, known) = (folder_of(home, id), ["saving", "failed", "returned", "proven", "passed"]);
        // A rank may rename its mark between our two looks.
        (0..3).find_map(|_| {
            let state = |name: String| {
                let (rank, state) = name.split_once('.').filter(|(_, state)| known.contains(state))?;
                Some((rank.parse::<u32>().ok()?, state.to_owned()))
            };
            let mut states = Vec::from_iter(home::names(&folder).into_iter().filter_map(state));
            states.sort();
            let file = states.first().map(|(rank, state)| folder.join(format!("{rank}.{state}")))?;
            let (first, at) = (home::read_json(&file)?, fs::metadata(&file).ok()?.modified().ok()?);
            Some(Self { home: home.clone(), id, states, first, at })
        })
    }

    /// For a checkpoint that was there before us.
    pub(super) fn adopt(home: &Home, step: u64, path: String) -> io::Result<SaveId> {
        let id = SaveId { count: step, ..SaveId::default() };
        let paths = vec![Written { path, is_new: true, is_stable: false }];
        let file = folder_of(home, id).join("0.passed");
        home::make_parent(&file)?;
        home::write_json(&file, &Mark { version: VERSION, step, paths, ..Mark::default() }).map(|()| id)
    }

    pub(super) fn folder(&self) -> PathBuf {
        folder_of(&self.home, self.id)
    }

    pub(super) fn step(&self) -> u64 {
        self.first.step
    }

    /// As far as one disk can tell: the first rank's files alone may not load.
    pub(super) fn is_sharded(&self) -> bool {
        self.first.is_sharded
    }

    pub(super) fn has(&self, wanted: &[&str]) -> bool {
        self.states.iter().any(|(_, state)| wanted.contains(&&**state))
    }

    fn has_only(&self, wanted: &str) -> bool {
        self.states.iter().all(|(_, state)| state == wanted)
    }

    pub(super) fn is_proven(&self) -> bool {
        self.has(&["proven", "passed"])
    }

    pub(super) fn is_unfinished(&self) -> bool {
        self.has(&["saving", "failed"])
    }

    /// Whether every rank that its writer needs has returned on this disk.
    pub(super) fn has_all_ranks(&self) -> bool {
        self.is_proven() || self.states.len() >= self.first.ranks as usize
    }

    /// A flag of the agent's.
    pub(super) fn flag(&self, name: &str) {
        let _ = fs::write(self.folder().join(name), "");
    }

    pub(super) fn is_flagged(&self, name: &str) -> bool {
        self.folder().join(name).exists()
    }

    fn series(&self) -> u64 {
        let all = BTreeSet::from_iter(self.first.paths.iter().map(|it| home::series(&it.path)));
        crc_fast::crc64_nvme(Vec::from_iter(all).join("\n").as_bytes())
    }

    pub(super) fn best(&self) -> &[String] {
        &self.first.best
    }

    /// Those of every rank.
    pub(super) fn paths(&self) -> Vec<Written> {
        let files = home::names(&self.folder()).into_iter().filter(|name| !name.ends_with(".new"));
        let marks = files.filter_map(|name| home::read_json::<Mark>(&self.folder().join(name)));
        let mut all = BTreeMap::<String, Written>::new();
        for one in marks.flat_map(|mark| mark.paths).filter(|it| it.path == "." || home::is_inside(&it.path))
        {
            // Only the rank that came first saw what was there before.
            all.entry(one.path.clone()).and_modify(|known| known.is_new |= one.is_new).or_insert(one);
        }
        all.into_values().collect()
    }

    /// The outermost of its paths that has this file.
    pub(super) fn path_with(&self, file: &Path) -> Option<String> {
        self.paths().into_iter().map(|it| it.path).find(|path| file.starts_with(self.home.root.join(path)))
    }

    /// Whether somebody has removed or replaced what it saved. Ask only of a folder's newest record.
    pub(super) fn is_outdated(&self) -> bool {
        let paths = Vec::from_iter(self.paths().into_iter().map(|it| self.home.root.join(it.path)));
        let is_later = |file: fs::Metadata, slack| {
            file.is_file() && file.modified().is_ok_and(|at| at > self.at + slack)
        };
        if self.is_unfinished() || !self.has_all_ranks() {
            let mut files =
                paths.iter().flat_map(walkdir::WalkDir::new).flatten().filter_map(|it| it.metadata().ok());
            return files.any(|file| is_later(file, LONGEST_SAVE));
        }
        // The record was last renamed after its files were written.
        let ended = fs::metadata(self.folder()).and_then(|folder| folder.modified()).unwrap_or(self.at);
        let slack = ended.duration_since(self.at).unwrap_or_default();
        let files = Vec::from_iter(paths.iter().filter_map(|path| path.metadata().ok()));
        files.len() < paths.len() || files.into_iter().any(|file| is_later(file, slack))
    }

    pub(super) fn to_save(&self, agent_started: SystemTime) -> Save {
        let those = |wanted: &[&str]| {
            self.states
                .iter()
                .filter(|(_, state)| wanted.contains(&&**state))
                .map(|(rank, _)| *rank)
                .collect()
        };
        let millis = |time: Duration| time.as_millis() as i64;
        Save {
            id: self.id,
            step: self.first.step,
            at: self
                .at
                .duration_since(agent_started)
                .map_or_else(|before| -millis(before.duration()), millis),
            series: self.series(),
            unfinished: those(&["saving", "failed"]),
            returned: those(&["returned", "proven", "passed"]),
            ranks: self.first.ranks,
            is_proven: self.is_proven(),
            is_spread: self.is_flagged(SPREAD),
        }
    }

    /// With the files that its save replaced.
    pub(super) fn remove(&self) {
        let _ = fs::remove_dir_all(self.folder());
    }
}

/// Those of all the folders, the oldest first.
#[derive(Default)]
pub(super) struct Records(pub Vec<Record>);

impl Records {
    pub(super) fn refresh(&mut self, homes: &BTreeSet<Home>, is_ours: impl Fn(SaveId) -> bool) {
        let is_final = |record: &Record| record.states.iter().all(|(_, state)| state == "passed");
        let known = std::mem::take(&mut self.0).into_iter().filter(is_final);
        let mut known = BTreeMap::from_iter(known.map(|record| ((record.id, record.home.clone()), record)));
        for home in homes {
            let ids = home::names(&home.path("saves")).into_iter().filter_map(|name| name.parse().ok());
            let read = |id| known.remove(&(id, home.clone())).or_else(|| Record::read(home, id));
            self.0.extend(ids.filter(|id| is_ours(*id)).filter_map(read));
        }
        self.0.sort_by_key(|record| record.id);
    }

    /// Keeps enough to undo the last save of each series, and every save from `floor` on.
    pub(super) fn tidy(&mut self, floor: Option<SaveId>) {
        let Some(newest) = self.0.iter().rfind(|record| record.is_proven()).map(|record| record.id) else {
            return;
        };
        let (mut later, mut stays) = (BTreeMap::<u64, usize>::new(), Vec::new());
        for record in std::mem::take(&mut self.0).into_iter().rev() {
            let in_series = later.get(&record.series()).copied().unwrap_or(0);
            let is_needed =
                record.id > newest || record.id.is_of_the_attempt_of(newest) && !record.has_only("passed");
            let is_recent =
                in_series < 2 && later.values().map(|count| (*count).min(2)).sum::<usize>() < RECORDS_KEPT;
            if !is_needed {
                *later.entry(record.series()).or_default() += 1;
            }
            if is_needed || is_recent || floor.is_some_and(|floor| record.id >= floor) {
                let _ =
                    (!is_needed && in_series > 0).then(|| fs::remove_dir_all(record.folder().join("kept")));
                stays.push(record);
            } else {
                record.remove();
            }
        }
        self.0 = stays.into_iter().rev().collect();
    }
}
