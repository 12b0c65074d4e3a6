//! The agent's end of the Python hook.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use nix::sys::stat::Mode;
use paceline_model::checkpoint::{Basis, Resume, Review, Unreadable};
use paceline_model::facts::Fact;
use paceline_model::{Clue, Digests, FindingKind, Sizes, text};
use paceline_plan::reports::FRAME_BYTES;
use paceline_plan::settings::Env;
use tokio::net::unix::pipe;

use crate::python::{SOURCES, news};
use crate::sys::STACK_SIGNAL;

/// The most that a pipe holds, where pages are of 64 KiB.
const PIPE_BYTES: u64 = 1 << 20;

#[derive(Debug, PartialEq, Eq)]
pub(super) struct Message {
    /// Which of our children the sender descends from.
    pub tag: u64,
    pub pid: u32,
    pub news: News,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    /// No Python is above it.
    Outermost,
    /// Of a launcher that the command started.
    Worker,
    /// Any other. It says nothing unless it trains.
    Descendant,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum News {
    /// `owner` is the nearest Python above it that is outermost or a worker.
    Started {
        kind: Kind,
        owner: u32,
        rank: Option<u32>,
    },
    /// Its script or module, if it has one, and whether its parent is blind to how it ends.
    Runs {
        script: String,
        is_unheard: bool,
    },
    /// With its rank and the group's size, if the framework tells them.
    Joined(Option<(u32, u32)>),
    /// For the first time.
    Stepped,
    /// It has destroyed its group.
    Left,
    /// The beginning of a traceback that is too long for one message.
    Traceback(String),
    Raised {
        code: u8,
        summary: String,
        traceback: String,
    },
    Exits(u8),
    /// It becomes another program.
    Execs,
    /// A file that must not outlive the attempt.
    Made(PathBuf),
    Removes(PathBuf),
    /// A process keeps its numbers in this file of /dev/shm.
    Page {
        pid: u32,
        name: String,
    },
    /// A part of the hook is left out.
    Cannot {
        what: String,
        why: String,
    },
    /// With no reason, it is on.
    Feature {
        name: String,
        why_off: String,
    },
    Clue(Clue),
    /// Its journal of saves and loads has grown.
    Journal,
    /// It waits to hear whether it may train on from what it has loaded.
    Review(Review),
    Resumes(Resume),
    /// Its error shows this file to be missing or corrupt.
    Unreadable(Unreadable),
    /// Another attempt has written this file of its own.
    Overtaken(String),
    /// Its page says something new of calls to save.
    Listens,
    RepeatsBatches,
    /// A resume would not be exact. With `sizes`, it would be at one of those.
    Refuses {
        summary: String,
        hint: String,
        sizes: Option<Sizes>,
    },
    Fact(Fact),
    /// For the agent's log.
    Remark {
        text: String,
        is_warning: bool,
    },
    Parked,
    /// A copy of a parked interpreter waits to be parked in its place. It reads its orders from this descriptor.
    /// One that is loaded is a copy of a running server.
    Succeeds {
        orders: u32,
        is_loaded: bool,
    },
    /// It listens on its port.
    Serves,
    /// Why an interpreter that was to be warm will not do.
    Cold(String),
}

impl News {
    pub(super) fn starts(&self, wanted: Kind) -> bool {
        matches!(self, Self::Started { kind, .. } if *kind == wanted)
    }
}

pub(super) struct Hook {
    events: pipe::Receiver,
    /// The same pipe, to read without the runtime.
    reader: File,
    pub inode: u64,
}

/// Writes the hook's files, unless they are there with the pipe of that `inode`: a set-up that ends in
/// `rm -rf /tmp/*` takes them with it. Gives any new pipe, with its inode.
pub(super) fn install(folder: &Path, inode: Option<u64>) -> io::Result<Option<(File, u64)>> {
    let path = folder.join("events");
    let has_pipe = path.metadata().is_ok_and(|pipe| Some(pipe.ino()) == inode);
    if has_pipe && SOURCES.iter().all(|(name, _)| folder.join(name).exists()) {
        return Ok(None);
    }
    let packages = BTreeSet::from_iter(SOURCES.iter().filter_map(|(name, _)| Path::new(name).parent()));
    packages.into_iter().try_for_each(|package| fs::create_dir_all(folder.join(package)))?;
    for (name, source) in SOURCES {
        // Replacing an earlier agent's file is slow on ext4, and outdates Python's cache of it.
        if !fs::read(folder.join(name)).is_ok_and(|found| found == source.as_bytes()) {
            fs::write(folder.join(name), source)?;
        }
    }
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
    let namespace = fs::metadata("/proc/self/ns/pid").map_or(0, |namespace| namespace.ino());
    env.set("PACELINE_HOOK", format!("{tag} {STACK_SIGNAL} {namespace} {}", folder.display()));
}

impl Hook {
    pub(super) fn new((reader, inode): (File, u64)) -> io::Result<Self> {
        Ok(Self { events: pipe::Receiver::from_file_unchecked(reader.try_clone()?)?, reader, inode })
    }

