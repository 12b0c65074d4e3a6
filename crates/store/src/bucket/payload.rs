//! What an upload sends, read a range at a time into a fixed amount of memory.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use bytes::{Bytes, BytesMut};
use object_store::PutPayload;
use tokio::sync::{Semaphore, SemaphorePermit};

use super::{Trouble, lock};

const PIECE_BYTES: usize = 256 << 10;
/// 32 MiB, for all the requests of one uploader.
const PIECES: usize = 128;

pub(crate) enum Payload {
    Bytes(Bytes),
    /// One after another, each with its length, and with its date if it must not change.
    Files(Vec<(File, u64, Option<SystemTime>)>),
}

pub(super) struct Memory {
    room: Semaphore,
    free: Arc<Mutex<Vec<BytesMut>>>,
}

/// It goes back when the connection has done with it.
struct Piece {
    bytes: BytesMut,
    length: usize,
    free: Arc<Mutex<Vec<BytesMut>>>,
}

impl AsRef<[u8]> for Piece {
    fn as_ref(&self) -> &[u8] {
        self.bytes.get(..self.length).unwrap_or_default()
    }
}

impl Drop for Piece {
    fn drop(&mut self) {
        lock(&self.free).push(std::mem::take(&mut self.bytes));
    }
}

impl Memory {
    pub(super) fn new() -> Self {
        // The allocator maps so large a block by itself: unused pieces cost nothing, and none stays behind.
        let mut block = BytesMut::zeroed(PIECES * PIECE_BYTES);
        let free = Vec::from_iter((0..PIECES).map(|_| block.split_to(PIECE_BYTES)));
        Self { room: Semaphore::new(PIECES), free: Mutex::new(free).into() }
    }

    /// Waits until there is room for so many. More than fit have it to themselves.
    pub(super) async fn reserve(&self, bytes: u64) -> Option<SemaphorePermit<'_>> {
        let pieces = bytes.div_ceil(PIECE_BYTES as u64).min(PIECES as u64);
        self.room.acquire_many(pieces as u32).await.ok()
    }

    fn read(&self, file: &File, range: Range<u64>) -> io::Result<Bytes> {
        let bytes = lock(&self.free).pop().unwrap_or_else(|| BytesMut::zeroed(PIECE_BYTES));
        let length = PIECE_BYTES.min((range.end - range.start) as usize);
        let mut piece = Piece { bytes, length, free: self.free.clone() };
        file.read_exact_at(piece.bytes.get_mut(..length).unwrap_or_default(), range.start)?;
        Ok(Bytes::from_owner(piece))
    }
}

impl Payload {
    /// As far as they go now.
    pub(super) fn growing(files: Vec<File>) -> io::Result<Self> {
        let measured = files.into_iter().map(|file| file.metadata().map(|it| (file, it.len(), None)));
        Ok(Self::Files(measured.collect::<io::Result<_>>()?))
    }

    pub(super) fn size(&self) -> u64 {
        match self {
            Self::Bytes(bytes) => bytes.len() as u64,
            Self::Files(files) => files.iter().map(|(_, length, _)| length).sum(),
        }
    }

    /// `range` is within its size.
    pub(super) fn read(&self, range: Range<u64>, memory: &Memory) -> Result<PutPayload, Trouble> {
        let files = match self {
            Self::Bytes(bytes) => return Ok(bytes.slice(range.start as usize..range.end as usize).into()),
            Self::Files(files) => files,
        };
        let (mut pieces, mut before) = (Vec::new(), 0);
        for (file, length, date) in files {
            let (start, end) =
                (range.start.saturating_sub(before), range.end.saturating_sub(before).min(*length));
            for offset in (start..end).step_by(PIECE_BYTES) {
                let piece = memory.read(file, offset..end);
                pieces.push(piece.map_err(|error| Trouble::Damaged(format!("cannot read it: {error}")))?);
            }
            // Before it is sent, since what has arrived is trusted later.
            if date.is_some() && file.metadata()?.modified().ok() != *date {
                return Err(Trouble::Damaged("it has changed since it was saved".into()));
            }
            before += length;
        }
        Ok(PutPayload::from_iter(pieces))
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    fn file(content: &[u8]) -> File {
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(content).unwrap();
        file
    }

    #[test]
    fn any_range_of_several_files_is_read_and_its_memory_comes_back() {
        let mut rng = fastrand::Rng::with_seed(3);
        let whole = Vec::from_iter((0..3 * PIECE_BYTES).map(|_| rng.u8(..)));
        let files = [&whole[..9], &[], &whole[9..]].map(file);
        let (payload, memory) = (Payload::growing(files.into()).unwrap(), Memory::new());
        for range in [0..0, 0..9, 3..20, 9..10, 100..whole.len(), 0..whole.len()] {
            let read = payload.read(range.start as u64..range.end as u64, &memory).unwrap();
            assert!(Bytes::from(read) == whole[range]);
        }
        assert_eq!(lock(&memory.free).len(), PIECES);
    }

    #[test]
    fn a_file_that_has_been_written_to_is_not_sent() {
        let payload = Payload::Files(vec![(file(b"abc"), 3, Some(SystemTime::UNIX_EPOCH))]);
        assert!(matches!(payload.read(0..3, &Memory::new()), Err(Trouble::Damaged(_))));
    }
}
