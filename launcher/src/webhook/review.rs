//! What becomes of one object that the API server asks about. All of it is pure.

use clap::ArgMatches;
use paceline_model::text;
use paceline_plan::settings::{Env, Reader};
use serde_json::Value;

use super::training::{Evidence, evidence};
use crate::inject::{self, Options, original, token};
use crate::manifest::{Manifest, Object};

const LABEL: &str = "paceline/inject";
const OPTION: &str = "config.paceline/";
/// The label's value on the Jobs of a CronJob that has it, so that they come here too.
const INHERITED: &str = "inherited";
const JOBS_LABELS: &str = "spec.jobTemplate.metadata.labels";
/// On what the webhook has given the agent, so that its changes come here whatever the labels say by then.
const MARK: &str = "paceline/webhook";
/// These go on for good, so they lose the agent when they opt out. Their other fields cannot change.
const REVERSIBLE: [(&str, &[&str]); 2] =
    [("StatefulSet", &["spec.serviceName", "spec.podManagementPolicy"]), ("LeaderWorkerSet", &[])];
const REPEATABLE: [&str; 2] = ["env", "fail-pattern"];
const HOW_TO_CHOOSE: &str = "write an option such as --container as the annotation config.paceline/container, and a command as the container's `command`; the label paceline/inject=disabled leaves the workload alone";
/// The API server may cut a longer one.
const WARNING_BYTES: usize = 240;

#[derive(Default)]
pub(super) struct Change {
    pub workload: Value,
    pub warnings: Vec<String>,
    pub service: Option<Value>,
    pub needs_key: bool,
    /// Only its namespace's label has chosen it, which must stop no workload.
    pub is_optional: bool,
}

impl Change {
    pub(super) fn without_agent(workload: &Value, why: &str) -> Self {
        let warnings = [&format!("it runs without the agent: {why}"), HOW_TO_CHOOSE];
        let warnings = warnings.map(|it| text::line(it, WARNING_BYTES)).into();
        Self { workload: workload.clone(), warnings, ..Self::default() }
    }
}

fn check_label(object: &Value, whose: &str) -> Result<(), String> {
    match object.lookup("metadata.labels", LABEL) {
        None | Some("enabled" | "disabled" | INHERITED) => Ok(()),
        Some(value) => {
            Err(format!("{whose} label {LABEL} is `{value}`, but must be `enabled` or `disabled`"))
        }
    }
}

fn label(object: &Value) -> Option<bool> {
    object.lookup("metadata.labels", LABEL).filter(|it| *it != INHERITED).map(|it| it == "enabled")
}

/// Whether it has the agent from the webhook, and not from its manifest. No other pods share the namespace's Service.
fn is_ours(object: &Value) -> bool {
    let spec = [object.at("spec.jobTemplate.spec"), object.at("spec")].into_iter().find(|it| !it.is_null());
    object.lookup("metadata.annotations", MARK).is_some()
        || spec.is_some_and(|it| it.lookup("template.metadata.labels", inject::SHARED_LABEL).is_some())
}

/// The webhook of the release left no mark. So its key shows its work, once the user has opted out.
fn opts_out(object: &Value, old: &Value) -> bool {
    let is_required = |it: &Value| {
        it.named("env", "PACELINE_TOKEN").is_some_and(|it| it.at("valueFrom.secretKeyRef.optional") != true)
    };
    (label(object) == Some(false) || (label(object).is_none() && label(old) == Some(true)))
        && !original::has_record(old)
        && containers(old).any(|it| token::has_namespace_key(it) && is_required(it))
}

fn without_ours(object: &Value, old: &Value) -> Result<Value, String> {
    let mut plain =
        if is_ours(object) || opts_out(object, old) { original::restored(object)? } else { object.clone() };
    original::retain(&mut plain, "metadata.annotations", |key, _| key != MARK);
    Ok(plain)
}

