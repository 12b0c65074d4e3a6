//! Files to write and processes to start.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fmt::Display;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::PathBuf;

use crate::settings::Env;

pub(crate) const HEARTBEAT_VARIABLE: &str = "PACELINE_HEARTBEAT_FILE";
pub(crate) const ERROR_VARIABLE: &str = "TORCHELASTIC_ERROR_FILE";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// The job succeeds when all of these exit 0.
    Trainer,
    /// Stopped once every trainer is done.
    Service(&'static str),
}

impl Role {
    pub fn name(self) -> &'static str {
        match self {
            Self::Trainer => "trainer",
            Self::Service(name) => name,
        }
    }
}

/// Changes to the inherited environment. `None` takes a variable out.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Variables(pub BTreeMap<&'static str, Option<String>>);

impl Variables {
    pub fn set(&mut self, name: &'static str, value: impl Display) -> &mut Self {
        self.0.insert(name, Some(value.to_string()));
        self
    }

    /// Sets it unless the user has.
    pub fn offer(&mut self, env: &Env, name: &'static str, value: impl Display) -> &mut Self {
        match env.get(name) {
            Some(own) => self.set(name, own),
            None => self.set(name, value),
        }
    }

    pub fn unset(&mut self, name: &'static str) -> &mut Self {
        self.0.insert(name, None);
        self
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name)?.as_deref()
    }

    pub fn over(&self, env: &Env) -> Env {
        let mut env = env.clone();
        for (name, value) in &self.0 {
            match value {
                Some(value) => env.set(name, value),
                None => env.remove(name),
            }
        }
        env
    }

    /// Replaces `$(NAME)` for our own names only: a shell's `$(date)` must pass untouched.
    pub fn expand(&self, argument: &OsStr) -> OsString {
        let (mut expanded, mut rest) = (Vec::new(), argument.as_bytes());
        while let Some((&byte, after)) = rest.split_first() {
            let reference = rest.strip_prefix(b"$(").and_then(|inner| {
                let name = inner.split(|&byte| byte == b')').next()?;
                Some((self.get(str::from_utf8(name).ok()?)?, inner.get(name.len() + 1..)?))
            });
            let (piece, after) = reference
                .map_or((std::slice::from_ref(&byte), after), |(value, after)| (value.as_bytes(), after));
            expanded.extend_from_slice(piece);
            rest = after;
        }
        OsString::from_vec(expanded)
    }
}

/// Where one of a process's two streams goes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Destination {
    /// Each line's tag on our own stream. With an empty one, the bytes pass as they come.
    pub console: Option<String>,
    pub file: Option<PathBuf>,
}

impl Destination {
    pub fn tagged(tag: String) -> [Self; 2] {
        [tag.clone(), tag].map(|tag| Self { console: Some(tag), file: None })
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ProcessPlan {
    pub role: Role,
    pub rank: u32,
    pub command: Vec<OsString>,
    pub variables: Variables,
    /// stdout and stderr.
    pub output: [Destination; 2],
    /// After an exception its exit handlers wait for the other ranks, so there is no use in waiting for them.
    pub hangs_at_exit: bool,
    /// Where a service will listen.
    pub port: Option<u16>,
}

impl ProcessPlan {
    pub fn new(role: Role, rank: u32, command: Vec<OsString>, variables: Variables) -> Self {
        let output = Destination::tagged(format!("[{} {rank}] ", role.name()));
        Self { role, rank, command, variables, output, hangs_at_exit: false, port: None }
    }

    /// A file that the process touches to show progress.
    pub fn heartbeat_file(&self) -> Option<PathBuf> {
        self.variables.get(HEARTBEAT_VARIABLE).map(PathBuf::from)
    }

    /// A file in which the process may record its exception.
    pub fn error_file(&self) -> Option<PathBuf> {
        self.variables.get(ERROR_VARIABLE).map(PathBuf::from)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Plan {
    pub folders: Vec<PathBuf>,
    pub files: Vec<(PathBuf, String)>,
    pub processes: Vec<ProcessPlan>,
    /// How many trainers the job has, if they are to form one group of torch's.
    pub world_size: Option<u32>,
    /// Patterns for the names that its processes give their shared memory, beside the usual ones.
    pub shm_names: Vec<String>,
    pub warnings: Vec<String>,
}

impl Plan {
    pub fn of(processes: impl IntoIterator<Item = ProcessPlan>) -> Self {
        Self { processes: processes.into_iter().collect(), ..Self::default() }
    }
}
