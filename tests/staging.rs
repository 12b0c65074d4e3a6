//! Fetching from a bucket, against the mock of Cloud Storage, and from `file://`.

use std::fs;

use axum::body::Bytes;
use serde_json::json;

use crate::harness::gcs::{self, Fault, Gcs};
use crate::harness::*;

/// More than two ranges.
fn large(seed: u8) -> Bytes {
    let block: Vec<u8> = (0..=250).map(|byte: u8| byte ^ seed).collect();
    block.repeat((33 << 20) / block.len()).into()
}

fn job(machines: u32, options: &str) -> (Job, Gcs) {
    let gcs = Gcs::start();
    (Job::new(machines).options(&gcs.options()).options(options), gcs)
}

fn files(job: &Job, folder: &str) -> Vec<String> {
    let listing = job.on_host(0, "find").args([folder, "-type", "f", "-printf", "%P\\n"]).output().unwrap();
    let mut names: Vec<_> = String::from_utf8(listing.stdout).unwrap().lines().map(String::from).collect();
    names.sort();
    names
}

/// A partition JSON whose part 0 is classic, and whose other parts are GraphBolt's.
pub fn put_partition(gcs: &Gcs, parts: u32) {
    let mut json = json!({"graph_name": "g", "num_parts": parts, "num_nodes": 1, "num_edges": 1, "node_map": {}, "edge_map": {}});
    for part in 0..parts {
        let graph = if part == 0 { "part_graph" } else { "part_graph_graphbolt" };
        json[format!("part-{part}")] = json!({"part_graph": format!("part{part}/absent")});
        for key in [graph, "node_feats", "edge_feats"] {
            json[format!("part-{part}")][key] = format!("part{part}/{key}").into();
            gcs.storage().put(&format!("graph/part{part}/{key}"), format!("{key} {part}\n"));
        }
    }
    gcs.storage().put("graph/g.json", json.to_string());
}

#[test]
fn a_prefix_arrives_whole_through_throttling_cuts_stalls_and_an_expired_token() {
    use Fault::*;
    let (job, gcs) = job(1, "--stage gs://b/data=data --stage gs://b/code/run.sh=code --stage-timeout 12s");
    let job = job.options("--setup 'test -e data/large'").command("code/run.sh");
    let small = ["a b#1%20", "day=1/x", "deep/er/y", "é"];
    {
        let mut storage = gcs.storage();
        small.iter().for_each(|name| storage.put(&format!("data/{name}"), name.as_bytes()));
        for empty in ["data/", "data/deep/", "data/hollow/", "data/empty", "data-beside"] {
            storage.put(empty, "");
        }
        storage.put("data/day=1/", "placeholder");
        storage.put("data/large", large(0));
        storage.put("code/run.sh", "#!/bin/sh\necho staged code runs\n");
        storage.faults = vec![
            ("LIST", [Status(429), None, Status(503), Expire].into()),
            ("GET data/large", [Cut, Status(503), Expire, Stall, Status(429)].into()),
            ("GET data/deep/er/y", [Cut].into()),
        ];
    }
    job.agent(0).ends(0, &["answers 429: Mock: the mock says 429", "fetched 32 MiB", "staged code runs"]);
    assert_eq!(files(&job, "data"), ["a b#1%20", "day=1/x", "deep/er/y", "empty", "large", "é"]);
    assert!(
        small.iter().all(|name| job.read(&format!("data/{name}")) == *name)
            && job.path("data/hollow").is_dir()
    );
    assert!(fs::read(job.path("data/large")).unwrap() == large(0));
    // A cut range goes on from its middle.
    let starts = gcs.requests("GET data/large");
    let starts = starts.iter().map(|line| line.split(['=', '-']).nth(1).unwrap().parse::<u64>().unwrap());
    assert!(starts.into_iter().any(|start| start % (16 << 20) != 0));
}

#[test]
fn an_object_that_changes_or_arrives_damaged_is_fetched_anew() {
    for (fault, seed, words) in [
        (Fault::Replace(large(1)), 1, "again: it changed while it was being fetched"),
        (Fault::Damage, 0, "again: what arrived has the CRC32C"),
    ] {
        let (job, gcs) = job(1, "--stage gs://b/d=d");
        gcs.storage().put("d/large", large(0));
        gcs.storage().faults = vec![("GET", [Fault::None, fault].into())];
        job.agent(0).ends(0, &[words]);
        assert!(fs::read(job.path("d/large")).unwrap() == large(seed));
    }
}

