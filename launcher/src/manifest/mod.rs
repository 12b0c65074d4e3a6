//! Manifests as kubectl reads them.

mod comments;
mod dialect;
mod object;
pub(crate) mod quantity;
mod scalar;
pub(crate) mod security;
#[cfg(test)]
mod tests;
mod yaml_in;
mod yaml_out;

use std::io::Read;

use comments::Comments;
pub(crate) use object::Object;
use serde_json::{Value, json};

const MAX_BYTES: usize = 32 << 20;
const MAX_VALUES: usize = 4_000_000;

/// What one file has been read as. A value takes up to a hundred times the memory of its text.
#[derive(Default)]
struct Budget {
    values: usize,
    aliased_bytes: usize,
}

impl Budget {
    fn spend(&mut self, values: usize, aliased_bytes: usize) -> Result<(), String> {
        (self.values, self.aliased_bytes) = (self.values + values, self.aliased_bytes + aliased_bytes);
        match self.values > MAX_VALUES || self.aliased_bytes > 2 * MAX_BYTES {
            true => Err(format!("it has over {MAX_VALUES} keys and values, which is the limit; split it")),
            false => Ok(()),
        }
    }
}

/// A file's objects, with enough of its text to give back those that do not change as they were.
pub(crate) struct Manifest {
    documents: Vec<Document>,
    is_json: bool,
}

struct Document {
    /// Null if it has only comments.
    value: Value,
    source: Option<String>,
}

impl Manifest {
    /// `-` is the standard input.
    pub(crate) fn load(path: &str) -> Result<Self, String> {
        let mut bytes = Vec::new();
        let mut read = |from: &mut dyn Read| from.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes);
        let (name, read) = match path {
            "-" => ("the standard input", read(&mut std::io::stdin())),
            _ => (path, std::fs::File::open(path).and_then(|mut file| read(&mut file))),
        };
        read.map_err(|error| format!("cannot read {name}: {error}"))?;
        Self::parse(&bytes).map_err(|why| format!("{name}: {why}"))
    }

    pub(crate) fn parse(bytes: &[u8]) -> Result<Self, String> {
        if bytes.len() > MAX_BYTES {
            return Err(format!("it is over {} MiB, which is the limit; split it", MAX_BYTES >> 20));
        }
        // A byte order mark may choose UTF-16, which PowerShell writes and kubectl reads.
        let (text, _, is_damaged) = encoding_rs::UTF_8.decode(bytes);
        if is_damaged {
            return Err("it is not UTF-8 text".into());
        }
        let may_be_json = text.trim_start().starts_with('{');
        if may_be_json {
            Budget::default().spend(json_values(&text), 0)?;
        }
        let as_json = may_be_json.then(|| {
            serde_json::Deserializer::from_str(&text).into_iter().collect::<Result<Vec<Value>, _>>()
        });
        let manifest = match as_json {
            Some(Ok(values)) => Self { is_json: true, ..Self::of(values) },
            // YAML may begin with a brace too.
            Some(Err(error)) => {
                Self::from_yaml(&text).map_err(|_| format!("it is not valid JSON: {error}"))?
            }
            None => Self::from_yaml(&text)?,
        };
        let is_stray = |document: &Document| !document.value.is_null() && document.value.kind().is_empty();
        match manifest.documents.iter().position(is_stray) {
            Some(index) => {
                Err(format!("document {} is not a Kubernetes object: it has no `kind`", index + 1))
            }
            None => Ok(manifest),
        }
    }

    fn from_yaml(text: &str) -> Result<Self, String> {
        let mut budget = Budget::default();
        // In YAML a carriage return alone ends a line too.
        let texts = yaml_in::split(&text.replace("\r\n", "\n").replace('\r', "\n"), &mut budget)?;
        let document = |(first_line, text): (usize, String)| {
            let (value, _) = yaml_in::read(&text, first_line, &mut budget)?;
            Ok(Document { value, source: Some(text) })
        };
        let documents = texts.into_iter().map(document).collect::<Result<_, String>>()?;
        Ok(Self { documents, is_json: false })
    }

    pub(crate) fn of(objects: Vec<Value>) -> Self {
        let documents = objects.into_iter().map(|value| Document { value, source: None }).collect();
        Self { documents, is_json: false }
    }

    /// With the items of a `List` in its place.
    pub(crate) fn objects(&mut self) -> Vec<&mut Value> {
        fn add<'a>(value: &'a mut Value, objects: &mut Vec<&'a mut Value>) {
            if value.kind().ends_with("List") && value.at("items").is_array() {
                value.each("items").for_each(|item| add(item, objects));
            } else if value.is_object() {
                objects.push(value);
            }
        }
        let mut objects = Vec::new();
        self.documents.iter_mut().for_each(|document| add(&mut document.value, &mut objects));
        objects
    }

    pub(crate) fn push(&mut self, value: Value) {
        self.documents.push(Document { value, source: None });
    }

    pub(crate) fn retain(&mut self, keeps: impl Fn(&Value) -> bool) {
        for list in self.documents.iter_mut().filter(|it| it.value.at("items").is_array()) {
            list.value.edit_list("items", |items| items.retain(&keeps));
        }
        self.documents.retain(|it| keeps(&it.value));
    }

    /// In the format that it came in.
    pub(crate) fn render(&self) -> String {
        match self.documents.as_slice() {
            [only] if self.is_json => format!("{:#}\n", only.value),
            all if self.is_json => {
                let items: Vec<_> = all.iter().map(|document| &document.value).collect();
                format!("{:#}\n", json!({"apiVersion": "v1", "kind": "List", "items": items}))
            }
            all => all.iter().map(Document::render).collect::<Vec<_>>().join("---\n"),
        }
    }
}

/// About how many keys and values a JSON text has, without the memory that they would take.
fn json_values(text: &str) -> usize {
    let (mut is_quoted, mut is_escaped) = (false, false);
    let begins_one = |byte: &u8| {
        is_quoted ^= *byte == b'"' && !is_escaped;
        is_escaped = *byte == b'\\' && !is_escaped;
        !is_quoted && b",:[{".contains(byte)
    };
    text.bytes().filter(begins_one).count()
}

impl Document {
    fn render(&self) -> String {
        // Reading it again halves the memory that a large file needs.
        let read = |text| Some((text, yaml_in::read(text, 1, &mut Budget::default()).ok()?));
        match self.source.as_deref().and_then(read) {
            Some((text, (value, _))) if value == self.value => text.into(),
            Some((text, (value, layout))) => {
                yaml_out::write(&self.value, Comments::find(text, &layout).moved(&value, &self.value))
            }
            None => yaml_out::write(&self.value, Comments::default()),
        }
    }
}
