//! Passes the agents' output on, each line marked with its machine.

use std::io::{self, BufRead, BufReader, IsTerminal, Read, Write};
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::JoinHandle;

use paceline_process::output::terminal::{self, Terminal};

#[derive(Default)]
pub(super) struct Relay {
    /// Lines of JSON have their machine inside.
    marks_lines: bool,
    /// If both of our streams go to one.
    terminal: Option<Arc<Mutex<Terminal>>>,
    threads: Vec<JoinHandle<()>>,
}

impl Relay {
    pub(super) fn new(marks_lines: bool) -> Self {
        let is_terminal = marks_lines && io::stdout().is_terminal() && io::stderr().is_terminal();
        Self { marks_lines, terminal: is_terminal.then(Arc::default), threads: Vec::new() }
    }

    /// It keeps our stdin, for a debugger.
    pub(super) fn spawn(&mut self, command: &mut Command, machine: u16) -> io::Result<Child> {
        command.envs(self.terminal.as_ref().map(|_| (terminal::VARIABLE, "1")));
        let mut agent = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
        let mark = if self.marks_lines { format!("m{machine} ") } else { String::new() };
        agent.stdout.take().map(|pipe| self.relay(mark.clone(), pipe, io::stdout())).transpose()?;
        agent.stderr.take().map(|pipe| self.relay(mark, pipe, io::stderr())).transpose()?;
        Ok(agent)
    }

    /// Reads on even when nobody reads us, so that no agent is held up.
    fn relay(
        &mut self,
        mark: String,
        mut from: impl Read + Send + 'static,
        mut to: impl Write + Send + 'static,
    ) -> io::Result<()> {
        let terminal = self.terminal.clone();
        self.threads.push(std::thread::Builder::new().spawn(move || {
            let Some(terminal) = terminal else {
                for line in BufReader::new(from).split(b'\n').map_while(Result::ok) {
                    let _ = to.write_all(&[mark.as_bytes(), &line, b"\n"].concat());
                }
                return;
            };
            let lock = || terminal.lock().unwrap_or_else(PoisonError::into_inner);
            let (mut stream, mut buffer) = (lock().stream(&mark), vec![0; 1 << 16]);
            while let Ok(count @ 1..) = from.read(&mut buffer) {
                let mut terminal = lock();
                let bytes = terminal.feed(&mut stream, buffer.get(..count).unwrap_or_default());
                let _ = to.write_all(&bytes).and_then(|()| to.flush());
            }
        })?);
        Ok(())
    }

    pub(super) fn finish(self) {
        self.threads.into_iter().for_each(|thread| drop(thread.join()));
    }
}
