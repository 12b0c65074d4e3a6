//! The processes' output: on the console, in files, and through `agent logs`.

use std::collections::BTreeMap;
use std::process::Command;

use serde_json::{Value, json};

use crate::harness::*;

fn logs(agent: &Process, arguments: &str) -> Result<String, String> {
    agent.exec(&[&["logs"], &*Vec::from_iter(arguments.split_whitespace())].concat())
}

#[track_caller]
fn assert_logs(agent: &Process, arguments: &str, expected: &str) {
    eventually(|| logs(agent, arguments).and_then(|text| if text == expected { Ok(()) } else { Err(text) }));
}

#[test]
fn any_ranks_log_of_any_attempt_is_read_from_any_machine() {
    let script = r#"echo "$RANK in $PACELINE_ATTEMPT"; printf 'b\xffd\n' >&2; if [ $RANK$PACELINE_ATTEMPT = 30 ]; then gate fail; printf dying; exit 7; fi; hold"#;
    let job = Job::new(3)
        .options("--procs 2 --log-ranks 0,4-5")
        .env("PACELINE_TOKEN", "key")
        .shell(&format!("exec 2>&1; {script}"));
    let [leader, _middle, last] = job.agents();
    assert_logs(&last, "--rank 3", "3 in 0\nb\\xffd\n");
    let mut follower = job
        .start(Command::new(AGENT).args(["logs", "-f", "--rank", "3", "--state-dir"]).arg(last.state_dir()));
    follower.wait_for("3 in 0");
    job.open("fail");
    follower.wait_for("3 in 0\nb\\xffd\ndying\nattempt 1 begins\n3 in 1\n");

    assert_logs(&leader, "--rank 3 --attempt 0", "3 in 0\nb\\xffd\ndying\n");
    assert_logs(
        &last,
        "--machine 0",
        "[trainer 0] 0 in 1\n[trainer 0] b\\xffd\n[trainer 1] 1 in 1\n[trainer 1] b\\xffd\n",
    );
    assert!(leader.log().contains("[trainer 0] 0 in 1") && !leader.log().contains("[trainer 1]"));
    for (arguments, why) in [
        ("--rank 6", "no trainer of rank 6"),
        ("--machine 3", "has 3 machines"),
        ("--attempt 5", "no logs of attempt 5, only of attempts 0 and 1"),
        ("--rank 0 --service", "no machine runs a service of rank 0"),
        ("--rank 0 --machine 1", "no such rank"),
    ] {
        assert_has(&logs(&last, arguments).unwrap_err(), &[why]);
    }
    drop(last);
    follower.ends(0, &[]);
}

#[test]
fn a_flood_arrives_whole_and_in_order_and_the_files_keep_to_their_size() {
    let job = Job::new(1).options("--procs 3 --log-dir kept --log-size 256Ki").shell("seq 100000; gate done");
    let mut agent = job.agent(0);
    agent.wait_for_times("] 100000\n", 3);
    let all: String = (1..=100_000).map(|number| format!("{number}\n")).collect();
    let kept = eventually(|| {
        logs(&agent, "--rank 2")
            .and_then(|kept| if kept.ends_with("\n100000\n") { Ok(kept) } else { Err("not all".into()) })
    });
    assert!(
        (64 << 10..=256 << 10).contains(&kept.len()) && all.ends_with(&format!("\n{kept}")),
        "{}",
        kept.len()
    );
    job.open("done");

    let (log, mut by_rank) = (agent.ends(0, &[]), BTreeMap::<_, String>::new());
    for (tag, line) in
        log.split_inclusive('\n').filter_map(|line| line.strip_prefix("[trainer ")?.split_once("] "))
    {
        *by_rank.entry(tag).or_default() += line;
    }
    assert!(by_rank.len() == 3 && by_rank.values().all(|lines| *lines == all));
    let run = std::fs::read_dir(job.path("kept")).unwrap().next().unwrap().unwrap().path();
    let files = ["trainer-2.log.1", "trainer-2.log"]
        .map(|name| std::fs::read_to_string(run.join("attempt-0").join(name)).unwrap());
    assert!(files.concat() == kept);
}

