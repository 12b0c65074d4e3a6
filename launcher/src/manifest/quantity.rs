//! Amounts of a resource, as users type them for Kubernetes.

fn quantity(text: &str, units: &[&str]) -> Option<String> {
    let number = text.trim_end_matches(|c: char| c.is_ascii_alphabetic());
    let is_number = number.chars().all(|c| c.is_ascii_digit() || c == '.')
        && number.parse::<f64>().is_ok_and(|n| n > 0.0);
    (is_number && units.contains(&text.strip_prefix(number)?)).then(|| text.into())
}

pub(crate) fn cpu(text: &str) -> Result<String, String> {
    quantity(text, &["", "m"]).ok_or_else(|| "expected a number of CPUs, such as 8, 0.5 or 500m".into())
}

/// Kubernetes would take 32 for bytes and 512m for half of one.
pub(crate) fn bytes(text: &str) -> Result<String, String> {
    quantity(text, &["M", "Mi", "G", "Gi", "T", "Ti"])
        .ok_or_else(|| "expected a size with a unit, such as 512Mi, 24G or 32Gi".into())
}
