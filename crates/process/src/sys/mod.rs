//! The only module that handles signals, calls `waitpid` or uses `unsafe`.
//!
//! Nothing else may wait for a child: we reap any child, so its status would be lost.
#![allow(unsafe_code)]

mod helpers;
mod signals;
mod spawn;
mod tether;
mod watched;

pub(crate) use helpers::Helpers;
use nix::errno::Errno;
use nix::sys::signal;
pub use nix::sys::signal::Signal;
use nix::unistd::Pid;
pub use signals::Signals;
pub(crate) use signals::sender_of;
pub(crate) use spawn::{Spawned, Spawner, Start, Workdir};
pub(crate) use tether::Tether;
pub(crate) use watched::Watched;

/// A real-time signal in every libc, clear of those that runtimes take from either end.
pub(crate) const STACK_SIGNAL: i32 = 50;
const F_SETSIG: libc::c_int = 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Exit {
    Code(u8),
    Signal(u8),
}

impl Exit {
    fn of(wait_status: i32) -> Self {
        match libc::WIFSIGNALED(wait_status) {
            true => Self::Signal(libc::WTERMSIG(wait_status) as u8),
            false => Self::Code(libc::WEXITSTATUS(wait_status) as u8),
        }
    }
}

pub(crate) fn signal_name(number: u8) -> String {
    Signal::try_from(i32::from(number))
        .map_or_else(|_| format!("signal {number}"), |signal| signal.to_string())
}

/// A static glibc would load the image's own NSS modules, and crash in them. These two are built in.
pub fn resolve_names_without_plugins() {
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

/// Gives the calling thread file descriptors of its own, and none of the others but the first three.
///
/// Closing a file on a hung mount blocks, and each child would otherwise close its copies as it starts.
/// From here on the thread must use nothing that has a descriptor from before, such as tokio's wakers.
pub(crate) fn keep_files_to_this_thread() {
    // SAFETY: it closes only the copies in the new table. Before Linux 5.9 it fails, and changes nothing.
    unsafe { libc::syscall(libc::SYS_close_range, 3, libc::c_uint::MAX, libc::CLOSE_RANGE_UNSHARE) };
}

/// Reaps one child that has ended, if any has.
pub(crate) fn reap() -> Option<(u32, Exit)> {
    let mut status = 0;
    // SAFETY: `status` outlives the call. nix's wrapper loses a death by a real-time signal.
    let pid = unsafe { libc::waitpid(-1, &mut status, libc::WNOHANG) };
    Some((u32::try_from(pid).ok().filter(|&pid| pid > 0)?, Exit::of(status)))
}

/// Whether nobody else has this file open or mapped, in any namespace. Only then does the kernel give a lease.
pub(crate) fn is_only_holder(file: &std::fs::File) -> bool {
    let file = std::os::fd::AsRawFd::as_raw_fd(file);
    // SAFETY: fcntl takes three integers. Whoever opens the file meanwhile has us signalled, and SIGIO would kill.
    unsafe {
        libc::fcntl(file, F_SETSIG, libc::SIGURG) == 0
            && libc::fcntl(file, libc::F_SETLEASE, libc::F_WRLCK) == 0
            && libc::fcntl(file, libc::F_SETLEASE, libc::F_UNLCK) == 0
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

/// For a child of ours that has not been reaped. Just after its start it has yet to make its group.
pub(crate) fn signal_group(child: u32, signal: Signal) {
    let _ = target(child).map(|child| signal::killpg(child, signal).or_else(|_| signal::kill(child, signal)));
}

/// Interrupts the main thread alone, which can then read its own stack safely.
pub(crate) fn request_stack(pid: u32) {
    if let Some(pid) = target(pid) {
        // SAFETY: tgkill takes three integers.
        unsafe { libc::syscall(libc::SYS_tgkill, pid.as_raw(), pid.as_raw(), STACK_SIGNAL) };
    }
}
