//! Fetching all that a machine needs, under one deadline.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use paceline_model::{Failure, FailureKind, Fetched, text};
use paceline_plan::buckets::Settings;
use paceline_plan::location::Location;
use paceline_plan::partition;

use super::download::Download;
use super::error::Trouble;
use super::listing::Lister;
use super::progress::Progress;
use super::store::{self, Access};
use super::{on_own_threads, side_by_side, space, stamp};

const FILES_AT_ONCE: usize = 16;
const MOST_THREADS: usize = 8;
const BETWEEN_REPORTS: Duration = Duration::from_secs(5);

pub enum Source {
    Prefix {
        url: Location,
        folder: PathBuf,
    },
    /// DGL's partition JSON, and the files of one part if that is known yet.
    Partition {
        url: Location,
        stage_dir: PathBuf,
        machines: u32,
        part: Option<u32>,
    },
}

impl Source {
    fn url(&self) -> &Location {
        let (Self::Prefix { url, .. } | Self::Partition { url, .. }) = self;
        url
    }
}

/// A view of a fetch that is under way.
pub struct Fetching(Progress);

impl Fetching {
    pub fn begin(
        settings: &Settings,
        sources: Vec<Source>,
    ) -> (Self, impl Future<Output = Result<(), Box<Failure>>> + use<>) {
        let (progress, settings) = (Progress::new(settings.timeout / 3), settings.clone());
        let names = sources.iter().map(|source| source.url().to_string()).collect::<Vec<_>>().join(", ");
        let threads = std::thread::available_parallelism().map_or(1, usize::from).clamp(2, MOST_THREADS);
        let (timeout, fetch) =
            (settings.timeout, Fetch { settings, progress: progress.clone(), names: names.clone() });
        let (view, work) =
            (Self(progress.clone()), on_own_threads(threads, async move { fetch.run(&sources).await }));
        let outcome = async move {
            tokio::select! {
                outcome = work => outcome.unwrap_or_else(|why| Err(failure(&why).into())),
                stalled = watch(&progress, &names, timeout) => Err(stalled.into()),
            }
        };
        (view, outcome)
    }

    pub fn progress(&self) -> Fetched {
        self.0.fetched()
    }
}

fn failure(why: &str) -> Failure {
    Failure::new(FailureKind::Check, None, format!("cannot fetch: {why}"))
}

/// Logs the progress, and ends only if there is none. It runs where a hung disk cannot stop it.
async fn watch(progress: &Progress, names: &str, timeout: Duration) -> Failure {
    let mut before = 0;
    loop {
        let (progressed_at, error) = progress.last_progress();
        if progressed_at.elapsed() >= timeout {
            let why = error.unwrap_or_else(|| format!("{names}: the store or the disk does not answer"));
            let summary = format!("cannot fetch: nothing arrived for {}: {why}", text::duration(timeout));
            return Failure::new(FailureKind::Absent, None, summary)
                .with_hint("check that this pod can reach the store, or raise --stage-timeout");
        }
        let pause = timeout.saturating_sub(progressed_at.elapsed()).min(BETWEEN_REPORTS);
        tokio::time::sleep(pause).await;
        let fetched = progress.fetched();
        if fetched.bytes > before {
            tracing::info!("{fetched}, at {}", rate(fetched.bytes - before, pause));
        }
        before = fetched.bytes;
    }
}

fn rate(bytes: u64, time: Duration) -> String {
    format!("{}/s", text::bytes((bytes as f64 / time.as_secs_f64().max(0.001)) as u64))
}

fn total_bytes(downloads: &[Download]) -> u64 {
    downloads.iter().fold(0, |sum, download| sum.saturating_add(download.object.size))
}

struct Fetch {
    settings: Settings,
    progress: Progress,
    names: String,
}

impl Fetch {
    async fn run(&self, sources: &[Source]) -> Result<(), Box<Failure>> {
        match self.fetch_all(sources).await {
            Ok(()) => Ok(()),
            Err(Trouble::Forbidden(why)) => {
                // Each trouble begins with its URL.
                let is_its = |url: &&Location| why.starts_with(&url.at("").to_string());
                let Some(url) = sources.iter().map(Source::url).find(is_its) else {
                    return Err(failure(&why).into());
                };
                let hint = store::missing_role(&self.settings, url, Access::Read).await;
                Err(failure(&why).with_hint(&hint).into())
            }
            Err(trouble) => Err(failure(trouble.text()).into()),
        }
    }

    async fn fetch_all(&self, sources: &[Source]) -> Result<(), Trouble> {
        // Where two sources have one file, the later stands.
        let mut wanted = BTreeMap::new();
        for source in sources {
            let downloads = self.list(source).await?;
            wanted.extend(downloads.into_iter().map(|download| (download.destination.clone(), download)));
        }
        let (count, began) = (wanted.len(), Instant::now());
        let mut downloads = Vec::from_iter(wanted.into_values());
        downloads.retain(|download| {
            self.progress.arrived(0);
            !download.is_there()
        });
        let bytes = total_bytes(&downloads);
        let (names, files, size) =
            (&self.names, text::counted(downloads.len() as u64, "file"), text::bytes(bytes));
        match count - downloads.len() {
            _ if count == 0 => return Ok(()),
            _ if downloads.is_empty() => {
                tracing::info!("{names} is here already");
                return Ok(());
            }
            0 => tracing::info!("fetching {files} of {size} from {names}"),
            kept => tracing::info!("fetching {files} of {size} from {names}; {kept} more are here already"),
        }
        self.download(downloads).await?;
        let took = began.elapsed();
        tracing::info!("fetched {size} in {}, at {}", text::duration(took), rate(bytes, took));
        Ok(())
    }

    async fn list(&self, source: &Source) -> Result<Vec<Download>, Trouble> {
        let url = source.url();
        let store = store::open(&self.settings, url, Access::Read).map_err(|error| error.about(url))?;
        let lister = Lister { store, progress: self.progress.clone() };
        match source {
            Source::Prefix { folder, .. } => lister.prefix(url, folder).await,
            Source::Partition { stage_dir, machines, part, .. } => {
                let copy = url.copy_in(stage_dir);
                let json = Some(lister.object(url, copy.clone()).await?).filter(|json| !json.is_there());
                self.download(Vec::from_iter(json)).await?;
                let listing = partition::read(std::fs::read(&copy), url, *machines, part.unwrap_or(0))
                    .map_err(Trouble::Lasting)?;
                if part.is_some() { lister.part(url, &listing, stage_dir).await } else { Ok(Vec::new()) }
            }
        }
    }

    async fn download(&self, mut downloads: Vec<Download>) -> Result<(), Trouble> {
        space::make_room(&downloads)?;
        downloads.retain(|download| !download.is_there());
        self.progress.expect(total_bytes(&downloads));
        // The largest first, so that none is left to run alone at the end.
        downloads.sort_by_key(|download| download.object.size);
        let stamped = side_by_side(FILES_AT_ONCE, downloads.into_iter().rev().map(Download::run)).await?;
        if !stamped.is_empty() {
            stamp::settle_later(stamped);
        }
        Ok(())
    }
}
