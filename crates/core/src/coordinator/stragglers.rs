//! Ranks that are lastingly slower than their peers.
//!
//! All ranks take equally long over a step, since they wait for the slowest. So it is each one's own part that is compared.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use paceline_model::{Bottleneck, Gpu, Readings, Straggler, Timing, Warmth, limits, text};

use super::machines::Machines;

/// A review visits every machine.
const BETWEEN_REVIEWS: Duration = Duration::from_secs(1);
/// A rank must lose this much of a typical rank's time, this much of a step, and this much in all.
const LEAST_SLOWDOWN: f64 = 0.07;
const LEAST_SHARE_OF_STEP: f64 = 0.04;
const LEAST_LOSS: Duration = Duration::from_micros(200);
/// It must do so for this many steps, which is more than one timing covers. Where steps are slow, the next two will do.
const LASTING_STEPS: u64 = 100;
const LASTING_SLOW_STEPS: u64 = 20;
const LASTING_TIME: Duration = Duration::from_secs(120);
/// If typical ranks wait for a CPU this much of their time, the luck of the scheduler is no finding.
const CROWDED: f64 = 0.02;
const LEAST_THROTTLING: f64 = 0.05;
/// Where no core is free, our own chores slow the ranks unevenly. They do not make one this slow.
const BEYOND_A_CHORE: f64 = 2.0;
/// By the luck of its heap's layout, glibc gives one process's gradients back to the kernel in each step, and keeps
/// another's. The first then faults them in again, which says nothing of its machine. A fault takes up to this long.
const PAGE_FAULT: Duration = Duration::from_micros(4);

#[derive(Default)]
pub(super) struct Stragglers {
    reviewed: Option<Instant>,
    /// By rank.
    slow: BTreeMap<u32, Spell>,
    /// The slowest first.
    pub named: Vec<Named>,
}

/// Paceline's own work beside the training, in words.
type Chore = &'static str;

fn chore_under_way(readings: &Readings, is_copying: bool) -> Option<Chore> {
    if readings.processes.iter().any(|process| process.warmth == Some(Warmth::Warming)) {
        return Some("--warm was doing its imports");
    }
    is_copying.then_some("a checkpoint was being copied")
}

/// For how long a rank has been slow at every review.
#[derive(Clone, Copy)]
struct Spell {
    since: Instant,
    latest_step: u64,
    steps: u64,
    steps_with_no_chore: u64,
    latest_chore: Option<Chore>,
}

impl Spell {
    fn begin(now: Instant, step: u64) -> Self {
        Self { since: now, latest_step: step, steps: 0, steps_with_no_chore: 0, latest_chore: None }
    }

    fn extend(&mut self, step: u64, chore: Option<Chore>) {
        let made = step.saturating_sub(self.latest_step);
        self.latest_step += made;
        self.steps += made;
        self.steps_with_no_chore += if chore.is_some() { 0 } else { made };
        self.latest_chore = chore.or(self.latest_chore);
    }

    fn steps_needed(&self, now: Instant) -> u64 {
        if now >= self.since + LASTING_TIME { LASTING_SLOW_STEPS } else { LASTING_STEPS }
    }
}

pub(super) struct Named {
    pub straggler: Straggler,
    /// Not if a chore may be the cause, nor on GPUs, whose timing has yet to be proven on one.
    pub is_replaceable: bool,
}

impl Stragglers {
    /// If a review is due: those that it names for the first time.
    pub(super) fn review(
        &mut self,
        now: Instant,
        machines: &Machines,
        is_copying: bool,
    ) -> Option<Vec<Straggler>> {
        if self.reviewed.is_some_and(|at| now < at + BETWEEN_REVIEWS) {
            return None;
        }
        self.reviewed = Some(now);
        let members = || machines.members().iter().filter_map(|&id| Some((id, &machines.get(id)?.readings)));
        let typical =
            typical(&Vec::from_iter(members().flat_map(|(_, readings)| &readings.training.timings)));
        let (was_slow, was_named) = (std::mem::take(&mut self.slow), std::mem::take(&mut self.named));
        for (machine, readings) in members() {
            let Some((steps, typical)) = readings.training.steps.zip(typical) else { continue };
            let chore = chore_under_way(readings, is_copying);
            for timing in &readings.training.timings {
                let mut spell =
                    was_slow.get(&timing.rank).copied().unwrap_or(Spell::begin(now, steps.latest));
                spell.extend(steps.latest, chore);
                let needed = spell.steps_needed(now);
                let suspect = spell.latest_chore.filter(|_| spell.steps_with_no_chore < needed);
                let Some(mut found) = compare(machine, readings, timing, &typical, suspect) else { continue };
                found.straggler.node = machines.node_of(machine).map(Into::into);
                self.slow.insert(timing.rank, spell);
                self.named.extend((spell.steps >= needed).then_some(found));
            }
        }
        self.named.sort_by(|a, b| b.straggler.slowdown.total_cmp(&a.straggler.slowdown));
        self.named.truncate(limits::STRAGGLERS);
        let is_new = |it: &Straggler| was_named.iter().all(|old| old.straggler.rank != it.rank);
        Some(self.named.iter().map(|it| it.straggler.clone()).filter(is_new).collect())
    }
}

