//! Reads one child's stdout and stderr.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::process::Child;
use std::rc::Rc;
use std::time::Instant;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use regex_lite::Regex;
use tokio::io::Interest;
use tokio::net::unix::pipe::Receiver;
use tokio::task::JoinHandle;

use super::Console;
use super::lines::Lines;
use super::sink::Sink;
use crate::framework::Destination;

const READ_BYTES: usize = 64 * 1024;
/// The most that a pipe can be made to hold, so a drain ends even if a descendant writes on.
const DRAIN_READS: usize = 16;
const TAIL_BYTES: usize = 4096;

/// When the trainers last showed progress.
#[derive(Default)]
pub(crate) struct Progress {
    pub pattern: Option<Regex>,
    pub last: Cell<Option<Instant>>,
}

pub(crate) struct Tap {
    pipes: Vec<Rc<Pipe>>,
    pumps: Vec<JoinHandle<()>>,
    tail: Rc<RefCell<VecDeque<u8>>>,
}

struct Pipe {
    reader: Receiver,
    tag: String,
    lines: RefCell<Lines>,
    console: Option<Sink>,
    file: Option<Sink>,
    tail: Rc<RefCell<VecDeque<u8>>>,
    progress: Option<Rc<Progress>>,
}

impl Tap {
    pub(crate) fn attach(
        child: &mut Child,
        output: &[Destination; 2],
        console: &Console,
        progress: Option<&Rc<Progress>>,
    ) -> io::Result<Self> {
        let mut tap = Self { pipes: Vec::new(), pumps: Vec::new(), tail: Rc::default() };
        let stdout = child.stdout.take().map(|pipe| (OwnedFd::from(pipe), &console.out));
        let stderr = child.stderr.take().map(|pipe| (OwnedFd::from(pipe), &console.err));
        for ((pipe, sink), destination) in stdout.into_iter().chain(stderr).zip(output) {
            let pipe = Rc::new(Pipe {
                reader: Receiver::from_owned_fd(pipe)?,
                tag: destination.console.clone().unwrap_or_default(),
                lines: RefCell::default(),
                console: destination.console.as_ref().map(|_| sink.clone()),
                file: destination.file.as_deref().map(|path| console.open_file(path)).transpose()?,
                tail: tap.tail.clone(),
                progress: progress.cloned(),
            });
            tap.pumps.push(tokio::task::spawn_local(pipe.clone().pump()));
            tap.pipes.push(pipe);
        }
        Ok(tap)
    }

    /// Takes in what has been written so far, however full the console is.
    pub(crate) fn drain(&self) {
        for pipe in &self.pipes {
            (0..DRAIN_READS).take_while(|_| matches!(pipe.read(), Ok(1..))).for_each(drop);
        }
    }

    /// Whether no process is left that could write.
    pub(crate) fn is_closed(&self) -> bool {
        self.pipes.iter().all(|pipe| {
            let mut watched = [PollFd::new(pipe.reader.as_fd(), PollFlags::empty())];
            poll(&mut watched, PollTimeout::ZERO) != Ok(0)
        })
    }

    /// The last lines, from both streams.
    pub(crate) fn tail(&self) -> String {
        self.drain();
        self.pipes.iter().for_each(|pipe| pipe.pass_on(None));
        String::from_utf8_lossy(self.tail.borrow_mut().make_contiguous()).into()
    }
}

impl Drop for Tap {
    fn drop(&mut self) {
        self.drain();
        self.pipes.iter().for_each(|pipe| pipe.pass_on(None));
        self.pumps.iter().for_each(JoinHandle::abort);
        self.pipes.iter().flat_map(|pipe| &pipe.file).for_each(Sink::close);
    }
}

impl Pipe {
    async fn pump(self: Rc<Self>) {
        while self.reader.ready(Interest::READABLE).await.is_ok() {
            for sink in self.console.iter().chain(&self.file) {
                sink.room().await;
            }
            match self.reader.try_io(|| self.read()) {
                Ok(0) => break,
                Err(error)
                    if !matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted) =>
                {
                    break;
                }
                // A child that never stops writing must not starve the heartbeat.
                _ => tokio::task::yield_now().await,
            }
        }
        self.pass_on(None);
    }

    fn read(&self) -> io::Result<usize> {
        let mut buffer = [0; READ_BYTES];
        let length = nix::unistd::read(&self.reader, &mut buffer)?;
        self.pass_on(buffer.get(..length));
        Ok(length)
    }

    /// Tags and queues the lines that `bytes` complete; with none, the unfinished line.
    fn pass_on(&self, bytes: Option<&[u8]>) {
        let mut tagged = Vec::with_capacity(bytes.map_or(0, |bytes| bytes.len() * 5 / 4));
        let mut progressed = false;
        let emit = |line: &[u8]| {
            tagged.extend_from_slice(self.tag.as_bytes());
            tagged.extend_from_slice(line);
            tagged.push(b'\n');
            progressed =
                progressed || self.progress.as_ref().is_some_and(|progress| progress.is_shown_by(line));
        };
        match bytes {
            Some(bytes) => self.lines.borrow_mut().feed(bytes, emit),
            None => self.lines.borrow_mut().finish(emit),
        }
        if let Some(progress) = self.progress.as_ref().filter(|_| progressed) {
            progress.last.set(Some(Instant::now()));
        }
        let raw = bytes.unwrap_or_default();
        for (sink, bytes) in
            [(&self.console, if self.tag.is_empty() { raw } else { &tagged }), (&self.file, raw)]
        {
            sink.iter().filter(|_| !bytes.is_empty()).for_each(|sink| sink.push(bytes));
        }
        self.keep_tail(&tagged);
    }

    fn keep_tail(&self, tagged: &[u8]) {
        let recent = tagged.get(tagged.len().saturating_sub(TAIL_BYTES)..).unwrap_or_default();
        let mut tail = self.tail.borrow_mut();
        for line in recent.split_inclusive(|&byte| byte == b'\n') {
            tail.extend(line.strip_prefix(self.tag.as_bytes()).unwrap_or(line));
        }
        let excess = tail.len().saturating_sub(TAIL_BYTES);
        tail.drain(..excess);
    }
}

impl Progress {
    fn is_shown_by(&self, line: &[u8]) -> bool {
        self.pattern.as_ref().is_none_or(|pattern| pattern.is_match(&String::from_utf8_lossy(line)))
    }
}
