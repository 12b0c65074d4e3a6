//! What the planner may look at, and what it may have done.

use std::fmt;
use std::path::{Path, PathBuf};

use paceline_model::checkpoint::series;

/// Every name of ours in the script's folders begins so.
pub const OURS: &str = ".paceline";

/// A view of the script's folders. Paths are as the journal has them.
pub trait Disk {
    /// In nanoseconds since 1970, with the size. A link is not followed.
    fn date_and_size(&self, path: &Path) -> Option<(u64, u64)>;

    /// There are none unless it is a folder.
    fn names(&self, folder: &Path) -> Vec<String>;

    /// Up to `length` bytes from there on, or a link's target.
    fn read(&self, path: &Path, offset: u64, length: u64) -> Vec<u8>;

    /// Whether it is a file that has been read since it was written. A mount with `noatime` shows that of none.
    fn was_read(&self, path: &Path) -> bool;

    fn date(&self, path: &Path) -> Option<u64> {
        self.date_and_size(path).map(|(date, _)| date)
    }

    fn has(&self, path: &Path) -> bool {
        self.date(path).is_some()
    }
}

/// Something that was declared or seen. Only this module can make one, and none from an inference.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Proof(pub(super) Fact);

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Fact {
    /// Seen: a write of that step began, and never returned.
    CutOff(u64),
    /// Declared: a framework's save call of that step did not finish.
    Unfinished(u64),
    /// Seen: a load failed on the save of that step, and no step had followed that.
    Refuted(u64),
    /// Seen: a load failed in it, and it is empty or no step has followed its making.
    Unwritten,
    /// Seen: a save had filled it, and it is empty.
    Emptied,
    /// Seen: a write of that step has replaced it and failed, after the script had noted that step elsewhere.
    Behind(u64),
    /// Seen: a load raised on its content.
    Corrupt,
    /// Declared: it is in `--checkpoint-dir`, and later than the checkpoint that the job goes on from.
    Abandoned(u64),
    /// The same, for a save that only the watch has seen. The step is that checkpoint's, or 0.
    Interrupted(u64),
    /// Seen: a kill followed that first save at once, and the next attempt failed before any step or save.
    Unproven,
    /// Declared: the checkpoint of that step, which is being restored, has another file of its name.
    InTheWay(u64),
    /// Declared: its writer's own marker says so.
    Marked(String),
    /// Seen: it names a path that has been set aside.
    Dangling,
}

impl Proof {
    /// For a file of `--checkpoint-dir` that differs from the restored checkpoint's.
    pub fn in_the_way_of(step: u64) -> Self {
        Self(Fact::InTheWay(step))
    }
}

/// It completes "set aside PATH, ".
impl fmt::Display for Proof {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Fact::CutOff(step) => write!(f, "as its write at step {step} was cut off"),
            Fact::Unfinished(step) => write!(f, "as the save of step {step} is incomplete"),
            Fact::Refuted(step) => write!(f, "as the save of step {step} is incomplete, and did not load"),
            Fact::Unwritten => write!(f, "as its save had only begun, and did not load"),
            Fact::Emptied => write!(f, "which the script had only just opened"),
            Fact::Behind(step) => write!(f, "which is whole, but older than the other files of step {step}"),
            Fact::Corrupt => write!(f, "which is truncated or corrupt"),
            Fact::Abandoned(step) => write!(f, "as the job resumes from before step {step}"),
            Fact::Unproven => {
                write!(f, "as a kill came at that first save, and the job has failed with it since")
            }
            Fact::Interrupted(0) => write!(f, "as it is later than the last whole checkpoint"),
            Fact::Interrupted(step) => {
                write!(f, "as it is later than the last whole checkpoint, of step {step}")
            }
            Fact::InTheWay(step) => write!(f, "which is not that of step {step}"),
            Fact::Marked(flaw) => write!(f, "which is incomplete: {flaw}"),
            Fact::Dangling => write!(f, "which names a checkpoint that has been set aside"),
        }
    }
}

/// Each with a `heading` keeps what it takes away in a folder of that name, where the script does not look.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Operation {
    SetAside {
        path: PathBuf,
        heading: String,
        proof: Proof,
    },
    /// Gives a file that the hook held its name again. Whatever has that name is set aside.
    PutBack {
        held: PathBuf,
        path: PathBuf,
        heading: String,
        proof: Proof,
    },
    /// Sets a link or a one-line file aside, and makes one with this text in its place.
    Repoint {
        path: PathBuf,
        text: Option<String>,
        heading: String,
        proof: Proof,
    },
    /// A note of ours, or a held file that the user's own code has replaced.
    Discard(PathBuf),
    /// Copies it, which needs no proof. It is from `step`, and the script begins again at `start`.
    Keep {
        path: PathBuf,
        heading: String,
        step: u64,
        start: u64,
    },
}

pub(super) fn name_of(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into()
}

pub(super) fn numbers(name: &str) -> Vec<u64> {
    name.split(|c: char| !c.is_ascii_digit()).filter_map(|digits| digits.parse().ok()).collect()
}

/// The others of its series in its folder that have lower numbers, the highest first.
pub(super) fn earlier_siblings(disk: &impl Disk, path: &Path) -> Vec<PathBuf> {
    let own = name_of(path);
    let mut names = path.parent().map(|folder| disk.names(folder)).unwrap_or_default();
    names.retain(|name| series(name) == series(&own) && numbers(name) < numbers(&own));
    names.sort_by_key(|name| std::cmp::Reverse(numbers(name)));
    names.into_iter().map(|name| path.with_file_name(name)).collect()
}

/// A link or a small file that names the newest checkpoint, such as `latest`, must not name one that is set aside.
pub(super) fn repoint(disk: &impl Disk, mut operations: Vec<Operation>) -> Vec<Operation> {
    const POINTER_BYTES: u64 = 1024;
    let (mut gone, mut spoken_for) = (Vec::new(), Vec::new());
    for operation in &operations {
        match operation {
            Operation::SetAside { path, heading, .. } => gone.push((path.clone(), heading.clone())),
            Operation::PutBack { path, .. } => spoken_for.push(path.clone()),
            _ => {}
        }
    }
    spoken_for.extend(gone.iter().map(|(path, _)| path.clone()));
    for (path, heading) in gone.into_iter().filter(|(path, _)| !name_of(path).starts_with(OURS)) {
        let earlier = earlier_siblings(disk, &path).into_iter().find(|it| !spoken_for.contains(it));
        let (name, names) = (name_of(&path), path.parent().map(|it| disk.names(it)).unwrap_or_default());
        for pointer in names.iter().map(|it| path.with_file_name(it)).filter(|it| !spoken_for.contains(it)) {
            let is_small = disk.date_and_size(&pointer).is_some_and(|(_, size)| size < POINTER_BYTES);
            let text =
                is_small.then(|| String::from_utf8(disk.read(&pointer, 0, POINTER_BYTES)).ok()).flatten();
            let names_it =
                |text: &String| !text.trim().contains('\n') && Path::new(text.trim()).ends_with(&name);
            if let Some((before, after)) =
                text.as_ref().filter(|it| names_it(it)).and_then(|it| it.rsplit_once(&name))
            {
                let text = earlier.as_ref().map(|it| [before, &name_of(it), after].concat());
                let (heading, proof) = (heading.clone(), Proof(Fact::Dangling));
                operations.push(Operation::Repoint { path: pointer, text, heading, proof });
            }
        }
    }
    operations
}
