//! How many trainers a machine runs, and whether they fit its GPUs.

use paceline_model::limits;

use super::{Needs, Workload};
use crate::host::Gpus;
use crate::options::PROCS;
use crate::parse;
use crate::settings::{Reader, Sourced};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Procs {
    Exactly(u32),
    /// One for each GPU, else one.
    Auto,
    /// One for each GPU, and there must be one.
    Gpu,
    Cpu,
}

impl Procs {
    pub(super) fn parse(value: &str) -> Result<Self, String> {
        let word = parse::choice(&[("auto", Self::Auto), ("gpu", Self::Gpu), ("cpu", Self::Cpu)], value);
        word.or_else(|_| {
            parse::number(1..=limits::PROCESSES)(value)
                .map(Self::Exactly)
                .map_err(|why| format!("{why}, auto, gpu or cpu"))
        })
    }

    /// The trainers, and what is amiss if each is meant to drive one GPU.
    pub(super) fn needs(self, workload: &Workload) -> Needs {
        let Gpus { visible: gpus, withheld, .. } = workload.host.gpus;
        let trainers = match self {
            Self::Exactly(count) => count,
            Self::Auto | Self::Gpu => gpus.max(1),
            Self::Cpu => workload.host.cpus.clamp(1, limits::PROCESSES),
        };
        let mut needs = Needs { trainers, ..one_process(workload) };
        if self == Self::Gpu && gpus == 0 && needs.problems.is_empty() {
            needs.problems.push(match withheld {
                0 => format!(
                    "a trainer for each GPU was asked for, but this container has none; {REQUEST_ONE}"
                ),
                _ => format!(
                    "a trainer for each GPU was asked for, but Slurm gave this step none; {ASK_SLURM}"
                ),
            });
        }
        if self == Self::Auto && withheld > 0 {
            needs.warnings.push(format!(
                "Slurm gave this step none of the node's {withheld} GPUs, so it runs one trainer; {ASK_SLURM}, or give --procs"
            ));
        }
        // A lone wrapper or launcher may well use them all.
        if gpus > 0 && trainers != gpus && (trainers > 1 || workload.is_direct_python()) {
            let outcome = if trainers < gpus { "will probably sit unused" } else { "must be shared" };
            needs.warnings.push(format!("this machine has {gpus} GPUs and runs {trainers} trainers, so some GPUs {outcome}; --procs auto runs one on each"));
        }
        needs
    }
}

const REQUEST_ONE: &str = "give the pod the limit nvidia.com/gpu";
const ASK_SLURM: &str = "ask for them with --gpus-per-node";

/// For a command that is run once only because it is not plainly Python.
pub(super) fn idle_gpus(workload: &Workload) -> Option<String> {
    let gpus = workload.host.gpus.visible;
    (gpus > 1 && !workload.is_direct_python() && !workload.mentions_a_launcher()).then(|| {
        format!(
            "this machine has {gpus} GPUs and runs the command once, so all but one will sit idle unless it uses \
             them itself; --procs auto runs it on each, and --procs 1 says that once is right"
        )
    })
}

/// For one process, which drives all of the machine's devices.
pub(super) fn one_process(workload: &Workload) -> Needs {
    let missing = workload.host.gpus.missing(&workload.env).map(|list| {
        format!("CUDA_VISIBLE_DEVICES is {list}, but this container has no such GPU; {REQUEST_ONE}, or set the variable to nothing")
    });
    Needs { trainers: 1, problems: missing.into_iter().collect(), ..Needs::default() }
}

/// Refuses `--procs` for a framework that has no use for it.
pub(super) fn only_one(reader: &mut Reader, framework: &str) {
    if let Some(Sourced { value: Procs::Exactly(2..) | Procs::Gpu | Procs::Cpu, origin }) =
        reader.sourced(PROCS, Procs::parse)
    {
        reader.mistake(format!("{framework} runs one process on each machine, so leave out {origin}"));
    }
}
