//! Pins and rotation in a folder that stands for the bucket, and copies over a connection that is cut.

use std::fs;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::os::unix::fs::MetadataExt;
use std::sync::mpsc;
use std::time::Duration;

use paceline_model::checkpoint::SaveId;
use paceline_plan::location::Location;
use paceline_plan::{buckets, google};
use tempfile::TempDir;

use super::bucket_store::BucketStore;
use super::local_copies::{Likeness, LocalCopies};
use super::manifest::{Item, MOST_BYTES, MOST_FILES, Manifest, NAME_BYTES};
use super::own_folder::{self, OwnFolder};
use super::peer::{self, Key, Wanted};
use super::{Progress, Trouble};
use crate::bucket::Unfinished;

const PATIENCE: Duration = Duration::from_secs(120);

fn id(count: u64) -> SaveId {
    SaveId { generation: 1, count, ..SaveId::default() }
}

fn manifest(count: u64, files: Vec<Item>) -> Manifest {
    Manifest { version: 1, id: id(count), step: count, total: 1, files, ..Manifest::default() }
}

fn random(length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(length as u64).fill(&mut bytes);
    bytes
}

struct Disk {
    _folder: TempDir,
    copies: LocalCopies,
}

impl Disk {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        Self { copies: LocalCopies::new(&OwnFolder { root: folder.path().into() }), _folder: folder }
    }

    /// All its files have one date.
    fn with(count: u64, files: &[(&str, &[u8])]) -> Self {
        let item = |(name, content): &(&str, &[u8])| Item {
            name: (*name).into(),
            size: content.len() as u64,
            ..Item::default()
        };
        let disk = Self::new();
        let draft =
            disk.copies.draft(manifest(count, files.iter().map(item).collect()), Likeness::Hash).unwrap();
        for (number, item) in &draft.missing {
            fs::write(draft.path(*number), files[*number].1).unwrap();
            item.stamp(&fs::File::open(draft.path(*number)).unwrap());
        }
        disk.copies.put(draft).unwrap();
        disk
    }

    fn contents(&self, count: u64) -> Vec<Vec<u8>> {
        let manifest = self.copies.manifest(id(count), 0).unwrap();
        manifest
            .contents()
            .map(|(number, _)| fs::read(self.copies.path(&manifest, number)).unwrap())
            .collect()
    }
}

struct Bucket {
    folder: TempDir,
    store: BucketStore,
}

impl Bucket {
    fn new() -> Self {
        let (folder, unused) = (tempfile::tempdir().unwrap(), "http://127.0.0.1:1");
        let google = google::Settings {
            key_file: None,
            token_url: None,
            metadata_url: unused.into(),
            proxy: None,
            proxy_authorities: None,
        };
        let settings = buckets::Settings {
            stages: Vec::new(),
            stage_dir: None,
            upload: None,
            timeout: PATIENCE,
            google,
            gcs_url: unused.into(),
            env: std::iter::empty::<(&str, &str)>().collect(),
        };
        let url = Location::parse(&format!("file://{}", folder.path().display())).unwrap();
        Self { folder, store: BucketStore { url, settings } }
    }

    fn upload(&self, count: u64, files: &[(&str, &[u8])]) {
        let disk = Disk::with(count, files);
        self.store.upload(&disk.copies, id(count), 0, &Progress::default(), &Unfinished::default()).unwrap();
        self.store.rotate(id(count), None).unwrap();
    }

    /// Gives those that are left.
    fn add(&self, count: u64) -> Vec<u64> {
        self.upload(count, &[("a/b.pt", count.to_string().as_bytes())]);
        let names = own_folder::names(self.folder.path());
        let mut counts = Vec::from_iter(names.iter().map(|name| name.parse::<SaveId>().unwrap().count));
        counts.sort_unstable();
        counts
    }

    fn pin(&self, count: u64) {
        self.store.pin(id(count), &Progress::default()).unwrap();
    }

    fn fetch(&self, count: u64) -> Result<Vec<Vec<u8>>, Trouble> {
        let (disk, progress) = (Disk::new(), &Progress::default());
        self.store.fetch(&disk.copies, &Wanted { id: id(count), part: 0, room: 1, progress })?;
        Ok(disk.contents(count))
    }

    fn path(&self, count: u64, name: &str) -> std::path::PathBuf {
        self.folder.path().join(format!("{}/part-0/{name}", id(count)))
    }
}

#[test]
fn a_pin_keeps_a_checkpoint_until_a_newer_pinned_one_is_whole() {
    let bucket = Bucket::new();
    bucket.add(1);
    bucket.pin(1);
    assert_eq!([2, 4, 5].map(|count| bucket.add(count))[2], [1, 4, 5]);
    bucket.pin(3);
    assert_eq!(bucket.add(6), [1, 3, 5, 6]);
    assert_eq!(bucket.add(3), [3, 5, 6]);
    assert_eq!(bucket.add(7), [3, 6, 7]);
    assert_eq!(bucket.fetch(3).unwrap(), [b"3"]);
    assert_eq!(Vec::from_iter(bucket.store.list(PATIENCE).unwrap().iter().map(|it| it.step)), [7, 6]);
}

