//! Machines take turns at a folder, where locks, `O_EXCL` and renames may each hold only within one mount.
//!
//! Each writes a claim and then lists the folder, so of two that claim at once, at least one sees the other.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use super::own_folder::{self, CLAIM};

/// Cloud Storage takes one write of a name in a second.
const BETWEEN_RENEWALS: Duration = Duration::from_secs(2);
/// A claim that has not been renewed for so long is a dead machine's.
const ABANDONED_AFTER: Duration = Duration::from_secs(if cfg!(test) { 3 } else { 10 });
/// On S3, the rename of a large file takes minutes.
const PATIENCE: Duration = Duration::from_secs(900);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);

/// By name, what each of the others' claims has held, and since when.
#[derive(Default)]
struct Rivals(BTreeMap<String, (Option<Vec<u8>>, Instant)>);

impl Rivals {
    fn least(&mut self, folder: &Path, own: &str) -> Option<String> {
        let mut names = own_folder::names(folder);
        names.retain(|it| it.starts_with(CLAIM) && it != own);
        names.sort();
        names.into_iter().find(|name| {
            let text = fs::read(folder.join(name)).ok();
            let seen = self.0.entry(name.clone()).or_insert((text.clone(), Instant::now()));
            if seen.0 != text {
                *seen = (text, Instant::now());
            }
            let is_alive = seen.1.elapsed() < ABANDONED_AFTER;
            if !is_alive {
                let _ = fs::remove_file(folder.join(name));
            }
            is_alive
        })
    }
}

/// Does the work while no other machine does, if it is still needed by then.
///
/// Where no claim can be written, as on a full disk, it does the work all the same.
pub(super) fn in_turn<T>(folder: &Path, is_needed: impl Fn() -> bool, work: impl FnOnce() -> T) -> Option<T> {
    let own = format!("{CLAIM}{:016x}", fastrand::u64(..));
    let claim = folder.join(&own);
    let renew = || own_folder::write(&claim, &fastrand::u64(..).to_le_bytes());
    let (mut rivals, mut claimed_at, began) = (Rivals::default(), None::<Instant>, Instant::now());
    let has_turn = loop {
        if !is_needed() || began.elapsed() > PATIENCE {
            break false;
        }
        match (rivals.least(folder, &own), claimed_at) {
            (None, Some(_)) => break is_needed(),
            // Another machine may remove the folder when it finds that empty.
            (None, None) if (0..3).any(|_| fs::create_dir_all(folder).and_then(|()| renew()).is_ok()) => {
                claimed_at = Some(Instant::now())
            }
            (None, None) => break is_needed(),
            (Some(rival), _) => {
                if claimed_at.take_if(|at| rival < own || at.elapsed() > BETWEEN_RENEWALS).is_some() {
                    let _ = fs::remove_file(&claim);
                }
                thread::sleep((began.elapsed() / 4).clamp(Duration::from_millis(1), LONGEST_PAUSE));
            }
        }
    };
    let outcome = has_turn.then(|| {
        thread::scope(|scope| {
            let (_working, has_ended) = mpsc::channel::<()>();
            let _ = thread::Builder::new().name("turn".into()).spawn_scoped(scope, move || {
                while has_ended.recv_timeout(BETWEEN_RENEWALS) == Err(RecvTimeoutError::Timeout) {
                    let _ = renew();
                }
            });
            work()
        })
    });
    let _ = fs::remove_file(&claim);
    outcome
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

    use super::*;

    #[test]
    fn no_two_work_at_once_and_a_dead_machines_claim_lapses() {
        let (folder, at_work, done) = (tempfile::tempdir().unwrap(), AtomicU32::new(0), AtomicU32::new(0));
        fs::write(folder.path().join("turn-0"), "").unwrap();
        let work = || {
            assert_eq!(at_work.fetch_add(1, SeqCst), 0);
            thread::yield_now();
            done.fetch_add(1, SeqCst);
            at_work.fetch_sub(1, SeqCst);
        };
        thread::scope(|scope| {
            for _ in 0..8 {
                scope.spawn(|| while in_turn(folder.path(), || done.load(SeqCst) < 300, work).is_some() {});
            }
        });
        assert_eq!((done.into_inner(), own_folder::names(folder.path())), (300, Vec::new()));
    }
}
