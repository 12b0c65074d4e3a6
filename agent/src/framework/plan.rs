//! Files to write and processes to start.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fmt::Display;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::PathBuf;

use paceline_support::settings::Env;

use super::{Framework, Launch, Workload};

/// In the attempt's folder.
pub(crate) const HEARTBEAT_FILE: &str = "heartbeat";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    /// The job succeeds when all of these exit 0.
    Trainer,
    /// Stopped once every trainer is done.
    Service(&'static str),
}

impl Role {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Trainer => "trainer",
            Self::Service(name) => name,
        }
    }
}

/// Changes to the inherited environment. `None` takes a variable out.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Variables(pub BTreeMap<&'static str, Option<String>>);

impl Variables {
    pub(crate) fn set(&mut self, name: &'static str, value: impl Display) -> &mut Self {
        self.0.insert(name, Some(value.to_string()));
        self
    }

    /// Sets it unless the user has.
    pub(crate) fn offer(&mut self, env: &Env, name: &'static str, value: impl Display) -> &mut Self {
        match env.get(name) {
            Some(own) => self.set(name, own),
            None => self.set(name, value),
        }
    }

    pub(crate) fn unset(&mut self, name: &'static str) -> &mut Self {
        self.0.insert(name, None);
        self
    }

    pub(crate) fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name)?.as_deref()
    }

    pub(crate) fn over(&self, env: &Env) -> Env {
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
    pub(crate) fn expand(&self, argument: &OsStr) -> OsString {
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
pub(crate) struct Destination {
    /// Each line's tag on our own stream. With an empty one, the bytes pass as they come.
    pub console: Option<String>,
    pub file: Option<PathBuf>,
}

impl Destination {
    pub(crate) fn tagged(tag: String) -> [Self; 2] {
        [tag.clone(), tag].map(|tag| Self { console: Some(tag), file: None })
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct ProcessPlan {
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
    pub(crate) fn new(role: Role, rank: u32, command: Vec<OsString>, variables: Variables) -> Self {
        let output = Destination::tagged(format!("[{} {rank}] ", role.name()));
        Self { role, rank, command, variables, output, hangs_at_exit: false, port: None }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Plan {
    pub folders: Vec<PathBuf>,
    pub files: Vec<(PathBuf, String)>,
    pub processes: Vec<ProcessPlan>,
    pub warnings: Vec<String>,
}

impl Plan {
    pub(crate) fn of(processes: impl IntoIterator<Item = ProcessPlan>) -> Self {
        Self { processes: processes.into_iter().collect(), ..Self::default() }
    }

    pub(crate) fn new(framework: &dyn Framework, workload: &Workload, launch: &Launch) -> Self {
        let mut plan = framework.plan(workload, launch);
        let assignment = launch.assignment;
        for ProcessPlan { role, command, variables, .. } in &mut plan.processes {
            variables
                .set("MACHINE_ID", assignment.slot)
                .set("NUM_MACHINES", assignment.machines)
                .set("MASTER_ADDRESS", assignment.store.ip())
                .set("PACELINE_ATTEMPT", assignment.attempt)
                .set("PYTHONUNBUFFERED", 1);
            if *role == Role::Trainer {
                variables.set("PACELINE_HEARTBEAT_FILE", launch.folder.join(HEARTBEAT_FILE).display());
            }
            *command = command.iter().map(|argument| variables.expand(argument)).collect();
        }
        plan
    }
}
