//! The signals that the agent acts on. Handling them is what lets PID 1 receive them at all.
//!
//! The kernel may give a signal to any thread, and not every thread has the main one's descriptors.
//! So the handler passes each on to the main thread, and does the rest only there.

use std::io;
use std::os::fd::IntoRawFd;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicI32, AtomicU32};

use nix::errno::Errno;
use nix::sys::signal::Signal::{self, SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, sigaction};
use nix::unistd::{getpid, gettid};
use tokio::io::AsyncReadExt;
use tokio::net::UnixStream;

/// SIGCHLD is last: when a whole group is signalled, its deaths are not failures.
pub(super) const WATCHED: [Signal; 7] = [SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2, SIGCHLD];

/// A bit for each signal that has come and has not been taken.
static PENDING: AtomicU32 = AtomicU32::new(0);
/// The other end of the socket that [`Signals`] waits on.
static WAKE: AtomicI32 = AtomicI32::new(-1);
/// For each signal, the process that sent the latest.
static SENDERS: [AtomicU32; 32] = [const { AtomicU32::new(0) }; 32];

extern "C" fn handle(signal: libc::c_int, info: *mut libc::siginfo_t, _: *mut libc::c_void) {
    let (errno, main) = (Errno::last_raw(), getpid());
    // SAFETY: the kernel gives the record, and for each watched signal this field is an integer.
    let sender = unsafe { (*info).si_pid() };
    if let Some(latest) = SENDERS.get(signal as usize).filter(|_| sender != main.as_raw()) {
        latest.store(sender.unsigned_abs(), SeqCst);
    }
    if gettid() == main {
        PENDING.fetch_or(1 << signal, SeqCst);
        // SAFETY: the byte outlives the call. If the socket is full, its reader wakes anyway.
        unsafe { libc::write(WAKE.load(SeqCst), [0u8].as_ptr().cast(), 1) };
    } else {
        // SAFETY: tgkill takes three integers.
        unsafe { libc::syscall(libc::SYS_tgkill, main.as_raw(), main.as_raw(), signal) };
    }
    Errno::set_raw(errno);
}

extern "C" fn overlook(_: libc::c_int) {}

pub struct Signals(UnixStream);

impl Signals {
    /// Call it once, on the main thread.
    pub fn watch() -> io::Result<Self> {
        let (ours, handlers) = UnixStream::pair()?;
        WAKE.store(handlers.into_std()?.into_raw_fd(), SeqCst);
        let action = SigAction::new(SigHandler::SigAction(handle), SaFlags::SA_RESTART, SigSet::empty());
        // nohup's choice stands.
        for signal in WATCHED.into_iter().filter(|&signal| signal != SIGHUP || !is_ignored(signal)) {
            // SAFETY: the handler uses only atomics and system calls.
            unsafe { sigaction(signal, &action) }?;
        }
        // A file that outgrows `ulimit -f` is then an error, and not our end. Children inherit no handler.
        if !is_ignored(Signal::SIGXFSZ) {
            let action = SigAction::new(SigHandler::Handler(overlook), SaFlags::SA_RESTART, SigSet::empty());
            // SAFETY: the handler does nothing.
            unsafe { sigaction(Signal::SIGXFSZ, &action) }?;
        }
        SigSet::empty().thread_set_mask()?;
        Ok(Self(ours))
    }

    /// It may be cancelled at any point.
    pub async fn next(&mut self) -> Signal {
        loop {
            let pending = PENDING.load(SeqCst);
            if let Some(signal) = WATCHED.into_iter().find(|&signal| pending & (1 << signal as u32) != 0) {
                PENDING.fetch_and(!(1 << signal as u32), SeqCst);
                return signal;
            }
            let _ = self.0.read(&mut [0; 256]).await;
        }
    }

    pub async fn told_to_stop(&mut self) -> Signal {
        loop {
            if let signal @ (SIGTERM | SIGINT) = self.next().await {
                return signal;
            }
        }
    }
}

/// The process that last sent this signal, or 0.
pub(crate) fn sender_of(signal: Signal) -> u32 {
    SENDERS.get(signal as usize).map_or(0, |latest| latest.load(SeqCst))
}

pub(super) fn is_ignored(signal: Signal) -> bool {
    // SAFETY: all zeroes is a valid `sigaction`, and with no new action the call only reads.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal as i32, std::ptr::null(), &mut action) == 0
            && action.sa_sigaction == libc::SIG_IGN
    }
}
