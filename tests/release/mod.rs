//! Holds this build to the last release. `make test-release` builds that, and runs the tests that need it.

mod fixtures;
mod mixed;
mod stored;
mod surface;

use std::process::ExitCode;

use paceline_proto::{DEFAULT_PORT, JOB_HEADER, TOKEN_HEADER, v1};

use crate::harness::gcs::Gcs;
use crate::harness::*;

/// The messages are generated from the `.proto` file, which `surface` covers.
#[test]
fn the_documented_rust_items_are_there() {
    let _: [fn() -> ExitCode; 3] = [paceline::main, paceline_agent::main, paceline_coordinator::main];
    let _ = v1::coordinator_client::CoordinatorClient::<tonic::transport::Channel>::new;
    assert_eq!(v1::coordinator_server::SERVICE_NAME, "paceline.v1.Coordinator");
    assert_eq!((DEFAULT_PORT, JOB_HEADER, TOKEN_HEADER), (29410u16, "paceline-job", "authorization-bin"));
}

#[test]
#[ignore = "needs the release: run `make test-release`"]
fn what_the_release_staged_is_not_fetched_again() {
    let (released, gcs) = (or_skip!(Build::released()), Gcs::start());
    crate::staging::put_partition(&gcs, 1);
    gcs.storage().put("data/a b/c", "from a bucket");
    let job = Job::new(1).options(&gcs.options()).options("--stage-dir staged");
    job.write("source/file", "from a folder");
    let folder = job.path("source");
    let job = job.options(&format!("--stage gs://b/data=data --stage file://{}=copy", folder.display()));
    let job = job.options("--part-config gs://b/graph/g.json --server-command true");
    let port = paceline_support::port::Reservation::new().unwrap();
    let options = format!("--dgl-port-base {}", port.port);

    job.switch_to(&released).agent_with(0, &options).ends(0, &["fetching 5 files"]);
    let downloads = gcs.requests("GET").len();
    let log = job.switch_to(&Build::current()).agent_with(0, &options).ends(0, &["is here already"]);
    assert!(!log.contains("fetching") && gcs.requests("GET").len() == downloads, "{log}");
    assert_eq!([job.read("data/a b/c"), job.read("copy/file")], ["from a bucket", "from a folder"]);
}
