//! torchrun's command line, read as Python's argparse reads it.

use std::collections::BTreeMap;
use std::ffi::OsString;

use crate::settings::{Env, Sourced};
use crate::usage;

const VALUED: &[&str] = &[
    "nnodes",
    "nproc-per-node",
    "rdzv-backend",
    "rdzv-endpoint",
    "rdzv-id",
    "rdzv-conf",
    "max-restarts",
    "monitor-interval",
    "start-method",
    "event-log-handler",
    "role",
    "log-dir",
    "redirects",
    "tee",
    "log-line-prefix-template",
    "local-ranks-filter",
    "duplicate-stdout-filters",
    "duplicate-stderr-filters",
    "node-rank",
    "master-addr",
    "master-port",
    "local-addr",
    "signals-to-handle",
    "shutdown-timeout",
    "exit-barrier-timeout",
    "logs-specs",
    "numa-binding",
    "print-completion",
];
const SWITCHES: &[&str] = &["help", "standalone", "module", "no-python", "run-path", "virtual-local-rank"];
const SHORT: &[(char, &str)] = &[('h', "help"), ('m', "module"), ('r', "redirects"), ('t', "tee")];
const WITHOUT_VARIABLE: &[&str] = &["help", "logs-specs", "numa-binding", "print-completion"];

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Arguments {
    /// By the name with dashes. A switch is here only if it is on.
    values: BTreeMap<&'static str, Sourced<String>>,
    /// The script, and its arguments.
    pub command: Vec<OsString>,
}

impl Arguments {
    pub fn parse(words: &[OsString], env: &Env) -> Result<Self, String> {
        let mut parsed = Self::default();
        for &name in VALUED.iter().chain(SWITCHES).filter(|name| !WITHOUT_VARIABLE.contains(name)) {
            let variable = format!("PET_{}", name.to_uppercase().replace('-', "_"));
            let Some(value) = env.get(&variable) else { continue };
            let is_on = || {
                value
                    .parse::<i64>()
                    .map(|number| number != 0)
                    .map_err(|_| format!("{variable} is \"{value}\": expected 0 or 1"))
            };
            if VALUED.contains(&name) || is_on()? {
                parsed.values.insert(name, Sourced::new(value.into(), variable));
            }
        }
        let mut words = words.iter().peekable();
        while let Some(word) =
            words.next_if(|word| word.len() > 1 && word.as_encoded_bytes().starts_with(b"-"))
        {
            let word = word.to_string_lossy();
            if word == "--" {
                break;
            }
            let (name, attached) = option(&word)?;
            let value = match attached {
                Some(_) if SWITCHES.contains(&name) => return Err(format!("--{name} takes no value")),
                None if SWITCHES.contains(&name) => "1".into(),
                Some(value) => value.into(),
                None => {
                    let value = words.next_if(|next| !next.as_encoded_bytes().starts_with(b"--"));
                    value.ok_or_else(|| format!("--{name} needs a value"))?.to_string_lossy().into_owned()
                }
            };
            parsed.values.insert(name, Sourced::new(value, format!("--{name}")));
        }
        parsed.command = words.cloned().collect();
        if parsed.command.is_empty() && !parsed.has("help") {
            return Err("the training script is missing".into());
        }
        Ok(parsed)
    }

    /// An empty value is torchrun's way to say none.
    pub(super) fn get(&self, name: &str) -> Option<&Sourced<String>> {
        self.values.get(name).filter(|given| !given.value.trim().is_empty())
    }

    pub fn has(&self, name: &str) -> bool {
        self.get(name).is_some()
    }
}

/// The advice for an option of `agent run`.
fn as_a_variable(word: &str) -> Option<String> {
    let long = word.strip_prefix("--")?;
    let (name, value) = long.split_once('=').map_or((long, None), |(name, value)| (name, Some(value)));
    let (_, ours) = usage::run_options().find(|(_, it)| it.name == name.replace('_', "-"))?;
    let value = value.unwrap_or(if ours.value_name.is_empty() { "1" } else { ours.value_name });
    Some(format!("; that is Paceline's own, so set {}={value}", ours.variable()))
}

/// The option that a word names, and the value in the same word.
fn option(word: &str) -> Result<(&'static str, Option<&str>), String> {
    let unknown = || format!("torchrun has no option {word}{}", as_a_variable(word).unwrap_or_default());
    let Some(long) = word.strip_prefix("--") else {
        let mut letters = word.chars();
        let letter = letters.nth(1);
        let (_, name) = SHORT.iter().find(|(short, _)| Some(*short) == letter).ok_or_else(unknown)?;
        return Ok((name, Some(letters.as_str().trim_start_matches('=')).filter(|value| !value.is_empty())));
    };
    let (typed, value) = long.split_once('=').map_or((long, None), |(typed, value)| (typed, Some(value)));
    let spellings = VALUED
        .iter()
        .chain(SWITCHES)
        .flat_map(|&name| [(name.to_owned(), name), (name.replace('-', "_"), name)]);
    let matching: BTreeMap<_, _> = spellings.filter(|(spelling, _)| spelling.starts_with(typed)).collect();
    // To argparse even the two spellings of one option are rivals, so --nproc is ambiguous.
    match (matching.get(typed), matching.first_key_value()) {
        (Some(name), _) => Ok((name, value)),
        (None, Some((_, name))) if matching.len() == 1 => Ok((name, value)),
        (None, Some(_)) => {
            Err(format!("--{typed} could be --{}", matching.into_keys().collect::<Vec<_>>().join(" or --")))
        }
        (None, None) => Err(unknown()),
    }
}

/// Python's `Template.safe_substitute`: `$name`, `${name}` and `$$`.
pub(super) fn substitute(template: &str, values: &[(&str, &str)]) -> String {
    let (mut result, mut rest) = (String::new(), template);
    while let Some((before, after)) = rest.split_once('$') {
        result.push_str(before);
        let known = values.iter().find_map(|(name, value)| {
            let bare = after
                .strip_prefix(name)
                .filter(|rest| !rest.starts_with(|c: char| c == '_' || c.is_ascii_alphanumeric()));
            Some((*value, bare.or_else(|| after.strip_prefix('{')?.strip_prefix(name)?.strip_prefix('}'))?))
        });
        let (piece, after) = known.unwrap_or(("$", after.strip_prefix('$').unwrap_or(after)));
        result.push_str(piece);
        rest = after;
    }
    result + rest
}
