//! Which path `--resume-args` gives the script. That is an inference, so it leads to no file operation.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use paceline_model::checkpoint::series;

use super::evidence::{Disk, name_of, numbers};
use super::journal::{Journal, Outcome};

/// A file or a folder that a save has written.
struct Saved {
    path: PathBuf,
    bytes: u64,
    date: u64,
}

fn measure(path: &Path, disk: &impl Disk) -> Option<Saved> {
    let (date, size) = disk.date_and_size(path)?;
    let inside = Vec::from_iter(disk.names(path).iter().filter_map(|name| measure(&path.join(name), disk)));
    let bytes = if inside.is_empty() { size } else { inside.iter().map(|it| it.bytes).sum() };
    Some(Saved { path: path.into(), bytes, date: inside.iter().map(|it| it.date).max().unwrap_or(date) })
}

/// The newest of the largest, as weights alone or predictions are smaller than a save with the optimizer.
fn likeliest(all: impl Iterator<Item = Saved>) -> Option<PathBuf> {
    let mut all = Vec::from_iter(all);
    all.sort_by_cached_key(|it| (it.date, numbers(&it.path.to_string_lossy())));
    let newest = BTreeMap::from_iter(all.iter().enumerate().map(|(place, it)| (series(&it.path), place)));
    let newest = || newest.values().filter_map(|place| Some((place, all.get(*place)?)));
    let most = newest().map(|(_, it)| it.bytes).max()?;
    let large = newest().filter(|(_, it)| it.bytes >= most - most / 10);
    large.max_by_key(|(place, _)| **place).map(|(_, it)| it.path.clone())
}

impl Journal {
    pub fn resume_path(&self, disk: &impl Disk) -> Option<PathBuf> {
        // What is saved before the first step is more likely data, or a model to start from.
        let has_steps = self.saves.values().any(|it| it.step > 0);
        let saves = self.saves.values().filter(|it| it.step > 0 || !has_steps);
        let paths = saves.filter(|it| it.unfinished(disk).is_empty()).flat_map(|save| {
            let first = save.ranks().first().copied();
            let own = save.writes.iter().filter(move |it| Some(it.rank) == first);
            own.filter(|it| it.outcome == Outcome::Returned).map(|write| {
                let has_several =
                    |it: &&Path| save.writes.iter().filter(|own| own.path.starts_with(it)).count() > 1;
                let folder = save.folder_around(&write.path).map(|it| &*it.path);
                folder.or(save.created(write, disk).filter(has_several)).unwrap_or(&write.path)
            })
        });
        likeliest(paths.filter_map(|path| measure(path, disk)))
    }
}

/// The innermost folder around it that has a number in its name.
fn numbered(file: &Path) -> Option<&Path> {
    file.ancestors().skip(1).find(|it| !numbers(&name_of(it)).is_empty())
}

/// For files of which the journal knows nothing. A numbered folder with several is taken for one checkpoint.
pub fn resume_path_among(files: &[&Path], disk: &impl Disk) -> Option<PathBuf> {
    let mut counts = BTreeMap::<&Path, usize>::new();
    files.iter().filter_map(|file| numbered(file)).for_each(|folder| *counts.entry(folder).or_default() += 1);
    let is_alone = |file: &&&Path| numbered(file).is_none_or(|folder| counts.get(folder) == Some(&1));
    let folders = counts.iter().filter(|(_, count)| **count > 1).map(|(folder, _)| folder);
    likeliest(files.iter().filter(is_alone).chain(folders).filter_map(|path| measure(path, disk)))
}
