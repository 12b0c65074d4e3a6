//! Streams the pods' logs to the standard output, with each line marked by its pod.

use std::cell::RefCell;
use std::collections::HashMap;
use std::io::Write;
use std::rc::Rc;
use std::time::Duration;

use futures_util::AsyncBufReadExt;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::api::LogParams;
use serde_json::Value;
use tokio::task::JoinHandle;

use super::{Cluster, in_time, progress};
use crate::manifest::Object;

/// For a pod that runs on after the verdict, whose stream never ends.
const LAST_LINES_WITHIN: Duration = Duration::from_secs(2);

pub(super) struct Logs {
    streams: HashMap<String, Stream>,
    /// Only this trainer's lines, without their tag.
    rank: Option<u32>,
    follows: bool,
}

struct Stream {
    task: JoinHandle<()>,
    cursor: Rc<RefCell<Cursor>>,
    /// It was opened after the container had ended, so it has everything.
    is_final: bool,
}

/// How far a log has been shown. A stream may break at any time, and can be resumed only by the second.
#[derive(Default)]
struct Cursor {
    /// The kubelet's stamps have one length and zone, so they sort as text.
    stamp: String,
    shown_at_stamp: u64,
    /// Of those, how many the stream that is open has yet to repeat.
    repeats: u64,
}

impl Cursor {
    fn is_new(&mut self, stamp: &str) -> bool {
        if self.repeats > 0 && *stamp <= *self.stamp {
            self.repeats -= u64::from(stamp == self.stamp);
            return false;
        }
        self.repeats = 0;
        if *stamp > *self.stamp {
            (self.stamp, self.shown_at_stamp) = (stamp.into(), 0);
        }
        self.shown_at_stamp += u64::from(stamp == self.stamp);
        true
    }
}

impl Logs {
    pub(super) fn new(rank: Option<u32>, follows: bool) -> Self {
        Self { streams: HashMap::new(), rank, follows }
    }

    pub(super) fn keep_up(&mut self, cluster: &Cluster, pods: &[Value]) {
        for pod in pods.iter().filter(|pod| progress::has_started(pod)) {
            let uid = pod.text("metadata.uid");
            let cursor = match self.streams.get(uid) {
                Some(stream) if stream.is_final || !stream.task.is_finished() => continue,
                stream => stream.map(|stream| stream.cursor.clone()).unwrap_or_default(),
            };
            let task = tokio::task::spawn_local(relay(
                cluster.clone(),
                pod.clone(),
                cursor.clone(),
                self.rank,
                self.follows,
            ));
            self.streams.insert(
                uid.into(),
                Stream { task, cursor, is_final: !self.follows || !progress::is_running(pod) },
            );
        }
    }

    /// Waits for as long as lines are still coming.
    pub(super) async fn finish(mut self) {
        let position = |logs: &Self| {
            logs.streams.values().map(|stream| stream.cursor.borrow().stamp.clone()).collect::<Vec<_>>()
        };
        loop {
            let before = position(&self);
            let finals =
                self.streams.values_mut().map(|stream| &mut stream.task).filter(|task| !task.is_finished());
            let all_end = futures_util::future::join_all(finals);
            let has_ended = tokio::time::timeout(LAST_LINES_WITHIN, all_end).await.is_ok();
            let is_busy = |(stream, before): (&Stream, &String)| {
                stream.is_final && stream.cursor.borrow().stamp != *before
            };
            if has_ended || !self.streams.values().zip(&before).any(is_busy) {
                return;
            }
        }
    }
}

async fn relay(cluster: Cluster, pod: Value, cursor: Rc<RefCell<Cursor>>, rank: Option<u32>, follow: bool) {
    let since = serde_json::from_value::<Time>(cursor.borrow().stamp.clone().into()).ok();
    let shown = cursor.borrow().shown_at_stamp;
    cursor.borrow_mut().repeats = shown;
    let which = LogParams {
        container: Some(progress::main_container(&pod).into()),
        follow,
        timestamps: true,
        // A second early, since the client rounds it.
        since_time: since.and_then(|time| time.0.checked_sub(Duration::from_secs(1)).ok()),
        ..LogParams::default()
    };
    let api = cluster.pod_api();
    let Ok(stream) = in_time(api.log_stream(pod.name(), &which)).await else { return };
    let (mut stream, mut line) = (std::pin::pin!(stream), Vec::new());
    while stream.read_until(b'\n', &mut line).await.is_ok_and(|bytes| bytes > 0) {
        let mut parts = line.strip_suffix(b"\n").unwrap_or(&line).splitn(2, |byte| *byte == b' ');
        let (stamp, text) =
            (String::from_utf8_lossy(parts.next().unwrap_or_default()), parts.next().unwrap_or_default());
        // The kubelet's own complaints have no stamp.
        if stamp.starts_with(|c: char| c.is_ascii_digit()) && cursor.borrow_mut().is_new(&stamp) {
            let shown = match rank {
                Some(rank) => text
                    .strip_prefix(format!("[trainer {rank}] ").as_bytes())
                    .map(|text| [text, b"\n"].concat()),
                None => Some([progress::host_name(&pod).as_bytes(), b" ", text, b"\n"].concat()),
            };
            let _ = std::io::stdout().write_all(&shown.unwrap_or_default());
        }
        line.clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_resumed_stream_repeats_no_line_and_loses_none() {
        let mut cursor = Cursor::default();
        // Standard output and error are stamped apart, so a stamp may go back.
        assert_eq!(["1", "3", "2", "3"].map(|stamp| cursor.is_new(stamp)), [true; 4]);
        cursor.repeats = cursor.shown_at_stamp;
        let shown = ["1", "3", "2", "3", "3", "2", "4"].map(|stamp| cursor.is_new(stamp));
        assert_eq!(shown, [false, false, false, false, true, true, true]);
    }
}
