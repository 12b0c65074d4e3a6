//! `paceline up`, `down`, `reload` and `print`.

mod actions;
pub(crate) mod cli;
mod gpu;
mod image;
mod lingvo;
mod plan;
mod pod;
mod scheduling;
mod targets;
#[cfg(test)]
mod tests;
mod tpu;

pub(crate) use actions::run;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Target {
    Tensorboard,
    Trainer,
    Decoder,
}

impl Target {
    /// In the order that they start.
    const ALL: [Self; 3] = [Self::Tensorboard, Self::Trainer, Self::Decoder];

    fn name(self) -> &'static str {
        match self {
            Self::Tensorboard => "tensorboard",
            Self::Trainer => "trainer",
            Self::Decoder => "decoder",
        }
    }
}
