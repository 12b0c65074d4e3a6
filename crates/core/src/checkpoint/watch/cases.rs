//! What real writers do, and the generated programs do not.

use paceline_model::trainers::End;

use super::*;
use crate::checkpoint::Operation;

#[derive(Default)]
struct Folder {
    watch: Watch,
    files: Files,
    now: u64,
    checkpoints: Vec<State>,
}

impl Folder {
    fn write(&mut self, files: &[(&str, u64)]) -> &mut Self {
        for (name, size) in files {
            self.now += SECOND / 200;
            self.files.insert(name.to_string(), File { size: *size, date: self.now + 1 });
        }
        self
    }

    fn wait(&mut self, millis: u64) -> &mut Self {
        for _ in 0..millis / 50 {
            self.now += SECOND / 20;
            let state = self.watch.look(Look { now: self.now, files: self.files.clone(), ..Look::default() });
            self.checkpoints.extend(state.or_else(|| self.watch.decide(self.now)));
        }
        self
    }

    /// Gives what is set aside. `from` is the date of an earlier checkpoint to go back to.
    fn restart(&mut self, end: End, from: Option<u64>) -> Vec<String> {
        self.now += SECOND / 100;
        self.checkpoints.extend(self.watch.last_look(self.files.clone(), self.now));
        self.checkpoints.extend(self.watch.end(end, self.now));
        let abandoned = from.map(|it| (it, self.now));
        let undo = Undo { files: &self.files, abandoned, step: 0, heading: String::new() };
        let operations = self.watch.undo(&undo, &self.watch.later(&undo), |_, _| None, |_| false).unwrap();
        let path = |it| match it {
            Operation::SetAside { path, .. } => path.display().to_string(),
            other => panic!("{other:?}"),
        };
        let aside = Vec::from_iter(operations.into_iter().map(path));
        self.files.retain(|name, _| !aside.iter().any(|it| name.starts_with(it)));
        self.watch.begin(self.files.clone(), []);
        aside
    }
}

#[test]
fn a_log_that_came_with_the_first_save_does_not_hold_up_the_second() {
    let mut folder = Folder::default();
    folder.write(&[("model.npz", 9000), ("progress.txt", 80)]).wait(6000);
    folder.write(&[("progress.txt", 160), ("model.npz", 9000)]).wait(500);
    assert_eq!(folder.checkpoints.len(), 2);
}

#[test]
fn a_first_save_that_does_not_load_goes_without_the_settings_and_the_logs() {
    for name in ["state.pkl", "weights.json"] {
        let mut folder = Folder::default();
        folder.write(&[("args.json", 50)]).wait(2000).write(&[("config.yaml", 20), ("progress.txt", 40)]);
        folder.wait(100).write(&[("progress.txt", 80), (name, 0)]);
        assert!(folder.restart(End::Killed, None).is_empty());
        assert_eq!(folder.write(&[("config.yaml", 20)]).wait(100).restart(End::Exited, None), [name]);
    }
}

#[test]
fn a_save_that_another_disk_lacks_leaves_no_empty_folder() {
    let mut folder = Folder::default();
    folder.write(&[("step-10/rank0", 9000)]).wait(6000).write(&[("step-20/rank0", 9000)]).wait(500);
    let from = folder.now;
    folder.write(&[("step-30/rank0", 9000)]).wait(500);
    assert_eq!(folder.restart(End::Exited, Some(from)), ["step-30"]);
}

#[test]
fn a_disk_that_has_saved_twice_is_expected_in_the_next_save_however_soon_that_comes() {
    let mut folder = Folder::default();
    folder.write(&[("rank1.pkl", 9000)]).wait(60_000);
    assert!(folder.watch.takes_part(End::Killed) && !folder.watch.takes_part(End::Exited));
    folder.write(&[("rank1.pkl", 9000)]).wait(200);
    assert!(folder.watch.takes_part(End::Exited));
}

impl Folder {
    /// Each with its rest, so that the later ones are taken at once.
    fn save_often(&mut self, saves: u64, files: impl Fn(u64) -> Vec<(String, u64)>) -> &mut Self {
        for save in 1..=saves {
            files(save).iter().for_each(|(name, size)| _ = self.write(&[(name, *size)]));
            self.wait(6000);
        }
        self
    }

    fn last(&self) -> Vec<&str> {
        self.checkpoints.last().unwrap().all.keys().map(|it| &**it).collect()
    }
}

