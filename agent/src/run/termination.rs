//! The message that Kubernetes shows in the pod's status.

use std::fs::OpenOptions;
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

use clap::ArgMatches;
use paceline_model::{FailureKind, Verdict, text, traceback};
use paceline_plan::options::TERMINATION_LOG;
use paceline_plan::parse;
use paceline_plan::settings::{Env, Reader};

const DEFAULT_PATH: &str = "/dev/termination-log";
/// Of a longer file the kubelet keeps the end, which would lose the first line.
const MAX_BYTES: usize = 4095;

/// With no path, the kubelet's file is written if it is there.
#[derive(Clone)]
pub(crate) struct TerminationLog(Option<PathBuf>);

impl TerminationLog {
    /// Read apart from the other settings, since it is where their mistakes go.
    pub(crate) fn read(flags: Option<&ArgMatches>, env: &Env) -> Self {
        Self(Reader::new(flags.unwrap_or(&ArgMatches::default()), env).get(TERMINATION_LOG, parse::path))
    }

    pub(crate) fn write(&self, message: &str) {
        self.write_with(message, "");
    }

    /// Only the kubelet's file gets the `figures`, which are for `paceline status`.
    pub(crate) fn write_verdict(&self, mut verdict: Verdict, figures: &str) {
        let figures = if self.path() == Path::new(DEFAULT_PATH) { figures } else { "" };
        let length = verdict.to_string().len() + figures.len();
        // The end of a hang's stacks matters least, but a traceback's matters most.
        if let Some(cause) = verdict.cause.as_mut().filter(|cause| cause.kind != FailureKind::Hang) {
            let quoted = text::quoted(&cause.detail).len();
            let room = (MAX_BYTES + quoted).saturating_sub(length);
            let fits = |detail: &String| text::quoted(detail).len() <= room;
            let mut ever_shorter =
                (0..=room).rev().step_by(100).map(|it| traceback::shortened(&cause.detail, it));
            cause.detail = ever_shorter.find(fits).unwrap_or_default();
        }
        self.write_with(&verdict.to_string(), figures);
    }

    fn path(&self) -> &Path {
        self.0.as_deref().unwrap_or(Path::new(DEFAULT_PATH))
    }

    fn write_with(&self, message: &str, last_line: &str) {
        let path = self.path();
        let message = text::block(message, MAX_BYTES.saturating_sub(last_line.len()));
        let file = OpenOptions::new().write(true).truncate(true).create(self.0.is_some()).open(path);
        match file.and_then(|mut file| writeln!(file, "{message}{last_line}")) {
            Err(error) if self.0.is_some() || error.kind() != ErrorKind::NotFound => {
                tracing::warn!("cannot write {}: {error}", path.display());
            }
            _ => {}
        }
    }
}
