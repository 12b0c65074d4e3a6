//! One object into one file: in parallel ranges, checked, and renamed into place when whole.

use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use futures_util::{StreamExt, stream};
use http::HeaderMap;
use object_store::{GetOptions, GetResult, GetResultPayload, ObjectMeta};
use paceline_plan::location::{Location, Scheme};
use tokio::task::JoinSet;

use super::checksum::Checksum;
use super::error::Trouble;
use super::partial::Partial;
use super::progress::Progress;
use super::stamp::Stamp;
use super::store::Store;
use crate::backoff::Backoff;

/// An object up to this size is one request.
const RANGE_BYTES: u64 = 16 << 20;
const RANGES_AT_ONCE: usize = 8;
const BUFFER_BYTES: u64 = 256 << 10;
/// For an object that changes or arrives damaged.
const TRIES: u32 = 3;
const LOCK_POLL: Duration = Duration::from_millis(50);

pub(crate) struct Download {
    pub store: Store,
    pub url: Location,
    /// As it was listed.
    pub object: ObjectMeta,
    pub destination: PathBuf,
    pub progress: Progress,
}

/// One try at one version of the object.
#[derive(Clone)]
struct Transfer {
    download: Arc<Download>,
    file: Arc<File>,
    etag: Option<String>,
    written: Arc<AtomicU64>,
}

pub(super) fn cannot_write(path: &Path) -> impl Fn(io::Error) -> Trouble {
    move |error| Trouble::Lasting(format!("cannot write {}: {error}", path.display()))
}

impl Download {
    /// Nothing is left to do for it.
    pub(super) fn is_there(&self) -> bool {
        let identity = |path: &Path| fs::metadata(path).ok().map(|file| (file.dev(), file.ino()));
        let is_the_source =
            || identity(&self.destination).is_some_and(|own| Some(own) == identity(&self.url.local_path()));
        Stamp::of(&self.object).is_on(&self.destination)
            || (self.object.size == 0 && self.destination.is_dir())
            || (self.url.scheme == Scheme::File && is_the_source())
    }

    /// Gives the file with its stamp.
    pub(crate) async fn run(self) -> Result<(PathBuf, Stamp), Trouble> {
        let (download, mut tries) = (Arc::new(self), 1);
        let outcome = loop {
            match download.clone().try_once().await {
                Err(Trouble::Damaged(why)) if tries < TRIES => {
                    tracing::warn!("fetching {} again: {why}", download.url);
                    tries += 1;
                }
                // Consoles make a folder as an empty object whose name ends in a slash, which listings drop.
                Err(Trouble::Missing(_)) if download.object.size == 0 => {
                    let made =
                        fs::create_dir_all(&download.destination).map(|()| Stamp::of(&download.object));
                    break made.map_err(cannot_write(&download.destination));
                }
                outcome => break outcome,
            }
        };
        download.progress.arrived(0);
        Ok((download.destination.clone(), outcome.map_err(|error| error.about(&download.url))?))
    }

    async fn try_once(self: Arc<Self>) -> Result<Stamp, Trouble> {
        let partial = self.claim().await?;
        let listed = Stamp::of(&self.object);
        if listed.is_on(&self.destination) {
            self.progress.arrived(self.object.size);
            return Ok(listed);
        }
        partial.empty().map_err(cannot_write(&self.destination))?;
        let options = GetOptions { head: self.object.size > RANGE_BYTES, ..GetOptions::default() };
        let get = || self.store.get_opts(&self.object.location, options.clone());
        let mut first = self.progress.persist(&self.url, get).await?;
        let (object, headers) =
            (first.meta.clone(), first.extensions.remove::<HeaderMap>().unwrap_or_default());
        if headers.get("x-goog-stored-content-encoding").is_some_and(|encoding| encoding == "gzip") {
            let why =
                "it is stored with Content-Encoding: gzip, which the agent does not unpack; upload it plain";
            return Err(Trouble::Lasting(why.into()));
        }
        let transfer = Transfer {
            download: self.clone(),
            file: partial.file.clone(),
            etag: object.e_tag.clone(),
            written: Arc::default(),
        };
        let mut checksum = Checksum::offered(&headers);
        let filled = match options.head {
            true => transfer.copy_in_ranges(object.size, &mut checksum).await,
            false => transfer.copy(0..object.size, Some(first), &mut checksum).await,
        };
        let filled =
            filled.and_then(|()| checksum.map_or(Ok(()), Checksum::verify).map_err(Trouble::Damaged));
        filled.inspect_err(|_| self.progress.discarded(transfer.written.load(Ordering::Relaxed)))?;
        let stamp = Stamp::of(&object);
        partial.finish(&self.destination, stamp).map_err(cannot_write(&self.destination))?;
        Ok(stamp)
    }

