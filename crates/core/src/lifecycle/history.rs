//! The attempts that an agent has seen end. The ledger has only the latest, and the long text of only the last.

use paceline_model::{Failure, Span};

const ATTEMPTS_KEPT: usize = 1000;

#[derive(Clone, Default)]
pub struct History(Vec<(Span, Option<Failure>)>);

impl History {
    /// Each with its first cause, oldest first.
    pub fn attempts(&self) -> &[(Span, Option<Failure>)] {
        &self.0
    }

    /// Says whether another attempt has ended.
    pub fn absorb(&mut self, spans: &[Span], failures: &[Failure]) -> bool {
        let known = self.0.last().map(|(span, _)| span.attempt);
        for span in spans.iter().filter(|span| span.ended.is_some() && Some(span.attempt) > known) {
            let cause = failures.iter().find(|cause| cause.attempt == Some(span.attempt));
            self.0.push((*span, cause.cloned()));
        }
        self.0.drain(..self.0.len().saturating_sub(ATTEMPTS_KEPT));
        self.0.last().map(|(span, _)| span.attempt) != known
    }
}
