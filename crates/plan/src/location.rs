//! A `gs://`, `s3://` or `file://` URL.

use std::fmt;
use std::path::{Path, PathBuf};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scheme {
    Gcs,
    S3,
    File,
}

impl Scheme {
    pub const ALL: [Self; 3] = [Self::Gcs, Self::S3, Self::File];

    pub fn name(self) -> &'static str {
        match self {
            Self::Gcs => "gs",
            Self::S3 => "s3",
            Self::File => "file",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Location {
    pub scheme: Scheme,
    /// Empty for a file.
    pub bucket: String,
    /// It has no `..` and no empty part, so it stays inside any folder that it is joined to.
    pub key: String,
}

impl Location {
    /// As for gcloud and aws, the name is taken literally: `%20` is three characters.
    pub fn parse(url: &str) -> Result<Self, String> {
        let (scheme, rest) = url.split_once("://").unwrap_or_default();
        let scheme = Scheme::ALL.into_iter().find(|known| known.name().eq_ignore_ascii_case(scheme));
        let scheme = scheme.ok_or("expected a gs://, s3:// or file:// URL")?;
        let (bucket, key) = rest.split_once('/').unwrap_or((rest, ""));
        let is_name = bucket.starts_with(|c: char| c.is_ascii_alphanumeric())
            && bucket.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
        match scheme {
            Scheme::File if !rest.starts_with('/') => {
                Err("a file URL has three slashes and a whole path, as in file:///data".into())
            }
            Scheme::Gcs | Scheme::S3 if !is_name => {
                Err(format!("expected a bucket's name after {}://", scheme.name()))
            }
            _ if key.starts_with('/') => Err("it has an empty part between two slashes".into()),
            _ => Ok(Self { scheme, bucket: bucket.into(), key: parse_key(key)? }),
        }
    }

    /// `key` is one that a store has listed.
    pub fn at(&self, key: impl ToString) -> Self {
        Self { key: key.to_string(), ..self.clone() }
    }

    pub fn parent(&self) -> Self {
        self.at(self.key.rsplit_once('/').unwrap_or_default().0)
    }

    /// Refuses a name that would leave this folder.
    pub fn join(&self, name: &str) -> Result<Self, String> {
        if name.starts_with('/') {
            return Err("it is not a relative path".into());
        }
        let parts = self.key.split('/').chain(name.split('/'));
        let parts: Vec<_> = parts.filter(|part| !matches!(*part, "" | ".")).collect();
        Ok(self.at(parse_key(&parts.join("/"))?))
    }

    /// Of a file URL.
    pub fn local_path(&self) -> PathBuf {
        Path::new("/").join(&self.key)
    }

    /// Where its copy is kept. No two URLs share a place, so one folder can serve many jobs.
    pub fn copy_in(&self, stage_dir: &Path) -> PathBuf {
        stage_dir.join(self.scheme.name()).join(&self.bucket).join(&self.key)
    }
}

fn parse_key(key: &str) -> Result<String, String> {
    let name = key.strip_suffix('/').unwrap_or(key);
    let is_plain =
        |part: &str| !matches!(part, "" | "." | "..") && !part.contains(|c: char| c.is_ascii_control());
    let is_valid = key.is_empty() || name.split('/').all(is_plain);
    is_valid
        .then(|| name.into())
        .ok_or("a name may have no `..`, `.`, empty part or control character".into())
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}://{}/{}", self.scheme.name(), self.bucket, self.key)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_is_read_literally_or_refused_with_its_cause() {
        for (url, expected) in [
            ("gs://b/a b/c%20d", "gs://b/a b/c%20d"),
            ("S3://my.bucket/day=1/", "s3://my.bucket/day=1"),
            ("gs://b", "gs://b/"),
            ("file:///data/x", "file:///data/x"),
            ("file://data/x", "three slashes"),
            ("https://b/x", "expected a gs://"),
            ("gs:/b/x", "expected a gs://"),
            ("gs:///x", "a bucket's name"),
            ("s3://../x", "a bucket's name"),
            ("s3://b/a/../x", "no `..`"),
            ("s3://b//x", "empty part"),
        ] {
            let read = Location::parse(url).map_or_else(|why| why, |location| location.to_string());
            assert!(read.contains(expected), "{url}: {read}");
        }
    }

    #[test]
    fn no_name_leads_out_of_the_stage_folder() {
        let (folder, mut rng) = (Location::parse("gs://b/g").unwrap(), fastrand::Rng::with_seed(8));
        assert_eq!(folder.join("./part0//a.dgl").unwrap().to_string(), "gs://b/g/part0/a.dgl");
        for _ in 0..5000 {
            let pieces = ["..", ".", "/", "a", "\\", "\0", "%2e", "é"];
            let name: String = (0..rng.usize(..7)).filter_map(|_| rng.choice(pieces)).collect();
            let Ok(copy) = folder.join(&name).map(|file| file.copy_in(Path::new("/s"))) else { continue };
            assert!(copy.starts_with("/s/gs/b/g") && copy.iter().all(|part| part != ".."), "{name}");
        }
    }
}
