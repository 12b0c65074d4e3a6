//! Puts the agent in front of a container's command.

use serde_json::Value;

use super::script::{self, base_name};
use super::{Injection, variables};
use crate::manifest::Object;

pub(crate) const AGENT: &str = "/paceline/agent";
/// A script with one of these starts DGL's servers itself, and the agent would start them again.
const DGL_GLUE: [&str; 4] = ["DGL_ROLE=", "DGL_SERVER_ID=", "gen_env_script", "tools/launch.py"];

/// With torchrun's defaults, the first lost pod would end the job, and so would one that is slow to be replaced.
pub(super) const FOR_TORCHRUN: [(&str, &str); 3] =
    [("PACELINE_EXIT_CODES", "paceline"), ("PACELINE_MAX_RESTARTS", "3"), ("PACELINE_JOIN_TIMEOUT", "1h")];

fn list(container: &Value, field: &str) -> Result<Vec<String>, String> {
    let words = match container.at(field) {
        Value::Null => return Ok(Vec::new()),
        Value::Array(words) => words,
        other => return Err(format!("its {field} is {other}, which is not a list")),
    };
    let text = |word: &Value| {
        word.as_str().map(String::from).ok_or_else(|| format!("its {field} has {word}, which needs quotes"))
    };
    words.iter().map(text).collect()
}

/// The command and the args, as the kubelet joins them.
pub(crate) fn words(container: &Value) -> Result<Vec<String>, String> {
    Ok([list(container, "command")?, list(container, "args")?].concat())
}

pub(super) fn is_torchrun(container: &Value) -> bool {
    words(container).is_ok_and(|words| words.get(1).is_some_and(|word| word == "torchrun"))
}

pub(super) fn wrap(injection: &mut Injection, container: &mut Value) -> Result<(), String> {
    let (own, mut command) = (words(container)?, list(container, "command")?);
    let script = own.join(" ");
    let has_glue = DGL_GLUE.iter().any(|sign| script.contains(sign));
    let given: Vec<_> = injection.options.command.iter().map(|word| variables::escape(word)).collect();
    if !given.is_empty() {
        if has_glue || !own.ends_with(&given) {
            script::account_for(injection, container, &own, has_glue);
        }
        // An agent that is there already keeps its flags.
        let keeps_flags = is_under_agent(&own) && !is_torchrun(container) && !is_under_agent(&given);
        let flags = own.iter().position(|word| word == "--").filter(|_| keeps_flags);
        let flags = flags.filter(|end| *end > 2).and_then(|end| own.get(..=end));
        command = [flags.unwrap_or_default(), &given].concat();
        container.delete("args");
    } else if has_glue && !is_under_agent(&own) {
        return Err(
            "it launches DGL's servers and trainers itself, which is the agent's work. Give the training \
                    command alone, as in `-- python3 train.py --ip_config '$(DGL_IP_CONFIG)'`; `-- COMMAND` \
                    replaces the script, and --setup and --workdir take its other steps"
                .into(),
        );
    } else if command.is_empty() {
        let with_args = if own.is_empty() { "" } else { ", followed by the args, which it replaces too" };
        return Err(format!(
            "it has no command, and its image's entrypoint cannot be seen from here. Give that as `-- COMMAND`{with_args}"
        ));
    }
    let whole = [command.clone(), list(container, "args")?].concat();
    let (ours, replaced): (&[&str], _) = match torchrun(&whole) {
        _ if is_under_agent(&whole) => (&[AGENT], 1),
        Some((replaced, python)) => {
            python.into_iter().for_each(|python| variables::offer(container, "PYTHON_EXEC", python));
            (&[AGENT, "torchrun"], replaced)
        }
        None => (&[AGENT, "run", "--"], 0),
    };
    if let Some(spill) = replaced.checked_sub(command.len()).filter(|spill| *spill > 0) {
        container.edit_list("args", |args| *args = args.iter().skip(spill).cloned().collect());
    }
    let rest = command.iter().skip(replaced).map(String::as_str);
    container.set("command", ours.iter().copied().chain(rest).collect::<Vec<_>>());
    if is_torchrun(container) {
        FOR_TORCHRUN.iter().for_each(|(name, value)| variables::offer(container, name, value));
    }
    Ok(())
}

/// Those that the agent reads: torchrun's before its script, or the agent's own.
pub(super) fn launchers_options(container: &Value) -> Vec<String> {
    let mut words = words(container).unwrap_or_default();
    let is_read = is_under_agent(&words) || torchrun(&words).is_some();
    words.truncate(words.iter().take_while(|it| is_read && *it != "--" && !it.ends_with(".py")).count());
    words
}

fn is_under_agent(words: &[String]) -> bool {
    matches!(words, [program, action, ..]
        if matches!(base_name(program), "agent" | "paceline-agent") && matches!(&**action, "run" | "torchrun"))
}

/// How many words name torchrun, and the interpreter that it would have used, if not the one on PATH.
fn torchrun(words: &[String]) -> Option<(usize, Option<String>)> {
    let (program, rest) = words.split_first()?;
    if base_name(program) == "torchrun" {
        // In a virtual environment, Python is beside its scripts.
        let folder = program.strip_suffix("/bin/torchrun");
        let folder =
            folder.filter(|root| !matches!(*root, "" | "/usr" | "/usr/local") && !root.ends_with(".local"));
        return Some((1, folder.map(|root| format!("{root}/bin/python"))));
    }
    let unbuffered = usize::from(rest.first()? == "-u");
    let is_module = matches!(rest.get(unbuffered..)?, [flag, name, ..] if flag == "-m" && name == "torch.distributed.run");
    (is_module && base_name(program).starts_with("python")).then(|| (unbuffered + 3, Some(program.clone())))
}
