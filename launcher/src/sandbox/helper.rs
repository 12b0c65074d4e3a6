//! The hidden commands that make and enter namespaces.

use std::ffi::OsString;
use std::fs::{self, File};
use std::net::Ipv4Addr;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::process::ExitCode;

use clap::{Arg, ArgMatches, Command, value_parser};
use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, setns, unshare};
use nix::sys::signal::Signal;
use nix::unistd::{getegid, geteuid};
use paceline_support::console;

use super::netlink;

pub(super) const HOLD: &str = "__hold-network";
pub(super) const ENTER: &str = "__enter";

pub(crate) fn commands() -> [Command; 2] {
    let enter = Command::new(ENTER).hide(true).args([
        Arg::new("holder").long("holder").value_parser(value_parser!(u32)),
        Arg::new("address").long("address").value_parser(value_parser!(Ipv4Addr)).requires("holder"),
        Arg::new("program").num_args(1..).last(true).required(true).value_parser(value_parser!(OsString)),
    ]);
    [Command::new(HOLD).hide(true), enter]
}

pub(crate) fn run(name: &str, flags: &ArgMatches) -> Result<ExitCode, String> {
    if name == HOLD { hold() } else { enter(flags) }
}

fn hold() -> Result<ExitCode, String> {
    if unshare(CloneFlags::CLONE_NEWNET).is_err() {
        become_root_of_new_namespaces()?;
    }
    netlink::make_bridge()?;
    // So that a kernel that will refuse the machines does so now.
    private_shared_memory()?;
    console::print("ready");
    let _ = std::io::copy(&mut std::io::stdin(), &mut std::io::sink());
    Ok(ExitCode::SUCCESS)
}

fn become_root_of_new_namespaces() -> Result<(), String> {
    let maps = [
        ("setgroups", "deny".into()),
        ("uid_map", format!("0 {} 1", geteuid())),
        ("gid_map", format!("0 {} 1", getegid())),
    ];
    let created = unshare(CloneFlags::CLONE_NEWUSER | CloneFlags::CLONE_NEWNET);
    created.map_err(|error| format!("cannot create a user namespace: {}", error.desc()))?;
    maps.into_iter().try_for_each(|(file, text)| {
        fs::write(format!("/proc/self/{file}"), text)
            .map_err(|error| format!("cannot write {file} of a user namespace: {error}"))
    })
}

fn private_shared_memory() -> Result<(), String> {
    let none = None::<&str>;
    unshare(CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_NEWIPC)
        .and_then(|()| mount(none, "/", none, MsFlags::MS_REC | MsFlags::MS_SLAVE, none))
        .and_then(|()| {
            mount(Some("tmpfs"), "/dev/shm", Some("tmpfs"), MsFlags::MS_NOSUID | MsFlags::MS_NODEV, none)
        })
        .map_err(|error| format!("cannot mount a private /dev/shm: {}", error.desc()))
}

fn enter(flags: &ArgMatches) -> Result<ExitCode, String> {
    if let Some(&holder) = flags.get_one::<u32>("holder") {
        for (name, kind) in [("user", CloneFlags::CLONE_NEWUSER), ("net", CloneFlags::CLONE_NEWNET)] {
            join(holder, name, kind)
                .map_err(|error| format!("cannot enter the machines' {name} namespace: {error}"))?;
        }
    }
    if let Some(&address) = flags.get_one("address") {
        netlink::plug_in(address)?;
        private_shared_memory()?;
    }
    // Last, because entering a user namespace clears it.
    let _ = nix::sys::prctl::set_pdeathsig(Signal::SIGTERM);
    let mut words = flags.get_many::<OsString>("program").into_iter().flatten();
    let program = words.next().cloned().unwrap_or_default();
    let error = std::process::Command::new(&program).args(words).exec();
    Err(format!("cannot run {}: {error}", program.display()))
}

fn join(holder: u32, name: &str, kind: CloneFlags) -> std::io::Result<()> {
    let theirs = File::open(format!("/proc/{holder}/ns/{name}"))?;
    if theirs.metadata()?.ino() != fs::metadata(format!("/proc/self/ns/{name}"))?.ino() {
        setns(theirs, kind)?;
    }
    Ok(())
}
