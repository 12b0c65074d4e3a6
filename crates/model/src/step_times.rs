//! The time of a step over a job's life, thinned to fit a plot.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::Steps;

const POINTS_KEPT: usize = 256;
const SHORTEST_INTERVAL: f64 = 1.0;
/// Heartbeats bring the steps, so a shorter pause may be only their delay.
const SHORTEST_PAUSE: f64 = 5.0;
/// A coordinator that comes late cannot know how seldom the steps are printed, and takes this much silence for a pause.
const SURE_PAUSE: f64 = 60.0;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct StepTime {
    /// The job's, at the end of that step.
    pub age_seconds: f64,
    pub attempt: u32,
    pub step: u64,
    pub step_seconds: f64,
    /// How long no step came after this one, if that was far longer than usual.
    pub pause_seconds: f64,
}

impl StepTime {
    /// What one coordinator saw, and then what the next did.
    pub(crate) fn joined(mut earlier: Vec<Self>, later: Vec<Self>) -> Vec<Self> {
        earlier.retain(|it| later.first().is_none_or(|first| it.age_seconds < first.age_seconds));
        // Nobody saw the time in between, but its steps may account for only a part of it.
        let counts_on = earlier.iter().chain(&later).is_sorted_by_key(|it| (it.attempt, it.step));
        if let Some((last, next)) =
            earlier.last_mut().zip(later.first()).filter(|(a, b)| counts_on && a.attempt == b.attempt)
        {
            let made = next.step.saturating_sub(last.step);
            let step_seconds = last.step_seconds.max(next.step_seconds);
            let idle = (next.age_seconds - last.age_seconds - made as f64 * step_seconds).round();
            if idle > SHORTEST_PAUSE.max(3.0 * step_seconds) {
                last.pause_seconds = idle;
            }
        }
        earlier.extend(later);
        let span = earlier.last().map_or(0.0, |last| last.age_seconds);
        if earlier.len() > 2 * POINTS_KEPT {
            thinned(&earlier, 2.0 * span / POINTS_KEPT as f64)
        } else {
            earlier
        }
    }
}

/// Keeps the points that are `interval` apart, and the ends of each attempt and of each pause that would still show.
fn thinned(points: &[StepTime], interval: f64) -> Vec<StepTime> {
    let mut kept = Vec::<StepTime>::new();
    for stretch in points.chunk_by(|a, b| a.attempt == b.attempt && a.pause_seconds < interval / 2.0) {
        for (index, point) in stretch.iter().enumerate() {
            let is_due = kept.last().is_none_or(|last| point.age_seconds >= last.age_seconds + interval);
            match index + 1 == stretch.len() {
                true => kept.push(*point),
                false => {
                    kept.extend((index == 0 || is_due).then_some(StepTime { pause_seconds: 0.0, ..*point }))
                }
            }
        }
    }
    // So many breaks would not show either. Counted from the end, since the last point is the latest step.
    if kept.len() > POINTS_KEPT * 3 / 4 {
        kept.rchunks(2).rev().filter_map(<[_]>::last).copied().collect()
    } else {
        kept
    }
}

/// Spread evenly over the job's whole life, so they grow further apart. The last is always the latest step.
#[derive(Default)]
pub struct StepTimes {
    pub points: Vec<StepTime>,
    interval: f64,
    /// How many steps the last report brought. A script may print only every hundredth.
    stride: u64,
    /// The latest attempt whose first step was seen alone.
    seen_from_the_start: Option<u32>,
    /// A printed time that has a pause in it, and so is not that of a step.
    distorted: Option<Duration>,
}

