//! What a store's error means for the one who asked.

use std::error::Error;

use paceline_model::text;

use super::transport::{Answer, Unsent};

/// STS gives the last two when it cannot reach the cluster's identity provider just now.
const PASSING: [&str; 3] = [": RequestTimeout", ": InvalidIdentityToken", ": IDPCommunicationError"];

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub(crate) enum BucketError {
    Passing(String),
    Missing(String),
    Forbidden(String),
    /// The source is no longer what it was, or came damaged.
    Spoiled(String),
    Lasting(String),
}

impl BucketError {
    pub(super) fn about(mut self, subject: impl std::fmt::Display) -> Self {
        let (Self::Passing(text)
        | Self::Missing(text)
        | Self::Forbidden(text)
        | Self::Spoiled(text)
        | Self::Lasting(text)) = &mut self;
        *text = format!("{subject}: {text}");
        self
    }

    pub(super) fn changed() -> Self {
        Self::Spoiled("it changed while it was being fetched".into())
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

impl From<object_store::Error> for BucketError {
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
            other => Self::Lasting(text::explain(&other)),
        }
    }
}
