//! What this machine has seen of options that do nothing, and of the last finite checkpoint.

use std::time::{Duration, Instant};

use paceline_model::facts::Fact;
use paceline_model::saving::SaveEvery;
use paceline_model::{Stage, Training, text};

use super::{Lifecycle, Severity};

/// A script that asks whether to save has surely done so by then.
const STEPS_WITHOUT_ASKING: u64 = 100;
/// For a program that shows no steps. It may only be preparing its data, so the warning says no more than "so far".
const TIME_WITHOUT_ASKING: Duration = Duration::from_secs(1800);
/// As much work as `PacelineWorkAtRisk` allows, which knows only of jobs that have a checkpoint.
const TIME_WITHOUT_SAVING: Duration = Duration::from_secs(2 * 3600);
/// A script may move what it has saved into `--checkpoint-dir`.
const MOVED_WITHIN: Duration = Duration::from_secs(10);
const NEVER_ASKS: &str = "the script trains without Hugging Face's Trainer, Lightning, paceline.Loop, Keras \
                          or Orbax, and does not call sys.paceline_should_save";

#[derive(Default)]
pub(super) struct Remarks {
    pub has_listened: bool,
    has_warned_of_resume: bool,
    has_warned_of_folder: bool,
    /// The first checkpoint outside `--checkpoint-dir`.
    elsewhere: Option<(Instant, String)>,
    last_finite: Option<(u64, String)>,
}

impl Lifecycle {
    pub(super) fn learn_fact(&mut self, now: Instant, fact: Fact) {
        match fact {
            Fact::LastFinite { step, path } => {
                self.remarks.last_finite = (!path.is_empty()).then_some((step, path))
            }
            Fact::SavesElsewhere(path) => _ = self.remarks.elsewhere.get_or_insert((now, path)),
            Fact::Reads(reads) => self.state.reads = self.state.reads.max(reads),
            Fact::Sizes(sizes) => self.state.sizes = Some(sizes),
        }
    }

    /// "--auto-resume does", if no trainer has ever been in a loop that saves on request.
    fn idle_resume_options(&self) -> Option<&'static str> {
        let options = match self.hello.policy.save_every {
            _ if self.rules.auto_resume => Some("--auto-resume does"),
            SaveEvery::Off => None,
            _ => Some("--save-every does"),
        };
        options.filter(|_| !self.remarks.has_listened)
    }

    fn is_folder_unused(&self) -> bool {
        let inventory = self.state.inventory.as_ref().filter(|_| self.rules.has_checkpoint_dir);
        inventory.is_some_and(|it| it.saves.is_empty() && it.held.is_empty())
    }

    /// At each heartbeat.
    pub(super) fn warn_of_idle_options(&mut self, now: Instant, Training { steps, .. }: &Training) {
        let Some(started) = self.started.filter(|_| self.state.stage == Stage::Training) else { return };
        let ran = now.saturating_duration_since(started.since);
        if let Some(options) = self.idle_resume_options().filter(|_| !self.remarks.has_warned_of_resume) {
            let warning = match steps {
                Some(steps) => (steps.latest.saturating_sub(steps.first) >= STEPS_WITHOUT_ASKING)
                    .then(|| format!("{options} nothing here, as {NEVER_ASKS}")),
                None => (ran >= TIME_WITHOUT_ASKING).then(|| {
                    format!(
                        "{options} nothing so far, as no trainer has reached a loop that saves on request"
                    )
                }),
            };
            self.remarks.has_warned_of_resume = warning.is_some();
            warning.into_iter().for_each(|warning| self.log(Severity::Warning, warning));
        }
        // Where only rank 0 saves, the other machines' folders stay empty.
        if self.is_folder_unused() && self.slot == Some(0) && !self.remarks.has_warned_of_folder {
            let why = match &self.remarks.elsewhere {
                Some((at, path)) if now >= *at + MOVED_WITHIN => {
                    Some(format!("the script saves {path} outside it"))
                }
                _ => (ran >= TIME_WITHOUT_SAVING).then(|| {
                    format!("nothing has been saved there in {}", text::duration(TIME_WITHOUT_SAVING))
                }),
            };
            self.remarks.has_warned_of_folder = why.is_some();
            let warning = why.map(|why| format!("--checkpoint-dir does nothing so far, as {why}"));
            warning.into_iter().for_each(|warning| self.log(Severity::Warning, warning));
        }
    }

    /// For the summary: the job's, and then this machine's.
    pub fn remarks(&self) -> Vec<String> {
        let (Remarks { elsewhere, last_finite, .. }, ledger) = (&self.remarks, &self.hello.ledger);
        let elsewhere = elsewhere.as_ref().filter(|_| self.is_folder_unused());
        let elsewhere =
            elsewhere.map(|(_, path)| format!("the script saved {path}, outside --checkpoint-dir"));
        // A trainer that failed may simply not have got as far as its loop.
        let is_shown = self.state.succeeded || self.remarks.has_warned_of_resume;
        let resume = self.idle_resume_options().filter(|_| is_shown);
        let resume = resume.map(|options| format!("{options} nothing for this job, as {NEVER_ASKS}"));
        let finite = last_finite.as_ref().map(|(step, path)| {
            format!("the last checkpoint in the folder with finite weights is {path}, of step {step}")
        });
        let unheard = self.succeeded_unheard_after().map(|_| {
            "this machine's trainers had all exited with code 0, but no coordinator was there to end the job".into()
        });
        ledger.remarks.iter().cloned().chain(elsewhere).chain(resume).chain(finite).chain(unheard).collect()
    }
}
