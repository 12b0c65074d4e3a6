//! Headless Chromium, driven by its DevTools protocol over a pair of pipes. Its clicks and keys are real input.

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
        browser.call("Runtime.enable", json!({}));
        browser.resize(1280);
        Ok(browser)
    }

    pub fn call(&mut self, method: &str, parameters: Value) -> Value {
        self.sent += 1;
        let mut call = json!({"id": self.sent, "method": method, "params": parameters});
        self.session.iter().for_each(|session| call["sessionId"] = session.clone());
        write!(self.commands, "{call}\0").unwrap();
        loop {
            let mut message = Vec::new();
            self.replies.read_until(0, &mut message).unwrap();
            let mut message: Value =
                serde_json::from_slice(message.strip_suffix(&[0]).expect("the browser has gone")).unwrap();
            assert!(message["method"] != "Runtime.exceptionThrown", "the page has thrown: {message:#}");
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

    pub fn resize(&mut self, width: u32) {
        let screen = json!({"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": false});
        self.call("Emulation.setDeviceMetricsOverride", screen);
    }

    pub fn evaluate(&mut self, script: &str) -> Value {
        self.call("Runtime.evaluate", json!({"expression": script, "returnByValue": true}))["result"]["value"]
            .take()
    }

    #[track_caller]
    pub fn wait_until(&mut self, script: &str) {
        eventually(|| match self.evaluate(script) {
            Value::Bool(true) => Ok(()),
            other => Err(format!("{script} is {other} in:\n{}", self.text())),
        });
    }

    fn text(&mut self) -> String {
        self.evaluate("document.body.innerText").as_str().unwrap_or_default().into()
    }

    /// Waits until the page visibly says all of these, and gives its text.
    #[track_caller]
    pub fn wait_for(&mut self, words: &[&str]) -> String {
        eventually(|| match self.text() {
            text if words.iter().all(|words| text.contains(words)) => Ok(text),
            text => Err(format!("{words:?} is not in:\n{text}")),
        })
    }

    /// Waits until the page has had a new answer, and has asked again.
    pub fn wait_for_refresh(&mut self) {
        self.evaluate("0");
        let asked = self.requests.len();
        eventually(|| {
            (self.evaluate("0"), self.requests.len() > asked).1.then_some(()).ok_or("it asks no more".into())
        });
    }

    /// Scrolls to the element, and presses the mouse button near its beginning for as long as `meanwhile` takes.
    #[track_caller]
    pub fn press_on(&mut self, selector: &str, clicks: u32, meanwhile: impl FnOnce(&mut Self)) {
        let find = format!(
            "{{ const it = document.querySelector({}); it.scrollIntoView({{block: 'center'}});
                const box = it.getClientRects()[0]; [box.x + Math.min(box.width / 2, 30), box.y + Math.min(box.height / 2, 12)] }}",
            json!(selector)
        );
        let point = eventually(|| {
            Some(self.evaluate(&find)).filter(Value::is_array).ok_or(format!("there is no {selector}"))
        });
        let event = |kind| json!({"type": kind, "x": point[0], "y": point[1], "button": "left", "clickCount": clicks});
        self.call("Input.dispatchMouseEvent", event("mousePressed"));
        meanwhile(self);
        self.call("Input.dispatchMouseEvent", event("mouseReleased"));
    }

    #[track_caller]
    pub fn click(&mut self, selector: &str) {
        self.press_on(selector, 1, |_| {});
    }

    pub fn press(&mut self, key: &str) {
        let codes = [("Tab", 9), ("Enter", 13), ("End", 35), ("ArrowLeft", 37), ("ArrowRight", 39)];
        let (_, code) = codes.into_iter().find(|(name, _)| *name == key).unwrap();
        let text = if key == "Enter" { "\r" } else { "" };
        for kind in ["keyDown", "keyUp"] {
            self.call(
                "Input.dispatchKeyEvent",
                json!({"type": kind, "key": key, "windowsVirtualKeyCode": code, "text": text}),
            );
        }
    }

    /// Types into a field, and sends its form.
    #[track_caller]
    pub fn submit(&mut self, selector: &str, text: &str) {
        self.press_on(selector, 3, |_| {});
        self.call("Input.insertText", json!({"text": text}));
        self.press("Enter");
    }
}
