//! `--upload` and the uploads of checkpoints, against the mock of Cloud Storage.

use serde_json::Value;

use crate::checkpoint_copies::on_disk;
use crate::harness::gcs::{self, Fault, Gcs};
use crate::harness::*;

fn job(machines: u32) -> (Job, Gcs) {
    let gcs = Gcs::start();
    (Job::new(machines).options(&gcs.options()).options("--upload gs://b/kept"), gcs)
}

fn report(gcs: &Gcs, name: &str) -> Value {
    serde_json::from_str(&eventually(|| gcs.text(name))).unwrap()
}

#[test]
fn a_failed_attempt_is_kept_while_the_next_runs_and_the_rest_at_the_end() {
    let (job, gcs) = job(2);
    let job = job.options("--procs 2").shell(
        "echo rank $RANK in $PACELINE_ATTEMPT; touch said$RANK
         case $PACELINE_ATTEMPT$RANK in 03) gate said0; gate said1; gate said2; exit 7;; 0?) hold;; esac; gate end",
    );
    gcs.storage().faults = vec![("PUT", [Fault::Status(503), Fault::Expire, Fault::Status(429)].into())];
    let mut agents = job.agents::<2>();
    for rank in 0..4 {
        assert_eq!(
            eventually(|| gcs.text(&format!("/attempt-0/trainer-{rank}.log"))),
            format!("rank {rank} in 0\n")
        );
    }
    let so_far = report(&gcs, "/report.json");
    assert_eq!((&so_far["verdict"], &so_far["attempts"][0]["cause"]["rank"]), (&Value::Null, &3.into()));

    job.open("end");
    agents.iter_mut().for_each(|agent| drop(agent.ends(0, &["uploaded "])));
    let last = report(&gcs, &format!("kept/test/{}/report.json", so_far["run"].as_str().unwrap()));
    assert_eq!(
        (&last["version"], &last["verdict"]["exit_code"], &last["attempt_count"]),
        (&1.into(), &0.into(), &2.into())
    );
    assert_eq!(gcs.text("/attempt-1/trainer-2.log").unwrap(), "rank 2 in 1\n");
    assert_eq!(gcs.storage().objects.len(), 2 * 4 + 1);
}

#[test]
fn the_stacks_of_a_hang_are_kept() {
    let (job, gcs) = job(1);
    let job = job.options("--hang-timeout 1s --lost-after 1s --max-restarts 0");
    let job = job.python("import time\ndef stuck_here(): time.sleep(600)\nprint('begun')\nstuck_here()");
    job.agent(0).ends(1, &["no progress for"]);
    assert_has(&gcs.text("/attempt-0/stacks-machine-0.txt").unwrap(), &["train.py:2 in stuck_here"]);
    assert_has(&gcs.text("/report.json").unwrap(), &["\"kind\": \"hang\"", "stuck_here"]);
}

#[test]
fn a_pod_that_is_deleted_keeps_its_last_words() {
    let (job, gcs) = job(1);
    let job = job.shell("trap 'echo saved; exit' TERM; echo begun; while :; do sleep 0.1; done");
    let mut agent = job.agent(0);
    agent.wait_for("] begun");
    agent.signal(SIGTERM);
    agent.ends(143, &[]);
    assert_has(&gcs.text("/attempt-0/trainer-0.log").unwrap(), &["begun\n", "saved\n"]);
}

#[test]
fn a_store_that_is_down_delays_no_restart_and_gets_what_it_missed_later() {
    let (job, gcs) = job(1);
    let job = job
        .options("--shutdown-grace 10m")
        .shell("echo in $PACELINE_ATTEMPT; [ $PACELINE_ATTEMPT = 1 ] && gate end");
    gcs.storage().lasting = Some(("PUT", Fault::Status(503)));
    let mut agent = job.agent(0);
    agent.wait_for("] in 1");
    until("it has tried", || !gcs.requests("PUT").is_empty());
    gcs.storage().lasting = None;
    job.open("end");
    agent.ends(0, &[]);
    assert_eq!(gcs.text("/attempt-0/trainer-0.log").unwrap(), "in 0\n");
}

#[test]
fn a_failed_upload_is_a_warning_and_changes_no_verdict() {
    let role = format!("give {} roles/storage.objectUser on the bucket b", gcs::IDENTITY);
    for (status, script, code, words) in [(403, "true", 0, &*role), (503, "exit 7", 7, "answers 503")] {
        let (job, gcs) = job(1);
        gcs.storage().lasting = Some(("PUT", Fault::Status(status)));
        let job = job.options("--max-restarts 0 --shutdown-grace 3s").shell(script);
        job.agent(0).ends(code, &["could not upload", words]);
    }
}

