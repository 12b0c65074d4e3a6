//! What the end of an attempt costs, and whether the job goes on.

use std::time::Duration;

use paceline_model::{Cost, Failure, FailureKind, Ledger, Policy, Span, Verdict, limits};

use super::pace::Pace;

/// An attempt that exits by itself within this time is probably not going to get further.
const QUICK_FAILURE: Duration = Duration::from_secs(10);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

/// Closes the open attempt with its first cause. All its failures together cost one restart.
pub(super) fn settle(ledger: &Ledger, policy: &Policy, pace: &Pace, cause: Failure) -> Ledger {
    let mut ledger = Ledger { open: false, ..ledger.clone() };
    if useful_time(&ledger, &cause) >= policy.refill_after
        && ledger.account.has_got_further(pace.steps.is_some_and(|it| it.is_relative))
    {
        ledger.spent = 0;
    }
    let cost = cause.kind.treatment().cost;
    let quick = cost == Cost::RestartAndPause && cause.signal.is_none() && cause.after < QUICK_FAILURE;
    ledger.quick_failures = if quick { ledger.quick_failures.saturating_add(1) } else { 0 };

    // We let the script try the save that a failure left, so finding that incomplete is part of the same failure.
    let is_a_trial =
        cause.unreadable.is_some() && ledger.failures.last().is_some_and(|it| it.unreadable.is_none());

    if cause.is_fatal() {
        ledger.verdict = Some(Verdict::fatal(cause.clone()));
    } else if cost == Cost::Free || is_a_trial {
        // The job did nothing wrong.
    } else if ledger.spent >= policy.max_restarts {
        let reason = match policy.max_restarts {
            0 => "the job failed".into(),
            max => format!("the job failed with no restart left (of {max})"),
        };
        ledger.verdict = Some(Verdict::failure(reason, cause.clone()));
    } else {
        ledger.spent += 1;
        ledger.restarts = ledger.restarts.saturating_add(1);
    }
    record(&mut ledger, cause);
    ledger
}

/// A quiet attempt that crashed may have been at work. One that hung, or timed out on a peer, was not.
fn useful_time(ledger: &Ledger, cause: &Failure) -> Duration {
    match (cause.kind, ledger.account.spans.last()) {
        (FailureKind::Hang, Some(Span { first_progress: None, .. })) => Duration::ZERO,
        (FailureKind::Hang | FailureKind::PeerError, Some(Span { started, ended: Some(ended), .. })) => {
            ended.saturating_sub(*started)
        }
        _ => cause.after,
    }
}

/// Every order carries the ledger, so only the latest failure keeps its long text.
pub(super) fn record(ledger: &mut Ledger, cause: Failure) {
    ledger.failures.iter_mut().for_each(|earlier| earlier.detail.clear());
    let count = ledger.account.failures.entry(cause.kind).or_default();
    *count = count.saturating_add(1);
    ledger.failures.push(cause);
    ledger.failures.drain(..ledger.failures.len().saturating_sub(limits::FAILURES));
}

/// How long to wait before the next attempt: nothing, then 1 s, 2 s, 4 s and so on.
pub(super) fn pause(ledger: &Ledger) -> Duration {
    match ledger.quick_failures.checked_sub(2) {
        Some(doublings) => Duration::from_secs(1 << doublings.min(5)).min(LONGEST_PAUSE),
        None => Duration::ZERO,
    }
}
