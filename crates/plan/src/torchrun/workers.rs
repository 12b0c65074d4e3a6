//! The workers as torchrun starts them: its variables, its log files and its line prefixes.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use super::arguments::substitute;
use crate::framework::{Framework, torch};
use crate::launch::{Launch, Needs};
use crate::process::{Destination, Plan, ProcessPlan};
use crate::workload::Workload;

#[derive(Clone, Debug)]
pub(crate) struct Workers {
    pub procs: u32,
    pub role: String,
    pub run_id: String,
    pub signals: Option<String>,
    pub virtual_local_rank: bool,
    pub logs: Logs,
    pub warnings: Vec<String>,
    /// They fail this machine's checks.
    pub problems: Vec<String>,
}

#[derive(Clone, Debug)]
pub(crate) struct Logs {
    /// This run's, if any files are wanted.
    pub folder: Option<PathBuf>,
    /// The log folder is /dev/null.
    pub is_discarded: bool,
    pub redirects: Streams,
    pub tee: Streams,
    pub prefix: String,
    /// The local ranks on the console, if not all.
    pub shown: Option<BTreeSet<u32>>,
}

/// 1 is stdout, 2 is stderr and 3 is both: for every local rank, or for some.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Streams {
    all: u32,
    by_rank: BTreeMap<u32, u32>,
}

impl Streams {
    pub(super) fn parse(value: &str) -> Result<Self, String> {
        let streams = |text: &str| text.trim().parse().ok().filter(|streams| *streams <= 3);
        let entry = |entry: &str| {
            entry
                .split_once(':')
                .and_then(|(rank, chosen)| Some((rank.trim().parse().ok()?, streams(chosen)?)))
        };
        let for_all = streams(value).map(|all| Self { all, ..Self::default() });
        let by_rank = || Some(Self { all: 0, by_rank: value.split(',').map(entry).collect::<Option<_>>()? });
        for_all.or_else(by_rank).ok_or_else(|| "expected 0 to 3, or RANK:N,RANK:N".into())
    }

    fn includes(&self, local_rank: u32, stream: u32) -> bool {
        self.by_rank.get(&local_rank).unwrap_or(&self.all) & stream != 0
    }
}

impl Framework for Workers {
    fn plan(&self, workload: &Workload, launch: &Launch) -> Plan {
        let mut plan = Plan::of(torch::trainers(workload, launch, self.procs, 1));
        for (local_rank, process) in (0..).zip(&mut plan.processes) {
            let number = local_rank.to_string();
            for argument in process.command.iter_mut().skip(1) {
                *argument = argument
                    .to_str()
                    .map_or(argument.clone(), |text| substitute(text, &[("local_rank", &number)]).into());
            }
            self.adjust_variables(process, workload, local_rank);
            let folder = self.logs.folder.as_ref().filter(|_| !self.logs.is_discarded);
            let folder =
                folder.map(|run| run.join(format!("attempt_{}/{local_rank}", launch.assignment.attempt)));
            if let Some(folder) = &folder {
                process.variables.set("TORCHELASTIC_ERROR_FILE", folder.join("error.json").display());
            } else if self.logs.is_discarded {
                process.variables.set("TORCHELASTIC_ERROR_FILE", "");
            }
            let names = [
                ("role_name", &*self.role),
                ("rank", &process.rank.to_string()),
                ("local_rank", &number),
                ("hostname", &workload.host.name),
            ];
            let prefix = substitute(&self.logs.prefix, &names);
            process.output = [(1, "stdout.log"), (2, "stderr.log")].map(|(stream, file)| {
                self.logs.destination(
                    local_rank,
                    stream,
                    &prefix,
                    folder.as_ref().map(|folder| folder.join(file)),
                )
            });
            plan.folders.extend(folder);
        }
        plan
    }
}

impl Workers {
    pub(crate) fn needs(&self) -> Needs {
        Needs {
            trainers: self.procs,
            // Machines may be of different releases, so no hasher of the standard library will do.
            role: match &*self.role {
                "default" => 0,
                role => {
                    role.bytes().fold(1, |hash: u64, byte| hash.wrapping_mul(257).wrapping_add(byte.into()))
                }
            },
            warnings: self.warnings.clone(),
            problems: self.problems.clone(),
            ..Needs::default()
        }
    }

    fn adjust_variables(
        &self,
        ProcessPlan { variables, .. }: &mut ProcessPlan,
        workload: &Workload,
        local_rank: u32,
    ) {
        variables.set("ROLE_NAME", &self.role).set("TORCHELASTIC_RUN_ID", &self.run_id);
        if let Some(signals) = &self.signals {
            variables.set("TORCHELASTIC_SIGNALS_TO_HANDLE", signals);
        }
        if self.procs == 1 {
            variables.0.remove("OMP_NUM_THREADS");
        }
        if self.virtual_local_rank {
            let listed = workload
                .env
                .get("CUDA_VISIBLE_DEVICES")
                .map(|list| list.split(',').nth(local_rank as usize).unwrap_or_default().trim());
            variables
                .set("LOCAL_RANK", 0)
                .set("CUDA_VISIBLE_DEVICES", listed.map_or(local_rank.to_string(), String::from));
        }
    }
}

impl Logs {
    fn destination(&self, local_rank: u32, stream: u32, prefix: &str, file: Option<PathBuf>) -> Destination {
        let is_teed = !self.is_discarded && self.tee.includes(local_rank, stream);
        let is_redirected = !self.is_discarded && self.redirects.includes(local_rank, stream);
        let is_shown = self.shown.as_ref().is_none_or(|shown| shown.contains(&local_rank))
            && (is_teed || !is_redirected);
        Destination {
            console: is_shown.then(|| if is_teed { prefix.into() } else { String::new() }),
            file: file.filter(|_| is_teed || is_redirected),
        }
    }
}
