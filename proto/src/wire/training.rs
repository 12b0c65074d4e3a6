use paceline_model::{Clue, Digests, Feature, FindingKind, Pauses, Steps, Timing, Training, limits};

use super::{duration, line, micros};
use crate::v1;

impl From<Training> for v1::Training {
    fn from(it: Training) -> Self {
        Self {
            expects_steps: it.expects_steps,
            steps: it.steps.map(Into::into),
            idle_for: it.idle_for.map(micros),
            bad_loss_step: it.bad_loss_step,
            timings: it.timings.into_iter().map(Into::into).collect(),
            clues: it.clues.into_iter().map(Into::into).collect(),
            features: it
                .features
                .into_iter()
                .map(|Feature { name, why_off }| v1::Feature { name, why_off })
                .collect(),
            saves: it.saves.map(Into::into),
        }
    }
}

impl From<v1::Training> for Training {
    fn from(it: v1::Training) -> Self {
        let feature =
            |it: &v1::Feature| Feature { name: line(&it.name), why_off: it.why_off.as_deref().map(line) };
        Self {
            expects_steps: it.expects_steps,
            steps: it.steps.map(Into::into),
            idle_for: it.idle_for.map(duration),
            bad_loss_step: it.bad_loss_step,
            timings: it.timings.into_iter().take(limits::TIMINGS).map(Into::into).collect(),
            clues: it.clues.into_iter().take(limits::CLUES).map(Into::into).collect(),
            features: it.features.iter().take(limits::FEATURES).map(feature).collect(),
            saves: it.saves.map(Into::into),
        }
    }
}

impl From<Clue> for v1::Clue {
    fn from(Clue { kind, rank, step, place, digests }: Clue) -> Self {
        let (alike, unlike) = digests.map(|it| (it.alike, it.unlike)).unzip();
        Self { kind: kind.name().into(), rank, step, place, alike, unlike }
    }
}

impl From<v1::Clue> for Clue {
    fn from(it: v1::Clue) -> Self {
        Self {
            kind: FindingKind::from_name(&it.kind).unwrap_or(FindingKind::Other),
            rank: it.rank,
            step: it.step,
            place: line(&it.place),
            digests: it.alike.zip(it.unlike).map(|(alike, unlike)| Digests { alike, unlike }),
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
            is_named: it.is_named,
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
            is_named: it.is_named,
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
            between_steps: micros(it.between_steps),
            is_timed_on_gpu: it.is_timed_on_gpu,
            page_faults: it.page_faults,
            writes: it.writes,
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
            between_steps: duration(it.between_steps),
            is_timed_on_gpu: it.is_timed_on_gpu,
            page_faults: it.page_faults,
            writes: it.writes,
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
