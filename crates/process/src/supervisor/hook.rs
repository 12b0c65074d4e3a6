//! The agent's end of the Python hook.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;

use nix::sys::stat::Mode;
use paceline_plan::settings::Env;
use tokio::net::unix::pipe;

use crate::sys::STACK_SIGNAL;

const SOURCES: [(&str, &str); 2] = [
    ("python/sitecustomize.py", include_str!("../../python/sitecustomize.py")),
    ("python/_paceline_warm.py", include_str!("../../python/_paceline_warm.py")),
];
/// The hook writes no more at once.
const MESSAGE_BYTES: usize = 4096;

#[derive(Debug, PartialEq, Eq)]
pub(super) struct Message {
    /// Which of our children the sender descends from.
    pub tag: u64,
    pub pid: u32,
    pub news: News,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum News {
    Outermost,
    /// A worker of a launcher that the command started, with its rank.
    Nested(Option<u32>),
    Raised {
        summary: String,
        traceback: String,
    },
    Parked,
    /// Why an interpreter that was to be warm will not do.
    Cold(String),
}

pub(super) struct Hook {
    events: pipe::Receiver,
    /// Of that pipe.
    pub inode: u64,
    unfinished: Vec<u8>,
}

/// Writes the hook's files, unless they are there with the pipe of that `inode`: a set-up that ends in
/// `rm -rf /tmp/*` takes them with it. Gives any new pipe, with its inode.
pub(super) fn install(folder: &Path, inode: Option<u64>) -> io::Result<Option<(File, u64)>> {
    let path = folder.join("events");
    let has_pipe = path.metadata().is_ok_and(|pipe| Some(pipe.ino()) == inode);
    if has_pipe && SOURCES.iter().all(|(name, _)| folder.join(name).exists()) {
        return Ok(None);
    }
    fs::create_dir_all(folder.join("python"))?;
    SOURCES.iter().try_for_each(|(name, source)| fs::write(folder.join(name), source))?;
    let _ = fs::remove_file(&path);
    nix::unistd::mkfifo(&path, Mode::S_IRUSR | Mode::S_IWUSR)?;
    // Held open for writing too, so that it never reads as ended.
    let pipe = File::options().read(true).write(true).custom_flags(libc::O_NONBLOCK).open(path)?;
    let inode = pipe.metadata()?.ino();
    Ok(Some((pipe, inode)))
}

pub(super) fn add_to(env: &mut Env, folder: &Path, tag: u64) {
    let mut path = OsString::from(folder.join("python"));
    if let Some(own) = env.raw("PYTHONPATH").filter(|own| !own.is_empty()) {
        path.push(":");
        path.push(own);
    }
    env.set("PYTHONPATH", path);
    env.set("PACELINE_HOOK", format!("{tag} {STACK_SIGNAL} {}", folder.display()));
}

impl Hook {
    pub(super) fn new((pipe, inode): (File, u64)) -> io::Result<Self> {
        Ok(Self { events: pipe::Receiver::from_file_unchecked(pipe)?, inode, unfinished: Vec::new() })
    }

    pub(super) async fn readable(&self) {
        if self.events.readable().await.is_err() {
            std::future::pending().await
        }
    }

    /// All that has been sent, whether or not the runtime has noticed it yet.
    pub(super) fn messages(&mut self) -> Vec<Message> {
        // Readiness is cleared first, so that a message written from here on wakes us again.
        let _ = self.events.try_io(|| Err::<(), _>(io::ErrorKind::WouldBlock.into()));
        let mut buffer = vec![0; 16 * MESSAGE_BYTES];
        let length = nix::unistd::read(&self.events, &mut buffer).unwrap_or(0);
        self.unfinished.extend(buffer.iter().take(length));
        let whole = self.unfinished.iter().rposition(|&byte| byte == 0).map_or(0, |end| end + 1);
        let messages: Vec<u8> = self.unfinished.drain(..whole).collect();
        self.unfinished.truncate(MESSAGE_BYTES);
        messages
            .split(|&byte| byte == 0)
            .filter_map(|message| parse(&String::from_utf8_lossy(message)))
            .collect()
    }
}

/// "KIND TAG PID", a line of summary, and the rest.
fn parse(message: &str) -> Option<Message> {
    let (head, body) = message.split_once('\n')?;
    let (summary, rest) = body.split_once('\n')?;
    let mut words = head.split(' ');
    let news = match words.next()? {
        "outermost" => News::Outermost,
        "nested" => News::Nested(summary.parse().ok()),
        "raised" => News::Raised { summary: summary.into(), traceback: rest.into() },
        "parked" => News::Parked,
        "cold" => News::Cold(summary.into()),
        _ => return None,
    };
    Some(Message { tag: words.next()?.parse().ok()?, pid: words.next()?.parse().ok()?, news })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn whatever_an_exception_says_arrives_as_its_text() {
        let mut rng = fastrand::Rng::with_seed(8);
        for _ in 0..2000 {
            let pieces = ["raised 1 2", "\n", " ", "é", "outermost"];
            let traceback: String = (0..rng.usize(..8)).filter_map(|_| rng.choice(pieces)).collect();
            let news = News::Raised { summary: "E".into(), traceback: traceback.clone() };
            assert_eq!(
                parse(&format!("raised 3 44\nE\n{traceback}")),
                Some(Message { tag: 3, pid: 44, news })
            );
            assert!(parse(&traceback).is_none_or(|message| message.tag == 1));
        }
    }
}
