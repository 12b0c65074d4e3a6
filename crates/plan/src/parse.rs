//! Parsers for the values of settings. Each error says what would be right.

use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use http::Uri;
use paceline_model::limits;

pub fn text(value: &str) -> Result<String, String> {
    if value.is_empty() { Err("it cannot be empty".into()) } else { Ok(value.into()) }
}

pub fn path(value: &str) -> Result<PathBuf, String> {
    text(value).map(PathBuf::from)
}

pub fn absolute_path(value: &str) -> Result<PathBuf, String> {
    std::path::absolute(value).map_err(|error| error.to_string())
}

pub fn url(value: &str) -> Result<String, String> {
    let is_web = value.parse::<Uri>().is_ok_and(|uri| matches!(uri.scheme_str(), Some("http" | "https")));
    if is_web {
        Ok(value.trim_end_matches('/').into())
    } else {
        Err("expected an http:// or https:// URL".into())
    }
}

pub fn switch(value: &str) -> Result<bool, String> {
    match value.to_ascii_lowercase().as_str() {
        "1" | "true" | "yes" | "on" => Ok(true),
        "0" | "false" | "no" | "off" => Ok(false),
        _ => Err("expected true or false".into()),
    }
}

pub fn number(range: RangeInclusive<u32>) -> impl Fn(&str) -> Result<u32, String> {
    move |value| {
        let number = value.parse().ok().filter(|number| range.contains(number));
        number.ok_or_else(|| format!("expected a whole number from {} to {}", range.start(), range.end()))
    }
}

/// The least and the most of a job's machines: `N` or `MIN:MAX`.
pub fn machines(value: &str) -> Result<(u32, u32), String> {
    let number = |value: &str| number(1..=limits::MACHINES)(value.trim());
    let (least, most) = value.split_once(':').unwrap_or((value, value));
    Some((number(least)?, number(most)?))
        .filter(|(least, most)| least <= most)
        .ok_or("in MIN:MAX the smaller comes first".into())
}

/// `off`, or what `parse` takes.
pub fn or_off<T>(parse: impl Fn(&str) -> Result<T, String>) -> impl Fn(&str) -> Result<Option<T>, String> {
    move |value| match value.to_ascii_lowercase().as_str() {
        "off" | "0" | "0s" => Ok(None),
        _ => parse(value).map(Some),
    }
}

pub fn port(value: &str) -> Result<u16, String> {
    value.parse().ok().filter(|&port| port > 0).ok_or_else(|| "expected a port from 1 to 65535".into())
}

pub fn duration(value: &str) -> Result<Duration, String> {
    // To humantime, 5M is five months. Nobody means that.
    let parsed = humantime::parse_duration(&value.to_ascii_lowercase());
    let parsed = parsed.map_err(|_| "expected a duration with a unit, such as 500ms, 30s, 15m or 1h")?;
    Ok(parsed.min(limits::DURATION))
}

pub fn duration_from(least: Duration) -> impl Fn(&str) -> Result<Duration, String> {
    move |value| match duration(value)? {
        enough if enough >= least => Ok(enough),
        _ => Err(format!("it must be at least {}", humantime::format_duration(least))),
    }
}

/// Bytes, with a unit as Kubernetes or a person would write it.
pub fn size(value: &str) -> Result<u64, String> {
    let number = value.trim_end_matches(|c: char| c.is_ascii_alphabetic());
    let unit = value.strip_prefix(number).unwrap_or_default().to_ascii_lowercase();
    let units = [
        ("k", 1000),
        ("m", 1_000_000),
        ("g", 1_000_000_000),
        ("ki", 1 << 10),
        ("mi", 1 << 20),
        ("gi", 1u64 << 30),
    ];
    let factor = units.iter().find(|(name, _)| *name == unit.trim_end_matches('b'));
    let bytes = factor.and_then(|(_, factor)| number.trim().parse::<u64>().ok()?.checked_mul(*factor));
    bytes.ok_or_else(|| "expected a size with a unit, such as 512Ki, 16Mi or 1G".into())
}

/// Numbers and ranges of them, as in `3,64-78`.
pub fn ranges(value: &str) -> Option<Vec<RangeInclusive<u32>>> {
    let range = |item: &str| {
        let (first, last) = item.split_once('-').unwrap_or((item, item));
        Some(first.parse().ok()?..=last.parse().ok()?).filter(|range| !range.is_empty())
    };
    value.split([',', ' ']).filter(|item| !item.is_empty()).map(range).collect()
}

/// One of a few words, in any letter case.
pub fn choice<T: Copy>(options: &[(&str, T)], value: &str) -> Result<T, String> {
    let found = options.iter().find(|(word, _)| word.eq_ignore_ascii_case(value));
    let words = || options.iter().map(|(word, _)| *word).collect::<Vec<_>>().join(", ");
    found.map(|(_, option)| *option).ok_or_else(|| format!("expected one of: {}", words()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_need_a_unit_and_cannot_overflow_a_clock() {
        assert_eq!(duration("1m30s"), Ok(Duration::from_secs(90)));
        assert_eq!(duration("1.5h"), Ok(Duration::from_secs(5400)));
        assert_eq!(duration("5M"), Ok(Duration::from_secs(300)));
        assert_eq!(duration("99999999999d"), Ok(limits::DURATION));
        assert!(duration("30").unwrap_err().contains("with a unit"));
        assert!(duration("-1s").is_err());
    }

    #[test]
    fn any_text_is_a_bounded_duration_or_an_error() {
        let mut rng = fastrand::Rng::with_seed(3);
        let pieces =
            ["0", "1", "999999999", "18446744073709551615", ".", " ", "s", "ms", "ns", "h", "y", "-", "é"];
        for _ in 0..50_000 {
            let text: String = (0..rng.usize(..8)).filter_map(|_| rng.choice(pieces)).collect();
            assert!(duration(&text).ok().is_none_or(|parsed| parsed <= limits::DURATION), "{text}");
        }
    }
}
