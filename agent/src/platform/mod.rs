//! What a controller says about this pod. Each platform is one pure function of the environment.

mod tfjob;

use paceline_support::address::HostPort;
use paceline_support::settings::{Env, Sourced};

/// `Ok(None)` means that the pod is not this platform's.
type Detector = fn(&Env) -> Result<Option<Facts>, String>;

const PLATFORMS: &[Detector] = &[tfjob::detect];

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Facts {
    pub platform: Option<&'static str>,
    pub job: Option<Sourced<String>>,
    pub namespace: Option<String>,
    pub machines: Option<Sourced<u32>>,
    pub machine: Option<Sourced<u32>>,
    pub leader: Option<Sourced<HostPort>>,
}

impl Facts {
    /// On a coordinator that is `shared`, two namespaces may each have a job of one name.
    pub(crate) fn job_name(&self, shared: bool) -> Option<Sourced<String>> {
        let Sourced { value, origin } = self.job.clone()?;
        let name = self
            .namespace
            .as_ref()
            .filter(|_| shared)
            .map_or(value.clone(), |space| format!("{space}/{value}"));
        paceline_proto::text::check_job_name(&name).ok().map(|()| Sourced::new(name, origin))
    }
}

pub(crate) fn detect(env: &Env) -> Result<Facts, String> {
    PLATFORMS.iter().find_map(|detect| detect(env).transpose()).unwrap_or_else(|| Ok(Facts::default()))
}
