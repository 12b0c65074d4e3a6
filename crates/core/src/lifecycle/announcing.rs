//! Which agent tells people of an event, so that they hear of it once.

use paceline_model::{Announcement, Assignment, Failure, Topic, Verdict, text};

use super::{Action, Hosting, Lifecycle};

impl Lifecycle {
    pub(super) fn announce(&mut self, topic: Topic, text: String, cause: Option<&Failure>) {
        let (ledger, cause) = (&self.hello.ledger, cause.cloned().map(Box::new));
        let (run, attempt) = (ledger.run, ledger.attempt());
        self.actions.push(Action::Announce(Announcement { topic, text, run, attempt, cause }));
    }

    /// One agent starts each attempt in slot 0, whoever has come and gone.
    pub(super) fn announce_start(&mut self, assignment: &Assignment) {
        let (ledger, attempt) = (&self.hello.ledger, assignment.attempt);
        let Some(cause) = ledger.failures.last().filter(|_| assignment.slot == 0 && attempt > 0).cloned()
        else {
            return;
        };
        let is_left_out = |machine| {
            let streak = ledger.streaks.iter().find(|streak| streak.machine == machine);
            streak.is_some_and(|it| Some(it.count) == self.hello.policy.set_aside_after)
                && !ledger.members.has(machine)
        };
        if let Some(machine) = cause.machine.filter(|machine| is_left_out(*machine)) {
            let node = text::on_node(cause.node.as_deref());
            let text = format!("setting aside machine {machine}, as it keeps failing{node}");
            self.announce(Topic::SetAside, text, Some(&cause));
        }
        let text = format!("restarting as attempt {attempt}, after: {}", cause.headline());
        self.announce(Topic::Restart, text, Some(&cause));
    }

    pub(super) fn announce_end(&mut self, verdict: &Verdict) {
        // With no coordinator to choose, it falls to the first machine that is not its host.
        let first = u32::from(self.rules.hosting == Hosting::Leader);
        if !self.announces_verdict.unwrap_or(self.hello.machine == Some(first)) {
            return;
        }
        let (topic, text) = verdict.announced();
        self.announce(topic, text, verdict.cause.as_ref());
    }
}
