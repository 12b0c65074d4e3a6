//! Stands in for a controller: starts the agents, relays their output, and replaces a lost one.

use std::collections::BTreeMap;
use std::io;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitCode, ExitStatus};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use paceline_model::exit_code;
use paceline_support::{clock, console};
use tokio::signal::unix::{SignalKind, signal};

use super::relay::Relay;

/// After the leader has succeeded or any agent has failed for good, the others have this long to end with it.
const STRAGGLERS: Duration = Duration::from_secs(3);
/// So that an agent that cannot start is not started for ever.
const MAX_REPLACEMENTS: u32 = 100;

#[derive(Default)]
struct Fleet {
    relay: Relay,
    agents: BTreeMap<u16, Child>,
    replacements: u32,
    stopping: bool,
    /// A spare that came too late to hear of it would wait for ever.
    has_succeeded: bool,
    /// The first code that is not 0.
    code: u8,
}

pub(super) async fn run(machines: u16, marks_lines: bool, command: impl Fn(u16) -> Command) -> ExitCode {
    let mut fleet = Fleet { relay: Relay::new(marks_lines), ..Fleet::default() };
    if let Err(error) = fleet.supervise(machines, command).await {
        // The agents are told to stop as we exit.
        return console::fail(exit_code::FAILURE, &format!("cannot start an agent: {error}"));
    }
    fleet.relay.finish();
    ExitCode::from(fleet.code)
}

impl Fleet {
    async fn supervise(&mut self, machines: u16, command: impl Fn(u16) -> Command) -> io::Result<()> {
        let (mut interrupt, mut terminate) =
            (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
        let (mut user1, mut user2) =
            (signal(SignalKind::user_defined1())?, signal(SignalKind::user_defined2())?);
        let mut child = signal(SignalKind::child())?;
        (0..machines).try_for_each(|machine| self.start(machine, command(machine)))?;
        let mut deadline = None;
        while !self.agents.is_empty() {
            tokio::select! {
                _ = interrupt.recv() => self.stop(Signal::SIGINT),
                _ = terminate.recv() => self.stop(Signal::SIGTERM),
                _ = user1.recv() => self.signal(Signal::SIGUSR1),
                _ = user2.recv() => self.signal(Signal::SIGUSR2),
                () = clock::sleep_until(deadline), if !self.stopping => self.stop(Signal::SIGTERM),
                _ = child.recv() => self.reap(&command)?,
            }
            deadline =
                deadline.or((self.code != 0 || self.has_succeeded).then(|| Instant::now() + STRAGGLERS));
        }
        Ok(())
    }

    fn start(&mut self, machine: u16, mut command: Command) -> io::Result<()> {
        // In its own group, so that Ctrl-C reaches it once, through us.
        let agent = self.relay.spawn(command.process_group(0), machine)?;
        self.agents.insert(machine, agent);
        Ok(())
    }

    fn stop(&mut self, signal: Signal) {
        self.stopping = true;
        self.signal(signal);
    }

    fn signal(&self, signal: Signal) {
        for agent in self.agents.values() {
            let _ = kill(Pid::from_raw(agent.id() as i32), signal);
        }
    }

    fn reap(&mut self, command: impl Fn(u16) -> Command) -> io::Result<()> {
        let ended =
            self.agents.iter_mut().filter_map(|(machine, agent)| Some((*machine, agent.try_wait().ok()??)));
        for (machine, code) in ended.map(|(machine, status)| (machine, code(status))).collect::<Vec<_>>() {
            self.agents.remove(&machine);
            let is_replaceable =
                code > 128 && code != exit_code::CANCELLED && self.replacements < MAX_REPLACEMENTS;
            self.has_succeeded |= (machine, code) == (0, exit_code::SUCCESS);
            if self.has_succeeded {
                continue;
            }
            if is_replaceable && !self.stopping && self.code == 0 {
                console::note(&format!(
                    "machine {machine} ended with code {code}, so a new one takes its place"
                ));
                self.replacements += 1;
                self.start(machine, command(machine))?;
            } else if self.code == 0 {
                self.code = code;
            }
        }
        Ok(())
    }
}

fn code(status: ExitStatus) -> u8 {
    status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8
}
