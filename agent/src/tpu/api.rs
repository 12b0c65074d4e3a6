//! Asks the Cloud TPU API about a named TPU.

use std::time::{Duration, Instant};

use paceline_model::{Failure, FailureKind};
use paceline_support::parse;
use paceline_support::settings::Reader;

use super::node::{self, Node, Setback};
use crate::config::options::{TPU_API_URL, TPU_PROJECT, TPU_TIMEOUT, TPU_ZONE};
use crate::google::{self, Google, Trouble};

const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(15);
const LONGEST_REQUEST: Duration = Duration::from_secs(10);
/// A token can expire on its way, but not this many times running.
const TOKENS_TRIED: u32 = 3;

#[derive(Clone, Debug)]
pub(crate) struct Lookup {
    name: String,
    project: Option<String>,
    zone: Option<String>,
    api: String,
    timeout: Duration,
    machines: u32,
    google: google::Settings,
}

impl Lookup {
    pub(super) fn read(reader: &mut Reader, name: &str, machines: u32) -> Result<Self, String> {
        let (project, zone) = (reader.get(TPU_PROJECT, segment), reader.get(TPU_ZONE, segment));
        let (project, zone, name) = match name.split('/').collect::<Vec<_>>().as_slice() {
            ["projects", project, "locations", zone, "nodes", name] => {
                (Some(segment(project)?), Some(segment(zone)?), segment(name)?)
            }
            [name] => (project, zone, segment(name)?),
            _ => return Err("expected NAME or projects/PROJECT/locations/ZONE/nodes/NAME".into()),
        };
        Ok(Self {
            name,
            project,
            zone,
            api: reader.value(TPU_API_URL, google::url),
            timeout: reader.value(TPU_TIMEOUT, parse::duration_from(FIRST_PAUSE)),
            machines,
            google: google::Settings::read(reader),
        })
    }

    /// Waits until the TPU is ready. The failure has no machine yet.
    pub(crate) async fn await_ready(&self) -> Result<Node, Box<Failure>> {
        let fail = |what: String, hint| {
            Err(Failure::new(FailureKind::Check, None, format!("the TPU {} {what}", self.name))
                .with_hint(hint)
                .into())
        };
        let (deadline, mut pause) = (Instant::now() + self.timeout, FIRST_PAUSE);
        let (mut tokens, mut last_said) = (0, String::new());
        loop {
            let answer = self.ask().await;
            tokens = if matches!(answer, Err(Setback::Unauthenticated(_))) { tokens + 1 } else { 0 };
            let said = match answer {
                Ok(node) => {
                    return match super::check_fit("has", &[node.endpoints.len() as u32], 1, self.machines) {
                        Ok(()) => Ok(node),
                        Err(misfit) => fail(misfit, ""),
                    };
                }
                Err(Setback::Gone(what)) => {
                    return fail(what, "check --tpu, --tpu-project and --tpu-zone, or create the TPU again");
                }
                Err(Setback::Refused(why, hint)) => return fail(format!("cannot be looked up: {why}"), hint),
                Err(Setback::Unauthenticated(why)) if tokens >= TOKENS_TRIED => {
                    return fail(format!("cannot be looked up: {why}"), "check the credentials");
                }
                Err(Setback::Unauthenticated(why) | Setback::NoAnswer(why)) => {
                    format!("cannot be looked up yet: {why}")
                }
                Err(Setback::NotReady(what)) => what,
            };
            if Instant::now() + pause >= deadline {
                let waited = paceline_model::text::duration(self.timeout);
                return Err(Failure::new(
                    FailureKind::Absent,
                    None,
                    format!("after {waited}, the TPU {} {said}", self.name),
                )
                .with_hint("raise --tpu-timeout")
                .into());
            }
            if said != last_said {
                tracing::info!("waiting: the TPU {} {said}", self.name);
            }
            last_said = said;
            tokio::time::sleep(pause.mul_f64(0.5 + fastrand::f64() / 2.0)).await;
            pause = (pause * 2).min(LONGEST_PAUSE);
        }
    }

    /// After a failure: the TPU's own trouble, if it has any. Its trainers only see lost connections.
    pub(crate) async fn blame(&self) -> Option<Failure> {
        let lost = |what| Failure::new(FailureKind::Lost, None, format!("the TPU {} {what}", self.name));
        match self.ask().await.err()? {
            Setback::Gone(what) => {
                Some(lost(what).permanent().with_hint("create the TPU again, and rerun the job"))
            }
            Setback::NotReady(what) => Some(lost(what)),
            _ => None,
        }
    }

    /// With new credentials each time, since lookups are rare and a cached token may have expired.
    async fn ask(&self) -> Result<Node, Setback> {
        let exchange = async {
            let google = Google::new(&self.google)?;
            let project = match self.project.clone().or_else(|| google.project_of_key()) {
                Some(project) => project,
                None => google.metadata("project/project-id").await?,
            };
            let zone = match self.zone.clone() {
                Some(zone) => zone,
                None => google.metadata("instance/zone").await?.rsplit('/').next().unwrap_or_default().into(),
            };
            google.get(&format!("{}/projects/{project}/locations/{zone}/nodes/{}", self.api, self.name)).await
        };
        match tokio::time::timeout(LONGEST_REQUEST.min(self.timeout / 4), exchange).await {
            Ok(Ok((status, body))) => node::interpret(status, &body),
            Ok(Err(Trouble::Passing(why))) => Err(Setback::NoAnswer(why)),
            Ok(Err(Trouble::Lasting(why))) => Err(Setback::Refused(
                why,
                "check GOOGLE_APPLICATION_CREDENTIALS, or this pod's Workload Identity",
            )),
            Err(_) => Err(Setback::NoAnswer("the request timed out".into())),
        }
    }
}

/// A part of a resource's name, which goes into a URL.
fn segment(value: &str) -> Result<String, String> {
    let is_plain = value.starts_with(|c: char| c.is_ascii_alphanumeric())
        && value.chars().all(|c| c.is_ascii_alphanumeric() || "-_.:".contains(c));
    if is_plain { Ok(value.into()) } else { Err("expected letters, digits and hyphens".into()) }
}