#[test]
fn a_stuck_request_is_made_again_and_stuck_logs_do_not_hold_up_the_report() {
    let (job, gcs) = job(1);
    let job = job.options("--procs 6 --shutdown-grace 8s").shell("echo said");
    gcs.storage().faults = vec![("PUT", [Fault::Stall].into())];
    job.agent(0).ends(0, &["the store is slow"]);
    assert_eq!(gcs.storage().objects.len(), 6 + 1);

    gcs.storage().objects.clear();
    gcs.storage().lasting = Some((".log", Fault::Stall));
    job.agent_with(0, "--shutdown-grace 3s").ends(0, &["could not upload 6 files"]);
    assert_eq!(report(&gcs, "/report.json")["verdict"]["exit_code"], 0);
}

#[test]
fn a_log_that_was_pruned_before_the_store_came_back_is_not_stored_as_empty() {
    let (job, gcs) = job(1);
    let job = job
        .options("--max-restarts 20")
        .shell("echo in $PACELINE_ATTEMPT; ((PACELINE_ATTEMPT > 10)) || kill -9 $$; gate end");
    gcs.storage().lasting = Some(("PUT", Fault::Status(503)));
    let mut agent = job.agent(0);
    agent.wait_for("] in 11");
    gcs.storage().lasting = None;
    job.open("end");
    agent.ends(0, &["that log is no longer on this machine"]);
    assert!(
        gcs.text("/attempt-11/trainer-0.log").is_ok()
            && gcs.storage().objects.values().all(|(content, _)| !content.is_empty())
    );
}

#[test]
fn a_machine_that_never_met_the_others_keeps_its_own_report() {
    let (job, gcs) = job(2);
    job.agent_with(1, "--join-timeout 500ms").ends(124, &[]);
    assert_eq!(report(&gcs, "kept/test/unstarted/report-machine-1.json")["verdict"]["exit_code"], 124);
}

#[test]
fn a_rotated_log_is_kept_as_one_file() {
    let job = Job::new(1).shell("seq 30000");
    job.agent_with(0, &format!("--log-size 256Ki --upload file://{}", job.path("kept").display()))
        .ends(0, &[]);
    let run = std::fs::read_dir(job.path("kept/test")).unwrap().next().unwrap().unwrap().path();
    let log = std::fs::read_to_string(run.join("attempt-0/trainer-0.log")).unwrap();
    assert!(
        log.len() > 128 << 10
            && log.lines().rev().zip((1..=30000).rev()).all(|(line, n)| line == n.to_string())
    );
}

/// Its first save has a base model of so many MiB, and 20 small files. Each save has a new `last.pt`, and waits
/// for its gate. A rerun checks what it finds.
pub fn saving_a_base(job: Job, mebibytes: u32, saves: u32) -> Result<Job, String> {
    let job = job.with_python("dgl")?.options("--checkpoint-dir out").python(&format!(
        "import os, time, torch
base = torch.arange({mebibytes} << 18, dtype=torch.int32)
if os.path.exists('out/last.pt'):
    assert torch.load('out/base é+%20.pt').equal(base)
    assert all(torch.load(f'out/small/{{n}}.pt') == n for n in range(20))
    raise SystemExit(print('resumed at', torch.load('out/last.pt')))
optimizer = torch.optim.SGD(torch.nn.Linear(1, 1).parameters(), lr=0)
for save in range({saves} + 1):
    optimizer.step()
    while save and not os.path.exists(f'{{os.environ[\"SCRATCH\"]}}/after-{{save - 1}}'):
        time.sleep(0.02)
    if save == 0:
        os.mkdir('out/small')
        torch.save(base, 'out/base é+%20.pt')
        [torch.save(n, f'out/small/{{n}}.pt') for n in range(20)]
    if save < {saves}:
        torch.save(save, 'out/last.pt')"
    ));
    Ok(job.command("python3 ../train.py"))
}

/// The base goes in 6 parts.
fn checkpoints(saves: u32) -> Result<(Job, Gcs), String> {
    let gcs = Gcs::start();
    let job = Job::new(1).options(&gcs.options()).options("--checkpoint-url gs://b/run");
    Ok((saving_a_base(job, 40, saves)?, gcs))
}

fn count(gcs: &Gcs, method: &str, words: &str) -> usize {
    gcs.requests(&format!("{method} ")).iter().filter(|request| request.contains(words)).count()
}

fn lists(gcs: &Gcs) -> Vec<String> {
    gcs.storage().objects.keys().filter(|name| name.ends_with("part-0.json")).cloned().collect()
}

fn arrived(gcs: &Gcs) -> (usize, usize) {
    let storage = gcs.storage();
    let files = storage.objects.keys().filter(|name| name.ends_with(".pt")).count();
    (files, storage.uploads.values().map(|(_, parts)| parts.len()).sum())
}