#[test]
fn what_cannot_be_fetched_is_named_and_leaves_the_old_file_whole() {
    let role = format!("try: give {} roles/storage.objectViewer on the bucket b", gcs::IDENTITY);
    for (request, fault, code, words) in [
        ("LIST", Fault::Status(403), 2, &*role),
        ("GET", Fault::Status(403), 2, &role),
        ("GET", Fault::Expire, 2, "answers 401"),
        ("GET", Fault::Damage, 2, "gs://b/d/file: what arrived has the CRC32C"),
        ("GET", Fault::Status(503), 124, "nothing arrived for 4s: gs://b/d/file: 127.0.0.1"),
    ] {
        let (job, gcs) = job(1, if code == 124 { "--stage-timeout 4s" } else { "" });
        gcs.storage().put("d/file", "new");
        gcs.storage().lasting = Some((request, fault));
        job.write("d/file", "old");
        assert!(!job.agent_with(0, "--stage gs://b/d=d").ends(code, &[words]).contains("attempt 0 starts"));
        assert_eq!(job.read("d/file"), "old");
        assert!(code == 124 || files(&job, "d") == ["file"]);
    }
    let (job, _) = job(1, "");
    job.agent_with(0, "--stage gs://b/typo=d").ends(2, &["gs://b/typo: nothing has that name"]);
    job.agent_with(0, "--stage gs://other/d=d").ends(2, &["gs://other/d: 127.0.0.1", "answers 404"]);
}

#[test]
fn a_name_that_would_leave_the_folder_is_refused() {
    let (job, gcs) = job(1, "--stage-dir in/side");
    gcs.storage().put("d/../../outside", "x");
    job.agent_with(0, "--stage gs://b/d=in/side").ends(2, &["a name is refused", "d/../../outside"]);
    put_partition(&gcs, 1);
    let json = gcs.text("g.json").unwrap();
    for name in ["../../../../../outside", "/outside"] {
        gcs.storage().put("graph/g.json", json.replace("part0/node_feats", name));
        job.agent_with(0, "--part-config gs://b/graph/g.json").ends(2, &[name, "would leave its folder"]);
    }
    assert_eq!(files(&job, "in"), ["side/gs/b/graph/g.json"]);
    assert!(!job.path("outside").exists());
}

#[test]
fn neither_a_restart_nor_a_new_agent_fetches_what_is_unchanged() {
    let (job, gcs) = job(1, "--stage gs://b/d=d");
    let job = job.shell("[ $PACELINE_ATTEMPT = 1 ]");
    ["changed", "edited", "same"].iter().for_each(|name| gcs.storage().put(&format!("d/{name}"), "one"));
    job.agent(0).ends(0, &["fetching 3 files", "attempt 1 starts"]);
    job.agent(0).ends(0, &["gs://b/d is here already"]);
    assert_eq!(gcs.requests("GET").len(), 3);

    gcs.storage().put("d/changed", "two");
    job.write("d/edited", "own");
    job.agent(0).ends(0, &["fetching 2 files", "1 more"]);
    assert_eq!(["d/changed", "d/edited"].map(|name| job.read(name)), ["two", "one"]);
}

#[test]
fn each_machine_fetches_only_its_own_part_in_either_layout() {
    let (job, gcs) = job(2, "--part-config gs://b/graph/g.json --server-command 'exec sleep 600'");
    put_partition(&gcs, 2);
    job.write(
        "show.sh",
        r#"[ "$1" = "--graph=$DGL_CONF_PATH" ] && cat "$(dirname "$DGL_CONF_PATH")"/part*/*"#,
    );
    let job = job.command("sh -c 'sh show.sh --graph=gs://b/graph/g.json'");
    let ports = [(); 2].map(|()| paceline_support::port::Reservation::new().unwrap());
    let mut agents = [0, 1].map(|machine| {
        let port = ports[usize::from(machine)].port;
        job.agent_with(machine, &format!("--stage-dir stage-{machine} --dgl-port-base {port}"))
    });
    assert!(!agents[0].ends(0, &["] part_graph 0", "] node_feats 0"]).contains("feats 1"));
    assert!(!agents[1].ends(0, &["] part_graph_graphbolt 1", "] edge_feats 1"]).contains("feats 0"));
    assert_eq!(gcs.requests("GET").len(), 2 * 4);
    job.agent_with(0, "--machines 1").ends(2, &["the partition JSON gs://b/graph/g.json has num_parts 2"]);
}

