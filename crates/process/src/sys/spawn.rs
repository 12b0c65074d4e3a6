//! Starts a child without waiting for its `chdir` and `exec`, as the standard library would.
//! On a hung mount those never return, and the heartbeat would stop with them.

use std::convert::Infallible;
use std::ffi::{CString, OsStr, OsString};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, FdFlag, OFlag, fcntl};
use nix::sys::prctl;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{self, SigHandler, SigSet, SigmaskHow, Signal};
use nix::unistd::{self, ForkResult, Pid, pipe2};
use paceline_model::exit_code;
use paceline_plan::settings::Env;

use super::signals::{WATCHED, is_ignored};

unsafe extern "C" {
    static mut environ: *const *const libc::c_char;
}

#[derive(Clone, Copy)]
pub(crate) struct Spawner {
    /// As we were given it. We raise ours, and `select()` breaks in children above 1024.
    open_files: Option<(u64, u64)>,
}

#[derive(Clone, Copy)]
pub(crate) struct Workdir<'a> {
    pub path: &'a Path,
    /// Otherwise a child that cannot go there stays in ours.
    pub is_needed: bool,
}

pub(crate) struct Spawned {
    pub pid: u32,
    /// stdout and stderr. Reading them never blocks.
    pub output: [OwnedFd; 2],
    pub start: Start,
}

impl Spawned {
    /// For an orphan that has become our child, and has pipes for its output. Also opens the pipe that it reads as `input`.
    pub(crate) fn adopt(pid: u32, input: u32) -> io::Result<(Self, OwnedFd)> {
        let open = |number: u32, mode| {
            let flags = mode | OFlag::O_NONBLOCK | OFlag::O_CLOEXEC;
            nix::fcntl::open(&*format!("/proc/{pid}/fd/{number}"), flags, nix::sys::stat::Mode::empty())
        };
        let (output, start) =
            ([open(1, OFlag::O_RDONLY)?, open(2, OFlag::O_RDONLY)?], pipe2(OFlag::O_CLOEXEC)?.0);
        Ok((Self { pid, output, start: Start(start) }, open(input, OFlag::O_WRONLY)?))
    }
}

/// Tells a child that could not start from one that ran and failed.
pub(crate) struct Start(OwnedFd);

impl Start {
    /// Call it once, after the child has been reaped.
    pub(crate) fn error(&self) -> Option<io::Error> {
        let mut number = [0; size_of::<i32>()];
        let is_whole = unistd::read(&self.0, &mut number) == Ok(size_of::<i32>());
        is_whole.then(|| io::Error::from_raw_os_error(i32::from_ne_bytes(number)))
    }
}

/// All that the child needs, made beforehand since it may not allocate.
struct Recipe {
    parent: Pid,
    arguments: Vec<*const libc::c_char>,
    variables: Vec<*const libc::c_char>,
    workdir: Option<CString>,
    needs_workdir: bool,
    stdout: OwnedFd,
    stderr: OwnedFd,
    status: OwnedFd,
    inherited: Option<OwnedFd>,
}

fn c_string(parts: &[&OsStr]) -> io::Result<CString> {
    Ok(CString::new(parts.iter().flat_map(|part| part.as_bytes()).copied().collect::<Vec<_>>())?)
}

fn pointers(strings: &[CString]) -> Vec<*const libc::c_char> {
    strings.iter().map(|string| string.as_ptr()).chain([std::ptr::null()]).collect()
}

impl Spawner {
    /// Also makes orphaned descendants ours, as they are for PID 1.
    pub(crate) fn new() -> Self {
        if let Err(error) = prctl::set_child_subreaper(true) {
            tracing::warn!("cannot become a subreaper, so descendants may be left behind: {error}");
        }
        let open_files = getrlimit(Resource::RLIMIT_NOFILE).ok();
        // Each child costs us several, and the usual soft limit of 1,024 is too few for 256 ranks.
        let _ = open_files.map(|(_, hard)| setrlimit(Resource::RLIMIT_NOFILE, hard, hard));
        Self { open_files }
    }

