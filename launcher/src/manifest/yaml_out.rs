//! Writes YAML that means the same under YAML 1.1 and 1.2, by quoting whatever is in doubt.

use serde_json::Value;

use super::scalar;

pub(super) fn write(value: &Value) -> String {
    let mut out = String::new();
    block(value, 0, &mut out);
    out
}

/// Begins at the end of `out`, and indents its later lines by `indent`.
fn block(value: &Value, indent: usize, out: &mut String) {
    let margin = " ".repeat(indent);
    match value {
        Value::Object(map) if !map.is_empty() => {
            for (index, (key, value)) in map.iter().enumerate() {
                out.extend([if index > 0 { &*margin } else { "" }, &string(key), ":"]);
                match value {
                    Value::Object(map) if !map.is_empty() => out.extend(["\n", &margin, "  "]),
                    Value::Array(items) if !items.is_empty() => out.extend(["\n", &margin, "  "]),
                    _ => out.push(' '),
                }
                block(value, indent + 2, out);
            }
        }
        Value::Array(items) if !items.is_empty() => {
            for (index, item) in items.iter().enumerate() {
                out.extend([if index > 0 { &*margin } else { "" }, "- "]);
                block(item, indent + 2, out);
            }
        }
        Value::String(text) if suits_a_literal(text) => {
            out.push_str(if text.ends_with('\n') { "|\n" } else { "|-\n" });
            text.lines()
                .for_each(|line| out.extend([if line.is_empty() { "" } else { &*margin }, line, "\n"]));
        }
        Value::String(text) => out.extend([&string(text), "\n"]),
        other => out.extend([&other.to_string(), "\n"]),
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

fn is_printable(c: char) -> bool {
    !c.is_control() && !matches!(c, '\u{2028}' | '\u{2029}' | '\u{feff}' | '\u{fffe}' | '\u{ffff}')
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