#[test]
fn peers_wait_beyond_their_timeout_for_a_machine_that_is_fetching() {
    let (job, gcs) = job(2, "");
    gcs.storage().put("d/file", vec![7; 10_000]);
    gcs.storage().is_slow = true;
    gcs.storage().lasting = Some(("GET", Fault::Trickle));
    let mut slow = job.agent_with(1, "--stage gs://b/d=d");
    slow.wait_for("fetching 1 file");
    let leader = job.agent_with(0, "--join-timeout 3s");
    let status = leader.status_when(|status| {
        status["phase_seconds"].as_f64() > Some(6.0)
            && status["machines"][1]["fetched"]["bytes"].as_u64() > Some(0)
    });
    assert_eq!(
        (&status["waiting_for"], &status["machines"][1]["fetched"]["total_bytes"]),
        (&json!([1]), &json!(10_000))
    );
    assert_has(&leader.exec(&["status"]).unwrap(), &["preparing", " B of 9 KiB"]);
    slow.wait_for(" B of 9 KiB, at ");
    assert!(!job.path("d/file").exists());
    gcs.storage().is_slow = false;
    [leader, slow].iter_mut().for_each(|agent| drop(agent.ends(0, &[])));
}

#[test]
fn a_pod_that_is_stopped_or_killed_part_way_leaves_nothing_that_passes_for_whole() {
    let (job, gcs) = job(1, "--stage gs://b/d=d");
    gcs.storage().put("d/file", "0123456789");
    gcs.storage().faults = vec![("GET", [Fault::Stall, Fault::Stall].into())];
    for (requests, signal, code) in [(1, SIGTERM, 143), (2, SIGKILL, 137)] {
        let mut agent = job.agent(0);
        until("it has asked", || gcs.requests("GET").len() == requests);
        agent.signal(signal);
        agent.ends(code, &[]);
        assert!(!job.path("d/file").exists());
    }
    job.agent(0).ends(0, &[]);
    assert_eq!((files(&job, "d"), job.read("d/file")), (vec!["file".into()], "0123456789".into()));
}

#[test]
fn agents_that_share_a_folder_fetch_each_file_once() {
    let (job, gcs) = job(3, "--stage gs://b/d=d");
    gcs.storage().put("d/large", large(0));
    job.agents::<3>().iter_mut().for_each(|agent| drop(agent.ends(0, &[])));
    assert!(fs::read(job.path("d/large")).unwrap() == large(0) && files(&job, "d") == ["large"]);
    assert_eq!(gcs.requests("GET").len(), 3, "one for each range");
}

#[test]
fn a_file_url_is_copied_like_a_bucket() {
    let job = Job::new(1);
    job.write("source/a b/one", "1");
    fs::write(job.path("source/large"), large(0)).unwrap();
    let source = job.path("source").display().to_string();
    let job = job.env("PACELINE_STAGE", &format!("file://{source}=all, file://{source}/a b/one=only"));
    job.agent(0).ends(0, &["fetching 3 files"]);
    job.agent(0).ends(0, &["is here already"]);
    assert!(fs::read(job.path("all/large")).unwrap() == large(0));
    assert_eq!(["all/a b/one", "only/one"].map(|name| job.read(name)), ["1", "1"]);
    job.agent_with(0, &format!("--stage file://{source}={source}")).ends(0, &["is here already"]);
    job.write("source/shard#1", "");
    job.agent(0).ends(2, &["ends in # and digits, as", "shard#1"]);
    job.agent_with(0, &format!("--stage file://{source}/typo=x")).ends(2, &["nothing has that name"]);
}

#[test]
#[ignore = "needs namespaces: run `make test`"]
fn too_little_space_is_found_before_anything_is_fetched() {
    let job = or_skip!(Job::isolated(1));
    job.write("source/big", &"x".repeat(2 << 20));
    let stage = format!("--stage file://{}=small", job.path("source").display());
    let job = job.options(&stage);
    let wrapper = r#"mkdir small && mount -t tmpfs -o size=1m none small && exec "$@""#;
    let log = job
        .wrapped_agent(0, wrapper)
        .ends(2, &["the disk of small has 1 MiB free, and 2 MiB is to go there"]);
    assert!(!log.contains("No space left"));
}

#[test]
#[ignore = "needs openssl: run `make test`"]
fn a_key_file_gets_a_new_token_when_one_is_refused_and_is_named_in_a_403() {
    let (job, gcs) = job(1, "--stage gs://b/d=d --google-metadata-url http://127.0.0.1:1");
    let job = or_skip!(crate::tpu::with_key(job));
    gcs.storage().put("d/file", "x");
    gcs.storage().faults = vec![("GET", [Fault::Status(403), Fault::Expire].into())];
    job.agent(0).ends(2, &["give test@p.invalid roles/storage.objectViewer on the bucket b"]);
    job.agent(0).ends(0, &["fetched 1 B"]);
}