/// As when a controller suspends it. The options may have changed since it was made, and must not apply now.
fn keeps_its_pods(object: &Value, old: &Value) -> bool {
    let containers = |it: &Value| {
        Vec::from_iter(inject::pod_specs(it.at("spec")).into_iter().map(|spec| spec.at("containers").clone()))
    };
    let others = ["spec.trainer", "spec.runtimeRef", "spec.replicas"];
    containers(object) == containers(old) && others.iter().all(|path| object.at(path) == old.at(path))
}

fn option_annotations(object: &Value) -> Vec<(&str, &str)> {
    let annotations = object.at("metadata.annotations").as_object().into_iter().flatten();
    annotations.filter_map(|(key, value)| Some((key.strip_prefix(OPTION)?, value.as_str()?))).collect()
}

/// `defaults` are the webhook's own variables. `old` is null for a new object, and `cron_job` unless one has made it.
pub(super) fn review(
    object: &Value,
    old: &Value,
    cron_job: &Value,
    namespace: &Value,
    defaults: &Env,
) -> Result<Option<Change>, String> {
    // Its owner has been through here, and its controller would undo a change.
    if !inject::can_supervise(object)
        || inject::owning_workload(object).is_some_and(|it| it.kind() != "CronJob")
    {
        return Ok(None);
    }
    if object.kind() == "CronJob" {
        return review_cron_job(object, old, namespace, defaults).map(Some);
    }
    let choice = label(object).or(label(cron_job));
    let is_chosen =
        choice.unwrap_or(label(namespace) == Some(true) && evidence(object) == Evidence::Training);
    if !old.is_null() {
        return match REVERSIBLE.iter().find(|it| it.0 == object.kind()) {
            Some((_, fixed)) if !is_chosen && (is_ours(old) || opts_out(object, old)) => {
                let mut workload = without_ours(object, old)?;
                fixed.iter().for_each(|path| workload.set(path, old.at(path).clone()));
                // Its later changes need those fields kept too.
                *workload.slot("metadata.annotations").entry(MARK) = "left".into();
                Ok(Some(Change { workload, ..Change::default() }))
            }
            Some(_) if is_ours(old) && !inject::is_supervised(old) => {
                give_agent(object, &Value::Null, cron_job, namespace, defaults).map(Some)
            }
            // It is being paused, so there is no job to size.
            _ if is_ours(old)
                && ["spec.replicas", "spec.parallelism"].iter().any(|it| object.at(it) == 0)
                && !old.at("spec.template").is_null() =>
            {
                let mut workload = object.clone();
                ["spec.template", "spec.serviceName", "spec.podManagementPolicy"]
                    .iter()
                    .filter(|it| !old.at(it).is_null())
                    .for_each(|path| workload.set(path, old.at(path).clone()));
                Ok(Some(Change { workload, ..Change::default() }))
            }
            // Pods that run already must not be disturbed.
            _ if !inject::is_supervised(old) || keeps_its_pods(object, old) => Ok(None),
            // A job that has begun with the agent ends with it.
            _ if is_chosen || is_ours(old) => {
                give_agent(object, old, cron_job, namespace, defaults).map(Some)
            }
            _ => Ok(None),
        };
    }
    check_label(object, "its")?;
    // It may be a copy of one that has the agent, or come from a CronJob that has.
    let mut plain = object.clone();
    if choice == Some(false) || !cron_job.is_null() {
        plain = without_ours(object, object)?;
    }
    if is_ours(cron_job) {
        plain.set(
            "spec.backoffLimit",
            without_ours(cron_job, cron_job)?.at("spec.jobTemplate.spec.backoffLimit").clone(),
        );
    }
    let is_chosen = choice.unwrap_or(is_chosen && evidence(&plain) == Evidence::Training);
    match (check_label(namespace, "its namespace's"), evidence(&plain)) {
        _ if is_chosen => {}
        (Err(why), Evidence::Training) if choice.is_none() => {
            return Ok(Some(Change::without_agent(&plain, &why)));
        }
        (_, Evidence::SeparatePods) if choice.is_none() && label(namespace) == Some(true) => {
            let why =
                format!("nothing joins its pods; if they are one job, give it the label {LABEL}=enabled");
            return Ok(Some(Change::without_agent(&plain, &why)));
        }
        _ => return Ok((plain != *object).then(|| Change { workload: plain, ..Change::default() })),
    }
    let has_options = [object, cron_job].iter().any(|it| !option_annotations(it).is_empty());
    match inject::agent_image(&plain).filter(|_| !has_options && !is_ours(&plain)) {
        Some(image) => supplement(&plain, namespace, image),
        None => give_agent(&plain, old, cron_job, namespace, defaults).map(Some),
    }
}

