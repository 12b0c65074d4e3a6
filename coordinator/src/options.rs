//! The settings that `coordinator` and `coordinator status` both read.

use paceline_plan::settings;

settings!(pub(crate) SETTINGS {
    LISTEN: "listen" "ADDR" = ":29410", "Where agents connect, with gRPC";
    HTTP: "http" "ADDR" = ":29411", "Where the page, /healthz, /readyz and /metrics are served";
    METRICS_TOKEN_FILE: "metrics-token-file" "FILE", "File with a secret that opens only /metrics; or put it in PACELINE_METRICS_TOKEN";
    HISTORY: "history" "FILE", "Keep finished jobs in this SQLite file [default: only the latest, in memory]";
    HISTORY_RETENTION: "history-retention" "DURATION" = "90d", "Remove a job from the history this long after its end";
    HISTORY_SIZE: "history-size" "SIZE" = "4Gi", "Remove the oldest jobs when the history is larger than this";
});
