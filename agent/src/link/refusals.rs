//! A leader's name may lead for a while to its old address, which another job can have by now.

use std::time::Instant;

use paceline_model::limits::RECONNECT_WINDOW;

/// The first and the last of the present run of refusals.
#[derive(Default)]
pub(super) struct Refusals(Option<(Instant, Instant)>);

impl Refusals {
    /// Notes one more, and says whether they have lasted for longer than stale DNS can.
    pub(super) fn is_believed(&mut self, now: Instant) -> bool {
        let first = self.0.filter(|(_, last)| now < *last + RECONNECT_WINDOW).map_or(now, |(first, _)| first);
        self.0 = Some((first, now));
        now >= first + RECONNECT_WINDOW
    }

    /// The job's own leader has answered.
    pub(super) fn end(&mut self) {
        self.0 = None;
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn only_an_unbroken_run_of_refusals_is_believed() {
        let (start, mut refusals) = (Instant::now(), Refusals::default());
        let at = |seconds| start + Duration::from_secs(seconds);
        assert_eq!(
            [0, 30, 45, 3600, 3630].map(|second| refusals.is_believed(at(second))),
            [false, false, true, false, false]
        );
        refusals.end();
        assert!(!refusals.is_believed(at(3650)));
    }
}