/// Each of its Jobs gets the agent as it is made, so that the next run follows an upgrade or a change of labels.
fn review_cron_job(
    cron_job: &Value,
    old: &Value,
    namespace: &Value,
    defaults: &Env,
) -> Result<Change, String> {
    check_label(cron_job, "its")?;
    let mut change = Change { workload: without_ours(cron_job, old)?, ..Change::default() };
    original::retain(&mut change.workload, JOBS_LABELS, |key, value| {
        (key, value.as_str()) != (LABEL, Some(INHERITED))
    });
    if label(cron_job) == Some(true) {
        // A mistake shows now, and not when it is due.
        change.warnings =
            give_agent(&change.workload, &Value::Null, &Value::Null, namespace, defaults)?.warnings;
        if change.workload.lookup(JOBS_LABELS, LABEL).is_none() {
            *change.workload.slot(JOBS_LABELS).entry(LABEL) = INHERITED.into();
        }
    }
    Ok(change)
}

fn give_agent(
    object: &Value,
    old: &Value,
    cron_job: &Value,
    namespace: &Value,
    defaults: &Env,
) -> Result<Change, String> {
    let mut options = options(object, cron_job, namespace, defaults)?;
    // A Job's template cannot change, so an upgrade of the agent reaches only new ones.
    if let Some(image) = inject::agent_image(old).or(inject::agent_image(object)) {
        options.agent_image = image.into();
    }
    options.overrides_limit |= !old.is_null() && !original::has_record(old);
    let has_asked =
        [object, cron_job].iter().any(|it| label(it).is_some() || !option_annotations(it).is_empty());
    let mut given = object.clone();
    // That is ours, and `kubectl apply` has taken away the variable that shows it.
    if old.at("spec.enableDynamicWorker") == true {
        given.delete("spec.enableDynamicWorker");
    }
    let mut change = match injected(&given, &options) {
        Ok(change) => change,
        Err(why) if has_asked || !old.is_null() => return Err(format!("{why}\n{HOW_TO_CHOOSE}")),
        // A namespace's label must stop no workload.
        Err(why) => return Ok(Change::without_agent(object, &why)),
    };
    change.is_optional = !has_asked && old.is_null() && !inject::is_supervised(object);
    if !inject::is_supervised(object) || is_ours(old) {
        *change.workload.slot("metadata.annotations").entry(MARK) = "true".into();
    }
    // `kubectl apply` of an unchanged file puts the plain command back. That is no reason for new pods.
    if !old.is_null() && option_annotations(object) == option_annotations(old) {
        let renewed = injected(old, &options)?.workload;
        if keeps_its_pods(&change.workload, &renewed) {
            undo_renewal(&mut change.workload, &renewed, old);
        }
    }
    for warning in change.warnings.iter_mut().filter(|it| it.starts_with("note: Service ")) {
        *warning =
            "its pods name a Service of yours, which must be headless and have publishNotReadyAddresses"
                .into();
    }
    Ok(change)
}

/// For what `inject` or `up` has made: it gets those of its namespace's options that it does not set.
fn supplement(object: &Value, namespace: &Value, image: &str) -> Result<Option<Change>, String> {
    let is_unset = |(name, _): &(&str, &str)| {
        let variable =
            format!("PACELINE_{}", name.trim_end_matches("-secret").to_uppercase().replace('-', "_"));
        containers(object).all(|container| container.named("env", &variable).is_none())
    };
    let lacking = Vec::from_iter(option_annotations(namespace).into_iter().filter(is_unset));
    if lacking.is_empty() {
        return Ok(None);
    }
    let options = read_options(&flags(lacking)?, &Env::from_iter([("PACELINE_AGENT_IMAGE", image)]))?;
    let options = Options { is_webhook: true, ..options };
    Ok(Some(Change { workload: injected(object, &options)?.workload, ..Change::default() }))
}

