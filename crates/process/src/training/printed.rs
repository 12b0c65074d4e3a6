//! Steps that `--progress-pattern` captures from a trainer's output.

use std::time::{Duration, Instant};

use paceline_model::Steps;
use regex_lite::Captures;

use super::Stepped;

/// Lines come in bursts, so a shorter time between two says little.
const SHORTEST_TIMED: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
pub(super) struct Printed {
    pub stepped: Stepped,
    timed_from: (u64, Instant),
}

impl Printed {
    /// What is known after one more line that matches.
    pub(super) fn after(before: Option<Self>, now: Instant, captures: &Captures) -> Option<Self> {
        let number =
            |found: Option<regex_lite::Match>| found?.as_str().replace([',', '_'], "").parse::<u64>().ok();
        let named = captures.name("step");
        let Some(latest) = number(named.or(captures.get(1))) else { return before };
        let steps = Steps { first: latest, is_named: named.is_some(), ..Steps::default() };
        let first = Stepped { steps, first_at: now, latest_at: now };
        let mut printed = before.unwrap_or(Self { stepped: first, timed_from: (latest, now) });
        let (steps, (from, since)) = (&mut printed.stepped.steps, printed.timed_from);
        (steps.latest, steps.total) =
            (latest, number(captures.name("total")).or(steps.total.filter(|total| latest <= *total)));
        if latest < from {
            printed.timed_from = (latest, now);
        } else if latest > from && now >= since + SHORTEST_TIMED {
            steps.time = Some((now - since).div_f64((latest - from) as f64));
            printed.timed_from = (latest, now);
        }
        printed.stepped.latest_at = now;
        Some(printed)
    }
}

#[cfg(test)]
mod tests {
    use regex_lite::Regex;

    use super::*;

    #[test]
    fn the_time_is_that_of_one_step_however_seldom_they_are_printed() {
        let (pattern, start) = (Regex::new(r"(\w+) (?<step>\w+)/(?<total>[\d,]+)").unwrap(), Instant::now());
        let lines = [(0, "step 100/900"), (0, "step 150/900"), (4, "step 200/9,000"), (5, "step nan/900")];
        let after = |before, (seconds, line)| {
            Printed::after(before, start + Duration::from_secs(seconds), &pattern.captures(line).unwrap())
        };
        let Steps { first, latest, total, time, .. } =
            lines.into_iter().fold(None, after).unwrap().stepped.steps;
        assert_eq!((first, latest, total, time), (100, 200, Some(9000), Some(Duration::from_millis(40))));
    }
}
