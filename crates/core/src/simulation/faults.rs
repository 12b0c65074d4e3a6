//! What can be done to a job from outside.

use std::time::Duration;

use paceline_model::{Failure, FailureKind};

use super::{Happening, World};
use crate::lifecycle::Event;

impl World {
    pub(super) fn kill(&mut self, pod: usize) {
        if self.pods[pod].is_alive() {
            self.end_pod(pod, 137, true);
        }
    }

    /// The node goes dark, and no connection closes.
    pub(super) fn power_off(&mut self, pod: usize) {
        if self.pods[pod].is_alive() {
            self.end_pod(pod, 137, false);
        }
    }

    pub(super) fn sigterm(&mut self, pod: usize) {
        self.signal(pod, Event::Terminate { signal: 15, name: "SIGTERM" });
    }

    pub(super) fn signal(&mut self, pod: usize, event: Event) {
        self.schedule(pod, Duration::ZERO, Happening::Arrives(event.into()));
    }

    /// Stops the agent, with any coordinator in it. Its trainers run on.
    pub(super) fn freeze(&mut self, pod: usize, frozen: bool) {
        self.pods[pod].frozen = frozen && self.pods[pod].is_alive();
        self.taint_links(|link| link.pod == pod);
        if let Some(site) = self.sites.iter().position(|site| site.host == Some(pod)) {
            self.freeze_coordinator(site, frozen);
        }
    }

    pub(super) fn freeze_coordinator(&mut self, site: usize, frozen: bool) {
        self.sites[site].frozen = frozen && self.sites[site].core.is_some();
        self.taint_links(|link| link.site == site);
    }

    pub(super) fn partition(&mut self, pod: usize, cut_off: bool) {
        self.pods[pod].cut_off = cut_off;
        self.taint_links(|link| link.pod == pod);
        if let Some(site) = self.sites.iter().position(|site| site.host == Some(pod)) {
            self.partition_coordinator(site, cut_off);
        }
    }

    pub(super) fn partition_coordinator(&mut self, site: usize, cut_off: bool) {
        self.sites[site].cut_off = cut_off;
        self.taint_links(|link| link.site == site);
    }

    pub(super) fn kill_coordinator(&mut self, reset: bool) {
        self.end_coordinator(self.sites.len() - 1, reset);
    }

    /// A proxy or a firewall drops the pod's connection.
    pub(super) fn reset_connection(&mut self, pod: usize) {
        if self.pods[pod].link.is_some() && !self.pods[pod].frozen {
            self.taint_links(|link| link.pod == pod);
            self.lose_link(pod, "the connection was lost");
        }
    }

    /// Its next check fails.
    pub(super) fn break_machine(&mut self, pod: usize) {
        self.pods[pod].defect = Some(Failure::new(FailureKind::Exited, None, "a GPU is gone"));
    }

    /// It cannot write the attempt's files.
    pub(super) fn fill_disk(&mut self, pod: usize) {
        self.end_trainers_with(pod, Failure::new(FailureKind::Check, None, "the disk is full"), Event::Unfit);
    }

    /// Its processes outlast their next SIGKILL by this long.
    pub(super) fn resist_sigkill(&mut self, pod: usize, lasts: Duration) {
        self.pods[pod].processes.iter_mut().for_each(|processes| processes.resists = Some(lasts));
    }

    pub(super) fn get_stuck(&mut self, pod: usize) {
        if let Some(processes) = self.pods[pod].processes.as_mut().filter(|processes| processes.training) {
            processes.stuck_since.get_or_insert(self.now);
        }
    }
}
