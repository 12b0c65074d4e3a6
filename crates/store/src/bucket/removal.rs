//! Deleting many objects, in batches side by side.

use std::sync::Mutex;

use futures_util::{StreamExt, TryStreamExt, stream};
use object_store::path::Path as Key;
use paceline_plan::location::Location;

use super::{Progress, Store, Trouble, lock};

/// One request to S3. To Cloud Storage, a batch is ten requests at a time.
const BATCH: usize = 250;
const BATCHES_AT_ONCE: usize = 4;

/// The keys are under `url`. One that has gone already is no trouble.
pub(crate) async fn remove(
    store: &Store,
    url: &Location,
    keys: &[Key],
    progress: &Progress,
) -> Result<(), Trouble> {
    let remove_batch = async |batch: &[Key]| {
        let left = Mutex::new(batch.to_vec());
        let ask = || async {
            let keys = lock(&left).clone();
            let answers = store.delete_stream(stream::iter(keys.clone()).map(Ok).boxed());
            let (mut answers, mut outcome) = (answers.zip(stream::iter(keys)), Ok(()));
            while let Some((answer, key)) = answers.next().await {
                match answer.map_err(Trouble::from) {
                    Ok(_) | Err(Trouble::Missing(_)) => {
                        lock(&left).retain(|it| *it != key);
                        progress.arrived(0);
                    }
                    Err(trouble) => outcome = Err(trouble),
                }
            }
            outcome
        };
        progress.persist(url, ask).await
    };
    stream::iter(keys.chunks(BATCH)).map(Ok).try_for_each_concurrent(BATCHES_AT_ONCE, &remove_batch).await
}
