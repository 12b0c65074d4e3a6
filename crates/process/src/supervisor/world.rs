//! Whether the ranks have formed one world, or each machine its own.

use std::collections::BTreeSet;

use paceline_model::{Failure, FailureKind, text};

use super::hook::Kind;

/// The size of each group that one trainer's processes have joined, with their rank in it.
type Groups = BTreeSet<(u32, u32)>;

/// How many trainers the job has. A launcher among them may start many ranks.
#[derive(Clone, Copy)]
pub(super) struct World {
    pub here: u32,
    pub elsewhere: u32,
}

impl World {
    /// The failure, if the largest group that one trainer has joined cannot include every other, and whether it is proven.
    ///
    /// `stepper` has just made a step. A script may form a small group on purpose, but a launcher's ranks stand for the job's.
    pub(super) fn check<'a>(
        self,
        own: &Groups,
        all: impl Iterator<Item = &'a Groups>,
        stepper: Option<Kind>,
    ) -> Option<(Failure, bool)> {
        let &(size, _) = own.last()?;
        let ranks_here = BTreeSet::from_iter(all.flatten().filter(|(other, _)| *other == size)).len() as u32;
        let least = ranks_here.max(self.here).saturating_add(self.elsewhere);
        (size < least).then(|| {
            let formed = text::counted(size, "rank");
            let summary = format!("its ranks formed a world of {formed}, but the job has at least {least}, so any training would give separate models");
            let failure = Failure::new(FailureKind::Check, None, summary).with_hint(
                "run the script without deepspeed or another launcher, and let it take RANK and WORLD_SIZE from the \
                 environment; or tell that launcher of every machine; for separate work on purpose, set --independent",
            );
            // A script that starts several ranks is a launcher too.
            (failure, stepper == Some(Kind::Worker) || (stepper == Some(Kind::Descendant) && size > 1))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_world_must_have_room_for_the_ranks_here_and_every_trainer_elsewhere() {
        for (here, elsewhere, groups, is_too_small) in [
            (1, 1, &[][..], false),
            (1, 0, &[(1, 0)], false),
            (1, 1, &[(1, 0)], true),
            (2, 0, &[(1, 0)], true),
            (1, 1, &[(2, 0), (2, 1)], true),
            (1, 1, &[(4, 0), (4, 1)], false),
            (1, 1, &[(1, 0), (2, 1)], false),
        ] {
            let groups = Groups::from_iter(groups.iter().copied());
            assert_eq!(
                World { here, elsewhere }.check(&groups, [&groups].into_iter(), None).is_some(),
                is_too_small,
                "{groups:?}"
            );
        }
    }

    #[test]
    fn only_a_step_of_a_launchers_ranks_is_proof() {
        for (stepper, size, is_proof) in [
            (None, 2, false),
            (Some(Kind::Outermost), 2, false),
            (Some(Kind::Descendant), 1, false),
            (Some(Kind::Descendant), 2, true),
            (Some(Kind::Worker), 1, true),
        ] {
            let groups = Groups::from([(size, 0)]);
            let found = World { here: 1, elsewhere: 3 }.check(&groups, [&groups].into_iter(), stepper);
            assert_eq!(found.unwrap().1, is_proof, "{stepper:?} {size}");
        }
    }
}
