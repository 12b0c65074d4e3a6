//! Takes a touch of a trainer's heartbeat file for its progress.

use std::collections::HashMap;
use std::time::{Duration, SystemTime};

use paceline_model::Occasion;

use super::{Found, Monitor};
use crate::progress::PROGRESS_AGE;

pub(super) fn monitor() -> Monitor {
    // By pid. The files begin dated 1970.
    let mut touched = HashMap::new();
    let monitor = Monitor::new(&[PROGRESS_AGE], move |scene| {
        let earlier = std::mem::take(&mut touched);
        for (pid, (progress, file)) in
            scene.ranks.iter().filter_map(|rank| Some((rank.pid, rank.progress.as_ref()?)))
        {
            let before = earlier.get(&pid).copied().unwrap_or(SystemTime::UNIX_EPOCH);
            let now = file.metadata().and_then(|file| file.modified()).unwrap_or(before);
            touched.insert(pid, now);
            (now != before).then(|| progress.note());
        }
        Found::default()
    });
    // The coordinator asks for stacks before it calls a silence a hang, and must then have the latest touch.
    monitor.when(Duration::from_secs(4), |occasion, _| {
        matches!(occasion, Occasion::Heartbeat | Occasion::Request)
    })
}
