//! Named numbers, of a machine or of a rank. The status, the metrics and the page show any, whatever its name.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::text;

/// As in Prometheus, its name ends in its unit: `_bytes`, `_seconds` or `_ratio`.
#[derive(Clone, Copy, Debug)]
pub struct Gauge {
    pub name: &'static str,
    pub help: &'static str,
}

// These have fields of their own in the protocol and the status. A monitor declares any others itself.
pub const MEMORY: [Gauge; 2] = [
    Gauge { name: "memory_used_bytes", help: "The container's working set" },
    Gauge { name: "memory_limit_bytes", help: "The container's limit" },
];
pub const SHM: [Gauge; 2] = [
    Gauge { name: "shm_used_bytes", help: "What /dev/shm holds" },
    Gauge { name: "shm_size_bytes", help: "What /dev/shm can hold" },
];
pub const CPU_THROTTLED: Gauge = Gauge {
    name: "cpu_throttled_ratio",
    help: "The share of recent periods in which the CPU limit held it back",
};
pub const CPU: Gauge =
    Gauge { name: "cpu_cores", help: "The CPUs that a rank and its descendants keep busy" };
pub const RESIDENT: Gauge =
    Gauge { name: "memory_bytes", help: "The resident memory of a rank and its descendants" };

type Name = Cow<'static, str>;

/// A list and not a map, since a coordinator keeps one for each of many thousands of ranks.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(from = "BTreeMap<Name, f64>", into = "BTreeMap<Name, f64>")]
pub struct Samples(Vec<(Name, f64)>);

impl Samples {
    pub fn with(mut self, gauge: Gauge, value: Option<f64>) -> Self {
        self.extend(value.map(|value| (gauge.name.into(), value)));
        self
    }

    pub fn with_space(self, [used, limit]: [Gauge; 2], space: Option<Memory>) -> Self {
        let bytes = space.and_then(|space| space.limit);
        self.with(used, space.map(|space| space.used as f64)).with(limit, bytes.map(|bytes| bytes as f64))
    }

    pub fn get(&self, gauge: Gauge) -> Option<f64> {
        self.iter().find(|(name, _)| *name == gauge.name).map(|(_, value)| value)
    }

    pub fn space(&self, [used, limit]: [Gauge; 2]) -> Option<Memory> {
        Some(Memory { used: self.get(used)? as u64, limit: self.get(limit).map(|bytes| bytes as u64) })
    }

    pub fn take(&mut self, gauge: Gauge) -> Option<f64> {
        let index = self.0.iter().position(|(name, _)| name == gauge.name)?;
        Some(self.0.remove(index).1)
    }

    pub fn take_space(&mut self, gauges: [Gauge; 2]) -> Option<Memory> {
        self.space(gauges).inspect(|_| _ = gauges.map(|gauge| self.take(gauge)))
    }

    /// By name.
    pub fn iter(&self) -> impl Iterator<Item = (&str, f64)> {
        self.0.iter().map(|(name, value)| (&**name, *value))
    }

    /// As they are `age` after they were taken: those named `_age_seconds` have gone on counting.
    pub(crate) fn aged(mut self, age: Duration) -> Self {
        for (_, value) in self.0.iter_mut().filter(|(name, _)| name.ends_with("_age_seconds")) {
            // A peer's value may be near the largest number.
            *value = ((*value + age.as_secs_f64()) * 1000.0) as u64 as f64 / 1000.0;
        }
        self
    }

    /// Each one's label and value, for people.
    pub fn in_words(&self) -> impl Iterator<Item = (String, String)> {
        self.iter().map(|(name, value)| {
            let (label, value) = match name.rsplit_once('_') {
                Some((label, "bytes")) => (label, text::bytes(value as u64)),
                Some((label, "seconds")) => {
                    (label, text::duration(Duration::from_millis((value * 1000.0) as u64)))
                }
                Some((label, "ratio")) => (label, text::percent(value)),
                _ => (name, value.to_string()),
            };
            (label.replace('_', " "), value)
        })
    }
}

impl Extend<(Name, f64)> for Samples {
    fn extend<I: IntoIterator<Item = (Name, f64)>>(&mut self, samples: I) {
        // JSON has no NaN.
        for sample in samples.into_iter().filter(|(_, value)| value.is_finite()) {
            self.0.retain(|(name, _)| *name != sample.0);
            self.0.insert(self.0.partition_point(|(name, _)| *name < sample.0), sample);
        }
    }
}

impl IntoIterator for Samples {
    type Item = (Name, f64);
    type IntoIter = std::vec::IntoIter<Self::Item>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.into_iter()
    }
}

impl From<BTreeMap<Name, f64>> for Samples {
    fn from(samples: BTreeMap<Name, f64>) -> Self {
        Self(Vec::from_iter(samples))
    }
}

impl From<Samples> for BTreeMap<Name, f64> {
    fn from(samples: Samples) -> Self {
        Self::from_iter(samples)
    }
}

/// How much is used of a pod's memory or of a file system, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Memory {
    pub used: u64,
    pub limit: Option<u64>,
}

impl Memory {
    pub fn is_nearly_full(&self) -> bool {
        self.limit.is_some_and(|limit| self.used >= limit - limit / 10)
    }
}

/// A pod's memory, and how much of that its /dev/shm holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Footprint {
    pub memory: Memory,
    pub shm: u64,
}

impl Footprint {
    pub fn is_mostly_shm(&self) -> bool {
        self.memory.limit.is_some_and(|limit| self.shm >= limit / 2)
    }
}

impl fmt::Display for Memory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&text::bytes(self.used))?;
        self.limit.map_or(Ok(()), |limit| write!(f, " of {}", text::bytes(limit)))
    }
}
