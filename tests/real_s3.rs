//! A real S3 server, SeaweedFS, on a host of the test's own network. rclone fills it and reads it back.

use std::sync::atomic::{AtomicU16, Ordering};

use serde_json::json;

use crate::checkpoint_copies::on_disk;
use crate::harness::*;
use crate::real_dgl::TRAIN;
use crate::real_torch::assert_learned;
use crate::uploads::saving_a_base;

const HOST: u16 = 102;
/// Each run of rclone is a new host, as the server would remember the last one's hardware address.
static RUNS: AtomicU16 = AtomicU16::new(0);

/// Its sockets have fixed names in /tmp, so it gets a /tmp of its own, which may hide the checkout.
const SERVE: &str = r#"exec 3<"$1" && mount -t tmpfs none /tmp && cp s3.json cert.pem key.pem /tmp && cd /tmp &&
    TMPDIR=/tmp HOME=/tmp exec /proc/self/fd/3 server -dir /tmp -ip "$2" -master.telemetry=false -master.raftHashicorp \
    -master.electionTimeout 300ms -master.heartbeatInterval 100ms -master.volumeSizeLimitMB 128 -volume.max 16 -volume.preStopSeconds 0 \
    -s3 -s3.config s3.json -s3.port.https 8443 -s3.cert.file cert.pem -s3.key.file key.pem"#;

/// With the bucket `data`, and the job's variables pointing at it.
fn with_s3(job: Job) -> Result<(Job, Process), String> {
    let (programs, address) = (python_env("stores")?, job.address(HOST).to_string());
    let identity = |name: &str, actions| json!({"name": name, "credentials": [{"accessKey": name, "secretKey": "test"}], "actions": actions});
    let identities = [identity("owner", json!(["Admin"])), identity("stranger", json!(["Read:other"]))];
    job.write("s3.json", &json!({"identities": identities}).to_string());
    let certificate = rcgen::generate_simple_self_signed([address.clone()]).unwrap();
    job.write("cert.pem", &certificate.cert.pem());
    job.write("key.pem", &certificate.signing_key.serialize_pem());
    let server = job
        .start(job.on_host(HOST, "bash").args(["-c", SERVE, "-"]).arg(programs.join("weed")).arg(&address));
    let job = job
        .env("AWS_ENDPOINT_URL", &format!("http://{address}:8333"))
        .env("AWS_ACCESS_KEY_ID", "owner")
        .env("AWS_SECRET_ACCESS_KEY", "test")
        .env("AWS_EC2_METADATA_DISABLED", "true");
    job.write("rclone.conf", &format!(
        "[s3]\ntype = s3\nprovider = SeaweedFS\nendpoint = http://{address}:8333\naccess_key_id = owner\nsecret_access_key = test\n"
    ));
    eventually(|| rclone(&job, "mkdir s3:data").map_err(|why| why + &server.log()));
    Ok((job, server))
}

fn rclone(job: &Job, arguments: &str) -> Result<String, String> {
    let mut command = job
        .on_host(103 + RUNS.fetch_add(1, Ordering::Relaxed) % 10_000, python_env("stores")?.join("rclone"));
    let output = command
        .args(["--config", "rclone.conf", "--low-level-retries", "2"])
        .args(arguments.split(' '))
        .output()
        .unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
}

fn staged_files(job: &Job, machine: u16) -> Vec<String> {
    let mut names = Vec::from_iter(job.read(&format!("staged-{machine}")).lines().map(String::from));
    names.sort();
    names
}

#[test]
#[ignore = "needs PyTorch and SeaweedFS: run `make test`"]
fn a_rerun_resumes_from_s3_and_the_files_there_load_by_themselves() {
    let job = or_skip!(Job::isolated(1).and_then(|job| crate::checkpoints::saving(job, "file")));
    let (job, _server) = or_skip!(with_s3(job));
    let job = job.options("--checkpoint-dir out --checkpoint-url s3://data/run");
    on_disk(&job, 0, 0).ends(0, &["resumed at 0."]);
    on_disk(&job, 0, 1).ends(0, &["resumed at 30."]);
    let listing = rclone(&job, "lsf -R s3:data/run").unwrap();
    let name =
        listing.lines().find(|name| name.contains("-1920-") && name.ends_with("part-0/last.pt")).unwrap();
    rclone(&job, &format!("copy s3:data/run/{name} plain")).unwrap();
    assert_eq!(
        std::fs::read(job.path("plain/last.pt")).unwrap(),
        std::fs::read(job.path("disk-0/out/last.pt")).unwrap()
    );
}

/// By this machine's own count.
fn mebibytes_sent(agent: &Process) -> u64 {
    let devices = std::fs::read_to_string(format!("/proc/{}/net/dev", agent.pid_of("trainer", 0))).unwrap();
    let outward = devices.lines().skip(2).filter(|line| !line.trim().starts_with("lo:"));
    outward.map(|line| line.split_whitespace().nth(9).unwrap().parse::<u64>().unwrap()).sum::<u64>() >> 20
}

