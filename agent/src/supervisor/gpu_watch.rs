//! Runs nvidia-smi now and then, one at a time, and never waits for it.

use std::ffi::OsString;
use std::time::{Duration, Instant};

use paceline_model::{Gpu, limits, text};
use paceline_plan::settings::Env;

use crate::host::nvidia_smi;
use crate::sys::{self, Exit, Signal, Spawned, Spawner};

const HEARTBEATS_BETWEEN: u32 = 5;
/// On a cold driver with eight GPUs it does take a while.
const HEARTBEATS_ALLOWED: u32 = 15;

pub(super) struct GpuWatch {
    heartbeat: Duration,
    /// Many an image has the program and no GPU, and then its complaint is no news.
    expects_gpus: bool,
    running: Option<Spawned>,
    /// For the next run, or for the end of our patience with this one.
    pub deadline: Option<Instant>,
    pub gpus: Vec<Gpu>,
    pub error: Option<String>,
}

impl GpuWatch {
    pub(super) fn new(now: Instant, heartbeat: Duration, expects_gpus: bool) -> Self {
        Self {
            heartbeat,
            expects_gpus,
            running: None,
            deadline: Some(now + heartbeat),
            gpus: Vec::new(),
            error: None,
        }
    }

    /// It belongs to no attempt, so no stop waits for it.
    pub(super) fn session(&self) -> Option<u32> {
        self.running.as_ref().map(|running| running.pid)
    }

    pub(super) fn poll(&mut self, now: Instant, spawner: &Spawner, env: &Env) {
        if self.deadline.take_if(|deadline| now >= *deadline).is_none() {
            return;
        }
        let allowed = self.heartbeat * HEARTBEATS_ALLOWED;
        if let Some(stuck) = self.session() {
            // In the driver it may outlive this, and no other is started until it is gone.
            sys::signal_group(stuck, Signal::SIGKILL);
            self.gpus.clear();
            self.error = Some(format!("nvidia-smi did not answer within {}", text::duration(allowed)));
            self.expects_gpus = true;
        } else {
            self.running = spawner.spawn(&nvidia_smi::COMMAND.map(OsString::from), env, None, None).ok();
            self.deadline = Some(now + allowed);
        }
    }

    pub(super) fn reaped(&mut self, now: Instant, pid: u32, exit: Exit) {
        let Some(ended) = self.running.take_if(|running| running.pid == pid) else { return };
        let was_stuck = self.deadline.replace(now + self.heartbeat * HEARTBEATS_BETWEEN).is_none();
        if was_stuck {
            return;
        }
        let mut buffer = vec![0; 16 * 1024];
        let output = ended.output.each_ref().map(|pipe| {
            let length = nix::unistd::read(pipe, &mut buffer).unwrap_or(0);
            String::from_utf8_lossy(buffer.get(..length).unwrap_or_default()).into_owned()
        });
        let output = output.join("\n");
        let (gpus, complaint) = nvidia_smi::parse(&output);
        self.expects_gpus |= !gpus.is_empty();
        let is_absent = ended.start.error().is_some();
        if is_absent || !self.expects_gpus {
            self.deadline = None;
        }
        let has_failed = exit != Exit::Code(0) && self.deadline.is_some();
        self.error = has_failed.then(|| {
            text::line(
                &format!("nvidia-smi failed: {}", complaint.unwrap_or("it said nothing")),
                limits::LINE_BYTES / 4,
            )
        });
        self.gpus = gpus;
    }
}
