//! Runs the agent's own commands in a pod.

use std::io::{self, Write};
use std::time::Duration;

use kube::api::AttachParams;
use serde_json::Value;
use tokio::io::{AsyncRead, AsyncReadExt};

use super::standing::NEEDS_EXEC;
use super::{Cluster, in_time, progress};
use crate::inject::AGENT;
use crate::manifest::Object;

const ANSWER_WITHIN: Duration = Duration::from_secs(20);

pub(super) struct Ran {
    pub code: u8,
    pub errors: String,
    pub has_output: bool,
}

/// Says whether there was anything to copy. It fails if nobody reads `to` any more.
async fn copy(from: Option<impl AsyncRead + Unpin>, to: &mut impl Write) -> io::Result<bool> {
    let Some(mut from) = from else { return Ok(false) };
    let (mut buffer, mut has_copied) = ([0; 8192], false);
    while let Ok(count @ 1..) = from.read(&mut buffer).await {
        to.write_all(buffer.get(..count).unwrap_or_default()).and_then(|()| to.flush())?;
        has_copied = true;
    }
    Ok(has_copied)
}

impl Cluster {
    /// The job's status from the first of these pods that runs, or null.
    pub(super) async fn agents_status<'a>(&self, pods: impl IntoIterator<Item = &'a Value>) -> Value {
        self.ask_for_status(pods).await.unwrap_or_default()
    }

    /// The same, or why the command could not be run.
    pub(super) async fn ask_for_status<'a>(
        &self,
        pods: impl IntoIterator<Item = &'a Value>,
    ) -> Result<Value, String> {
        let mut json = Vec::new();
        if let Some(pod) = pods.into_iter().find(|pod| progress::has_live_agent(pod)) {
            let asked = self.run_agent(pod, &["status", "--json"], &mut json);
            tokio::time::timeout(ANSWER_WITHIN, asked).await.ok().transpose()?;
        }
        Ok(serde_json::from_slice(&json).unwrap_or_default())
    }

    pub(super) async fn run_agent(
        &self,
        pod: &Value,
        arguments: &[&str],
        output: &mut impl Write,
    ) -> Result<Ran, String> {
        let (api, container) =
            (self.pod_api(), AttachParams::default().container(progress::main_container(pod)));
        let process = in_time(api.exec(pod.name(), [&[AGENT], arguments].concat(), &container)).await;
        let mut process = process.map_err(|refusal| {
            let advice =
                if refusal.text.contains("pods/exec") { format!("; {NEEDS_EXEC}") } else { String::new() };
            format!("cannot run a command in pod {}: {refusal}{advice}", pod.name())
        })?;
        let (status, stderr) = (process.take_status(), process.stderr());
        let errors = tokio::spawn(async move {
            let mut errors = Vec::new();
            let _ = copy(stderr, &mut errors).await;
            String::from_utf8_lossy(&errors).trim_end().to_owned()
        });
        let Ok(has_output) = copy(process.stdout(), output).await else {
            return Ok(Ran { code: 0, errors: String::new(), has_output: true });
        };
        let status = futures_util::future::OptionFuture::from(status).await.flatten();
        let status = serde_json::to_value(status).unwrap_or_default();
        let cause = status.items("details.causes").iter().find(|cause| cause.text("reason") == "ExitCode");
        let code = cause
            .and_then(|cause| cause.text("message").parse().ok())
            .or((status.text("status") == "Success").then_some(0));
        let code = code.ok_or_else(|| {
            format!("the command in pod {} broke off: {}", pod.name(), status.text("message"))
        })?;
        Ok(Ran { code, errors: errors.await.unwrap_or_default(), has_output })
    }
}