fn await_uploads(job: &Job, count: usize) {
    until("it is uploaded", || {
        rclone(job, "lsf -R --max-depth 2 s3:data/run")
            .is_ok_and(|it| it.matches("part-0.json").count() == count)
    });
}

#[test]
#[ignore = "needs PyTorch and SeaweedFS: run `make test`"]
fn s3_copies_an_unchanged_file_by_ranges_and_the_oldest_upload_goes() {
    let job = or_skip!(Job::isolated(1).and_then(|job| saving_a_base(job, 70, 3)));
    let (job, _server) = or_skip!(with_s3(job.options("--checkpoint-url s3://data/run")));
    let mut agent = on_disk(&job, 0, 0);
    await_uploads(&job, 1);
    let (first, sent) = (rclone(&job, "lsf s3:data/run").unwrap(), mebibytes_sent(&agent));
    job.open("after-0");
    await_uploads(&job, 2);
    assert!(sent >= 70 && mebibytes_sent(&agent) <= sent + 1);
    ["after-1", "after-2"].iter().for_each(|gate| job.open(gate));
    agent.ends(0, &[]);
    let left = rclone(&job, "lsf -R --files-only s3:data/run").unwrap();
    assert!(left.lines().count() == 2 * 24 && !left.contains(first.trim()), "{left}");
    on_disk(&job, 0, 1).ends(0, &["resumed at 2"]);
}

#[test]
#[ignore = "needs PyTorch, SeaweedFS and nftables: run `make test`"]
fn a_new_agent_goes_on_with_the_multipart_upload_of_one_that_was_killed() {
    let job = or_skip!(Job::isolated(1).and_then(|job| saving_a_base(job, 128, 1)));
    let (job, _server) = or_skip!(with_s3(job.options("--checkpoint-url s3://data/run")));
    let rule = format!("ip saddr {} quota over 100 mbytes drop", job.address(0));
    or_skip!(job.filter(&format!(
        "table bridge cut {{ chain forward {{ type filter hook forward priority 0; {rule}; }}; }}"
    )));
    let mut agent = on_disk(&job, 0, 0);
    agent.status_when(|status| status["checkpoint"].is_object());
    until("the link is dead", || mebibytes_sent(&agent) >= 99);
    agent.signal(SIGKILL);
    agent.ends(137, &[]);
    crate::partitions::heal(&job);
    assert_has(&rclone(&job, "backend list-multipart-uploads s3:data").unwrap(), &["UploadId"]);

    let script = job.read("train.py");
    job.write("train.py", "import time; time.sleep(600)");
    // On another address, as the server remembers the last one's hardware.
    let agent = job.start(&mut job.bare_agent(1, None, "--job test --workdir disk-0"));
    await_uploads(&job, 1);
    // Four parts were on their way.
    assert!(mebibytes_sent(&agent) <= 128 - 99 + 4 * 8 + 8, "{}", mebibytes_sent(&agent));
    assert!(!rclone(&job, "backend list-multipart-uploads s3:data").unwrap().contains("UploadId"));
    drop(agent);
    job.write("train.py", &script);
    on_disk(&job, 0, 1).ends(0, &["resumed at 0"]);
}

