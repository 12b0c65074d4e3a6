//! A leader that exited at once would take its job's failure with it, between two of Prometheus's scrapes.

use std::time::{Duration, Instant};

/// Prometheus has found a new pod and scraped it by then, if it is going to.
const FIRST_SCRAPE_WITHIN: Duration = Duration::from_secs(25);
/// A little more than the longest usual interval.
const NEXT_SCRAPE_WITHIN: Duration = Duration::from_secs(65);

/// Until when a scrape is worth waiting for. Only on Kubernetes is a port scraped without its owner's doing.
pub(super) fn deadline(born: Instant, scraped: Option<Instant>, is_on_kubernetes: bool) -> Instant {
    match scraped {
        _ if !is_on_kubernetes => born,
        Some(scraped) => scraped + NEXT_SCRAPE_WITHIN,
        None => born + FIRST_SCRAPE_WITHIN,
    }
}
