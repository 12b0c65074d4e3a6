//! Headless Chromium, driven by its DevTools protocol over a pair of pipes.

use std::io::{BufRead, BufReader, Write};
use std::process::{ChildStdin, ChildStdout, Stdio};

use serde_json::{Value, json};

use super::{Job, Process, eventually, tool};

const FLAGS: &str = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking \
                     --disable-component-update --disable-sync --user-data-dir=browser --remote-debugging-pipe";

pub struct Browser {
    commands: ChildStdin,
    replies: BufReader<ChildStdout>,
    session: Option<Value>,
    sent: u32,
    /// Every URL that the page has asked for.
    pub requests: Vec<String>,
    _process: Process,
}

impl Browser {
    /// On a host of the job's own network, from which there is no way out.
    pub fn start(job: &Job) -> Result<Self, String> {
        // As root it starts only without its sandbox, and the namespace makes it root.
        let script =
            format!("exec \"$0\" {FLAGS} $([ $(id -u) = 0 ] && echo --no-sandbox) 3<&0 4>&1 &> browser.log");
        let mut command = job.on_host(102, "bash");
        let folder = job.folder_for(command.args(["-c", &script]).arg(tool("chromium")?));
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let (commands, replies) = (child.stdin.take().unwrap(), BufReader::new(child.stdout.take().unwrap()));
        let mut browser = Self {
            commands,
            replies,
            session: None,
            sent: 0,
            requests: Vec::new(),
            _process: Process::adopt(child, folder),
        };
        let target = browser.call("Target.createTarget", json!({"url": "about:blank"}))["targetId"].take();
        browser.session = Some(
            browser.call("Target.attachToTarget", json!({"targetId": target, "flatten": true}))["sessionId"]
                .take(),
        );
        browser.call("Network.enable", json!({}));
        Ok(browser)
    }

    fn call(&mut self, method: &str, parameters: Value) -> Value {
        self.sent += 1;
        let mut call = json!({"id": self.sent, "method": method, "params": parameters});
        self.session.iter().for_each(|session| call["sessionId"] = session.clone());
        write!(self.commands, "{call}\0").unwrap();
        loop {
            let mut message = Vec::new();
            self.replies.read_until(0, &mut message).unwrap();
            let mut message: Value =
                serde_json::from_slice(message.strip_suffix(&[0]).expect("the browser has gone")).unwrap();
            if message["method"] == "Network.requestWillBeSent" {
                self.requests.push(message["params"]["request"]["url"].as_str().unwrap().into());
            } else if message["id"] == self.sent {
                return message["result"].take();
            }
        }
    }

    pub fn open(&mut self, url: &str) {
        self.call("Page.navigate", json!({"url": url}));
    }

    pub fn evaluate(&mut self, script: &str) -> Value {
        self.call("Runtime.evaluate", json!({"expression": script, "returnByValue": true}))["result"]["value"]
            .take()
    }

    /// Waits until the page visibly says all of these, and gives its text.
    #[track_caller]
    pub fn wait_for(&mut self, words: &[&str]) -> String {
        eventually(|| {
            let text = self.evaluate("document.body.innerText").as_str().unwrap_or_default().to_owned();
            if words.iter().all(|words| text.contains(words)) {
                Ok(text)
            } else {
                Err(format!("{words:?} is not in:\n{text}"))
            }
        })
    }
}
