//! This machine's variables, for processes that something else starts.

use std::collections::BTreeMap;
use std::path::PathBuf;

use crate::options::{FORMAT, OUT};
use crate::parse;
use crate::process::{ERROR_VARIABLE, HEARTBEAT_VARIABLE, Plan, Variables};
use crate::settings::Reader;

/// These mean something only for processes that the agent starts.
const LEFT_OUT: [&str; 3] = [HEARTBEAT_VARIABLE, ERROR_VARIABLE, "OMP_NUM_THREADS"];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Format {
    #[default]
    Sh,
    Json,
    Dotenv,
}

#[derive(Clone, Debug)]
pub struct Export {
    format: Format,
    /// For the generated files.
    pub folder: PathBuf,
    /// The variables go into a file there too.
    saves: bool,
    /// `agent sidecar`, as opposed to `agent env`.
    pub stays: bool,
}

impl Format {
    fn parse(name: &str) -> Result<Self, String> {
        parse::choice(&[("sh", Self::Sh), ("json", Self::Json), ("dotenv", Self::Dotenv)], name)
    }

    fn file_name(self) -> &'static str {
        match self {
            Self::Sh => "env.sh",
            Self::Json => "env.json",
            Self::Dotenv => ".env",
        }
    }

    fn render(self, variables: &Variables) -> String {
        let set = || variables.0.iter().filter_map(|(name, value)| Some((*name, value.as_deref()?)));
        match self {
            Self::Sh => {
                let line = |(name, value): (&&str, &Option<String>)| match value {
                    Some(value) => format!("export {name}={}\n", quote(value)),
                    None => format!("unset {name}\n"),
                };
                variables.0.iter().map(line).collect()
            }
            Self::Json => format!("{:#}\n", serde_json::json!(set().collect::<BTreeMap<_, _>>())),
            Self::Dotenv => {
                set().map(|(name, value)| format!("{name}={}\n", quote_for_dotenv(value))).collect()
            }
        }
    }
}

/// For a POSIX shell. No variable can hold the zero byte, which is all that cannot be quoted.
pub fn quote(word: &str) -> String {
    shlex::try_quote(&word.replace('\0', "")).unwrap_or_default().into()
}

/// Bare where that is safe, since `docker --env-file` knows no quotes.
fn quote_for_dotenv(value: &str) -> String {
    if value.chars().all(|c| c.is_ascii_alphanumeric() || "_-.,:/@+=".contains(c)) {
        value.into()
    } else if value.contains(['\'', '\n', '\\']) {
        format!(
            "\"{}\"",
            value.replace('\\', "\\\\").replace('"', "\\\"").replace('$', "\\$").replace('\n', "\\n")
        )
    } else {
        format!("'{value}'")
    }
}

/// What all of this machine's processes would have in common.
fn shared(plan: &Plan) -> Variables {
    let mut shared = plan.processes.first().map(|process| process.variables.clone()).unwrap_or_default();
    shared.0.retain(|name, value| {
        !LEFT_OUT.contains(name)
            && plan.processes.iter().all(|process| process.variables.0.get(name) == Some(value))
    });
    shared
}

impl Export {
    pub(crate) fn read(reader: &mut Reader, stays: bool) -> Self {
        let out = reader.get(OUT, parse::absolute_path);
        if stays && !reader.has(OUT) {
            reader.mistake("a sidecar needs --out, a folder that it shares with the training container");
        }
        let saves = out.is_some();
        Self {
            format: reader.value(FORMAT, Format::parse),
            folder: out.or_else(|| std::env::current_dir().ok()).unwrap_or_default(),
            saves,
            stays,
        }
    }

    /// The file for the variables, if they go into one.
    pub fn file(&self) -> Option<PathBuf> {
        self.saves.then(|| self.folder.join(self.format.file_name()))
    }

    pub fn render(&self, plan: &Plan) -> String {
        self.format.render(&shared(plan))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_value_comes_back_from_a_real_shell_as_it_was() {
        let mut rng = fastrand::Rng::with_seed(12);
        let pieces = ["a", " ", "'", "\"", "$(exit 9)", "`x`", "\\", "\n", ";", "|", "é", "~", "*", "#"];
        let values: Vec<String> =
            (0..300).map(|_| (0..rng.usize(..6)).filter_map(|_| rng.choice(pieces)).collect()).collect();
        let script: String = values
            .iter()
            .map(|value| Format::Sh.render(Variables::default().set("V", value)) + "printf '%s\\0' \"$V\"\n")
            .collect();
        let output = std::process::Command::new("sh").args(["-c", &script]).output().unwrap();
        assert_eq!(
            String::from_utf8(output.stdout).unwrap().split_terminator('\0').collect::<Vec<_>>(),
            values
        );
    }

    #[test]
    fn the_other_formats_have_only_what_is_set() {
        let mut variables = Variables::default();
        variables.set("A", "10.0.0.1:80").set("B", "w;0;x|y").set("C", "it's $5").unset("D");
        assert_eq!(Format::Dotenv.render(&variables), "A=10.0.0.1:80\nB='w;0;x|y'\nC=\"it's \\$5\"\n");
        let json: serde_json::Value = serde_json::from_str(&Format::Json.render(&variables)).unwrap();
        assert_eq!(json, serde_json::json!({"A": "10.0.0.1:80", "B": "w;0;x|y", "C": "it's $5"}));
    }
}
