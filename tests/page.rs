//! The coordinator's page, in Chromium.

use serde_json::json;

use crate::harness::*;
use crate::shared_history::{run, start};

const MARKUP: &str = "<img src=x onerror=\"window.taken=1\"><script>window.taken=1</script>";

/// Each attempt begins again at step 1, and only rank 0 prints its steps.
const TRAIN: &str = r#"
import os, pathlib, sys, time

def train_until(gate):
    for step in range(1, 9000):
        if pathlib.Path(gate).exists():
            return
        print(f"step {step}/9000" if rank == "0" else os.environ["MARKUP"])
        time.sleep(0.1)

def read_shard():
    time.sleep(600)

attempt, rank = os.environ["PACELINE_ATTEMPT"], os.environ["RANK"]
if attempt == "0":
    train_until("fail" if rank == "1" else "never")
    raise ValueError(os.environ["MARKUP"] + " long" * 2000)
train_until("hang" if attempt == "1" else "end")
if attempt == "1":
    read_shard() if rank == "2" else time.sleep(600)
"#;

#[track_caller]
fn assert_legible(browser: &mut Browser) {
    for (width, scheme) in [(390, "light"), (390, "dark"), (1280, "dark"), (1280, "light")] {
        browser.resize(width);
        browser.call(
            "Emulation.setEmulatedMedia",
            json!({"features": [{"name": "prefers-color-scheme", "value": scheme}]}),
        );
        assert_eq!(
            browser.evaluate(include_str!("programs/legibility.js")),
            json!([]),
            "{width} px, {scheme}"
        );
    }
}

/// By its pid outside the machine's namespace.
fn trainer_of(agent: &Process) -> u32 {
    let child = |pid: &u32| {
        std::fs::read_to_string(format!("/proc/{pid}/task/{pid}/children"))
            .ok()?
            .split(' ')
            .next()?
            .parse()
            .ok()
    };
    std::iter::successors(Some(agent.pid()), child).last().unwrap()
}

fn in_view(selector: &str) -> String {
    format!(
        "{{ const box = document.querySelector('{selector}').getBoundingClientRect(); box.height > 0 && box.top >= 0 && box.bottom <= innerHeight }}"
    )
}

#[test]
#[ignore = "needs Chromium and namespaces: run `make test`"]
fn a_leaders_page_follows_its_job_through_a_failure_and_a_hang_to_its_end() {
    let job = or_skip!(Job::isolated(3))
        .options(r"--http :8080 --hang-timeout 6s --progress-pattern 'step (?<step>\d+)/(?<total>\d+)'")
        .env("MARKUP", MARKUP)
        .env("PACELINE_TOKEN", "sésame ☃")
        .python(TRAIN);
    let mut browser = or_skip!(Browser::start(&job));
    let (mut leader, page) = (job.agent(0), format!("http://{}:8080/", job.address(0)));
    leader.http_address();
    browser.open(&page);
    browser.wait_for(&["for machines 1 and 2", "2 missing"]);
    let _others = [1, 2].map(|machine| job.agent(machine));
    browser.wait_for(&["Attempt 0 running", "of 9000", " each", "m "]);

    job.open("fail");
    let locked = browser.wait_for(&["Attempt 1 running", "machine 1: exception", "need the job's token"]);
    assert!(!locked.contains("ValueError"), "{locked}");
    browser.submit("#token", "wrong ☃");
    assert!(!browser.wait_for(&["That token does not open this job"]).contains("does not answer"));
    browser.submit("#token", "sésame ☃");
    browser.wait_for(&[&format!("machine 1, trainer rank 1: ValueError: {MARKUP}"), "Traceback"]);
    browser.click("#grid a:nth-child(3)");
    browser.wait_for(&["Machine 2: running", &format!("ago: {MARKUP}"), "redoing steps"]);

    job.open("hang");
    browser.wait_for(&[
        "Attempt 2 running",
        "trainer rank 2 (machine 2):",
        "in read_shard",
        "trainer ranks 0 and 1 (machines 0 and 1):",
        "in <module>\n    raise ValueError",
        "pause",
    ]);
    let facts = "[window.taken ?? 0, document.images.length, document.scripts.length, document.querySelectorAll('#timeline .recovering').length]";
    assert_eq!(browser.evaluate(facts), json!([0, 0, 1, 2]));
    let drawn_through_the_hang = "{ const hang = document.querySelector('#steps .pause:is(rect)').getBBox(), middle = hang.x + hang.width / 2;
        [...document.querySelectorAll('.pace')].map((it) => it.getBBox()).map((it) => it.x < middle && middle < it.x + it.width) }";
    let drawn = browser.evaluate(drawn_through_the_hang);
    assert!(drawn[0] == false && !drawn.as_array().unwrap().contains(&json!(true)), "{drawn}");
    assert_legible(&mut browser);
    assert_eq!(
        browser.requests.iter().find(|url| !url.starts_with(&page) && !url.starts_with("data:")),
        None
    );

    job.open("end");
    leader.ends(0, &[]);
    browser.wait_for(&["Succeeded after", "The job has ended", "in read_shard"]);
}

