//! A model of what the hook sees: steps, timings and collectives.

use std::time::Instant;

use paceline_model::{Collective, Group, Presence, Stack, Steps, Timing, Training};

use super::state::{Processes, TRAINERS};
use super::{World, seconds};

impl World {
    fn stuck_since(&self, processes: &Processes) -> Option<Instant> {
        self.pods_in(processes.assignment.store).filter_map(|(_, member)| member.stuck_since).min()
    }

    /// An attempt makes its first step a second after its start.
    pub(super) fn training(&self, id: usize) -> Training {
        let (pod, trouble) = (&self.pods[id], &self.pods[id].trouble);
        let Some((processes, time)) = pod.processes.as_ref().zip(self.setup.step_time) else {
            return Training::default();
        };
        let until = self.stuck_since(processes).unwrap_or(self.now);
        let Some(worked) = until.checked_duration_since(processes.since + seconds(1)) else {
            return Training { expects_steps: true, ..Training::default() };
        };
        let made = worked.div_duration_f64(time) as u32;
        let latest_ago = self.now - until + worked.saturating_sub(time * made);
        let timing = |local| {
            let [late, data, cpu_wait] =
                [trouble.late, trouble.data, trouble.cpu_wait].map(|it| it * u32::from(local == 0));
            let (median, spread) = (time.mul_f64(0.8) + late, time / 100);
            let (rank, is_on_gpu) = (processes.assignment.first_rank + local, self.setup.has_gpus);
            Timing {
                rank,
                lower_quartile: median - spread,
                median,
                upper_quartile: median + spread,
                data,
                cpu_wait,
                between_steps: late * u32::from(trouble.is_logging),
                page_faults: trouble.page_faults * u32::from(local == 0),
                writes: false,
                is_on_gpu,
                is_timed_on_gpu: false,
            }
        };
        let first = trouble.first_step.unwrap_or(1);
        let (latest, time) = (u64::from(made) + first, Some(time));
        Training {
            expects_steps: true,
            steps: Some(Steps {
                first,
                first_after: seconds(1),
                latest,
                latest_ago,
                total: Some(1 << 20),
                time,
                ..Steps::default()
            }),
            idle_for: Some(latest_ago),
            bad_loss_step: trouble.bad_loss_step,
            timings: (0..TRAINERS).map(timing).collect(),
            ..Training::default()
        }
    }

    /// Of the pod's first rank alone.
    pub(super) fn stacks(&self, id: usize) -> Vec<Stack> {
        let (pod, trouble) = (&self.pods[id], &self.pods[id].trouble);
        let Some(processes) = &pod.processes else { return Vec::new() };
        let is_stuck = processes.stuck_since.is_some();
        let frame =
            if is_stuck { "train.py:7 in load" } else { "/lib/python3/torch/distributed/c10d.py:1 in wait" };
        let rank = pod.id().unwrap_or(0) * TRAINERS;
        let stack = Stack { role: "trainer".into(), rank, frames: vec![frame.into()], ..Stack::default() };
        if self.pods.iter().any(|pod| pod.trouble.is_held_at_exit) {
            let frames = vec![frame.into(), "/lib/python3/threading.py:1 in _shutdown".into()];
            let held = Stack { frames, activity: trouble.activity, is_idle: !trouble.is_working, ..stack };
            return Vec::from_iter(trouble.is_held_at_exit.then_some(held));
        }
        if self.setup.step_time.is_none() || self.stuck_since(processes).is_none() {
            return vec![stack];
        }
        let name = if is_stuck { trouble.collective } else { Some("all_reduce") };
        let open = Vec::from_iter(name.map(|name| Collective {
            number: 9,
            name: name.into(),
            size: "8 Float".into(),
            is_unusual: is_stuck,
        }));
        let (size, entered, is_gloo) =
            (processes.assignment.machines, 8 + open.len() as u64, !self.setup.has_gpus);
        vec![Stack {
            presence: Presence::Answered,
            activity: trouble.activity,
            is_idle: is_stuck && !trouble.is_working,
            is_quiet: !trouble.is_transferring,
            groups: vec![Group {
                id: 1,
                size,
                entered,
                is_recorded: true,
                is_gloo,
                is_plain: true,
                is_exchanging: false,
                open,
            }],
            ..stack
        }]
    }
}
