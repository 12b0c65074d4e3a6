//! What an unquoted word means to kubectl, whose YAML is 1.1: `on` is true and `0644` is 420.

use serde_json::Value;

pub(super) fn is_printable(c: char) -> bool {
    !c.is_control()
        && !matches!(
            c,
            '\u{2028}' | '\u{2029}' | '\u{fdd0}'..='\u{fdd2}' | '\u{feff}' | '\u{fffe}' | '\u{ffff}'
        )
}

pub(super) fn resolve(word: &str) -> Result<Value, String> {
    Ok(match word {
        "" | "~" | "null" | "Null" | "NULL" => Value::Null,
        "y" | "Y" | "yes" | "Yes" | "YES" | "true" | "True" | "TRUE" | "on" | "On" | "ON" => true.into(),
        "n" | "N" | "no" | "No" | "NO" | "false" | "False" | "FALSE" | "off" | "Off" | "OFF" => false.into(),
        _ if is_not_finite(word) => {
            return Err(format!("{word} is not a number that Kubernetes takes; quote it"));
        }
        _ if word.starts_with('.') => float(word).unwrap_or_else(|| word.into()),
        _ if word.starts_with(|c: char| c.is_ascii_digit() || c == '+' || c == '-') => {
            let plain = word.replace('_', "");
            integer(&plain).or_else(|| float(&plain)).unwrap_or_else(|| word.into())
        }
        _ => word.into(),
    })
}

fn is_not_finite(word: &str) -> bool {
    let unsigned = word.strip_prefix(['+', '-']).unwrap_or(word);
    matches!(unsigned, ".inf" | ".Inf" | ".INF") || matches!(word, ".nan" | ".NaN" | ".NAN")
}

fn integer(word: &str) -> Option<Value> {
    let unsigned = word.strip_prefix(['+', '-']).unwrap_or(word).to_ascii_lowercase();
    let prefixed = [("0x", 16), ("0o", 8), ("0b", 2), ("0", 8), ("", 10)];
    let (digits, radix) = prefixed.into_iter().find_map(|(prefix, radix)| {
        Some((unsigned.strip_prefix(prefix).filter(|digits| !digits.is_empty())?, radix))
    })?;
    let size = u64::from_str_radix(digits, radix).ok().filter(|_| !digits.starts_with('+'))?;
    if word.starts_with('-') {
        i64::try_from(-i128::from(size)).ok().map(Into::into)
    } else {
        Some(size.into())
    }
}

/// A whole one is an integer by the time that Kubernetes sees it.
fn float(word: &str) -> Option<Value> {
    let is_numeric = word.chars().all(|c| c.is_ascii_digit() || "+-.eE".contains(c));
    let number = word.parse::<f64>().ok().filter(|number| is_numeric && number.is_finite())?;
    Some(if number.fract() == 0.0 && number.abs() < 9e18 { (number as i64).into() } else { number.into() })
}
