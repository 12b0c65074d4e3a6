//! The list of one part's files, which is stored beside them and sent before them.

use std::fs::{File, Metadata, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use paceline_model::checkpoint::{Holding, SaveId};
use paceline_model::{limits, text};
use serde::{Deserialize, Serialize};

use super::Trouble;
use super::own_folder::{self, VERSION};

pub(super) const MOST_FILES: usize = 100_000;
/// Enough for as many files with the longest names.
pub(super) const MOST_BYTES: u64 = 128 << 20;
pub(super) const NAME_BYTES: usize = 1024;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Manifest {
    pub version: u32,
    pub id: SaveId,
    pub step: u64,
    pub part: u32,
    pub total: u32,
    pub is_sharded: bool,
    pub files: Vec<Item>,
    /// For `--resume-args`, where the journal has shown it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub resume_path: Option<PathBuf>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Item {
    /// In the script's folder.
    pub name: String,
    pub size: u64,
    /// Since 1970.
    pub modified_nanos: u64,
    pub mode: u32,
    /// Nothing will write into it, so the script and we can share it by a hard link.
    pub is_stable: bool,
    /// For a symbolic link, which has no content.
    pub link: Option<String>,
    /// Absent until it is first sent.
    pub blake3: Option<String>,
}

pub(super) fn modified_nanos(file: &Metadata) -> u64 {
    let since = file.modified().ok().and_then(|at| at.duration_since(SystemTime::UNIX_EPOCH).ok());
    since.unwrap_or_default().as_nanos() as u64
}

impl Item {
    pub(super) fn of(name: String, file: &Metadata) -> Self {
        Self {
            name,
            size: file.len(),
            modified_nanos: modified_nanos(file),
            mode: file.mode() & 0o777,
            ..Self::default()
        }
    }

    /// By its size and date.
    pub(super) fn is(&self, file: &Metadata) -> bool {
        file.is_file() && (file.len(), modified_nanos(file)) == (self.size, self.modified_nanos)
    }

    pub(super) fn is_same_as(&self, other: &Self) -> bool {
        (&self.name, self.size, self.modified_nanos, &self.link)
            == (&other.name, other.size, other.modified_nanos, &other.link)
    }

    /// Gives a copy its mode and date, where the file system has those.
    pub(super) fn stamp(&self, file: &File) {
        let _ = file.set_permissions(Permissions::from_mode(self.mode & 0o777 | 0o600));
        let _ = file.set_modified(SystemTime::UNIX_EPOCH + Duration::from_nanos(self.modified_nanos));
    }

    pub(super) fn verify(&self, hash: blake3::Hash) -> Result<(), Trouble> {
        if self.blake3.as_deref() == Some(&hash.to_hex()) {
            return Ok(());
        }
        Err(Trouble::Damaged(format!("{} does not match its hash", self.name)))
    }

    /// A link may climb only at its start. Later on, another link could have moved the point that it climbs from.
    pub(super) fn stays_inside(&self) -> bool {
        let leads_inside = |link: &String| {
            let rest = link.trim_start_matches("../");
            own_folder::is_inside(rest) && (link.len() - rest.len()) / 3 <= self.name.matches('/').count()
        };
        self.name.len() <= NAME_BYTES
            && own_folder::is_inside(&self.name)
            && self.link.as_ref().is_none_or(leads_inside)
    }
}

impl Manifest {
    /// For one that has come from elsewhere.
    pub(super) fn parse(bytes: &[u8], id: SaveId, part: u32) -> Result<Self, Trouble> {
        let damaged =
            |why: &str| Trouble::Damaged(format!("its list of files is refused: {}", text::line(why, 300)));
        #[derive(Deserialize)]
        struct Versioned {
            version: u64,
        }
        // Read twice, since a tree of JSON values would take ten times the memory.
        if serde_json::from_slice(bytes).is_ok_and(|it: Versioned| it.version > VERSION.into()) {
            return Err(Trouble::Lasting("a later release of Paceline has written it".into()));
        }
        let manifest: Self = serde_json::from_slice(bytes).map_err(|error| damaged(&error.to_string()))?;
        if (manifest.id, manifest.part) != (id, part)
            || part >= manifest.total
            || manifest.total > limits::DISKS
        {
            return Err(damaged("it is that of another checkpoint"));
        }
        if manifest.files.len() > MOST_FILES {
            return Err(damaged(&format!("it has more than {MOST_FILES} files")));
        }
        match manifest.files.iter().find(|item| !item.stays_inside()) {
            Some(item) => Err(damaged(&format!("{:?} would leave the folder", item.name))),
            None => Ok(manifest),
        }
    }

    pub(super) fn to_bytes(&self) -> io::Result<Vec<u8>> {
        Ok(serde_json::to_vec(self)?)
    }

    /// Those that have content, each with its number among the local copies.
    pub(super) fn contents(&self) -> impl Iterator<Item = (usize, &Item)> {
        self.files.iter().enumerate().filter(|(_, item)| item.link.is_none())
    }

    pub(super) fn holding(&self, parts: impl IntoIterator<Item = u32>) -> Holding {
        let Self { id, step, total, is_sharded, .. } = *self;
        Holding { id, step, parts: parts.into_iter().collect(), total, is_sharded }
    }
}
