//! Every option of `agent run`. docs/settings.md is checked against this table.

use paceline_support::settings::Setting;
use paceline_support::{credentials, settings};

settings!(pub(crate) IDENTITY {
    JOB: "job" "NAME", "The job's name [default: from the platform]";
    MACHINES: "machines" "N", "How many machines the job has [default: from the platform, else 1]";
    MACHINE_ID: "machine-id" "N", "This machine's number, from 0 [default: from the platform]";
    LEADER: "leader" "HOST[:PORT]", "Machine 0, which hosts the coordinator [default: from the platform; port 29410]";
    COORDINATOR: "coordinator" "HOST[:PORT]", "Meet at a standalone coordinator instead";
    ADVERTISE: "advertise" "IP", "The address that peers dial [default: POD_IP, else the one on the route to them]";
});

settings!(pub(crate) WORKLOAD {
    FRAMEWORK: "framework" "NAME", "torch or dgl [default: dgl with any DGL setting, else torch]";
    PROCS: "procs" "N|auto", "Trainers on this machine; auto is one per visible GPU, else 1 [default: auto for a Python command under torch, else 1]";
    SETUP: "setup" "COMMAND", "A shell command to run once in this pod, before the checks";
    WORKDIR: "workdir" "DIR", "The folder to run in";
    LEGACY_LAUNCH: "legacy-launch" "[dash|underscore]", "Pass --local-rank=N (dash) or --local_rank=N (underscore) to the script";
    NO_PYTHON_HOOK: "no-python-hook" "", "Leave out the hook that reports Python's exceptions and stacks";
});

settings!(pub(crate) DGL {
    PART_CONFIG: "part-config" "FILE", "The partition JSON [default: DGL_CONF_PATH]";
    SERVERS: "servers" "N", "Graph servers on each machine [default: DGL_NUM_SERVER, else 1]";
    SAMPLERS: "samplers" "N", "Samplers for each trainer [default: DGL_NUM_SAMPLER, else 0]";
    SERVER_COMMAND: "server-command" "COMMAND", "A shell command for the servers [default: the trainers' command]";
    DGL_PORT_BASE: "dgl-port-base" "PORT" = "30050", "The first server's port; the others follow it";
});

settings!(pub(crate) FAILURES {
    MAX_RESTARTS: "max-restarts" "N" = "3", "Restarts for the whole job; 0 never restarts after a failure";
    REFILL_AFTER: "refill-after" "DURATION" = "1h", "An attempt that runs this long refills the restarts";
    FATAL_EXIT_CODES: "fatal-exit-codes" "CODES", "Exit codes that are never retried, such as 3,64-78";
    BEFORE_RESTART: "before-restart" "COMMAND", "A shell command to run on each machine between two attempts";
    JOIN_TIMEOUT: "join-timeout" "DURATION" = "1h", "How long to wait for absent machines";
    LOST_AFTER: "lost-after" "DURATION" = "10s", "The silence that makes a machine lost";
    DISCONNECTED_TIMEOUT: "disconnected-timeout" "DURATION" = "15m", "How long trainers run on without a standalone coordinator";
    RESTART_GRACE: "restart-grace" "DURATION" = "10s", "From SIGTERM to SIGKILL after a failure";
    SHUTDOWN_GRACE: "shutdown-grace" "DURATION" = "25s", "From the stop signal to SIGKILL after a signal from outside";
    STOP_SIGNAL: "stop-signal" "SIGNAL" = "SIGTERM", "What asks the trainers to save and exit";
    HANG_TIMEOUT: "hang-timeout" "DURATION" = "off", "Restart a job that makes no progress for this long";
    STARTUP_TIMEOUT: "startup-timeout" "DURATION" = "15m", "With --hang-timeout, the allowance for an attempt's first progress";
    PROGRESS_PATTERN: "progress-pattern" "REGEX", "Count only the trainers' lines that match as progress";
});

settings!(pub(crate) REPORTING {
    HTTP: "http" "ADDR", "Serve /healthz, /readyz and /metrics at IP:PORT or :PORT";
    STATE_DIR: "state-dir" "DIR", "Where the socket and generated files go [default: a private temporary folder]";
    TERMINATION_LOG: "termination-log" "FILE", "Where to write why the agent exited [default: /dev/termination-log, if it exists]";
});

/// Under their headings in `--help`.
pub(crate) const ALL: &[(&str, &[Setting])] = &[
    ("Identity", IDENTITY),
    ("What to run", WORKLOAD),
    ("DGL", DGL),
    ("Failures", FAILURES),
    ("Reporting", REPORTING),
    ("Who may join", credentials::SERVER_SETTINGS),
    ("Who may join", credentials::CLIENT_SETTINGS),
];

pub(crate) fn all() -> impl Iterator<Item = &'static Setting> {
    ALL.iter().flat_map(|(_, settings)| *settings)
}

pub(crate) fn args() -> impl Iterator<Item = clap::Arg> {
    ALL.iter()
        .flat_map(|(heading, settings)| settings.iter().map(|setting| setting.arg().help_heading(*heading)))
}
