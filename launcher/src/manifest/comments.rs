//! A document's comments, each held by the key or the item that it stands beside.
//!
//! The libraries that edit YAML in place keep aliases, and one copy of an alias often has to change alone.

use std::collections::BTreeMap;

use serde_json::Value;

use super::Object;

/// A line and a column.
pub(super) type Position = (usize, usize);

/// Where a parser found the parts of a document.
#[derive(Default)]
pub(super) struct Layout {
    /// Each key and item, in the order of the text, with its line and its path.
    pub nodes: Vec<(usize, Vec<String>)>,
    /// A `#` in one of these begins no comment.
    pub scalars: Vec<std::ops::Range<Position>>,
}

#[derive(Clone, Default)]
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
        let mut root = Self::default();
        for (number, line) in (1..).zip(text.lines()) {
            let is_quoted = |at: Position| {
                let next = scalars.partition_point(|span| span.end <= at);
                scalars.get(next).is_some_and(|span| span.contains(&at))
            };
            let begins = |&(column, (before, c)): &(usize, (char, char))| {
                c == '#' && matches!(before, ' ' | '\t') && !is_quoted((number, column))
            };
            let Some((column, _)) =
                " ".chars().chain(line.chars()).zip(line.chars()).enumerate().find(begins)
            else {
                continue;
            };
            let comment =
                line.chars().skip(column).filter(|c| super::scalar::is_printable(*c)).collect::<String>();
            let (earlier, later) = nodes.split_at(nodes.partition_point(|(at, _)| *at <= number));
            let is_alone = line.trim_start().starts_with('#');
            match (earlier.last().filter(|_| !is_alone), later.first()) {
                (Some((_, path)), _) => {
                    let holder = root.at(path);
                    holder.above.extend(holder.beside.replace(comment));
                }
                (None, Some((_, path))) => root.at(path).above.push(comment),
                (None, None) => root.below.push(comment),
            }
        }
        root
    }

    fn at(&mut self, path: &[String]) -> &mut Self {
        path.iter().fold(self, |node, step| node.children.entry(step.clone()).or_default())
    }

    pub(super) fn take(&mut self, step: &str) -> Self {
        self.children.remove(step).unwrap_or_default()
    }

    /// Follows an edit. The comments of what is gone go to what held it.
    pub(super) fn moved(mut self, old: &Value, new: &Value) -> Self {
        for (step, child) in std::mem::take(&mut self.children) {
            match successor(&step, old, new).filter(|(step, ..)| !self.children.contains_key(step)) {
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

/// Where a key or an item has gone, with its old and its new value.
fn successor<'a>(step: &str, old: &'a Value, new: &'a Value) -> Option<(String, &'a Value, &'a Value)> {
    match (old, new) {
        (Value::Object(old), Value::Object(new)) => {
            let was = old.get(step)?;
            let is_renamed = |(key, now): &(&String, &Value)| {
                !old.contains_key(*key) && !was.at("template").is_null() && !now.at("template").is_null()
            };
            let (key, now) = new.get_key_value(step).or_else(|| new.iter().find(is_renamed))?;
            Some((key.clone(), was, now))
        }
        (Value::Array(old), Value::Array(new)) => {
            let index: usize = step.parse().ok()?;
            let was = old.get(index)?;
            // An item of a List has its name in its metadata.
            let name = |it: &'a Value| [it.text("name"), it.kind(), it.name()];
            let is_alike = |it: &'a Value| it == was || (name(was) != [""; 3] && name(it) == name(was));
            let earlier = old.iter().take(index).filter(|it| is_alike(it)).count();
            let (index, now) = new.iter().enumerate().filter(|(_, it)| is_alike(it)).nth(earlier)?;
            Some((index.to_string(), was, now))
        }
        _ => None,
    }
}
