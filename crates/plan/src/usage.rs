//! The command lines of `agent run`, `agent env` and `agent sidecar`.

use std::ffi::OsString;

use clap::{Arg, ArgMatches, Command, value_parser};

use crate::framework;
use crate::options::*;
use crate::settings::Setting;

const COMMAND: &str = "command";
const ALSO_VARIABLES: &str = "Each option is also a variable: --join-timeout is PACELINE_JOIN_TIMEOUT.";

/// These have no meaning unless the agent starts the processes. Nor have [`CHECKPOINTS`] and [`LOGS`].
const FOR_PROCESSES: &[Setting] = &[
    LEGACY_LAUNCH,
    INDEPENDENT,
    NO_PYTHON_HOOK,
    NO_HISTORY,
    framework::dgl::SERVER_COMMAND,
    MAX_ERRORS,
    FATAL_EXIT_CODES,
    WARM,
    BEFORE_RESTART,
    RESTART_GRACE,
    SHUTDOWN_GRACE,
    STOP_SIGNAL,
    HANG_TIMEOUT,
    STARTUP_TIMEOUT,
    PROGRESS_PATTERN,
    FAIL_PATTERN,
    REPLACE_STRAGGLERS,
    MAX_RESTARTS,
    REFILL_AFTER,
    DISCONNECTED_TIMEOUT,
    PARK,
    REPORT,
    NOTIFY,
    UPLOAD,
    SPARES,
    MACHINES_STEP,
    LAST_CALL,
    SET_ASIDE_AFTER,
];

/// The options of `agent run` but for `--dry-run`, each with its heading in `--help`.
pub fn run_options() -> impl Iterator<Item = (&'static str, &'static Setting)> {
    let first = [("Identity", IDENTITY), ("What to run", WORKLOAD)];
    let last = [
        ("Checkpoints", CHECKPOINTS),
        ("Buckets", BUCKETS),
        ("TPUs", TPUS),
        ("Google Cloud", GOOGLE),
        ("Failures", FAILURES),
        ("Spares, elastic size and checks", RESERVES),
        ("Logs", FORMATS),
        ("Logs", LOGS),
        ("Reporting", REPORTING),
        ("Who may join", SERVING),
        ("Who may join", DIALING),
    ];
    let sections = first.into_iter().chain(framework::sections()).chain(last);
    sections.flat_map(|(heading, settings)| settings.iter().map(move |setting| (heading, setting)))
}

pub(crate) fn all_options() -> impl Iterator<Item = &'static Setting> {
    run_options().map(|(_, setting)| setting).chain(EXPORT).chain(RUN_ONLY)
}

fn args() -> impl Iterator<Item = Arg> {
    let arg = |setting: &Setting| match setting.name {
        name if name == FRAMEWORK.name => {
            setting.arg().help(format!("One of {} {}", framework::names(), setting.help))
        }
        _ => setting.arg(),
    };
    run_options().map(move |(heading, setting)| arg(setting).help_heading(heading))
}

pub fn run_command() -> Command {
    let command = Arg::new(COMMAND).value_name("COMMAND").num_args(1..).last(true).required(true);
    Command::new("run")
        .no_binary_name(true)
        .about("Join the job, and run COMMAND as this machine's part of it")
        .after_help(format!(
            "{ALSO_VARIABLES}\nIn COMMAND, $(NAME) is replaced for the variables that the agent generates."
        ))
        .arg(DRY_RUN.arg())
        .args(args())
        .arg(command.value_parser(value_parser!(OsString)).help("The training command and its arguments"))
}

pub fn training_command(flags: &ArgMatches) -> Vec<OsString> {
    flags.try_get_many::<OsString>(COMMAND).into_iter().flatten().flatten().cloned().collect()
}

/// For `agent env` and `agent sidecar`.
pub fn export_command(name: &'static str) -> Command {
    let left_out = [FOR_PROCESSES, CHECKPOINTS, LOGS].concat();
    let applies = |arg: &Arg| left_out.iter().all(|setting| arg.get_id() != setting.name);
    let fixed = |arg: Arg| match arg.get_id() {
        id if id == MACHINES.name => {
            arg.value_name("N").help("How many machines the job has [default: from the platform, else 1]")
        }
        id if RESERVES.iter().any(|setting| id == setting.name) => arg.help_heading("Checks"),
        _ => arg,
    };
    let options = EXPORT.iter().map(Setting::arg).chain(args().filter(applies).map(fixed));
    Command::new(name).after_help(ALSO_VARIABLES).args(options)
}
