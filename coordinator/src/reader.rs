//! Which jobs a caller may read.

use paceline_support::credentials::Token;

pub(crate) const FOR_INSIDERS: &str = "no token is set, so only the job's machines and the coordinator's own user \
     may read its causes, output and stacks, or make it save; give the job and this reader a token, with PACELINE_TOKEN";

#[derive(Clone)]
pub(crate) enum Reader {
    /// The coordinator has no token, and the caller's user or certificate vouches for it.
    Trusted,
    /// The coordinator has no token, and nothing vouches for the caller.
    Stranger,
    Holder {
        own: Token,
        presented: Vec<Vec<u8>>,
    },
}

impl Reader {
    pub(crate) fn is_stranger(&self) -> bool {
        matches!(self, Self::Stranger)
    }

    fn holds(&self, is_enough: impl Fn(&Token, &[u8]) -> bool) -> bool {
        match self {
            Self::Trusted => true,
            Self::Stranger => false,
            Self::Holder { own, presented } => presented.iter().any(|it| is_enough(own, it)),
        }
    }

    /// A stranger sees them without their text.
    pub(crate) fn sees_every_job(&self) -> bool {
        self.is_stranger() || self.holds(Token::matches)
    }

    pub(crate) fn opens_namespace(&self, namespace: &str) -> bool {
        !namespace.is_empty() && self.holds(|own, it| own.for_namespace(namespace).matches(it))
    }

    pub(crate) fn opens(&self, job: &str) -> bool {
        self.holds(|own, it| own.opens(job, it))
    }
}