#[test]
#[ignore = "needs Chromium and namespaces: run `make test`"]
fn a_leader_that_is_told_to_stop_says_so_on_its_page() {
    let job = or_skip!(Job::isolated(1)).options("--http :8080").shell("hold");
    let mut browser = or_skip!(Browser::start(&job));
    let mut leader = job.agent(0);
    leader.http_address();
    browser.open(&format!("http://{}:8080/", job.address(0)));
    browser.wait_for(&["Attempt 0 running"]);
    browser.wait_for_refresh();
    leader.signal(SIGTERM);
    browser.wait_for(&["Stopped after", "machine 0: preempted", "The job has ended"]);
}

#[test]
#[ignore = "needs Chromium and namespaces: run `make test`"]
fn any_machine_of_one_or_of_ten_thousand_is_reached_by_link_mouse_and_keyboard() {
    let job = or_skip!(Job::isolated(1)).standalone().env("PACELINE_TOKEN", "key").shell("echo up; hold");
    let mut browser = or_skip!(Browser::start(&job));
    let mut coordinator =
        job.start(job.on_host(100, COORDINATOR).args(["--listen", &job.meeting(), "--http", ":8080"]));
    let last_of = |name, size: u32| {
        let identity = format!(
            "--job {name} --machines {size} --machine-id {} --coordinator {}",
            size - 1,
            job.meeting()
        );
        job.start(&mut job.bare_agent(0, None, &identity))
    };
    let page = format!("http://{}:8080/", job.address(100));
    coordinator.wait_for("HTTP on");
    browser.open(&page);
    browser.submit("#token", "key");
    browser.wait_for(&["Forget 1 token"]);

    for (name, size, width) in [("one", 1, 390), ("large", 10_000, 390), ("huge", 10_000, 1280)] {
        let (link, last) =
            (format!("{page}#job={name}&machine={}", size - 1), format!("Machine {}: r", size - 1));
        browser.resize(width);
        // The link is followed once before its job is there, and once after.
        browser.open(&link);
        browser.wait_for(&[&format!("There is no job named {name}")]);
        let _agent = last_of(name, size);
        browser.wait_for(&[&last]);
        browser.wait_until(&in_view("#machine"));
        browser.open("about:blank");
        browser.open(&link);
        browser.wait_for(&[&last]);
        browser.wait_until(&in_view("#machine"));
        browser.open(&format!("{page}#job={name}&machine=first"));
        assert!(!browser.wait_for(&["The job has no machine \"first\""]).contains("does not answer"));

        browser.click("#grid a");
        browser.wait_for(&["Machine 0: "]);
        browser.wait_until(&in_view("#machine"));
        browser.click("#sentence");
        let stops = (1..20).find(|_| {
            (browser.press("Tab"), browser.evaluate("!!document.activeElement.closest('#grid')") == true).1
        });
        assert!(stops.is_some());
        ["End", "ArrowLeft", "ArrowRight"].into_iter().for_each(|key| browser.press(key));
        browser.wait_for_refresh();
        browser.press("Enter");
        browser.wait_for(&[&last]);
        assert_eq!(browser.evaluate("document.querySelectorAll('#grid [tabindex=\"0\"]').length"), 1);
        if size > 1 {
            browser.submit("[name=machine]", "4321");
            browser.wait_for(&["Machine 4321: missing"]);
        }
        assert_legible(&mut browser);
    }

    let _agent = last_of("last", 1);
    browser.resize(390);
    browser.open(&format!("{page}#job=last&machine=0"));
    browser.wait_for(&["Attempt 0 running"]);
    let tone = "getComputedStyle(document.querySelector('#sentence')).borderLeftColor";
    let green = browser.evaluate(tone);
    coordinator.signal(SIGKILL);
    browser.wait_for(&["The coordinator does not answer", "Last known: Attempt 0 running"]);
    assert_eq!(
        browser.evaluate("document.body.style.minHeight = '3000px'; scrollTo(0, 2000); scrollY > 1000"),
        true
    );
    browser.wait_until(&in_view("#notice"));
    assert_ne!(browser.evaluate(tone), green);
}

