//! One look at `--checkpoint-dir`: its files, who writes to them, and how the trainers stand.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;
use std::{fs, io};

use paceline_core::checkpoint::watch::{File, Files, Look, Pace};
use paceline_model::trainers::{End, Trainers};
use walkdir::WalkDir;

use super::manifest::modified_nanos;
use super::own_folder::is_inside;
use super::snapshot::{MOST_ENTRIES, is_log};

pub(super) fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64
}

/// Orbax, TensorFlow, safetensors and careful scripts write under such names, and rename what is whole.
fn is_a_draft(folder: &Path, name: &str) -> bool {
    name.starts_with(".tmp")
        || [".orbax-checkpoint-tmp", ".tempstate"].iter().any(|it| name.contains(it))
        || (name.starts_with("part-") && folder.as_os_str().as_encoded_bytes().ends_with(b"_temp"))
        || [".tmp", ".part", ".partial"].iter().any(|it| name.ends_with(it))
        || name.rsplit_once(".tmp").is_some_and(|(_, id)| id.bytes().all(|it| it.is_ascii_hexdigit()))
}

/// Without logs and drafts.
pub(super) fn list(root: &Path) -> io::Result<Files> {
    let is_listed = |it: &walkdir::DirEntry| {
        it.file_name()
            .to_str()
            .is_some_and(|name| is_inside(name) && !is_a_draft(it.path().parent().unwrap_or(root), name))
    };
    let mut files = Files::new();
    for entry in WalkDir::new(root).min_depth(1).into_iter().filter_entry(is_listed).flatten() {
        let Some(name) = entry.path().strip_prefix(root).ok().and_then(Path::to_str) else { continue };
        name.rsplit_once('/').into_iter().for_each(|(folder, _)| _ = files.remove(&format!("{folder}/")));
        match (!is_log(name)).then(|| entry.metadata().ok()).flatten() {
            Some(it) if it.is_dir() => {
                files.insert(format!("{name}/"), File { size: 0, date: modified_nanos(&it) })
            }
            Some(it) if it.is_file() || it.is_symlink() => files.insert(name.into(), version_of(&it)),
            _ => None,
        };
        if files.len() > MOST_ENTRIES {
            return Err(io::Error::other(format!("{} has more than {MOST_ENTRIES} files", root.display())));
        }
    }
    Ok(files)
}

pub(super) fn version_of(file: &fs::Metadata) -> File {
    File { size: file.len(), date: modified_nanos(file) }
}

/// By name, a process of this host that has the file open for writing.
fn writers(root: &Path) -> BTreeMap<String, u32> {
    let inside = |folder: PathBuf| fs::read_dir(folder).into_iter().flatten().flatten();
    let of_process = |pid: u32| {
        inside(format!("/proc/{pid}/fd").into()).filter_map(move |descriptor| {
            let path = fs::read_link(descriptor.path()).ok()?;
            let name = path.strip_prefix(root).ok()?.to_str()?.to_owned();
            // The link's own mode tells how it was opened. In another container the path may be another file's.
            let writes = descriptor.metadata().ok()?.mode() & 0o200 != 0;
            let identity = |it: &Path| it.metadata().ok().map(|it| (it.dev(), it.ino()));
            (writes && identity(&descriptor.path()) == identity(&path)).then_some((name, pid))
        })
    };
    let pids = inside("/proc".into()).filter_map(|it| it.file_name().to_str()?.parse().ok());
    pids.flat_map(of_process).collect()
}

fn has_gone(pid: u32) -> bool {
    fs::read_link(format!("/proc/{pid}/exe")).is_err()
}

/// `resumed_at` is for steps that count from the attempt's start.
pub(super) fn take(
    root: &Path,
    last: &Look,
    trainers: &dyn Fn() -> Trainers,
    resumed_at: u64,
) -> io::Result<Look> {
    let nanos = |it: std::time::Duration| it.as_nanos() as u64;
    let pace = trainers().steps.map(|steps| Pace {
        step: steps.latest.saturating_add(resumed_at * u64::from(steps.is_relative)),
        at: now().saturating_sub(nanos(steps.latest_ago)),
        each: steps.time.map_or(0, nanos),
    });
    let mut files = list(root)?;
    // A file that is opened and not written to does no harm.
    let mut writers =
        if files == last.files && last.writers.is_empty() { BTreeMap::new() } else { writers(root) };
    writers.retain(|name, _| files.contains_key(name));
    // A file that was finished during that search would pass for closed as it was listed, half written.
    for (name, file) in files.iter_mut().filter(|(name, _)| !name.ends_with('/')) {
        if last.files.get(name) != Some(file) || last.writers.contains_key(name) {
            *file = root.join(name).symlink_metadata().map_or(*file, |it| version_of(&it));
        }
    }
    let gone = last.writers.values().copied().filter(|it| has_gone(*it)).collect();
    // Asked last, as a file that a dying trainer has closed is no sign of a whole save.
    Ok(Look { now: now(), files, writers, gone, pace, has_failed: trainers().end > Some(End::Succeeded) })
}
