use std::fs;
use std::net::{SocketAddr, TcpListener};
use std::os::unix::fs::MetadataExt;

use paceline_model::checkpoint::{Restore, SaveId, Source};
use paceline_model::trainers::End;
use serde_json::json;
use tempfile::TempDir;

use super::folder::Folders;
use super::local_copies::LocalCopies;
use super::manifest::{Item, Manifest};
use super::own_folder::OwnFolder;
use super::peer::{self, Key, Wanted};
use super::*;

const FIRST: SaveId = SaveId { generation: 1, attempt: 0, count: 0, run: 7, branch: 0 };

struct Machine {
    folder: TempDir,
    folders: Folders,
}

fn id(count: u64) -> SaveId {
    SaveId { count, ..FIRST }
}

impl Machine {
    fn new() -> Self {
        let mut machine =
            Self { folder: tempfile::tempdir().unwrap(), folders: Folders::new("".as_ref(), "".into()) };
        machine.folders.open(machine.folder.path(), 1).unwrap();
        let before = SaveId { run: 0, ..FIRST };
        machine
            .folders
            .restore(&Restore { before, acts: true, disks: 2, holds: true, ..Restore::default() }, 1)
            .unwrap();
        machine.folders.begin(FIRST);
        machine
    }

    fn write(&self, name: &str, text: &str) {
        let path = self.folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(path, text)).unwrap();
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.folder.path().join(name)).unwrap_or_default()
    }

    /// As version 1 of the hook writes it.
    fn record(&self, attempt: u32, step: u64, path: &str, best: &[&str]) {
        let first = SaveId { attempt, ..FIRST };
        let lines = [
            json!({"version": 1, "id": first.to_string(), "rank": 0}),
            json!({"is": "begins", "call": 0, "count": step, "step": step, "at": 1, "path": path, "draft": "x", "was": null}),
            json!({"is": "ends", "call": 0, "count": step, "has_raised": false, "date": null}),
            json!({"is": "prefers", "count": step, "best": best}),
            json!({"is": "passes", "count": step}),
        ];
        self.write(
            &format!(".paceline/journal/{first}.token.{step:06}"),
            &String::from_iter(lines.map(|it| format!("{it}\n"))),
        );
    }

    fn save(&mut self, step: u64, path: &str) {
        self.write(path, &step.to_string());
        self.record(0, step, path, &[]);
        self.folders.refresh(false);
    }

    fn save_with_best(&mut self, attempt: u32, step: u64, best: &str) -> Vec<String> {
        let path = format!("ckpt-{step}/model.pt");
        self.write(&path, "weights");
        self.record(attempt, step, &path, &[best]);
        self.folders.refresh(false);
        self.local_copies()
            .manifests(SaveId { attempt, ..id(step) })
            .flat_map(|it| it.files)
            .map(|item| item.name)
            .collect()
    }

    fn local_copies(&self) -> LocalCopies {
        LocalCopies::new(&OwnFolder { root: self.folder.path().into() })
    }

    fn part(&self, step: u64) -> Vec<String> {
        self.local_copies().manifest(id(step), 0).unwrap().files.into_iter().map(|item| item.name).collect()
    }

    fn serve(&self, token: &str) -> SocketAddr {
        let (listener, key, local_copies) =
            (TcpListener::bind("127.0.0.1:0").unwrap(), Key::new(token, "job"), self.local_copies());
        let address = listener.local_addr().unwrap();
        std::thread::spawn(move || peer::serve(&listener, key, move |_| Some(local_copies.clone())));
        address
    }

    fn fetch(&self, peer: SocketAddr, step: u64) -> Result<(), Trouble> {
        let wanted = Wanted { id: id(step), part: 0, room: 1, progress: &Progress::default() };
        peer::fetch(peer, &Key::new("secret", "job"), &self.local_copies(), &wanted)
    }

    fn restore(&mut self, step: u64, part: u32, sources: Vec<Source>) {
        let (choice, before) = (Some((id(step), step)), SaveId { attempt: 1, ..FIRST });
        self.folders
            .restore(
                &Restore {
                    choice,
                    before,
                    acts: true,
                    sources,
                    part,
                    disks: 2,
                    holds: true,
                    ..Restore::default()
                },
                1,
            )
            .unwrap();
        self.folders.begin(before);
    }
}

