//! Ends a process group when the agent is killed. The parent-death signal reaches only direct children.

use std::os::fd::{AsRawFd, OwnedFd};

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::sys::signal::killpg;
use nix::unistd::{Pid, pipe2};

use super::{F_SETSIG, target};

/// A pipe of which only we hold the ends. When one end closes, the kernel signals the owner of the other.
///
/// The kernel remembers the group itself and not its number, so a later group with that number is safe.
pub(crate) struct Tether {
    group: Pid,
    ends: [OwnedFd; 2],
}

impl Tether {
    /// `group` may also be a child that has yet to make its group.
    pub(crate) fn new(group: u32) -> Option<Self> {
        let tether = Self { group: target(group)?, ends: pipe2(OFlag::O_CLOEXEC).ok()?.into() };
        // Either end may be the first to close.
        let arm = |end: &OwnedFd| {
            // SAFETY: fcntl takes three integers.
            let is_aimed = unsafe {
                libc::fcntl(end.as_raw_fd(), libc::F_SETOWN, -tether.group.as_raw()) == 0
                    && libc::fcntl(end.as_raw_fd(), F_SETSIG, libc::SIGKILL) == 0
            };
            is_aimed && fcntl(end, FcntlArg::F_SETFL(OFlag::O_ASYNC)).is_ok()
        };
        tether.ends.iter().all(arm).then_some(tether)
    }

    pub(crate) fn holds(&self, group: u32) -> bool {
        target(group) == Some(self.group)
    }

    pub(crate) fn has_members(&self) -> bool {
        killpg(self.group, None) != Err(Errno::ESRCH)
    }
}

impl Drop for Tether {
    fn drop(&mut self) {
        // After a panic, nothing else will stop the group.
        for end in self.ends.iter().filter(|_| !std::thread::panicking()) {
            let _ = fcntl(end, FcntlArg::F_SETFL(OFlag::empty()));
        }
    }
}
