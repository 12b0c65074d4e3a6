//! How large a job may be, and which machine has each slot.

use std::fmt;
use std::ops::Range;

/// A job of fixed size has `least == most`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Size {
    pub least: u32,
    pub most: u32,
    /// Every attempt's size is a multiple of it.
    pub step: u32,
    /// Machines beyond `most`, which stand by.
    pub spares: u32,
}

/// The numbers of machines with which a training keeps its batch: from `least` on, those that divide `multiple`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Sizes {
    pub least: u32,
    /// Every number divides 0.
    pub multiple: u32,
}

/// A job's bounds, narrowed to what its training can take.
#[derive(Clone, Copy, Debug)]
pub struct Bounds(Size, Sizes);

impl Bounds {
    /// The largest attempt that so many machines can make.
    pub fn fit(&self, machines: u32) -> Option<u32> {
        let Self(size, Sizes { least, multiple }) = *self;
        let falling = std::iter::successors(size.fit(machines), |larger| size.fit(larger - 1));
        falling.take_while(|it| *it >= least).find(|it| multiple.is_multiple_of(*it))
    }
}

impl Size {
    pub fn within(self, sizes: Sizes) -> Bounds {
        Bounds(self, sizes)
    }

    pub fn fixed(machines: u32) -> Self {
        Self { least: machines, most: machines, step: 1, spares: 0 }
    }

    /// How many ids there are.
    pub fn pods(&self) -> u32 {
        self.most.saturating_add(self.spares)
    }

    pub fn is_elastic(&self) -> bool {
        self.least < self.most
    }

    /// Whether an attempt can do without some machine.
    pub fn is_flexible(&self) -> bool {
        self.least < self.pods()
    }

    /// The largest attempt that so many machines can make.
    pub fn fit(&self, machines: u32) -> Option<u32> {
        let size = machines.min(self.most);
        Some(size - size.checked_rem(self.step)?).filter(|size| *size >= self.least.max(1))
    }

    /// As `--machines` takes it.
    pub fn range(&self) -> String {
        if self.is_elastic() { format!("{}:{}", self.least, self.most) } else { self.most.to_string() }
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.range())?;
        if self.spares > 0 {
            write!(f, " with {}", crate::text::counted(self.spares, "spare"))?;
        }
        Ok(())
    }
}

/// The machines of an attempt, by slot. Every order carries it, so consecutive ids are kept as one run.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Members(pub Vec<Range<u32>>);

impl Members {
    pub fn machines(&self) -> impl Iterator<Item = u32> {
        self.0.iter().cloned().flatten()
    }

    pub fn size(&self) -> u32 {
        self.0.iter().map(|run| run.len() as u32).sum()
    }

    pub fn has(&self, machine: u32) -> bool {
        self.0.iter().any(|run| run.contains(&machine))
    }
}

impl FromIterator<u32> for Members {
    fn from_iter<I: IntoIterator<Item = u32>>(machines: I) -> Self {
        let mut runs: Vec<Range<u32>> = Vec::new();
        for machine in machines {
            match runs.last_mut().filter(|run| run.end == machine) {
                Some(run) => run.end += 1,
                None => runs.push(machine..machine + 1),
            }
        }
        Self(runs)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_size_is_within_its_bounds_and_a_multiple_of_its_step() {
        let size = Size { least: 3, most: 7, step: 2, spares: 2 };
        assert_eq!(
            [0, 3, 4, 5, 7, 9].map(|machines| size.fit(machines)),
            [None, None, Some(4), Some(4), Some(6), Some(6)]
        );
    }

    #[test]
    fn a_training_narrows_the_sizes_to_those_that_keep_its_batch() {
        let size = Size { least: 1, most: 8, step: 1, spares: 0 };
        let fits = |least, multiple| [1, 3, 5, 9].map(|it| size.within(Sizes { least, multiple }).fit(it));
        assert_eq!(fits(0, 0), [1, 3, 5, 8].map(Some));
        assert_eq!(fits(1, 12), [1, 3, 4, 6].map(Some));
        assert_eq!(fits(4, 4), [None, None, Some(4), Some(4)]);
    }

    #[test]
    fn thousands_of_members_with_one_spare_among_them_are_three_runs() {
        let machines = || (0..10_000).map(|slot| if slot == 7 { 10_000 } else { slot });
        let members = Members::from_iter(machines());
        assert!(members.machines().eq(machines()) && members.has(10_000) && !members.has(7));
        assert_eq!((members.0.len(), members.size()), (3, 10_000));
    }
}
