//! A Job, on its own or in a JobSet.

use serde_json::{Value, json};

use super::peers::Peers;
use super::template::{Place, Rewritten};
use super::{Injection, count, pod, variables};
use crate::manifest::Object;

/// The agent's codes for SIGHUP, SIGQUIT and SIGTERM: this pod was told to stop, and the job goes on.
const TOLD_TO_STOP: [u8; 3] = [129, 131, 143];
/// SIGKILL, and what containerd reports after its node's reboot.
const KILLED: [u8; 2] = [137, 255];
const INDEX: &str = "$(PACELINE_POD_INDEX)";
const DEFAULT_BACKOFF_LIMIT: u64 = 6;

pub(super) fn index() -> Value {
    variables::from_field(
        "PACELINE_POD_INDEX",
        "metadata.annotations['batch.kubernetes.io/job-completion-index']",
    )
}

pub(super) fn rewrite(injection: &mut Injection, job: &mut Value) -> Result<(), String> {
    rewrite_job(injection, job, "")
}

pub(super) fn rewrite_cron_job(injection: &mut Injection, cron: &mut Value) -> Result<(), String> {
    let metadata = json!({"generateName": cron.name(), "namespace": cron.at("metadata.namespace")});
    let mut job = json!({"metadata": metadata, "spec": cron.at("spec.jobTemplate.spec")});
    // Each Job is named after its minute since 1970.
    rewrite_job(injection, &mut job, "-30000000")?;
    cron.set("spec.jobTemplate.spec", job.slot("spec").take());
    Ok(())
}

fn rewrite_job(injection: &mut Injection, job: &mut Value, name_suffix: &str) -> Result<(), String> {
    if !injection.covers(job.at("spec.template")) {
        return Ok(());
    }
    let pods = fix_size(injection, job, injection.pods())?;
    let mut place = Place::under(job, "job-name", &[format!("{name_suffix}-{}", pods - 1)])?;
    place.sources.push(index());
    let peers =
        Peers::named_in(job, "spec.template.spec.subdomain", &place.label, injection.options.is_webhook);
    let leader = format!("{}-0.{}", place.job, peers.name);
    injection.peers = Some(peers);
    rewrite_pods(injection, job, &Place { pods, machine: INDEX.into(), leader, ..place }).map(drop)
}

/// Makes all of its pods run at once, each with an index, and gives their number.
pub(super) fn fix_size(
    injection: &mut Injection,
    job: &mut Value,
    given: Option<u32>,
) -> Result<u32, String> {
    let pods = match (given, count(job, "spec.completions")?, count(job, "spec.parallelism")?) {
        (Some(given), ..) => given,
        (None, Some(completions), Some(parallelism)) if completions != parallelism => {
            return Err(format!(
                "it has {completions} completions and a parallelism of {parallelism}, but all machines of a job \
                 run at once; make them equal, or give --machines"
            ));
        }
        (None, Some(completions @ 2..), None) => {
            injection.note(format!("its parallelism is now {completions}, since all machines run at once"));
            completions
        }
        (None, completions, parallelism) => completions.or(parallelism).unwrap_or(1),
    };
    if pods == 0 {
        return Err("it has no pods; give --machines".into());
    }
    job.set("spec.completionMode", "Indexed");
    job.set("spec.completions", pods);
    job.set("spec.parallelism", pods);
    Ok(pods)
}

/// Under these policies a lost pod is replaced, and the job's verdict is final.
pub(super) fn rewrite_pods(
    injection: &mut Injection,
    job: &mut Value,
    place: &Place,
) -> Result<Rewritten, String> {
    let pod = pod::rewrite(injection, job.slot("spec.template"), place)?;
    job.set("spec.template.spec.restartPolicy", "Never");
    if pod.agent.size.is_flexible() && job.at("spec.successPolicy").is_null() {
        // Any pod's success is the job's, and one that has found no node by then would wait for it in vain.
        // Kubernetes then deletes those that still run, and a leader that hosts the coordinator is the last.
        let is_led_from_here = !pod.has_coordinator && place.machine == INDEX;
        let rule =
            if is_led_from_here { json!({"succeededIndexes": "0"}) } else { json!({"succeededCount": 1}) };
        job.set("spec.successPolicy", json!({"rules": [rule]}));
    }
    // Else two live pods could hold one index.
    job.set("spec.podReplacementPolicy", "Failed");
    let rules = job.each("spec.podFailurePolicy.rules");
    rules.filter(|rule| rule.text("action") == "FailIndex").for_each(|rule| rule.set("action", "FailJob"));
    let (for_lost_pods, for_verdicts) = self::rules(&pod.container);
    // The first rule that matches decides, and the user's may well match any failure.
    job.edit_list("spec.podFailurePolicy.rules", |rules| {
        rules.retain(|rule| !for_lost_pods.contains(rule) && *rule != for_verdicts);
        // A rule that names the code of a killed pod means it, as for one that is out of memory.
        let named = rules.iter().take_while(|rule| rule.text("onExitCodes.operator") == "In").count();
        let [evicted, stopped, killed] = for_lost_pods;
        rules.insert(named, killed);
        rules.splice(..0, [evicted, stopped]);
        rules.push(for_verdicts);
    });
    // With no retry allowed, the failure of an init container must not use the limit that is raised below.
    let for_others =
        json!({"action": "FailJob", "onExitCodes": {"operator": "NotIn", "values": replaceable_codes()}});
    if pod.limit == Some(0) && job.items("spec.template.spec.initContainers").len() > 1 {
        job.edit_list("spec.podFailurePolicy.rules", |rules| {
            rules.retain(|rule| *rule != for_others);
            rules.push(for_others);
        });
    }
    // Only killed pods count. When all are killed at once, no agent is left to remember the budget.
    let least = deaths_allowed(place.pods, &pod);
    let own =
        ["spec.backoffLimit", "spec.backoffLimitPerIndex"].iter().find_map(|path| job.at(path).as_u64());
    if own.is_some_and(|own| own < least) {
        injection.note(format!(
            "its backoffLimit is now {least}, so that a killed pod is replaced; {}",
            pod.on_limit()
        ));
    }
    job.set("spec.backoffLimit", least.max(own.unwrap_or(0)));
    // With this, the delay before a pod is replaced grows only with the losses of its own index.
    job.set("spec.backoffLimitPerIndex", least.max(own.unwrap_or(0)));
    job.set("spec.maxFailedIndexes", 0);
    Ok(pod)
}

/// The failure rules that go before the user's, and the one that goes after.
pub(super) fn rules(container: &str) -> ([Value; 3], Value) {
    let on_codes =
        |operator, codes: &[u8]| json!({"containerName": container, "operator": operator, "values": codes});
    let for_lost_pods = [
        json!({"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]}),
        json!({"action": "Ignore", "onExitCodes": on_codes("In", &TOLD_TO_STOP)}),
        json!({"action": "Count", "onExitCodes": on_codes("In", &KILLED)}),
    ];
    let for_verdicts = json!({"action": "FailJob", "onExitCodes": on_codes("NotIn", &replaceable_codes())});
    (for_lost_pods, for_verdicts)
}

pub(super) fn replaceable_codes() -> Vec<u8> {
    let mut codes = [&TOLD_TO_STOP[..], &KILLED].concat();
    codes.sort_unstable();
    codes
}

pub(super) fn deaths_allowed(pods: u32, pod: &Rewritten) -> u64 {
    (u64::from(pods) * (u64::from(pod.agent.max_restarts) + 1)).clamp(DEFAULT_BACKOFF_LIMIT, i32::MAX as u64)
}