/// The lower median of each figure, so that of two ranks it is the faster's.
fn typical(timings: &[&Timing]) -> Option<Timing> {
    let middle = timings.len().checked_sub(2)?.div_ceil(2);
    let median = |figure: fn(&Timing) -> Duration| {
        *Vec::from_iter(timings.iter().map(|timing| figure(timing))).select_nth_unstable(middle).1
    };
    Some(Timing {
        median: median(|it| it.median),
        upper_quartile: median(|it| it.upper_quartile),
        data: median(|it| it.data),
        cpu_wait: median(|it| it.cpu_wait),
        between_steps: median(|it| it.between_steps),
        page_faults: *Vec::from_iter(timings.iter().map(|it| it.page_faults)).select_nth_unstable(middle).1,
        writes: 2 * timings.iter().filter(|it| it.writes).count() > timings.len(),
        ..Timing::default()
    })
}

/// The time in which a rank logs for the others, and that in which it loads for them.
fn for_the_others(readings: &Readings, own: &Timing, typical: &Timing) -> (Duration, Duration) {
    let ranks = || readings.training.timings.iter().map(|it| it.rank);
    let is_first = own.rank == 0 || (ranks().count() > 1 && ranks().min() == Some(own.rank));
    let loading = if own.rank == 0 && typical.data.is_zero() { own.data } else { Duration::ZERO };
    if is_first || (own.writes && !typical.writes) {
        (own.between_steps.saturating_sub(typical.between_steps), loading)
    } else {
        Default::default()
    }
}

fn compare(
    machine: u32,
    readings: &Readings,
    own: &Timing,
    typical: &Timing,
    suspect: Option<Chore>,
) -> Option<Named> {
    let (step, (duties, loading)) = (readings.training.steps?.time?, for_the_others(readings, own, typical));
    let faults = if own.is_timed_on_gpu { 0 } else { own.page_faults.saturating_sub(typical.page_faults) };
    let explained = duties + loading + PAGE_FAULT * faults;
    let late = own.median.saturating_sub(typical.median + explained);
    let [data, cpu_wait] =
        [own.data.saturating_sub(typical.data + loading), own.cpu_wait.saturating_sub(typical.cpu_wait)];
    let counts = |lost: Duration| {
        lost >= typical.median.mul_f64(LEAST_SLOWDOWN).max(step.mul_f64(LEAST_SHARE_OF_STEP)).max(LEAST_LOSS)
    };
    // To hand the batches out takes time too, which cannot be told from its other work.
    let is_late = counts(late) && (loading.is_zero() || late >= typical.median / 2);
    let (lost, base) = match is_late && own.lower_quartile > typical.upper_quartile + explained {
        true => (late, typical.median),
        // On a GPU a rank waits for the others wherever it reads a result, and that passes for its own time.
        false if own.is_on_gpu && counts(data) => (data, own.median.saturating_sub(data)),
        false => return None,
    };
    let (throttled, is_starved) = (readings.cpu_throttling(LEAST_THROTTLING), cpu_wait >= lost / 2);
    let is_luck = typical.cpu_wait >= typical.median.mul_f64(CROWDED) || lost < base / 2;
    if is_starved && is_luck && throttled.is_none() {
        return None;
    }
    let starved = is_starved
        .then(|| format!("it waits {} of each step for a CPU", text::precise_duration(own.cpu_wait)));
    let gpu = readings.health.gpus.iter().find_map(Gpu::slowdown);
    let slowdown =
        (100.0 + 100.0 * lost.div_duration_f64(base.max(Duration::from_micros(1)))).round() / 100.0;
    let chore = suspect
        .filter(|_| slowdown < BEYOND_A_CHORE && gpu.is_none())
        .map(|chore| format!("{chore}, which may be the cause"));
    let is_replaceable = (!own.is_on_gpu || gpu.is_some()) && chore.is_none();
    let timed = own.is_timed_on_gpu.then(|| "its GPU was timed".into());
    let straggler = Straggler {
        node: None,
        rank: own.rank,
        machine,
        slowdown,
        bottleneck: if data >= lost / 2 { Bottleneck::Data } else { Bottleneck::Compute },
        evidence: Vec::from_iter(throttled.or(starved).into_iter().chain(timed).chain(gpu).chain(chore))
            .join("; "),
    };
    Some(Named { straggler, is_replaceable })
}
