//! Reads one child's stdout and stderr.

use std::cell::{Cell, RefCell};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Instant, SystemTime};

use nix::fcntl::{FcntlArg, fcntl};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use paceline_model::text;
use paceline_plan::logs::{self, LogSettings, Marking, Source};
use paceline_plan::process::Destination;
use tokio::io::Interest;
use tokio::net::unix::pipe::Receiver;
use tokio::task::JoinHandle;

use super::archive::{LogFile, RankLog};
use super::lines::{self, Lines};
use super::sink::Sink;
use super::tail::Tail;
use super::terminal::{self, Stream};
use super::{Console, FailPattern};
use crate::training::Progress;

const PAGE_BYTES: usize = 4096;
const USUAL_PIPE_BYTES: usize = 64 * 1024;
const READ_BYTES: usize = 256 * 1024;
/// The most that a pipe can be made to hold, so a drain ends even if a descendant writes on.
const DRAIN_READS: usize = 16;

thread_local! {
    static BUFFER: RefCell<Vec<u8>> = RefCell::new(vec![0; PAGE_BYTES + READ_BYTES]);
}

/// Where one child's output goes.
pub(crate) struct Wiring<'a> {
    pub source: Source<'a>,
    pub destinations: &'a [Destination; 2],
    pub settings: &'a LogSettings,
    pub rank_log: Option<(PathBuf, RankLog)>,
    pub progress: Option<&'a Arc<Progress>>,
    pub fail_pattern: Option<Rc<FailPattern>>,
}

pub(crate) struct Tap {
    pipes: Vec<Rc<Pipe>>,
    pumps: Vec<JoinHandle<()>>,
    tail: Rc<RefCell<Tail>>,
}

struct Pipe {
    reader: Receiver,
    lines: RefCell<Lines>,
    last_read: Cell<Option<Instant>>,
    console: Option<(Sink, Marking)>,
    /// If that is a terminal.
    stream: RefCell<Option<Stream>>,
    /// The framework's own, which gets the bytes as they come.
    file: Option<LogFile>,
    /// These two have the lines of both streams.
    rank_log: Option<Rc<LogFile>>,
    tail: Rc<RefCell<Tail>>,
    progress: Option<Arc<Progress>>,
    fail_pattern: Option<Rc<FailPattern>>,
}

impl Tap {
    pub(crate) fn attach(pipes: [OwnedFd; 2], console: &Console, wiring: Wiring) -> io::Result<Self> {
        let mut tap = Self { pipes: Vec::new(), pumps: Vec::new(), tail: Rc::default() };
        let rank_log = wiring.rank_log.map(|(path, rank)| Rc::new(console.archive.open(path, Some(rank))));
        let streams = [("stdout", &console.out), ("stderr", &console.err)];
        for ((pipe, (stream, sink)), destination) in pipes.into_iter().zip(streams).zip(wiring.destinations) {
            let marking = wiring.settings.marking(wiring.source, stream, destination.console.as_deref());
            let stream = match &marking {
                Some(Marking::Tag(tag)) => sink.draw(|terminal| (Vec::new(), terminal.stream(tag))),
                _ => None,
            };
            let pipe = Rc::new(Pipe {
                stream: stream.into(),
                reader: Receiver::from_owned_fd_unchecked(pipe)?,
                lines: RefCell::default(),
                last_read: Cell::new(None),
                console: marking.map(|marking| (sink.clone(), marking)),
                file: destination.file.clone().map(|path| console.archive.open(path, None)),
                rank_log: rank_log.clone(),
                tail: tap.tail.clone(),
                progress: wiring.progress.cloned(),
                fail_pattern: wiring.fail_pattern.clone(),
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

    /// The same, with any line that has not ended.
    pub(crate) fn flush(&self) {
        self.drain();
        self.pipes.iter().for_each(|pipe| pipe.pass_on(None));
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
        self.flush();
        self.tail.borrow_mut().text()
    }

    /// When it last wrote, and what. A progress bar's present state is a line that has not ended.
    pub(crate) fn last_output(&self) -> Option<(Instant, String)> {
        let latest = self.pipes.iter().max_by_key(|pipe| pipe.last_read.get())?;
        Some((latest.last_read.get()?, self.tail.borrow_mut().last_line(latest.lines.borrow().unfinished())))
    }
}

impl Drop for Tap {
    fn drop(&mut self) {
        self.flush();
        self.pumps.iter().for_each(JoinHandle::abort);
    }
}

impl Pipe {
    async fn pump(self: Rc<Self>) {
        while self.reader.ready(Interest::READABLE).await.is_ok() {
            for file in self.file.iter().chain(self.rank_log.as_deref()) {
                file.room().await;
            }
            if let Some((sink, _)) = &self.console {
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
        BUFFER.with_borrow_mut(|buffer| {
            // On AMD's CPUs the kernel copies five times slower to just past the start of a page.
            let start = buffer.as_ptr().addr().wrapping_neg() % PAGE_BYTES;
            let buffer = buffer.get_mut(start..start + READ_BYTES).unwrap_or_default();
            let length = nix::unistd::read(&self.reader, buffer)?;
            if length == USUAL_PIPE_BYTES {
                // A writer that fills its pipe gets a larger one, and so needs fewer turns.
                let _ = fcntl(&self.reader, FcntlArg::F_SETPIPE_SZ(READ_BYTES as i32));
            }
            if length > 0 {
                self.last_read.set(Some(Instant::now()));
                self.pass_on(buffer.get(..length));
            }
            Ok(length)
        })
    }

    /// Queues the lines that `bytes` complete; with none, the unfinished line.
    fn pass_on(&self, bytes: Option<&[u8]>) {
        let raw = bytes.unwrap_or_default();
        let mut plain = Vec::with_capacity(raw.len() + self.lines.borrow().unfinished().len() + 1);
        match bytes {
            Some(bytes) => self.lines.borrow_mut().feed(bytes, &mut plain),
            None => self.lines.borrow_mut().finish(&mut plain),
        }
        // A debugger's prompt has no end, and the user waits for it.
        if terminal::is_prompt(self.lines.borrow().unfinished()) {
            self.lines.borrow_mut().finish(&mut plain);
        }
        let texts = || lines::each(&plain).map(|line| line.strip_suffix(b"\n").unwrap_or(line));
        self.progress.iter().for_each(|progress| progress.note_lines(texts()));
        self.fail_pattern.iter().for_each(|pattern| pattern.search(texts()));
        match &self.console {
            Some((sink, Marking::Raw)) => sink.push_raw(raw),
            Some((sink, Marking::Tag(tag))) => match &mut *self.stream.borrow_mut() {
                Some(stream) if bytes.is_some() => _ = sink.draw(|terminal| (terminal.feed(stream, raw), ())),
                Some(stream) => _ = sink.draw(|terminal| (terminal.finish(stream), ())),
                None => sink.push(lines::each(&plain).flat_map(|line| [tag.as_bytes(), line])),
            },
            // Python logs everything to stderr, so that stream is no sign of an error.
            Some((sink, Marking::Json(labels))) => {
                let time = logs::timestamp(SystemTime::now());
                let json: String =
                    texts().map(|line| labels.line(&time, "INFO", &text::decoded(line))).collect();
                sink.push([json.as_bytes()]);
            }
            None => {}
        }
        self.file.iter().for_each(|file| file.push(raw.into()));
        self.tail.borrow_mut().keep(&plain);
        if let Some(log) = &self.rank_log {
            log.push(plain);
        }
    }
}
