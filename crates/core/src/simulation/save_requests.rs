//! A model of ranks that save on a call.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use paceline_model::saving::{Answer, Decision, Purpose, Reply, SaveRequest, SaveTimes};

use super::state::{Listener, TRAINERS};
use super::{Happening, World, seconds};
use crate::lifecycle::Event;

const STEP: Duration = Duration::from_millis(100);
/// How long a rank waits for a decision.
const PATIENCE: Duration = seconds(5);

/// What the ranks' own store has recorded of each call: the first word that any of them was given.
pub(super) type Verdicts = BTreeMap<(SocketAddr, u32), Option<u64>>;

impl World {
    fn listener(&mut self, pod: usize) -> Option<&mut Listener> {
        self.pods[pod]
            .processes
            .as_mut()
            .filter(|it| it.training && !it.asked_to_stop)
            .map(|it| &mut it.listener)
    }

    pub(super) fn call(&mut self, pod: usize, call: SaveRequest) {
        let (now, is_full) = (self.now, self.pods[pod].trouble.is_short_of_room);
        let Some(processes) = self.pods[pod].processes.as_mut() else { return };
        let (listener, world) = (&mut processes.listener, processes.assignment.world_size);
        if listener.last.replace(call.id) != Some(call.id) {
            assert_eq!(
                listener.open, None,
                "invariant 10: a call takes the place of one that a rank may yet save on"
            );
            let next = (now - processes.since).div_duration_f64(STEP) as u64 + 1;
            let reply = if is_full && call.purpose == Purpose::Routine {
                Reply::NoRoom
            } else {
                (listener.waits, listener.open) = (Some((call.id, next)), Some(call.id));
                self.schedule(pod, PATIENCE, Happening::Impatient(call.id));
                Reply::Ready { next, ranks: TRAINERS, world }
            };
            let answered = Event::Answered(Answer { call: call.id, reply });
            self.schedule(pod, Duration::ZERO, Happening::Arrives(answered.into()));
        }
        match call.decision {
            Decision::Pending => {}
            Decision::At(boundary) => self.decide(pod, call.id, Some(boundary)),
            Decision::Over => self.decide(pod, call.id, None),
        }
    }

    pub(super) fn decide(&mut self, pod: usize, call: u32, word: Option<u64>) {
        let Some((_, next)) = self.listener(pod).and_then(|it| it.waits.take_if(|(id, _)| *id == call))
        else {
            return;
        };
        let processes = self.pods[pod].processes.as_ref().unwrap();
        let store = processes.assignment.store;
        let boundary = *self.verdicts.entry((store, call)).or_insert(word);
        assert!(
            boundary.is_none_or(|it| it >= next),
            "invariant 10: a rank is to save at a step that it has passed"
        );
        let is_stuck = self.pods_in(store).any(|(_, member)| member.stuck_since.is_some());
        let took = self.setup.save_time.unwrap();
        match boundary {
            Some(_) if is_stuck => {}
            Some(boundary) => {
                // Those of the disks' model come by themselves, so the next of them passes for this one.
                let step = self.storage.latest_step().map_or(boundary, |step| step + 1);
                self.schedule(pod, STEP + took, Happening::Settled(call, Reply::Saved { step, took }))
            }
            None => self.schedule(pod, STEP, Happening::Settled(call, Reply::Declined)),
        }
    }

    pub(super) fn settle(&mut self, pod: usize, call: u32, reply: Reply) {
        let now = self.now;
        let Some(listener) = self.listener(pod).filter(|it| it.open == Some(call)) else { return };
        listener.open = None;
        if let Reply::Saved { step, took } = reply {
            listener.saved = Some((now, took));
            self.pods[pod].saved_steps.push(step);
        }
        self.handle(pod, Event::Answered(Answer { call, reply }));
    }

    pub(super) fn save_times(&self, pod: usize) -> Option<SaveTimes> {
        let processes = self.pods[pod].processes.as_ref().filter(|_| self.setup.save_time.is_some())?;
        let (at, took) = processes.listener.saved.unwrap_or((processes.since, STEP));
        Some(SaveTimes {
            took,
            is_measured: processes.listener.saved.is_some(),
            unsaved_for: self.now - at,
            covered_permille: 0,
        })
    }
}
