//! The user's command, and what can be told from it.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use paceline_support::parse;
use paceline_support::settings::{Env, Reader};

use crate::config::options::{LEGACY_LAUNCH, WORKDIR};
use crate::host::Host;

/// Programs and modules that start ranks of their own.
const LAUNCHERS: &[&str] =
    &["torchrun", "torch.distributed.run", "torch.distributed.launch", "accelerate", "deepspeed"];

pub(crate) struct Workload {
    pub command: Vec<OsString>,
    pub workdir: Option<PathBuf>,
    /// What the processes inherit.
    pub env: Env,
    pub host: Host,
    /// The flag that passes the local rank.
    local_rank_flag: Option<&'static str>,
}

pub(crate) fn shell(command: &str) -> Vec<OsString> {
    ["/bin/sh", "-c", command].map(OsString::from).into()
}

impl Workload {
    pub(crate) fn read(reader: &mut Reader, command: Vec<OsString>, mut env: Env, host: Host) -> Self {
        host.gpus.add_drivers(&mut env);
        let spelling = |value: &str| match (parse::switch(value), value.trim_start_matches('-')) {
            (Ok(false), _) => Ok(None),
            (Ok(true), _) | (_, "dash" | "local-rank") => Ok(Some("--local-rank")),
            (_, "underscore" | "local_rank") => Ok(Some("--local_rank")),
            _ => Err("expected dash or underscore".into()),
        };
        let workdir = reader.get(WORKDIR, parse::absolute_path);
        Self { command, workdir, env, host, local_rank_flag: reader.value(LEGACY_LAUNCH, spelling) }
    }

    fn program(&self) -> &str {
        self.command.first().and_then(|program| Path::new(program).file_name()?.to_str()).unwrap_or_default()
    }

    /// Where the script's own arguments begin, if the command is Python or a Python script.
    fn script_arguments(&self) -> Option<usize> {
        if self.program().ends_with(".py") {
            return Some(1);
        }
        let version = self.program().strip_prefix("python")?;
        if !version.is_empty() && !version.starts_with(|c: char| c.is_ascii_digit()) {
            return None;
        }
        let mut next = 1;
        while let Some(argument) = self.command.get(next).map(|argument| argument.to_string_lossy()) {
            next += 1;
            let Some(letters) = argument.strip_prefix('-').filter(|letters| !letters.is_empty()) else {
                break;
            };
            if letters.starts_with('-') {
                next += usize::from(letters == "-check-hash-based-pycs");
            } else if let Some((at, letter)) =
                letters.char_indices().find(|(_, letter)| "cmWX".contains(*letter))
            {
                // Such an option takes the rest of its word, or else the next word.
                next += usize::from(at + 1 == letters.len());
                if "cm".contains(letter) {
                    break;
                }
            }
        }
        Some(next.min(self.command.len()))
    }

    /// The launcher that the command is, such as torchrun.
    pub(super) fn launcher(&self) -> Option<&'static str> {
        let script = self.script_arguments().and_then(|arguments| self.command.get(arguments - 1)?.to_str());
        let target = script.map_or(self.program(), |script| script.trim_start_matches("-m"));
        let target = target.rsplit('/').next().unwrap_or(target);
        let is = |launcher: &str| {
            target
                .strip_prefix(launcher)
                .is_some_and(|rest| rest.is_empty() || (rest.starts_with('.') && rest != ".py"))
        };
        LAUNCHERS.iter().copied().find(|launcher| is(launcher))
    }

    /// Whether one process of this command is one rank, and so it is safe to start several.
    pub(super) fn is_direct_python(&self) -> bool {
        self.script_arguments().is_some() && self.launcher().is_none()
    }

    /// The interpreter for a helper that has to match the trainers'.
    pub(super) fn python(&self) -> OsString {
        self.command
            .first()
            .filter(|_| self.program().starts_with("python"))
            .cloned()
            .unwrap_or("python3".into())
    }

    pub(super) fn trainer_command(&self, local_rank: u32) -> Vec<OsString> {
        let mut command = self.command.clone();
        if let Some(flag) = self.local_rank_flag {
            command.insert(
                self.script_arguments().unwrap_or(command.len()),
                format!("{flag}={local_rank}").into(),
            );
        }
        command
    }
}