#[test]
fn a_part_has_the_newest_of_each_series_and_no_log() {
    let mut machine = Machine::new();
    machine.save(10, "ckpt-10/model.pt");
    machine.save(15, "best.pt");
    ["latest", "train.log", "runs/events.out.tfevents.1"].iter().for_each(|name| machine.write(name, "x"));
    std::os::unix::fs::symlink(machine.folder.path().join("ckpt-20"), machine.folder.path().join("last"))
        .unwrap();
    std::os::unix::fs::symlink("/etc", machine.folder.path().join("elsewhere")).unwrap();
    machine.save(20, "ckpt-20/model.pt");
    assert_eq!(machine.part(20), ["best.pt", "ckpt-20/model.pt", "last", "latest"]);
}

#[test]
fn the_best_checkpoint_stays_in_one_part_until_there_is_a_better() {
    let mut source = Machine::new();
    assert_eq!(source.save_with_best(0, 1, "ckpt-1"), ["ckpt-1/model.pt"]);
    source.save_with_best(0, 10, "ckpt-1");
    assert_eq!(source.save_with_best(0, 20, "ckpt-1"), ["ckpt-1/model.pt", "ckpt-20/model.pt"]);
    for (part, expected) in [(0, &["ckpt-1/model.pt", "ckpt-30/model.pt"][..]), (1, &["ckpt-30/model.pt"])] {
        let mut heir = Machine::new();
        heir.fetch(source.serve("secret"), 20).unwrap();
        heir.restore(20, part, vec![Source::default()]);
        assert_eq!(heir.read("ckpt-1/model.pt"), "weights");
        assert_eq!(heir.save_with_best(1, 30, "ckpt-1"), expected);
    }
    assert_eq!(source.save_with_best(0, 30, "ckpt-30"), ["ckpt-30/model.pt"]);
    assert_eq!(source.save_with_best(0, 40, "ckpt-10"), ["ckpt-40/model.pt", "ckpt-10/model.pt"]);
}

#[test]
fn a_restore_sets_the_users_files_aside_and_rotates_only_its_own() {
    let (mut source, mut other) = (Machine::new(), Machine::new());
    let peer = source.serve("secret");
    other.write("ckpt-10/model.pt", "mine");
    for step in [10, 20] {
        source.save(step, &format!("ckpt-{step}/model.pt"));
        other.fetch(peer, step).unwrap();
        other.restore(step, 1, vec![Source::default()]);
        assert_eq!(other.read(&format!("ckpt-{step}/model.pt")), step.to_string());
    }
    assert!(!other.folder.path().join("ckpt-10").exists());
    assert_eq!(other.read(".paceline/set-aside/for-1-0-10-000000070000/ckpt-10/model.pt"), "mine");
}

#[test]
fn peers_need_only_one_key_in_common() {
    let mut source = Machine::new();
    source.save(10, "last.pt");
    for token in ["newer,previous=secret", "secret,previous=older"] {
        Machine::new().fetch(source.serve(token), 10).unwrap();
    }
    assert!(Machine::new().fetch(source.serve("newer,previous=other"), 10).is_err());
}

#[test]
fn a_wrong_token_or_a_wrong_hash_is_refused() {
    let (mut source, other) = (Machine::new(), Machine::new());
    source.save(10, "last.pt");
    assert_eq!(other.fetch(source.serve("guess"), 10), Err(Trouble::Passing("the token is wrong".into())));
    let mut manifest = source.local_copies().hashed(id(10), 0, |_| Ok(())).unwrap();
    manifest.files[0].blake3 = Some("0".repeat(64));
    source.write(".paceline/held/1-0-10-000000070000/0/manifest.json", &json!(manifest).to_string());
    assert_eq!(
        other.fetch(source.serve("secret"), 10),
        Err(Trouble::Damaged("last.pt does not match its hash".into()))
    );
    assert_eq!(fs::read_dir(other.folder.path().join(".paceline/held")).unwrap().count(), 0);
}

