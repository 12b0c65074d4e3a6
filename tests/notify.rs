//! `--notify`, with a server that stands in for Slack.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::sync::{Arc, Mutex};

use serde_json::Value;

use crate::harness::*;

const SECRET: &str = "s3cr3t-path";

pub struct Hook {
    pub url: String,
    accepted: Arc<Mutex<Vec<Value>>>,
}

impl Hook {
    /// It gives these answers first, and then 200.
    pub fn start(answers: &'static [u16]) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let hook = Self {
            url: format!("http://{}/{SECRET}", listener.local_addr().unwrap()),
            accepted: Arc::default(),
        };
        let accepted = hook.accepted.clone();
        std::thread::spawn(move || {
            for (stream, status) in listener.incoming().zip(answers.iter().chain(std::iter::repeat(&200))) {
                let mut stream = BufReader::new(stream.unwrap());
                let head = Vec::from_iter(
                    (&mut stream).lines().map(Result::unwrap).take_while(|line| !line.is_empty()),
                );
                let mut body = vec![0; words_after(&head.join("\n"), "content-length: ")[0].parse().unwrap()];
                stream.read_exact(&mut body).unwrap();
                accepted
                    .lock()
                    .unwrap()
                    .extend((*status == 200).then(|| serde_json::from_slice::<Value>(&body).unwrap()));
                write!(stream.get_mut(), "HTTP/1.1 {status} -\r\nconnection: close\r\n\r\n").unwrap();
            }
        });
        hook
    }

    pub fn events(&self) -> Vec<String> {
        self.accepted.lock().unwrap().iter().map(|body| body["event"].as_str().unwrap().into()).collect()
    }

    fn job(&self, job: Job) -> Job {
        job.env("PACELINE_NOTIFY", &self.url)
    }
}

#[test]
fn each_event_is_posted_once_through_an_outage_and_a_trainers_words_stay_words() {
    for job in [Job::new(3), Job::new(3).standalone()] {
        let hook = Hook::start(&[503, 429]);
        let job = hook.job(job).options("--max-restarts 1").python(
            "import os, time\nprint(os.environ)\nif os.environ['RANK'] == '1': raise ValueError('<!channel> *a* & b')\ntime.sleep(600)",
        );
        let _coordinator = job.identity(0).contains("--coordinator").then(|| job.coordinator(""));
        for mut agent in job.agents::<3>() {
            assert!(!agent.ends(1, &[]).contains(SECRET));
        }
        assert_eq!(hook.events(), ["restart", "failed"]);
        for body in hook.accepted.lock().unwrap().iter() {
            assert_has(
                body["text"].as_str().unwrap(),
                &["test: ", "rank 1: ValueError: &lt;!channel&gt; *a* &amp; b"],
            );
            assert_eq!(
                (&body["job"], &body["mrkdwn"], &body["cause"]["rank"]),
                (&"test".into(), &false.into(), &1.into())
            );
        }
    }
}

#[test]
fn so_are_a_machine_that_is_set_aside_and_a_cancel() {
    let hook = Hook::start(&[]);
    let job = hook.job(Job::new(1)).options("--spares 2 --set-aside-after 1");
    let job = job.shell("[ $PACELINE_ATTEMPT = 0 ] && gate fail && exit 7; echo up; hold");
    let [mut first, mut second] = [0, 1].map(|machine| job.agent(machine));
    // With no spare at hand, machine 0 would be kept.
    second.wait_for("standing by");
    job.open("fail");
    second.wait_for("] up");
    let _third = job.agent_with(2, "--check false");
    first.wait_for("setting aside machine 2");
    assert!(!first.exec(&["status", "--json"]).unwrap().contains(SECRET));
    second.signal(SIGINT);
    [first, second].iter_mut().for_each(|agent| drop(agent.ends(130, &[])));
    let mut events = hook.events();
    events.sort();
    assert_eq!(events, ["cancelled", "restart", "set_aside", "set_aside"]);
}

#[test]
fn a_server_that_refuses_or_is_silent_harms_no_job_and_the_url_stays_secret() {
    let hook = Hook::start(&[404]);
    let log = hook
        .job(Job::new(1))
        .agent(0)
        .ends(0, &["--notify could not post an event: the server answered 404"]);
    assert!(!log.contains(SECRET) && hook.events().is_empty());

    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let job = Job::new(1).env("PACELINE_NOTIFY", &format!("http://{}", silent.local_addr().unwrap()));
    let job = job.shell("[ $PACELINE_ATTEMPT = 2 ] && echo up && hold; exit 7");
    assert!(!job.agent(0).wait_for("] up").contains("--notify"));

    let wrong = Job::new(1).env("PACELINE_NOTIFY", &format!("hooks.example/{SECRET}"));
    assert!(!wrong.agent(0).ends(2, &["--notify must be"]).contains(SECRET));
}
