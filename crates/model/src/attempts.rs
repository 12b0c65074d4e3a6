//! The attempts that have ended. The ledger has only the latest, and the long text of only the last.

use serde::{Deserialize, Serialize};

use crate::{Failure, Span, limits};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PastAttempt {
    #[serde(flatten)]
    pub span: Span,
    /// Its first cause.
    pub cause: Option<Failure>,
}

/// Oldest first.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Attempts(Vec<PastAttempt>);

impl std::ops::Deref for Attempts {
    type Target = [PastAttempt];

    fn deref(&self) -> &[PastAttempt] {
        &self.0
    }
}

impl Attempts {
    /// Says whether another attempt has ended.
    pub fn absorb(&mut self, spans: &[Span], failures: &[Failure]) -> bool {
        self.append(spans.iter().filter(|span| span.ended.is_some()), failures)
    }

    pub(crate) fn append<'a>(&mut self, spans: impl Iterator<Item = &'a Span>, failures: &[Failure]) -> bool {
        let known = self.latest();
        for span in spans.filter(|span| Some(span.attempt) > known) {
            let cause = failures.iter().find(|cause| cause.attempt == Some(span.attempt));
            self.0.push(PastAttempt { span: *span, cause: cause.cloned() });
        }
        self.keep_latest(limits::ATTEMPTS, limits::ATTEMPTS);
        self.latest() != known
    }

    fn latest(&self) -> Option<u32> {
        self.0.last().map(|it| it.span.attempt)
    }

    /// Of those that stay, only the latest `details` keep their long text.
    pub fn keep_latest(&mut self, attempts: usize, details: usize) {
        self.0.drain(..self.0.len().saturating_sub(attempts));
        self.causes_mut().rev().skip(details).for_each(|cause| cause.detail = String::new());
    }

    pub(crate) fn causes_mut(&mut self) -> impl DoubleEndedIterator<Item = &mut Failure> {
        self.0.iter_mut().filter_map(|it| it.cause.as_mut())
    }

    /// Gives a ledger's failure the long text and the node that it had when its attempt ended.
    pub fn complete(&self, failure: &mut Failure) {
        let place = self.0.binary_search_by_key(&failure.attempt, |it| Some(it.span.attempt));
        let known = place.ok().and_then(|place| self.0.get(place)?.cause.as_ref());
        let Some(known) = known.filter(|it| (it.kind, it.machine) == (failure.kind, failure.machine)) else {
            return;
        };
        if failure.detail.is_empty() {
            failure.detail.clone_from(&known.detail);
        }
        failure.node = failure.node.take().or_else(|| known.node.clone());
    }

    /// Adds what another witness knew. Where both know an attempt, our word stands.
    pub(crate) fn fill_from(&mut self, other: Self) {
        self.causes_mut().for_each(|cause| other.complete(cause));
        self.0.extend(other.0);
        self.0.sort_by_key(|it| it.span.attempt);
        self.0.dedup_by_key(|it| it.span.attempt);
        self.keep_latest(limits::ATTEMPTS, limits::ATTEMPTS);
    }
}
