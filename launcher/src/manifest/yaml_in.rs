//! From a YAML parser's events to the JSON that kubectl would send.

use std::collections::HashMap;

use saphyr_parser::{Event, Parser, ScalarStyle, StrInput, Tag};
use serde_json::{Map, Value};

use super::comments::{Comments, Layout};
use super::scalar;

const MAX_DEPTH: usize = 100;
/// A few lines of aliases of aliases can stand for billions of values.
const MAX_ALIASED_BYTES: usize = 64 << 20;

/// Each document's first line and text. Like kubectl, it cuts at `---` before it parses.
pub(super) fn split(text: &str) -> Result<Vec<(usize, String)>, String> {
    let (mut documents, mut current) = (Vec::new(), (1, String::new()));
    for (number, line) in (1..).zip(text.lines()) {
        match line.strip_prefix("---").map(str::trim) {
            Some(rest) if rest.is_empty() || rest.starts_with('#') => {
                let next =
                    if rest.is_empty() { (number + 1, String::new()) } else { (number, format!("{rest}\n")) };
                documents.push(std::mem::replace(&mut current, next));
            }
            Some(rest) => {
                return Err(format!("line {number}: kubectl takes only a comment after ---, not {rest:?}"));
            }
            None => current.1.extend([line, "\n"]),
        }
    }
    documents.push(current);
    documents.retain(|(_, text)| !text.trim().is_empty());
    Ok(documents)
}

pub(super) fn read(text: &str, first_line: usize) -> Result<(Value, Comments), String> {
    let (parser, layout) = (Parser::new_from_str(text), Layout::default());
    let mut loader =
        Loader { parser, line: 1, anchors: HashMap::new(), aliased_bytes: 0, path: Vec::new(), layout };
    let value = loader.document();
    let value = value.map_err(|why| format!("line {}: {why}", first_line + loader.line.saturating_sub(1)))?;
    Ok((value, Comments::find(text, &loader.layout)))
}

struct Loader<'a> {
    parser: Parser<'a, StrInput<'a>>,
    line: usize,
    anchors: HashMap<usize, Value>,
    aliased_bytes: usize,
    path: Vec<String>,
    layout: Layout,
}

impl<'a> Loader<'a> {
    fn next(&mut self) -> Result<Event<'a>, String> {
        match self.parser.next_event() {
            Some(Ok((event, span))) => {
                self.line = span.start.line();
                if matches!(&event, Event::Scalar(text, ..) if text.contains('#')) {
                    let [start, end] = [span.start, span.end].map(|at| (at.line(), at.col()));
                    // A block's first line is its header, which may have a comment.
                    let is_block =
                        matches!(event, Event::Scalar(_, ScalarStyle::Literal | ScalarStyle::Folded, ..));
                    self.layout.scalars.push(if is_block { (start.0 + 1, 0) } else { start }..end);
                }
                Ok(event)
            }
            Some(Err(error)) => {
                self.line = error.marker().line();
                Err(error.info().into())
            }
            None => Ok(Event::StreamEnd),
        }
    }

    fn document(&mut self) -> Result<Value, String> {
        let mut document = None;
        loop {
            match self.next()? {
                Event::StreamEnd => return Ok(document.unwrap_or_default()),
                Event::StreamStart | Event::DocumentStart(_) | Event::DocumentEnd => {}
                _ if document.is_some() => {
                    return Err("another document begins here with no --- before it".into());
                }
                first => document = Some(self.value(first, 0)?),
            }
        }
    }

    fn value(&mut self, first: Event<'a>, depth: usize) -> Result<Value, String> {
        let (value, anchor) = match first {
            _ if depth > MAX_DEPTH => return Err("it is nested too deeply".into()),
            Event::Alias(anchor) => return self.alias(anchor, depth),
            Event::Scalar(text, style, anchor, tag) => (scalar(&text, style, tag.as_deref())?, anchor),
            Event::SequenceStart(anchor, _) => (self.sequence(depth + 1)?.into(), anchor),
            Event::MappingStart(anchor, _) => (self.mapping(depth + 1)?.into(), anchor),
            _ => return Err("a value is missing".into()),
        };
        if anchor != 0 {
            self.anchors.insert(anchor, value.clone());
        }
        Ok(value)
    }

    /// Notes where the key or the item is, and reads its value.
    fn child(&mut self, step: String, line: usize, first: Event<'a>, depth: usize) -> Result<Value, String> {
        self.path.push(step);
        self.layout.nodes.push((line, self.path.clone()));
        let value = self.value(first, depth);
        self.path.pop();
        value
    }

    fn alias(&mut self, anchor: usize, depth: usize) -> Result<Value, String> {
        let value = self.anchors.get(&anchor).ok_or("an anchor contains itself")?;
        let (bytes, height) = measure(value);
        self.aliased_bytes += bytes;
        if self.aliased_bytes > MAX_ALIASED_BYTES || depth + height > MAX_DEPTH {
            return Err("its aliases stand for too much".into());
        }
        Ok(value.clone())
    }

    fn sequence(&mut self, depth: usize) -> Result<Vec<Value>, String> {
        let mut items = Vec::new();
        loop {
            match self.next()? {
                Event::SequenceEnd => return Ok(items),
                first => items.push(self.child(items.len().to_string(), self.line, first, depth)?),
            }
        }
    }

    /// To kubectl whatever comes later wins, be it a key or a merge.
    fn mapping(&mut self, depth: usize) -> Result<Map<String, Value>, String> {
        let mut map = Map::new();
        loop {
            let key = match self.next()? {
                Event::MappingEnd => return Ok(map),
                Event::Scalar(key, ScalarStyle::Plain, ..) if key == "<<" => None,
                first => Some(match self.value(first, depth)? {
                    Value::String(key) => key,
                    key @ (Value::Number(_) | Value::Bool(_)) => key.to_string(),
                    key => return Err(format!("{key} cannot be a key; is this a template?")),
                }),
            };
            let (line, first) = (self.line, self.next()?);
            let value = self.child(key.clone().unwrap_or_default(), line, first, depth)?;
            match (key, value) {
                (Some(key), value) => _ = map.insert(key, value),
                (None, Value::Array(sources)) => {
                    sources.into_iter().rev().try_for_each(|source| merge(&mut map, source))?;
                }
                (None, source) => merge(&mut map, source)?,
            }
        }
    }
}

fn merge(map: &mut Map<String, Value>, source: Value) -> Result<(), String> {
    let Value::Object(source) = source else { return Err("<< needs a map or a list of maps".into()) };
    map.extend(source);
    Ok(())
}

/// About how many bytes of memory a value takes, and how deep it goes.
fn measure(value: &Value) -> (usize, usize) {
    let add = |(bytes, height): (usize, usize), (more, below): (usize, usize)| {
        (bytes + more, height.max(below + 1))
    };
    let own = (size_of::<Value>(), 0);
    match value {
        Value::Array(items) => items.iter().map(measure).fold(own, add),
        Value::Object(map) => {
            map.iter().flat_map(|(key, value)| [(key.len(), 0), measure(value)]).fold(own, add)
        }
        other => (own.0 + other.as_str().map_or(0, str::len), 0),
    }
}

fn scalar(text: &str, style: ScalarStyle, tag: Option<&Tag>) -> Result<Value, String> {
    match tag.map(|tag| tag.suffix.as_str()) {
        Some("binary") => Err("!!binary is not supported; write the text itself".into()),
        Some("int" | "float" | "bool" | "null") => scalar::resolve(text),
        None if style == ScalarStyle::Plain => scalar::resolve(text),
        _ => Ok(text.into()),
    }
}
