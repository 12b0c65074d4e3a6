//! The history must invent no success, and a cause must name the node that it happened on. Each pod has its own node.

use paceline_model::{Failure, FailureKind, Record, RunState};

use super::World;

impl World {
    pub(super) fn keep(&mut self, record: Record) {
        if record.phase == RunState::Succeeded {
            let has_succeeded =
                |pod: &super::Pod| pod.agent.state().succeeded || pod.ledger().has_succeeded();
            assert!(self.pods.iter().any(has_succeeded), "the history has a success that no pod had");
        }
        let merged = self.history.remove(&record.run).into_iter().fold(record, Record::after);
        self.history.insert(merged.run.clone(), merged);
    }

    pub(super) fn check_node(&self, cause: &Failure) {
        use FailureKind::*;
        let Some(node) = &cause.node else {
            let is_of_a_process = matches!(cause.kind, Killed | Exited | Exception);
            return assert!(!is_of_a_process, "{cause:?} names no node");
        };
        let pod = self.pods.iter().find(|pod| pod.agent.hello().node.as_ref() == Some(node)).unwrap();
        assert!(
            pod.id().is_none_or(|id| Some(id) == cause.machine),
            "{cause:?} names another machine's node"
        );
        let has_started = pod.starts.iter().any(|(_, assignment)| Some(assignment.attempt) == cause.attempt);
        assert!(
            has_started || !matches!(cause.kind, Killed | Exited | Exception),
            "{cause:?} names a newcomer's node"
        );
    }
}