    /// Waits for any other agent that is fetching the same file, as long as that gets on.
    async fn claim(&self) -> Result<Partial, Trouble> {
        let mut seen = None;
        loop {
            if let Some(partial) =
                Partial::claim(&self.destination).map_err(cannot_write(&self.destination))?
            {
                return Ok(partial);
            }
            let touched =
                fs::metadata(Partial::path_for(&self.destination)).and_then(|file| file.modified()).ok();
            if std::mem::replace(&mut seen, touched) != touched {
                self.progress.arrived(0);
            }
            self.progress.note(format!("another agent is writing {}", self.destination.display()));
            tokio::time::sleep(LOCK_POLL).await;
        }
    }
}

impl Transfer {
    async fn copy_in_ranges(&self, size: u64, checksum: &mut Option<Checksum>) -> Result<(), Trouble> {
        let ranges = (0..size)
            .step_by(RANGE_BYTES as usize)
            .map(|start| start..size.min(start.saturating_add(RANGE_BYTES)));
        let start = |range: Range<u64>| {
            // A task goes on while this one sums, and a set ends it when dropped.
            let mut task = JoinSet::new();
            let (transfer, own) = (self.clone(), range.clone());
            task.spawn(async move { transfer.copy(own, None, &mut None).await });
            async move {
                let copied = task.join_next().await.and_then(Result::ok);
                copied.unwrap_or(Err(Trouble::Lasting("its task was lost".into()))).map(|()| range)
            }
        };
        let mut copied = stream::iter(ranges).map(start).buffered(RANGES_AT_ONCE);
        while let Some(range) = copied.next().await.transpose()? {
            if let Some(checksum) = checksum {
                // Read back in order, so that no range waits in memory for an earlier one.
                let summed = read_in_pieces(&self.file, range, |piece| {
                    checksum.update(piece);
                    Ok(())
                });
                summed.map_err(cannot_write(&self.download.destination))?;
            }
        }
        Ok(())
    }

    /// `body` is the reply, if the range has been asked for already. After a cut it goes on from where it was.
    async fn copy(
        &self,
        mut range: Range<u64>,
        mut body: Option<GetResult>,
        checksum: &mut Option<Checksum>,
    ) -> Result<(), Trouble> {
        let (Download { url, progress, .. }, mut backoff) = (&*self.download, Backoff::for_buckets());
        let _permit = if body.is_none() { progress.ranges.acquire().await.ok() } else { None };
        loop {
            match self.receive(&mut range, body.take(), checksum).await {
                Err(Trouble::Passing(why)) => progress.note_retry(url, &why),
                outcome => return outcome,
            }
            backoff.pause().await;
        }
    }

    async fn receive(
        &self,
        range: &mut Range<u64>,
        body: Option<GetResult>,
        checksum: &mut Option<Checksum>,
    ) -> Result<(), Trouble> {
        let Download { store, object, progress, .. } = &*self.download;
        let options = GetOptions {
            range: Some(range.clone().into()),
            if_match: self.etag.clone(),
            ..GetOptions::default()
        };
        let reply = match body {
            Some(body) => body,
            None => progress.promptly(store.get_opts(&object.location, options)).await??,
        };
        // Not every server heeds If-Match.
        if reply.meta.e_tag != self.etag {
            return Err(Trouble::changed());
        }
        match reply.payload {
            GetResultPayload::Stream(mut pieces) => {
                while let Some(piece) = progress.promptly(pieces.next()).await?.transpose()? {
                    self.write(range, &piece, checksum).map_err(cannot_write(&self.download.destination))?;
                }
            }
            GetResultPayload::File(source, path) => {
                let before = source.metadata().and_then(|file| file.modified()).ok();
                let copied =
                    read_in_pieces(&source, range.clone(), |piece| self.write(range, piece, checksum));
                if source.metadata().and_then(|file| file.modified()).ok() != before {
                    return Err(Trouble::changed());
                }
                copied
                    .map_err(|error| Trouble::Lasting(format!("cannot copy {}: {error}", path.display())))?;
            }
        }
        if range.is_empty() { Ok(()) } else { Err(Trouble::Passing("the reply ended early".into())) }
    }

    fn write(&self, range: &mut Range<u64>, piece: &[u8], checksum: &mut Option<Checksum>) -> io::Result<()> {
        let length = piece.len() as u64;
        if length > range.end - range.start {
            return Err(io::Error::other("the store sent more than it was asked for"));
        }
        self.file.write_all_at(piece, range.start)?;
        checksum.iter_mut().for_each(|checksum| checksum.update(piece));
        range.start += length;
        self.written.fetch_add(length, Ordering::Relaxed);
        self.download.progress.arrived(length);
        Ok(())
    }
}

fn read_in_pieces(
    file: &File,
    mut range: Range<u64>,
    mut take: impl FnMut(&[u8]) -> io::Result<()>,
) -> io::Result<()> {
    let mut buffer = Vec::new();
    while !range.is_empty() {
        buffer.resize((range.end - range.start).min(BUFFER_BYTES) as usize, 0);
        file.read_exact_at(&mut buffer, range.start)?;
        range.start += buffer.len() as u64;
        take(&buffer)?;
    }
    Ok(())
}
