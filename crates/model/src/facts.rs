//! What the hook's adapters find out about a script's checkpoints.

use crate::{Sizes, limits, text};

/// Which parts of a checkpoint a machine's ranks may read as they resume. The greatest that was reported holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reads {
    #[default]
    Unknown,
    /// As far as its saves show, only this disk's part and rank 0's.
    OwnPart,
    /// Its writer may read any shard.
    AnyPart,
    /// It would go on without a shard that is missing, as when it lists the folder that it loads from.
    WhatIsThere,
}

/// Paths are spelled as the script spells them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Fact {
    /// After a bad loss: the last checkpoint in the script's folder whose weights were finite. With no path, none.
    LastFinite {
        step: u64,
        path: String,
    },
    /// A checkpoint's path, outside `--checkpoint-dir`.
    SavesElsewhere(String),
    Reads(Reads),
    Sizes(Sizes),
}

impl Fact {
    /// The other end is the hook's `facts.py`.
    pub fn parse(line: &str) -> Option<Self> {
        let path = |words| text::line(words, limits::LINE_BYTES);
        Some(match line.split_once(' ')? {
            ("finite", rest) => {
                let (step, rest) = rest.split_once(' ').unwrap_or((rest, ""));
                Self::LastFinite { step: step.parse().ok()?, path: path(rest) }
            }
            ("elsewhere", rest) => Self::SavesElsewhere(path(rest)),
            ("sizes", rest) => {
                let (least, multiple) = rest.split_once(' ')?;
                Self::Sizes(Sizes { least: least.parse().ok()?, multiple: multiple.parse().ok()? })
            }
            ("reads", "own") => Self::Reads(Reads::OwnPart),
            ("reads", "any") => Self::Reads(Reads::AnyPart),
            ("reads", "listed") => Self::Reads(Reads::WhatIsThere),
            _ => return None,
        })
    }
}
