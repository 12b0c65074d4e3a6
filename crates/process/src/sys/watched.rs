//! A process whose parent is not us.

use std::future::pending;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::rc::Rc;

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::Exit;
use crate::host::processes::Entry;

pub(crate) struct Watched {
    pid: u32,
    /// Tells it from a later process with its pid.
    started: Option<u64>,
    /// Linux 5.3 and later have it.
    pidfd: Option<Rc<AsyncFd<OwnedFd>>>,
}

impl Watched {
    pub(crate) fn new(pid: u32) -> Self {
        // SAFETY: pidfd_open takes two integers, and what it gives is ours alone.
        let pidfd = unsafe {
            let number = libc::syscall(libc::SYS_pidfd_open, pid, 0);
            let pidfd = (number >= 0).then(|| OwnedFd::from_raw_fd(number as i32));
            pidfd.and_then(|pidfd| AsyncFd::register_with_interest(pidfd, Interest::READABLE).ok())
        };
        Self { pid, started: Entry::read(pid).map(|process| process.started), pidfd: pidfd.map(Rc::new) }
    }

    /// Without a pidfd it never ends, and the end is noticed with the next event.
    pub(crate) fn ended(&self) -> impl Future<Output = ()> + use<> {
        let pidfd = self.pidfd.clone();
        async move {
            match pidfd {
                Some(pidfd) => drop(pidfd.readable().await),
                None => pending().await,
            }
        }
    }

    /// `None` while it runs, and then its exit if that can be had.
    pub(crate) fn end(&self) -> Option<Option<Exit>> {
        match Entry::read(self.pid).filter(|process| Some(process.started) == self.started) {
            // Its connections close before it is a zombie, so a peer may know first.
            Some(process) if process.is_exiting => Some(process.wait_status.map(Exit::of)),
            Some(_) => None,
            None => Some(self.exit_once_reaped()),
        }
    }

    /// Linux 6.15 and later keep it.
    fn exit_once_reaped(&self) -> Option<Exit> {
        let (pidfd, wanted) = (self.pidfd.as_ref()?.as_raw_fd(), u64::from(libc::PIDFD_INFO_EXIT));
        // SAFETY: all zeroes is a valid `pidfd_info`, and the request has its size.
        let info = unsafe {
            let mut info: libc::pidfd_info = std::mem::zeroed();
            info.mask = wanted;
            (libc::ioctl(pidfd, libc::PIDFD_GET_INFO, &mut info) == 0).then_some(info)?
        };
        (info.mask & wanted != 0).then(|| Exit::of(info.exit_code))
    }
}
