//! All that a build offers to its users, one name to a line. `surface.txt` is the release's.

use std::collections::BTreeSet;
use std::path::Path;

use serde_json::Value;

use crate::harness::*;
use crate::health::with_nvidia_smi;

const RELEASED: &str = include_str!("surface.txt");
/// These exist only under a cgroup, where `monitoring` checks them by name.
const NEEDING_CGROUPS: [&str; 2] = ["paceline_agent_memory_", "paceline_agent_cpu_throttled_ratio"];
/// Between them, they make each framework generate all of its variables.
const PLANS: [&str; 8] = [
    "--framework torch --procs 1",
    "--framework dgl --part-config g.json",
    "--framework tensorflow",
    "--framework tensorflow --tpu 10.0.0.1,10.0.0.2",
    "--framework jax",
    "--framework jax --tpu slice --slices 2",
    "--framework xla --tpu 10.0.0.1,10.0.0.2",
    "--framework xla --tpu local --tpu-type v4-16",
];

struct Surface {
    build: Build,
    names: BTreeSet<String>,
}

impl Surface {
    fn of(build: Build) -> BTreeSet<String> {
        let mut surface = Self { build: build.clone(), names: BTreeSet::new() };
        surface.commands(&build.agent, &["agent"]);
        surface.commands(&build.coordinator, &["coordinator"]);
        surface.commands(&build.launcher, &["paceline"]);
        surface.torchrun_options();
        surface.variables_read();
        surface.variables_generated();
        surface.running_job();
        surface.protocol();
        surface.names
    }

    /// Both streams of a program that ends by itself.
    fn output(program: &Path, words: &[&str], variable: Option<&str>) -> String {
        let mut command = std::process::Command::new(program);
        command.args(words).env_clear().envs(variable.map(|name| (name, "?")));
        let output = command.output().unwrap();
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
    }

    fn commands(&mut self, program: &Path, path: &[&str]) {
        let (help, name) = (Self::output(program, &[&path[1..], &["-h"]].concat(), None), path.join(" "));
        self.names.insert(format!("command {name}"));
        let entries = help.lines().filter(|line| line.starts_with("  -") || line.starts_with("      --"));
        let flags = entries.flat_map(|line| line.split_whitespace().take_while(|word| word.starts_with('-')));
        let flags = flags.filter_map(|flag| flag.split([',', '[', '=']).next());
        self.names.extend(flags.map(|flag| format!("flag {name} {flag}")));
        let listed = help.lines().skip_while(|line| *line != "Commands:").skip(1);
        for line in listed.take_while(|line| !line.is_empty()) {
            let command = line.get(2..).unwrap().split(' ').next().unwrap();
            if !["", "help"].contains(&command) {
                self.commands(program, &[path, &[command]].concat());
            }
        }
    }

    /// An empty name is an ambiguous abbreviation of every option.
    fn torchrun_options(&mut self) {
        let refusal = Self::output(&self.build.agent, &["torchrun", "--=", "script"], None);
        let options = refusal.split_whitespace().filter(|word| word.starts_with("--") && word.len() > 2);
        self.names.extend(options.map(|option| format!("flag agent torchrun {option}")));
    }

    /// Those that a dry run is seen to heed, by its plan or by refusing the value.
    fn variables_read(&mut self) {
        let flags = self.names.iter().filter_map(|name| name.strip_prefix("flag agent run --"));
        let mut variables =
            Vec::from_iter(flags.map(|flag| format!("PACELINE_{}", flag.to_uppercase().replace('-', "_"))));
        for plan in [
            "--framework torch",
            "--framework tensorflow --tpu name",
            "--framework dgl --part-config g.json",
            "",
        ] {
            let line = format!("run --dry-run {plan} -- true");
            let (agent, words) = (&self.build.agent, Vec::from_iter(line.split_whitespace()));
            let plain = Self::output(agent, &words, None);
            let (heeded, rest): (Vec<_>, _) =
                variables.into_iter().partition(|name| Self::output(agent, &words, Some(name)) != plain);
            self.names.extend(heeded.iter().map(|name| format!("variable read {name}")));
            variables = rest;
        }
    }

    fn variables_generated(&mut self) {
        for plan in PLANS {
            let line = format!("run --dry-run --machines 2 --machine-id 0 {plan} -- python3 train.py");
            let text = Self::output(&self.build.agent, &Vec::from_iter(line.split(' ')), None);
            let names =
                Vec::from_iter(text.lines().filter_map(|line| line.strip_prefix("  ")?.split_once('=')));
            assert!(names.len() > 5, "{text}");
            let framework = plan.split(' ').nth(1).unwrap();
            self.names.extend(names.iter().map(|(name, _)| format!("variable set {framework} {name}")));
        }
    }