#[test]
#[ignore = "needs Chromium and namespaces: run `make test`"]
fn a_shared_coordinator_lists_trouble_first_and_only_what_the_tokens_open() {
    let script = "case $PACELINE_NODE in $FAILS_ON) echo last words; exit 7;; slow) echo up; hold;; esac";
    let job = or_skip!(Job::isolated(1))
        .standalone()
        .env("PACELINE_TOKEN", "key")
        .options("--max-restarts 0 --lost-after 3s")
        .shell(script);
    let mut browser = or_skip!(Browser::start(&job));
    let listen = ["--listen", &job.meeting(), "--http", ":8080", "--history", "history.db"];
    let mut coordinator = job.start(job.on_host(100, COORDINATOR).args(listen));
    run(&job, "red/yesterday", &["bad"], "bad");
    // The next one knows that job only from the file.
    coordinator.signal(SIGTERM);
    coordinator.ends(0, &[]);
    let _coordinator = job.start(job.on_host(100, COORDINATOR).args(listen));
    let agents =
        [(0, "red/a"), (1, "red/b"), (2, "red/c"), (3, "blue/d"), (4, "green/e")].map(|(host, name)| {
            let identity = format!("--job {name} --coordinator {}", job.meeting());
            let mut agent = job.start(job.bare_agent(host, None, &identity).env("PACELINE_NODE", "slow"));
            agent.wait_for("] up");
            agent
        });
    let derived = |words: [&str; 2]| job.start(job.on_host(101, COORDINATOR).args(words)).ends(0, &[]);

    browser.open(&format!("http://{}:8080/", job.address(100)));
    browser.wait_for(&["0 jobs", "Only the jobs that your tokens open"]);
    browser.submit("#token", "wrong");
    browser.wait_for(&["That token opens no job here"]);
    browser.submit("#token", derived(["namespace-key", "red"]).trim());
    assert!(!browser.wait_for(&["4 jobs", "red/a", "red/yesterday"]).contains("blue"));
    browser.submit("#token", derived(["token", "blue/d"]).trim());
    assert!(!browser.wait_for(&["5 jobs", "red/a", "blue/d"]).contains("green"));

    // The focus is in a row that is about to move, and the selection in a text that changes.
    let link = |name| format!("a[href='#job=red%2F{name}']");
    browser.evaluate(&format!("window.kept = document.querySelector(\"{}\"); kept.focus()", link("c")));
    browser.evaluate(&format!("getSelection().setBaseAndExtent(...[0, 7].flatMap((at) => [document.querySelector(\"tr:has({}) td:last-child div\").firstChild, at]))", link("a")));
    agents[1].signal(SIGKILL);
    browser.wait_for(&["Vanished after"]);
    let trainer = trainer_of(&agents[2]);
    send(trainer, SIGSTOP);
    browser.wait_for(&["machine 0: trainer rank 0 is stopped (node slow)", "3 with trouble"]);
    let rows = "[...document.querySelectorAll('tbody tr')].map((row) => `${row.querySelector('a').text} ${row.className}`)";
    assert_eq!(
        browser.evaluate(rows),
        json!(["red/c bad", "red/b bad", "red/yesterday bad", "blue/d good", "red/a good"])
    );
    assert_eq!(
        browser.evaluate("[document.activeElement === kept, String(getSelection())]"),
        json!([true, "Attempt"])
    );
    assert_legible(&mut browser);

    browser.press_on(&link("a"), 1, |browser| {
        send(trainer, SIGCONT);
        (0..3).for_each(|_| browser.wait_for_refresh());
    });
    browser.wait_for(&["Job red/a", "Attempt 0 running"]);
    browser.click("#facts a");
    browser.wait_for(&["1 run of red/a", "Running"]);
    browser.click("nav a[href*=history]");
    browser.wait_for(&["2 finished runs"]);
    assert_legible(&mut browser);
    browser.submit("[name=job]", "yesterday");
    browser.wait_for(&["1 run of yesterday"]);
    browser.click("tbody a");
    browser.wait_for(&["Failed with exit code 7", "(node bad)", "last words"]);
    assert_legible(&mut browser);
    browser.click("nav a[href*=nodes]");
    browser.wait_for(&["2 nodes with trouble", "only one job had trouble here"]);
    assert_legible(&mut browser);
    browser.evaluate("location.hash = 'job=green/e'");
    browser.wait_for(&["There is no job named green/e"]);
    browser.evaluate("location.href = '/jobs'");
    browser.wait_for(&["There is no such page"]);
}

#[test]
fn with_a_token_set_nothing_that_a_job_wrote_is_served_without_it() {
    let script = "echo private words; [ $PACELINE_ATTEMPT = 0 ] && exit 7; hold";
    let job = Job::new(1).standalone().env("PACELINE_TOKEN", "key").options("--lost-after 2s").shell(script);
    let (_coordinator, address) = job.coordinator("");
    let mut ended = start(&job, "ended", &["private"], "").remove(0);
    ended.wait_for_times("] private words", 2);
    ended.signal(SIGINT);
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
    let lists =
        ["/page.json", "/page.json?view=history", "/page.json?view=nodes", "/history.json", "/nodes.json"];
    lists.iter().for_each(|path| until(path, || get(path, "key").contains("ended")));
    for token in ["", &*other] {
        for path in lists.iter().chain(&["/", "/metrics", "/status.json?job=test"]) {
            let body = get(path, token);
            assert!(
                body.len() > 20 && ["private", "code 7", "ended"].iter().all(|it| !body.contains(it)),
                "{body}"
            );
        }
        for path in ["/page.json?machine=0&job=", "/status.json?job=", "/history.json?name="] {
            let answers = ["test", "ended", "absent"].map(|name| get(&format!("{path}{name}"), token));
            assert!(answers.iter().all(|it| *it == answers[2]), "{answers:?}");
        }
    }
}
