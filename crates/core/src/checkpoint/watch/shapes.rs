//! Which numbers in a name change from one save to the next, as a step does and a rank or a shard does not.

use std::collections::{BTreeMap, BTreeSet};

use paceline_model::checkpoint::series;

use super::names::{Count, counts, file_name};
use crate::checkpoint::evidence::numbers;

/// By the series of a path, what each number of its last component counts. One that stays counts shares.
#[derive(Default)]
pub(super) struct Shapes(BTreeMap<String, Vec<Count>>);

/// Each folder above it and then itself, each with its last component.
fn prefixes(name: &str) -> impl Iterator<Item = (&str, &str)> {
    let ends = name.match_indices('/').map(|(end, _)| end).chain([name.len()]);
    ends.filter_map(|end| name.get(..end)).map(|it| (it, file_name(it)))
}

impl Shapes {
    /// `names` are in the order of their writes.
    pub(super) fn of<'a>(names: impl IntoIterator<Item = &'a str>, ranks: u64) -> Self {
        let (mut values, mut written) = (BTreeMap::<String, Vec<Vec<u64>>>::new(), BTreeSet::new());
        let (mut rewritten, mut plain) = (BTreeSet::new(), BTreeSet::new());
        for name in names {
            plain.extend(file_name(name).bytes().all(|it| it.is_ascii_digit()).then(|| series(name)));
            if !written.insert(name) {
                rewritten.insert(series(name));
            }
            for (prefix, own) in prefixes(name).filter(|(_, own)| own.bytes().any(|it| it.is_ascii_digit())) {
                let (places, own) = (values.entry(series(prefix)).or_default(), numbers(own));
                places.resize_with(places.len().max(own.len()), Vec::new);
                places
                    .iter_mut()
                    .zip(own)
                    .filter(|(all, it)| all.last() != Some(it))
                    .for_each(|(all, it)| all.push(it));
            }
        }
        let is_a_step = |all: &Vec<u64>| {
            let distinct = BTreeSet::from_iter(all);
            let are_ranks = distinct.contains(&0) && all.iter().all(|it| *it < ranks);
            all.len() > 1 && distinct.len() == all.len() && !are_ranks
        };
        values.retain(|series, _| !rewritten.contains(series));
        let judge = |(series, places): (String, Vec<Vec<u64>>)| {
            // A number alone is a step in the name of a folder, and not in that of a file.
            let counts =
                if plain.contains(&series) { vec![Count::Unknown] } else { counts(file_name(&series)) };
            let counts = counts.into_iter().zip(&places);
            let counts =
                counts.map(|(count, all)| if is_a_step(all) { count } else { Count::Shares }).collect();
            (series, counts)
        };
        Self(values.into_iter().map(judge).collect())
    }

    fn steps_in(&self, prefix: &str) -> Option<&Vec<Count>> {
        self.0.get(&series(prefix)).filter(|it| it.iter().any(|it| *it != Count::Shares))
    }

    /// Whether a later one takes the place of that unit. Otherwise it may be a shard, or the result of a fold.
    pub(super) fn is_superseded(&self, unit: &str) -> bool {
        self.steps_in(unit).is_some_and(|it| it.contains(&Count::Steps))
    }

    /// The name without its steps. The same file of each save has the same shape.
    pub(super) fn shape(&self, name: &str) -> String {
        let component = |(prefix, own): (&str, &str)| {
            let Some(steps) = self.steps_in(prefix) else { return own.to_owned() };
            let kept = numbers(own).into_iter().zip(steps).filter(|(_, count)| **count == Count::Shares);
            kept.fold(series(own), |text, (number, _)| format!("{text}#{number}"))
        };
        Vec::from_iter(prefixes(name).map(component)).join("/")
    }

    /// The innermost file or folder of that path that is named by its step.
    pub(super) fn unit<'a>(&self, name: &'a str) -> Option<&'a str> {
        prefixes(name).map(|(prefix, _)| prefix).filter(|it| self.steps_in(it).is_some()).last()
    }
}

/// For a program whose steps nobody counts.
pub(super) fn step_in(name: &str) -> Option<u64> {
    let steps =
        |(_, own)| numbers(own).into_iter().zip(counts(&series(own))).filter(|it| it.1 == Count::Steps);
    prefixes(name).flat_map(steps).map(|(number, _)| number).max()
}
