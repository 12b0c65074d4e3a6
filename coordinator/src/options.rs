//! The settings that `coordinator` and `coordinator status` both read.

use paceline_plan::settings;

settings!(pub(crate) SETTINGS {
    LISTEN: "listen" "ADDR" = ":29410", "Where agents connect, with gRPC";
    HTTP: "http" "ADDR" = ":29411", "Where the page, /healthz, /readyz and /metrics are served";
    METRICS_TOKEN_FILE: "metrics-token-file" "FILE", "File with a secret that opens only /metrics; or put it in PACELINE_METRICS_TOKEN";
});