impl StepTimes {
    /// For steps that have just been reported.
    pub fn record(&mut self, age: Duration, attempt: u32, steps: Option<Steps>) {
        if steps.is_some_and(|steps| steps.time.is_none()) {
            self.seen_from_the_start = Some(attempt);
        }
        let Some((steps, time)) = steps.and_then(|steps| Some((steps, steps.time?))) else { return };
        let seconds = |time: Duration| time.as_micros() as f64 / 1e6;
        let age_seconds = age.saturating_sub(steps.latest_ago).as_millis() as f64 / 1e3;
        let mut point = StepTime {
            age_seconds,
            attempt,
            step: steps.latest,
            step_seconds: seconds(time),
            pause_seconds: 0.0,
        };
        let follows_a_pause = matches!(self.points[..], [.., before, _] if before.pause_seconds > 0.0);
        if let Some(last) = self.points.last_mut().filter(|last| last.attempt == attempt) {
            // A count may begin again with each epoch.
            let made = point.step.checked_sub(last.step).unwrap_or(point.step);
            let idle = match made {
                0 => steps.latest_ago.as_millis() as f64 / 1e3,
                _ => (age_seconds - last.age_seconds - (made - 1) as f64 * last.step_seconds).round(),
            };
            let slack = |stride: u64| 3.0 * stride.max(1) as f64 * last.step_seconds;
            let so_far = steps.latest.saturating_sub(steps.first);
            let allowed = match self.stride.max(made) {
                0 if self.seen_from_the_start == Some(attempt) => slack(so_far),
                0 => slack(so_far).min(SURE_PAUSE.max(slack(1))),
                stride => slack(stride),
            };
            let is_pause = idle > SHORTEST_PAUSE.max(allowed);
            last.pause_seconds = if is_pause { idle } else { 0.0 };
            if made == 0 || age_seconds < last.age_seconds {
                return;
            }
            // Two in a row are the new pace.
            self.distorted = if is_pause { (!follows_a_pause).then_some(time) } else { self.distorted };
            point.step_seconds =
                if self.distorted == Some(time) { last.step_seconds } else { point.step_seconds };
            self.stride = made;
        }
        if let [.., before, last] = self.points[..]
            && before.attempt == attempt
            && last.age_seconds < before.age_seconds + self.interval.max(SHORTEST_INTERVAL)
            && before.pause_seconds + last.pause_seconds == 0.0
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

    /// Whether this attempt's next step is long overdue.
    pub fn is_paused(&self, attempt: u32) -> bool {
        self.points.last().is_some_and(|last| last.attempt == attempt && last.pause_seconds > 0.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A report comes every 2 s. Each of the `lines` has its moment in tenths of a second and its step, and is timed as a printed one is.
    fn watch(seconds: u64, lines: impl Iterator<Item = (u64, u64)>) -> StepTimes {
        let (mut times, mut lines, mut steps, mut printed) =
            (StepTimes::default(), lines.peekable(), Steps::default(), 0);
        for now in (20..10 * seconds).step_by(20) {
            while let Some((at, step)) = lines.next_if(|(at, _)| *at <= now) {
                let made = step.checked_sub(steps.latest);
                steps.time =
                    made.map(|made| Duration::from_millis(100 * (at - printed) / made)).or(steps.time);
                (steps.latest, printed) = (step, at);
            }
            steps.latest_ago = Duration::from_millis(100 * (now - printed));
            times.record(Duration::from_millis(100 * now), 0, Some(steps));
        }
        times
    }

    /// A step a second, but `pause` more after step `at`.
    fn hanging(at: u64, pause: u64) -> impl Iterator<Item = (u64, u64)> {
        (1..).map(move |step| (10 * (step + if step > at { pause } else { 0 }), step))
    }

    fn pauses(times: &StepTimes) -> Vec<(f64, f64)> {
        times
            .points
            .iter()
            .filter(|it| it.pause_seconds > 0.0)
            .map(|it| (it.age_seconds, it.pause_seconds))
            .collect()
    }

    #[test]
    fn a_hang_is_a_pause_and_no_slow_step_however_long_the_job_goes_on() {
        for (seconds, at, pause) in [(100, 40, 21), (100_000, 40_000, 3001)] {
            let times = watch(seconds, hanging(at, pause));
            assert_eq!(pauses(&times), [(at as f64, pause as f64 + 1.0)]);
            assert!(times.points.iter().all(|it| it.step_seconds == 1.0));
            assert!((30..=POINTS_KEPT).contains(&times.points.len()) && !times.is_paused(0));
            assert_eq!(times.points.last().unwrap().age_seconds, seconds as f64 - 2.0);
        }
        let at_an_epochs_end = hanging(60, 15).map(|(at, step)| (at, (step - 1) % 60 + 1));
        assert_eq!(pauses(&watch(200, at_an_epochs_end)), [(60.0, 16.0)]);
    }

    #[test]
    fn a_hang_that_goes_on_grows_and_adds_no_point() {
        let times = watch(100, hanging(40, 1000));
        assert!(times.is_paused(0) && !times.is_paused(1));
        assert_eq!((pauses(&times), times.points.last().unwrap().step), (vec![(40.0, 58.0)], 40));
    }

    #[test]
    fn so_does_one_that_began_before_the_first_report() {
        for (latest, shown_after) in [(3, 7), (50_000, 61)] {
            let mut times = StepTimes::default();
            let is_paused = |silence: &u64| {
                let (latest_ago, time) = (Duration::from_secs(*silence), Some(Duration::from_secs(1)));
                let steps = Steps { first: 1, latest, latest_ago, time, ..Steps::default() };
                times.record(Duration::from_secs(latest) + latest_ago, 0, Some(steps));
                times.is_paused(0)
            };
            assert_eq!((0..100).find(is_paused), Some(shown_after));
        }
    }

    #[test]
    fn seldom_printed_steps_are_no_pause_and_a_new_pace_is_drawn() {
        let seldom = || (1..).map(|line| (300 * line, 100 * line));
        assert!((31..200).all(|seconds| pauses(&watch(seconds, seldom())).is_empty()));
        let untimed = Steps { first: 700, latest: 700, ..Steps::default() };
        let (latest_ago, time) = (Duration::from_secs(69), Some(Duration::from_millis(100)));
        let mut times = StepTimes::default();
        times.record(Duration::from_secs(70), 0, Some(untimed));
        (0..2).for_each(|_| {
            times.record(
                Duration::from_secs(209),
                0,
                Some(Steps { latest: 1400, latest_ago, time, ..untimed }),
            )
        });
        assert!(!times.is_paused(0));
        let slower = watch(400, (1..).map(|step: u64| (10 * step + 190 * step.saturating_sub(40), step)));
        assert_eq!((pauses(&slower).len(), slower.points.last().unwrap().step_seconds), (2, 20.0));
    }

    #[test]
    fn a_new_coordinators_points_follow_the_old_ones() {
        let [early, all] = [60, 100].map(|seconds| watch(seconds, hanging(0, 0)).points);
        assert_eq!(StepTime::joined(early, all[20..].to_vec()), all);
        let hung = watch(200, hanging(70, 30)).points;
        let joined = StepTime::joined(hung[..20].to_vec(), hung[hung.len() - 5..].to_vec());
        assert_eq!(joined.iter().map(|it| it.pause_seconds).sum::<f64>(), 30.0);
        let epochs = watch(100, hanging(0, 0).map(|(at, step)| (at, (step - 1) % 60 + 1))).points;
        let joined = StepTime::joined(epochs[..20].to_vec(), epochs[35..].to_vec());
        assert!(joined.iter().all(|it| it.pause_seconds == 0.0));
    }
}
