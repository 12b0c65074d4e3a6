//! Reads and edits an object whose schema we know only in part. Paths have dots between their keys.

use serde_json::{Map, Value};

pub(crate) trait Object {
    /// Null if it is absent.
    fn at(&self, path: &str) -> &Value;

    /// Makes the maps on the way.
    fn slot(&mut self, path: &str) -> &mut Value;

    /// For a key that may have dots in it.
    fn entry(&mut self, key: &str) -> &mut Value;

    fn delete(&mut self, path: &str) -> Option<Value>;

    /// A list's items to edit. It does not make the list.
    fn each(&mut self, path: &str) -> impl Iterator<Item = &mut Value>;

    /// Makes the list if it is absent.
    fn edit_list(&mut self, path: &str, edit: impl FnOnce(&mut Vec<Value>)) {
        let slot = self.slot(path);
        let mut items = if let Value::Array(items) = slot.take() { items } else { Vec::new() };
        edit(&mut items);
        *slot = items.into();
    }

    fn set(&mut self, path: &str, value: impl Into<Value>) {
        *self.slot(path) = value.into();
    }

    /// Adds an item to a list, in place of the last one with its name, as the last is the one that counts.
    fn put(&mut self, path: &str, item: Value) {
        self.edit_list(path, |items| match items.iter_mut().rfind(|old| old.at("name") == item.at("name")) {
            Some(old) => *old = item,
            None => items.push(item),
        });
    }

    /// Adds an item to a list that has no equal one.
    fn include(&mut self, path: &str, item: Value) {
        self.edit_list(path, |items| items.extend((!items.contains(&item)).then_some(item)));
    }

    /// Empty if it is absent.
    fn text(&self, path: &str) -> &str {
        self.at(path).as_str().unwrap_or_default()
    }

    fn items(&self, path: &str) -> &[Value] {
        self.at(path).as_array().map_or(&[], Vec::as_slice)
    }

    fn named(&self, path: &str, name: &str) -> Option<&Value> {
        self.items(path).iter().rfind(|item| item.text("name") == name)
    }

    /// An entry of a map whose keys have dots in them, such as labels.
    fn lookup(&self, path: &str, key: &str) -> Option<&str> {
        self.at(path).get(key)?.as_str()
    }

    fn kind(&self) -> &str {
        self.text("kind")
    }

    fn name(&self) -> &str {
        self.text("metadata.name")
    }

    /// Its name, or what the server makes its name of.
    fn stem(&self) -> &str {
        self.at("metadata.generateName").as_str().map_or(self.name(), |stem| stem.trim_end_matches('-'))
    }

    /// As in "Job bert".
    fn title(&self) -> String {
        let name = if self.name().is_empty() { self.stem() } else { self.name() };
        format!("{} {name}", self.kind()).trim_end().into()
    }
}

fn pointer(path: &str) -> String {
    format!("/{}", path.replace('.', "/"))
}

impl Object for Value {
    fn at(&self, path: &str) -> &Value {
        path.split('.').try_fold(self, |value, key| value.get(key)).unwrap_or(&Value::Null)
    }

    fn slot(&mut self, path: &str) -> &mut Value {
        path.split('.').fold(self, Self::entry)
    }

    fn entry(&mut self, key: &str) -> &mut Value {
        match self {
            Value::Object(map) => map.entry(key).or_insert(Value::Null),
            other => {
                *other = Map::new().into();
                other.entry(key)
            }
        }
    }

    fn delete(&mut self, path: &str) -> Option<Value> {
        match path.rsplit_once('.') {
            Some((parent, key)) => self.pointer_mut(&pointer(parent))?.delete(key),
            None => self.as_object_mut()?.shift_remove(path),
        }
    }

    fn each(&mut self, path: &str) -> impl Iterator<Item = &mut Value> {
        self.pointer_mut(&pointer(path)).and_then(Value::as_array_mut).into_iter().flatten()
    }
}
