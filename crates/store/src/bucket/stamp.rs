//! How a staged file says which version of which object it is: by its modification time.
//!
//! The seconds are the object's, and the nanoseconds a hash of its version. So the stamp is renamed into
//! place with the file, an edit removes it, and the user's folders hold no file of ours.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::{Duration, SystemTime};

use object_store::ObjectMeta;

/// Part of each hash. A later release must go on accepting this version's stamps.
const VERSION: u32 = 1;
/// By then the kernel has written the files out by itself, so the sync costs nothing.
const SETTLE_AFTER: Duration = Duration::from_secs(60);

static BOOT: LazyLock<String> =
    LazyLock::new(|| fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default());

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Stamp {
    size: u64,
    seconds: u64,
    /// For a file that may be only in the page cache. It counts for nothing after a power cut.
    until_reboot: u32,
    for_good: u32,
}

impl Stamp {
    pub(super) fn of(object: &ObjectMeta) -> Self {
        Self::new(object, &BOOT)
    }

    fn new(object: &ObjectMeta, boot: &str) -> Self {
        let seconds = u64::try_from(object.last_modified.timestamp()).unwrap_or(0);
        let version = object.e_tag.as_ref().map_or(seconds.to_string(), |etag| etag.replace('"', ""));
        let hash =
            |boot| crc_fast::crc32_iscsi(format!("{VERSION} {version} {boot}").as_bytes()) % 1_000_000_000;
        Self { size: object.size, seconds, until_reboot: hash(boot), for_good: hash("") }
    }

    pub(super) fn is_on(&self, path: &Path) -> bool {
        let stamps = [self.until_reboot, self.for_good].map(i64::from);
        fs::metadata(path).is_ok_and(|file| {
            file.is_file() && file.len() == self.size && stamps.contains(&file.mtime_nsec())
        })
    }

    pub(super) fn put_on(&self, file: &File) -> io::Result<()> {
        self.set(file, self.until_reboot)
    }

    fn set(&self, file: &File, nanoseconds: u32) -> io::Result<()> {
        let time = SystemTime::UNIX_EPOCH.checked_add(Duration::new(self.seconds, nanoseconds));
        time.map_or(Ok(()), |time| file.set_modified(time))
    }

    fn settle(&self, path: &Path) -> io::Result<()> {
        let file = File::open(path)?;
        file.sync_data()?;
        if self.is_on(path) { self.set(&file, self.for_good) } else { Ok(()) }
    }
}

/// Makes the stamps good for other boots and nodes, once the files are on the disk. The job does not wait.
pub(super) fn settle_later(files: Vec<(PathBuf, Stamp)>) {
    let settle = move || {
        std::thread::sleep(SETTLE_AFTER);
        // A file that keeps its first stamp is merely fetched again.
        files.iter().for_each(|(path, stamp)| _ = stamp.settle(path));
    };
    let _ = std::thread::Builder::new().name("stamps".into()).spawn(settle);
}

#[cfg(test)]
mod tests {
    use super::*;

    fn object(etag: &str) -> ObjectMeta {
        let last_modified = (SystemTime::UNIX_EPOCH + Duration::from_secs(1_700_000_000)).into();
        ObjectMeta { location: "a".into(), last_modified, size: 3, e_tag: Some(etag.into()), version: None }
    }

    #[test]
    fn a_stamp_fits_one_version_and_outlives_a_reboot_only_once_the_file_is_on_the_disk() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let fits = |etag, boot| Stamp::new(&object(etag), boot).is_on(file.path());
        let stamp = Stamp::new(&object("\"v1\""), "today");
        fs::write(&file, "abc").unwrap();
        stamp.put_on(file.as_file()).unwrap();
        assert!(fits("v1", "today") && !fits("v2", "today") && !fits("v1", "tomorrow"));
        stamp.settle(file.path()).unwrap();
        assert!(fits("v1", "today") && fits("v1", "tomorrow") && !fits("v2", "tomorrow"));

        fs::write(&file, "xyz").unwrap();
        stamp.settle(file.path()).unwrap();
        assert!(!fits("v1", "today"));
    }

    #[test]
    fn what_version_1_staged_is_still_recognised() {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, "abc").unwrap();
        let stamped = SystemTime::UNIX_EPOCH + Duration::new(1_700_000_000, 400_478_188);
        file.as_file().set_modified(stamped).unwrap();
        assert!(Stamp::of(&object("v1")).is_on(file.path()));
    }
}