#[test]
fn a_copy_keeps_its_hashes_and_shares_only_files_with_the_same_hash() {
    let (mut source, mut twin, other) = (Machine::new(), Machine::new(), Machine::new());
    let held = |step| other.local_copies().manifest(id(step), 0).unwrap();
    let inode = |step| fs::metadata(other.local_copies().path(&held(step), 0)).unwrap().ino();
    let peer = source.serve("secret");
    for (step, path) in [(10, "best.pt"), (20, "last.pt")] {
        source.save(step, path);
        other.fetch(peer, step).unwrap();
    }
    assert_eq!(held(20).files[1].blake3, Some(blake3::hash(b"20").to_string()));
    assert_eq!(inode(10), inode(20));

    twin.write("best.pt", "30");
    held(10).files[0].stamp(&fs::File::open(twin.folder.path().join("best.pt")).unwrap());
    twin.record(0, 30, "best.pt", &[]);
    twin.folders.refresh(false);
    other.fetch(twin.serve("secret"), 30).unwrap();
    assert_eq!(fs::read(other.local_copies().path(&held(30), 0)).unwrap(), b"30");
}

#[test]
fn no_name_or_link_may_leave_the_folder() {
    let is_taken = |name: &str, link: Option<&str>| {
        let files = vec![Item { name: name.into(), link: link.map(Into::into), ..Item::default() }];
        let manifest = Manifest { version: 1, id: FIRST, step: 1, total: 1, files, ..Manifest::default() };
        Manifest::parse(&manifest.to_bytes().unwrap(), FIRST, 0).is_ok()
    };
    assert!(is_taken("a/b.pt", None) && is_taken("a/last", Some("../b/c")));
    assert!(
        ["../x", "/x", "a/../../x", "", "a//b", ".paceline/disk", "a\nb"]
            .iter()
            .all(|name| !is_taken(name, None))
    );
    assert!(
        ["/etc", "../../x", "b/../../..", "..", "../.paceline"]
            .iter()
            .all(|link| !is_taken("a/last", Some(link)))
    );
}

#[test]
fn an_undo_that_the_release_cut_short_is_finished_and_not_repeated() {
    let mut machine = Machine::new();
    machine.write("last/shard", "torn");
    let mark = json!({"version": 1, "step": 20, "ranks": 0, "is_sharded": true, "paths": [{"path": "last", "is_new": false}]});
    machine.write(".paceline/saves/1-0-20-000000070000.undoing/0.saving", &mark.to_string());
    machine.write(".paceline/saves/1-0-20-000000070000.undoing/kept/last/shard.kept", "good");
    for _ in 0..2 {
        machine.folders = Folders::new("".as_ref(), "".into());
        machine.folders.open(machine.folder.path(), 1).unwrap();
        machine.folders.take_stock(1, None, End::Killed);
        machine.restore(10, 0, Vec::new());
        assert_eq!(machine.read("last/shard"), "good");
    }
    assert_eq!(machine.read(".paceline/set-aside/1-0-20-000000070000/last/shard"), "torn");
}

#[test]
fn what_the_user_has_removed_since_the_last_run_does_not_come_back() {
    let mut machine = Machine::new();
    machine.save(10, "last.pt");
    machine.folders.take_stock(0, None, End::Killed);
    assert!(!machine.folders.inventory.is_reset);
    fs::remove_file(machine.folder.path().join("last.pt")).unwrap();
    machine.folders.take_stock(0, None, End::Killed);
    assert!(machine.folders.inventory.is_reset && machine.local_copies().ids().is_empty());
}

/// What users have stored opens in every later release.
#[test]
fn version_1_of_a_parts_list_is_read() {
    let stored = r#"{"version":1,"id":{"generation":1,"attempt":0,"count":640,"run":7},"step":10,"part":1,"total":2,
        "is_sharded":true,"files":[{"name":"a/b.pt","size":3,"modified_nanos":5,"mode":420,"is_stable":true,
        "link":null,"blake3":"00"}]}"#;
    let manifest = Manifest::parse(stored.as_bytes(), id(640), 1).unwrap();
    assert_eq!(
        (manifest.step, manifest.total, &*manifest.files[0].name, manifest.files[0].size),
        (10, 2, "a/b.pt", 3)
    );
    let later = stored.replace("\"version\":1", "\"version\":2");
    assert!(matches!(Manifest::parse(later.as_bytes(), id(640), 1), Err(Trouble::Lasting(_))));
}
