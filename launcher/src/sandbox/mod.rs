//! Machines on one host: each has a network namespace and a /dev/shm of its own, on a bridge that
//! leads nowhere else. It needs no root where the kernel allows user namespaces.
//!
//! Only a process with one thread can change its user namespace, so the work is done by hidden
//! commands of the `paceline` binary.

pub(crate) mod helper;
mod netlink;

use std::ffi::OsStr;
use std::io::{BufRead, BufReader, Read};
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

const SUBNET: Ipv4Addr = Ipv4Addr::new(10, 77, 0, 0);
const PREFIX_LENGTH: u8 = 16;

/// The bridge, which lasts until this is dropped and its machines have exited.
pub struct Network {
    paceline: PathBuf,
    holder: Child,
}

impl Network {
    /// `paceline` is the path of that binary. The error says what the kernel refused.
    pub fn create(paceline: &Path) -> Result<Self, String> {
        let mut command = Command::new(paceline);
        command.arg(helper::HOLD).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        // In a group of its own, so that Ctrl-C does not take the bridge from under a checkpoint.
        let holder = std::os::unix::process::CommandExt::process_group(&mut command, 0).spawn();
        let holder = holder.map_err(|error| format!("cannot run {}: {error}", paceline.display()))?;
        let mut network = Self { paceline: paceline.into(), holder };

        let mut said = String::new();
        let _ = network.holder.stdout.take().map(|ready| BufReader::new(ready).read_line(&mut said));
        if said.is_empty() {
            let _ = network.holder.stderr.take().map(|mut errors| errors.read_to_string(&mut said));
            return Err(said.trim().trim_start_matches("error: ").into());
        }
        Ok(network)
    }

    /// The address for a machine, counted from 0.
    pub fn address(machine: u16) -> Ipv4Addr {
        Ipv4Addr::from_bits(SUBNET.to_bits() + u32::from(machine) + 1)
    }

    /// Runs `program` as a new machine with this address. It is told to stop if its parent dies.
    pub fn machine(&self, address: Ipv4Addr, program: impl AsRef<OsStr>) -> Command {
        self.enter(Some(address), program)
    }

    /// Runs `program` where the bridge is, which has a loopback of its own and sees the machines' packets.
    pub fn beside_the_bridge(&self, program: impl AsRef<OsStr>) -> Command {
        self.enter(None, program)
    }

    fn enter(&self, address: Option<Ipv4Addr>, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(&self.paceline);
        command.arg(helper::ENTER).arg(format!("--holder={}", self.holder.id()));
        command.args(address.map(|address| format!("--address={address}"))).arg("--").arg(program);
        command
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        // Waiting closes its input, and at that it exits.
        let _ = self.holder.wait();
    }
}

/// Runs `program` with this host's own network. It is told to stop if its parent dies.
pub fn unisolated(paceline: &Path, program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(paceline);
    command.args([helper::ENTER, "--"]).arg(program);
    command
}
