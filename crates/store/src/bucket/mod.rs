//! Object stores: fetching a machine's data from them, and keeping a job's evidence and checkpoints in them.
//!
//! Nothing here is opened, and no thread started, for a job that names no URL.

mod checksum;
mod download;
mod error;
mod evidence;
mod fetch;
mod listing;
mod multipart;
mod partial;
mod payload;
mod progress;
mod removal;
mod space;
mod stamp;
mod store;
mod transport;
mod upload;

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

pub(crate) use error::Trouble;
pub use evidence::{Content, Uploads};
pub use fetch::{Fetching, Source};
pub(crate) use listing::Lister;
pub(crate) use payload::Payload;
pub(crate) use progress::Progress;
pub(crate) use removal::remove;
pub(crate) use store::{Access, Store, explained, key, open};
use tokio::sync::oneshot;
use tokio::task::JoinSet;
pub(crate) use upload::{Unfinished, Uploader};

/// For the tasks of cancelled work to remove their partial files.
const CLEAN_UP: Duration = Duration::from_secs(1);

/// Runs `work` on threads of its own, where a slow disk or a checksum holds up no heartbeat.
/// Dropping the future cancels it. The error says why it could not be run.
fn on_own_threads<T: Send + 'static>(
    threads: usize,
    work: impl Future<Output = T> + Send + 'static,
) -> impl Future<Output = Result<T, String>> {
    let (mut reply, outcome) = oneshot::channel();
    let run = move || {
        let mut builder = tokio::runtime::Builder::new_multi_thread();
        let Ok(runtime) = builder.worker_threads(threads).thread_name("bucket").enable_all().build() else {
            return;
        };
        let done = runtime.block_on(async {
            tokio::select! {
                done = work => Some(done),
                () = reply.closed() => None,
            }
        });
        done.map(|done| reply.send(done));
        runtime.shutdown_timeout(CLEAN_UP);
    };
    let started = std::thread::Builder::new().name("bucket".into()).spawn(run);
    async move {
        started.map_err(|error| format!("cannot start a thread: {error}"))?;
        outcome.await.map_err(|_| "cannot start its threads".into())
    }
}

/// Runs each as a task, `at_once` at a time, up to the first trouble. The results are in no order.
pub(crate) async fn side_by_side<T: Send + 'static>(
    at_once: usize,
    mut works: impl Iterator<Item = impl Future<Output = Result<T, Trouble>> + Send + 'static>,
) -> Result<Vec<T>, Trouble> {
    let (mut running, mut results) = (JoinSet::new(), Vec::new());
    loop {
        works.by_ref().take(at_once - running.len()).for_each(|work| _ = running.spawn(work));
        let Some(outcome) = running.join_next().await else { return Ok(results) };
        match outcome.unwrap_or_else(|error| Err(Trouble::Lasting(error.to_string()))) {
            Ok(result) => results.push(result),
            Err(trouble) => {
                // So that their partial files are gone before the agent is.
                running.shutdown().await;
                return Err(trouble);
            }
        }
    }
}

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
