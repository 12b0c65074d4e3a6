//! The history's files: one for each run, replaced whole. Agents that share a home share that file. All of it may block.

use std::fs::{self, DirBuilder};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use paceline_model::{RECORD_VERSION, Record, RunState};
use paceline_plan::settings::Env;
use procfs::process::Process;
use serde::{Deserialize, Serialize};

/// How often the record of a running job is brought up to date.
pub(super) const REFRESH: Duration = Duration::from_secs(60);
const RUNS_KEPT: usize = 100;
const ATTEMPTS_KEPT: usize = 100;
const DETAILS_KEPT: usize = 16;
const STICKY: u32 = 0o1000;
const DRAFT: &str = ".draft-";

#[derive(Clone)]
pub(super) struct Folder {
    /// It is never made.
    home: PathBuf,
    pub path: PathBuf,
}

#[derive(Serialize, Deserialize)]
struct Stored {
    #[serde(flatten)]
    record: Record,
    writer: Option<Writer>,
    /// Its result or its last cause is one agent's word, and not yet the job's.
    #[serde(default)]
    is_provisional: bool,
}

/// An agent that is killed cannot say so, so a reader looks for its process.
#[derive(PartialEq, Eq, Serialize, Deserialize)]
struct Writer {
    /// The boot and the namespace in which the pid means something.
    place: String,
    pid: i32,
    start_ticks: u64,
}

impl Writer {
    fn place() -> Option<String> {
        Some(format!(
            "{} {}",
            procfs::sys::kernel::random::boot_id().ok()?,
            fs::metadata("/proc/self/ns/pid").ok()?.ino()
        ))
    }

    fn of(pid: i32) -> Option<Self> {
        let stat =
            Process::new(pid).and_then(|process| process.stat()).ok().filter(|stat| stat.state != 'Z')?;
        Some(Self { place: Self::place()?, pid, start_ticks: stat.starttime })
    }
}

impl Stored {
    fn read(file: &Path) -> Result<Self, String> {
        let cannot = |why: &dyn std::fmt::Display| format!("cannot read {}: {why}", file.display());
        let json: serde_json::Value =
            serde_json::from_slice(&fs::read(file).map_err(|it| cannot(&it))?).map_err(|it| cannot(&it))?;
        if json.get("version").and_then(|it| it.as_u64()) > Some(RECORD_VERSION.into()) {
            return Err(cannot(&"it is of a later release"));
        }
        serde_json::from_value(json).map_err(|it| cannot(&it))
    }

    fn age(&self) -> Duration {
        self.record.ended_at.elapsed().unwrap_or_default()
    }

    fn makes_needless(&self, record: &Record, is_provisional: bool) -> bool {
        let is_final = |it: &Record, is_provisional: bool| it.phase.is_verdict() && !is_provisional;
        let news =
            |it: &Record, is_provisional| (it.phase, it.attempt_count, it.causes().count(), is_provisional);
        // An agent that was cut off, or is late, knows less than the others.
        let is_behind =
            is_final(&self.record, self.is_provisional) || self.record.attempt_count > record.attempt_count;
        // Of a thousand agents in one home, only the first few need to write.
        let is_known = news(&self.record, self.is_provisional) == news(record, is_provisional);
        (is_behind && !is_final(record, is_provisional)) || (is_known && self.age() < REFRESH * 3 / 4)
    }

    /// One agent's reason to exit gives way to whatever is heard of the run later.
    fn into_agreed(self) -> Record {
        match self.is_provisional {
            true => Record { phase: RunState::Running, verdict: None, ..self.record },
            false => self.record,
        }
    }

    fn into_record(self) -> Record {
        let is_alive = match self.writer.as_ref().filter(|it| Writer::place().as_ref() == Some(&it.place)) {
            Some(writer) => Writer::of(writer.pid).as_ref() == Some(writer),
            None => self.age() < 3 * REFRESH,
        };
        let has_vanished = self.record.phase == RunState::Running && !is_alive;
        Record { phase: if has_vanished { RunState::Vanished } else { self.record.phase }, ..self.record }
    }
}

/// A name that [`Folder::write`] gives.
fn is_record(name: &str) -> bool {
    name.strip_suffix(".json")
        .is_some_and(|run| run.len() == 16 && run.bytes().all(|it| it.is_ascii_hexdigit()))
}

