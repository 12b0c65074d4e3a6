//! Takes a touch of a trainer's heartbeat file for its progress.

use std::time::Duration;

use paceline_model::Occasion;

use super::{Found, Monitor};
use crate::training::PROGRESS_AGE;

pub(super) fn monitor() -> Monitor {
    let monitor = Monitor::new(&[PROGRESS_AGE], |_, scene| {
        scene.progress.iter().for_each(|progress| progress.note_any_touch());
        Found::default()
    });
    // The coordinator asks for stacks before it calls a silence a hang, and must then have the latest touch.
    monitor.when(Duration::from_secs(4), |occasion, _| {
        matches!(occasion, Occasion::Heartbeat | Occasion::Request)
    })
}
