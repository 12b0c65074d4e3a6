//! Generated programs on simulated time, each killed at every file operation of a save in turn.

use std::collections::BTreeMap;

use paceline_model::trainers::End;

use super::*;
use crate::checkpoint::Operation;

const MILLI: u64 = SECOND / 1000;
const STEPS_A_SAVE: u64 = 10;

#[derive(Clone, Debug)]
enum Event {
    /// Gives it this size. `whole` is the step that it then holds.
    Write {
        name: String,
        size: u64,
        whole: Option<u64>,
        stays_open: bool,
    },
    Folder(String),
    Remove(String),
    Step(u64),
    /// The save of that step has returned.
    Saved(u64),
}

#[derive(Debug)]
struct Program {
    /// With `#` for the step.
    names: Vec<(String, u64)>,
    step_time: u64,
    gap: u64,
    write_time: u64,
    renames: bool,
    rotates: bool,
    counts_steps: bool,
    extras: [bool; 5],
}

impl Program {
    fn new(rng: &mut fastrand::Rng) -> Self {
        let layouts: [&[&str]; 8] = [
            &["state.bin"],
            &["model.npz", "optimizer.npz"],
            &["state.json", "weights.h5", "rng"],
            &["rank0.bin", "rank1.bin"],
            &["ckpt-#.pkl"],
            &["ckpt-#/model", "ckpt-#/optimizer"],
            &["run1/step#.index", "run1/step#.data-00000-of-00001", "run1/newest"],
            &["#/rank0.bin", "#/rank1.bin"],
        ];
        let names = rng.choice(layouts).unwrap().iter();
        let size = rng.choice([3000, 1 << 20, 1 << 30]).unwrap();
        let step_time = rng.choice([30, 100, 2000]).unwrap() * MILLI;
        Self {
            names: names
                .map(|it| {
                    (
                        it.to_string(),
                        if it.ends_with("newest") || it.contains('.') && it.len() == 10 {
                            40
                        } else {
                            size * rng.u64(1..3)
                        },
                    )
                })
                .collect(),
            step_time,
            gap: rng.choice([0, step_time / 2, 2 * step_time]).unwrap(),
            write_time: rng.choice([0, step_time / 3]).unwrap(),
            renames: rng.u8(..4) == 0,
            rotates: rng.bool(),
            counts_steps: rng.bool(),
            extras: std::array::from_fn(|_| rng.u8(..4) == 0),
        }
    }

    fn events(&self, saves: u64) -> Vec<(u64, Event)> {
        let (mut now, mut events) = (SECOND, Vec::new());
        let write =
            |name: &str, size, whole, stays_open| Event::Write { name: name.into(), size, whole, stays_open };
        let [has_log, has_open_log, has_metrics, has_settings, has_best] = self.extras;
        events.extend(has_settings.then(|| (now, write("config.yaml", 200, None, false))));
        for step in 1..=saves * STEPS_A_SAVE {
            now += self.step_time;
            events.push((now, Event::Step(step)));
            events.extend(has_log.then(|| (now, write("progress.txt", 20 * step, None, false))));
            events.extend(has_open_log.then(|| (now, write("output", 30 * step, None, true))));
            events.extend(has_metrics.then(|| (now, write("metrics.json", 90 + step % 3, None, false))));
            if step % STEPS_A_SAVE != 0 {
                continue;
            }
            let name_at = |name: &str, step: u64| name.replace('#', &step.to_string());
            if let Some((folder, _)) = self.names[0].0.rsplit_once('/').filter(|it| it.0.contains('#')) {
                events.push((now, Event::Folder(name_at(folder, step) + "/")));
            }
            for (name, size) in &self.names {
                for written in [0, size / 2, size - size / 100 - 30].into_iter().filter(|_| !self.renames) {
                    events.push((now, write(&name_at(name, step), written, None, true)));
                    now += self.write_time + 1000;
                }
                events.push((now, write(&name_at(name, step), *size, Some(step), false)));
                now += self.gap + 1000;
            }
            events.push((now - self.gap, Event::Saved(step)));
            events.extend(
                (has_best && step <= 20).then(|| (now, write("best.bin", self.names[0].1, None, false))),
            );
            let old = self.names.iter().filter(|(name, _)| name.contains('#') && self.rotates);
            events.extend(old.map(|(name, _)| (now, Event::Remove(name_at(name, step - STEPS_A_SAVE)))));
        }
        events
    }

