//! A real Slurm of two nodes and a login host, which ends with the test.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use tempfile::TempDir;

use super::{AGENT, eventually, python_env, repository, tool};

pub struct Slurm {
    state: TempDir,
    path: String,
}

impl Slurm {
    /// Each node has that many make-believe GPUs.
    pub fn start(gpus: u32) -> Result<Self, String> {
        ["slurmctld", "slurmd", "srun", "munged", "ip"].iter().try_for_each(|name| tool(name).map(drop))?;
        nix::unistd::geteuid().is_root().then_some(()).ok_or("Slurm needs root")?;
        let state = tempfile::tempdir().unwrap();
        let bin = state.path().join("bin");
        // Other users may have no way into the checkout.
        fs::create_dir(&bin).and_then(|()| fs::copy(AGENT, bin.join("agent"))).unwrap();
        fs::set_permissions(&state, fs::Permissions::from_mode(0o755)).unwrap();
        let slurm = Self { path: format!("{}:/usr/bin:/bin", bin.display()), state };
        let up = slurm.script("up").env("GPUS", gpus.to_string()).output().unwrap();
        assert!(up.status.success(), "{}", String::from_utf8_lossy(&up.stderr));
        Ok(slurm)
    }

    pub fn with_python(mut self, name: &str) -> Result<Self, String> {
        self.path = format!("{}:{}", python_env(name)?.display(), self.path);
        Ok(self)
    }

    fn script(&self, verb: &str) -> Command {
        let mut command = Command::new(repository("tests/slurm.sh"));
        command.arg(verb).arg(self.state.path());
        command
    }

    /// Gives both outputs of a shell script, which runs in the shared home.
    pub fn try_on(&self, host: &str, script: &str) -> Result<String, String> {
        let mut command = self.script("exec");
        command.args([host, "env", "OMP_NUM_THREADS=1", &format!("PATH={}:/usr/sbin:/sbin", self.path)]);
        command.arg(format!("REPOSITORY={}", repository("").display()));
        let output = command.args(["bash", "-ec", &format!("exec 2>&1; {script}")]).output().unwrap();
        let text = String::from_utf8_lossy(&output.stdout).into_owned();
        if output.status.success() { Ok(text) } else { Err(format!("`{script}` failed:\n{text}")) }
    }

    #[track_caller]
    pub fn run(&self, script: &str) -> String {
        self.try_on("login", script).unwrap_or_else(|why| panic!("{why}"))
    }

    pub fn write(&self, name: &str, text: &str) {
        fs::write(self.state.path().join("home").join(name), text).unwrap();
    }

    /// Gives the job's output once it has these words so often.
    #[track_caller]
    pub fn wait_for(&self, job: u32, words: &str, times: usize) -> String {
        eventually(|| {
            let log = self.log(job);
            if log.matches(words).count() >= times {
                Ok(log)
            } else {
                Err(format!("no {words:?} in:\n{log}"))
            }
        })
    }

    /// Gives the job's output once it has left its nodes in this state.
    #[track_caller]
    pub fn ends(&self, job: u32, state: &str) -> String {
        let show = || self.run(&format!("scontrol show job {job}"));
        eventually(|| match self.run(&format!("squeue --noheader --jobs {job}")).is_empty() {
            true => Ok(()),
            false => Err(show() + &self.log(job)),
        });
        assert!(show().contains(&format!("JobState={state} ")), "{}{}", show(), self.log(job));
        self.log(job)
    }

    fn log(&self, job: u32) -> String {
        fs::read_to_string(self.state.path().join(format!("home/slurm-{job}.out"))).unwrap_or_default()
    }
}

impl Drop for Slurm {
    fn drop(&mut self) {
        let _ = self.script("down").status();
    }
}
