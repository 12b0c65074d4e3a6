//! Puts the ranks' clues together, and words what they show.

use std::collections::BTreeMap;

use paceline_model::{Clue, Finding, FindingKind, Training};

/// A few ranks of each data-parallel group send clues.
const CLUES_KEPT: usize = 4096;

/// The first rank to have sent each `alike` digest, with its `unlike`.
#[derive(Default)]
pub(super) struct Clues(BTreeMap<(FindingKind, u64), (u32, u64)>);

impl Clues {
    /// What one machine's report adds to the `known`. A job has one finding of each kind at most.
    pub(super) fn observe(&mut self, training: &Training, known: &[Finding]) -> Vec<Finding> {
        // An agent of the last release tells only the step.
        let logged = training.bad_loss_step.map(|step| Clue {
            kind: FindingKind::BadLoss,
            rank: 0,
            step,
            place: String::new(),
            digests: None,
        });
        let mut new = Vec::<Finding>::new();
        for clue in training.clues.iter().chain(&logged) {
            if known.iter().chain(&new).all(|it| it.kind != clue.kind) {
                new.extend(self.witness(clue).and_then(|other| in_words(clue, other)));
            }
        }
        new
    }

    /// The rank that bears the clue out.
    fn witness(&mut self, clue: &Clue) -> Option<u32> {
        let Some(digests) = clue.digests else { return Some(clue.rank) };
        let key = (clue.kind, digests.alike);
        if self.0.len() < CLUES_KEPT {
            self.0.entry(key).or_insert((clue.rank, digests.unlike));
        }
        let &(rank, unlike) = self.0.get(&key)?;
        (rank != clue.rank && unlike != digests.unlike).then_some(rank)
    }
}

fn in_words(&Clue { kind, rank, step, ref place, .. }: &Clue, other: u32) -> Option<Finding> {
    let ranks = format!("ranks {} and {}", rank.min(other), rank.max(other));
    let at = if place.is_empty() { String::new() } else { format!(", at {place}") };
    let text = match kind {
        FindingKind::Unsynchronized => format!(
            "a DDP model has stepped with no reduction of its gradients since step {step}, and the weights of \
             {ranks} have drifted apart{at}; call the DDP model itself and not its .module, and make the last \
             forward and backward pass before each step outside no_sync()"
        ),
        FindingKind::SameData => format!(
            "{ranks} are data-parallel and train on the same batches{at}; give the DataLoader a \
             DistributedSampler, or split the data or seed its order by the global rank"
        ),
        FindingKind::SameOrder => format!(
            "a shuffling DistributedSampler repeats the last epoch's order from step {step}{at}; call \
             sampler.set_epoch(epoch) before each epoch"
        ),
        FindingKind::BadLoss => format!(
            "a loss that is not finite was logged at step {step}{at}; check the data and the learning rate, \
             and go back to a checkpoint with finite weights"
        ),
        FindingKind::Other => return None,
    };
    Some(Finding { kind, text })
}

#[cfg(test)]
mod tests {
    use paceline_model::Digests;

    use super::*;

    fn found(sent: &[(u32, u64, u64)]) -> Vec<String> {
        let (mut clues, mut known) = (Clues::default(), Vec::new());
        for &(rank, alike, unlike) in sent {
            let digests = Some(Digests { alike, unlike });
            let clue = Clue { kind: FindingKind::SameData, rank, step: 3, place: "a.py:1".into(), digests };
            known.extend(clues.observe(&Training { clues: vec![clue], ..Training::default() }, &known));
        }
        known.iter().filter_map(|it| Some(it.text.split_once(" are ")?.0.into())).collect()
    }

    #[test]
    fn it_takes_two_ranks_that_agree_in_one_digest_and_differ_in_the_other() {
        assert_eq!(found(&[(8, 5, 1), (1, 6, 2), (0, 5, 3), (2, 5, 4), (0, 5, 3)]), ["ranks 0 and 8"]);
        for healthy in [[(0, 5, 1), (1, 6, 2)], [(0, 5, 1), (1, 5, 1)], [(0, 5, 1), (0, 5, 2)]] {
            assert_eq!(found(&healthy), [""; 0]);
        }
    }
}
