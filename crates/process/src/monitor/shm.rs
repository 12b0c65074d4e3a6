//! Notes which new files of /dev/shm the attempt holds, since that cannot be seen once it is gone.

use paceline_model::Occasion;

use super::{Found, Monitor};
use crate::host::shm::MAPS_WITHIN;

pub(super) fn monitor() -> Monitor {
    let monitor = Monitor::new(&[], |_, scene| {
        if let Some(leftovers) = scene.leftovers.as_ref().filter(|leftovers| leftovers.has_unknown_files()) {
            leftovers.observe(scene.attempt_pids());
        }
        Found::default()
    });
    monitor.when(MAPS_WITHIN, |occasion, scene| match occasion {
        Occasion::Heartbeat => true,
        Occasion::Request | Occasion::Kill | Occasion::Restart(_) => false,
        // Most stops need not wait for a thread.
        Occasion::Stop | Occasion::Failure | Occasion::Mismatch => {
            scene.leftovers.as_ref().is_some_and(|files| files.has_unknown_files())
        }
    })
}
