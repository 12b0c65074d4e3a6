//! DGL's partition JSON. DGL reads the same file, so what it would reject is rejected here.

use std::fmt::Display;
use std::io;

use serde_json::Value;

const REQUIRED: [&str; 6] = ["graph_name", "num_parts", "num_nodes", "num_edges", "node_map", "edge_map"];

/// The files of one part, relative to the JSON.
#[derive(Debug, PartialEq, Eq)]
pub struct Listing {
    pub graph: String,
    /// The classic form, the GraphBolt form or both. The script picks one.
    pub structures: Vec<String>,
    pub features: Vec<String>,
}

/// `content` is the outcome of reading the JSON, and `name` is what the user knows that as.
pub fn read(
    content: io::Result<Vec<u8>>,
    name: &dyn Display,
    machines: u32,
    part: u32,
) -> Result<Listing, String> {
    let bytes = content.map_err(|error| format!("cannot read the partition JSON {name}: {error}"))?;
    list(&bytes, machines, part).map_err(|why| format!("the partition JSON {name} {why}"))
}

fn list(bytes: &[u8], machines: u32, part: u32) -> Result<Listing, String> {
    if [&b"\xef\xbb\xbf"[..], b"\xff\xfe", b"\xfe\xff"].iter().any(|mark| bytes.starts_with(mark)) {
        return Err("begins with a byte order mark, which DGL cannot read; save it as plain UTF-8".into());
    }
    let json: Value = serde_json::from_slice(bytes).map_err(|error| format!("does not parse: {error}"))?;
    let parts = field(&json, "num_parts")?;
    match parts.as_u64() {
        None => return Err(format!("has num_parts {parts}, and DGL needs a whole number without quotes")),
        Some(parts) if parts != u64::from(machines) => {
            let plural = if machines == 1 { "" } else { "s" };
            return Err(format!(
                "has num_parts {parts}, but the job has {machines} machine{plural}; they must be equal"
            ));
        }
        Some(_) => REQUIRED.iter().try_for_each(|key| field(&json, key).map(drop))?,
    }
    let files = field(&json, &format!("part-{part}"))?;
    let file = |key| string(files, key).map_err(|why| format!("{why} in part-{part}"));
    let structures: Vec<_> = ["part_graph", "part_graph_graphbolt"].into_iter().flat_map(file).collect();
    Ok(Listing {
        graph: string(&json, "graph_name")?,
        structures: if structures.is_empty() { vec![file("part_graph")?] } else { structures },
        features: vec![file("node_feats")?, file("edge_feats")?],
    })
}

fn field<'a>(object: &'a Value, key: &str) -> Result<&'a Value, String> {
    object.get(key).ok_or_else(|| {
        let mut keys = object.as_object().into_iter().flat_map(|object| object.keys());
        match keys.find(|other| other.trim().eq_ignore_ascii_case(key)) {
            Some(other) => format!("has \"{other}\" where DGL needs exactly \"{key}\""),
            None => format!("has no \"{key}\""),
        }
    })
}

fn string(object: &Value, key: &str) -> Result<String, String> {
    field(object, key)?
        .as_str()
        .map(String::from)
        .ok_or_else(|| format!("has a \"{key}\" that is not a string"))
}

#[cfg(test)]
mod tests {
    use super::*;

    const JSON: &str = r#"{"graph_name": "toy", "num_parts": 2, "num_nodes": 9, "num_edges": 9,
        "node_map": {}, "edge_map": {},
        "part-1": {"part_graph": "g", "part_graph_graphbolt": "b", "node_feats": "n", "edge_feats": "e"}}"#;

    #[test]
    fn what_dgl_would_reject_is_named() {
        for (json, machines, part, expected) in [
            (JSON.into(), 3, 1, "has num_parts 2, but the job has 3 machines"),
            (JSON.into(), 2, 0, "has no \"part-0\""),
            (format!("\u{feff}{JSON}"), 2, 1, "byte order mark"),
            (JSON.replace(": 2,", ": \"2\","), 2, 1, "without quotes"),
            (JSON.replace("num_parts", "Num_Parts"), 2, 1, "has \"Num_Parts\" where DGL needs exactly"),
            (JSON.replace("node_feats", "x"), 2, 1, "has no \"node_feats\" in part-1"),
            ("{".into(), 2, 1, "does not parse"),
            ("[]".into(), 2, 1, "has no \"num_parts\""),
        ] {
            let error = list(json.as_bytes(), machines, part).unwrap_err();
            assert!(error.contains(expected), "{error}");
        }
    }

    #[test]
    fn a_damaged_file_is_an_error_or_a_whole_listing() {
        let mut rng = fastrand::Rng::with_seed(7);
        for _ in 0..5000 {
            let mut bytes = JSON.as_bytes().to_vec();
            let at = rng.usize(..bytes.len());
            bytes.splice(at..(at + rng.usize(..4)).min(bytes.len()), rng.choice(*b"\"{}[],:0a\xff"));
            assert!(
                list(&bytes, 2, 1)
                    .ok()
                    .is_none_or(|found| !found.structures.is_empty() && found.features.len() == 2)
            );
        }
    }
}