fn injected(object: &Value, options: &Options) -> Result<Change, String> {
    let mut manifest = Manifest::of(vec![object.clone()]);
    let warnings = inject::inject(&mut manifest, options)?;
    let mut objects = manifest.objects().into_iter().map(Value::take);
    let workload = objects.next().unwrap_or_default();
    let service = objects.find(|it| it.kind() == "Service" && it.name() == inject::SHARED_SERVICE);
    let needs_key = options.token_secret.as_deref() == Some(token::NAMESPACE_KEY);
    Ok(Change { workload, warnings, service, needs_key, is_optional: false })
}

/// `renewed` is `old` with today's options. Where `new` agrees with it, the user has changed nothing.
fn undo_renewal(new: &mut Value, renewed: &Value, old: &Value) {
    match new {
        _ if new == renewed => *new = old.clone(),
        Value::Object(fields) => {
            fields.iter_mut().for_each(|(key, field)| undo_renewal(field, &renewed[key], &old[key]))
        }
        Value::Array(items) => items
            .iter_mut()
            .enumerate()
            .for_each(|(index, item)| undo_renewal(item, &renewed[index], &old[index])),
        _ => {}
    }
}

fn flags<'a>(annotations: impl IntoIterator<Item = (&'a str, &'a str)>) -> Result<ArgMatches, String> {
    let mut words = vec!["inject".to_owned()];
    for (name, value) in annotations {
        match name {
            "notify" => {
                return Err(format!(
                    "that URL is a secret: put it in a Secret, and name that in {OPTION}notify-secret"
                ));
            }
            _ if name == "filename"
                || inject::cli::command().get_arguments().all(|it| it.get_long() != Some(name)) =>
            {
                return Err(format!("the annotation {OPTION}{name} names no option of `paceline inject`"));
            }
            _ if REPEATABLE.contains(&name) => {
                words.extend(value.lines().map(|line| format!("--{name}={line}")))
            }
            _ => words.push(format!("--{name}={value}")),
        }
    }
    inject::cli::command().try_get_matches_from(words).map_err(|error| error.to_string())
}

fn read_options(flags: &ArgMatches, defaults: &Env) -> Result<Options, String> {
    Reader::read(flags, defaults, |reader| inject::cli::read_options(reader, flags))
}

fn containers(object: &Value) -> impl Iterator<Item = &Value> {
    let specs = inject::pod_specs(object.at("spec")).into_iter();
    specs.flat_map(|spec| spec.items("containers")).chain([object.at("spec.trainer")])
}

