//! Work on a file system that may hang, kept off the main thread.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Mutex;

/// Does its work in order. So a hung mount costs one thread, and work that wakes late undoes none that came after it.
#[derive(Clone, Default)]
pub struct Disk(Arc<Mutex<()>>);

impl Disk {
    /// `None` if the work takes longer than `patience`. If it had begun, it goes on.
    pub fn run<T: Send + 'static, F: FnOnce() -> T + Send + 'static>(
        &self,
        patience: Duration,
        work: F,
    ) -> impl Future<Output = Option<T>> + use<T, F> {
        let turn = self.0.clone().lock_owned();
        let work = async move {
            let turn = turn.await;
            tokio::task::spawn_blocking(move || (work(), turn).0).await.ok()
        };
        async move { tokio::time::timeout(patience, work).await.ok()? }
    }
}
