//! The last checkpoint from before a bad loss, which no rotation of ours may remove.
//!
//! The hook looks at the weights in each save of Trainer or Lightning, and reports weights that are not finite as a bad
//! loss. So every save at an earlier step is finite, however late the script logs its loss.

use paceline_model::checkpoint::SaveId;
use paceline_model::{Span, text};

use super::catalog::{Catalog, Entry, inventories};
use crate::coordinator::machines::Machines;
use crate::coordinator::state::JobState;

#[derive(Default)]
pub(super) struct Pin {
    pub id: Option<SaveId>,
    /// A listing of the bucket shows only its newest checkpoints.
    is_uploaded: bool,
}

fn before_bad_loss(job: &JobState, catalog: &Catalog, span: &Span) -> Option<SaveId> {
    let (first, bad) = span.first_step.zip(span.bad_loss_step)?;
    // Otherwise the attempt resumed from weights that were not finite, and says nothing of the saves before those.
    if bad < first {
        return None;
    }
    let attempt = (job.ledger.checkpoints.generation, span.attempt);
    let is_before = |(id, entry): &(SaveId, &Entry)| {
        let saved_in = (id.generation, id.attempt);
        saved_in <= attempt && (1..if saved_in == attempt { bad } else { first }).contains(&entry.step)
    };
    let mut earlier = catalog.complete().filter(is_before);
    earlier.find(|(_, entry)| entry.is_ready_to_copy() || entry.is_in_bucket()).map(|(id, _)| id)
}

impl Pin {
    /// The disks remember the pin for another coordinator, and for a rerun.
    pub(super) fn review(&mut self, job: &JobState, machines: &Machines, catalog: &Catalog, spans: &[Span]) {
        let found = spans.iter().filter_map(|span| before_bad_loss(job, catalog, span));
        let remembered = inventories(machines).filter_map(|(.., its)| its.pinned);
        let id = found.chain(remembered).chain(self.id).max();
        self.is_uploaded &= id == self.id;
        self.id = id;
        self.is_uploaded |= self.entry(catalog).is_some_and(Entry::is_in_bucket);
    }

    pub(super) fn entry<'a>(&self, catalog: &'a Catalog) -> Option<&'a Entry> {
        catalog.entries.get(&self.id?)
    }

    pub(super) fn to_upload(&self, catalog: &Catalog) -> Option<SaveId> {
        self.id.filter(|_| !self.is_uploaded && self.entry(catalog).is_some_and(Entry::is_ready_to_copy))
    }

    /// For the summary of a run that had a bad loss.
    pub(super) fn remark(&self, job: &JobState, catalog: &Catalog) -> Option<String> {
        let (id, entry) = (self.id?, self.entry(catalog));
        let place = match job.checkpoint_url().filter(|_| self.is_uploaded) {
            Some(url) => format!("{}/{id}/", url.trim_end_matches('/')),
            None => {
                let mut machines = Vec::from_iter(catalog.disks_with(entry?).map(|disk| disk.manager));
                machines.sort_unstable();
                machines.dedup();
                machines.first()?;
                let machines = text::numbered("machine", &machines, machines.len());
                format!(".paceline/held/{id}/ of --checkpoint-dir, on {machines}")
            }
        };
        let step = entry.map(|entry| format!(", of step {},", entry.step)).unwrap_or_default();
        Some(format!("the last checkpoint from before the bad loss{step} is kept in {place}"))
    }
}
