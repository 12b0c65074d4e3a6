//! The options that are not one framework's own. docs/settings.md is checked against them all.

use crate::settings;

pub const TOKEN_VARIABLE: &str = "PACELINE_TOKEN";
pub const NODE_VARIABLE: &str = "PACELINE_NODE";

settings!(pub IDENTITY {
    JOB: "job" "NAME", "The job's name [default: from the platform]";
    MACHINES: "machines" "N|MIN:MAX", "How many machines train; MIN:MAX is elastic [default: from the platform, else 1]";
    MACHINE_ID: "machine-id" "N", "This machine's number, from 0 [default: from the platform]";
    LEADER: "leader" "HOST[:PORT]", "Machine 0, which hosts the coordinator [default: from the platform; port 29410]";
    COORDINATOR: "coordinator" "HOST[:PORT]", "Connect to a standalone coordinator instead of a leader";
    CHILD_JOBS: "child-jobs" "N", "In a JobSet, how many Jobs the machines are spread over [default: --slices, else 1]";
    ADVERTISE: "advertise" "IP", "The address that other machines connect to [default: POD_IP, else this machine's address on the route to them]";
});

settings!(pub RESERVES {
    SPARES: "spares" "N" = "0", "Extra machines that wait to replace a lost one; the platform's pod count must include them";
    MACHINES_STEP: "machines-step" "N" = "1", "Keep an elastic size a multiple of this";
    LAST_CALL: "last-call" "DURATION" = "5s", "How long an elastic job that has enough machines waits for more";
    CHECK: "check" "COMMAND", "A shell command that tests this machine, before its first attempt and after a failure on it";
    CHECK_TIMEOUT: "check-timeout" "DURATION" = "5m", "How long --check may take";
    SET_ASIDE_AFTER: "set-aside-after" "N" = "3", "Exclude a machine after N consecutive failures, if the job can run without it; or off";
    REPLACE_STRAGGLERS: "replace-stragglers" "", "Replace a machine that stays slower than the others with a spare";
    REACH_TIMEOUT: "reach-timeout" "DURATION" = "30s", "How long the machines try to reach each other before the first attempt, or off";
});

settings!(pub WORKLOAD {
    FRAMEWORK: "framework" "NAME", "[default: from the settings, else torch]";
    PROCS: "procs" "N|auto", "Trainers on this machine; auto is one per visible GPU, else 1; also gpu and cpu [default: the platform's or auto for a Python command under torch, else 1]";
    PS: "ps" "N" = "0", "Under tensorflow with no TF_CONFIG, make the last N machines parameter servers";
    SETUP: "setup" "COMMAND", "A shell command to run once in this pod, after fetching and before all checks";
    WORKDIR: "workdir" "DIR", "The folder to run in";
    LEGACY_LAUNCH: "legacy-launch" "[dash|underscore]", "Pass --local-rank=N (dash) or --local_rank=N (underscore) to the script";
    INDEPENDENT: "independent" "", "Allow a world size smaller than the job, for separate work on each machine";
    NO_PYTHON_HOOK: "no-python-hook" "", "Do not load the hook that reports Python's steps, saves, exceptions and stacks";
});

settings!(pub TPUS {
    TPU: "tpu" "NAME|ADDRESSES|local|slice", "The TPU: a name to look up, a TPU Node's endpoints, these TPU VMs under XRT, or a slice [default: from the environment]";
    TPU_TYPE: "tpu-type" "TYPE", "The TPU's type, such as v4-32; used to check the number of hosts [default: TPU_ACCELERATOR_TYPE]";
    SLICES: "slices" "N", "How many slices the machines make [default: MEGASCALE_NUM_SLICES]";
    TPU_PROJECT: "tpu-project" "ID", "The named TPU's project [default: the key's, else the metadata server's]";
    TPU_ZONE: "tpu-zone" "ZONE", "The named TPU's zone [default: the metadata server's]";
    TPU_TIMEOUT: "tpu-timeout" "DURATION" = "20m", "How long to wait for the named TPU to be ready";
    TPU_API_URL: "tpu-api-url" "URL" = "https://tpu.googleapis.com/v2", "The Cloud TPU API";
});

settings!(pub BUCKETS {
    STAGE: "stage" "URL=DIR", "Download everything under a gs://, s3:// or file:// URL into DIR before training; may be repeated";
    STAGE_DIR: "stage-dir" "DIR", "Where to download a --part-config URL [default: under the state folder]";
    STAGE_TIMEOUT: "stage-timeout" "DURATION" = "5m", "Give up on a fetch when nothing has arrived for this long";
    PROXY: "proxy" "URL", "Reach buckets and Google's APIs through this HTTP proxy, except for the hosts in NO_PROXY";
    UPLOAD: "upload" "URL", "Upload the report, the logs and any stacks to this URL after each attempt";
});

settings!(pub CHECKPOINTS {
    CHECKPOINT_DIR: "checkpoint-dir" "DIR", "The folder that the script saves to; its checkpoints are copied between machines that do not share it [default: only guard the saves that the hook sees]";
    CHECKPOINT_COPIES: "checkpoint-copies" "N" = "1", "How many other machines get a copy of each checkpoint file";
    CHECKPOINT_URL: "checkpoint-url" "URL", "Also upload complete checkpoints to this gs://, s3:// or file:// URL, and restore them from it";
    AUTO_RESUME: "auto-resume" "", "Make Hugging Face's Trainer and Lightning save at a stop or a crash, and resume after it; also sets --save-every and --warm to auto";
    SAVE_EVERY: "save-every" "auto|DURATION|off", "Ask the training loop to save at this interval; auto follows the risk of a fault, and takes at most 3% of the time [default: auto with --auto-resume]";
    RESUME_ARGS: "resume-args" "TEXT", "Words to add to the command when there is a complete checkpoint; $(CHECKPOINT) is its path";
});