#[test]
fn json_lines_have_cloud_loggings_fields_and_tags_can_be_left_out() {
    let job = Job::new(1)
        .options("--max-restarts 0")
        .shell(r#"printf 'a "b'; printf '"\xff\r50%%\n' >&1; echo oops >&2; exit 3"#);
    let log = job.agent_with(0, "--log-format json").ends(3, &[]);
    let lines: Vec<Value> = log.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let find =
        |start: &str| lines.iter().find(|line| line["message"].as_str().unwrap().starts_with(start)).unwrap();
    let labels = json!({"job": "test", "machine": "0", "attempt": "0", "role": "trainer", "rank": "0", "stream": "stderr"});
    assert_eq!(
        (&find("oops")["logging.googleapis.com/labels"], &find("oops")["severity"]),
        (&labels, &json!("INFO"))
    );
    assert_eq!(
        (&find("a ")["message"], &find("the job failed")["severity"]),
        (&json!("a \"b\"\\xff"), &json!("ERROR"))
    );
    assert!(lines.iter().all(|line| humantime::parse_rfc3339(line["time"].as_str().unwrap()).is_ok()));

    let log = job.agent_with(0, "--no-log-tags").ends(3, &["\n50%\n", "\noops\n"]);
    assert!(!log.contains("[trainer"));
}

#[test]
#[ignore = "needs namespaces: run `make test`"]
fn a_full_disk_costs_only_lines_of_the_files() {
    let script = "seq 400000; [ $PACELINE_ATTEMPT = 0 ] && { cat /dev/zero > small/junk; seq 1000; exit 1; }; echo again";
    let job = or_skip!(Job::isolated(1)).options("--state-dir small/state").shell(script);
    let log = job
        .wrapped_agent(0, "mkdir small && mount -t tmpfs -o size=1m none small && exec \"$@\"")
        .ends(0, &["its disk is nearly full; the log files will have gaps", "[trainer 0] again"]);
    assert_eq!(log.matches("[trainer 0] 400000\n").count(), 2);
}

#[test]
fn the_end_has_a_summary_and_a_report() {
    let script = "echo begun; [ $RANK = 1 ] && [ $PACELINE_ATTEMPT -lt 10 ] && kill -9 $$; gate done-$PACELINE_ATTEMPT";
    let job = Job::new(2).options("--max-restarts 10 --report out/report.json").shell(script);
    job.open("done-10");
    for mut agent in job.agents::<2>() {
        agent.ends(0, &["summary: 11 attempts in ", "goodput ", "\n  attempt 9 ran for "]);
    }
    let report: Value = serde_json::from_str(&job.read("out/report.json")).unwrap();
    assert_eq!(
        [
            "/version",
            "/job",
            "/verdict/exit_code",
            "/restarts",
            "/failure_counts",
            "/attempts/0/cause/signal",
            "/attempts/10/cause"
        ]
        .map(|path| report.pointer(path).unwrap()),
        [&json!(1), &json!("test"), &json!(0), &json!(10), &json!({"killed": 10}), &json!(9), &Value::Null]
    );
    let seconds = |path| report.pointer(path).unwrap().as_f64().unwrap();
    assert!(
        (seconds("/duration_seconds") - seconds("/time/running_seconds") - seconds("/time_lost_seconds"))
            .abs()
            < 0.005
    );

    Job::new(1)
        .options("--report . --log-dir /dev/null/logs")
        .agent(0)
        .ends(2, &["it is a folder", "/dev/null is not a folder"]);
}

#[test]
fn a_job_that_is_cancelled_with_no_coordinator_still_has_its_time_booked() {
    let job = Job::new(1)
        .standalone()
        .options("--report report.json")
        .options("--lost-after 2s")
        .shell("echo begun; hold");
    let (coordinator, mut agent) = (job.coordinator(""), job.agent(0));
    agent.status_when(|status| status["time"]["running_seconds"].as_f64() > Some(0.1));
    agent.wait_for("begun");
    drop(coordinator);
    agent.signal(SIGINT);
    agent.ends(130, &["summary: 1 attempt in "]);
    let report: Value = serde_json::from_str(&job.read("report.json")).unwrap();
    assert!(
        report["time"]["running_seconds"].as_f64() > Some(0.05) && report["attempts"][0]["attempt"] == 0,
        "{report:#}"
    );
}

#[test]
fn an_attempt_that_fails_before_any_heartbeat_has_its_progress_booked() {
    let job = Job::new(1)
        .options("--report report.json --max-restarts 0 --lost-after 10m")
        .shell("echo begun; gate end; exit 3");
    let mut agent = job.agent(0);
    agent.wait_for("begun");
    job.open("end");
    agent.ends(3, &[]);
    let report: Value = serde_json::from_str(&job.read("report.json")).unwrap();
    assert!(report["attempts"][0]["first_progress_seconds"].is_number(), "{report:#}");
}

#[test]
fn a_lost_leaders_attempt_counts_as_running_until_it_was_last_heard() {
    for lost_after in ["2s", "20s"] {
        let job = Job::new(2)
            .options(&format!("--lost-after {lost_after}"))
            .shell("echo in attempt $PACELINE_ATTEMPT; hold");
        let [mut leader, survivor] = job.agents();
        let age = |status: &Value| {
            status["time"].as_object().unwrap().values().filter_map(Value::as_f64).sum::<f64>()
        };
        let seconds = |status: &Value, name: &str| status["time"][name].as_f64().unwrap();
        survivor.status_when(|status| {
            seconds(status, "running_seconds") > if lost_after == "2s" { 1.5 } else { 4.5 }
        });
        leader.signal(SIGKILL);
        leader.ends(137, &[]);
        let lost_at = age(&survivor.status_when(|_| true));
        survivor.status_when(|status| age(status) > lost_at + 2.5);

        let mut leader = job.agent(0);
        leader.wait_for("in attempt 1");
        let first = &leader.status_when(|_| true)["attempts"][0];
        let ended = first["ended_seconds"].as_f64().unwrap();
        assert!(
            first["first_progress_seconds"].is_number() && ended > 0.5 && ended < lost_at + 1.0,
            "{first:#}"
        );
    }
}

#[test]
fn a_follower_gets_the_last_lines_of_any_machine() {
    let job = Job::new(2)
        .options("--max-restarts 0")
        .shell("echo begun; gate end; [ $RANK = 1 ] || hold; echo boom; exit 3");
    let mut agents = job.agents::<2>();
    agents.iter_mut().for_each(|agent| drop(agent.wait_for("begun")));
    let mut followers = agents.each_ref().map(|agent| {
        job.start(
            Command::new(AGENT).args(["logs", "-f", "--rank", "1", "--state-dir"]).arg(agent.state_dir()),
        )
    });
    followers.iter_mut().for_each(|follower| drop(follower.wait_for("begun")));
    job.open("end");
    followers.iter_mut().for_each(|follower| drop(follower.ends(0, &["begun\nboom\n"])));
}

#[test]
fn output_that_nothing_reads_is_not_dropped_in_silence() {
    let job = Job::new(1).shell("seq 12000; touch printed; hold");
    let mut agent = job.wrapped_agent(0, r#"mkfifo unread && exec 3<>unread && exec "$@" >unread"#);
    until("it has printed", || job.path("printed").exists());
    agent.signal(SIGINT);
    agent.ends(130, &["bytes of output are dropped, as nothing has read any for 1s"]);
}
