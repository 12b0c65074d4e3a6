//! The coordinator's own options.

use paceline_plan::settings;

settings!(pub(crate) SETTINGS {
    LISTEN: "listen" "ADDR" = ":29410", "Where agents connect, with gRPC";
    HTTP: "http" "ADDR" = ":29411", "Where the page, /healthz, /readyz and /metrics are served";
});
