//! Our stdout and stderr, each written by a thread that may block for ever.

use std::io::{self, IsTerminal, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use paceline_model::text;
use parking_lot::{Condvar, Mutex, MutexGuard};
use tokio::sync::Notify;

use super::archive::Archive;
use super::terminal::{self, Terminal};

/// Above this, the children's pipes are left unread.
const FULL: usize = 256 * 1024;
/// Above this, even our own log and the last words of dead children are dropped.
const OVERFLOWING: usize = 16 * 1024 * 1024;
const LAST_WORD: Duration = Duration::from_millis(100);

#[derive(Clone)]
pub struct Console {
    pub out: Sink,
    pub err: Sink,
    pub archive: Archive,
}

impl Console {
    pub fn open() -> io::Result<Self> {
        let file = |fd: BorrowedFd| nix::sys::stat::fstat(fd).map(|file| (file.st_dev, file.st_ino)).ok();
        let out = Sink::start(io::stdout())?;
        // Two threads on one pipe would cut into each other's lines.
        let same = file(io::stdout().as_fd()) == file(io::stderr().as_fd());
        Ok(Self {
            err: if same { out.clone() } else { Sink::start(io::stderr())? },
            out,
            archive: Archive::start()?,
        })
    }

    /// Whether the children are held up because nothing reads our output.
    pub(crate) fn is_blocked(&self) -> bool {
        self.out.is_full() || self.err.is_full()
    }

    /// Waits until all is written, or until a reader has taken nothing for `patience`.
    pub async fn flush(&self, patience: Duration) {
        tokio::join!(self.out.flush(patience), self.err.flush(patience), self.archive.flush(patience));
        if let unread @ 1.. = self.out.unwritten() {
            tracing::warn!(
                "{unread} bytes of output are dropped, as nothing has read any for {}",
                text::duration(patience)
            );
            self.err.flush(LAST_WORD).await;
        }
    }
}

#[derive(Clone)]
pub struct Sink(Arc<Shared>);

#[derive(Default)]
struct Shared {
    queue: Mutex<Queue>,
    filled: Condvar,
    advanced: Notify,
}

#[derive(Default)]
struct Queue {
    bytes: Vec<u8>,
    /// Taken from `bytes`, and not written yet.
    in_hand: usize,
    dropped: usize,
    /// If that is where the bytes go.
    terminal: Option<Terminal>,
}

impl Sink {
    fn start(file: impl AsFd + Send + 'static) -> io::Result<Self> {
        let sink = Self(Arc::default());
        let is_set = |name| std::env::var_os(name).is_some();
        // mpirun gives each rank a terminal, wherever its own output goes.
        let is_terminal =
            (file.as_fd().is_terminal() && !is_set("OMPI_COMM_WORLD_SIZE")) || is_set(terminal::VARIABLE);
        sink.0.queue.lock().terminal = is_terminal.then(Terminal::default);
        let writer = sink.clone();
        std::thread::Builder::new().name("output".into()).spawn(move || writer.keep_writing(file.as_fd()))?;
        Ok(sink)
    }

    /// Queues whole lines, and never blocks.
    pub(super) fn push<'a>(&self, pieces: impl IntoIterator<Item = &'a [u8]>) {
        let mut queue = self.0.queue.lock();
        match &mut queue.terminal {
            Some(terminal) => {
                let bytes = terminal.lines(&Vec::from_iter(pieces).concat());
                self.add(queue, [&*bytes]);
            }
            None => self.add(queue, pieces),
        }
    }

    /// On a terminal, queues the bytes that `draw` gives, and gives the rest.
    pub(super) fn draw<T>(&self, draw: impl FnOnce(&mut Terminal) -> (Vec<u8>, T)) -> Option<T> {
        let mut queue = self.0.queue.lock();
        let (bytes, rest) = draw(queue.terminal.as_mut()?);
        self.add(queue, [&*bytes]);
        Some(rest)
    }

    /// Whatever they are.
    pub(super) fn push_raw(&self, bytes: &[u8]) {
        self.add(self.0.queue.lock(), [bytes]);
    }

    fn add<'a>(&self, mut queue: MutexGuard<'_, Queue>, pieces: impl IntoIterator<Item = &'a [u8]>) {
        if queue.bytes.len() > OVERFLOWING {
            queue.dropped += pieces.into_iter().map(<[u8]>::len).sum::<usize>();
        } else {
            pieces.into_iter().for_each(|piece| queue.bytes.extend_from_slice(piece));
        }
        let has_any = !queue.bytes.is_empty();
        drop(queue);
        has_any.then(|| self.0.filled.notify_one());
    }

    fn is_full(&self) -> bool {
        self.0.queue.lock().bytes.len() >= FULL
    }

    pub(super) async fn room(&self) {
        loop {
            let advanced = self.0.advanced.notified();
            if !self.is_full() {
                return;
            }
            advanced.await;
        }
    }

    fn unwritten(&self) -> usize {
        let queue = self.0.queue.lock();
        queue.bytes.len() + queue.in_hand
    }

    async fn flush(&self, patience: Duration) {
        loop {
            let advanced = self.0.advanced.notified();
            if self.unwritten() == 0 || tokio::time::timeout(patience, advanced).await.is_err() {
                return;
            }
        }
    }

    fn keep_writing(&self, file: BorrowedFd) {
        let mut batch = Vec::new();
        loop {
            let mut queue = self.0.queue.lock();
            queue.in_hand = 0;
            self.0.advanced.notify_waiters();
            self.0.filled.wait_while(&mut queue, |queue| queue.bytes.is_empty());
            batch.clear();
            batch.shrink_to(2 * FULL);
            std::mem::swap(&mut batch, &mut queue.bytes);
            queue.in_hand = batch.len();
            let dropped = std::mem::take(&mut queue.dropped);
            drop(queue);
            if dropped > 0 {
                tracing::warn!("{dropped} bytes of output were dropped while nothing read them");
            }
            self.write(file, &batch);
        }
    }

    /// A closed pipe or a full disk loses the batch, and stops nothing.
    fn write(&self, file: BorrowedFd, mut bytes: &[u8]) {
        const PIECE: usize = 64 * 1024;
        while !bytes.is_empty() {
            self.0.queue.lock().in_hand = bytes.len();
            self.0.advanced.notify_waiters();
            match nix::unistd::write(file, bytes.get(..PIECE).unwrap_or(bytes)) {
                Ok(written @ 1..) => bytes = bytes.get(written..).unwrap_or_default(),
                Err(Errno::EINTR) => {}
                Err(Errno::EAGAIN) => {
                    _ = poll(&mut [PollFd::new(file, PollFlags::POLLOUT)], PollTimeout::NONE)
                }
                Ok(_) | Err(_) => return,
            }
        }
    }
}

/// For the log, which writes each event whole.
impl Write for Sink {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.push([bytes]);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
