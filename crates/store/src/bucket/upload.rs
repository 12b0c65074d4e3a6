//! Storing objects, large ones in parts side by side. Each request is retried by itself, so what has arrived stays.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use object_store::multipart::PartId;
use object_store::path::Path as Key;
use object_store::{MultipartId, ObjectStoreExt, PutPayload};
use paceline_plan::location::Location;

use super::multipart::Multipart;
use super::payload::Memory;
use super::{Payload, Progress, Store, Trouble, key, lock, side_by_side};

/// An object up to this size is one request.
const PART_BYTES: u64 = 8 << 20;
/// Both stores allow no more to an object.
const MOST_PARTS: u64 = 10_000;
/// Of one object. Those that are sent also wait for memory.
const PARTS_AT_ONCE: usize = 32;
/// S3 copies up to 5 GiB in one request, but shows no progress meanwhile.
const WHOLE_COPY_BYTES: u64 = 64 << 20;
/// A copy takes no memory. It reserves this much, which limits how many run at once.
const COPY_WEIGHT: u64 = 1 << 20;
/// For an upload that another machine has aborted.
const TRIES: u32 = 3;

/// The multipart uploads that have been begun or found, and not ended. It outlives an uploader that gave up.
#[derive(Clone, Default)]
pub(crate) struct Unfinished(Arc<Mutex<Vec<(Key, MultipartId)>>>);

impl Unfinished {
    pub(crate) fn is_empty(&self) -> bool {
        lock(&self.0).is_empty()
    }

    fn forget(&self, id: &str) {
        lock(&self.0).retain(|(_, its)| its != id);
    }
}

#[derive(Clone)]
pub(crate) struct Uploader {
    store: Store,
    progress: Progress,
    unfinished: Unfinished,
    memory: Arc<Memory>,
}

struct Object {
    url: Location,
    key: Key,
    payload: Payload,
    twin: Option<Key>,
}

/// They depend only on the size, so that another agent can go on with an upload.
fn ranges(size: u64) -> impl Iterator<Item = Range<u64>> {
    let step = PART_BYTES.max(size.div_ceil(MOST_PARTS));
    (0..size).step_by(step as usize).map(move |start| start..size.min(start.saturating_add(step)))
}

impl Uploader {
    pub(crate) fn new(store: Store, progress: &Progress, unfinished: &Unfinished) -> Self {
        Self {
            store,
            progress: progress.clone(),
            unfinished: unfinished.clone(),
            memory: Memory::new().into(),
        }
    }

    /// `twin` is an object with the same content. The store copies that if it can, and it need not be there any more.
    pub(crate) async fn put(
        &self,
        url: &Location,
        payload: Payload,
        twin: Option<Key>,
    ) -> Result<(), Trouble> {
        let (size, multipart) = (payload.size(), self.store.multipart.as_ref());
        let mut object = Object { url: url.clone(), key: key(url)?, payload, twin };
        let is_copied_whole = size <= WHOLE_COPY_BYTES || !multipart.is_some_and(|it| it.copies_ranges());
        if let Some(twin) = object.twin.take_if(|_| is_copied_whole)
            && self.copy(url, size, || self.store.copy(&twin, &object.key)).await.is_some()
        {
            return Ok(());
        }
        match multipart {
            _ if size <= PART_BYTES => {
                self.send(&object, 0..size, |bytes| self.store.put(&object.key, bytes)).await.map(drop)
            }
            Some(multipart) => self.put_in_parts(multipart, object.into()).await,
            None => self.put_in_order(&object).await,
        }
    }

    async fn send<T, F: Future<Output = object_store::Result<T>>>(
        &self,
        object: &Object,
        range: Range<u64>,
        ask: impl Fn(PutPayload) -> F,
    ) -> Result<T, Trouble> {
        let length = range.end - range.start;
        let _room = self.memory.reserve(length).await;
        let bytes = object.payload.read(range, &self.memory)?;
        let answer = self.progress.persist(&object.url, || ask(bytes.clone())).await?;
        self.progress.arrived(length);
        Ok(answer)
    }

    /// Whatever is wrong, the bytes can still be sent.
    async fn copy<T, E: Into<Trouble>, F: Future<Output = Result<T, E>>>(
        &self,
        url: &Location,
        length: u64,
        ask: impl Fn() -> F,
    ) -> Option<T> {
        let _room = self.memory.reserve(COPY_WEIGHT).await;
        self.progress.try_a_few_times(url, ask).await.ok().inspect(|_| self.progress.arrived(length))
    }

    /// Into a folder, which may be a mounted bucket that takes no other order. Dropping the upload removes it.
    async fn put_in_order(&self, object: &Object) -> Result<(), Trouble> {
        let mut upload = self.store.put_multipart(&object.key).await?;
        for range in ranges(object.payload.size()) {
            let length = range.end - range.start;
            let _room = self.memory.reserve(length).await;
            upload.put_part(object.payload.read(range, &self.memory)?).await?;
            self.progress.arrived(length);
        }
        Ok(upload.complete().await.map(drop)?)
    }

