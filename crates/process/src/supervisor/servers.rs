//! Holds DGL's trainers back until every server listens. The hook's end is in _adapters/dgl.py.

use super::hook::News;
use super::{Event, Supervisor};

impl Supervisor {
    pub(super) fn hear_of_servers(&mut self, tag: u64, news: &News) {
        if *news != News::Serves {
            return;
        }
        let servers = self.children.iter().filter(|child| child.port.is_some()).count();
        let is_ours = self.children.iter().any(|child| child.tag == tag);
        let Some(attempt) = self.attempt_mut().filter(|_| is_ours) else { return };
        if attempt.serving.insert(tag) && attempt.serving.len() == servers {
            self.tell(Event::Serves);
        }
    }

    /// Without the file, the trainers go on by themselves after a while.
    pub fn release_clients(&self) {
        let file = self.folder().join("all-serve");
        tokio::task::spawn_blocking(|| std::fs::File::create(file));
    }
}
