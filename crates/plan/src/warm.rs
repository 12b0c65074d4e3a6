//! `--warm`: what parked interpreters import, and whether a pod has room for them.

use std::fmt;

use paceline_model::Memory;

/// More than any framework's imports take.
const LARGEST_INTERPRETER: u64 = 1 << 30;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Warm {
    /// The installed packages that the script imports.
    Auto,
    Modules(Vec<String>),
}

impl Warm {
    pub(crate) fn parse(value: &str) -> Result<Self, String> {
        if value.trim().eq_ignore_ascii_case("auto") {
            return Ok(Self::Auto);
        }
        let is_name = |name: &str| {
            name.starts_with(|first: char| !first.is_ascii_digit())
                && name.chars().all(|c| c.is_alphanumeric() || c == '_')
        };
        let module = |module: &str| module.split('.').all(is_name).then(|| module.into());
        let modules: Option<_> = value.split(',').map(str::trim).map(module).collect();
        modules
            .map(Self::Modules)
            .ok_or("expected Python modules, such as torch or torch,dgl.distributed; or auto, or off".into())
    }

    /// For the hook. It is empty under auto.
    pub fn list(&self) -> String {
        if let Self::Modules(modules) = self { modules.join(",") } else { String::new() }
    }
}

impl fmt::Display for Warm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Auto => f.write_str("the script's installed packages"),
            Self::Modules(modules) => f.write_str(&modules.join(", ")),
        }
    }
}

/// Whether a tenth of the limit stays free beside one more interpreter. That needs no more than a `trainer` has.
pub fn has_room(Memory { used, limit }: Memory, trainer: u64) -> bool {
    limit.is_none_or(|limit| used.saturating_add(trainer.min(LARGEST_INTERPRETER)) <= limit / 10 * 9)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_interpreter_is_taken_to_be_as_large_as_a_small_trainer_and_no_larger_than_a_gibibyte() {
        let room = |used: u64, limit: u64, trainer: u64| {
            has_room(Memory { used: used << 20, limit: Some(limit << 20) }, trainer << 20)
        };
        assert!(room(400, 1000, 400) && !room(500, 1000, 450) && !room(950, 1000, 0));
        assert!(room(50_000, 64_000, 50_000));
    }
}