    /// As a script does that trusts the newest name. `None` if that is torn or mixed.
    fn resume(&self, disk: &Folder) -> Option<u64> {
        let is_there = |step: &u64| {
            self.names.iter().any(|(name, _)| {
                let own = name.replace('#', &step.to_string());
                let folder = own
                    .rsplit_once('/')
                    .filter(|it| name.starts_with("ckpt-#/") || it.0.parse::<u64>().is_ok());
                name.contains('#')
                    && disk.keys().any(|it| {
                        *it == own || folder.is_some_and(|own| it.starts_with(&format!("{}/", own.0)))
                    })
            })
        };
        let newest = (1..100).rfind(is_there).unwrap_or(0).to_string();
        let steps =
            Vec::from_iter(self.names.iter().map(|(name, _)| disk.get(&name.replace('#', &newest))?.1));
        steps.iter().all(|it| *it == steps[0]).then_some(steps[0])?
    }
}

/// Each file with the step that it holds, if it is whole.
type Folder = BTreeMap<String, (File, Option<u64>)>;

#[derive(Clone, Default)]
struct World {
    disk: Folder,
    open: BTreeMap<String, u32>,
    pace: Option<Pace>,
    watch: Watch,
    /// As it is on the disk.
    record: Watch,
    versions: BTreeMap<(String, File), Option<u64>>,
    /// What each checkpoint has.
    checkpoints: Vec<Folder>,
    next_look: u64,
}

impl World {
    fn files(&self) -> Files {
        self.disk.iter().map(|(name, it)| (name.clone(), it.0)).collect()
    }

    fn apply(&mut self, now: u64, event: Event, program: &Program) {
        // As on ext4, dates go by the kernel's ticks.
        let date = now - now % (4 * MILLI) + 1;
        match event {
            Event::Write { name, size, whole, stays_open } => {
                self.disk.retain(|it, _| !(it.ends_with('/') && name.starts_with(it)));
                _ = if stays_open { self.open.insert(name.clone(), 7) } else { self.open.remove(&name) };
                self.disk.insert(name, (File { size, date }, whole));
            }
            Event::Folder(name) => _ = self.disk.insert(name, (File { size: 0, date }, None)),
            Event::Remove(name) => _ = self.disk.remove(&name),
            Event::Step(step) if program.counts_steps => {
                self.pace = Some(Pace { step, at: now, each: program.step_time })
            }
            Event::Step(_) | Event::Saved(_) => {}
        }
    }

    fn note(&mut self, state: Option<State>) {
        let content = |(name, file): (String, File)| {
            let kept = self.versions.get(&(name.clone(), file)).copied();
            let step = kept.or(self.disk.get(&name).filter(|it| it.0 == file).map(|it| it.1));
            (name, (file, step.flatten()))
        };
        let state = state.map(|it| it.all.into_iter().map(content).collect());
        self.checkpoints.extend(state);
    }

    fn look_until(&mut self, until: u64) {
        while self.next_look < until {
            let (now, files, writers) = (self.next_look, self.files(), self.open.clone());
            let state = self.watch.look(Look { now, files, writers, pace: self.pace, ..Look::default() });
            let had_draft = self.watch.draft().is_some();
            let state = state.or_else(|| self.watch.decide(now));
            let is_new = state.is_some() || (self.watch.draft().is_some() && !had_draft);
            if is_new {
                self.record = self.watch.clone();
            }
            self.note(state);
            for Version { name, file, .. } in is_new.then(|| self.watch.versions()).into_iter().flatten() {
                let own = self.disk.get(&name).filter(|it| it.0 == file);
                self.versions.extend(own.map(|it| ((name, file), it.1)));
            }
            self.next_look += MILLI * if self.watch.is_busy(now) { 11 } else { 53 };
        }
    }

