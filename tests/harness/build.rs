//! The programs under test: this checkout's, or those of the last release.

use std::path::PathBuf;

use super::{AGENT, COORDINATOR, PACELINE, repository};

#[derive(Clone)]
pub struct Build {
    pub agent: PathBuf,
    pub coordinator: PathBuf,
    pub launcher: PathBuf,
    pub proto: PathBuf,
}

impl Build {
    pub fn current() -> Self {
        Self {
            agent: AGENT.into(),
            coordinator: COORDINATOR.into(),
            launcher: PACELINE.into(),
            proto: repository("proto/paceline/v1/coordinator.proto"),
        }
    }

    pub fn released() -> Result<Self, String> {
        let folder = repository("target/released");
        let build = Self {
            agent: folder.join("bin/paceline-agent"),
            coordinator: folder.join("bin/paceline-coordinator"),
            launcher: folder.join("bin/paceline"),
            proto: folder.join("coordinator.proto"),
        };
        folder.join(".commit").exists().then_some(build).ok_or("run `scripts/build-release.sh` first".into())
    }
}
