//! The message that Kubernetes shows in the pod's status.

use std::fs::OpenOptions;
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

use paceline_model::text;

const DEFAULT_PATH: &str = "/dev/termination-log";
/// Of a longer file the kubelet keeps the end, which would lose the first line.
const MAX_BYTES: usize = 4095;

/// With no path, the kubelet's file is written if it is there.
#[derive(Clone)]
pub(crate) struct TerminationLog(pub Option<PathBuf>);

impl TerminationLog {
    pub(crate) fn write(&self, message: &str) {
        let path = self.0.as_deref().unwrap_or(Path::new(DEFAULT_PATH));
        let file = OpenOptions::new().write(true).truncate(true).create(self.0.is_some()).open(path);
        match file.and_then(|mut file| writeln!(file, "{}", text::block(message, MAX_BYTES))) {
            Err(error) if self.0.is_some() || error.kind() != ErrorKind::NotFound => {
                tracing::warn!("cannot write {}: {error}", path.display());
            }
            _ => {}
        }
    }
}
