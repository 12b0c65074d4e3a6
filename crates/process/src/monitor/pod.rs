//! The pod's memory, its /dev/shm and its CPU limit.

use paceline_model::samples::{CPU_THROTTLED, Gauge, MEMORY, SHM};
use paceline_model::{Concern, Health, Memory, Samples};

use super::{Found, Monitor};
use crate::host::cgroup::Cgroup;
use crate::host::shm;

const GAUGES: &[Gauge] = &[MEMORY[0], MEMORY[1], SHM[0], SHM[1], CPU_THROTTLED];

pub(super) fn monitor() -> Monitor {
    let (cgroup, mut earlier) = (Cgroup::find(), None);
    Monitor::new(GAUGES, move |_, scene| {
        let periods = cgroup.as_ref().and_then(Cgroup::periods);
        let throttled = periods
            .zip(std::mem::replace(&mut earlier, periods))
            .and_then(|(now, before)| now.throttled_since(before));
        let shm = shm::space()
            .map(|space| Memory { used: space.size.saturating_sub(space.free), limit: Some(space.size) });
        let samples = Samples::default()
            .with_space(MEMORY, cgroup.as_ref().and_then(Cgroup::memory))
            .with_space(SHM, shm)
            .with(CPU_THROTTLED, throttled.map(|thousandths| f64::from(thousandths) / 1000.0));
        let findings = Vec::from_iter(scene.is_output_blocked.then(Concern::output_blocked));
        Found { health: Health { samples, findings, ..Health::default() }, ..Found::default() }
    })
}
