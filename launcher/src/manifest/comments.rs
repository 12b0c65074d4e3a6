//! A document's comments, each held by the key or the item that it stands beside.
//!
//! The libraries that edit YAML in place keep aliases, and one copy of an alias often has to change alone.

use std::collections::{BTreeMap, HashMap};

use serde_json::Value;

use super::Object;

/// A line and a column, from 0.
pub(super) type Position = (usize, usize);

/// Where a parser found the parts of a document.
#[derive(Default)]
pub(super) struct Layout {
    /// Each key and item, in the order of the text.
    pub nodes: Vec<Node>,
    /// A `#` in one of these begins no comment.
    pub scalars: Vec<std::ops::Range<Position>>,
}

pub(super) struct Node {
    pub line: usize,
    /// Its place among the nodes.
    pub parent: Option<usize>,
    /// Its key, or its index.
    pub step: String,
}

/// As the parser counts them.
pub(super) fn lines(text: &str) -> impl Iterator<Item = &str> {
    text.split_terminator(['\n', '\u{85}', '\u{2028}', '\u{2029}'])
}

#[derive(Default)]
pub(super) struct Comments {
    pub above: Vec<String>,
    pub beside: Option<String>,
    /// After the whole document.
    pub below: Vec<String>,
    /// By key, or by index.
    children: BTreeMap<String, Comments>,
}

impl Comments {
    pub(super) fn find(text: &str, Layout { nodes, scalars }: &Layout) -> Self {
        // By node. The document's own are under `None`.
        let mut found = BTreeMap::<Option<usize>, Self>::new();
        for (number, line) in lines(text).enumerate() {
            let is_quoted = |at: Position| {
                let next = scalars.partition_point(|span| span.end <= at);
                scalars.get(next).is_some_and(|span| span.contains(&at))
            };
            let begins = |&(column, c): &(usize, char)| c == '#' && !is_quoted((number, column));
            let Some((column, _)) = line.chars().enumerate().find(begins) else { continue };
            let comment =
                line.chars().skip(column).filter(|c| super::scalar::is_printable(*c)).collect::<String>();
            let next = nodes.partition_point(|node| node.line <= number);
            let is_alone = line.trim_start().starts_with('#');
            match next.checked_sub(1).filter(|_| !is_alone) {
                Some(last) => {
                    let holder = found.entry(Some(last)).or_default();
                    holder.above.extend(holder.beside.replace(comment));
                }
                None if next < nodes.len() => found.entry(Some(next)).or_default().above.push(comment),
                None => found.entry(None).or_default().below.push(comment),
            }
        }
        // A node comes after its parent, so each is whole when its turn comes.
        while let Some((index, comments)) = found.pop_last() {
            let Some(Node { parent, step, .. }) = index.and_then(|index| nodes.get(index)) else {
                return comments;
            };
            let siblings = &mut found.entry(*parent).or_default().children;
            match siblings.get_mut(step) {
                Some(repeated) => repeated.above.extend(comments.all()),
                None => _ = siblings.insert(step.clone(), comments),
            }
        }
        Self::default()
    }

    pub(super) fn take(&mut self, step: &str) -> Self {
        self.children.remove(step).unwrap_or_default()
    }

    /// Follows an edit. The comments of what is gone go to what held it.
    pub(super) fn moved(mut self, old: &Value, new: &Value) -> Self {
        let mut successors = if self.children.is_empty() { HashMap::new() } else { successors(old, new) };
        for (step, child) in std::mem::take(&mut self.children) {
            match successors.remove(&step).filter(|(step, ..)| !self.children.contains_key(step)) {
                Some((step, old, new)) => _ = self.children.insert(step, child.moved(old, new)),
                None => self.above.extend(child.all()),
            }
        }
        self
    }

    fn all(self) -> Vec<String> {
        self.above
            .into_iter()
            .chain(self.beside)
            .chain(self.children.into_values().flat_map(Self::all))
            .collect()
    }
}

/// Where each key or item has gone, with its old and its new value.
fn successors<'a>(old: &'a Value, new: &'a Value) -> HashMap<String, (String, &'a Value, &'a Value)> {
    match (old, new) {
        (Value::Object(old), Value::Object(new)) => {
            let has_template = |value: &Value| !value.at("template").is_null();
            let renamed = new.iter().find(|(key, now)| !old.contains_key(*key) && has_template(now));
            let follow = |(step, was): (&String, &'a Value)| {
                let (key, now) = new.get_key_value(step).or(renamed.filter(|_| has_template(was)))?;
                Some((step.clone(), (key.clone(), was, now)))
            };
            old.iter().filter_map(follow).collect()
        }
        (Value::Array(old), Value::Array(new)) => {
            let identity = |it: &'a Value| {
                // An item of a List has its name in its metadata.
                let name = [it.text("name"), it.kind(), it.name()];
                (name, (name == [""; 3]).then_some(it))
            };
            let mut alike = HashMap::<_, Vec<_>>::new();
            for (index, now) in new.iter().enumerate().rev() {
                alike.entry(identity(now)).or_default().push((index, now));
            }
            let follow = |(step, was): (usize, &'a Value)| {
                let (index, now) = alike.get_mut(&identity(was))?.pop()?;
                Some((step.to_string(), (index.to_string(), was, now)))
            };
            old.iter().enumerate().filter_map(follow).collect()
        }
        _ => HashMap::new(),
    }
}
