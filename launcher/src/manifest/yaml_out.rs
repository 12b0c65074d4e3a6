//! Writes YAML that means the same under YAML 1.1 and 1.2, by quoting whatever is in doubt.

use serde_json::Value;

use super::comments::Comments;
use super::scalar::{self, is_printable};

pub(super) fn write(value: &Value, mut comments: Comments) -> String {
    let below = std::mem::take(&mut comments.below);
    let mut out = String::new();
    lines(&std::mem::take(&mut comments.above), "", &mut out);
    block(value, comments, "", 0, &mut out);
    lines(&below, "", &mut out);
    out
}

fn lines(comments: &[String], margin: &str, out: &mut String) {
    comments.iter().for_each(|comment| out.extend([margin, comment, "\n"]));
}

fn is_nested(value: &Value) -> bool {
    value.as_object().is_some_and(|map| !map.is_empty())
        || value.as_array().is_some_and(|items| !items.is_empty())
}

/// Its first line begins with `lead`, and its later ones are indented by `indent`.
fn block(value: &Value, mut comments: Comments, lead: &str, indent: usize, out: &mut String) {
    let margin = " ".repeat(indent);
    let beside =
        |comments: &mut Comments| comments.beside.take().map_or(String::new(), |it| format!(" {it}"));
    // A comment above a list's item goes above its dash too.
    let mut begin = |index: usize, step: &str, out: &mut String| {
        let (child, lead) = (comments.take(step), if index == 0 { lead } else { &margin });
        lines(&child.above, lead.split('-').next().unwrap_or_default(), out);
        (child, lead.to_owned())
    };
    match value {
        Value::Object(map) if !map.is_empty() => {
            for (index, (key, value)) in map.iter().enumerate() {
                let (mut child, lead) = begin(index, key, out);
                let mut lead = format!("{lead}{}: ", string(key));
                if is_nested(value) {
                    out.extend([lead.trim_end(), &beside(&mut child), "\n"]);
                    lead = format!("{margin}  ");
                }
                block(value, child, &lead, indent + 2, out);
            }
        }
        Value::Array(items) if !items.is_empty() => {
            for (index, item) in items.iter().enumerate() {
                let (mut child, lead) = begin(index, &index.to_string(), out);
                let above = Vec::from_iter(child.beside.take_if(|_| is_nested(item)));
                lines(&above, lead.split('-').next().unwrap_or_default(), out);
                block(item, child, &format!("{lead}- "), indent + 2, out);
            }
        }
        Value::String(text) if suits_a_literal(text) => {
            out.extend([lead, if text.ends_with('\n') { "|" } else { "|-" }, &beside(&mut comments), "\n"]);
            text.lines()
                .for_each(|line| out.extend([if line.is_empty() { "" } else { &*margin }, line, "\n"]));
        }
        Value::String(text) => out.extend([lead, &string(text), &beside(&mut comments), "\n"]),
        other => out.extend([lead, &other.to_string(), &beside(&mut comments), "\n"]),
    }
}

/// A script stays readable, unless white space at its ends would need more syntax.
fn suits_a_literal(text: &str) -> bool {
    let body = text.strip_suffix('\n').unwrap_or(text);
    text.contains('\n')
        && !body.is_empty()
        && !body.starts_with(char::is_whitespace)
        && body.rsplit('\n').next().is_some_and(|last| !last.trim().is_empty())
        && body.chars().all(|c| c == '\n' || c == '\t' || is_printable(c))
}

fn string(text: &str) -> String {
    let start = text.strip_prefix("--").unwrap_or(text);
    let is_plain = start.starts_with(|c: char| c.is_ascii_alphabetic() || "/$".contains(c))
        && !text.ends_with(':')
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "-_./:=@+$()".contains(c))
        && scalar::resolve(text).is_ok_and(|value| value.is_string());
    if is_plain {
        return text.into();
    }
    // JSON's escapes are YAML's too, but YAML needs a few more.
    let escape = |c: char| if is_printable(c) { c.to_string() } else { format!("\\u{:04x}", u32::from(c)) };
    Value::from(text).to_string().chars().map(escape).collect()
}
