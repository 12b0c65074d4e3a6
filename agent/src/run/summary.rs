//! What is said at the end of a job: in the log for people, and as JSON in `--report`.

use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::Duration;

use paceline_model::{Attempts, Failure, JobStatus, PastAttempt, Verdict, text};
use paceline_support::screen;
use serde_json::{Value, json};

/// Raised only for a change that a reader of the earlier reports would misread.
const REPORT_VERSION: u32 = 1;
const ATTEMPTS_TOLD: usize = 10;

pub(super) fn for_people(
    history: &Attempts,
    status: &JobStatus,
    attempts: u32,
    remarks: &[String],
) -> String {
    let (age, lost) = (text::duration(status.time.total()), text::duration(status.time.lost()));
    let goodput = screen::goodput(&status.time);
    let mut summary = format!(
        "summary: {} in {age}, of which {lost} was lost; {goodput}",
        text::counted(attempts, "attempt")
    );
    if let Some(step) = status.step {
        let redone = (status.steps_redone > 0).then(|| format!(", with {} redone", status.steps_redone));
        summary += &format!("; reached step {step}{}", redone.unwrap_or_default());
    }
    let story = |PastAttempt { span, cause }: &PastAttempt| {
        let parts = Vec::from_iter(cause.iter().map(Failure::headline).chain(span.remarks()));
        (!parts.is_empty()).then(|| (*span, parts.join("; ")))
    };
    let failed = Vec::from_iter(history.iter().filter_map(story));
    for (span, story) in failed.iter().skip(failed.len().saturating_sub(ATTEMPTS_TOLD)) {
        let lasted = text::duration(span.ended.unwrap_or_default().saturating_sub(span.started));
        summary += &format!("\n  attempt {} ran for {lasted}: {story}", span.attempt);
    }
    let remarks = status.findings.iter().map(|finding| &finding.text).chain(remarks);
    remarks.fold(summary, |summary, remark| format!("{summary}\n  {remark}"))
}

pub(super) fn report(
    history: &Attempts,
    status: &JobStatus,
    attempts: u32,
    verdict: Option<&Verdict>,
    remarks: &[String],
) -> Value {
    let seconds = |time: Duration| time.as_millis() as f64 / 1000.0;
    json!({
        "version": REPORT_VERSION,
        "job": status.job,
        "run": status.run,
        "size": status.size,
        "verdict": verdict,
        "attempt_count": attempts,
        "restarts": status.restarts,
        "duration_seconds": seconds(status.time.total()),
        "time": status.time,
        "time_lost_seconds": seconds(status.time.lost()),
        "goodput": status.goodput,
        "step": status.step,
        "steps_redone": status.steps_redone,
        "failure_counts": status.failure_counts,
        "findings": status.findings,
        "remarks": remarks,
        "attempts": history,
    })
}

/// Renamed into place, since every machine may be given the same shared file.
pub(super) fn write_report(path: &Path, report: &Value) -> io::Result<()> {
    // Such as /dev/stdout, which must not be replaced.
    if path.symlink_metadata().is_ok_and(|file| !file.is_file()) {
        return std::fs::write(path, format!("{report:#}\n"));
    }
    let folder = path.parent().unwrap_or(path);
    std::fs::create_dir_all(folder)?;
    let mut file =
        tempfile::Builder::new().permissions(PermissionsExt::from_mode(0o666)).tempfile_in(folder)?;
    writeln!(file, "{report:#}")?;
    Ok(file.into_temp_path().persist(path)?)
}
