//! The folder for the agent's socket and generated files, and how `agent status` finds it.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};

use paceline_plan::settings::Env;
use tempfile::TempDir;

const PREFIX: &str = "paceline-agent-";
const SOCKET: &str = "agent.sock";
/// In the temporary folder of an agent that was given another.
const SIGNPOST: &str = "state";

pub(crate) struct StateDir {
    pub path: PathBuf,
    _lock: File,
    _temporary: Option<TempDir>,
}

/// On a shared node, this tells one Slurm job's agents from another's.
fn prefix(slurm_job: Option<&str>) -> String {
    slurm_job.map_or(PREFIX.into(), |job| format!("{PREFIX}slurm-{}-", job.replace('/', "")))
}

/// A pod with a read-only root still has /dev/shm.
fn parents(env: &Env) -> Vec<PathBuf> {
    let mut parents: Vec<PathBuf> =
        env.get("TMPDIR").into_iter().chain(["/tmp", "/dev/shm"]).map(PathBuf::from).collect();
    parents.dedup();
    parents
}

impl StateDir {
    /// With its socket.
    pub(crate) fn create(given: Option<&Path>, env: &Env) -> Result<(Self, UnixListener), String> {
        let mut builder = tempfile::Builder::new();
        let prefix = prefix(env.get("SLURM_JOB_ID"));
        builder.prefix(&prefix).permissions(Permissions::from_mode(0o700));
        let temporary = parents(env).iter().find_map(|parent| builder.tempdir_in(parent).ok());
        let path = given.or(temporary.as_ref().map(TempDir::path));
        let path =
            path.ok_or("neither /tmp nor /dev/shm is writable: set --state-dir to a folder that is")?;
        let claimed = claim(path)
            .and_then(|(path, lock)| Ok((listen(&path)?, path, lock)))
            .map_err(|error| format!("cannot use the state folder {}: {error}", path.display()));
        let (socket, path, lock) = claimed?;
        if let Some(temporary) = temporary.as_ref().filter(|_| given.is_some()) {
            // Without it, `agent status` merely needs --state-dir.
            let _ = std::os::unix::fs::symlink(&path, temporary.path().join(SIGNPOST));
        }
        Ok((Self { path, _lock: lock, _temporary: temporary }, socket))
    }
}

/// A new socket, if somebody has removed ours, as a set-up that empties /tmp does.
pub(crate) fn repair(folder: &Path) -> Option<UnixListener> {
    if folder.join(SOCKET).exists() {
        return None;
    }
    fs::DirBuilder::new().recursive(true).mode(0o700).create(folder).and_then(|()| listen(folder)).ok()
}

fn listen(folder: &Path) -> io::Result<UnixListener> {
    let _ = fs::remove_file(folder.join(SOCKET));
    let listener = at_socket(folder, UnixListener::bind)?;
    fs::set_permissions(folder.join(SOCKET), Permissions::from_mode(0o600))?;
    listener.set_nonblocking(true)?;
    Ok(listener)
}

fn claim(path: &Path) -> io::Result<(PathBuf, File)> {
    fs::create_dir_all(path)?;
    let path = path.canonicalize()?;
    if path.to_str().is_none_or(|path| path.contains(':')) {
        return Err(io::Error::other(
            "its path must be UTF-8 without a colon, because it goes on PYTHONPATH",
        ));
    }
    // We empty a folder in it for each attempt, so it must not be one that holds other things.
    let lock = path.join("agent.lock");
    if let Some(taken) =
        ["attempt", "python", "events"].iter().find(|name| !lock.exists() && path.join(name).exists())
    {
        return Err(io::Error::other(format!("it already has a {taken:?} that is not the agent's")));
    }
    let lock = File::create(lock)?;
    match lock.try_lock() {
        Err(fs::TryLockError::WouldBlock) => Err(io::Error::other("another agent is using it")),
        // Some file systems have no locks.
        Ok(()) | Err(fs::TryLockError::Error(_)) => Ok((path, lock)),
    }
}

/// A socket's path may have only 107 bytes, so a long one is reached through its open folder.
fn at_socket<T>(folder: &Path, open: impl FnOnce(PathBuf) -> io::Result<T>) -> io::Result<T> {
    let path = folder.join(SOCKET);
    if path.as_os_str().len() < 100 {
        return open(path);
    }
    let folder = File::open(folder)?;
    open(format!("/proc/self/fd/{}/{SOCKET}", folder.as_raw_fd()).into())
}

pub(crate) fn connect(folder: &Path) -> io::Result<std::os::unix::net::UnixStream> {
    at_socket(folder, std::os::unix::net::UnixStream::connect)
}

/// The state folders of the agents that are running here as this user, or as anyone for root.
pub(crate) fn find(env: &Env, slurm_job: Option<&str>) -> Vec<PathBuf> {
    parents(env)
        .iter()
        .map(|parent| find_in(parent, &prefix(slurm_job)))
        .find(|live| !live.is_empty())
        .unwrap_or_default()
}

fn find_in(parent: &Path, prefix: &str) -> Vec<PathBuf> {
    let user = nix::unistd::geteuid();
    let entries = fs::read_dir(parent).into_iter().flatten().flatten();
    let ours = entries.filter(|entry| {
        let is_ours = entry.metadata().is_ok_and(|folder| user.is_root() || folder.uid() == user.as_raw());
        is_ours && entry.file_name().to_string_lossy().starts_with(prefix)
    });
    let folders = ours.map(|entry| fs::read_link(entry.path().join(SIGNPOST)).unwrap_or(entry.path()));
    let mut live: Vec<_> = folders.filter(|folder| connect(folder).is_ok()).collect();
    live.sort();
    live.dedup();
    live
}