#[test]
fn a_late_upload_is_not_removed_by_its_own_rotation() {
    let bucket = Bucket::new();
    assert_eq!([5, 6, 2].map(|count| bucket.add(count))[2], [2, 5, 6]);
    assert_eq!(bucket.add(7), [6, 7]);
}

#[test]
fn only_a_file_with_the_same_hash_is_taken_from_an_earlier_upload() {
    let (bucket, large) = (Bucket::new(), random(9 << 20));
    bucket.upload(1, &[("last", &large), ("step", b"1"), ("cut", b"whole"), ("gone", b"g"), ("empty", b"")]);
    fs::write(bucket.path(1, "cut"), "who").and_then(|()| fs::remove_file(bucket.path(1, "gone"))).unwrap();
    let files = [("best é#%20", &*large), ("step", b"2"), ("cut", b"whole"), ("gone", b"g"), ("empty", b"")];
    bucket.upload(2, &files);
    let inode = |count, name| fs::metadata(bucket.path(count, name)).unwrap().ino();
    assert_eq!(inode(1, "last"), inode(2, files[0].0));
    assert!(bucket.fetch(2).unwrap() == files.map(|(_, content)| content));
    assert!(matches!(bucket.fetch(1), Err(Trouble::Damaged(_))));
}

#[test]
fn what_has_arrived_is_kept_only_for_the_same_files() {
    let bucket = Bucket::new();
    let inode = || fs::metadata(bucket.path(1, "a")).unwrap().ino();
    bucket.upload(1, &[("a", b"old"), ("b", b"old")]);
    let before = inode();
    fs::remove_file(bucket.path(1, "b")).unwrap();
    bucket.upload(1, &[("a", b"old"), ("b", b"old")]);
    assert_eq!((inode(), bucket.fetch(1).unwrap().concat()), (before, b"oldold".into()));
    bucket.upload(1, &[("a", b"new")]);
    assert!(bucket.fetch(1).unwrap() == [b"new"] && !bucket.path(1, "b").exists());
}

#[test]
fn the_longest_list_of_files_can_be_read() {
    let item = Item {
        name: "n".repeat(NAME_BYTES),
        size: u64::MAX,
        modified_nanos: u64::MAX,
        blake3: Some(blake3::hash(b"").to_string()),
        ..Item::default()
    };
    assert!(((serde_json::to_vec(&item).unwrap().len() + 2) * MOST_FILES) as u64 <= MOST_BYTES);
    let many = manifest(1, vec![Item { name: "n".into(), ..item }; MOST_FILES]);
    assert!(Manifest::parse(&many.to_bytes().unwrap(), id(1), 0).is_ok());
}

/// Cuts the first reply after `cut` bytes, and tells the length of each. It hides the fields that are `unknown`.
fn relay(peer: SocketAddr, cut: u64, unknown: &'static [&str], tell: mpsc::Sender<u64>) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    let pass = move |from: &TcpStream, mut to: &TcpStream, most| {
        let (mut from, mut line) = (BufReader::new(from), String::new());
        from.read_line(&mut line)?;
        let line =
            unknown.iter().fold(line, |line, name| line.replace(&format!("\"{name}\":"), "\"other\":"));
        to.write_all(line.as_bytes()).and_then(|()| io::copy(&mut from.take(most), &mut to))
    };
    std::thread::spawn(move || {
        for (most, caller) in [cut, u64::MAX].into_iter().zip(listener.incoming().flatten()) {
            let peer = TcpStream::connect(peer).unwrap();
            std::thread::scope(|scope| {
                scope.spawn(|| pass(&caller, &peer, u64::MAX));
                tell.send(pass(&peer, &caller, most).unwrap()).unwrap();
                let _ = caller.shutdown(Shutdown::Both);
            });
        }
    });
    address
}

#[test]
fn a_cut_copy_goes_on_within_its_file_and_from_the_first_release_with_that_file() {
    let (first, second) = (random(1 << 20), random(4 << 20));
    let files = [("first", &*first), ("empty", b""), ("second", &second), ("last", b"x")];
    let (source, key) = (Disk::with(1, &files), Key::new("secret", "job"));
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (address, copies, its_key) = (listener.local_addr().unwrap(), source.copies.clone(), key.clone());
    std::thread::spawn(move || peer::serve(&listener, its_key, move |_| Some(copies.clone())));
    for (unknown, mebibytes) in [(&[][..], 1), (&["has", "skips"], 4)] {
        let ((tell, lengths), disk) = (mpsc::channel(), Disk::new());
        let wanted = Wanted { id: id(1), part: 0, room: 1, progress: &Progress::default() };
        peer::fetch(relay(address, (4 << 20) + 9, unknown, tell), &key, &disk.copies, &wanted).unwrap();
        assert!(disk.contents(1) == files.map(|(_, content)| content));
        assert_eq!(Vec::from_iter(lengths.iter().map(|bytes| bytes >> 20)), [4, mebibytes]);
    }
}