settings!(pub GOOGLE {
    GCS_URL: "gcs-url" "URL" = "https://storage.googleapis.com", "Cloud Storage's XML API";
    GOOGLE_TOKEN_URL: "google-token-url" "URL", "Where the key in GOOGLE_APPLICATION_CREDENTIALS gets tokens [default: as the key says]";
    GOOGLE_METADATA_URL: "google-metadata-url" "URL" = "http://metadata.google.internal", "The metadata server; GCE_METADATA_HOST sets it too";
});

settings!(pub FAILURES {
    MAX_RESTARTS: "max-restarts" "N" = "3", "How many times the whole job may restart after a failure";
    REFILL_AFTER: "refill-after" "DURATION" = "1h", "Reset the restart count after an attempt has trained for this long";
    MAX_ERRORS: "max-errors" "N", "How many of those restarts may follow the command's own errors, and not a lost or killed machine";
    FATAL_EXIT_CODES: "fatal-exit-codes" "CODES", "Exit codes that are never retried, such as 3,64-78";
    WARM: "warm" "auto|MODULES|off", "Import these modules in advance, for faster restarts; auto picks the installed packages that the script imports [default: auto with --auto-resume]";
    BEFORE_RESTART: "before-restart" "COMMAND", "A shell command to run on each machine between two attempts";
    JOIN_TIMEOUT: "join-timeout" "DURATION" = "1h", "How long to wait for absent machines";
    LOST_AFTER: "lost-after" "DURATION" = "10s", "Treat a machine as lost after this long without a heartbeat";
    DISCONNECTED_TIMEOUT: "disconnected-timeout" "DURATION" = "15m", "How long trainers keep running while a standalone coordinator is unreachable";
    RESTART_GRACE: "restart-grace" "DURATION" = "10s", "How long processes have to exit after a failure, before SIGKILL";
    SHUTDOWN_GRACE: "shutdown-grace" "DURATION" = "25s", "How long processes have to save and exit after a preemption or Ctrl-C, before SIGKILL";
    STOP_SIGNAL: "stop-signal" "SIGNAL" = "SIGTERM", "The signal that asks the trainers to save and exit";
    HANG_TIMEOUT: "hang-timeout" "DURATION|auto" = "off", "Restart a job that makes no progress for this long; auto learns the limit from the job";
    STARTUP_TIMEOUT: "startup-timeout" "DURATION" = "15m", "With --hang-timeout, how long an attempt may take to make its first progress; 30m by default with auto";
    PROGRESS_PATTERN: "progress-pattern" "REGEX", "Count only the trainers' lines that match as progress; a group named step captures the step";
    FAIL_PATTERN: "fail-pattern" "REGEX", "Fail the attempt when a trainer's line matches; may be repeated";
});

settings!(pub REPORTING {
    HTTP: "http" "ADDR", "Serve /healthz, /readyz, /metrics and on the leader the page, at IP:PORT or :PORT";
    REPORT: "report" "FILE", "Write the job's summary to this file as JSON when the job ends";
    NO_HISTORY: "no-history" "", "Keep no record of this run for `agent history`";
    NOTIFY: "notify" "URL", "POST each restart, stall, straggler, excluded machine and the result to this URL, as JSON that Slack accepts";
    PARK: "park" "", "Keep running after the job ends, until told to stop [default: in a StatefulSet or LeaderWorkerSet]";
    STATE_DIR: "state-dir" "DIR", "Where the socket and generated files go [default: a private temporary folder]";
    TERMINATION_LOG: "termination-log" "FILE", "Where to write why the agent exited [default: /dev/termination-log, if it exists]";
});

settings!(pub LOGS {
    NO_LOG_TAGS: "no-log-tags" "", "Leave out the role and rank before each line";
    LOG_RANKS: "log-ranks" "RANKS" = "all", "Show only these ranks on the console, such as 0,8-15 or none; every rank still has a log file";
    LOG_DIR: "log-dir" "DIR", "Keep the log files of every attempt here [default: the latest ones, in the state folder]";
    LOG_SIZE: "log-size" "SIZE" = "4Mi", "The size limit of each rank's log in each attempt, or off";
});

settings!(pub EXPORT {
    FORMAT: "format" "sh|json|dotenv" = "sh", "How to write the variables";
    OUT: "out" "DIR", "Put generated files here, and the variables too, as env.sh, env.json or .env";
});

settings!(pub RUN_ONLY {
    DRY_RUN: "dry-run" "", "Print the plan, and start nothing";
});

settings!(pub FORMATS {
    LOG_FORMAT: "log-format" "text|json" = "text", "With json, each line is an object with Cloud Logging's fields";
});

settings!(pub SERVING {
    TOKEN_FILE: "token-file" "FILE", "File with the shared secret; or put the secret in PACELINE_TOKEN";
    TLS_CERT: "tls-cert" "FILE", "PEM certificate chain to serve TLS with, and to present for mutual TLS";
    TLS_KEY: "tls-key" "FILE", "PEM private key of that certificate";
    TLS_CLIENT_CA: "tls-client-ca" "FILE", "Accept only agents with a certificate from this PEM certificate authority";
});

settings!(pub DIALING {
    TLS_CA: "tls-ca" "FILE", "Connect to the coordinator with TLS, and trust this PEM certificate authority";
    TLS_SERVER_NAME: "tls-server-name" "NAME", "The name in the coordinator's certificate, if it differs from the host name";
});