    async fn put_in_parts(&self, multipart: &Arc<Multipart>, object: Arc<Object>) -> Result<(), Trouble> {
        let (Object { url, key, payload, .. }, mut tries) = (&*object, 1);
        loop {
            let (id, arrived) = self.begin(multipart, &object).await?;
            let outcome = self.finish(multipart, &object, &id, arrived).await;
            if matches!(outcome, Ok(()) | Err(Trouble::Missing(_))) {
                self.unfinished.forget(&id);
            }
            if !matches!(outcome, Err(Trouble::Missing(_))) || tries == TRIES {
                return outcome;
            }
            // It is gone also if it has been completed, by another machine or by a request whose reply was lost.
            if self
                .progress
                .persist(url, || self.store.head(key))
                .await
                .is_ok_and(|it| it.size == payload.size())
            {
                return Ok(());
            }
            tries += 1;
        }
    }

    /// Goes on with an unfinished upload, if there is one.
    async fn begin(
        &self,
        multipart: &Multipart,
        Object { url, key, .. }: &Object,
    ) -> Result<(MultipartId, BTreeMap<usize, (PartId, u64)>), Trouble> {
        let known = lock(&self.unfinished.0).iter().find(|(its, _)| its == key).cloned();
        if let Some((_, id)) = known {
            // Without leave to list its parts, all are sent again.
            let arrived = self.progress.try_a_few_times(url, || multipart.arrived(key, &id)).await;
            return Ok((id, arrived.unwrap_or_default()));
        }
        let id = self.progress.persist(url, || multipart.parts.create_multipart(key)).await?;
        lock(&self.unfinished.0).push((key.clone(), id.clone()));
        Ok((id, BTreeMap::new()))
    }

    async fn finish(
        &self,
        multipart: &Arc<Multipart>,
        object: &Arc<Object>,
        id: &MultipartId,
        mut arrived: BTreeMap<usize, (PartId, u64)>,
    ) -> Result<(), Trouble> {
        let put_one = |(index, range): (usize, Range<u64>)| {
            let (this, multipart, object, id) = (self.clone(), multipart.clone(), object.clone(), id.clone());
            let kept = arrived.remove(&index).filter(|(_, size)| *size == range.end - range.start);
            async move {
                match kept {
                    Some((part, _)) => Ok((index, part)),
                    None => Ok((index, this.put_part(&multipart, &object, &id, index, range).await?)),
                }
            }
        };
        let mut parts =
            side_by_side(PARTS_AT_ONCE, ranges(object.payload.size()).enumerate().map(put_one)).await?;
        parts.sort_unstable_by_key(|(index, _)| *index);
        let parts = Vec::from_iter(parts.into_iter().map(|(_, part)| part));
        let complete = || multipart.parts.complete_multipart(&object.key, id, parts.clone());
        let outcome = self.progress.persist(&object.url, complete).await;
        if matches!(outcome, Err(Trouble::Lasting(_))) {
            // The store would refuse these parts again.
            self.abort_one(&object.url, &object.key, id).await;
        }
        outcome.map(drop)
    }

    async fn put_part(
        &self,
        multipart: &Multipart,
        object: &Object,
        id: &MultipartId,
        index: usize,
        range: Range<u64>,
    ) -> Result<PartId, Trouble> {
        let Object { url, key, twin, .. } = object;
        if let Some(twin) = twin {
            let copy = || multipart.copy_range((twin, &range), (key, id, index));
            if let Some(part) = self.copy(url, range.end - range.start, copy).await {
                return Ok(part);
            }
        }
        self.send(object, range, |bytes| multipart.parts.put_part(key, id, index, bytes)).await
    }

    /// Takes over the uploads that anyone has left in that folder, if it may list them.
    pub(crate) async fn adopt(&self, folder: &Location) {
        let (Some(multipart), Ok(key)) = (&self.store.multipart, key(folder)) else { return };
        let found = self.progress.try_a_few_times(folder, || multipart.unfinished(&key)).await;
        let mut known = lock(&self.unfinished.0);
        known.extend(found.unwrap_or_default());
        known.sort_unstable();
        known.dedup();
    }

    /// All that are unfinished, as the store charges for their parts.
    pub(crate) async fn abort(&self, folder: &Location) {
        let all = lock(&self.unfinished.0).clone();
        futures_util::future::join_all(all.iter().map(|(key, id)| self.abort_one(folder, key, id))).await;
    }

    async fn abort_one(&self, url: &Location, key: &Key, id: &MultipartId) {
        // Even if the store refuses, so that nothing is added to it.
        self.unfinished.forget(id);
        if let Some(multipart) = &self.store.multipart {
            let _ = self.progress.try_a_few_times(url, || multipart.parts.abort_multipart(key, id)).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_parts_of_any_size_are_few_enough_and_leave_no_gap() {
        for size in [PART_BYTES + 1, PART_BYTES * MOST_PARTS + 1, 100_000_000_000, 5 << 40] {
            let parts = Vec::from_iter(ranges(size));
            assert!(parts.len() as u64 <= MOST_PARTS && parts.windows(2).all(|it| it[0].end == it[1].start));
            assert_eq!((parts[0].start, parts[parts.len() - 1].end), (0, size));
        }
    }
}
