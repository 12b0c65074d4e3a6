//! Accelerator types, such as v3-32 or v5litepod-16.

use std::fmt;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Kind {
    family: &'static str,
    /// Cores in some families, and chips in others.
    size: u32,
}

/// Each family, and how much of its size one host of a pod has.
const FAMILIES: &[(&str, u32)] =
    &[("v2", 8), ("v3", 8), ("v4", 8), ("v5p", 8), ("tpu7x", 8), ("v5litepod", 4), ("v5e", 4), ("v6e", 4)];

impl Kind {
    pub(super) fn parse(text: &str) -> Result<Self, String> {
        let text = text.to_ascii_lowercase();
        let known = text.trim_start_matches("preemptible-").rsplit_once('-').and_then(|(family, size)| {
            let &(family, per_host) = FAMILIES.iter().find(|(known, _)| *known == family)?;
            let size = size
                .parse()
                .ok()
                .filter(|size: &u32| *size > 0 && (size.is_multiple_of(per_host) || *size == 1))?;
            Some(Self { family, size })
        });
        known.ok_or_else(|| "expected a TPU type, such as v3-8, v4-32, v5litepod-16 or v6e-8".into())
    }

    pub(super) fn v3(hosts: u32) -> Self {
        Self { family: "v3", size: hosts * 8 }
    }

    /// How many hosts it can have. Eight chips of v5e or v6e come as one host or as two.
    pub(super) fn hosts(&self) -> Vec<u32> {
        match FAMILIES.iter().find(|(family, _)| *family == self.family) {
            Some((_, 4)) if self.size == 8 => vec![1, 2],
            Some((_, per_host)) => vec![self.size.div_ceil(*per_host)],
            None => Vec::new(),
        }
    }

    /// As XRT counts them: a v4 chip's two cores are one device.
    pub(super) fn devices_per_host(&self) -> u32 {
        if self.family == "v4" { 4 } else { 8 }
    }

    pub(super) fn host_bounds(&self) -> Option<&'static str> {
        Some(match (self.family, self.size) {
            ("v2" | "v3" | "v4", 8) => "1,1,1",
            ("v2" | "v3", 32) => "2,2,1",
            ("v3", 64) => "2,4,1",
            ("v2" | "v3", 128) => "4,4,1",
            ("v2" | "v3", 256) => "4,8,1",
            ("v2" | "v3", 512) => "8,8,1",
            ("v4", 16) => "1,1,2",
            ("v4", 32) => "1,1,4",
            ("v4", 64) => "1,2,4",
            ("v4", 128) => "2,2,4",
            _ => return None,
        })
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.family, self.size)
    }
}
