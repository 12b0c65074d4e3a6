//! What every pod template gets, whatever its controller.

use std::ops::Range;

use paceline_model::checkpoint::fingerprint;
use paceline_model::text;
use paceline_plan::address;
use paceline_plan::options::NODE_VARIABLE;
use serde_json::{Value, json};

use super::template::{Informed, PORT_NAME, Place, Rewritten};
use super::variables::{self, literal};
use super::{AGENT, Injection, advice, command, grace, notify, preview, retries, size, token, volumes};
use crate::manifest::Object;

/// On each pod, with its job's name.
pub(crate) const JOB_LABEL: &str = "paceline/job";
const DEFAULT_HTTP: &str = ":29411";
pub(super) const DEFAULT_CONTAINER: &str = "kubectl.kubernetes.io/default-container";
/// Below those that Kubernetes and the kernel give out.
const LEADER_PORTS: Range<u64> = 20_000..29_000;
const SIDECARS: [&str; 3] = ["gke-gcsfuse-sidecar", "istio-proxy", "linkerd-proxy"];

/// The container that runs under the agent, in the spec of a pod that was injected.
pub(crate) fn training_container(spec: &Value) -> Option<&str> {
    let is_ours = |container: &&Value| {
        container.items("command").first().is_some_and(|program| program == AGENT)
            || volumes::has_agent(container)
    };
    Some(spec.items("containers").iter().find(is_ours)?.text("name"))
}

pub(super) fn rewrite(
    injection: &mut Injection,
    template: &mut Value,
    place: &Place,
) -> Result<Rewritten, String> {
    let mut container = choose_container(injection, template, place)?.clone();
    let name = container.text("name").to_owned();
    let rewritten = rewrite_container(injection, template, &mut container, place);
    let rewritten = rewritten.map_err(|why| format!("container {name}: {why}"))?;
    volumes::install_agent(injection, template, &mut container)?;
    volumes::give_shared_memory(template, &mut container);
    volumes::give_room_to_stage(injection, template, &mut container, &rewritten.agent);
    if let Some(folder) = &rewritten.agent.checkpoints {
        volumes::give_room_to_save(injection, template, &mut container, folder);
    }
    // An operator's job may be given more pods later.
    if place.pods > 1 || place.informed != Informed::None {
        token::provide(injection, &mut container, place);
    }
    volumes::ask_for_storage(injection, template, &mut container, &rewritten.agent);
    template.put("spec.containers", container);
    *template.slot("metadata.labels").entry(JOB_LABEL) = place.label.clone().into();
    if template.lookup("metadata.annotations", DEFAULT_CONTAINER).is_none() {
        *template.slot("metadata.annotations").entry(DEFAULT_CONTAINER) = name.into();
    }
    // Else such a pod asks the node's resolver, which does not know its peers.
    if template.at("spec.hostNetwork") == true
        && matches!(template.text("spec.dnsPolicy"), "" | "ClusterFirst")
    {
        template.set("spec.dnsPolicy", "ClusterFirstWithHostNet");
    }
    // A StatefulSet restarts each container by itself.
    if template.text("spec.restartPolicy") != "Always" {
        advice::on_sidecars(injection, template, &rewritten);
    }
    advice::on_probes(injection, template, &rewritten, place);
    injection.pods_rewritten += 1;
    Ok(rewritten)
}

fn rewrite_container(
    injection: &mut Injection,
    template: &mut Value,
    container: &mut Value,
    place: &Place,
) -> Result<Rewritten, String> {
    let limit = retries::pass_on(injection, template, container);
    command::wrap(injection, container)?;
    pass_options_on(injection, container, &place.label);
    place.defaults.iter().for_each(|(name, value)| variables::offer(container, name, value));
    let (pods, is_ours_to_say) = (place.pods, place.is_ours_to_tell(container));
    if is_ours_to_say {
        container.put("env", literal("PACELINE_MACHINES", size::of(injection, container, pods)?));
    } else {
        size::supplement(injection, container, pods)?;
    }
    // With no Master, only the host name tells a PyTorchJob's pods apart, and this makes it the node's.
    if is_ours_to_say || (injection.elastic_policy.is_some() && template.at("spec.hostNetwork") == true) {
        give_identity(injection, template, container, place);
    } else if token::has_namespace_key(container) && !place.job.is_empty() {
        // The key opens only names that begin with the namespace, which the pod might not know.
        give_name(injection, template, container, place);
    }
    if !variables::has(container, NODE_VARIABLE) {
        container.put("env", variables::from_field(NODE_VARIABLE, "spec.nodeName"));
    }
    if let Some(path) = container.at("terminationMessagePath").as_str().map(String::from) {
        variables::offer(container, "PACELINE_TERMINATION_LOG", path);
    }
    // On the node's own network, a fixed port would keep two pods off one node.
    if template.at("spec.hostNetwork") != true {
        variables::offer(container, "PACELINE_HTTP", DEFAULT_HTTP);
    }
    grace::derive(injection, template, container);
    let agent = preview::of(injection, container, place)?;
    if is_ours_to_say && !(agent.size.least + agent.size.spares..=agent.size.pods()).contains(&pods) {
        return Err(format!(
            "its command is for {}, but there are {}; leave out --nnodes and --standalone, or make them agree",
            if agent.size.is_flexible() {
                format!("the size {}", agent.size)
            } else {
                text::counted(agent.size.most, "machine")
            },
            text::counted(pods, "pod")
        ));
    }
    size::check(injection, container, agent.size, pods)?;
    grace::make_room(injection, template, agent.shutdown_grace);
    serve_probes(container)?;
    let is_told = command::is_torchrun(container) || variables::has(container, "PACELINE_FRAMEWORK");
    let has_default_framework = agent.framework == "torch" && !is_told;
    Ok(Rewritten {
        container: container.text("name").into(),
        agent,
        limit,
        has_coordinator: variables::has(container, "PACELINE_COORDINATOR"),
        has_default_framework,
    })
}

