//! The planner, on a disk in memory.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use paceline_model::checkpoint::{Restore, Review, SaveId, Unreadable};
use serde_json::{Value, json};

use super::*;

/// Files with their dates and texts. A folder is there while it has a file.
#[derive(Default)]
pub(crate) struct Memory {
    files: BTreeMap<PathBuf, (u64, String)>,
    now: u64,
}

impl Memory {
    pub(crate) fn write(&mut self, path: impl Into<PathBuf>, text: &str) -> u64 {
        self.now += 1;
        self.files.insert(path.into(), (self.now, text.into()));
        self.now
    }

    pub(crate) fn text(&self, path: impl AsRef<Path>) -> &str {
        self.files.get(path.as_ref()).map_or("", |(_, text)| text)
    }

    pub(crate) fn remove(&mut self, path: &Path) {
        self.files.retain(|it, _| !it.starts_with(path));
    }

    fn within<'a>(&'a self, path: &'a Path) -> impl Iterator<Item = (&'a PathBuf, &'a (u64, String))> {
        self.files.range(path.to_owned()..).take_while(move |(it, _)| it.starts_with(path))
    }

    pub(crate) fn apply(&mut self, operations: &[Operation]) {
        for operation in operations {
            match operation {
                Operation::SetAside { path, .. } | Operation::Discard(path) => self.remove(path),
                Operation::PutBack { held, path, .. } => {
                    let file = self.files.remove(held).unwrap();
                    self.files.insert(path.clone(), file);
                }
                Operation::Repoint { path, text, .. } => {
                    self.remove(path);
                    text.iter().for_each(|text| _ = self.write(path, text));
                }
                Operation::Keep { .. } => {}
            }
        }
    }
}

impl Disk for Memory {
    fn date_and_size(&self, path: &Path) -> Option<(u64, u64)> {
        self.within(path).next().map(|(_, (date, text))| (*date, text.len() as u64))
    }

    fn names(&self, folder: &Path) -> Vec<String> {
        let name = |path: &Path| Some(path.strip_prefix(folder).ok()?.iter().next()?.to_str()?.to_owned());
        let mut names = Vec::from_iter(self.within(folder).filter_map(|(path, _)| name(path)));
        names.dedup();
        names
    }

    fn was_read(&self, path: &Path) -> bool {
        self.has(path)
    }

    fn read(&self, path: &Path, _: u64, _: u64) -> Vec<u8> {
        self.text(path).into()
    }
}

/// A script, as the hook would tell of it.
#[derive(Default)]
struct Script {
    journal: Journal,
    disk: Memory,
    first: SaveId,
    step: u64,
    rank: u32,
    calls: u64,
    has_folder: bool,
}

impl Script {
    fn say(&mut self, mut entry: Value) {
        (entry["count"], entry["step"], entry["at"]) = (json!(self.step), json!(self.step), json!(0));
        self.journal.add(self.first, self.rank, serde_json::from_value(entry).unwrap());
    }

    fn begin(&mut self, path: &str, mut facts: Value) -> u64 {
        self.calls += 1;
        facts["was"] = json!(self.disk.date(path.as_ref()));
        (facts["is"], facts["call"], facts["path"]) = (json!("begins"), json!(self.calls), json!(path));
        self.say(facts);
        self.calls
    }

    fn end(&mut self, call: u64, has_raised: bool, date: Option<u64>) {
        self.say(json!({"is": "ends", "call": call, "has_raised": has_raised, "date": date}));
    }

    /// A folder in its path is new.
    fn save(&mut self, paths: &str) -> &mut Self {
        for path in paths.split(' ') {
            let call = self.begin(path, json!({"draft": "gone", "made": path.matches('/').count()}));
            let date = self.disk.write(path, &self.step.to_string());
            self.end(call, false, Some(date));
        }
        self
    }

    fn cut_off(&mut self, path: &str) -> &mut Self {
        self.begin(path, json!({"draft": ".paceline-draft", "made": path.matches('/').count()}));
        self.disk.write(Path::new(path).with_file_name(".paceline-draft"), "torn");
        self
    }

    fn fail(&mut self, path: &str) -> &mut Self {
        let call = self.begin(path, json!({"draft": "gone"}));
        let date = self.disk.write(path, "hollow");
        self.end(call, true, Some(date));
        self
    }

    fn train_to(&mut self, step: u64) -> &mut Self {
        self.say(json!({"is": "passes"}));
        self.step = step;
        self
    }

    /// The coordinator chooses the save of that step.
    fn restart(&mut self, choice: u64) -> &mut Self {
        let choice =
            self.journal.saves.iter().rfind(|(_, it)| it.step == choice).map(|(id, it)| (*id, it.step));
        self.first.attempt += 1;
        let restore = Restore { choice, before: self.first, ..Restore::default() };
        let occasion = Occasion { restore: Some(&restore), has_folder: self.has_folder };
        let operations = self.journal.repair(occasion, &self.disk);
        self.disk.apply(&operations);
        self
    }

    /// Each is `PATH=RESTORED,RESTORED`.
    fn load(&mut self, files: &str) -> &mut Self {
        let files = files.split(' ').filter_map(|it| it.split_once('='));
        let files =
            BTreeMap::from_iter(files.map(|(path, what)| (path, Vec::from_iter(what.split_terminator(',')))));
        self.say(json!({"is": "loads", "files": files}));
        self
    }

    fn miss(&mut self, path: &str) -> &mut Self {
        self.journal.weigh_failed_loads(Some(Unreadable::new(path.as_ref(), true)), &self.disk);
        self
    }

