//! What becomes of one object that the API server asks about. All of it is pure.

#[cfg(test)]
mod tests;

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
