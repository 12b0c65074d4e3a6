//! For a call that a hung mount could hold up for ever, where the main thread needs its answer.

use std::sync::mpsc;
use std::time::Duration;

/// `None` if `work` takes longer. It then goes on, or stays stuck, on a thread of its own.
pub(crate) fn within<T: Send + 'static>(
    patience: Duration,
    work: impl FnOnce() -> T + Send + 'static,
) -> Option<T> {
    let (sender, answer) = mpsc::sync_channel(1);
    std::thread::Builder::new().spawn(move || sender.send(work())).ok()?;
    answer.recv_timeout(patience).ok()
}