    fn review(&mut self) -> Findings {
        let process = Review { rank: self.rank, has_loaded: true, ..Review::default() };
        self.journal.review(Start { first: self.first, process, ..Start::default() }, &self.disk)
    }

    fn files(&self) -> String {
        Vec::from_iter(self.disk.files.keys().map(|it| it.display().to_string())).join(" ")
    }
}

fn at_10() -> Script {
    Script { step: 10, ..Script::default() }
}

#[test]
fn a_failed_write_costs_no_other_file() {
    let mut script = at_10();
    script.save("last.pt model.pt").fail("predictions.pt").restart(10);
    assert_eq!(script.files(), "last.pt model.pt");
    let mut script = at_10();
    script
        .save("ckpt-10.pt")
        .fail("whole-10.pt")
        .train_to(20)
        .save("ckpt-20.pt")
        .cut_off("best.pt")
        .restart(10);
    assert_eq!(script.files(), "ckpt-10.pt ckpt-20.pt whole-10.pt");
}

#[test]
fn a_short_save_goes_only_once_a_load_has_failed_on_it() {
    for (earlier, short, missing) in [
        ("s-10/model.pt s-10/opt.pt", "s-20/model.pt", "s-20/opt.pt"),
        ("model-10.pt opt-10.pt", "model-20.pt", "opt-20.pt"),
    ] {
        let mut script = at_10();
        script.save(earlier).train_to(20).save(short).restart(20);
        assert!(script.files().contains(short));
        assert!(script.miss("data/vocabulary.json").restart(20).files().contains(short));
        assert_eq!(script.miss(missing).restart(10).files(), earlier);
        assert_eq!(script.miss(&missing.replace("20", "10")).restart(10).files(), earlier);
    }
}

#[test]
fn where_no_step_is_seen_only_the_last_checkpoint_goes() {
    for has_folder in [false, true] {
        let mut script = Script { has_folder, ..at_10() };
        script.save("m-1.pt o-1.pt m-2.pt o-2.pt m-3.pt").cut_off("o-3.pt").restart(0);
        assert_eq!(script.miss("o-3.pt").restart(10).files().len(), "m-1.pt m-2.pt o-1.pt o-2.pt".len());
    }
}

#[test]
fn the_only_checkpoint_stays_though_it_is_incomplete() {
    let mut script = at_10();
    script.save("s-10/model.pt s-10/opt.pt").train_to(20).disk.remove("s-10".as_ref());
    assert_eq!(
        script.save("s-20/model.pt").restart(20).miss("s-20/opt.pt").restart(20).files(),
        "s-20/model.pt"
    );
}

#[test]
fn one_ranks_step_completes_no_save_of_another() {
    let mut script = at_10();
    let calls = [0, 1].map(|rank| {
        script.rank = rank;
        let call = script.begin("ckpt-10", json!({"declared": {"ranks": 2}}));
        script.disk.write(format!("ckpt-10/{rank}"), "shard");
        call
    });
    script.rank = 0;
    script.end(calls[0], false, None);
    script.train_to(11);
    let save = script.journal.summaries(&script.disk, 0).next().unwrap();
    assert_eq!((save.is_proven, save.unfinished.size()), (false, 1));
    assert!(script.journal.ready_after(script.first, false, &script.disk).is_none());
    assert_eq!(script.restart(0).files(), "");
}

#[test]
fn a_mixed_pair_never_trains_and_its_look_alikes_do() {
    let ends = |saves: [&str; 3], loads: &str| {
        let mut script = at_10();
        script.save(saves[0]).train_to(20).save(saves[1]).train_to(30).save(saves[2]).restart(30);
        matches!(script.load(loads).review().verdict, Verdict::Ends(_))
    };
    assert!(ends(["m o", "m o", "m"], "m=weights o=state"));
    assert!(ends(["o m", "o m", "o"], "m=weights o=state"));
    assert!(ends(["g d", "g d", "g"], "g=weights,state d=weights,state"));
    assert!(!ends(["m o", "m o", "m o"], "m=weights o=state"));
    assert!(!ends(["m o", "m o", "m o m"], "m=weights o=state"));
    assert!(ends(["m o", "m o", "m o m o m"], "m=weights o=state"));
    assert!(!ends(["m", "m o", "m"], "m=weights o=state"));
    assert!(!ends(["last best", "last best", "last"], "last=weights,state best="));
    assert!(!ends(["last best", "last best", "last"], "last=weights,state best=weights"));
}

#[test]
fn a_later_file_is_kept_once_for_a_script_that_begins_before_it() {
    let kept = |script: &mut Script| script.review().operations.len();
    let mut script = Script { step: 90, ..at_10() };
    script.save("last.pt").train_to(95).restart(90);
    assert_eq!(kept(script.load("last.pt=weights")), 0);
    assert_eq!(kept(script.restart(90).load("pretrained.pt=weights")), 1);
    script.step = 30;
    assert_eq!(kept(script.save("last.pt").train_to(35).restart(30).load("pretrained.pt=weights")), 0);
}

#[test]
fn a_pointer_follows_the_checkpoint_that_stays() {
    let mut script = at_10();
    script
        .save("s-10/model.pt s-10/opt.pt")
        .train_to(20)
        .save("s-20/model.pt")
        .disk
        .write("latest", "out/s-20\n");
    assert_eq!(script.restart(20).miss("s-20/opt.pt").restart(10).disk.text("latest"), "out/s-10\n");
}
