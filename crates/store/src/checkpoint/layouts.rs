//! Torn checkpoints of which there is no record, known by their writers' own markers.
//!
//! Each rule needs positive evidence. Any other layout is left alone.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use super::home::{self, Home};

const DEPTH: u32 = 3;
const ENDINGS: [&str; 5] = [".pt", ".pth", ".ckpt", ".bin", ".pth.tar"];
/// A zip's end record is in so many last bytes.
const TAIL_BYTES: u64 = 65_557;
const TRAINERS_OWN: [&str; 4] = ["training_args.bin", "optimizer.pt", "scheduler.pt", "rng_state"];
const POINTER_BYTES: u64 = 1024;
const HEADING: &str = "found";

fn contains(bytes: &[u8], wanted: &[u8]) -> bool {
    bytes.windows(wanted.len()).any(|window| window == wanted)
}

/// Whether torch.save began this file, and did not end it.
pub(super) fn is_torn_file(path: &Path) -> bool {
    let check = || {
        let size = path.symlink_metadata().ok().filter(|it| it.is_file())?.len();
        let ending = ENDINGS.into_iter().find(|ending| path.to_string_lossy().ends_with(ending))?;
        if size == 0 {
            return Some(ending != ".bin");
        }
        let (file, length) = (File::open(path).ok()?, size.min(TAIL_BYTES));
        let (mut head, mut tail) = (vec![0; length.min(4) as usize], vec![0; length as usize]);
        file.read_exact_at(&mut head, 0).and_then(|()| file.read_exact_at(&mut tail, size - length)).ok()?;
        // After an exception the zip is closed, with only its bookkeeping in it.
        let is_hollow =
            size == length && contains(&tail, b"/.data/serialization_id") && !contains(&tail, b"data.pkl");
        Some(head == b"PK\x03\x04" && (!contains(&tail, b"PK\x05\x06") || is_hollow))
    };
    check().unwrap_or(false)
}

fn numbers(name: &str) -> Vec<u64> {
    name.split(|c: char| !c.is_ascii_digit()).filter_map(|digits| digits.parse().ok()).collect()
}

/// The others of its series in its folder that have lower numbers, the highest first, each with its last number.
pub(super) fn earlier_siblings(path: &Path) -> Vec<(PathBuf, u64)> {
    let own = path.file_name().unwrap_or_default().to_string_lossy();
    let mut names = home::names(path.parent().unwrap_or(path));
    names.retain(|name| home::series(name) == home::series(&own) && numbers(name) < numbers(&own));
    names.sort_by_key(|name| std::cmp::Reverse(numbers(name)));
    names.into_iter().map(|name| (path.with_file_name(&name), last_number(&name))).collect()
}

pub(super) fn last_number(name: &str) -> u64 {
    numbers(name).last().copied().unwrap_or(0)
}

fn has_trainer_state(folder: &Path) -> bool {
    fs::read(folder.join("trainer_state.json"))
        .is_ok_and(|text| serde_json::from_slice::<serde::de::IgnoredAny>(&text).is_ok())
}

pub(super) struct Search<'a> {
    pub home: &'a Home,
    /// Only where every rank writes to this folder does a missing file mean anything.
    pub sees_all_ranks: bool,
    /// The fewest that this job may have.
    pub least_ranks: usize,
    /// Whether the hook has a record of it, which knows better.
    pub is_recorded: &'a dyn Fn(&Path) -> bool,
}

