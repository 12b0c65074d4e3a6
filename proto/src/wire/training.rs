use paceline_model::{Pauses, Steps, Timing, Training, limits};

use super::{duration, micros};
use crate::v1;

impl From<Training> for v1::Training {
    fn from(it: Training) -> Self {
        Self {
            expects_steps: it.expects_steps,
            steps: it.steps.map(Into::into),
            idle_for: it.idle_for.map(micros),
            bad_loss_step: it.bad_loss_step,
            timings: it.timings.into_iter().map(Into::into).collect(),
            saves: it.saves.map(Into::into),
        }
    }
}

impl From<v1::Training> for Training {
    fn from(it: v1::Training) -> Self {
        Self {
            expects_steps: it.expects_steps,
            steps: it.steps.map(Into::into),
            idle_for: it.idle_for.map(duration),
            bad_loss_step: it.bad_loss_step,
            timings: it.timings.into_iter().take(limits::TIMINGS).map(Into::into).collect(),
            saves: it.saves.map(Into::into),
        }
    }
}

impl From<Steps> for v1::Steps {
    fn from(it: Steps) -> Self {
        Self {
            first: it.first,
            first_after: micros(it.first_after),
            latest: it.latest,
            latest_ago: micros(it.latest_ago),
            total: it.total,
            is_relative: it.is_relative,
            time: it.time.map(micros),
        }
    }
}

impl From<v1::Steps> for Steps {
    fn from(it: v1::Steps) -> Self {
        Self {
            first: it.first,
            first_after: duration(it.first_after),
            latest: it.latest,
            latest_ago: duration(it.latest_ago),
            total: it.total,
            is_relative: it.is_relative,
            time: it.time.map(duration),
        }
    }
}

impl From<Timing> for v1::Timing {
    fn from(it: Timing) -> Self {
        Self {
            rank: it.rank,
            lower_quartile: micros(it.lower_quartile),
            median: micros(it.median),
            upper_quartile: micros(it.upper_quartile),
            data: micros(it.data),
            cpu_wait: micros(it.cpu_wait),
            is_on_gpu: it.is_on_gpu,
        }
    }
}

impl From<v1::Timing> for Timing {
    fn from(it: v1::Timing) -> Self {
        Self {
            rank: it.rank,
            lower_quartile: duration(it.lower_quartile),
            median: duration(it.median),
            upper_quartile: duration(it.upper_quartile),
            data: duration(it.data),
            cpu_wait: duration(it.cpu_wait),
            is_on_gpu: it.is_on_gpu,
        }
    }
}

impl From<Pauses> for v1::Pauses {
    fn from(it: Pauses) -> Self {
        Self {
            longest: micros(it.longest),
            longest_busy: micros(it.longest_busy),
            hang_step: it.hang_step,
            doublings: it.doublings,
        }
    }
}

impl From<v1::Pauses> for Pauses {
    fn from(it: v1::Pauses) -> Self {
        Self {
            longest: duration(it.longest),
            longest_busy: duration(it.longest_busy),
            hang_step: it.hang_step,
            doublings: it.doublings,
        }
    }
}
