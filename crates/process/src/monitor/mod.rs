//! Monitors read the machine and its ranks, on other threads than the heartbeat's, so they may block.
//!
//! A new one is a file here and a line in [`Monitors::new`]. The status, the metrics and the page show its
//! samples and findings without knowing them.

mod gpu;
mod heartbeat_file;
mod pod;
mod scene;
mod shm;
mod stacks;
mod usage;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
pub use gpu::GpuSettings;
use paceline_model::samples::Gauge;
use paceline_model::{Failure, Health, Occasion, Readings, Stack, Usage};
use parking_lot::Mutex;
pub(crate) use scene::Rank;
pub use scene::Scene;

type Read = Box<dyn FnMut(Occasion, &Scene) -> Found + Send>;

pub struct Monitor {
    /// Those of its samples.
    gauges: &'static [Gauge],
    /// Whether to read now. This runs on the main thread, and must not block.
    wants: fn(Occasion, &Scene) -> bool,
    /// How long a collection waits for it.
    patience: Duration,
    read: Arc<tokio::sync::Mutex<Read>>,
    latest: Arc<Mutex<Found>>,
}

/// One reading of one monitor.
#[derive(Default)]
pub struct Found {
    pub health: Health,
    /// By the pid of each of our children.
    pub ranks: HashMap<u32, Usage>,
    /// These two go to whoever asked, and are not kept.
    pub stacks: Vec<Stack>,
    pub cause: Option<Failure>,
}

/// What the monitors gathered for one occasion.
#[derive(Clone, Default)]
pub struct Evidence {
    pub stacks: Vec<Stack>,
    pub cause: Option<Failure>,
    /// Some monitor did not answer in time.
    pub is_partial: bool,
}

impl Monitor {
    /// One that reads at each heartbeat.
    pub fn new(
        gauges: &'static [Gauge],
        read: impl FnMut(Occasion, &Scene) -> Found + Send + 'static,
    ) -> Self {
        let (wants, read): (fn(_, &_) -> _, Read) =
            (|occasion, _| occasion == Occasion::Heartbeat, Box::new(read));
        Self { gauges, wants, patience: Duration::ZERO, read: Arc::new(read.into()), latest: Arc::default() }
    }

    /// The same, on these occasions instead.
    pub fn when(self, patience: Duration, wants: fn(Occasion, &Scene) -> bool) -> Self {
        Self { wants, patience, ..self }
    }

    fn collect(
        &self,
        occasion: Occasion,
        scene: Arc<Scene>,
    ) -> impl Future<Output = Option<(Vec<Stack>, Option<Failure>)>> + use<> {
        let (read, latest, patience) = (self.read.clone(), self.latest.clone(), self.patience);
        let collect = async move {
            let mut read = read.lock_owned().await;
            let work = move || {
                let mut found = read(occasion, &scene);
                let evidence = (std::mem::take(&mut found.stacks), found.cause.take());
                *latest.lock() = found;
                evidence
            };
            tokio::task::spawn_blocking(work).await.ok()
        };
        async move { tokio::time::timeout(patience, collect).await.ok()? }
    }
}

pub struct Monitors(Vec<Monitor>);

impl Monitors {
    pub fn new(heartbeat: Duration, gpus: GpuSettings, others: impl IntoIterator<Item = Monitor>) -> Self {
        // Those that cannot get stuck come first.
        let own = [
            pod::monitor(),
            usage::monitor(),
            heartbeat_file::monitor(),
            shm::monitor(),
            gpu::monitor(heartbeat, gpus),
            stacks::monitor(),
        ];
        Self(own.into_iter().chain(others).collect())
    }

    pub fn gauges(&self) -> impl Iterator<Item = Gauge> {
        self.0.iter().flat_map(|monitor| monitor.gauges).copied()
    }

    /// Begins a heartbeat's round. Its monitors share a thread, and the next round passes over one that is stuck.
    pub fn sample(&self, scene: Scene) {
        let due = self.0.iter().filter(|monitor| (monitor.wants)(Occasion::Heartbeat, &scene));
        let due = Vec::from_iter(due.map(|monitor| (monitor.read.clone(), monitor.latest.clone())));
        tokio::task::spawn_blocking(move || {
            for (read, latest) in due {
                if let Ok(mut read) = read.try_lock() {
                    let found = read(Occasion::Heartbeat, &scene);
                    *latest.lock() = found;
                }
            }
        });
    }

    /// It is ready at once if no monitor cares for the occasion.
    pub fn collect(&self, occasion: Occasion, scene: Scene) -> impl Future<Output = Evidence> + use<> {
        let scene = Arc::new(scene);
        let due = self.0.iter().filter(|monitor| (monitor.wants)(occasion, &scene));
        let all = join_all(Vec::from_iter(due.map(|monitor| monitor.collect(occasion, scene.clone()))));
        async move {
            let mut evidence = Evidence::default();
            for found in all.await {
                evidence.is_partial |= found.is_none();
                let (stacks, cause) = found.unwrap_or_default();
                evidence.stacks.extend(stacks);
                evidence.cause = evidence.cause.or(cause);
            }
            evidence
        }
    }

    /// Adds each monitor's latest, and waits for none.
    pub fn fill(&self, Readings { health, processes, .. }: &mut Readings) {
        for found in self.0.iter().map(|monitor| monitor.latest.lock()) {
            health.samples.extend(found.health.samples.clone());
            health.gpus.extend(&found.health.gpus);
            health.gpu_fault = health.gpu_fault.take().or(found.health.gpu_fault.clone());
            health.findings.extend(found.health.findings.clone());
            for process in
                processes.iter_mut().filter(|process| process.exit_code.or(process.signal).is_none())
            {
                let Some(Usage { samples, listening, condition }) = found.ranks.get(&process.pid).cloned()
                else {
                    continue;
                };
                process.usage.samples.extend(samples);
                process.usage.listening = process.usage.listening.or(listening);
                process.usage.condition = process.usage.condition.take().or(condition);
            }
        }
    }
}
