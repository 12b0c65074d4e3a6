//! What to fetch, where to upload, and how to reach the stores.

use std::path::PathBuf;
use std::time::Duration;

use crate::location::{Location, Scheme};
use crate::options::{GCS_URL, STAGE, STAGE_DIR, STAGE_TIMEOUT, UPLOAD};
use crate::settings::{Env, Reader};
use crate::{google, parse};

#[derive(Clone)]
pub struct Settings {
    pub stages: Vec<(Location, PathBuf)>,
    pub stage_dir: Option<PathBuf>,
    pub upload: Option<Location>,
    /// How long a fetch may get nowhere.
    pub timeout: Duration,
    pub google: google::Settings,
    pub gcs_url: String,
    /// The `AWS_*` variables and the authorities to trust.
    pub env: Env,
}

impl Settings {
    pub(crate) fn read(reader: &mut Reader) -> Self {
        let is_for_stores = |name: &str| name.starts_with("AWS_") || name == "SSL_CERT_FILE";
        let env = reader.env().iter().filter(|(name, _)| name.to_str().is_some_and(is_for_stores));
        Self {
            env: env.collect(),
            stages: reader.each(STAGE, stages).concat(),
            stage_dir: reader.get(STAGE_DIR, parse::absolute_path),
            upload: reader.get(UPLOAD, Location::parse),
            timeout: reader.value(STAGE_TIMEOUT, parse::duration_from(Duration::from_secs(1))),
            google: google::Settings::read(reader),
            gcs_url: reader.value(GCS_URL, parse::url),
        }
    }
}

/// One variable must hold them all, so a URL after a comma or white space begins another.
fn stages(value: &str) -> Result<Vec<(Location, PathBuf)>, String> {
    let is_separator = |c: char| c == ',' || c.is_whitespace();
    let mut pairs: Vec<String> = Vec::new();
    for word in value.split_inclusive(is_separator) {
        let is_url = Scheme::ALL.iter().any(|scheme| word.starts_with(&format!("{}://", scheme.name())));
        match pairs.last_mut().filter(|_| !is_url) {
            Some(pair) => pair.push_str(word),
            None => pairs.push(word.into()),
        }
    }
    parse::text(value)?;
    pairs.iter().map(|pair| stage(pair.trim_end_matches(is_separator))).collect()
}

/// Both sides may have a `=` of their own, as in `gs://b/day=1=/data/day=1`.
fn stage(pair: &str) -> Result<(Location, PathBuf), String> {
    let sign = pair.find("=/").or_else(|| pair.find("=./")).or_else(|| pair.rfind('='));
    let sides = sign.and_then(|sign| Some((pair.get(..sign)?.trim(), pair.get(sign + 1..)?.trim())));
    match sides.filter(|(_, folder)| !folder.is_empty() && !folder.contains("://")) {
        Some((url, folder)) => Ok((Location::parse(url)?, folder.into())),
        None => Err("expected URL=DIR, such as gs://bucket/code=/code".into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_of_stages_is_split_only_where_a_url_begins() {
        let read = |value| {
            let pairs = stages(value)?.into_iter().map(|(url, to)| format!("{url} > {}", to.display()));
            Ok::<_, String>(pairs.collect::<Vec<_>>())
        };
        assert_eq!(read("gs://b/day=1=/d/day=1").unwrap(), ["gs://b/day=1 > /d/day=1"]);
        assert_eq!(
            read("gs://b/a, b=/x y, s3://c=/z\r\nfile:///f = /g,").unwrap(),
            ["gs://b/a, b > /x y", "s3://c/ > /z", "file:///f > /g"]
        );
        for wrong in ["gs://b/x", "gs://b/x=", "/x=gs://b", "gs://b=/x;s3://c=/y", "gs://b=/x,s3://c"] {
            assert!(read(wrong).unwrap_err().contains("URL=DIR"), "{wrong}");
        }
    }
}
