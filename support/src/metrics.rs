//! One scrape's metrics. They are derived from state each time, so no series outlives its subject.

use std::sync::atomic::AtomicU64;

use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use paceline_model::Histogram;
use prometheus_client::encoding::{EncodeMetric, MetricEncoder, NoLabelSet, prometheus_text};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

/// Values must need no escaping: job names and our own words do not.
pub type Labels = Vec<(&'static str, String)>;

pub struct Scrape(Registry);

impl Default for Scrape {
    fn default() -> Self {
        Self(Registry::with_prefix("paceline"))
    }
}

impl Scrape {
    pub fn gauge(&mut self, name: &str, help: &str, samples: impl IntoIterator<Item = (Labels, f64)>) {
        let family = Family::<Labels, Gauge<f64, AtomicU64>>::default();
        for (labels, value) in samples {
            family.get_or_create(&labels).set(value);
        }
        self.0.register(name, help, family);
    }

    /// The name gains `_total`.
    pub fn counter(&mut self, name: &str, help: &str, samples: impl IntoIterator<Item = (Labels, f64)>) {
        let family = Family::<Labels, Counter<f64, AtomicU64>>::default();
        for (labels, value) in samples {
            family.get_or_create(&labels).inc_by(value);
        }
        self.0.register(name, help, family);
    }

    pub fn histogram(
        &mut self,
        name: &str,
        help: &str,
        samples: impl IntoIterator<Item = (Labels, Histogram)>,
    ) {
        self.0.register(name, help, Histograms(samples.into_iter().collect()));
    }
}

#[derive(Debug)]
struct Histograms(Vec<(Labels, Histogram)>);

impl EncodeMetric for Histograms {
    fn encode(&self, mut encoder: MetricEncoder) -> std::fmt::Result {
        self.0.iter().try_for_each(|(labels, histogram)| {
            let buckets = histogram.buckets();
            encoder.encode_family(labels)?.encode_histogram::<NoLabelSet>(
                histogram.sum,
                buckets.iter().map(|(_, count)| count).sum(),
                &buckets,
                None,
            )
        })
    }

    fn metric_type(&self) -> MetricType {
        MetricType::Histogram
    }
}

impl IntoResponse for Scrape {
    fn into_response(self) -> Response {
        let mut text = String::new();
        match prometheus_text::encode(&mut text, &self.0) {
            Ok(()) => {
                ([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text).into_response()
            }
            Err(_) => StatusCode::INTERNAL_SERVER_ERROR.into_response(),
        }
    }
}
