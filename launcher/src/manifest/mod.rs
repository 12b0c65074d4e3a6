//! Manifests as kubectl reads them.

mod comments;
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

/// A file's objects, with enough of its text to give back those that do not change as they were.
pub(crate) struct Manifest {
    documents: Vec<Document>,
    is_json: bool,
}

struct Document {
    /// Null if it has only comments.
    value: Value,
    /// The text, and what it was read as.
    source: Option<(String, Value, Comments)>,
}

impl Manifest {
    /// `-` is the standard input.
    pub(crate) fn load(path: &str) -> Result<Self, String> {
        let mut bytes = Vec::new();
        let (name, read) = match path {
            "-" => ("the standard input", std::io::stdin().read_to_end(&mut bytes)),
            _ => (path, std::fs::File::open(path).and_then(|mut file| file.read_to_end(&mut bytes))),
        };
        read.map_err(|error| format!("cannot read {name}: {error}"))?;
        Self::parse(&bytes).map_err(|why| format!("{name}: {why}"))
    }

    pub(crate) fn parse(bytes: &[u8]) -> Result<Self, String> {
        // A byte order mark may choose UTF-16, which PowerShell writes and kubectl reads.
        let (text, _, is_damaged) = encoding_rs::UTF_8.decode(bytes);
        if is_damaged {
            return Err("it is not UTF-8 text".into());
        }
        let as_json = text.trim_start().starts_with('{').then(|| {
            serde_json::Deserializer::from_str(&text).into_iter().collect::<Result<Vec<Value>, _>>()
        });
        let manifest = match as_json {
            Some(Ok(values)) => Self { is_json: true, ..Self::of(values) },
            // YAML may begin with a brace too.
            Some(Err(error)) => {
                Self::from_yaml(&text).map_err(|_| format!("it is not valid JSON: {error}"))?
            }
            // In YAML a carriage return alone ends a line too.
            None => Self::from_yaml(&text.replace("\r\n", "\n").replace('\r', "\n"))?,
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
        let document = |(first_line, text): (usize, String)| {
            let (value, comments) = yaml_in::read(&text, first_line)?;
            Ok(Document { value: value.clone(), source: Some((text, value, comments)) })
        };
        let documents = yaml_in::split(text)?.into_iter().map(document).collect::<Result<_, String>>()?;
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

impl Document {
    fn render(&self) -> String {
        match &self.source {
            Some((text, value, _)) if *value == self.value => text.clone(),
            Some((_, value, comments)) => {
                yaml_out::write(&self.value, comments.clone().moved(value, &self.value))
            }
            None => yaml_out::write(&self.value, Comments::default()),
        }
    }
}
