//! What a launch script did, when `-- COMMAND` takes its place.

use paceline_model::text;
use serde_json::Value;

use super::{Injection, variables};
use crate::manifest::Object;

/// What DGL's launch scripts export that the agent cannot work out.
const DGL_SETTINGS: [&str; 5] =
    ["DGL_CONF_PATH", "DGL_GRAPH_FORMAT", "DGL_NUM_SERVER", "DGL_NUM_SAMPLER", "DGL_NUM_TRAINER"];
/// Words that begin no step worth naming.
const IDLE: [&str; 14] = [
    "set", "echo", "sleep", "wait", "export", "for", "while", "if", "else", "fi", "done", "do", "then",
    "exit",
];
const STEP_BYTES: usize = 70;

pub(super) fn base_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

pub(super) fn is_shell(word: &str) -> bool {
    matches!(base_name(word), "sh" | "bash")
}

/// The scripts that a command names, even inside a shell's line.
pub(super) fn named_in(words: &[String]) -> impl Iterator<Item = &str> {
    words
        .iter()
        .flat_map(|word| word.split_whitespace())
        .filter(|it| it.ends_with(".py") || it.ends_with(".sh"))
}

/// `old` is the command that is replaced.
pub(super) fn account_for(injection: &mut Injection, container: &mut Value, old: &[String], has_glue: bool) {
    let script = old.iter().skip_while(|word| !is_shell(word)).skip(1).filter(|it| !it.starts_with('-'));
    let script = Vec::from_iter(script.map(String::as_str)).join("\n").replace("\\\n", " ");
    let (mut exported, mut steps) = (Vec::new(), Vec::new());
    for step in script.split(['\n', ';']).flat_map(|line| line.split("&&")).map(str::trim) {
        let words = Vec::from_iter(step.split_whitespace().take_while(|word| !word.starts_with('#')));
        for (name, value) in words.iter().filter_map(|word| word.split_once('=')) {
            if has_glue && DGL_SETTINGS.contains(&name) && is_plain(value) {
                container.put("env", variables::literal(name, value.trim_matches(['"', '\''])));
                injection.note(format!("{name}={value} is carried over from its launch script"));
            } else if words.first() == Some(&"export")
                && !injection.options.env.iter().any(|(it, _)| it == name)
            {
                exported.push(name);
            }
        }
        let program = words.iter().find(|word| !word.contains('='));
        let starts_dgl = step.contains("DGL_ROLE=");
        steps.extend(
            program.filter(|it| !IDLE.contains(it) && !starts_dgl).map(|_| text::line(step, STEP_BYTES)),
        );
    }
    if !exported.is_empty() {
        let names = exported.join(", ");
        injection
            .warn(format!("its launch script exported {names}; give any that the trainers need to --env"));
    }
    if !steps.is_empty() {
        let steps = steps.join("`, `");
        injection.warn(format!(
            "its launch script ran `{steps}`; give any that it still needs to --setup or --workdir"
        ));
    }
}

fn is_plain(value: &str) -> bool {
    !value.is_empty() && !value.contains(['$', '`']) && value.matches(['"', '\'']).count() != 1
}