    /// One with a failure behind it, a faulty GPU, a server and a spare that is set aside, so that no list is empty.
    fn running_job(&mut self) {
        let (job, _port) = crate::dgl_stand_ins::on_loopback(1);
        let trainer = "echo step; [ $PACELINE_ATTEMPT = 0 ] && exit 1; gate end; exit 3";
        let job = crate::dgl_stand_ins::dgl(with_nvidia_smi(job, "echo '0, 9, 1, 2, 3'"), 1, "hold", trainer)
            .standalone()
            .options(
                "--spares 1 --lost-after 5s --http 127.0.0.1:0 --report report.json --fatal-exit-codes 3",
            );
        let (_coordinator, address) = job.switch_to(&self.build).coordinator("");
        let (mut agent, _spare) = (job.agent(0), job.agent_with(1, "--check false"));
        let status = agent.status_when(|status| {
            let [own, spare] = [0, 1].map(|machine| &status["machines"][machine]);
            let has_readings = own["gpus"][0].is_object() && own["processes"][0]["listening"].is_boolean();
            status["attempt"] == 1
                && has_readings
                && own["progress_age_seconds"].is_number()
                && spare["set_aside"].is_object()
        });
        self.fields("json status ", &status);
        let json = |text: &str| serde_json::from_str(text).unwrap();
        self.fields("json env ", &json(&agent.exec(&["status", "--env", "--json"]).unwrap()));
        self.fields("json page ", &json(&http(&address, "GET", "/page.json?machine=0").1));
        let jobs = ["status", "--json", "--coordinator", &job.meeting()];
        self.fields("json jobs ", &json(&Self::output(&self.build.coordinator, &jobs, None)));
        for (program, address) in [("coordinator", address), ("agent", agent.http_address())] {
            let routes = ["/", "/page.css", "/page.js", "/page.json", "/healthz", "/readyz", "/metrics"];
            let served = routes.into_iter().filter(|route| http(&address, "GET", route).0 == 200);
            self.names.extend(served.map(|route| format!("route {program} {route}")));
            self.metrics(&http(&address, "GET", "/metrics").1);
        }
        job.open("end");
        agent.ends(3, &[]);
        self.fields("json report ", &json(&job.read("report.json")));
    }

    fn fields(&mut self, path: &str, value: &Value) {
        value.as_array().into_iter().flatten().for_each(|item| self.fields(&format!("{path}[]"), item));
        for (name, value) in value.as_object().into_iter().flatten() {
            self.names.insert(format!("{path}.{name}"));
            self.fields(&format!("{path}.{name}"), value);
        }
    }

    fn metrics(&mut self, scrape: &str) {
        let is_kept = |line: &&str| !NEEDING_CGROUPS.iter().any(|name| line.contains(name));
        for line in scrape.lines().filter(|line| !line.starts_with("# HELP")).filter(is_kept) {
            let series = line.strip_prefix("# TYPE ").unwrap_or_else(|| line.rsplit_once(' ').unwrap().0);
            self.names.insert(format!("metric {series}"));
        }
    }

    fn protocol(&mut self) {
        let proto = &self.build.proto;
        let file = protox::compile([proto], proto.parent()).unwrap().file.remove(0);
        for message in &file.message_type {
            self.names.extend(message.field.iter().map(|field| {
                let kind = format!("{:?} {:?} {}", field.label(), field.r#type(), field.type_name());
                format!("proto {}.{} = {} {}", message.name(), field.name(), field.number(), kind.trim_end())
            }));
        }
        let values = file.enum_type.iter().flat_map(|kind| &kind.value);
        self.names.extend(values.map(|value| format!("proto {} = {}", value.name(), value.number())));
        let calls = file.service.iter().flat_map(|service| &service.method);
        self.names.extend(
            calls.map(|call| format!("proto {}({}) {}", call.name(), call.input_type(), call.output_type())),
        );
    }
}

#[test]
fn all_that_the_release_offered_is_still_there() {
    let offered = Surface::of(Build::current());
    let missing = Vec::from_iter(RELEASED.lines().filter(|name| !offered.contains(*name)));
    assert!(missing.is_empty(), "the release had these: {missing:#?}");
}

#[test]
#[ignore = "needs the release: run `make test-release`"]
fn the_list_is_the_releases_own() {
    let offered: String =
        Surface::of(or_skip!(Build::released())).iter().map(|name| format!("{name}\n")).collect();
    let copy = repository("target/released/surface.txt");
    std::fs::write(&copy, &offered).unwrap();
    assert!(offered == RELEASED, "tests/release/surface.txt differs from {}", copy.display());
}
