use paceline_model::{Excerpt, LogQuery, Piece};

use super::{PROCESSES, line, name};
use crate::v1;

impl From<LogQuery> for v1::LogQuery {
    fn from(LogQuery { machine, attempt, rank, service, offsets }: LogQuery) -> Self {
        Self { machine, attempt, rank, service, offsets }
    }
}

impl From<v1::LogQuery> for LogQuery {
    fn from(v1::LogQuery { machine, attempt, rank, service, mut offsets }: v1::LogQuery) -> Self {
        offsets.truncate(PROCESSES);
        Self { machine, attempt, rank, service, offsets }
    }
}

impl From<Excerpt> for v1::Excerpt {
    fn from(Excerpt { attempts, pieces, error }: Excerpt) -> Self {
        let piece = |Piece { role, rank, skipped, text, next, has_more }| v1::Piece {
            role,
            rank,
            skipped,
            text,
            next,
            has_more,
        };
        Self { attempts, pieces: pieces.into_iter().map(piece).collect(), error }
    }
}

impl From<v1::Excerpt> for Excerpt {
    fn from(v1::Excerpt { attempts, pieces, error }: v1::Excerpt) -> Self {
        let piece = |v1::Piece { role, rank, skipped, text, next, has_more }| Piece {
            role: name(&role),
            rank,
            skipped,
            text,
            next,
            has_more,
        };
        Self {
            attempts,
            pieces: pieces.into_iter().take(PROCESSES).map(piece).collect(),
            error: error.as_deref().map(line),
        }
    }
}
