//! The executor of `agent env` and `agent sidecar`: it writes variables, for processes that something else starts.

use std::future::ready;
use std::path::Path;
use std::time::{Duration, Instant};
use std::{fs, io};

use futures_util::FutureExt;
use paceline_core::lifecycle::Event;
use paceline_model::{Assignment, Failure, FailureKind, Readings};
use paceline_plan::export::Export;
use paceline_process::disk::Disk;
use paceline_process::supervisor::Supervisor;

use super::executor::{Attempt, Executor, Pending};

pub(super) struct Exporter {
    export: Export,
    disk: Disk,
    patience: Duration,
    /// What `agent env` prints once every machine has its own.
    result: Option<String>,
}

impl Exporter {
    /// Removes the variables of an earlier pod, so that whoever waits for the file waits for ours. It may block.
    pub(super) fn open(export: Export, patience: Duration) -> Result<Self, String> {
        let cleared =
            fs::create_dir_all(&export.folder).and_then(|()| match export.file().map(fs::remove_file) {
                Some(Err(error)) if error.kind() != io::ErrorKind::NotFound => Err(error),
                _ => Ok(()),
            });
        cleared.map_err(|error| {
            format!("cannot use {} for the generated files: {error}", export.folder.display())
        })?;
        Ok(Self { export, disk: Disk::default(), patience, result: None })
    }
}

impl Executor for Exporter {
    fn folder<'a>(&'a self, _: &'a Supervisor) -> &'a Path {
        &self.export.folder
    }

    fn start(&mut self, _: &mut Supervisor, Attempt { plan, assignment, .. }: Attempt) -> Option<Pending> {
        let (&Assignment { attempt, slot, machines, .. }, text) = (assignment, self.export.render(plan));
        let (stays, folder) = (self.export.stays, self.export.folder.display().to_string());
        // The variables go last, since they are what others wait for.
        let files = Vec::from_iter(
            plan.files.iter().cloned().chain(self.export.file().map(|file| (file, text.clone()))),
        );
        let write = self
            .disk
            .run(self.patience, move || files.iter().try_for_each(|(path, text)| write_whole(path, text)));
        self.result = (!stays).then_some(text);
        let start = async move {
            if let Err(error) = write.await.unwrap_or(Err(io::ErrorKind::TimedOut.into())) {
                let summary = format!("cannot write to {folder}: {error}");
                return Event::Failed(Failure::new(FailureKind::Check, Some(slot), summary));
            }
            if !stays {
                return Event::TrainersGone { succeeded: true, serving: false };
            }
            tracing::info!(
                "wrote the variables of machine {slot} of {machines} to {folder}, as attempt {attempt}"
            );
            // A sidecar's attempt lasts until the job's membership changes.
            Event::Started
        };
        Some(start.boxed_local())
    }

    fn stop(&mut self, _: &mut Supervisor, _: Instant, keep_services: bool) -> Option<Pending> {
        let event = if keep_services {
            Event::TrainersGone { succeeded: false, serving: false }
        } else {
            Event::Reaped
        };
        Some(ready(event).boxed_local())
    }

    /// We see no output, which is not the trainers' silence.
    fn readings(&self, _: &Supervisor) -> Readings {
        Readings { quiet_for: self.export.stays.then_some(Duration::ZERO), ..Readings::default() }
    }

    /// A container that a sidecar serves may have read the port long ago.
    fn renews_port(&self) -> bool {
        !self.export.stays
    }

    fn has_processes(&self) -> bool {
        false
    }

    fn take_result(&mut self) -> Option<String> {
        self.result.take()
    }
}

/// A reader sees all of it or none.
fn write_whole(path: &Path, text: &str) -> io::Result<()> {
    let partial = path.with_extension(format!("{:x}.partial", fastrand::u64(..)));
    fs::write(&partial, text)?;
    fs::rename(partial, path)
}
