//! What the tests share. They wait for conditions, and talk only to loopback and to their own namespaces.

mod browser;
mod build;
mod cgroup;
pub mod gcs;
mod job;
mod mounts;
mod process;
mod slurm;

use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

pub use browser::Browser;
pub use build::Build;
pub use cgroup::Cgroup;
pub use job::Job;
pub use mounts::{Disk, Mounts};
pub use nix::sys::signal::Signal::{self, *};
pub use process::Process;
pub use slurm::Slurm;

pub const AGENT: &str = env!("CARGO_BIN_EXE_paceline-agent");
pub const COORDINATOR: &str = env!("CARGO_BIN_EXE_paceline-coordinator");
pub const PACELINE: &str = env!("CARGO_BIN_EXE_paceline");

/// Far beyond what any step takes, and far short of the hangs that these tests are about.
const PATIENCE: Duration = Duration::from_secs(120);

/// The value of a `Result` whose error says why the test cannot run here.
macro_rules! or_skip {
    ($needed:expr) => {
        match $needed {
            Ok(value) => value,
            Err(why) => return $crate::harness::skip(&why),
        }
    };
}

pub fn skip(why: &str) {
    assert!(std::env::var_os("CI").is_none(), "this test cannot run, and in CI it must: {why}");
    // Not through eprintln!, which the test runner hides.
    let _ =
        writeln!(std::io::stderr(), "SKIPPED {}: {why}", std::thread::current().name().unwrap_or_default());
}

/// Polls until `check` gives a value. Its last error explains a timeout.
#[track_caller]
pub fn eventually<T>(mut check: impl FnMut() -> Result<T, String>) -> T {
    let given =
        std::env::var("PACELINE_TEST_PATIENCE").map(|seconds| Duration::from_secs(seconds.parse().unwrap()));
    let (began, patience) = (Instant::now(), given.unwrap_or(PATIENCE));
    loop {
        match check() {
            Ok(value) => return value,
            Err(why) if began.elapsed() > patience => panic!("timed out: {why}"),
            // A check may start a process, which takes the CPU from what it waits for.
            Err(_) => std::thread::sleep(
                (began.elapsed() / 10).clamp(Duration::from_millis(10), Duration::from_millis(200)),
            ),
        }
    }
}

#[track_caller]
pub fn until(what: &str, mut holds: impl FnMut() -> bool) {
    eventually(|| holds().then_some(()).ok_or_else(|| what.into()));
}

#[track_caller]
pub fn assert_has(text: &str, expected: &[&str]) {
    for words in expected {
        assert!(text.contains(words), "{words:?} is not in:\n{text}");
    }
}

/// The rest of the word that follows `marker` in each line that has it.
pub fn words_after<'a>(text: &'a str, marker: &str) -> Vec<&'a str> {
    text.lines().filter_map(|line| line.split_once(marker)?.1.split_whitespace().next()).collect()
}

pub fn repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap().join(path)
}

/// The `bin` folder of an environment of scripts/python-env.sh.
pub fn python_env(name: &str) -> Result<PathBuf, String> {
    let environment = repository("target/python").join(name);
    let is_whole = environment.join(".recipe").exists();
    is_whole.then(|| environment.join("bin")).ok_or(format!("run `scripts/python-env.sh {name}` first"))
}

pub fn tool(name: &str) -> Result<PathBuf, String> {
    let path = format!("{}:/usr/sbin:/sbin", std::env::var("PATH").unwrap());
    std::env::split_paths(&path)
        .map(|folder| folder.join(name))
        .find(|file| file.exists())
        .ok_or(format!("{name} is not installed"))
}

pub fn send(pid: u32, signal: Signal) {
    nix::sys::signal::kill(nix::unistd::Pid::from_raw(pid as i32), signal).unwrap();
}

pub fn is_running(pid: &str) -> bool {
    std::fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

/// The status code and the body.
pub fn http(address: &str, method: &str, path: &str) -> (u16, String) {
    http_with(address, method, path, "")
}

pub fn http_with(address: &str, method: &str, path: &str, headers: &str) -> (u16, String) {
    let mut stream = TcpStream::connect(address).unwrap();
    write!(stream, "{method} {path} HTTP/1.0\r\n{headers}\r\n").unwrap();
    let mut reply = String::new();
    stream.read_to_string(&mut reply).unwrap();
    let (head, body) = reply.split_once("\r\n\r\n").unwrap();
    (head.split(' ').nth(1).unwrap().parse().unwrap(), body.into())
}

pub fn block_on<T>(work: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(work)
}

/// Other projects' files, which may not be kept here.
pub fn outside_files(name: &str) -> Option<PathBuf> {
    let root = std::env::var_os("PACELINE_TEST_OUTSIDE_FILES").map_or(repository("../shared"), PathBuf::from);
    root.join(name)
        .canonicalize()
        .map_err(|_| skip(&format!("there is no {}", root.join(name).display())))
        .ok()
}

pub fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().unwrap())
}

#[track_caller]
pub fn guide_command(guide: &str, beginning: &str) -> String {
    command_in(&format!("docs/guides/{guide}.md"), beginning)
}

/// The one block of a page that begins so.
#[track_caller]
pub fn command_in(page: &str, beginning: &str) -> String {
    let text = std::fs::read_to_string(repository(page)).unwrap();
    let blocks =
        text.split("```").skip(1).step_by(2).filter_map(|block| Some(block.split_once('\n')?.1.trim()));
    let found = Vec::from_iter(blocks.filter(|block| block.starts_with(beginning)));
    assert_eq!(found.len(), 1, "{page} has that many blocks that begin with {beginning:?}");
    found[0].into()
}