impl Folder {
    pub(super) fn of(env: &Env) -> Option<Self> {
        let absolute = |name| env.raw(name).map(PathBuf::from).filter(|path| path.is_absolute());
        let given = absolute("XDG_STATE_HOME").map(|state| ("/".into(), state));
        let (home, state) =
            given.or_else(|| absolute("HOME").map(|home| (home.clone(), home.join(".local/state"))))?;
        Some(Self { home, path: state.join("paceline/history") })
    }

    /// Under `sudo`, HOME may be another user's, whom our folders would lock out of their own.
    fn check_owner(&self) -> io::Result<()> {
        let mut within_home = self.path.ancestors().take_while(|it| it.starts_with(&self.home));
        match within_home.find_map(|path| Some((path, fs::metadata(path).ok()?))) {
            Some((_, nearest)) if nearest.uid() == nix::unistd::geteuid().as_raw() => Ok(()),
            // As /tmp is.
            Some((path, nearest)) if path != self.path && nearest.mode() & STICKY != 0 => Ok(()),
            Some((path, _)) => Err(io::Error::other(format!("{} belongs to another user", path.display()))),
            None => Err(io::Error::other(format!("there is no {}", self.home.display()))),
        }
    }

    fn files(&self, is_wanted: impl Fn(&str) -> bool) -> io::Result<Vec<PathBuf>> {
        let entries = fs::read_dir(&self.path)?.flatten();
        Ok(entries.filter(|it| it.file_name().to_str().is_some_and(&is_wanted)).map(|it| it.path()).collect())
    }

    /// Each record, or why its file cannot be read.
    pub(super) fn read(&self) -> io::Result<Vec<Result<Record, String>>> {
        self.check_owner()?;
        match self.files(is_record) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
            files => Ok(files?.iter().map(|file| Stored::read(file).map(Stored::into_record)).collect()),
        }
    }

    pub(super) fn write(&self, record: Record, is_provisional: bool) -> io::Result<()> {
        self.check_owner()?;
        let file = self.path.join(format!("{}.json", record.run));
        let stored = Stored::read(&file).ok();
        if stored.as_ref().is_some_and(|it| it.makes_needless(&record, is_provisional)) {
            return Ok(());
        }
        let is_new = stored.is_none();
        let mut record = stored.map(Stored::into_agreed).into_iter().fold(record, Record::after);
        record.attempts.keep_latest(ATTEMPTS_KEPT, DETAILS_KEPT);
        let writer = Writer::of(std::process::id() as i32).filter(|_| record.phase == RunState::Running);
        DirBuilder::new().recursive(true).mode(0o700).create(&self.path)?;
        let mut draft = tempfile::Builder::new().prefix(DRAFT).tempfile_in(&self.path)?;
        draft.write_all(&serde_json::to_vec(&Stored { record, writer, is_provisional })?)?;
        let now = draft.persist(file)?.metadata()?.modified()?;
        if is_new { self.prune(now) } else { Ok(()) }
    }

    /// `now` is by the disk's clock.
    fn prune(&self, now: SystemTime) -> io::Result<()> {
        let changed = |file: &PathBuf| fs::metadata(file).and_then(|it| it.modified()).unwrap_or(now);
        let mut records = self.files(is_record)?;
        // One that is dated in the future is from before the clock was set back.
        let is_future = |at: SystemTime| at.duration_since(now).is_ok_and(|ahead| ahead > REFRESH);
        records.sort_by_cached_key(|file| {
            let at = changed(file);
            (is_future(at), std::cmp::Reverse(at))
        });
        let is_running =
            |file: &PathBuf| Stored::read(file).is_ok_and(|it| it.into_record().phase == RunState::Running);
        let oldest = records.iter().skip(RUNS_KEPT).filter(|it| !is_running(it));
        let drafts = self.files(|name| name.starts_with(DRAFT))?;
        let abandoned = drafts.iter().filter(|it| changed(it).elapsed().is_ok_and(|age| age > 60 * REFRESH));
        oldest.chain(abandoned).for_each(|file| _ = fs::remove_file(file));
        Ok(())
    }
}