#[test]
#[ignore = "needs PyTorch: run `make test`"]
fn a_failed_request_of_a_checkpoint_costs_only_itself_both_ways() {
    use Fault::*;
    let (job, gcs) = or_skip!(checkpoints(1));
    gcs.storage().faults = vec![
        ("BEGIN", [Status(503)].into()),
        ("PART ", [None, Status(503), Status(429), LoseReply].into()),
        ("COMPLETE", [Status(500), LoseReply].into()),
        ("small/7.pt", [Status(503), LoseReply].into()),
        ("part-0.json", [Status(503)].into()),
    ];
    job.open("after-0");
    on_disk(&job, 0, 0).ends(0, &[]);
    assert_eq!(
        [count(&gcs, "BEGIN", ""), count(&gcs, "PART", ""), count(&gcs, "PUT", ".pt")],
        [2, 6 + 3, 21 + 2]
    );
    assert!(gcs.storage().uploads.is_empty());

    gcs.storage().faults = vec![
        ("LIST", [Status(503), None, None, Status(503), None, Status(429)].into()),
        ("part-0.json", [Cut, None, Status(503)].into()),
        ("small/5.pt", [Cut, Status(503)].into()),
        ("20.pt bytes", [Cut].into()),
    ];
    on_disk(&job, 0, 1).ends(0, &["resumed at 0"]);
    assert_eq!(count(&gcs, "GET", ".pt"), 21 + 3 + 3);
}

/// Until all but the second part of the base have arrived.
fn stuck(job: &Job, gcs: &Gcs) -> Process {
    gcs.storage().lasting = Some((".pt 2", Fault::Status(503)));
    let agent = on_disk(job, 0, 0);
    until("the rest has arrived", || arrived(gcs) == (21, 5));
    agent
}

#[test]
#[ignore = "needs PyTorch: run `make test`"]
fn a_new_try_or_a_new_agent_sends_only_what_has_not_arrived() {
    for is_killed in [false, true] {
        let (job, gcs) = or_skip!(checkpoints(1));
        let mut agent = stuck(&job, &gcs);
        if is_killed {
            agent.signal(SIGKILL);
            agent.ends(137, &[]);
            job.write("train.py", "import time; time.sleep(600)");
            gcs.storage().lasting = None;
            agent = on_disk(&job, 0, 0);
        } else {
            gcs.storage().lasting = Some((".pt 2", Fault::Status(403)));
            agent.wait_for("cannot upload the checkpoint");
            gcs.storage().lasting = None;
        }
        agent.status_when(|status| status["checkpoint"]["in_bucket"] == true);
        let others = count(&gcs, "PART", "") - count(&gcs, "PART", ".pt 2");
        assert_eq!([count(&gcs, "BEGIN", ""), others, count(&gcs, "PUT", ".pt")], [1, 5, 21]);
        assert!(gcs.storage().uploads.is_empty());
        assert!(
            gcs.text("20.pt").unwrap()
                == String::from_utf8_lossy(&std::fs::read(job.path("disk-0/out/base é+%20.pt")).unwrap())
        );
    }
}

#[test]
#[ignore = "needs PyTorch: run `make test`"]
fn an_upload_that_is_called_off_is_aborted() {
    let (job, gcs) = or_skip!(checkpoints(2));
    let mut agent = stuck(&job, &gcs);
    // At the end only the newest is wanted.
    let first = gcs.storage().uploads.values().next().unwrap().0.clone();
    ["after-0", "after-1"].iter().for_each(|gate| job.open(gate));
    until("it is aborted", || count(&gcs, "ABORT", &first) == 1);
    gcs.storage().lasting = None;
    agent.ends(0, &[]);
    assert!(gcs.storage().uploads.is_empty() && lists(&gcs).len() == 1);
}

#[test]
#[ignore = "needs PyTorch: run `make test`"]
fn an_unchanged_file_is_copied_by_the_store_and_rotation_leaves_nothing_behind() {
    let (job, gcs) = or_skip!(checkpoints(3));
    let mut agent = on_disk(&job, 0, 0);
    let first = eventually(|| lists(&gcs).pop().ok_or("no upload".into())).replace(".json", "/");
    {
        let mut storage = gcs.storage();
        storage.uploads.insert("of a lost pod".into(), (format!("{first}lost.pt"), Default::default()));
        storage.uploads.insert("of the user".into(), ("run/mine".into(), Default::default()));
        storage.objects.remove(&format!("{first}small/3.pt"));
        storage.faults =
            vec![("COPY", [Fault::Status(503)].into()), ("DELETE", vec![Fault::LoseReply; 3].into())];
    }
    job.open("after-0");
    until("the second has arrived", || lists(&gcs).len() == 2);
    ["after-1", "after-2"].iter().for_each(|gate| job.open(gate));
    agent.ends(0, &[]);
    let sent = [count(&gcs, "PART", ""), count(&gcs, "PUT", "/small/"), count(&gcs, "PUT", "last.pt")];
    assert_eq!(sent, [6, 20 + 1, 3]);
    assert_eq!((arrived(&gcs).0, gcs.storage().objects.len()), (2 * 22, 2 * 24));
    assert_eq!(Vec::from_iter(gcs.storage().uploads.keys().cloned()), ["of the user"]);
    on_disk(&job, 0, 1).ends(0, &["resumed at 2"]);
}
