//! Runs nvidia-smi now and then and before each attempt, one at a time.

mod listing;
mod record;

use std::ffi::OsString;
use std::sync::mpsc::{Receiver, TryRecvError};
use std::time::{Duration, Instant};

use listing::Listing;
use paceline_model::{Concern, ConcernKind, Health, Occasion, limits, text};
use record::Record;

use super::{Found, Monitor};
use crate::sys::{self, Exit, Helpers, Signal, Spawned};

const HEARTBEATS_BETWEEN: u32 = 5;
/// On a cold driver with eight GPUs it does take a while.
const HEARTBEATS_ALLOWED: u32 = 15;
const MEMORY_FREED_WITHIN: Duration = Duration::from_secs(30);
const MEMORY_POLL: Duration = Duration::from_millis(250);

pub struct GpuSettings {
    /// Many an image has nvidia-smi and no GPU, so its complaint is news only if this is set.
    pub are_expected: bool,
    /// CUDA_VISIBLE_DEVICES, as the trainers get it.
    pub visible: Option<String>,
}

struct Watch {
    allowed: Duration,
    settings: GpuSettings,
    /// Until the next run. Absent where there is nothing to watch.
    heartbeats_left: Option<u32>,
    /// In the driver it may outlive SIGKILL, and no other is started until it is gone.
    running: Option<Run>,
    /// Drivers before 570 refuse that field.
    asks_for_recovery: bool,
    record: Record,
    complaint: Option<String>,
}

struct Run {
    spawned: Spawned,
    exit: Receiver<Exit>,
    began: Instant,
    is_killed: bool,
}

pub(super) fn monitor(heartbeat: Duration, settings: GpuSettings) -> Monitor {
    let mut watch = Watch {
        allowed: heartbeat * HEARTBEATS_ALLOWED,
        settings,
        heartbeats_left: Some(1),
        running: None,
        asks_for_recovery: true,
        record: Record::default(),
        complaint: None,
    };
    let monitor = Monitor::new(&[], move |occasion, scene| {
        match occasion {
            Occasion::Restart(patience) => watch.before_attempt(&scene.helpers, patience),
            _ => watch.on_heartbeat(&scene.helpers),
        }
        let findings =
            watch.complaint.iter().map(|text| Concern { kind: ConcernKind::Gpu, text: text.clone() });
        let (gpus, gpu_fault) = (watch.record.gpus(), watch.record.fault());
        Found {
            health: Health { gpus, gpu_fault, findings: findings.collect(), ..Health::default() },
            ..Found::default()
        }
    });
    // No reading waits for nvidia-smi longer than it is told to.
    monitor.when(2 * MEMORY_FREED_WITHIN, |occasion, _| {
        matches!(occasion, Occasion::Heartbeat | Occasion::Restart(_))
    })
}

impl Watch {
    fn on_heartbeat(&mut self, helpers: &Helpers) {
        self.finish(helpers, Instant::now());
        match self.heartbeats_left.filter(|_| self.running.is_none()) {
            Some(0) => self.start(helpers),
            Some(left) => self.heartbeats_left = Some(left - 1),
            None => {}
        }
    }

    fn before_attempt(&mut self, helpers: &Helpers, patience: Duration) {
        let began = Instant::now();
        // What is under way may have been read before the attempt ended.
        self.finish(helpers, began + patience);
        let mut deadline = began + patience;
        for round in 0.. {
            self.start(helpers);
            let is_read = self.finish(helpers, deadline);
            let Some(held) = self.record.held_memory().filter(|_| is_read && !patience.is_zero()) else {
                return;
            };
            if Instant::now() >= began + MEMORY_FREED_WITHIN {
                self.record.accept_memory();
                return tracing::warn!(
                    "{held} after {}; starting all the same",
                    text::duration(MEMORY_FREED_WITHIN)
                );
            }
            if round == 0 {
                tracing::info!("{held}; waiting for that to be freed");
            }
            deadline = began + MEMORY_FREED_WITHIN + 2 * MEMORY_POLL;
            std::thread::sleep(MEMORY_POLL);
        }
    }

    fn start(&mut self, helpers: &Helpers) {
        if self.running.is_some() || self.heartbeats_left.is_none() {
            return;
        }
        self.heartbeats_left = Some(HEARTBEATS_BETWEEN - 1);
        let command = listing::command(self.asks_for_recovery).map(OsString::from);
        let run = |(spawned, exit)| Run { spawned, exit, began: Instant::now(), is_killed: false };
        self.running = helpers.start(&command).ok().map(run);
    }

    /// Says whether a reading has come by the deadline.
    fn finish(&mut self, helpers: &Helpers, deadline: Instant) -> bool {
        let Some(run) = self.running.as_mut().filter(|run| !run.is_killed) else {
            self.running.take_if(|run| run.exit.try_recv() != Err(TryRecvError::Empty));
            return false;
        };
        let Ok(exit) = run.exit.recv_timeout(deadline.saturating_duration_since(Instant::now())) else {
            if run.began.elapsed() >= self.allowed {
                sys::signal_group(run.spawned.pid, Signal::SIGKILL);
                (run.is_killed, self.settings.are_expected) = (true, true);
                self.record.forget_readings();
                self.complaint =
                    Some(format!("nvidia-smi did not answer within {}", text::duration(self.allowed)));
            }
            return false;
        };
        let (output, could_start) = (output(&run.spawned), run.spawned.start.error().is_none());
        self.running = None;
        if listing::refuses_recovery(&output) && std::mem::take(&mut self.asks_for_recovery) {
            self.start(helpers);
            return self.finish(helpers, deadline);
        }
        let listing = Listing::parse(&output, self.settings.visible.as_deref());
        self.settings.are_expected |= listing.has_any;
        self.heartbeats_left.take_if(|_| !could_start || !self.settings.are_expected);
        let complaint = format!("nvidia-smi failed: {}", listing.complaint.unwrap_or("it said nothing"));
        let has_failed = exit != Exit::Code(0) && self.heartbeats_left.is_some();
        self.complaint = has_failed.then(|| text::line(&complaint, limits::LINE_BYTES / 4));
        self.record.take(listing);
        true
    }
}

fn output(spawned: &Spawned) -> String {
    let mut buffer = vec![0; 16 * 1024];
    let streams = spawned.output.each_ref().map(|pipe| {
        let length = nix::unistd::read(pipe, &mut buffer).unwrap_or(0);
        String::from_utf8_lossy(buffer.get(..length).unwrap_or_default()).into_owned()
    });
    streams.join("\n")
}
