//! A token for a job that was given none, from a key in the user's home.
//!
//! Every task presents it. The leader asks for it only once it has seen that all nodes share that home.

use std::fs::{self, DirBuilder};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use paceline_plan::config::Config;
use paceline_plan::identity::Meeting;
use paceline_plan::settings::Env;
use paceline_support::credentials::{Credentials, Token};

/// The wait for a first sign of another node, and then for the rest.
const PATIENCE: [Duration; 2] = [Duration::from_secs(3), Duration::from_secs(30)];
const POLL: Duration = Duration::from_millis(20);

/// A file that shows the leader that this node has the same home.
pub(crate) struct Sign(PathBuf);

impl Drop for Sign {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
        let _ = self.0.parent().map(fs::remove_dir);
    }
}

/// Without a token, the leader warns that its port is open.
pub(crate) fn provide(config: &Config, credentials: &mut Credentials, env: &Env) -> Option<Sign> {
    let is_leader = matches!(config.identity.meeting, Meeting::Host(_));
    let needs_one = (is_leader || matches!(config.identity.meeting, Meeting::Leader(_)))
        && config.identity.is_one_step
        && credentials.is_open();
    let folder = Path::new(env.get("HOME").filter(|_| needs_one)?).join(".paceline");
    let nodes = env.get("SLURM_STEP_NUM_NODES")?.parse().ok()?;
    let step = format!("slurm-{}.{}", env.get("SLURM_JOB_ID")?, env.get("SLURM_STEP_ID")?);
    let (signs, node) = (folder.join(&step), env.get("SLURM_NODEID")?);
    // mpirun's tasks inherit the step of its daemons, which they need not all be in.
    env.get("OMPI_COMM_WORLD_RANK").is_none().then_some(())?;
    DirBuilder::new().recursive(true).mode(0o700).create(&signs).ok()?;
    let token = key(&folder).ok()?.for_job(&config.identity.job);
    let sign = Sign(signs.join(node));
    let is_written = fs::write(&sign.0, "").is_ok();
    credentials.token = (!is_leader || (is_written && do_all_share(&signs, nodes))).then_some(token);
    Some(sign)
}

fn key(folder: &Path) -> Result<Token, String> {
    let path = folder.join("slurm-key");
    if !path.exists() {
        let key = Token::random()?;
        let make = || -> io::Result<()> {
            let mut file = tempfile::NamedTempFile::new_in(folder)?;
            writeln!(file, "{}", key.expose())?;
            file.as_file().sync_all()?;
            file.persist_noclobber(&path)?;
            Ok(())
        };
        // Another task may have been first.
        let _ = make();
    }
    Token::from_file(&path.to_string_lossy())
}

fn do_all_share(signs: &Path, nodes: usize) -> bool {
    let began = Instant::now();
    loop {
        let seen = fs::read_dir(signs).map_or(0, Iterator::count);
        let [for_the_first, for_the_rest] = PATIENCE;
        if seen >= nodes || began.elapsed() > if seen > 1 { for_the_rest } else { for_the_first } {
            return seen >= nodes;
        }
        std::thread::sleep(POLL);
    }
}
