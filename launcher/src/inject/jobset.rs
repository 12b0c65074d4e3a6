//! A JobSet. All the pods of all its Jobs make one job, in the order that they are listed.

use serde_json::{Value, json};

use super::template::Place;
use super::{Injection, count, groups, job, variables};
use crate::manifest::Object;

const GROUPS: &str = "spec.replicatedJobs";
const EXCLUSIVE: &str = "alpha.jobset.sigs.k8s.io/exclusive-topology";
/// With this, the nodes are labelled for each Job, and the webhook stays out of it.
const BY_NODE_SELECTOR: &str = "alpha.jobset.sigs.k8s.io/node-selector";
const JOB_KEY: &str = "jobset.sigs.k8s.io/job-key";

/// One of the replicated Jobs.
struct Group {
    position: usize,
    name: String,
    jobs: u32,
    pods_in_each: u32,
}

pub(super) fn rewrite(injection: &mut Injection, set: &mut Value) -> Result<(), String> {
    let groups = fix_sizes(injection, set)?;
    let Some(first) = groups.first() else { return Ok(()) };
    let pods = groups.iter().fold(0u32, |sum, group| sum.saturating_add(group.jobs * group.pods_in_each));
    let suffixes =
        groups.iter().map(|group| format!("-{}-{}-{}", group.name, group.jobs - 1, group.pods_in_each - 1));
    let common = Place::under(set, "jobset.sigs.k8s.io/jobset-name", &Vec::from_iter(suffixes))?;
    let subdomain = Some(set.text("spec.network.subdomain")).filter(|name| !name.is_empty());
    let leader = format!("{}-{}-0-0.{}", common.job, first.name, subdomain.unwrap_or(&common.job));
    let mut before = 0u32;
    for group in &groups {
        let (mut sources, mut machine) = (common.sources.clone(), "$(PACELINE_POD_INDEX)".to_owned());
        sources.push(job::index());
        if group.jobs > 1 {
            sources.push(variables::from_label("PACELINE_POD_JOB_INDEX", "jobset.sigs.k8s.io/job-index"));
            machine += &format!("+{}*$(PACELINE_POD_JOB_INDEX)", group.pods_in_each);
        }
        if before > 0 {
            machine += &format!("+{before}");
        }
        let place = Place { pods, machine, leader: leader.clone(), sources, ..common.clone() };
        if let Some(listed) = set.each(GROUPS).nth(group.position) {
            job::rewrite_pods(injection, listed.slot("template"), &place)
                .map_err(|why| format!("{}: {why}", group.name))?;
        }
        before = before.saturating_add(group.jobs * group.pods_in_each);
    }
    replace_exclusive_topology(injection, set);
    fit(set, &Vec::from_iter(groups.iter().map(|group| &*group.name)));
    Ok(())
}

/// `names` are those of the Jobs that train.
pub(super) fn fit(set: &mut Value, names: &[&str]) {
    // Its controller makes the Service.
    set.set("spec.network.enableDNSHostnames", true);
    set.set("spec.network.publishNotReadyAddresses", true);
    if !set.at("spec.failurePolicy").is_null() && set.named("spec.failurePolicy.rules", "paceline").is_none()
    {
        let rule = json!({"name": "paceline", "action": "FailJobSet", "onJobFailureReasons": ["PodFailurePolicy"], "targetReplicatedJobs": names});
        set.edit_list("spec.failurePolicy.rules", |rules| rules.insert(0, rule));
    }
}

/// Under the annotation, JobSet's webhook refuses every new pod of a Job once its pod 0 has been replaced.
/// These are the affinities that it would have given that pod.
fn replace_exclusive_topology(injection: &mut Injection, set: &mut Value) {
    let take = |object: &mut Value| {
        let annotations = object.pointer_mut("/metadata/annotations")?.as_object_mut()?;
        (!annotations.contains_key(BY_NODE_SELECTOR)).then(|| annotations.shift_remove(EXCLUSIVE))?
    };
    let for_all = take(set);
    for listed in set.each(GROUPS) {
        let Some(topology) = take(listed.slot("template")).or(for_all.clone()) else { continue };
        let any_job = json!({"matchExpressions": [{"key": JOB_KEY, "operator": "Exists"}]});
        // The API server refuses a pod that has a key both in matchLabelKeys and in the selector.
        for (kind, keys, selector) in
            [("podAffinity", "matchLabelKeys", json!({})), ("podAntiAffinity", "mismatchLabelKeys", any_job)]
        {
            listed.include(
                &format!("template.spec.template.spec.affinity.{kind}.requiredDuringSchedulingIgnoredDuringExecution"),
                json!({"topologyKey": topology, "labelSelector": selector, keys: [JOB_KEY], "namespaceSelector": {}}),
            );
        }
        injection.note("exclusive-topology is now pod affinities, so that single pods can be replaced; they need Kubernetes 1.31");
    }
}

fn fix_sizes(injection: &mut Injection, set: &mut Value) -> Result<Vec<Group>, String> {
    if set.items(GROUPS).is_empty() {
        return Err(format!("it has no {GROUPS}"));
    }
    let targets = set.items("spec.successPolicy.targetReplicatedJobs");
    let is_awaited = |listed: &&Value| targets.is_empty() || targets.contains(listed.at("name"));
    let awaited =
        Vec::from_iter(set.items(GROUPS).iter().filter(is_awaited).map(|it| it.at("template.spec.template")));
    let is_covered = |listed: &Value| {
        let template = listed.at("template.spec.template");
        let trains = is_awaited(&listed) || groups::trains_with(template, &awaited);
        injection.covers(template) && trains && listed.at("replicas") != 0
    };
    let covered: Vec<_> =
        set.items(GROUPS).iter().enumerate().filter(|(_, listed)| is_covered(listed)).collect();
    let names: Vec<_> = covered.iter().map(|(_, listed)| listed.text("name")).collect();
    let others =
        set.items(GROUPS).iter().map(|listed| listed.text("name")).filter(|name| !names.contains(name));
    for name in others.filter(|_| !names.is_empty()) {
        injection.warn(format!("its Job {name} passes through, and runs without the agent"));
    }
    let mut dependencies = covered.iter().flat_map(|(_, listed)| listed.items("dependsOn"));
    if dependencies.any(|other| other.text("status") == "Complete" && names.contains(&other.text("name"))) {
        return Err("its Jobs run one after another, so they are not one job; name the container that trains with --container".into());
    }
    if names.len() > 1 {
        if injection.options.machines.is_some() {
            return Err(
                "--machines cannot size several replicated Jobs; set their sizes in the manifest".into()
            );
        }
        injection
            .note(format!("{} make one job, in that order; --container picks only some", names.join(", ")));
    }
    let positions: Vec<_> = covered.iter().map(|(position, _)| *position).collect();
    let mut groups = Vec::new();
    for (position, listed) in
        set.each(GROUPS).enumerate().filter(|(position, _)| positions.contains(position))
    {
        let jobs = count(listed, "replicas")?.unwrap_or(1);
        let given = match injection.pods() {
            Some(machines) if machines % jobs != 0 => {
                return Err(format!("{machines} machines cannot be spread evenly over {jobs} Jobs"));
            }
            machines => machines.map(|machines| machines / jobs),
        };
        let pods_in_each = job::fix_size(injection, listed.slot("template"), given)?;
        groups.push(Group { position, name: listed.text("name").into(), jobs, pods_in_each });
    }
    Ok(groups)
}
