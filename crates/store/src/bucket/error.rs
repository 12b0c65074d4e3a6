//! Why something could not be fetched or sent, and what that means for the one who asked.

use std::error::Error;
use std::io;

use paceline_model::text;

use super::transport::{Answer, Unsent};

const PASSING: [&str; 6] = [
    ": RequestTimeout",
    // The request was damaged on its way.
    ": BadDigest",
    ": IncompleteBody",
    ": XAmzContentSHA256Mismatch",
    // STS cannot reach the cluster's identity provider just now.
    ": InvalidIdentityToken",
    ": IDPCommunicationError",
];
/// S3 may say 200 before it has done the work, and one of these afterwards.
const PASSING_LATE: [&str; 2] = ["<Code>InternalError<", "<Code>SlowDown<"];

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub(crate) enum Trouble {
    Passing(String),
    Missing(String),
    Forbidden(String),
    /// This source has no sound copy of it, or it is no longer what it was.
    Damaged(String),
    Lasting(String),
}

impl Trouble {
    pub(crate) fn text(&self) -> &str {
        let (Self::Passing(text)
        | Self::Missing(text)
        | Self::Forbidden(text)
        | Self::Damaged(text)
        | Self::Lasting(text)) = self;
        text
    }

    pub(super) fn about(mut self, subject: impl std::fmt::Display) -> Self {
        let (Self::Passing(text)
        | Self::Missing(text)
        | Self::Forbidden(text)
        | Self::Damaged(text)
        | Self::Lasting(text)) = &mut self;
        *text = format!("{subject}: {text}");
        self
    }

    pub(super) fn changed() -> Self {
        Self::Damaged("it changed while it was being fetched".into())
    }

    fn of_answer(answer: &Answer) -> Self {
        let text = answer.to_string();
        match (answer.status, &answer.region) {
            (400, _) if PASSING.iter().any(|code| answer.reason.starts_with(code)) => Self::Passing(text),
            (400, Some(_)) if answer.reason.contains("Token") => Self::Lasting(text),
            (301 | 307 | 400, Some(region)) => Self::Lasting(format!("{text}; set AWS_REGION={region}")),
            (404, _) => Self::Missing(text),
            (401 | 403, _) => Self::Forbidden(text),
            (412 | 416, _) => Self::changed(),
            (408 | 429 | 500.., _) => Self::Passing(text),
            _ => Self::Lasting(text),
        }
    }
}

fn find<'a, T: Error + 'static>(error: &'a (dyn Error + 'static)) -> Option<&'a T> {
    std::iter::successors(Some(error), |&error| error.source()).find_map(|error| error.downcast_ref())
}

/// Of our own disk.
impl From<io::Error> for Trouble {
    fn from(error: io::Error) -> Self {
        Self::Lasting(error.to_string())
    }
}

impl From<object_store::Error> for Trouble {
    fn from(error: object_store::Error) -> Self {
        if let Some(answer) = find::<Answer>(&error) {
            return Self::of_answer(answer);
        }
        if let Some(Unsent { text, is_lasting }) = find(&error) {
            return if *is_lasting { Self::Lasting(text.clone()) } else { Self::Passing(text.clone()) };
        }
        match error {
            object_store::Error::NotFound { .. } => Self::Missing("it does not exist".into()),
            object_store::Error::Precondition { .. } => Self::changed(),
            object_store::Error::InvalidPath { source } => {
                Self::Lasting(format!("a name is refused, as it could lead out of the folder: {source}"))
            }
            other => match text::explain(&other) {
                why if PASSING_LATE.iter().any(|code| why.contains(code)) => Self::Passing(why),
                why => Self::Lasting(why),
            },
        }
    }
}
