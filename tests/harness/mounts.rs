//! FUSE mounts with the gaps of a mounted bucket. Each mount of one store stands for a machine.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use tempfile::TempDir;

use super::{python_env, repository, tool};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Disk {
    /// No rename of folders, no hard links, no shared lock, whole seconds, and writes that appear on close.
    Strict,
    /// The same, and like Mountpoint for S3: no rename at all, and no appending.
    NoRename,
    /// s3fs on SeaweedFS, in a network of their own. It needs root.
    Bucket,
}

/// Make it after the job and before the agents, so that it is dropped between them.
pub struct Mounts {
    keeper: Child,
    _store: TempDir,
}

impl Disk {
    /// Mounts one new, empty store on each of these folders, which it makes.
    pub fn mount(self, folders: &[PathBuf]) -> Result<Mounts, String> {
        tool("fusermount3")?;
        File::open("/dev/fuse").map_err(|error| format!("/dev/fuse: {error}"))?;
        let (store, script) = (tempfile::tempdir().unwrap(), repository("tests/programs/disks/mount.sh"));
        let mut command = Command::new(if self == Self::Bucket { tool("unshare")? } else { script.clone() });
        if self == Self::Bucket {
            ["s3fs", "ip"].into_iter().try_for_each(|name| tool(name).map(drop))?;
            command.arg("--net").arg(script).arg("s3fs").arg(python_env("stores")?.join("weed"));
        } else {
            let program = store.path().join("strict");
            let mut compiler = Command::new(tool("cc")?);
            compiler.arg(repository("tests/programs/disks/strict.c")).args([
                "-D_FILE_OFFSET_BITS=64",
                "-lfuse3",
                "-o",
            ]);
            let output = compiler.arg(&program).output().unwrap();
            if !output.status.success() {
                return Err(format!(
                    "is libfuse3-dev installed? {}",
                    String::from_utf8_lossy(&output.stderr)
                ));
            }
            command.arg(if self == Self::Strict { "strict" } else { "no-rename" }).arg(program);
        }
        folders.iter().for_each(|folder| fs::create_dir_all(folder).unwrap());
        let (log, path) =
            (store.path().join("log"), format!("{}:/usr/sbin:/sbin", std::env::var("PATH").unwrap()));
        command.args(folders).current_dir(&store).env_clear().env("PATH", path).env("HOME", store.path());
        // Out of the reach of Ctrl-C, so that it is left to unmount.
        command
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(File::create(&log).unwrap());
        let (mut mounts, mut line) =
            (Mounts { keeper: command.spawn().unwrap(), _store: store }, String::new());
        BufReader::new(mounts.keeper.stdout.take().unwrap()).read_line(&mut line).unwrap();
        match &*line {
            "mounted\n" => Ok(mounts),
            _ => Err(format!("cannot mount {self:?}: {}", fs::read_to_string(log).unwrap())),
        }
    }
}

impl Drop for Mounts {
    /// It closes the keeper's input first.
    fn drop(&mut self) {
        let _ = self.keeper.wait();
    }
}
