//! When an agent looks at its checkpoints, and when it may act on them.

use std::sync::Arc;
use std::time::Instant;

use paceline_model::checkpoint::DiskTask;
use paceline_model::{Failure, Stage, limits};

use super::{Action, Command, Lifecycle, Preparing, Severity, Step, Work};

impl Lifecycle {
    /// Until then the coordinator cannot choose, so nothing is ever set aside on an old look.
    pub(super) fn take_inventory(&mut self) {
        let attempt = self.hello.ledger.attempts;
        // `--setup` may be what makes the folder, and `--before-restart` may change it.
        let is_idle = match self.work {
            Work::Attempt | Work::Preparing(Preparing::Pod) => false,
            Work::Preparing(_) => {
                !matches!(self.steps.front(), Some(Step::Command { command: Command::BeforeRestart, .. }))
            }
            Work::None => true,
        };
        let is_quiet = is_idle && self.link_error().is_none() && !self.hello.ledger.open;
        if is_quiet && self.state.inventory.is_some() && self.inventory_for.replace(attempt) != Some(attempt)
        {
            self.actions.push(Action::TakeInventory { attempt });
        }
    }

    /// Every machine's trainers have exited 0, so whatever is in the folder is whole.
    pub(super) fn take_last_inventory(&mut self) {
        let attempt = self.hello.ledger.attempts;
        if self.inventory_for.replace(attempt) != Some(attempt) {
            self.actions.push(Action::TakeInventory { attempt });
            if let Some(url) = self.hello.shape.settings.get("--checkpoint-url") {
                let text =
                    format!("the training has finished; waiting until its last checkpoint is in {url}");
                self.log(Severity::Info, text);
            }
        }
    }

    /// A spare that comes while an attempt runs can hold copies long before it may take an inventory.
    pub(super) fn offer_disk(&mut self) {
        if self.state.inventory.is_some() && self.inventory_for.is_none() && self.hello.ledger.open {
            self.actions.push(Action::OfferDisk);
        }
    }

    pub(super) fn take_up(&mut self, disk_task: Option<Arc<DiskTask>>) {
        let may_restore = self.work != Work::Attempt && !self.hello.ledger.open && !self.state.leaving;
        let disk_task = disk_task.filter(|disk_task| may_restore || matches!(**disk_task, DiskTask::Copy(_)));
        if disk_task != self.disk_task {
            self.disk_task = disk_task.clone();
            self.actions.push(Action::DiskTask(disk_task));
        }
    }

    /// Copies go on without a coordinator. A restore does not, as the job may go on without us.
    pub(super) fn end_restore(&mut self) {
        self.take_up(self.disk_task.clone().filter(|disk_task| matches!(**disk_task, DiskTask::Copy(_))));
    }

    pub(super) fn cannot_keep_checkpoints(&mut self, failure: Failure) {
        // Nobody is to wait for an inventory that will not come.
        for inventory in self.state.inventory.iter_mut().map(Arc::make_mut) {
            inventory.for_attempt = self.inventory_for;
            inventory.snapshot_trouble = Some(failure.summary.clone());
        }
        if self.work != Work::Attempt && self.state.stage != Stage::Finished && self.state.unfit.is_none() {
            self.cannot_start(failure);
        }
    }

    /// Its files are then its successor's.
    pub fn is_superseded(&self) -> bool {
        self.leaving.is_superseded()
    }

    /// The job cannot have gone on without this machine's attempt before then.
    pub fn in_contact_until(&self) -> Option<Instant> {
        let is_current =
            self.hello.ledger.open_attempt() == self.state.attempt && !self.leaving.is_superseded();
        is_current.then(|| self.heard + 3 * limits::heartbeat_interval(self.hello.lost_after))
    }

    /// Whether others may need files from this machine before it exits.
    pub(super) fn has_folder(&self) -> bool {
        self.state.inventory.as_ref().is_some_and(|inventory| inventory.folder.is_some())
    }
}
