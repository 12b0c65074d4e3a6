//! DGL names its shared memory after the graph and its features, so two jobs must not share a /dev/shm.
//!
//! The first takes it as it is. A later one gets a folder in it, mounted in its place.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use nix::fcntl::{FcntlArg, fcntl};
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sched::{CloneFlags, unshare};
use nix::unistd::{getegid, geteuid};

use super::shm::FOLDER;

const PREFIX: &str = "paceline-shm-";

/// It lasts until it is dropped.
pub struct Claim {
    _lock: Option<File>,
    /// The folder that stands in for /dev/shm, as its path is outside.
    pub folder: Option<PathBuf>,
    mounts: Vec<PathBuf>,
}

/// Agents with the same `job` may share. Call it while the process has one thread.
pub fn claim(job: u32) -> io::Result<Claim> {
    let mut claim = Claim { _lock: None, folder: None, mounts: Vec::new() };
    match File::open(FOLDER) {
        Ok(shared) if is_anothers(&shared, job) => claim.isolate(shared)?,
        shared => claim._lock = shared.ok(),
    }
    Ok(claim)
}

/// Each job holds a read lock on one byte of the folder itself, which leaves no file and ends with its holder.
fn is_anothers(folder: &File, job: u32) -> bool {
    let range = |kind: libc::c_int, l_start, l_len| libc::flock {
        l_type: kind as libc::c_short,
        l_whence: libc::SEEK_SET as libc::c_short,
        l_start,
        l_len,
        l_pid: 0,
    };
    let own = i64::from(job) + 1;
    let _ = fcntl(folder, FcntlArg::F_OFD_SETLK(&range(libc::F_RDLCK, own, 1)));
    [range(libc::F_WRLCK, 0, own), range(libc::F_WRLCK, own + 1, 0)].iter_mut().any(|others| {
        fcntl(folder, FcntlArg::F_OFD_GETLK(others)).is_ok() && i32::from(others.l_type) != libc::F_UNLCK
    })
}

fn enter_mount_namespace() -> io::Result<()> {
    if unshare(CloneFlags::CLONE_NEWNS).is_err() {
        let maps = [
            ("setgroups", "deny".into()),
            ("uid_map", format!("{0} {0} 1", geteuid())),
            ("gid_map", format!("{0} {0} 1", getegid())),
        ];
        unshare(CloneFlags::CLONE_NEWUSER | CloneFlags::CLONE_NEWNS)?;
        maps.into_iter()
            .try_for_each(|(file, text): (_, String)| fs::write(format!("/proc/self/{file}"), text))?;
    }
    Ok(mount(None::<&str>, "/", None::<&str>, MsFlags::MS_REC | MsFlags::MS_SLAVE, None::<&str>)?)
}

impl Claim {
    fn isolate(&mut self, locked: File) -> io::Result<()> {
        let name = format!("{PREFIX}{:016x}", fastrand::u64(..));
        drop(locked);
        enter_mount_namespace()?;
        let folders = fs::read_dir(FOLDER)?.flatten().filter(|entry| entry.path().is_dir());
        let folders =
            Vec::from_iter(folders.filter(|entry| !entry.file_name().to_string_lossy().starts_with(PREFIX)));
        let own = Path::new(FOLDER).join(name);
        fs::DirBuilder::new().mode(0o700).create(&own)?;
        self.folder = Some(own.clone());
        // DGL makes only files, and a folder there may hold the job's data.
        for folder in folders {
            let inside = own.join(folder.file_name());
            fs::create_dir(&inside)?;
            self.bind(&folder.path(), &inside)?;
        }
        self.bind(&own, FOLDER.as_ref())
    }

    fn bind(&mut self, source: &Path, target: &Path) -> io::Result<()> {
        mount(Some(source), target, None::<&str>, MsFlags::MS_BIND | MsFlags::MS_REC, None::<&str>)?;
        self.mounts.push(target.into());
        Ok(())
    }
}

impl Drop for Claim {
    /// A folder that the job has left files in stays.
    fn drop(&mut self) {
        for target in self.mounts.iter().rev() {
            let _ = umount2(target, MntFlags::MNT_DETACH);
        }
        let mount_points = self.mounts.iter().filter(|target| *target != Path::new(FOLDER));
        mount_points.chain(&self.folder).for_each(|folder| _ = fs::remove_dir(folder));
    }
}
