//! What the hook's observer.py writes when it is asked, or when a collective has raised.

use std::path::Path;

use paceline_model::{Group, limits, text};
use paceline_plan::reports::FRAME_BYTES;
use serde::Deserialize;

#[derive(Deserialize)]
pub(super) struct Answer {
    request: u32,
    pub has_failed: bool,
    pub frames: Vec<String>,
    /// A model under DDP is in evaluation mode.
    pub is_evaluating: bool,
    /// Its TPU, or another machine, may be at work for it.
    pub awaits_device: bool,
    pub groups: Vec<Group>,
}

impl Answer {
    /// The last words of a rank that has failed answer any request.
    pub(super) fn read(folder: &Path, pid: u32, request: u32) -> Option<Self> {
        let mut answer: Self =
            serde_json::from_slice(&std::fs::read(folder.join(format!("answer-{pid}"))).ok()?).ok()?;
        answer.frames.iter_mut().for_each(|frame| *frame = text::line(frame, FRAME_BYTES));
        answer.groups.truncate(limits::GROUPS);
        (answer.request == request || answer.has_failed).then_some(answer)
    }
}
