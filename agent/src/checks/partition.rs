//! DGL's partition JSON. DGL reads the same file, so what it would reject is rejected here.

use std::fmt::Display;
use std::fs;
use std::path::Path;

use serde_json::Value;

const REQUIRED: [&str; 6] = ["graph_name", "num_parts", "num_nodes", "num_edges", "node_map", "edge_map"];

#[derive(Debug, PartialEq, Eq)]
pub(super) struct Part {
    pub graph: String,
    /// The size of this machine's files, most of which the server copies to /dev/shm.
    pub bytes: u64,
}

/// The files of one part, relative to the JSON.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Listing {
    graph: String,
    /// The classic form, the GraphBolt form or both. The script picks one.
    pub structures: Vec<String>,
    pub features: Vec<String>,
}

/// `name` is what the user knows the JSON as.
pub(crate) fn read(path: &Path, name: &dyn Display, machines: u32, part: u32) -> Result<Listing, String> {
    let bytes = fs::read(path).map_err(|error| format!("cannot read the partition JSON {name}: {error}"))?;
    list(&bytes, machines, part).map_err(|why| format!("the partition JSON {name} {why}"))
}

pub(super) fn check(path: &Path, machines: u32, part: Option<u32>) -> Result<Part, String> {
    let listing = read(path, &path.display(), machines, part.unwrap_or(0))?;
    let Some(part) = part else { return Ok(Part { graph: listing.graph, bytes: 0 }) };
    let size = |file: &String| {
        let file = path.with_file_name("").join(file);
        let opened = fs::File::open(&file).and_then(|opened| opened.metadata());
        opened
            .map(|file| file.len())
            .map_err(|error| format!("cannot read {} of part {part}: {error}", file.display()))
    };
    let structure = listing.structures.iter().map(size).reduce(Result::or).unwrap_or(Ok(0))?;
    let features: u64 = listing.features.iter().map(size).sum::<Result<_, _>>()?;
    Ok(Part { graph: listing.graph, bytes: structure + features })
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
    fn only_this_machines_files_and_one_form_of_the_graph_are_needed() {
        let folder = tempfile::tempdir().unwrap();
        let write = |name, text: &str| fs::write(folder.path().join(name), text).unwrap();
        let check = || check(&folder.path().join("toy.json"), 2, Some(1));
        write("toy.json", &JSON.replace('\n', "\r\n"));
        write("b", "1234");
        write("n", "12");
        assert!(check().unwrap_err().contains("/e of part 1: No such file"));
        write("e", "1");
        assert_eq!(check(), Ok(Part { graph: "toy".into(), bytes: 7 }));
    }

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
