//! Turns aws-node-termination-handler's Helm values into lastcall's. No I/O.

mod counterparts;
mod differences;
mod read;
mod secrets;

use serde::Serialize;
use serde_json::{Map, Value};

use crate::model::{Mistake, parse_switch};

pub use read::LARGEST_FILE;

#[derive(Default, Serialize)]
pub struct Migration {
    pub values: Value,
    /// They never quote a value, since any may be a secret.
    pub notes: Vec<Note>,
    /// Settings that have no counterpart, and are off or unused as they are.
    pub unused: Vec<String>,
}

#[derive(Serialize)]
pub struct Note {
    pub setting: String,
    pub text: String,
}

/// The old settings that are still to be dealt with, and the result so far.
struct Migrator {
    old: Map<String, Value>,
    is_queue_mode: bool,
    result: Migration,
}

pub fn migrate(file: &[u8]) -> Result<Migration, Mistake> {
    let mut migrator = Migrator { old: read::values(file)?, is_queue_mode: false, result: Migration::default() };
    migrator.result.values = Map::new().into();
    if !migrator.old.is_empty() && !read::has_distinctive_key(&migrator.old) {
        migrator.note("This file", "It has only settings that other charts have too. Check that it is the right one.");
    }
    migrator.is_queue_mode = migrator.switch("enableSqsTerminationDraining") == Some(true);
    migrator.carry_over();
    migrator.name_differences();
    Ok(migrator.result)
}

/// Helm's templates take these for "not set".
fn is_empty(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::String(text) => text.trim().is_empty(),
        Value::Array(items) => items.is_empty(),
        Value::Object(fields) => fields.is_empty(),
        Value::Bool(_) | Value::Number(_) => false,
    }
}

/// The chart passes most values on as text, so `120` and `"120"` are the same.
fn as_text(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), |text| text.trim().to_owned())
}

impl Migrator {
    /// `path` may lead into a map, as `image.pullPolicy` does.
    fn take(&mut self, path: &str) -> Option<Value> {
        let value = match path.split_once('.') {
            Some((parent, key)) => self.old.get_mut(parent)?.as_object_mut()?.remove(key),
            None => self.old.remove(path),
        };
        value.filter(|value| !is_empty(value))
    }

    /// A value that cannot be read, such as a placeholder, is named and left out.
    fn read<T>(&mut self, path: &str, expected: &str, parse: impl Fn(&Value) -> Option<T>) -> Option<T> {
        let parsed = parse(&self.take(path)?);
        if parsed.is_none() {
            self.note(path, format!("Left out, since it is not {expected}."));
        }
        parsed
    }

    fn switch(&mut self, path: &str) -> Option<bool> {
        self.read(path, "true or false", |value| parse_switch(&as_text(value)).ok())
    }

    fn set(&mut self, path: &str, value: impl Into<Value>) {
        *path.split('.').fold(&mut self.result.values, |parent, key| &mut parent[key]) = value.into();
    }

    fn note(&mut self, setting: &str, text: impl Into<String>) {
        self.result.notes.push(Note { setting: setting.to_owned(), text: text.into() });
    }
}
