//! Where the script saves, and where else its checkpoints go.

use std::path::{Path, PathBuf};

use paceline_model::limits;

use crate::location::Location;
use crate::options::{CHECKPOINT_COPIES, CHECKPOINT_DIR, CHECKPOINT_URL};
use crate::parse;
use crate::settings::Reader;

#[derive(Clone, Debug)]
pub struct Settings {
    /// As given, but inside `--workdir` if that is given too.
    pub folder: PathBuf,
    pub copies: u32,
    pub url: Option<Location>,
}

impl Settings {
    /// `None` without `--checkpoint-dir`.
    pub(crate) fn read(reader: &mut Reader, workdir: Option<&Path>) -> Option<Self> {
        let folder = reader.get(CHECKPOINT_DIR, |value| match parse::path(value)? {
            _ if value.contains("://") => Err("it is a folder; a bucket goes in --checkpoint-url".into()),
            root if root == Path::new("/") => {
                Err("expected a folder that holds only the job's output".into())
            }
            folder => Ok(workdir.map_or(folder.clone(), |workdir| workdir.join(&folder))),
        });
        let copies = reader.value(CHECKPOINT_COPIES, parse::number(0..=limits::DISKS));
        let url = reader.get(CHECKPOINT_URL, Location::parse);
        for setting in [CHECKPOINT_COPIES, CHECKPOINT_URL] {
            if reader.has(setting) && !reader.has(CHECKPOINT_DIR) {
                reader.mistake(format!(
                    "--{} needs --checkpoint-dir, the folder that the script saves in",
                    setting.name
                ));
            }
        }
        Some(Self { folder: folder?, copies, url })
    }

    /// What all machines must agree on. The folder's path may differ.
    pub(crate) fn terms(&self) -> impl Iterator<Item = (&'static str, String)> {
        let url = self.url.as_ref().map(|url| ("--checkpoint-url", url.to_string()));
        [("--checkpoint-dir", "set".into()), ("--checkpoint-copies", self.copies.to_string())]
            .into_iter()
            .chain(url)
    }
}