    pub(super) async fn readable(&self) {
        if self.events.readable().await.is_err() {
            std::future::pending().await
        }
    }

    /// All that has been sent, whether or not the runtime has noticed it yet.
    pub(super) fn messages(&self) -> Vec<Message> {
        // Readiness is cleared first, so that a message written from here on wakes us again.
        let _ = self.events.try_io(|| Err::<(), _>(io::ErrorKind::WouldBlock.into()));
        // Each is one write that begins with a zero, so an empty pipe ends the last.
        let mut bytes = Vec::new();
        let _ = io::Read::read_to_end(&mut io::Read::take(&self.reader, PIPE_BYTES), &mut bytes);
        bytes.split(|&byte| byte == 0).filter_map(parse).collect()
    }
}

/// "TAG PID KIND WORDS", a line of summary, and the rest.
fn parse(bytes: &[u8]) -> Option<Message> {
    let message = String::from_utf8_lossy(bytes);
    let (head, body) = message.split_once('\n')?;
    let (summary, rest) = body.split_once('\n').unwrap_or_default();
    let mut words = head.split(' ');
    let (tag, pid, kind) = (words.next()?.parse().ok()?, words.next()?.parse().ok()?, words.next()?);
    let mut number = || words.next()?.parse::<u32>().ok();
    let mut started = |kind| Some(News::Started { kind, owner: number()?, rank: number() });
    let news = match kind {
        news::OUTERMOST => started(Kind::Outermost)?,
        news::WORKER => started(Kind::Worker)?,
        news::DESCENDANT => started(Kind::Descendant)?,
        news::RUNS => News::Runs { script: summary.into(), is_unheard: number()? != 0 },
        news::JOINED => News::Joined(number().zip(number())),
        news::STEPPED => News::Stepped,
        news::LEFT => News::Left,
        news::TRACEBACK => News::Traceback(rest.into()),
        news::RAISED => News::Raised {
            code: number()?.try_into().ok()?,
            summary: summary.replace('\r', "\n"),
            traceback: rest.into(),
        },
        news::EXITS => News::Exits(number()?.try_into().ok()?),
        // One raw byte, which is taken for the next message's start if it is zero.
        news::STATUS => News::Exits(bytes.get(head.len() + 1).copied().unwrap_or(0)),
        news::EXECS => News::Execs,
        news::MADE => News::Made(summary.into()),
        news::REMOVES => News::Removes(summary.into()),
        news::PAGE => News::Page { pid: number()?, name: summary.into() },
        news::CANNOT => News::Cannot { what: summary.into(), why: rest.into() },
        news::FEATURE => News::Feature { name: summary.into(), why_off: rest.into() },
        news::CLUE => {
            let (kind, rank) = (FindingKind::from_name(words.next()?)?, words.next()?.parse().ok()?);
            let mut number = || words.next()?.parse::<u64>().ok();
            let (step, digests) = (number()?, number().zip(number()));
            let digests = digests.map(|(alike, unlike)| Digests { alike, unlike });
            News::Clue(Clue { kind, rank, step, place: text::line(summary, FRAME_BYTES), digests })
        }
        news::JOURNAL => News::Journal,
        news::REVIEW => News::Review(Review {
            pid: number()?,
            rank: number()?,
            place: number()?,
            has_peers: number()? == 1,
            has_loaded: number()? == 1,
            step: summary.parse().ok()?,
        }),
        news::RESUMES => News::Resumes(Resume {
            rank: number()?,
            basis: if number()? == 1 { Basis::Framework } else { Basis::Inferred },
            replica: number()?,
            step: summary.parse().ok()?,
        }),
        news::UNREADABLE => News::Unreadable(Unreadable::new(summary.as_ref(), number()? == 1)),
        news::OVERTAKEN => News::Overtaken(summary.into()),
        news::LISTENS => News::Listens,
        news::REPEATS => News::RepeatsBatches,
        news::REFUSES => News::Refuses {
            summary: summary.into(),
            hint: rest.into(),
            sizes: number().zip(number()).map(|(least, multiple)| Sizes { least, multiple }),
        },
        news::FACT => News::Fact(Fact::parse(summary)?),
        news::SAYS | news::WARNS => News::Remark { text: summary.into(), is_warning: kind == news::WARNS },
        news::SUCCEEDS => News::Succeeds { orders: number()?, is_loaded: number()? == 1 },
        news::SERVES => News::Serves,
        news::PARKED => News::Parked,
        news::COLD => News::Cold(summary.into()),
        _ => return None,
    };
    Some(Message { tag, pid, news })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn whatever_an_exception_says_arrives_as_its_text() {
        let mut rng = fastrand::Rng::with_seed(8);
        for _ in 0..2000 {
            let pieces = ["1 2 raised 1", "\n", " ", "é", "outermost"];
            let traceback: String = (0..rng.usize(..8)).filter_map(|_| rng.choice(pieces)).collect();
            let news = News::Raised { code: 1, summary: "E".into(), traceback: traceback.clone() };
            assert_eq!(
                parse(format!("3 44 raised 1\nE\n{traceback}").as_bytes()),
                Some(Message { tag: 3, pid: 44, news })
            );
            assert!(parse(traceback.as_bytes()).is_none_or(|message| message.tag == 1));
        }
    }

    #[test]
    fn a_new_agent_rewrites_only_the_files_that_differ() {
        let folder = tempfile::tempdir().unwrap();
        install(folder.path(), None).unwrap();
        let [same, other] = [0, 1].map(|index| folder.path().join(SOURCES[index].0));
        File::open(&same).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
        fs::write(&other, "#".repeat(SOURCES[1].1.len())).unwrap();
        install(folder.path(), None).unwrap();
        assert_eq!(same.metadata().unwrap().mtime(), 0);
        assert_eq!(fs::read_to_string(other).unwrap(), SOURCES[1].1);
    }

    /// Older kernels tell only a parent how its child ended, so this is all that the agent has there.
    #[tokio::test]
    async fn a_trainer_itself_tells_its_exit_code() {
        let folder = tempfile::tempdir().unwrap();
        let hook = Hook::new(install(folder.path(), None).unwrap().unwrap()).unwrap();
        fs::create_dir(folder.path().join("attempt")).unwrap();
        let mut env = Env::default();
        add_to(&mut env, folder.path(), 1);
        env.set("PACELINE_HOOK_OWNER", "1\toutermost\t\t");
        env.set("CROSS_RANK", "0");
        for (ending, code) in [
            ("pass", 0),
            ("raise SystemExit", 0),
            ("raise SystemExit(10)", 10),
            ("raise SystemExit(-9)", 247),
            ("raise SystemExit('no data')", 1),
            ("sys.exit(3)", 3),
            ("os._exit(0)", 0),
            ("os._exit(4)", 4),
            ("os.fork() or sys.exit(5); os.wait()", 0),
            ("os.closerange(3, 99); raise SystemExit(6)", 6),
        ] {
            let script = format!("import os, sys; {ending}");
            std::process::Command::new("python3").args(["-c", &script]).envs(env.iter()).output().unwrap();
            assert_eq!(hook.messages().pop().unwrap().news, News::Exits(code), "{ending}");
        }
    }
}
