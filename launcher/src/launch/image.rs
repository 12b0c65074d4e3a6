//! `--build`: puts the user's code on a base image, and pushes the result.

use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::SystemTime;

use paceline_plan::settings::Env;

const BUILDERS: [&str; 3] = ["docker", "podman", "buildah"];

pub(super) struct Build {
    pub image: String,
    pub folder: PathBuf,
    pub base: String,
    pub workdir: &'static str,
    pub env: Vec<(String, String)>,
    pub builder: Option<String>,
}

/// A colon before the last slash is a registry's port.
pub(super) fn has_tag(image: &str) -> bool {
    image.rsplit('/').next().is_some_and(|name| name.contains([':', '@']))
}

/// The time is in UTC.
pub(super) fn dated(image: &str, now: SystemTime) -> String {
    let time = humantime::format_rfc3339_seconds(now.max(SystemTime::UNIX_EPOCH)).to_string();
    format!("{image}:{}", time.trim_end_matches('Z').replace('T', "_").replace(':', "-"))
}

impl Build {
    pub(super) fn dockerfile(&self) -> String {
        let variable = |(name, value): &(String, String)| {
            format!("ENV {name}=\"{}\"\n", value.replace('\\', "\\\\").replace('"', "\\\""))
        };
        let (base, workdir, env) =
            (&self.base, self.workdir, self.env.iter().map(variable).collect::<String>());
        format!("FROM {base}\n{env}WORKDIR {workdir}\nCOPY . .\n")
    }

    pub(super) fn run(&self, env: &Env) -> Result<(), String> {
        let path: Vec<_> = env.raw("PATH").into_iter().flat_map(std::env::split_paths).collect();
        let installed =
            BUILDERS.into_iter().find(|name| path.iter().any(|folder| folder.join(name).is_file()));
        let builder =
            self.builder.as_deref().or(installed).ok_or("--build needs docker, podman or buildah")?;
        // In a folder of its own, since a builder may read what lies beside it.
        let scratch =
            tempfile::tempdir().map_err(|error| format!("cannot make a temporary folder: {error}"))?;
        let dockerfile = scratch.path().join("Dockerfile");
        std::fs::write(&dockerfile, self.dockerfile())
            .map_err(|error| format!("cannot write {}: {error}", dockerfile.display()))?;
        let step = |action: &str, command: &mut Command| {
            let status = command.stdin(Stdio::null()).stdout(std::io::stderr()).status();
            match status.map_err(|error| format!("cannot run {builder}: {error}"))? {
                status if status.success() => Ok(()),
                status => {
                    Err(format!("`{builder} {action}` failed ({status}), so the cluster was left as it was"))
                }
            }
        };
        step(
            "build",
            Command::new(builder).args(["build", "-t", &self.image, "-f"]).args([&dockerfile, &self.folder]),
        )?;
        step("push", Command::new(builder).args(["push", &self.image]))
    }
}
