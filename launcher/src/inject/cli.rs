//! The options of `inject`, which `up` shares.

use std::process::ExitCode;

use clap::{Arg, ArgMatches, Command};
use paceline_plan::settings::{Env, Reader, Setting};
use paceline_plan::{parse, settings};
use paceline_support::console;

use super::Options;
use crate::manifest::{Manifest, quantity};

settings!(pub(crate) SETTINGS {
    AGENT_IMAGE: "agent-image" "IMAGE", "The image that has the agent, as `make push` publishes it";
    FILE: "filename" "FILE", "A manifest, or - for the standard input";
    CONTAINER: "container" "NAME", "The container that trains, if a pod has several; pods without it are left alone";
    MACHINES: "machines" "N|MIN:MAX", "How many machines train; each spare adds a pod [default: the manifest's pods minus the spares, else 1]";
    ENV: "env" "NAME=VALUE", "A variable for the trainers; may be repeated";
    EPHEMERAL_STORAGE: "ephemeral-storage" "QUANTITY", "Disk to request for each pod [default: the manifest's, else up to 10Gi if it fetches or saves there]";
    TOKEN_SECRET: "token-secret" "NAME", "A Secret whose key `token` has the job's shared secret";
    NOTIFY_SECRET: "notify-secret" "NAME", "A Secret whose key `url` has the URL for --notify";
});

/// The agent's options that differ from pod to pod, that follow from the manifest, or that start nothing.
const NOT_PASSED_ON: [&str; 5] = ["machines", "machine-id", "advertise", "child-jobs", "dry-run"];
const COMMAND: &str = "command";

pub(crate) fn pair(text: &str) -> Result<(String, String), String> {
    let pair = text.split_once('=').filter(|(key, _)| !key.is_empty() && !key.contains(char::is_whitespace));
    pair.map(|(key, value)| (key.into(), value.into())).ok_or_else(|| "expected NAME=VALUE".into())
}

fn passed_on() -> impl Iterator<Item = (Setting, Arg)> {
    paceline_agent::run_options().filter(|(setting, _)| !NOT_PASSED_ON.contains(&setting.name))
}

pub(crate) fn with_options(command: Command) -> Command {
    let training = Arg::new(COMMAND).value_name("COMMAND").num_args(1..).last(true);
    command
        .args(SETTINGS.iter().map(Setting::arg))
        .mut_arg(FILE.name, |file| file.short('f'))
        .args(passed_on().map(|(_, option)| option.hide_short_help(true)))
        .arg(training.help("The training command, in place of the manifest's command and args"))
        .after_help("It also takes the options of `agent run`, which --help lists.")
}

pub(crate) fn command() -> Command {
    with_options(
        Command::new("inject").about("Rewrite a manifest to run under the agent; it needs no cluster"),
    )
}

/// `--agent-image` is left empty if it is not given.
pub(crate) fn read_options(reader: &mut Reader, flags: &ArgMatches) -> Options {
    let given = |(setting, _): (Setting, _)| match setting.name {
        // These two may be repeated, and their variables hold all the values.
        "stage" => {
            Some((setting, reader.each(setting, parse::text).join(","))).filter(|(_, list)| !list.is_empty())
        }
        "fail-pattern" => {
            let either = |first, second| format!("(?:{first})|(?:{second})");
            Some((setting, reader.each(setting, parse::text).into_iter().reduce(either)?))
        }
        _ => Some((setting, reader.sourced(setting, parse::text)?.value)),
    };
    Options {
        settings: passed_on().filter_map(given).collect(),
        agent_image: reader.value(AGENT_IMAGE, parse::text),
        container: reader.get(CONTAINER, parse::text),
        machines: reader.get(MACHINES, parse::machines),
        token_secret: reader.get(TOKEN_SECRET, parse::text),
        notify_secret: reader.get(NOTIFY_SECRET, parse::text),
        is_webhook: false,
        overrides_limit: reader.has(paceline_plan::options::MAX_RESTARTS),
        env: reader.each(ENV, pair),
        ephemeral_storage: reader.get(EPHEMERAL_STORAGE, quantity::bytes),
        command: flags.get_many::<String>(COMMAND).into_iter().flatten().cloned().collect(),
    }
}

pub(crate) fn require_agent_image(reader: &mut Reader) {
    if !reader.has(AGENT_IMAGE) {
        reader.mistake("the agent's image is not known: set --agent-image or PACELINE_AGENT_IMAGE to the one that `make push` published");
    }
}

/// Taking the last, as other options do, would drop a manifest without a word.
pub(crate) fn read_file_name(reader: &mut Reader) -> Option<String> {
    if reader.each(FILE, parse::text).len() > 1 {
        reader.mistake("-f takes one file; join several with --- between them");
    }
    reader.get(FILE, parse::text)
}

pub(crate) fn run(flags: &ArgMatches, env: &Env) -> Result<ExitCode, String> {
    let mut reader = Reader::new(flags, env);
    let (options, file) = (read_options(&mut reader, flags), read_file_name(&mut reader));
    require_agent_image(&mut reader);
    rewrite(reader, file, |manifest| super::inject(manifest, &options))
}

pub(crate) fn uninject_command() -> Command {
    Command::new("uninject")
        .about("Print a manifest without the agent, as it was before `inject`")
        .arg(FILE.arg().short('f'))
}

pub(crate) fn uninject(flags: &ArgMatches, env: &Env) -> Result<ExitCode, String> {
    let mut reader = Reader::new(flags, env);
    let file = read_file_name(&mut reader);
    rewrite(reader, file, super::original::uninject)
}

fn rewrite(
    mut reader: Reader,
    file: Option<String>,
    change: impl FnOnce(&mut Manifest) -> Result<Vec<String>, String>,
) -> Result<ExitCode, String> {
    if !reader.has(FILE) {
        reader.mistake("there is no manifest: give -f FILE, or -f - for the standard input");
    }
    reader.finish()?;
    let mut manifest = Manifest::load(&file.unwrap_or_default())?;
    change(&mut manifest)?.iter().for_each(|line| console::note(line));
    Ok(console::print(&manifest.render()))
}
