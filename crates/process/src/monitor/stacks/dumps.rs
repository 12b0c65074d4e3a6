//! Stacks that faulthandler writes on a signal. That works whatever the process is doing, even with the GIL held.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use paceline_model::libraries::{IDLE_WORKER, WORKER_LOOPS};
use paceline_plan::reports;

use super::subjects::Subject;
use crate::host::processes::Entry;
use crate::sys::{self, STACK_SIGNAL};

const WORKER_POLL: Duration = Duration::from_millis(5);
const WORKER_POLLS: u32 = 40;

pub(super) struct Dump {
    file: PathBuf,
    text: Vec<u8>,
}

impl Dump {
    pub(super) fn request(python: &Entry, file: PathBuf) -> Option<Self> {
        // A process that has since run another program, or is shutting down, has no handler.
        python.catches(STACK_SIGNAL).then_some(())?;
        fs::OpenOptions::new().write(true).truncate(true).open(&file).ok()?;
        sys::request_stack(python.pid);
        Some(Self { file, text: Vec::new() })
    }

    /// It is many small writes and has no end mark, so it is whole once it has stopped growing.
    pub(super) fn is_whole(&mut self) -> bool {
        let before = std::mem::replace(&mut self.text, fs::read(&self.file).unwrap_or_default());
        before == self.text && before.ends_with(b"\n")
    }

    pub(super) fn frames(&self) -> Vec<String> {
        reports::frames(&String::from_utf8_lossy(&self.text)).collect()
    }
}

/// The stack of the first of a rank's loader workers that is at work on a batch.
pub(super) fn of_a_busy_worker(subject: &Subject, folder: &Path, deadline: Instant) -> Vec<String> {
    let has_any = |frame: &String, marks: &[&str]| marks.iter().any(|mark| frame.contains(mark));
    let frames = |worker: &&Entry| {
        let mut dump = Dump::request(worker, folder.join("stack-workers"))?;
        (0..WORKER_POLLS).map(|_| std::thread::sleep(WORKER_POLL)).find(|()| dump.is_whole())?;
        let mut frames = dump.frames();
        // A forked worker's outer frames are its parent's.
        frames.truncate(frames.iter().position(|frame| has_any(frame, WORKER_LOOPS))? + 1);
        Some(frames).filter(|frames| !frames.iter().any(|frame| has_any(frame, IDLE_WORKER)))
    };
    let workers =
        subject.family.iter().filter(|process| subject.python.is_some_and(|it| it.pid != process.pid));
    workers.take_while(|_| Instant::now() < deadline).find_map(frames).unwrap_or_default()
}
