//! From a YAML parser's events to the JSON that kubectl would send.
//!
//! The parser is a port of libyaml, as kubectl's is. One for YAML 1.2 would refuse much that kubectl reads.

use std::collections::HashMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use libyaml_safer::{EventData as Event, Parser, ScalarStyle};
use serde_json::{Map, Value};

use super::comments::{Layout, Node, lines};
use super::{Budget, dialect, scalar};

const MAX_DEPTH: usize = 100;

/// Each document's first line and text. Like kubectl, it cuts at `---` before it parses.
pub(super) fn split(text: &str, budget: &mut Budget) -> Result<Vec<(usize, String)>, String> {
    let (mut documents, mut current) = (Vec::new(), (1, String::new()));
    for (number, line) in (1..).zip(text.lines()) {
        match line.strip_prefix("---").map(str::trim) {
            Some(rest) if rest.is_empty() || rest.starts_with('#') => {
                let next =
                    if rest.is_empty() { (number + 1, String::new()) } else { (number, format!("{rest}\n")) };
                budget.spend(1, 0)?;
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

pub(super) fn read(text: &str, first_line: usize, budget: &mut Budget) -> Result<(Value, Layout), String> {
    let at = |line: usize, why: String| format!("line {}: {why}", first_line + line);
    // The parser refuses these too, but does not say where.
    if let Some(line) = lines(text).position(|line| line.contains(|c: char| c.is_control() && c != '\t')) {
        return Err(at(line, "control characters are not allowed".into()));
    }
    let (masked, mut parser) = (dialect::mask(text).map_err(|why| at(0, why))?, Parser::new());
    parser.set_input(masked.as_bytes());
    let (is_masked, anchors, layout) = (masked != text, HashMap::new(), Layout::default());
    let mut loader = Loader { parser, is_masked, line: 0, anchors, budget, parent: None, layout };
    // A text that ends too soon is found out on the line after its last.
    let value =
        loader.document().map_err(|why| at(loader.line.min(lines(text).count().saturating_sub(1)), why))?;
    Ok((value, loader.layout))
}

struct Loader<'a> {
    parser: Parser<&'a [u8]>,
    is_masked: bool,
    /// From 0.
    line: usize,
    /// `None` while its value is being read.
    anchors: HashMap<String, Option<Value>>,
    budget: &'a mut Budget,
    /// The node whose value is being read.
    parent: Option<usize>,
    layout: Layout,
}

impl Loader<'_> {
    fn next(&mut self) -> Result<Event, String> {
        let mut event = self.parser.parse().map_err(|error| {
            self.line = error.problem_mark().map_or(self.line, |mark| mark.line as usize);
            format!("{} {}", error.problem(), error.context().unwrap_or_default()).trim_end().to_owned()
        })?;
        let [start, end] =
            [event.start_mark, event.end_mark].map(|at| (at.line as usize, at.column as usize));
        self.line = start.0;
        if let Event::Scalar { value, style, .. } = &mut event.data {
            if *style == ScalarStyle::Plain && dialect::is_masked_tag(value) {
                return Err("a tag needs a space after it; if this is text, quote it".into());
            }
            if self.is_masked {
                *value = dialect::unmask(value, *style == ScalarStyle::DoubleQuoted);
            }
            if value.contains('#') {
                // A block's first line is its header, which may have a comment.
                let is_block = matches!(style, ScalarStyle::Literal | ScalarStyle::Folded);
                self.layout.scalars.push(if is_block { (start.0 + 1, 0) } else { start }..end);
            }
        }
        Ok(event.data)
    }

    /// kubectl drops whatever follows the first document without a word, which can hardly be meant.
    fn document(&mut self) -> Result<Value, String> {
        let mut document = None;
        loop {
            let event = match self.next() {
                Err(why) if why.contains("<document start>") && document.is_some() => {
                    return Err("another document begins here with no --- before it".into());
                }
                event => event?,
            };
            match event {
                Event::StreamEnd => return Ok(document.unwrap_or_default()),
                Event::StreamStart { .. } | Event::DocumentStart { .. } | Event::DocumentEnd { .. } => {}
                first => _ = document.get_or_insert(self.value(first, 0)?),
            }
        }
    }

    fn value(&mut self, first: Event, depth: usize) -> Result<Value, String> {
        self.budget.spend(1, 0)?;
        let anchor = match &first {
            Event::Scalar { anchor, .. }
            | Event::SequenceStart { anchor, .. }
            | Event::MappingStart { anchor, .. } => anchor.clone(),
            _ => None,
        };
        self.anchors.extend(anchor.clone().map(|anchor| (anchor, None)));
        let value = match first {
            _ if depth > MAX_DEPTH => return Err("it is nested too deeply".into()),
            Event::Alias { anchor } => self.alias(&anchor, depth)?,
            Event::Scalar { value, style, tag, .. } => scalar(value, style, tag.as_deref())?,
            Event::SequenceStart { .. } => self.sequence(depth + 1)?.into(),
            Event::MappingStart { .. } => self.mapping(depth + 1)?.into(),
            _ => return Err("a value is missing".into()),
        };
        // An anchor of the same name inside it is the later one, and stands.
        if let Some(slot @ None) = anchor.and_then(|anchor| self.anchors.get_mut(&anchor)) {
            *slot = Some(copy(&value, depth, self.budget)?);
        }
        Ok(value)
    }

    /// Notes where the key or the item is, and reads its value.
    fn child(&mut self, step: String, line: usize, first: Event, depth: usize) -> Result<Value, String> {
        let parent = self.parent.replace(self.layout.nodes.len());
        self.layout.nodes.push(Node { line, parent, step });
        let value = self.value(first, depth);
        self.parent = parent;
        value
    }

    fn alias(&mut self, anchor: &str, depth: usize) -> Result<Value, String> {
        let value =
            self.anchors.get(anchor).ok_or_else(|| format!("there is no anchor &{anchor} before this"))?;
        copy(value.as_ref().ok_or("an anchor contains itself")?, depth, self.budget)
    }

    fn sequence(&mut self, depth: usize) -> Result<Vec<Value>, String> {
        let mut items = Vec::new();
        loop {
            match self.next()? {
                Event::SequenceEnd => {
                    items.shrink_to_fit();
                    return Ok(items);
                }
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
                Event::Scalar { value, plain_implicit, tag, .. }
                    if value == "<<"
                        && (plain_implicit || tag.as_deref().and_then(standard) == Some("merge")) =>
                {
                    None
                }
                first => Some(match self.value(first, depth)? {
                    Value::String(key) => key,
                    // kubectl keeps only so many digits of a key.
                    Value::Number(key) if key.is_f64() => {
                        (key.as_f64().unwrap_or_default() as f32).to_string()
                    }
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

/// A few lines of aliases of aliases can stand for billions of values, so each copy is paid for first.
fn copy(value: &Value, depth: usize, budget: &mut Budget) -> Result<Value, String> {
    fn pay(value: &Value, depth: usize, budget: &mut Budget) -> Option<()> {
        budget.spend(1, value.as_str().map_or(0, str::len)).ok().filter(|()| depth <= MAX_DEPTH)?;
        for (key, value) in value.as_object().into_iter().flatten() {
            budget.spend(1, key.len()).ok()?;
            pay(value, depth + 1, budget)?;
        }
        value.as_array().into_iter().flatten().try_for_each(|item| pay(item, depth + 1, budget))
    }
    pay(value, depth, budget).map(|()| value.clone()).ok_or("its aliases stand for too much".into())
}

/// The name of a tag such as `!!int`.
fn standard(tag: &str) -> Option<&str> {
    tag.strip_prefix("tag:yaml.org,2002:")
}

fn scalar(text: String, style: ScalarStyle, tag: Option<&str>) -> Result<Value, String> {
    match tag.map(standard) {
        Some(Some("binary")) => {
            let bytes = BASE64_STANDARD.decode(text.replace(['\r', '\n'], ""));
            let bytes = bytes.map_err(|_| "a !!binary value is not base64")?;
            // To kubectl each byte that is not UTF-8 is a character of its own.
            let pieces =
                bytes.utf8_chunks().map(|it| it.valid().to_owned() + &"\u{fffd}".repeat(it.invalid().len()));
            Ok(pieces.collect::<String>().into())
        }
        Some(Some(kind @ ("int" | "float" | "bool" | "null"))) => match (kind, scalar::resolve(&text)?) {
            ("int" | "float", value @ Value::Number(_)) if kind == "float" || !value.is_f64() => Ok(value),
            ("bool", value @ Value::Bool(_)) | ("null", value @ Value::Null) => Ok(value),
            _ => Err(format!("{text:?} is not a !!{kind}")),
        },
        None if style == ScalarStyle::Plain => scalar::resolve(&text),
        _ => Ok(text.into()),
    }
}
