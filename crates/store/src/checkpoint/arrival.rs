//! Takes a draft's files from a stream, hashes them and writes them. After a cut it goes on from where it was.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::sync::mpsc::{self, Receiver, Sender};

use nix::fcntl::{FallocateFlags, fallocate};

use super::local_copies::{BUFFER_BYTES, Draft};
use super::own_folder::about;
use super::{Progress, Trouble};

const PIECES_AHEAD: usize = 8;

pub(super) struct Arrival {
    pub draft: Draft,
    /// Of the draft's missing files, as far as they have come.
    pub hashes: Vec<blake3::Hash>,
    /// Of the file after those.
    hasher: blake3::Hasher,
}

struct Piece {
    /// Among the missing files.
    index: usize,
    offset: u64,
    buffer: Vec<u8>,
    length: usize,
}

pub(super) fn lost(error: io::Error) -> Trouble {
    Trouble::Passing(match error.kind() {
        io::ErrorKind::UnexpectedEof => "the connection was lost".into(),
        kind => kind.to_string(),
    })
}

impl Arrival {
    pub(super) fn new(draft: Draft) -> Self {
        Self { draft, hashes: Vec::new(), hasher: blake3::Hasher::new() }
    }

    /// How many files it has, and how many bytes of the next.
    pub(super) fn position(&self) -> (usize, u64) {
        (self.hashes.len(), self.hasher.count())
    }

    /// `stream` has all that follows its position.
    pub(super) fn receive(&mut self, stream: &mut impl Read, progress: &Progress) -> Result<(), Trouble> {
        let Self { draft, hashes, hasher } = self;
        let ((pieces, arrived), (free, buffers), draft) = (mpsc::channel(), mpsc::channel(), &*draft);
        (0..PIECES_AHEAD).for_each(|_| _ = free.send(vec![0; BUFFER_BYTES]));
        let mut read = move || {
            // There is no buffer once the writer has failed.
            while let Some((_, item)) = draft.missing.get(hashes.len())
                && let Ok(mut buffer) = buffers.recv()
            {
                let (index, offset) = (hashes.len(), hasher.count());
                let length = (item.size - offset).min(BUFFER_BYTES as u64) as usize;
                let bytes = buffer.get_mut(..length).unwrap_or_default();
                stream.read_exact(bytes).map_err(lost)?;
                if hasher.update(bytes).count() == item.size {
                    hashes.push(hasher.finalize());
                    hasher.reset();
                }
                let _ = pieces.send(Piece { index, offset, buffer, length });
                progress.advance(length as u64)?;
            }
            Ok(())
        };
        // Writing takes as long as receiving and hashing, so it has a thread of its own.
        std::thread::scope(move |scope| {
            let thread = std::thread::Builder::new().name("copy-write".into());
            let writer = thread.spawn_scoped(scope, move || write(draft, &arrived, &free))?;
            let outcome = read();
            drop(read);
            writer.join().unwrap_or(Err(io::ErrorKind::Other.into()))?;
            outcome
        })
    }
}

fn write(draft: &Draft, pieces: &Receiver<Piece>, free: &Sender<Vec<u8>>) -> io::Result<()> {
    let mut open = None;
    for Piece { index, offset, buffer, length } in pieces {
        let Some((number, item)) = draft.missing.get(index) else { break };
        let path = draft.path(*number);
        let create = || File::options().write(true).create(true).truncate(false).open(&path);
        let file = open.take().map_or_else(create, Ok).map_err(about(&path))?;
        if offset == 0 && item.size > length as u64 {
            // Where it is offered, this takes a quarter off the time of the writes.
            let _ = fallocate(&file, FallocateFlags::FALLOC_FL_KEEP_SIZE, 0, item.size as i64);
        }
        file.write_all_at(buffer.get(..length).unwrap_or_default(), offset).map_err(about(&path))?;
        if offset + length as u64 == item.size {
            item.stamp(&file);
        } else {
            open = Some(file);
        }
        let _ = free.send(buffer);
    }
    Ok(())
}
