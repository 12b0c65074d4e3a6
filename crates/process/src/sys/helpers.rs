//! Programs that a monitor runs, such as nvidia-smi. They belong to no attempt, so no stop waits for them.

use std::collections::HashMap;
use std::ffi::OsString;
use std::io;
use std::sync::{Arc, mpsc};

use paceline_plan::settings::Env;
use parking_lot::Mutex;

use super::{Exit, Signal, Spawned, Spawner, signal_group};

#[derive(Default)]
struct Running {
    /// By pid.
    waiters: HashMap<u32, mpsc::Sender<Exit>>,
    is_closed: bool,
}

/// The main thread reaps every child, and passes a helper's exit on to the thread that started it.
#[derive(Clone)]
pub(crate) struct Helpers {
    spawner: Spawner,
    env: Arc<Env>,
    running: Arc<Mutex<Running>>,
}

impl Helpers {
    pub(crate) fn new(spawner: Spawner, env: Arc<Env>) -> Self {
        Self { spawner, env, running: Arc::default() }
    }

    pub(crate) fn start(&self, command: &[OsString]) -> io::Result<(Spawned, mpsc::Receiver<Exit>)> {
        // Held throughout, so that whoever has seen the child can tell that it is a helper.
        let mut running = self.running.lock();
        if running.is_closed {
            return Err(io::ErrorKind::Interrupted.into());
        }
        let (spawned, (sender, exit)) =
            (self.spawner.spawn(command, &self.env, None, None)?, mpsc::channel());
        running.waiters.insert(spawned.pid, sender);
        Ok((spawned, exit))
    }

    pub(crate) fn pids(&self) -> Vec<u32> {
        self.running.lock().waiters.keys().copied().collect()
    }

    pub(crate) fn reaped(&self, pid: u32, exit: Exit) {
        let _ = self.running.lock().waiters.remove(&pid).map(|waiter| waiter.send(exit));
    }

    /// Kills them all, and starts no more.
    pub(crate) fn close(&self) {
        self.running.lock().is_closed = true;
        self.pids().into_iter().for_each(|pid| signal_group(pid, Signal::SIGKILL));
    }
}
