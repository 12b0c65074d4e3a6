//! `agent run --dry-run`: the plan, with no rendezvous and nothing started.

use std::fmt::Write;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::Path;

use paceline_model::Assignment;
use paceline_plan::config::Config;
use paceline_plan::export::quote;
use paceline_plan::launch::{Launch, Partition};

use crate::checks::Checks;

/// From the block that is set aside for benchmarks, which no cluster routes.
const PLACEHOLDERS: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 1);
const PLACEHOLDER_PORT: u16 = 40_000;

/// What this machine would be assigned if the job were whole, and the others like it. A spare takes slot 0.
pub(crate) fn likely_assignment(config: &Config, own_address: Option<IpAddr>) -> Assignment {
    let (size, needs) = (config.identity.size, &config.needs);
    let machines = size.fit(size.most).unwrap_or(size.most);
    let slot = config.identity.machine.filter(|&id| id < machines).unwrap_or(0);
    let address = |machine: u32| {
        own_address
            .filter(|_| machine == slot)
            .unwrap_or(Ipv4Addr::from_bits(PLACEHOLDERS.to_bits() + machine).into())
    };
    let peer =
        |machine| SocketAddr::new(address(machine), needs.ports.first().copied().unwrap_or(PLACEHOLDER_PORT));
    Assignment {
        resume_path: None,
        attempt: 0,
        slot,
        machines,
        first_rank: slot * needs.trainers,
        world_size: machines * needs.trainers,
        role_first_rank: slot * needs.trainers,
        role_size: machines * needs.trainers,
        max_restarts: config.policy.max_restarts,
        address: address(slot),
        store: (address(0), PLACEHOLDER_PORT).into(),
        roster: (0..machines).map(peer).collect(),
    }
}

pub(crate) fn describe(config: &Config) -> String {
    let (identity, needs) = (&config.identity, &config.needs);
    let assignment = likely_assignment(config, config.advertise.as_ref().map(|advertise| advertise.value));
    let slot = assignment.slot;
    let stage_dir = config.stage_dir(Path::new("STATE"));
    let launch = Launch {
        stage_dir: &stage_dir,
        assignment: &assignment,
        job: &identity.job,
        interface: None,
        folder: Path::new("STATE"),
        graph: None,
        tpu: None,
    };
    let plan = config.plan(&launch);

    let mut text = format!("{}; framework {}\n", identity.provenance, config.framework_name);
    let _ = writeln!(
        text,
        "198.18.x.x, port {PLACEHOLDER_PORT} and STATE stand for what only a run decides. The other machines are taken to be like this one."
    );
    let checked = Checks::new(config, None, Some(slot)).run();
    let stages = config.buckets.stages.iter();
    let mut fetches =
        Vec::from_iter(stages.map(|(url, folder)| format!("{url} is fetched into {}", folder.display())));
    if let Some(Partition::Remote(url)) = &needs.partition {
        fetches.push(format!("{url} and part {slot} are fetched"));
    }
    let notes = [
        config.setup.as_ref().map(|setup| format!("before the checks, the set-up runs: {setup}")),
        config
            .warm
            .as_ref()
            .map(|warm| format!("an interpreter is parked for each Python process, with {warm} imported")),
        config.auto_resume.then(|| {
            "Hugging Face's Trainer and Lightning save before a stop, and resume by themselves".into()
        }),
        config.buckets.upload.as_ref().map(|url| format!("logs and the report are uploaded to {url}")),
        config.checkpoints.as_ref().map(|it| {
            let upload = it.url.as_ref().map(|url| format!(", and uploaded to {url}")).unwrap_or_default();
            format!(
                "checkpoints in {} are guarded, copied if the machines do not share it{upload}",
                it.folder.display()
            )
        }),
        config.check.as_ref().map(|check| format!("this must succeed first: {check}")),
        identity
            .machine
            .filter(|&id| id != slot)
            .map(|_| "this machine stands by, and is shown in slot 0".into()),
        needs.tpu.as_ref().map(|_| "the TPU's own variables are added once its API has answered".into()),
        checked.failure.map(|failure| {
            let unless = if fetches.is_empty() { "" } else { "; what is fetched may mend that" };
            format!("as things stand, a check would fail: {}{unless}", failure.summary)
        }),
    ];
    for note in
        fetches.into_iter().chain(notes.into_iter().flatten()).chain(checked.warnings).chain(plan.warnings)
    {
        let _ = writeln!(text, "note: {note}");
    }
    for (path, content) in &plan.files {
        let _ = writeln!(text, "\nfile {}:\n  {}", path.display(), content.trim_end().replace('\n', "\n  "));
    }
    for process in &plan.processes {
        let command: Vec<_> = process.command.iter().map(|word| quote(&word.to_string_lossy())).collect();
        let _ = writeln!(text, "\n{} rank {}: {}", process.role.name(), process.rank, command.join(" "));
        for (name, value) in &process.variables.0 {
            let value = value.as_ref().map_or(" is unset".into(), |value| format!("={}", quote(value)));
            let _ = writeln!(text, "  {name}{value}");
        }
    }
    text
}
