//! What the hook says of the script's checkpoints, and the agent's answers.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use paceline_model::facts::Fact;
use paceline_model::trainers::Trainers;
use paceline_model::{Failure, FailureKind};

use super::hook::News;
use super::{Event, Supervisor};
use crate::python::Slot;
use crate::training::{self, Page};

impl Supervisor {
    pub(super) fn pages(&self) -> impl Iterator<Item = Arc<Page>> {
        self.progress.1.iter().flat_map(|progress| progress.pages())
    }

    pub(super) fn hear_of_checkpoints(&mut self, pid: u32, news: &News) {
        let Some(attempt) = self.attempt_mut() else { return };
        match news {
            News::Journal => self.tell(Event::Journal),
            News::Review(review) => {
                self.answer(review.pid, -1.0);
                self.tell(Event::Review(*review));
            }
            News::Resumes(resume) if attempt.world.is_some() && attempt.resumed.insert(resume.rank) => {
                self.tell(Event::Resumed(*resume))
            }
            News::Unreadable(file) => _ = attempt.unreadable.insert(pid, *file),
            News::Overtaken(path) => {
                let summary =
                    format!("another attempt has written {path} while this machine was out of contact");
                self.fail_attempt(Failure::new(FailureKind::CutOff, None, summary));
            }
            News::Refuses { summary, hint, sizes } => {
                let bounds = self.config.identity.size;
                let has_other_size = sizes.is_some_and(|it| bounds.within(it).fit(bounds.most).is_some());
                sizes.iter().for_each(|it| self.tell(Event::Fact(Fact::Sizes(*it))));
                self.fail_attempt(match has_other_size {
                    true => Failure::new(
                        FailureKind::Resized,
                        None,
                        format!("{summary}, so the job waits for another size"),
                    ),
                    false => Failure::new(FailureKind::Check, None, summary).with_hint(hint),
                });
            }
            _ => {}
        }
    }

    /// For a cause that no process's end shows.
    fn fail_attempt(&mut self, cause: Failure) {
        if let Some(attempt) = self.attempt() {
            let cause =
                Failure { machine: self.machine, ..cause.during(attempt.number, self.started.elapsed()) };
            self.fail(Event::Failed(cause));
        }
    }

    /// With the step that this process resumes from, or why its attempt must end.
    pub fn reviewed(&mut self, pid: u32, verdict: Result<u64, Box<Failure>>) {
        match verdict {
            Ok(step) => self.answer(pid, step as f64 + 1.0),
            // The answer may be late, and for an earlier attempt.
            Err(cause) if self.pages().any(|page| page.pid == pid) => self.fail_attempt(*cause),
            Err(_) => {}
        }
    }

    fn answer(&self, pid: u32, number: f64) {
        self.pages().filter(|page| page.pid == pid).for_each(|page| page.set(Slot::Reviewed, number));
    }

    /// After that, the hook lets no save replace a file that another attempt has written.
    pub fn vouch_until(&self, until: Instant) {
        self.pages().for_each(|page| page.set_moment(Slot::InContactUntil, until));
    }

    /// For another thread to see how the trainers that have just started get on.
    pub fn observer(&self) -> impl Fn() -> Trainers + Send + Sync + use<> {
        let trainers = self.progress.1.clone();
        move || training::slowest(&trainers)
    }

    /// By process.
    pub(super) fn saves_under_way(&self) -> BTreeMap<u32, u64> {
        self.pages().filter_map(|page| Some((page.pid, page.read().save_under_way()?))).collect()
    }
}