/// As variables, since `agent torchrun` takes none of our flags.
pub(super) fn pass_options_on(injection: &mut Injection, container: &mut Value, job: &str) {
    let settings = injection.options.settings.iter().filter(|(setting, _)| setting.name != notify::SETTING);
    let settings = settings.map(|(setting, value)| (setting.variable(), value.clone()));
    for (name, value) in injection.options.env.iter().cloned().chain(settings) {
        container.put("env", literal(&name, variables::escape(&value)));
    }
    injection.options.token_secret.iter().for_each(|secret| token::refer_to(container, secret));
    token::offer_namespace_key(container);
    notify::pass_on(injection, container, job);
}

/// For a template that has been rewritten.
pub(super) fn edit_trainer(template: &mut Value, pod: &Rewritten, edit: impl FnMut(&mut Value)) {
    template
        .each("spec.containers")
        .filter(|container| container.text("name") == pod.container)
        .for_each(edit);
}

fn choose_container<'a>(
    injection: &Injection,
    template: &'a Value,
    place: &Place,
) -> Result<&'a Value, String> {
    let containers = template.items("spec.containers").iter().filter(|container| container.is_object());
    let candidates: Vec<_> =
        containers.filter(|container| !SIDECARS.contains(&container.text("name"))).collect();
    let names = || candidates.iter().map(|container| container.text("name")).collect::<Vec<_>>().join(", ");
    if candidates.is_empty() {
        return Err("its pod template has no container".into());
    }
    if let Some(required) = place.container {
        return match (template.named("spec.containers", required), injection.options.container.as_deref()) {
            (Some(container), chosen) if chosen.is_none_or(|chosen| chosen == required) => Ok(container),
            _ => {
                Err(format!("its controller takes only a container named {required} for the one that trains"))
            }
        };
    }
    let hints = [
        injection.options.container.as_deref(),
        training_container(template.at("spec")),
        template.lookup("metadata.annotations", DEFAULT_CONTAINER),
    ];
    let has_accelerator = |container: &&Value| {
        let mut limits = container.at("resources.limits").as_object().into_iter().flatten();
        limits.any(|(resource, _)| resource.contains("gpu") || resource.contains("tpu"))
    };
    let accelerated: Vec<_> = candidates.iter().copied().filter(has_accelerator).collect();
    let named = hints.into_iter().find_map(|name| template.named("spec.containers", name?));
    match (named, &*candidates, &*accelerated) {
        (Some(one), ..) | (_, &[one], _) | (_, _, &[one]) => Ok(one),
        _ => Err(format!("it has several containers ({}); say which one trains with --container", names())),
    }
}

fn give_identity(injection: &Injection, template: &mut Value, container: &mut Value, place: &Place) {
    container.put("env", literal("PACELINE_MACHINE_ID", &place.machine));
    let port = LEADER_PORTS.start + fingerprint(&place.label) % (LEADER_PORTS.end - LEADER_PORTS.start);
    // So that the leaders of two jobs can share a node's network.
    let port = if template.at("spec.hostNetwork") == true { format!(":{port}") } else { String::new() };
    injection.derive(template, container, "leader", &format!("{}{port}", place.leader));
    give_name(injection, template, container, place);
}

fn give_name(injection: &Injection, template: &mut Value, container: &mut Value, place: &Place) {
    place.sources.iter().for_each(|source| variables::put_source(container, source.clone()));
    // On a shared coordinator, two namespaces may each have a job of one name.
    let is_shared = variables::has(container, "PACELINE_COORDINATOR");
    if is_shared {
        variables::put_source(container, variables::namespace());
    }
    let namespace = if is_shared { "$(PACELINE_POD_NAMESPACE)/" } else { "" };
    injection.derive(template, container, "job", &format!("{namespace}{}", place.job));
}

fn serve_probes(container: &mut Value) -> Result<(), String> {
    if !variables::has(container, "PACELINE_HTTP") {
        return Ok(());
    }
    let http = variables::value(container, "PACELINE_HTTP").unwrap_or_default();
    let address =
        address::listen(http).ok().filter(|address| address.ip().is_unspecified() && address.port() > 0);
    let port = address
        .ok_or(format!("the kubelet could not probe the agent at --http {http:?}; give :PORT"))?
        .port();
    container.put("ports", json!({"name": PORT_NAME, "containerPort": port}));
    if container.at("livenessProbe").is_null() {
        // A minute, since a pod that trains flat out may starve the agent for a while.
        let probe = json!({"httpGet": {"path": "/healthz", "port": PORT_NAME}, "timeoutSeconds": 5, "failureThreshold": 6});
        container.set("livenessProbe", probe);
    }
    Ok(())
}