    /// Starts a child that leads a new session and process group, and dies with us.
    ///
    /// The kernel ties the child's life to that of the calling thread.
    pub(crate) fn spawn(
        &self,
        command: &[OsString],
        env: &Env,
        workdir: Option<Workdir>,
        inherited: Option<OwnedFd>,
    ) -> io::Result<Spawned> {
        let arguments = command.iter().map(|word| c_string(&[word])).collect::<io::Result<Vec<_>>>()?;
        let variables = env
            .iter()
            .map(|(name, value)| c_string(&[name, "=".as_ref(), value]))
            .collect::<io::Result<Vec<_>>>()?;
        let pipe = || pipe2(OFlag::O_CLOEXEC);
        let ((our_stdout, stdout), (our_stderr, stderr), (our_status, status)) = (pipe()?, pipe()?, pipe()?);
        let recipe = Recipe {
            parent: unistd::getpid(),
            arguments: pointers(&arguments),
            variables: pointers(&variables),
            workdir: workdir.map(|workdir| c_string(&[workdir.path.as_ref()])).transpose()?,
            needs_workdir: workdir.is_some_and(|workdir| workdir.is_needed),
            stdout,
            stderr,
            status,
            inherited,
        };
        // Until the child has dropped our handlers, a signal to it would be taken for one to us.
        let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
        // SAFETY: the child makes only system calls, and neither allocates nor takes a lock.
        let pid = unsafe { unistd::fork() }.map(|side| match side {
            ForkResult::Parent { child } => child.as_raw().unsigned_abs(),
            ForkResult::Child => {
                let Err(error) = self.become_child(&recipe);
                let _ = unistd::write(&recipe.status, &(error as i32).to_ne_bytes());
                // SAFETY: it runs none of the parent's exit handlers.
                unsafe { libc::_exit(exit_code::CANNOT_RUN.into()) }
            }
        });
        mask.thread_set_mask()?;
        drop(recipe);
        for ours in [&our_stdout, &our_stderr, &our_status] {
            fcntl(ours, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        }
        Ok(Spawned { pid: pid?, output: [our_stdout, our_stderr], start: Start(our_status) })
    }

    fn become_child(&self, recipe: &Recipe) -> nix::Result<Infallible> {
        unistd::setsid()?;
        prctl::set_pdeathsig(Signal::SIGKILL)?;
        // We may have died before the death signal was set.
        if unistd::getppid() != recipe.parent {
            return Err(Errno::ESRCH);
        }
        self.open_files.map(|(soft, hard)| setrlimit(Resource::RLIMIT_NOFILE, soft, hard)).transpose()?;
        // Rust ignores SIGPIPE, and exec would pass that on.
        for signal in WATCHED.into_iter().filter(|signal| !is_ignored(*signal)).chain([Signal::SIGPIPE]) {
            // SAFETY: the default action runs no code of ours.
            unsafe { signal::signal(signal, SigHandler::SigDfl) }?;
        }
        SigSet::empty().thread_set_mask()?;
        unistd::dup2_stdout(&recipe.stdout)?;
        unistd::dup2_stderr(&recipe.stderr)?;
        recipe.inherited.as_ref().map(|file| fcntl(file, FcntlArg::F_SETFD(FdFlag::empty()))).transpose()?;
        recipe.workdir.as_deref().map(unistd::chdir).filter(|_| recipe.needs_workdir).transpose()?;
        let program = *recipe.arguments.first().filter(|program| !program.is_null()).ok_or(Errno::ENOENT)?;
        // SAFETY: both lists end in null and outlive the call, and this process has one thread.
        // execvp searches the PATH of `environ`, which has to be the child's.
        unsafe {
            environ = recipe.variables.as_ptr();
            libc::execvp(program, recipe.arguments.as_ptr());
        }
        Err(Errno::last())
    }
}
