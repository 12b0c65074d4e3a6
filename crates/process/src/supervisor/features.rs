//! Which of the hook's features are on, and why the others are off.

use std::collections::BTreeMap;

use paceline_model::{Feature, limits, text};

use super::hook::News;
use crate::python::news;

const NO_HOOK: &str = "no Python of the job has loaded it; python -I, -E and -S leave it out, and so does a \
                       command that replaces PYTHONPATH";
const NO_TRAINING: &str = "it has seen no optimizer of PyTorch's make a step";
const NO_STEPS: &str = "it has seen no step of PyTorch, Keras, an Orbax manager or JAX's step annotation";

/// Each with why it is off while the hook has said nothing of it.
const KNOWN: [(&str, &str); 8] = [
    (news::COUNT_STEPS, NO_STEPS),
    (news::NAME_COLLECTIVES, "it has seen no process group of several ranks"),
    (news::TIME_THE_GPU, "it has seen no DDP or FSDP2 model on a GPU"),
    (news::CHECK_THE_TRAINING, NO_TRAINING),
    (news::GUARD_SAVES, NO_TRAINING),
    (
        news::SAVE_ON_REQUEST,
        "that takes paceline.Loop, sys.paceline_should_save, or --auto-resume with Trainer, Lightning, Keras or Orbax",
    ),
    (news::SAVE_AFTER_A_CRASH, "that takes paceline.Loop, or --auto-resume with Trainer or Lightning"),
    (
        news::RESTART_WARM,
        "no interpreter is ready yet; that takes --warm or --auto-resume, and a few seconds",
    ),
];

#[derive(Default)]
pub(super) struct Features {
    is_loaded: bool,
    told: BTreeMap<String, Option<String>>,
    broken: BTreeMap<String, String>,
}

impl Features {
    pub(super) fn hear(&mut self, said: &News) {
        match said {
            News::Started { .. } => self.is_loaded = true,
            News::Feature { name, why_off } => self.set(name, Some(&**why_off).filter(|why| !why.is_empty())),
            News::Listens => self.set(news::SAVE_ON_REQUEST, None),
            News::Parked => self.set(news::RESTART_WARM, None),
            News::Cold(why) => self.set(news::RESTART_WARM, Some(why)),
            _ => {}
        }
    }

    pub(super) fn set(&mut self, name: &str, why_off: Option<&str>) {
        if KNOWN.iter().any(|(known, _)| *known == name) {
            self.told.insert(name.into(), why_off.map(|why| text::line(why, limits::LINE_BYTES)));
        }
    }

    /// For a part that has failed. It says whether that is news.
    pub(super) fn break_down(&mut self, name: &str, why: &str) -> bool {
        let [name, why] = [name, why].map(|it| text::line(it, limits::LINE_BYTES));
        self.broken.len() < limits::FEATURES && self.broken.insert(name, why).is_none()
    }

    /// One machine `speaks_for_all`. The others tell only what has failed, which keeps their reports small.
    pub(super) fn all(&self, speaks_for_all: bool) -> Vec<Feature> {
        let feature =
            |name: &str, why: Option<&str>| Feature { name: name.into(), why_off: why.map(Into::into) };
        if speaks_for_all && !self.is_loaded {
            return vec![feature("run", Some(NO_HOOK))];
        }
        let whole = KNOWN.iter().filter(|(name, _)| speaks_for_all && !self.broken.contains_key(*name));
        let known =
            whole.map(|&(name, why)| feature(name, self.told.get(name).map_or(Some(why), Option::as_deref)));
        known.chain(self.broken.iter().map(|(name, why)| feature(name, Some(why)))).collect()
    }
}
