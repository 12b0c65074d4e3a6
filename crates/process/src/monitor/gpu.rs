//! Runs nvidia-smi now and then, one at a time.

use std::ffi::OsString;
use std::sync::mpsc::{Receiver, TryRecvError};
use std::time::Duration;

use paceline_model::{Concern, ConcernKind, Gpu, Health, limits, text};

use super::{Found, Monitor};
use crate::sys::{self, Exit, Helpers, Signal};

const HEARTBEATS_BETWEEN: u32 = 5;
/// On a cold driver with eight GPUs it does take a while.
const HEARTBEATS_ALLOWED: u32 = 15;
const COMMAND: [&str; 3] = [
    "nvidia-smi",
    "--query-gpu=index,utilization.gpu,memory.used,memory.total,ecc.errors.uncorrected.volatile.total",
    "--format=csv,noheader,nounits",
];

struct Watch {
    allowed: Duration,
    expects_gpus: bool,
    /// Until the next run. Absent where there is nothing to watch.
    heartbeats_left: Option<u32>,
    /// In the driver it may outlive SIGKILL, and no other is started until it is gone.
    stuck: Option<Receiver<Exit>>,
    health: Health,
}

pub(super) fn monitor(heartbeat: Duration, expects_gpus: bool) -> Monitor {
    // The first heartbeat is the agent's start, which should be quick.
    let (allowed, heartbeats_left) = (heartbeat * HEARTBEATS_ALLOWED, Some(1));
    let mut watch = Watch { allowed, expects_gpus, heartbeats_left, stuck: None, health: Health::default() };
    Monitor::new(&[], move |scene| {
        watch.stuck.take_if(|exit| exit.try_recv() != Err(TryRecvError::Empty));
        match watch.heartbeats_left.filter(|_| watch.stuck.is_none()) {
            Some(0) => watch.run(&scene.helpers),
            Some(left) => watch.heartbeats_left = Some(left - 1),
            None => {}
        }
        Found { health: watch.health.clone(), ..Found::default() }
    })
}

impl Watch {
    fn run(&mut self, helpers: &Helpers) {
        self.heartbeats_left = Some(HEARTBEATS_BETWEEN - 1);
        let Ok((spawned, exit)) = helpers.start(&COMMAND.map(OsString::from)) else { return };
        let Ok(exit) = exit.recv_timeout(self.allowed).map_err(|_| self.stuck = Some(exit)) else {
            sys::signal_group(spawned.pid, Signal::SIGKILL);
            self.expects_gpus = true;
            return self.publish(
                Vec::new(),
                Some(format!("did not answer within {}", text::duration(self.allowed))),
            );
        };
        let mut buffer = vec![0; 16 * 1024];
        let output = spawned.output.each_ref().map(|pipe| {
            let length = nix::unistd::read(pipe, &mut buffer).unwrap_or(0);
            String::from_utf8_lossy(buffer.get(..length).unwrap_or_default()).into_owned()
        });
        let output = output.join("\n");
        let (gpus, complaint) = parse(&output);
        self.expects_gpus |= !gpus.is_empty();
        self.heartbeats_left.take_if(|_| spawned.start.error().is_some() || !self.expects_gpus);
        let has_failed = exit != Exit::Code(0) && self.heartbeats_left.is_some();
        self.publish(gpus, has_failed.then(|| format!("failed: {}", complaint.unwrap_or("it said nothing"))));
    }

    fn publish(&mut self, gpus: Vec<Gpu>, error: Option<String>) {
        let text = error.map(|error| text::line(&format!("nvidia-smi {error}"), limits::LINE_BYTES / 4));
        let findings = Vec::from_iter(text.map(|text| Concern { kind: ConcernKind::Gpu, text }));
        self.health = Health { gpus, findings, ..Health::default() };
    }
}

/// The GPUs, and the first line that is about none. One that has fallen off the bus gets such a line.
fn parse(output: &str) -> (Vec<Gpu>, Option<&str>) {
    let lines = || output.lines().map(str::trim).filter(|line| !line.is_empty());
    (lines().filter_map(gpu).take(limits::GPUS).collect(), lines().find(|line| gpu(line).is_none()))
}

/// A reading that the GPU does not offer is such as `[N/A]`.
fn gpu(line: &str) -> Option<Gpu> {
    let fields: Vec<_> = line.split(',').map(|field| field.trim().parse::<u64>().ok()).collect();
    let &[index, busy, used, total, uncorrected_errors] = fields.as_slice() else { return None };
    let bytes = |mebibytes: Option<u64>| mebibytes?.checked_mul(1 << 20);
    Some(Gpu {
        index: index?.try_into().ok()?,
        utilization_percent: busy.map(|percent| percent.min(100) as u32),
        memory_used_bytes: bytes(used),
        memory_total_bytes: bytes(total),
        uncorrected_errors,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn readings_that_are_not_offered_are_absent_and_a_lost_gpu_is_a_complaint() {
        let lost = "Unable to determine the device handle for GPU2: 0000:3B:00.0: Unknown Error";
        let output = format!("0, 97, 61440, 81559, 2\n1, [N/A], 0, 15360, [Not Supported]\n\n{lost}\n");
        let (gpus, complaint) = parse(&output);
        let first = Gpu {
            index: 0,
            utilization_percent: Some(97),
            memory_used_bytes: Some(60 << 30),
            memory_total_bytes: Some(81559 << 20),
            uncorrected_errors: Some(2),
        };
        let second = Gpu {
            index: 1,
            memory_used_bytes: Some(0),
            memory_total_bytes: Some(15 << 30),
            ..Gpu::default()
        };
        assert_eq!((gpus, complaint), (vec![first, second], Some(lost)));
    }
}
