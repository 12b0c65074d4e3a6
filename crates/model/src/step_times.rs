//! The time of a step over a job's life, thinned to fit a plot.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::Steps;

const POINTS_KEPT: usize = 256;
const SHORTEST_INTERVAL: f64 = 1.0;
/// Heartbeats bring the steps, so a shorter pause may be only their delay.
const SHORTEST_PAUSE: f64 = 5.0;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct StepTime {
    /// The job's, at the end of that step.
    pub age_seconds: f64,
    pub attempt: u32,
    pub step: u64,
    pub step_seconds: f64,
}

impl StepTime {
    /// Whether much of the time from here until `age` went by with no step, given that `made` steps ended in it.
    pub fn is_pause_until(&self, age: f64, made: u64) -> bool {
        let between = age - self.age_seconds;
        let idle = between - made as f64 * self.step_seconds;
        idle > SHORTEST_PAUSE.max(3.0 * self.step_seconds).max(between / 2.0)
    }

    /// Steps that only became slower explain their own time. A new count, as in each epoch, shows nothing.
    pub fn is_pause_before(&self, next: &Self) -> bool {
        let slower = Self { step_seconds: self.step_seconds.max(next.step_seconds), ..*self };
        let made = next.step.checked_sub(self.step).filter(|_| self.attempt == next.attempt);
        made.is_some_and(|made| slower.is_pause_until(next.age_seconds, made))
    }

    /// What one coordinator saw, and then what the next did.
    pub(crate) fn joined(mut earlier: Vec<Self>, later: Vec<Self>) -> Vec<Self> {
        earlier.retain(|it| later.first().is_none_or(|first| it.age_seconds < first.age_seconds));
        earlier.extend(later);
        let span = earlier.last().map_or(0.0, |last| last.age_seconds);
        if earlier.len() > 2 * POINTS_KEPT { thinned(&earlier, span / POINTS_KEPT as f64) } else { earlier }
    }
}

/// Keeps the points that are `interval` apart, and the ends of each attempt and of each pause that is as long.
fn thinned(points: &[StepTime], interval: f64) -> Vec<StepTime> {
    let is_break = |a: &StepTime, b: &StepTime| {
        a.attempt != b.attempt || (a.is_pause_before(b) && b.age_seconds - a.age_seconds >= interval)
    };
    let mut kept = Vec::<StepTime>::new();
    for stretch in points.chunk_by(|a, b| !is_break(a, b)) {
        for (index, point) in stretch.iter().enumerate() {
            let is_due = kept.last().is_none_or(|last| point.age_seconds >= last.age_seconds + interval);
            kept.extend((index == 0 || index + 1 == stretch.len() || is_due).then_some(*point));
        }
    }
    // So many breaks would not show either.
    if kept.len() > POINTS_KEPT * 3 / 4 { kept.into_iter().step_by(2).collect() } else { kept }
}

/// Spread evenly over the job's whole life, so they grow further apart. The last is always the latest step.
#[derive(Default)]
pub struct StepTimes {
    pub points: Vec<StepTime>,
    interval: f64,
}

impl StepTimes {
    /// For steps that have just been reported.
    pub fn record(&mut self, age: Duration, attempt: u32, steps: Option<Steps>) {
        let Some((steps, time)) = steps.and_then(|steps| Some((steps, steps.time?))) else { return };
        let point = StepTime {
            age_seconds: age.saturating_sub(steps.latest_ago).as_millis() as f64 / 1e3,
            attempt,
            step: steps.latest,
            step_seconds: time.as_micros() as f64 / 1e6,
        };
        let is_stale = |last: &StepTime| {
            (last.attempt, last.step) == (attempt, point.step) || point.age_seconds < last.age_seconds
        };
        if self.points.last().is_some_and(is_stale) {
            return;
        }
        if let [.., before, last] = self.points[..]
            && before.attempt == attempt
            && last.age_seconds < before.age_seconds + self.interval.max(SHORTEST_INTERVAL)
            && !before.is_pause_before(&last)
            && !last.is_pause_before(&point)
        {
            self.points.pop();
        }
        self.points.push(point);
        if self.points.len() > POINTS_KEPT {
            let span = point.age_seconds - self.points.first().map_or(0.0, |first| first.age_seconds);
            self.interval = 2.0 * span / POINTS_KEPT as f64;
            self.points = thinned(&self.points, self.interval);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Ten steps a second, but none from `hang`'s first second to its last.
    fn watch(seconds: u64, hang: (u64, u64)) -> Vec<StepTime> {
        let (mut times, time) = (StepTimes::default(), Some(Duration::from_millis(100)));
        for now in (2..seconds).step_by(2) {
            let idle = now.clamp(hang.0, hang.1) - hang.0;
            let latest_ago = Duration::from_secs(if now <= hang.1 { idle } else { 0 });
            let steps = Steps { latest: 10 * (now - idle), latest_ago, time, ..Steps::default() };
            times.record(Duration::from_secs(now), 0, Some(steps));
        }
        times.points
    }

    fn pauses(points: &[StepTime]) -> Vec<(f64, f64)> {
        let pairs = points.windows(2).filter(|it| it[0].is_pause_before(&it[1]));
        pairs.map(|it| (it[0].age_seconds, it[1].age_seconds)).collect()
    }

    #[test]
    fn a_hang_keeps_its_ends_however_long_the_job_goes_on() {
        assert_eq!(pauses(&watch(100, (40, 60))), [(40.0, 62.0)]);
        let long = watch(100_000, (40_000, 43_000));
        assert_eq!(pauses(&long), [(40_000.0, 43_002.0)]);
        assert!((POINTS_KEPT / 4..=POINTS_KEPT).contains(&long.len()));
        assert_eq!(long.last().unwrap().age_seconds, 99_998.0);
        assert_eq!(pauses(&watch(100_000, (0, 0))), []);
    }

    #[test]
    fn a_hang_that_goes_on_adds_no_point() {
        let last = *watch(100, (40, 100)).last().unwrap();
        assert!(last.age_seconds == 40.0 && last.is_pause_until(100.0, 0) && !last.is_pause_until(43.0, 0));
    }

    #[test]
    fn a_new_coordinators_points_follow_the_old_ones() {
        let (early, all) = (watch(60, (0, 0)), watch(100, (0, 0)));
        assert_eq!(StepTime::joined(early, all[20..].to_vec()), all);
    }
}
