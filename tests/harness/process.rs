//! A program that a test started, with its output in a file.

use std::fs::{self, File};
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use serde_json::Value;

use super::{AGENT, SIGCONT, SIGINT, Signal, assert_has, eventually, send, words_after};

pub struct Process {
    child: Child,
    /// Has the log, and an agent's state folder and termination log.
    pub folder: PathBuf,
    /// The program that [`Self::exec`] runs.
    pub agent: PathBuf,
}

impl Process {
    pub fn start(command: &mut Command, folder: PathBuf) -> Self {
        let log = File::create(folder.join("log")).unwrap();
        Self::adopt(
            command.stdin(Stdio::null()).stdout(log.try_clone().unwrap()).stderr(log).spawn().unwrap(),
            folder,
        )
    }

    pub fn adopt(child: Child, folder: PathBuf) -> Self {
        Self { child, folder, agent: AGENT.into() }
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn signal(&self, signal: Signal) {
        send(self.pid(), signal);
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.folder.join("log")).unwrap_or_default()).into()
    }

    pub fn termination_log(&self) -> String {
        fs::read_to_string(self.folder.join("termination-log")).unwrap()
    }

    #[track_caller]
    pub fn wait_for(&mut self, words: &str) -> String {
        self.wait_for_times(words, 1)
    }

    #[track_caller]
    pub fn wait_for_times(&mut self, words: &str, times: usize) -> String {
        eventually(|| {
            let (has_exited, log) = (self.has_exited(), self.log());
            if log.matches(words).count() >= times {
                return Ok(log);
            }
            assert!(!has_exited, "it exited without saying {words:?}:\n{log}");
            Err(format!("{words:?} is not in:\n{log}"))
        })
    }

    #[track_caller]
    pub fn http_address(&mut self) -> String {
        words_after(&self.wait_for("serving HTTP on"), "serving HTTP on ")[0].to_owned()
    }

    pub fn state_dir(&self) -> PathBuf {
        fs::read_dir(&self.folder)
            .unwrap()
            .map(|entry| entry.unwrap().path())
            .find(|path| path.is_dir())
            .unwrap()
    }

    pub fn has_exited(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    /// Waits for the exit. A signal's code is as a shell gives it.
    #[track_caller]
    pub fn exit_code(&mut self) -> i32 {
        let status = eventually(|| {
            self.child.try_wait().unwrap().ok_or_else(|| format!("still running:\n{}", self.log()))
        });
        status.code().or(status.signal().map(|signal| 128 + signal)).unwrap()
    }

    /// Waits for the exit, checks its code and the log, and gives the log.
    #[track_caller]
    pub fn ends(&mut self, code: i32, saying: &[&str]) -> String {
        let (actual, log) = (self.exit_code(), self.log());
        assert_eq!(actual, code, "{log}");
        assert_has(&log, saying);
        log
    }

    /// Runs `agent ARGUMENTS` beside this agent, as `kubectl exec` would, and gives its output.
    pub fn exec(&self, arguments: &[&str]) -> Result<String, String> {
        // The command would go on to /tmp, and find an agent that is no part of the tests.
        let mut folders = fs::read_dir(&self.folder).unwrap().map(|entry| entry.unwrap().path());
        if !folders.any(|it| it.join("agent.sock").exists() || it.join("state/agent.sock").exists()) {
            return Err(format!("the agent has no socket:\n{}", self.log()));
        }
        let output = Command::new(&self.agent)
            .args(arguments)
            .env_clear()
            .env("TMPDIR", &self.folder)
            .output()
            .unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
    }

    #[track_caller]
    pub fn status_when(&self, holds: impl Fn(&Value) -> bool) -> Value {
        eventually(|| {
            let status: Value = serde_json::from_str(&self.exec(&["status", "--json"])?).unwrap();
            if holds(&status) { Ok(status) } else { Err(format!("{status:#}\n{}", self.log())) }
        })
    }

    /// The pid of a running process anywhere in the job.
    #[track_caller]
    pub fn pid_of(&self, role: &str, rank: u32) -> u32 {
        let find = |status: &Value| {
            let mut processes = status["machines"]
                .as_array()?
                .iter()
                .filter_map(|machine| machine["processes"].as_array())
                .flatten();
            processes.find(|process| {
                process["role"] == role && process["rank"] == rank && process["state"] == "running"
            })?["pid"]
                .as_u64()
        };
        find(&self.status_when(|status| find(status).is_some())).unwrap() as u32
    }
}

impl Drop for Process {
    /// A second SIGINT has an agent kill its descendants at once, which SIGKILL would not.
    fn drop(&mut self) {
        for _ in 0..250 {
            if self.has_exited() {
                return;
            }
            self.signal(SIGCONT);
            self.signal(SIGINT);
            std::thread::sleep(Duration::from_millis(20));
        }
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