    /// `is_seen`: the agent outlives the kill. Otherwise the next has its record.
    fn kill_and_restore(&mut self, now: u64, is_seen: bool) {
        let files = self.files();
        if is_seen {
            let state = self.watch.last_look(files.clone(), now);
            self.note(state);
        } else {
            let job = self.watch.job;
            self.watch = serde_json::from_value(serde_json::json!(self.record)).unwrap();
            self.watch.job = job;
            let state = self.watch.catch_up(&files, u64::MAX, now + 30 * SECOND);
            self.note(state);
        }
        let state = self.watch.end(End::Killed, now);
        self.note(state);
        let undo = Undo { files: &files, abandoned: None, step: 0, heading: String::new() };
        let mut staged = Vec::new();
        let earlier = |name: &str, file| {
            staged.push((file, *self.versions.get(&(name.into(), file))?));
            Some((staged.len() - 1).to_string().into())
        };
        for operation in
            self.watch.undo(&undo, &self.watch.later(&undo), earlier, |_| false).unwrap_or_default()
        {
            match operation {
                Operation::SetAside { path, .. } => {
                    self.disk.retain(|it, _| !std::path::Path::new(it).starts_with(&path))
                }
                Operation::PutBack { held, path, .. } => {
                    let number: usize = held.to_str().unwrap().parse().unwrap();
                    self.disk.insert(path.to_str().unwrap().into(), staged[number]);
                }
                other => panic!("{other:?}"),
            }
        }
    }
}

fn kill_at_each_operation(seed: u64) -> Result<(), String> {
    let mut rng = fastrand::Rng::with_seed(seed);
    let (program, saves) = (Program::new(&mut rng), rng.u64(2..6));
    let mut world = World { next_look: rng.u64(..100 * MILLI), ..World::default() };
    world.watch.job.ranks = 2;
    let (events, mut saved) = (program.events(saves + 1), (0, 0));
    for (place, (now, event)) in events.iter().cloned().enumerate() {
        world.look_until(now);
        if let Event::Saved(step) = event {
            saved = (step, now);
        }
        world.apply(now, event.clone(), &program);
        let next = events.get(place + 1).map_or(now, |it| it.0);
        if saved.0 + STEPS_A_SAVE < saves * STEPS_A_SAVE
            || now < saved.1 + 200 * MILLI && saved.0 == STEPS_A_SAVE
        {
            continue;
        }
        let (mut killed, at) = (world.clone(), rng.u64(now..=next.max(now)));
        killed.look_until(at);
        let (before, is_seen) = (killed.disk.clone(), rng.bool());
        killed.kill_and_restore(at, is_seen);
        let about = |what: String| {
            format!(
                "seed {seed}: {what}, after {event:?} and {} ms, seen: {is_seen}\n{program:?}",
                (at - now) / MILLI
            )
        };
        let resumed = program.resume(&killed.disk);
        if resumed < Some(saved.0) {
            return Err(about(format!("it resumes from {resumed:?}, and not from {}", saved.0)));
        }
        let others = ["progress.txt", "output", "metrics.json", "config.yaml"];
        if let Some(name) = others.into_iter().find(|it| before.get(*it) != killed.disk.get(*it)) {
            return Err(about(format!("{name} was reverted")));
        }
        // A machine with a new disk has only that.
        let fetched = killed.checkpoints.last().and_then(|it| program.resume(it));
        if fetched.is_none_or(|it| it + STEPS_A_SAVE < saved.0) && saved.0 > STEPS_A_SAVE {
            return Err(about(format!("the last snapshot has {fetched:?}")));
        }
    }
    Ok(())
}

#[test]
fn a_kill_at_any_moment_leaves_the_last_whole_checkpoint_and_every_other_file() {
    let seeds = std::env::var("PACELINE_TEST_SEEDS").map_or(30, |it| it.parse().unwrap());
    let faults = Vec::from_iter((0..seeds).filter_map(|seed| kill_at_each_operation(seed).err()));
    assert!(faults.is_empty(), "{} of {seeds}:\n{}", faults.len(), faults[..faults.len().min(8)].join("\n"));
}