#[test]
fn only_a_number_that_is_called_a_step_supersedes_another() {
    for (name, kept) in [
        ("model-#-of-20.bin", 20),
        ("fold_#/model", 20),
        ("weights_#.npz", 20),
        ("data/#", 20),
        ("ckpt-#/a", 1),
        ("#/a", 1),
    ] {
        for pause in [0, 100, 6000] {
            let mut folder = Folder::default();
            for number in 1..=20 {
                let size = if number == 20 && kept > 1 { 3000 } else { 9000 };
                folder.write(&[(&name.replace('#', &number.to_string()), size)]).wait(pause);
            }
            assert!(folder.wait(8000).restart(End::Killed, None).is_empty(), "{name} {pause}");
            assert_eq!(folder.last().len(), kept, "{name} {pause}");
        }
    }
}

#[test]
fn a_small_checkpoint_that_grows_is_no_log() {
    for name in ["model.txt", "logreg.pkl", "trees.txt"] {
        let mut folder = Folder::default();
        folder.save_often(8, |save| vec![(name.into(), 500 * save)]).restart(End::Succeeded, None);
        assert_eq!(folder.checkpoints.last().unwrap().all[name].size, 4000, "{name}");
    }
}

#[test]
fn a_save_on_being_stopped_may_be_a_little_smaller() {
    let mut folder = Folder::default();
    folder.save_often(3, |save| vec![(format!("ckpt-{save}.npz"), 9000)]).write(&[("ckpt-4.npz", 8990)]);
    assert!(folder.restart(End::Stopped, None).is_empty());
    assert_eq!(folder.write(&[("ckpt-5.npz", 4000)]).restart(End::Stopped, None), ["ckpt-5.npz"]);
}

#[test]
fn a_save_is_whole_without_what_a_script_does_not_resume_from() {
    for other in ["metrics.json", "Best.pkl", "sample.png", "last.pkl"] {
        let mut folder = Folder::default();
        folder.save_often(4, |save| vec![(format!("epoch_{save}.pkl"), 9000), (other.into(), 8000)]);
        assert!(
            folder.write(&[("epoch_5.pkl", 9000)]).wait(2000).restart(End::Killed, None).is_empty(),
            "{other}"
        );
    }
}

#[test]
fn an_error_that_comes_back_after_a_save_costs_that_save_only_once() {
    let mut folder = Folder::default();
    folder.save_often(4, |save| vec![(format!("epoch_{save}.pkl"), 9000), (format!("epoch_{save}.acc"), 80)]);
    assert_eq!(folder.write(&[("epoch_5.pkl", 9000)]).wait(500).restart(End::Exited, None), ["epoch_5.pkl"]);
    assert!(folder.write(&[("epoch_5.pkl", 9000)]).wait(500).restart(End::Exited, None).is_empty());
}

#[test]
fn settings_that_a_user_shortens_during_the_run_stay() {
    let mut folder = Folder::default();
    folder
        .write(&[("config.yaml", 400), ("args.json", 400)])
        .save_often(3, |_| vec![("model.npz".into(), 9000)]);
    folder.write(&[("config.yaml", 20), ("args.json", 20)]).wait(500).restart(End::Killed, None);
    assert_eq!((folder.files["config.yaml"].size, folder.files["args.json"].size), (20, 20));
}

#[test]
fn a_first_save_that_got_no_further_than_a_draft_leaves_no_folder() {
    let mut folder = Folder::default();
    folder.write(&[("step-10/", 0)]).wait(200).write(&[("step-10/", 0)]).wait(50);
    folder.restart(End::Killed, None);
    assert_eq!(folder.wait(100).restart(End::Exited, None), ["step-10"]);
}

#[test]
fn a_log_that_grows_until_the_kill_does_not_void_the_first_save() {
    let mut folder = Folder::default();
    folder.write(&[("progress.txt", 80), ("model.npz", 9000)]).wait(300).write(&[("progress.txt", 160)]);
    folder.restart(End::Killed, None);
    assert_eq!(folder.checkpoints.len(), 1);
}

#[test]
fn text_that_attempts_save_once_each_shows_when_it_is_cut_short() {
    let mut folder = Folder::default();
    for name in ["step-10.json", "step-20.json"] {
        assert!(folder.write(&[(name, 9000)]).wait(300).restart(End::Killed, None).is_empty());
    }
    assert_eq!(folder.write(&[("step-30.json", 0)]).restart(End::Killed, None), ["step-30.json"]);
}

#[test]
fn a_disk_whose_trainer_has_died_lends_its_last_files_to_no_later_save() {
    let mut folder = Folder::default();
    folder.write(&[("model.npz", 9000)]).wait(6000).write(&[("model.npz", 9000)]).wait(500);
    assert!(folder.checkpoints.len() == 2 && !folder.watch.is_saving());
    let (now, files) = (folder.now + SECOND, folder.files.clone());
    folder.watch.look(Look { now, files, has_failed: true, ..Look::default() });
    assert!(folder.watch.is_saving());
}
