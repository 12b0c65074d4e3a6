//! The coordinator's page.

use serde_json::json;

use crate::harness::*;

const MARKUP: &str = "<img src=x onerror=\"window.taken=1\"><script>window.taken=1</script>";

const TRAIN: &str = r#"
import os, pathlib, sys, time

def wait(gate):
    while not pathlib.Path(gate).exists():
        print(os.environ["MARKUP"])
        time.sleep(0.2)

def read_shard():
    time.sleep(600)

attempt, rank = os.environ["PACELINE_ATTEMPT"], os.environ["RANK"]
if attempt == "0":
    wait("fail" if rank == "1" else "never")
    raise ValueError(os.environ["MARKUP"])
wait("hang" if attempt == "1" else "never")
read_shard() if rank == "2" else time.sleep(600)
"#;

fn unlock(token: &str) -> String {
    format!("document.querySelector('input').value = '{token}'; document.querySelector('button').click()")
}

#[test]
#[ignore = "needs Chromium and namespaces: run `make test`"]
fn the_page_follows_a_job_through_a_failure_and_a_hang_and_shows_markup_as_text() {
    let job = or_skip!(Job::isolated(3))
        .options("--http :8080 --hang-timeout 4s")
        .env("MARKUP", MARKUP)
        .env("PACELINE_TOKEN", "sésame")
        .python(TRAIN);
    let mut browser = or_skip!(Browser::start(&job));
    let (mut leader, page) = (job.agent(0), format!("http://{}:8080/", job.address(0)));
    leader.http_address();
    browser.open(&page);
    browser.wait_for(&["for machines 1 and 2", "2 missing"]);
    let _others = [1, 2].map(|machine| job.agent(machine));
    browser.wait_for(&["Attempt 0 running", "last progress"]);

    job.open("fail");
    let locked = browser.wait_for(&["Attempt 1 running", "machine 1: exception", "need the job's token"]);
    assert!(!locked.contains("ValueError"), "{locked}");
    browser.evaluate(&unlock("wrong"));
    browser.wait_for(&["That token does not open this job"]);
    browser.evaluate(&unlock("sésame"));
    browser.wait_for(&[&format!("machine 1, trainer rank 1: ValueError: {MARKUP}"), "Traceback"]);
    browser.evaluate("document.querySelectorAll('#grid a')[2].click()");
    browser.wait_for(&["Machine 2: running", &format!("ago: {MARKUP}")]);

    job.open("hang");
    browser.wait_for(&[
        "Attempt 2 running",
        "trainer rank 2 (machine 2):",
        "in read_shard",
        "trainer ranks 0 and 1 (machines 0 and 1):",
    ]);
    let facts = "[window.taken ?? 0, document.images.length, document.scripts.length, document.querySelectorAll('#timeline .recovering').length]";
    assert_eq!(browser.evaluate(facts), json!([0, 0, 1, 2]));
    assert_eq!(browser.evaluate("getComputedStyle(document.querySelector('#grid')).display"), "grid");
    assert_eq!(
        browser.requests.iter().find(|url| !url.starts_with(&page) && !url.starts_with("data:")),
        None
    );

    leader.signal(SIGKILL);
    browser.wait_for(&["The coordinator does not answer", "in read_shard"]);
}

#[test]
fn with_a_token_set_nothing_that_a_job_wrote_is_served_without_it() {
    let script = "echo private words; [ $PACELINE_ATTEMPT = 0 ] && exit 7; hold";
    let job = Job::new(1).standalone().env("PACELINE_TOKEN", "key").options("--lost-after 2s").shell(script);
    let (_coordinator, address) = job.coordinator("");
    let _agent = job.agent(0);
    let get = |path: &str, token: &str| {
        http_with(&address, "GET", path, &format!("Authorization: Bearer {token}\r\n")).1
    };
    let token_of =
        |name| job.start(job.on_host(100, COORDINATOR).args(["token", name])).ends(0, &[]).trim().to_owned();
    let (own, other) = (token_of("test"), token_of("other"));
    until("the output is there", || {
        get("/page.json?job=test&machine=0", &own).contains("ago: private words")
    });
    assert_has(&get("/page.json", "key"), &["exited with code 7"]);
    for token in ["", &*other] {
        for path in ["/", "/metrics"] {
            let body = get(path, token);
            assert!(body.len() > 100 && !body.contains("private") && !body.contains("code 7"), "{body}");
        }
        for path in ["/page.json", "/page.json?job=test&machine=0", "/page.json?job=absent&machine=0"] {
            assert_eq!(get(path, token), r#"{"jobs":[],"job":null,"has_token":true,"hides_jobs":true}"#);
        }
    }
}

#[test]
#[ignore = "needs Chromium and namespaces: run `make test`"]
fn a_shared_coordinator_shows_only_the_jobs_that_a_token_opens() {
    let job = or_skip!(Job::isolated(1)).standalone().env("PACELINE_TOKEN", "key").shell("echo up; hold");
    let mut browser = or_skip!(Browser::start(&job));
    let listen = ["--listen", &job.meeting(), "--http", ":8080"];
    let _coordinator = job.start(job.on_host(100, COORDINATOR).args(listen));
    let _agents = [(0, "red/one"), (1, "red/two"), (2, "blue/three")].map(|(host, name)| {
        let mut agent = job.start(&mut job.bare_agent(host, None, &job.identity(0).replace("test", name)));
        agent.wait_for("] up");
        agent
    });
    let key = job.start(job.on_host(101, COORDINATOR).args(["namespace-key", "red"])).ends(0, &[]);

    browser.open(&format!("http://{}:8080/", job.address(100)));
    browser.wait_for(&["0 jobs", "Only the jobs that your token opens"]);
    browser.evaluate(&unlock("wrong"));
    browser.wait_for(&["That token opens no job here"]);
    browser.evaluate(&unlock(key.trim()));
    assert!(!browser.wait_for(&["2 jobs", "red/one", "red/two"]).contains("blue"));
    browser.evaluate("location.hash = 'job=blue/three'");
    browser.wait_for(&["There is no job named blue/three"]);
}