#[test]
#[ignore = "needs DGL and SeaweedFS: run `make test`"]
fn dgl_trains_on_two_machines_that_share_no_folder() {
    let (job, _server) = or_skip!(crate::real_dgl::job().and_then(with_s3));
    eventually(|| rclone(&job, "move graph s3:data/graph"));
    let job = job.env("DGL_CONF_PATH", "s3://data/graph/communities.json");
    let job = job
        .options("--stage-dir staged --upload s3://data/kept --max-restarts 0")
        .command(&format!("python3 {TRAIN} --epochs 4"));
    // Each works in a file system that only it can see, and lists what it has there at the end.
    let apart = |machine: u16| {
        let list = format!(r#"find staged -type f -printf '%P\n' > "$SCRATCH/staged-{machine}""#);
        job.wrapped_agent(
            machine,
            &format!(r#"mkdir -p own && mount -t tmpfs none own && cd own && "$@" && {list}"#),
        )
    };
    assert_learned(&[0, 1].map(apart).map(|mut agent| agent.ends(0, &["fetching 3 files"])).concat(), 2);
    for machine in [0, 1] {
        let own = ["edge_feat.dgl", "graph.dgl", "node_feat.dgl"]
            .map(|name| format!("s3/data/graph/part{machine}/{name}"));
        assert_eq!(
            staged_files(&job, machine),
            [&["s3/data/graph/communities.json".into()][..], &own].concat()
        );
    }
    let kept = rclone(&job, "lsf -R s3:data/kept/test").unwrap();
    assert_has(&kept, &["/report.json", "/attempt-0/server-1.log", "/attempt-0/trainer-0.log"]);
    assert_has(&rclone(&job, "cat s3:data/kept --include trainer-0.log").unwrap(), &["epoch 3 loss"]);
}

#[test]
#[ignore = "needs DGL and SeaweedFS: run `make test`"]
fn a_warm_spare_fetches_a_lost_machines_part_and_dgl_goes_on() {
    let (job, _server) = or_skip!(crate::real_dgl::job().and_then(with_s3));
    eventually(|| rclone(&job, "move graph s3:data/graph"));
    let job =
        job.options("--part-config s3://data/graph/communities.json --spares 1 --lost-after 5s --warm dgl");
    // Only the second attempt comes to an end. A parked interpreter is given its arguments late.
    job.write(
        "train.py",
        &format!(
            "import os, runpy, sys\nimport torch\nis_first = os.environ['PACELINE_ATTEMPT'] == '0'\n\
         sys.argv += ['--epochs', '9999' if is_first else str(torch.load('checkpoint.pt')['epoch'] + 4)]\n\
         print('warm' if 'dgl' in sys.modules else 'cold')\nrunpy.run_path({:?}, run_name='__main__')",
            repository("examples/dgl/train.py")
        ),
    );
    let job =
        job.command("python3 train.py --ip_config '$(DGL_IP_CONFIG)' --checkpoint checkpoint.pt --pause 1");
    let [mut leader, second, mut spare] = [0, 1, 2].map(|machine| job.agent(machine));
    leader.wait_for("epoch 1 loss");
    leader.status_when(|status| {
        [0, 1].iter().all(|place| status["machines"][2]["processes"][place]["state"] == "parked")
    });
    assert!(!spare.log().contains("fetching"));
    second.signal(SIGKILL);
    let spare = spare.ends(
        0,
        &["fetching 3 files", "[server 1] warm", "[trainer 1] warm", "rank 1 is beside partition 1"],
    );
    let leader = leader.ends(0, &["machine 1: was lost"]);
    assert_ne!(words_after(&leader, "starting at epoch ")[1], "0");
    assert_learned(&(leader + &spare), 2);
}

#[test]
#[ignore = "needs DGL and SeaweedFS: run `make test`"]
fn dgl_loads_a_graphbolt_part_that_was_fetched_alone() {
    let (job, _server) = or_skip!(Job::isolated(2).and_then(|job| job.with_python("dgl")).and_then(with_s3));
    let make = "import dgl; dgl.distributed.partition_graph(dgl.rand_graph(99, 999), 'g', 2, 'graph', part_method='random', use_graphbolt=True)";
    job.start(job.on_host(101, "python3").args(["-c", make])).ends(0, &[]);
    eventually(|| rclone(&job, "move graph s3:data/graph --exclude graph.dgl"));
    let job = job.options("--part-config s3://data/graph/g.json --server-command 'exec sleep 600'").python(
        "import dgl, os\npart = int(os.environ['MACHINE_ID'])\n\
         graph = dgl.distributed.load_partition(os.environ['DGL_CONF_PATH'], part, use_graphbolt=True)[0]\n\
         print('loaded a', type(graph).__name__)",
    );
    for mut agent in job.agents::<2>() {
        agent.ends(0, &["fetching 3 files", "loaded a FusedCSCSamplingGraph"]);
    }
}

#[test]
#[ignore = "needs SeaweedFS: run `make test`"]
fn large_objects_go_both_ways_over_tls_and_a_refusal_is_explained() {
    let (job, _server) = or_skip!(Job::isolated(1).and_then(with_s3));
    let mut rng = fastrand::Rng::with_seed(5);
    let content: Vec<u8> = (0..5 << 20).flat_map(|_| rng.u64(..).to_le_bytes()).collect();
    std::fs::write(job.path("large"), &content).unwrap();
    eventually(|| rclone(&job, "copyto large s3:data/d/whole"));
    rclone(&job, "copyto large s3:data/d/in-parts --s3-upload-cutoff 5M").unwrap();

    let endpoint = format!("https://{}:8443", job.address(HOST));
    let job = job.env("AWS_ENDPOINT_URL", &endpoint).options("--stage s3://data/d=d").shell("seq 3000000");
    job.agent(0).ends(2, &["invalid peer certificate"]);
    let job = job.env("AWS_CA_BUNDLE", "cert.pem");
    job.agent_with(0, "--upload s3://data/kept --log-size 64Mi --log-ranks none").ends(0, &["fetched 80"]);
    assert!(["d/whole", "d/in-parts"].iter().all(|name| std::fs::read(job.path(name)).unwrap() == content));
    assert_eq!(rclone(&job, "cat s3:data/kept --include trainer-0.log").unwrap().lines().count(), 3_000_000);
    job.agent_with(0, "--log-ranks none").ends(0, &["s3://data/d is here already"]);

    let role = "try: give the access key stranger s3:GetObject and s3:ListBucket on the bucket data";
    job.env("AWS_ACCESS_KEY_ID", "stranger").agent(0).ends(2, &["answers 403", role]);
}