impl Search<'_> {
    /// Call it in the folder's turn.
    pub(super) fn set_aside_torn(&self) -> io::Result<()> {
        self.search(&self.home.root, 1)
    }

    fn search(&self, folder: &Path, depth: u32) -> io::Result<()> {
        let mut names = home::names(folder);
        names.retain(|name| name != home::NAME);
        names.sort_by_key(|name| std::cmp::Reverse(numbers(name)));
        // A script resumes from the newest of a series, and the older ones may have been pruned on purpose.
        let mut sound_series = Vec::new();
        for (path, series) in names.iter().map(|name| (folder.join(name), home::series(name))) {
            if sound_series.contains(&series) {
                continue;
            }
            let (is_folder, is_recorded) =
                (path.symlink_metadata().is_ok_and(|it| it.is_dir()), (self.is_recorded)(&path));
            let flaw = match is_folder {
                _ if is_recorded => None,
                true => self.flaw(&path),
                false => is_torn_file(&path).then(|| "its zip archive was never finished".into()),
            };
            if let Some(flaw) = flaw {
                self.home.set_aside(&path, HEADING, &format!("which is incomplete: {flaw}"))?;
                repoint(self.home, &path)?;
            } else if is_folder && !is_recorded && depth < DEPTH && !is_checkpoint(&path) {
                self.search(&path, depth + 1)?;
            } else {
                sound_series.push(series);
            }
        }
        Ok(())
    }

    fn flaw(&self, folder: &Path) -> Option<String> {
        let names = home::names(folder);
        let has = |is_it: &dyn Fn(&str) -> bool| names.iter().any(|name| is_it(name));
        let before = earlier_siblings(folder).into_iter().next().map(|(path, _)| path);
        let lacks_shards = |is_shard: &dyn Fn(&str) -> bool| {
            let count = |names: &[String]| names.iter().filter(|name| is_shard(name)).count();
            let usual = before.as_ref().map_or(0, |before| count(&home::names(before))).min(self.least_ranks);
            (count(&names) < usual).then(|| format!("it has {} of {usual} ranks' files", count(&names)))
        };
        let is_numbered = home::series(&folder.file_name()?.to_string_lossy()) == "checkpoint-#";
        let is_trainers = is_numbered
            && (has(&|name| TRAINERS_OWN.iter().any(|own| name.starts_with(own)))
                || before.as_deref().is_some_and(has_trainer_state));
        let is_deepspeeds =
            |name: &str| name.ends_with("_model_states.pt") || name.ends_with("_optim_states.pt");
        let follows_deepspeed =
            before.as_ref().is_some_and(|it| home::names(it).iter().any(|name| is_deepspeeds(name)));
        let torn = || {
            names
                .iter()
                .find(|name| is_torn_file(&folder.join(name)))
                .map(|name| format!("{name} is cut short"))
        };

        if has(&|name| name == "checkpoint-is-incomplete.txt") {
            Some("Trainer has marked it so".into())
        } else if !self.sees_all_ranks {
            None
        } else if is_trainers && !has_trainer_state(folder) {
            Some("it has no whole trainer_state.json".into())
        } else if is_trainers {
            // With `save_only_model` there are none at all.
            torn().or_else(|| {
                lacks_shards(&|name| name.starts_with("rng_state"))
                    .filter(|_| has(&|name| name == "scheduler.pt"))
            })
        } else if has(&|name| name.ends_with(".distcp")) {
            (!has(&|name| name.ends_with(".metadata"))).then(|| "it has shards and no .metadata".into())
        } else if has(&is_deepspeeds) || follows_deepspeed {
            torn().or_else(|| lacks_shards(&|name| name.ends_with("_optim_states.pt")))
        } else {
            None
        }
    }
}

fn is_checkpoint(folder: &Path) -> bool {
    let is_marker =
        |name: &String| name == "trainer_state.json" || name == ".metadata" || name.ends_with("_states.pt");
    home::names(folder).iter().any(is_marker)
}

/// A link or a small file that names the newest checkpoint, such as `latest`, must not name one that has been set aside.
pub(super) fn repoint(home: &Home, gone: &Path) -> io::Result<()> {
    let name_of = |path: &Path| path.file_name().unwrap_or_default().to_string_lossy().into_owned();
    let (name, earlier) = (name_of(gone), earlier_siblings(gone).first().map(|(path, _)| name_of(path)));
    let folder = gone.parent().filter(|_| !gone.exists()).into_iter();
    for pointer in folder.flat_map(|folder| home::names(folder).into_iter().map(|it| folder.join(it))) {
        let Some(file) = pointer.symlink_metadata().ok().filter(|it| it.len() < POINTER_BYTES) else {
            continue;
        };
        let text = match file.is_symlink() {
            true => fs::read_link(&pointer).ok().and_then(|target| Some(target.to_str()?.to_owned())),
            false => file.is_file().then(|| fs::read_to_string(&pointer).ok()).flatten(),
        };
        let Some(text) =
            text.filter(|text| !text.trim().contains('\n') && Path::new(text.trim()).ends_with(&name))
        else {
            continue;
        };
        home.set_aside(&pointer, HEADING, "which names a checkpoint that has been set aside")?;
        let Some(((before, after), earlier)) = text.rsplit_once(&name).zip(earlier.as_deref()) else {
            continue;
        };
        let text = [before, earlier, after].concat();
        let written = if file.is_symlink() {
            std::os::unix::fs::symlink(text, &pointer)
        } else {
            fs::write(&pointer, text)
        };
        written.map_err(home::about(&pointer))?;
    }
    Ok(())
}
