//! The user's command, and what can be told from it.

use std::ffi::OsString;
use std::path::PathBuf;

use crate::host::Host;
use crate::options::{LEGACY_LAUNCH, WORKDIR};
use crate::platform::NodeShare;
use crate::settings::{Env, Reader};
use crate::{parse, python};

pub struct Workload {
    pub command: Vec<OsString>,
    pub workdir: Option<PathBuf>,
    /// What the processes inherit.
    pub env: Env,
    pub host: Host,
    /// Set if this machine is one rank of several on its node, and takes its local rank from that.
    pub(crate) node_share: Option<NodeShare>,
    /// The flag that passes the local rank.
    local_rank_flag: Option<&'static str>,
}

pub fn shell(command: &str) -> Vec<OsString> {
    ["/bin/sh", "-c", command].map(OsString::from).into()
}

fn launcher_of(command: &[OsString]) -> Option<&'static str> {
    let script = python::script_arguments(command).and_then(|arguments| command.get(arguments - 1)?.to_str());
    let target = script.map_or(python::program(command), |script| script.trim_start_matches("-m"));
    let target = target.rsplit('/').next().unwrap_or(target);
    let is = |launcher: &str| {
        target
            .strip_prefix(launcher)
            .is_some_and(|rest| rest.is_empty() || (rest.starts_with('.') && rest != ".py"))
    };
    python::LAUNCHERS.iter().copied().find(|launcher| is(launcher))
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
        Self {
            command,
            workdir,
            env,
            host,
            node_share: None,
            local_rank_flag: reader.value(LEGACY_LAUNCH, spelling),
        }
    }

    /// The launcher that the command is, such as torchrun.
    pub(crate) fn launcher(&self) -> Option<&'static str> {
        launcher_of(&self.command)
    }

    /// As a shell script in the command may.
    pub(crate) fn mentions_a_launcher(&self) -> bool {
        let launchers = || python::LAUNCHERS.iter().chain(&["mpirun", "mpiexec", "horovodrun"]);
        self.command.iter().any(|word| launchers().any(|name| word.to_string_lossy().contains(name)))
    }

    /// With a rank for each GPU, all see every GPU as under torchrun. Otherwise each gets its share of them.
    pub(crate) fn share_node(&mut self, share: NodeShare, is_one_rank: bool) {
        let gpus = &mut self.host.gpus;
        if share.has_own_gpus {
            return;
        }
        if is_one_rank && [0, share.sharers].contains(&gpus.visible) {
            (gpus.visible, self.node_share) = (gpus.visible.min(1), Some(share));
        } else {
            gpus.keep_share(&mut self.env, share.place, share.sharers);
        }
    }

    /// Whether one process of this command is one rank, and so it is safe to start several.
    pub(crate) fn is_direct_python(&self) -> bool {
        python::script_arguments(&self.command).is_some() && self.launcher().is_none()
    }

    pub(crate) fn check_warmable(&self) -> Result<(), String> {
        let launcher = launcher_of(python::split_at_uv(&self.command).1).map(|launcher| {
            format!("the command is {launcher}, which starts the ranks itself; give the script instead")
        });
        launcher.map_or_else(|| python::check_warmable(&self.command), Err)
    }

    /// The interpreter for a helper that has to match the trainers'.
    pub(crate) fn python(&self) -> OsString {
        self.command
            .first()
            .filter(|_| python::program(&self.command).starts_with("python"))
            .cloned()
            .unwrap_or("python3".into())
    }

    pub(crate) fn trainer_command(&self, local_rank: u32) -> Vec<OsString> {
        let mut command = self.command.clone();
        if let Some(flag) = self.local_rank_flag {
            command.insert(
                python::script_arguments(&self.command).unwrap_or(command.len()),
                format!("{flag}={local_rank}").into(),
            );
        }
        command
    }
}
