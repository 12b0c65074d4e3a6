//! One log: a file, and if it has a cap, the one before it as `NAME.1`. Offsets count from the log's beginning.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

/// A log with a cap leaves this much of its disk, or half, for checkpoints and for the agent's own files.
const DISK_RESERVE: u64 = 64 << 20;

pub(super) struct Log {
    pub path: PathBuf,
    cap: Option<u64>,
    file: Option<File>,
    /// Where the earlier file begins, where the present one does, and where that ends.
    earlier: u64,
    start: u64,
    end: u64,
    /// Bytes that could not be written, of which the file has yet to tell.
    gap: u64,
}

impl Log {
    pub(super) fn new(path: PathBuf, cap: Option<u64>) -> Self {
        Self { path, cap, file: None, earlier: 0, start: 0, end: 0, gap: 0 }
    }

    pub(super) fn end(&self) -> u64 {
        self.end
    }

    pub(super) fn has_gap(&self) -> bool {
        self.gap > 0
    }

    fn earlier_path(&self) -> PathBuf {
        self.path.with_extension("log.1")
    }

    /// The earlier first. Either may not exist.
    pub(super) fn paths(&self) -> [PathBuf; 2] {
        [self.earlier_path(), self.path.clone()]
    }

    pub(super) fn append(&mut self, mut bytes: &[u8], left_out: u64) -> io::Result<()> {
        self.gap += left_out;
        let told =
            self.has_gap().then(|| format!("[paceline] {} bytes could not be written here\n", self.gap));
        let told = told.map_or(Ok(()), |line| self.write(line.as_bytes()));
        let written = told.and_then(|()| {
            self.gap = 0;
            while let Some((first, rest)) = self.split_to_fit(bytes) {
                self.write(first)?;
                bytes = rest;
            }
            self.write(bytes)
        });
        written.inspect_err(|_| self.gap += bytes.len() as u64)
    }

    /// Between lines, if it is more than one file may hold.
    fn split_to_fit<'a>(&self, bytes: &'a [u8]) -> Option<(&'a [u8], &'a [u8])> {
        let most = bytes.get(..usize::try_from(self.cap? / 2).ok()?)?;
        let end = memchr::memrchr(b'\n', most).or_else(|| memchr::memchr(b'\n', bytes))? + 1;
        bytes.split_at_checked(end).filter(|(_, rest)| !rest.is_empty())
    }

    fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        let held = self.end - self.start;
        if held > 0 && self.cap.is_some_and(|cap| held + bytes.len() as u64 > cap / 2) {
            self.file = None;
            // A rename over a file would make ext4 write this one to the disk at once.
            let _ = fs::remove_file(self.earlier_path());
            // If somebody has removed it, there is nothing to keep.
            let _ = fs::rename(&self.path, self.earlier_path());
            (self.earlier, self.start) = (self.start, self.end);
        }
        let file = match self.file.take() {
            Some(file) => file,
            None => {
                self.path.parent().map_or(Ok(()), fs::create_dir_all)?;
                File::create(&self.path)?
            }
        };
        let (file, length) = (self.file.insert(file), self.end - self.start);
        if self.cap.is_some() && is_nearly_full(file) {
            return Err(io::Error::other("its disk is nearly full"));
        }
        // Half a line would run into the next.
        file.write_all_at(bytes, length).inspect_err(|_| _ = file.set_len(length))?;
        self.end += bytes.len() as u64;
        Ok(())
    }

    pub(super) fn close(&mut self) {
        self.file = None;
    }

    pub(super) fn delete(&self) {
        let _ = self.paths().map(fs::remove_file);
        let _ = self.path.parent().map(fs::remove_dir);
    }

    /// Whole lines from `offset`, or from the first that is still kept, and where they begin.
    pub(super) fn read(&self, offset: u64, most: usize) -> (u64, Vec<u8>) {
        if most == 0 {
            return (offset.min(self.end), Vec::new());
        }
        let offset = offset.clamp(self.earlier, self.end);
        let (path, start, end) = match offset < self.start {
            true => (self.earlier_path(), self.earlier, self.start),
            false => (self.path.clone(), self.start, self.end),
        };
        let mut bytes = vec![0; (end - offset).min(most as u64) as usize];
        if !bytes.is_empty()
            && File::open(path).and_then(|file| file.read_exact_at(&mut bytes, offset - start)).is_err()
        {
            return (end, Vec::new());
        }
        bytes.truncate(memchr::memrchr(b'\n', &bytes).map_or(0, |last| last + 1));
        (offset, bytes)
    }
}

/// Some file systems give no size at all.
fn is_nearly_full(file: &File) -> bool {
    nix::sys::statvfs::fstatvfs(file).is_ok_and(|disk| {
        let bytes = |blocks: u64| blocks.saturating_mul(disk.fragment_size());
        bytes(disk.blocks_available()) < DISK_RESERVE.min(bytes(disk.blocks()) / 2)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reader_that_keeps_up_misses_nothing_and_the_files_keep_to_their_cap() {
        let (folder, mut rng) = (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(13));
        let mut log = Log::new(folder.path().join("a/trainer-0.log"), Some(200));
        let (mut written, mut read) = (Vec::new(), Vec::new());
        for number in 0..500 {
            let line = format!("{number} {}\n", "x".repeat(rng.usize(..30)));
            log.append(line.as_bytes(), 0).unwrap();
            written.extend(line.bytes());
            while number % 2 == 1 && read.len() < written.len() {
                let (start, bytes) = log.read(read.len() as u64, 40);
                assert_eq!((start, bytes.last()), (read.len() as u64, Some(&b'\n')));
                read.extend(bytes);
            }
        }
        assert_eq!(read, written);
        let kept = log.paths().map(|path| fs::read(path).unwrap()).concat();
        assert!(kept.len() <= 200 && written.ends_with(&kept));
        assert_eq!(log.read(0, 1000).0, (written.len() - kept.len()) as u64);
    }

    #[test]
    fn what_could_not_be_written_is_told_of_in_its_place() {
        let folder = tempfile::tempdir().unwrap();
        let (obstacle, mut log) = (folder.path().join("a"), Log::new(folder.path().join("a/b.log"), None));
        fs::write(&obstacle, "").unwrap();
        assert!(log.append(b"lost\n", 10).is_err());
        fs::remove_file(obstacle).unwrap();
        log.append(b"kept\n", 0).unwrap();
        assert_eq!(
            fs::read_to_string(&log.path).unwrap(),
            "[paceline] 15 bytes could not be written here\nkept\n"
        );
    }
}
