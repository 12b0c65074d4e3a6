//! `agent run --dry-run`: the plan, with no rendezvous and nothing started.

use std::fmt::Write;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::Path;

use paceline_proto::Assignment;

use crate::checks::Checks;
use crate::config::Config;
use crate::export::quote;
use crate::framework::{Launch, Plan};

/// From the block that is set aside for benchmarks, which no cluster routes.
const PLACEHOLDERS: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 1);
const PLACEHOLDER_PORT: u16 = 40_000;

pub(crate) fn describe(config: &Config) -> String {
    let (identity, needs) = (&config.identity, config.framework.needs());
    let slot = identity.machine.unwrap_or(0);
    let address = |machine: u32| match &config.advertise {
        Some(advertise) if machine == slot => advertise.value,
        _ => IpAddr::from(Ipv4Addr::from_bits(PLACEHOLDERS.to_bits() + machine)),
    };
    let peer =
        |machine| SocketAddr::new(address(machine), needs.ports.first().copied().unwrap_or(PLACEHOLDER_PORT));
    let assignment = Assignment {
        attempt: 0,
        slot,
        machines: identity.machines,
        first_rank: slot * needs.trainers,
        world_size: identity.machines * needs.trainers,
        max_restarts: config.policy.max_restarts,
        address: address(slot),
        store: (address(0), PLACEHOLDER_PORT).into(),
        roster: (0..identity.machines).map(peer).collect(),
    };
    let launch = Launch {
        assignment: &assignment,
        job: &identity.job,
        interface: None,
        folder: Path::new("STATE"),
        tpu: None,
    };
    let plan = Plan::new(&*config.framework, &config.workload, &launch);

    let mut text = format!("{}; framework {}\n", identity.provenance, config.framework_name);
    let _ = writeln!(
        text,
        "198.18.x.x, port {PLACEHOLDER_PORT} and STATE stand for what only a run decides. The other machines are taken to be like this one."
    );
    let checked = Checks::new(config).run();
    let notes = [
        config.setup.as_ref().map(|setup| format!("first, the set-up runs: {setup}")),
        needs.tpu.map(|_| "the TPU's own variables are added once its API has answered".into()),
        checked.failure.map(|failure| format!("as things stand, a check would fail: {}", failure.summary)),
    ];
    for note in notes.into_iter().flatten().chain(checked.warnings).chain(plan.warnings) {
        let _ = writeln!(text, "note: {note}");
    }
    for (path, content) in &plan.files {
        let _ = writeln!(text, "\nfile {}:\n  {}", path.display(), content.trim_end().replace('\n', "\n  "));
    }
    for process in &plan.processes {
        let command: Vec<_> = process.command.iter().map(|word| quote(&word.to_string_lossy())).collect();
        let _ = writeln!(text, "\n{} rank {}: {}", process.role.name(), process.rank, command.join(" "));
        for (name, value) in &process.variables.0 {
            let _ = writeln!(
                text,
                "  {name}{}",
                value.as_ref().map_or(" is unset".into(), |value| format!("={}", quote(value)))
            );
        }
    }
    text
}
