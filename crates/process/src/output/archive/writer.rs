//! The thread that owns the log files.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::PathBuf;
use std::sync::atomic::Ordering;
use std::sync::mpsc::Receiver;
use std::time::Instant;

use paceline_model::{Excerpt, LogQuery, Piece, limits, text};
use paceline_plan::process::Role;

use super::file::Log;
use super::{Backlog, NamedFiles, RankLog};
use crate::sys;

/// Twice the longest line. Even with every byte escaped, it fits in a report.
const EXCERPT_BYTES: usize = 128 << 10;
const ATTEMPTS_LISTED: usize = 1000;

pub(super) struct Task {
    /// About what it takes of memory.
    pub bytes: usize,
    pub work: Box<dyn FnOnce(&mut Writer) + Send>,
}

#[derive(Default)]
pub(super) struct Writer {
    logs: BTreeMap<u64, (Log, Option<RankLog>)>,
    attached: BTreeSet<(u32, PathBuf)>,
    has_warned: bool,
}

impl Writer {
    pub(super) fn serve(mut self, inbox: &Receiver<Task>, backlog: &Backlog) {
        sys::keep_files_to_this_thread();
        for Task { bytes, work } in inbox {
            *backlog.busy_since.lock() = Some(Instant::now());
            work(&mut self);
            *backlog.busy_since.lock() = None;
            backlog.bytes.fetch_sub(bytes, Ordering::Relaxed);
            backlog.tasks.fetch_sub(1, Ordering::Relaxed);
        }
    }

    pub(super) fn open(&mut self, id: u64, path: PathBuf, rank: Option<RankLog>) {
        self.logs.insert(id, (Log::new(path, rank.map(|rank| rank.size)), rank));
        match rank {
            Some(rank) => self.forget_attempts_before(rank),
            // The framework's files are there even if they stay empty.
            None => self.write(id, &[], 0),
        }
    }

    pub(super) fn close(&mut self, id: u64, left_out: u64) {
        if self.logs.get(&id).is_some_and(|(log, _)| left_out > 0 || log.has_gap()) {
            self.write(id, &[], left_out);
        }
        match self.logs.get_mut(&id) {
            Some((log, Some(_))) => log.close(),
            _ => drop(self.logs.remove(&id)),
        }
    }

    pub(super) fn attach(&mut self, attempt: u32, path: PathBuf, bytes: &[u8]) {
        match path.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| fs::write(&path, bytes)) {
            Ok(()) => _ = self.attached.insert((attempt, path)),
            Err(error) => tracing::warn!("cannot write {}: {error}", path.display()),
        }
    }

    fn rank_logs(&self) -> impl Iterator<Item = (&Log, RankLog)> {
        self.logs.values().filter_map(|(log, rank)| Some((log, (*rank)?)))
    }

    pub(super) fn list(&self, attempt: u32) -> Vec<NamedFiles> {
        let logs = self.rank_logs().filter(|(_, rank)| rank.attempt == attempt);
        let named = logs.map(|(log, RankLog { role, rank, .. })| {
            (format!("{role}-{rank}.log"), if log.end() > 0 { log.paths().into() } else { Vec::new() })
        });
        let attached = self.attached.iter().filter(|(its, _)| *its == attempt);
        let attached =
            attached.filter_map(|(_, path)| Some((path.file_name()?.to_str()?.into(), vec![path.clone()])));
        named.chain(attached).collect()
    }

    /// `left_out` is how many bytes before these never reached us.
    pub(super) fn write(&mut self, id: u64, bytes: &[u8], left_out: u64) {
        let Some((log, _)) = self.logs.get_mut(&id) else { return };
        if let Err(error) = log.append(bytes, left_out)
            && !std::mem::replace(&mut self.has_warned, true)
        {
            tracing::warn!(
                "cannot write {}: {error}; the log files will have gaps, and the job goes on",
                log.path.display()
            );
        }
    }

    /// As many temporary ones are kept as the status lists.
    fn forget_attempts_before(&mut self, newest: RankLog) {
        let kept = if newest.is_temporary { limits::FAILURES + 1 } else { ATTEMPTS_LISTED };
        let is_old = |attempt| newest.attempt.saturating_sub(attempt) as usize >= kept;
        self.attached.retain(|(attempt, path)| {
            let _ = (is_old(*attempt) && newest.is_temporary).then(|| fs::remove_file(path));
            !is_old(*attempt)
        });
        self.logs.retain(|_, (log, rank)| {
            let is_old = rank.is_some_and(|rank| is_old(rank.attempt));
            if is_old && newest.is_temporary {
                log.delete();
            }
            !is_old
        });
    }

    pub(super) fn read(&self, query: &LogQuery) -> Excerpt {
        let mut attempts: Vec<_> = self.rank_logs().map(|(_, rank)| rank.attempt).collect();
        attempts.dedup();
        let attempt = query.attempt.or(attempts.last().copied());
        let is_wanted = |RankLog { role, rank, .. }: &RankLog| {
            query
                .rank
                .is_none_or(|wanted| wanted == *rank && query.service == (*role != Role::Trainer.name()))
        };
        let (mut room, offsets) = (EXCERPT_BYTES, query.offsets.iter().copied().chain(std::iter::repeat(0)));
        let piece = |((log, RankLog { role, rank, .. }), offset): ((&Log, RankLog), u64)| {
            let (start, bytes) = log.read(offset, room);
            let next = start + bytes.len() as u64;
            room -= bytes.len();
            let (role, text, has_more) = (role.into(), text::decoded(&bytes), next < log.end());
            // So that the files come one after another.
            room = if has_more { 0 } else { room };
            Piece { role, rank, skipped: start.saturating_sub(offset), text, next, has_more }
        };
        let wanted = self.rank_logs().filter(|(_, rank)| Some(rank.attempt) == attempt && is_wanted(rank));
        Excerpt { pieces: wanted.zip(offsets).map(piece).collect(), attempts, error: None }
    }
}
