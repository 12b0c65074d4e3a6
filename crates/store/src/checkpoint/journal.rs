//! The hook's journal on the disk: a file for each process, and one with what the last restore left of the earlier ones.

use std::collections::BTreeMap;
use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use paceline_core::checkpoint::{Disk, Entry, Journal, Save};
use paceline_model::checkpoint::SaveId;
use serde::{Deserialize, Serialize};

use super::files::Files;
use super::own_folder::{self, VERSION};

const SETTLED: &str = "settled.json";
pub(super) const LINE_BYTES: u64 = 1 << 16;

#[derive(Default, Serialize, Deserialize)]
struct Settled {
    version: u32,
    /// It stands for all that earlier attempts wrote, even if one of them is still writing.
    before: SaveId,
    saves: Vec<(SaveId, Save)>,
}

/// A file's date and size, and its first bytes, since the date may be in whole seconds.
type Stamp = ((u64, u64), Vec<u8>);

#[derive(Default)]
pub(super) struct Reader {
    pub folder: PathBuf,
    pub settled_before: SaveId,
    settled_at: Option<Stamp>,
    /// By file, its rank and how much of it has been read.
    progress: BTreeMap<String, (u32, u64)>,
}

/// A file's first line: its attempt's least id, and its rank.
pub(super) fn header(line: &[u8]) -> Option<(SaveId, u32)> {
    #[derive(Deserialize)]
    struct Header {
        version: u32,
        id: String,
        rank: u32,
    }
    let header = serde_json::from_slice::<Header>(line).ok().filter(|it| it.version == VERSION)?;
    Some((header.id.parse().ok()?, header.rank))
}

/// The names in a folder that begin with an id, the oldest first.
pub(super) fn by_id(folder: &Path) -> Vec<(SaveId, String)> {
    let with_id = |name: String| Some((name.split('.').next()?.parse().ok()?, name));
    let mut all = Vec::from_iter(own_folder::names(folder).into_iter().filter_map(with_id));
    all.sort();
    all
}

impl Reader {
    pub(super) fn new(folder: PathBuf) -> Self {
        Self { folder, ..Self::default() }
    }

    fn stamp(&self) -> Option<Stamp> {
        let (files, path) = (Files::default(), self.folder.join(SETTLED));
        Some((files.date_and_size(&path)?, files.read(&path, 0, 256)))
    }

    /// Takes in what is new. On a shared folder, that includes what other machines have written.
    pub(super) fn read(&mut self, journal: &mut Journal) {
        let files = Files(self.folder.clone());
        let settled_at = self.stamp();
        if settled_at != self.settled_at
            && let Some(Settled { before, saves, .. }) = own_folder::read_json(&self.folder.join(SETTLED))
        {
            journal.begin_anew(saves);
            (self.settled_at, self.settled_before, self.progress) = (settled_at, before, BTreeMap::new());
        }
        let mut before = std::mem::take(&mut self.progress);
        for (first, name) in by_id(&self.folder).into_iter().filter(|(id, _)| *id >= self.settled_before) {
            let (mut rank, mut offset) = before.remove(&name).unwrap_or_default();
            let bytes = files.read(name.as_ref(), offset, u64::MAX);
            for line in bytes.split_inclusive(|it| *it == b'\n').take_while(|it| it.ends_with(b"\n")) {
                match (offset, header(line).filter(|_| offset == 0)) {
                    (0, None) => break,
                    (_, Some((_, its))) => rank = its,
                    _ => serde_json::from_slice::<Entry>(line)
                        .into_iter()
                        .for_each(|it| journal.add(first, rank, it)),
                }
                offset += line.len() as u64;
            }
            self.progress.insert(name, (rank, offset));
        }
    }

    /// Replaces the files of the earlier attempts with what the journal now says of them.
    pub(super) fn settle(&mut self, journal: &Journal, before: SaveId) -> io::Result<()> {
        let saves = journal.saves.range(..before).map(|(id, save)| (*id, save.clone())).collect();
        let path = self.folder.join(SETTLED);
        self.settled_before = before;
        own_folder::make_parent(&path)?;
        own_folder::write_json(&path, &Settled { version: VERSION, before, saves })?;
        self.settled_at = self.stamp();
        let earlier = by_id(&self.folder).into_iter().filter(|(id, _)| *id < before);
        earlier.for_each(|(_, name)| _ = fs::remove_file(self.folder.join(name)));
        Ok(())
    }
}
