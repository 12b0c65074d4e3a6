//! The only module that handles signals, calls `waitpid` or uses `unsafe`.
//!
//! Nothing else may wait for a child: we reap any child, so its status would be lost.
#![allow(unsafe_code)]

use std::io;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::task::Poll;

use nix::errno::Errno;
use nix::sys::prctl;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
pub(crate) use nix::sys::signal::Signal;
use nix::sys::signal::{self, SigSet};
use nix::unistd::{Pid, getpid, getppid};
use tokio::signal::unix::SignalKind;

/// A real-time signal in every libc, clear of those that runtimes take from either end.
pub(crate) const STACK_SIGNAL: i32 = 50;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Exit {
    Code(u8),
    Signal(u8),
}

pub(crate) fn signal_name(number: u8) -> String {
    Signal::try_from(i32::from(number))
        .map_or_else(|_| format!("signal {number}"), |signal| signal.to_string())
}

/// A static glibc would load the image's own NSS modules, and crash in them. These two are built in.
pub(crate) fn resolve_names_without_plugins() {
    #[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
    {
        unsafe extern "C" {
            fn __nss_configure_lookup(
                database: *const libc::c_char,
                services: *const libc::c_char,
            ) -> libc::c_int;
        }
        // SAFETY: both strings are static and end in zero, and no other thread is running yet.
        unsafe { __nss_configure_lookup(c"hosts".as_ptr(), c"files dns".as_ptr()) };
    }
}

/// The signals that the agent acts on. Handling them is what lets PID 1 receive them at all.
pub(crate) struct Signals(Vec<(Signal, tokio::signal::unix::Signal)>);

impl Signals {
    pub(crate) async fn told_to_stop(&mut self) {
        while !matches!(self.next().await, Signal::SIGTERM | Signal::SIGINT) {}
    }

    pub(crate) fn watch() -> io::Result<Self> {
        use Signal::{SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
        // SIGCHLD is last: when a whole group is signalled, its deaths are not failures.
        let signals = [SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2, SIGCHLD].into_iter();
        // nohup's choice stands.
        let signals = signals.filter(|&signal| signal != SIGHUP || !is_ignored(signal));
        let watch = |signal| Ok((signal, tokio::signal::unix::signal(SignalKind::from_raw(signal as i32))?));
        let watched = signals.map(watch).collect::<io::Result<_>>()?;
        SigSet::empty().thread_set_mask()?;
        Ok(Self(watched))
    }

    pub(crate) async fn next(&mut self) -> Signal {
        std::future::poll_fn(|context| {
            let arrived = self
                .0
                .iter_mut()
                .find_map(|(signal, stream)| stream.poll_recv(context).is_ready().then_some(*signal));
            arrived.map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }
}

fn is_ignored(signal: Signal) -> bool {
    // SAFETY: all zeroes is a valid `sigaction`, and with no new action the call only reads.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal as i32, std::ptr::null(), &mut action) == 0
            && action.sa_sigaction == libc::SIG_IGN
    }
}

pub(crate) struct Spawner {
    /// As we were given it. The coordinator raises ours, and `select()` breaks in children above 1024.
    open_files: Option<(u64, u64)>,
}

impl Spawner {
    /// Also makes orphaned descendants ours, as they are for PID 1.
    pub(crate) fn new() -> Self {
        if let Err(error) = prctl::set_child_subreaper(true) {
            tracing::warn!("cannot become a subreaper, so descendants may be left behind: {error}");
        }
        Self { open_files: getrlimit(Resource::RLIMIT_NOFILE).ok() }
    }

    /// Starts a child that leads a new session and process group, and dies with us.
    ///
    /// Call it on the main thread: the kernel ties the child's life to the calling thread's.
    pub(crate) fn spawn(&self, command: &mut Command) -> io::Result<Child> {
        let (parent, open_files) = (getpid(), self.open_files);
        let in_child = move || {
            nix::unistd::setsid()?;
            prctl::set_pdeathsig(Signal::SIGKILL)?;
            if let Some((soft, hard)) = open_files {
                setrlimit(Resource::RLIMIT_NOFILE, soft, hard)?;
            }
            // We may have died before the death signal was set.
            if getppid() == parent { Ok(()) } else { Err(Errno::ESRCH.into()) }
        };
        // SAFETY: the closure makes only system calls, and neither allocates nor takes a lock.
        unsafe { command.pre_exec(in_child) }.spawn()
    }
}

/// Reaps one child that has ended, if any has.
pub(crate) fn reap() -> Option<(u32, Exit)> {
    let mut status = 0;
    // SAFETY: `status` outlives the call. nix's wrapper loses a death by a real-time signal.
    let pid = unsafe { libc::waitpid(-1, &mut status, libc::WNOHANG) };
    let pid = u32::try_from(pid).ok().filter(|&pid| pid > 0)?;
    match libc::WIFSIGNALED(status) {
        true => Some((pid, Exit::Signal(libc::WTERMSIG(status) as u8))),
        false => Some((pid, Exit::Code(libc::WEXITSTATUS(status) as u8))),
    }
}

/// As a subreaper, we have no child only when we have no descendant.
pub(crate) fn has_children() -> bool {
    use nix::sys::wait::{Id, WaitPidFlag, waitid};
    waitid(Id::All, WaitPidFlag::WEXITED | WaitPidFlag::WNOHANG | WaitPidFlag::WNOWAIT) != Err(Errno::ECHILD)
}

/// 0 and 1 would address our own group or every process.
fn target(pid: u32) -> Option<Pid> {
    i32::try_from(pid).ok().filter(|&pid| pid > 1).map(Pid::from_raw)
}

/// A process that is already gone is no error.
pub(crate) fn signal_process(pid: u32, signal: Signal) {
    let _ = target(pid).map(|pid| signal::kill(pid, signal));
}

pub(crate) fn signal_group(group: u32, signal: Signal) {
    let _ = target(group).map(|group| signal::killpg(group, signal));
}

/// Interrupts the main thread alone, which can then read its own stack safely.
pub(crate) fn request_stack(pid: u32) {
    if let Some(pid) = target(pid) {
        // SAFETY: tgkill takes three integers.
        unsafe { libc::syscall(libc::SYS_tgkill, pid.as_raw(), pid.as_raw(), STACK_SIGNAL) };
    }
}
