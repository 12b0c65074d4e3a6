//! Asks the Cloud TPU API about a named TPU.

use std::time::{Duration, Instant};

use paceline_model::{Failure, FailureKind, text};
use paceline_plan::tpu_api::{Lookup, LookupError, Node, interpret};

use crate::backoff::Backoff;
use crate::google::{Google, GoogleError};

const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(15);
pub const LONGEST_REQUEST: Duration = Duration::from_secs(10);
/// A token can expire on its way, but not this many times in a row.
const TOKENS_TRIED: u32 = 3;

fn failure(kind: FailureKind, tpu: &Lookup, what: &str) -> Failure {
    Failure::new(kind, None, format!("the TPU {} {what}", tpu.name))
}

/// Waits until the TPU is ready. The failure has no machine yet.
pub async fn await_ready(tpu: &Lookup) -> Result<Node, Box<Failure>> {
    let fail = |what: String, hint| Err(failure(FailureKind::Check, tpu, &what).with_hint(hint).into());
    let (deadline, mut backoff) = (Instant::now() + tpu.timeout, Backoff::new(FIRST_PAUSE, LONGEST_PAUSE));
    let (mut tokens, mut last_said) = (0, String::new());
    loop {
        let answer = ask(tpu).await;
        tokens = if matches!(answer, Err(LookupError::Unauthenticated(_))) { tokens + 1 } else { 0 };
        let said = match answer {
            Ok(node) => {
                return match tpu.check_fit(&node) {
                    Ok(()) => Ok(node),
                    Err(misfit) => fail(misfit, ""),
                };
            }
            Err(LookupError::Gone(what)) => {
                return fail(what, "check --tpu, --tpu-project and --tpu-zone, or create the TPU again");
            }
            Err(LookupError::Refused(why, hint)) => return fail(format!("cannot be looked up: {why}"), hint),
            Err(LookupError::Unauthenticated(why)) if tokens >= TOKENS_TRIED => {
                return fail(format!("cannot be looked up: {why}"), "check the credentials");
            }
            Err(LookupError::Unauthenticated(why) | LookupError::NoAnswer(why)) => {
                format!("cannot be looked up yet: {why}")
            }
            Err(LookupError::NotReady(what)) => what,
        };
        let pause = backoff.next_pause();
        if Instant::now() + pause >= deadline {
            let summary = format!("after {}, the TPU {} {said}", text::duration(tpu.timeout), tpu.name);
            return Err(Failure::new(FailureKind::Absent, None, summary)
                .with_hint("raise --tpu-timeout")
                .into());
        }
        if said != last_said {
            tracing::info!("waiting: the TPU {} {said}", tpu.name);
        }
        last_said = said;
        tokio::time::sleep(pause).await;
    }
}

/// After a failure: the TPU's own trouble, if it has any. Its trainers only see lost connections.
pub async fn blame(tpu: &Lookup) -> Option<Failure> {
    let lost = |what: String| failure(FailureKind::Lost, tpu, &what);
    match ask(tpu).await.err()? {
        LookupError::Gone(what) => {
            Some(lost(what).permanent().with_hint("create the TPU again, and rerun the job"))
        }
        LookupError::NotReady(what) => Some(lost(what)),
        _ => None,
    }
}

/// With new credentials each time, since lookups are rare and a cached token may have expired.
async fn ask(tpu: &Lookup) -> Result<Node, LookupError> {
    let exchange = async {
        let google = Google::new(&tpu.google)?;
        let project = match tpu.project.clone().or_else(|| google.project_of_key()) {
            Some(project) => project,
            None => google.metadata("project/project-id").await?,
        };
        let zone = match tpu.zone.clone() {
            Some(zone) => zone,
            None => google.metadata("instance/zone").await?.rsplit('/').next().unwrap_or_default().into(),
        };
        google.get(&format!("{}/projects/{project}/locations/{zone}/nodes/{}", tpu.api, tpu.name)).await
    };
    match tokio::time::timeout(LONGEST_REQUEST.min(tpu.timeout / 4), exchange).await {
        Ok(Ok((status, body))) => interpret(status, &body),
        Ok(Err(GoogleError::Passing(why))) => Err(LookupError::NoAnswer(why)),
        Ok(Err(GoogleError::Lasting(why))) => Err(LookupError::Refused(
            why,
            "check GOOGLE_APPLICATION_CREDENTIALS, or this pod's Workload Identity",
        )),
        Err(_) => Err(LookupError::NoAnswer("the request timed out".into())),
    }
}