fn options(object: &Value, cron_job: &Value, namespace: &Value, defaults: &Env) -> Result<Options, String> {
    let flags = flags([namespace, cron_job, object].into_iter().flat_map(option_annotations))?;
    // A token of its own means nothing to the cluster's coordinator.
    let has_own_token = ["token-secret", "token-file"].iter().any(|name| flags.contains_id(name))
        || containers(object).any(|it| token::has_one(it) && !token::has_namespace_key(it));
    let mut defaults = defaults.clone();
    match has_own_token {
        true => defaults.remove("PACELINE_COORDINATOR"),
        false => defaults.set("PACELINE_TOKEN_SECRET", token::NAMESPACE_KEY),
    }
    let overrides_limit =
        [cron_job, object].into_iter().flat_map(option_annotations).any(|it| it.0 == "max-restarts");
    Ok(Options { is_webhook: true, overrides_limit, ..read_options(&flags, &defaults)? })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::inject::tests::variable;

    fn job(label: Option<&str>, annotations: Value) -> Value {
        let pod =
            json!({"spec": {"containers": [{"name": "t", "command": ["torchrun", "--nnodes=2", "t.py"]}]}});
        let metadata = json!({"name": "j", "labels": {LABEL: label}, "annotations": annotations});
        json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": {"parallelism": 2, "template": pod}})
    }

    fn reviewed(object: &Value, old: &Value, namespace: &Value, image: &str) -> Result<Value, String> {
        let defaults = Env::from_iter([("PACELINE_AGENT_IMAGE", image), ("PACELINE_COORDINATOR", "shared")]);
        Ok(review(object, old, &Value::Null, namespace, &defaults)?.map_or(object.clone(), |it| it.workload))
    }

    #[test]
    fn only_what_asks_for_it_is_changed() {
        let (none, labelled) = (Value::Null, json!({"metadata": {"labels": {LABEL: "enabled"}}}));
        let is_changed =
            |object: &Value, old, namespace| reviewed(object, old, namespace, "a:1").unwrap() != *object;
        let [plain, asks, declines] =
            [None, Some("enabled"), Some("disabled")].map(|label| job(label, json!({})));
        assert!(is_changed(&asks, &none, &none) && is_changed(&plain, &none, &labelled));
        assert!(!is_changed(&plain, &none, &none) && !is_changed(&declines, &none, &labelled));

        let (mut child, mut database, mut running) = (asks.clone(), plain.clone(), plain.clone());
        child.set(
            "metadata.ownerReferences",
            json!([{"apiVersion": "jobset.x-k8s.io/v1alpha2", "kind": "JobSet", "controller": true}]),
        );
        database.set("apiVersion", "apps/v1");
        database.set("kind", "StatefulSet");
        running.set("spec.suspend", true);
        assert!(!is_changed(&child, &none, &labelled) && !is_changed(&database, &none, &labelled));
        assert!(!is_changed(&asks, &running, &labelled));
        let mut migration = plain.clone();
        migration["spec"]["template"]["spec"]["containers"][0]["command"] = json!(["migrate"]);
        assert!(review(&migration, &none, &none, &labelled, &Env::default()).unwrap().is_none());
    }

    #[test]
    fn a_second_pass_changes_nothing_even_after_an_upgrade() {
        let namespace = json!({"metadata": {"annotations": {"config.paceline/max-restarts": "9", "config.paceline/hang-timeout": "auto"}}});
        let asks = job(
            Some("enabled"),
            json!({"config.paceline/max-restarts": "1", "config.paceline/env": "A=1\nB=2"}),
        );
        let once = reviewed(&asks, &Value::Null, &namespace, "a:1").unwrap();
        let trainer = &once.items("spec.template.spec.containers")[0];
        assert_eq!(
            ["MAX_RESTARTS", "HANG_TIMEOUT", "COORDINATOR"].map(|name| variable(trainer, name)),
            ["1", "auto", "shared"]
        );
        assert!(trainer.named("env", "B").is_some() && token::has_namespace_key(trainer));
        assert_eq!(reviewed(&once, &Value::Null, &namespace, "a:2").unwrap(), once);
        assert_eq!(reviewed(&asks, &once, &namespace, "a:2").unwrap(), once);
    }

    #[test]
    fn new_options_reach_a_workload_only_when_its_user_changes_its_pods() {
        let once = reviewed(&job(Some("enabled"), json!({})), &Value::Null, &Value::Null, "a:1").unwrap();
        let later = json!({"metadata": {"annotations": {"config.paceline/hang-timeout": "auto", "config.paceline/shutdown-grace": "9m"}}});
        let applied = |script: &str| {
            let mut object = once.clone();
            object["spec"]["template"]["spec"]["containers"][0]["command"] =
                json!(["torchrun", "--nnodes=2", script]);
            object.set("spec.suspend", true);
            reviewed(&object, &once, &later, "a:2").unwrap()
        };
        let mut suspended = once.clone();
        suspended.set("spec.suspend", true);
        assert_eq!(applied("t.py"), suspended);
        let changed = applied("other.py");
        assert_eq!(variable(&changed.items("spec.template.spec.containers")[0], "HANG_TIMEOUT"), "auto");
    }

    #[test]
    fn what_cannot_have_the_agent_is_refused_only_if_it_asked_for_it() {
        let labelled = json!({"metadata": {"labels": {LABEL: "enabled"}}});
        let [plain, asks] = [None, Some("enabled")].map(|label| {
            let mut object = job(label, json!({}));
            object.set(
                "spec.template.spec.containers",
                json!([{"name": "t", "command": ["torchrun", "--nnodes=2"]}, {"name": "u"}]),
            );
            review(
                &object,
                &Value::Null,
                &Value::Null,
                &labelled,
                &Env::from_iter([("PACELINE_AGENT_IMAGE", "a:1")]),
            )
            .map(|change| (change.unwrap(), object))
        });
        let (change, object) = plain.unwrap();
        assert!(
            change.workload["spec"] == object["spec"] && change.warnings[0].contains("without the agent")
        );
        assert!(asks.err().unwrap().contains("paceline/inject=disabled"));
    }

    #[test]
    fn what_has_the_agent_already_gets_only_the_namespaces_options_that_it_lacks() {
        let options = json!({"config.paceline/max-restarts": "9", "config.paceline/notify-secret": "slack"});
        let namespace = json!({"metadata": {"labels": {LABEL: "enabled"}, "annotations": options}});
        let own =
            read_options(&flags([("max-restarts", "1"), ("agent-image", "a:1")]).unwrap(), &Env::default())
                .unwrap();
        let made = injected(&job(None, json!({})), &own).unwrap().workload;
        let mut admitted = reviewed(&made, &Value::Null, &namespace, "a:2").unwrap();
        let env = admitted["spec"]["template"]["spec"]["containers"][0]["env"].as_array_mut().unwrap();
        let notify = env.remove(env.iter().position(|it| it["name"] == "PACELINE_NOTIFY").unwrap());
        assert_eq!((notify.text("valueFrom.secretKeyRef.name"), admitted), ("slack", made));
    }

    #[test]
    fn a_mistyped_label_refuses_a_workload_and_only_warns_in_a_namespace() {
        let (none, defaults) = (Value::Null, Env::default());
        let refusal = review(&job(Some("true"), json!({})), &none, &none, &none, &defaults).err().unwrap();
        assert_eq!(refusal, "its label paceline/inject is `true`, but must be `enabled` or `disabled`");

        let (plain, namespace) = (job(None, json!({})), json!({"metadata": {"labels": {LABEL: "yes"}}}));
        let change = review(&plain, &none, &none, &namespace, &defaults).unwrap().unwrap();
        assert!(
            change.workload["spec"] == plain["spec"]
                && change.warnings[0].contains("namespace's label paceline/inject is `yes`")
        );
    }

    #[test]
    fn a_cron_jobs_next_run_follows_its_label_and_todays_image() {
        let (none, spec) = (Value::Null, job(None, json!({}))["spec"].take());
        let cron = |label: &str| {
            let metadata = json!({"name": "c", "labels": {LABEL: label}});
            json!({"apiVersion": "batch/v1", "kind": "CronJob", "metadata": metadata, "spec": {"jobTemplate": {"spec": spec}}})
        };
        let image_of_a_run = |cron: &Value| {
            let mut run =
                json!({"apiVersion": "batch/v1", "kind": "Job", "spec": cron.at("spec.jobTemplate.spec")});
            run.set("metadata", json!({"name": "c-1", "labels": cron.at(JOBS_LABELS)}));
            let labelled = json!({"metadata": {"labels": {LABEL: "enabled"}}});
            let change =
                review(&run, &none, cron, &labelled, &Env::from_iter([("PACELINE_AGENT_IMAGE", "a:2")]));
            inject::agent_image(&change.unwrap().map_or(run, |it| it.workload)).map(String::from)
        };
        let marked = reviewed(&cron("enabled"), &none, &none, "a:1").unwrap();
        // As the webhook of the release left a CronJob.
        let options =
            options(&none, &none, &none, &Env::from_iter([("PACELINE_AGENT_IMAGE", "a:1")])).unwrap();
        let mut injected = injected(&cron("enabled"), &options).unwrap().workload;
        injected.delete("metadata.annotations");
        for mut stored in [marked, injected] {
            assert_eq!(image_of_a_run(&stored).as_deref(), Some("a:2"));
            let old = stored.clone();
            stored.set("metadata.labels", json!({LABEL: "disabled"}));
            let opted_out = reviewed(&stored, &old, &none, "a:2").unwrap();
            assert!(!opted_out["spec"].to_string().to_lowercase().contains("paceline"));
            assert_eq!([image_of_a_run(&stored), image_of_a_run(&opted_out)], [None, None]);
        }
    }

    #[test]
    fn a_job_that_has_begun_keeps_the_agent_and_a_stateful_set_can_drop_it() {
        let (none, labelled) = (Value::Null, json!({"metadata": {"labels": {LABEL: "enabled"}}}));
        let plain = job(None, json!({}));
        let running = reviewed(&plain, &none, &labelled, "a:1").unwrap();
        assert_eq!(reviewed(&plain, &running, &none, "a:2").unwrap()["spec"], running["spec"]);

        let mut set = job(Some("enabled"), json!({}));
        (set["apiVersion"], set["kind"], set["spec"]["replicas"]) =
            (json!("apps/v1"), json!("StatefulSet"), json!(2));
        let old = reviewed(&set, &none, &none, "a:1").unwrap();
        let mut new = old.clone();
        new.set("metadata.labels", json!({LABEL: "disabled"}));
        let opted_out = reviewed(&new, &old, &none, "a:1").unwrap();
        assert_eq!(opted_out["spec"]["template"], set["spec"]["template"]);
        assert_eq!(opted_out["spec"]["serviceName"], old["spec"]["serviceName"]);
        set.set("metadata.labels", json!({LABEL: "disabled"}));
        assert_eq!(
            reviewed(&set, &opted_out, &none, "a:1").unwrap()["spec"]["podManagementPolicy"],
            "Parallel"
        );
        set.set("metadata.labels", json!({LABEL: "enabled"}));
        assert_eq!(reviewed(&set, &opted_out, &none, "a:1").unwrap()["spec"], old["spec"]);
        set.set("spec.replicas", 0);
        assert_eq!(reviewed(&set, &old, &none, "a:1").unwrap()["spec"]["template"], old["spec"]["template"]);

        // The release's webhook left no mark on one with a Service of its own.
        let mut released = old.clone();
        released.delete("metadata.annotations");
        released.delete("spec.template.metadata.labels");
        new = released.clone();
        new.set("metadata.labels", json!({LABEL: "disabled"}));
        set.set("spec.template.spec.restartPolicy", "Always");
        assert_eq!(
            reviewed(&new, &released, &none, "a:1").unwrap()["spec"]["template"],
            set["spec"]["template"]
        );
    }

    #[test]
    fn a_tfjob_can_be_applied_again() {
        let (none, pod) =
            (Value::Null, json!({"spec": {"containers": [{"name": "tensorflow", "command": ["x"]}]}}));
        let mut plain = job(Some("enabled"), json!({}));
        (plain["apiVersion"], plain["kind"]) = (json!("kubeflow.org/v1"), json!("TFJob"));
        plain["spec"] = json!({"tfReplicaSpecs": {"Worker": {"replicas": 2, "template": pod}}});
        let old = reviewed(&plain, &none, &none, "a:1").unwrap();
        let (mut applied, path) = (old.clone(), "spec.tfReplicaSpecs.Worker.template.spec.containers");
        applied.set(path, plain.at(path).clone());
        assert_eq!(reviewed(&applied, &old, &none, "a:1").unwrap()["spec"], old["spec"]);
    }

    #[test]
    fn a_wrong_annotation_is_refused_by_name() {
        for (name, value, words) in [
            ("max-restart", "1", "names no option"),
            ("max-restarts", "x", "--max-restarts is"),
            ("notify", "http://h", "a Secret"),
        ] {
            let asks = job(Some("enabled"), json!({format!("{OPTION}{name}"): value}));
            assert!(
                reviewed(&asks, &Value::Null, &Value::Null, "a:1").unwrap_err().contains(words),
                "{name}"
            );
        }
    }
}
