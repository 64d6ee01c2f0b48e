//! Fields that a value has beside its content, as Go's values have methods: a variable's item
//! prints as its text and also has `.Key`. The engine has no such values, so they are kept here.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};

use gotmpl::{MissingKey, TemplateError, Value};

/// Only the uses of these names are sent here.
#[rustfmt::skip]
pub(crate) const NAMES: [&str; 14] = [
    "CreateIndex", "CreateTime", "ItemsMap", "Key", "Keys", "Metadata", "ModifyIndex", "ModifyTime",
    "Namespace", "Parent", "Path", "Tuples", "Value", "Values",
];

type Map = BTreeMap<Arc<str>, Value>;

/// By the address of the value's content. Each entry holds the value, so no address is used twice.
#[derive(Default)]
pub(crate) struct Fields(Mutex<BTreeMap<usize, (Value, Map)>>);

fn identity(value: &Value) -> Option<usize> {
    match value {
        Value::String(text) => Some(Arc::as_ptr(text).addr()),
        Value::Map(entries) => Some(Arc::as_ptr(entries).addr()),
        _ => None,
    }
}

impl Fields {
    pub(crate) fn add(&self, value: &Value, fields: Map) {
        let mut all = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        all.extend(identity(value).map(|identity| (identity, (value.clone(), fields))));
    }

    /// A map's own entry wins. Where there is neither, it does as the engine does.
    pub(crate) fn get(
        &self,
        value: &Value,
        name: &str,
        missing_key: MissingKey,
    ) -> Result<Value, TemplateError> {
        let all = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let added = || all.get(&identity(value)?)?.1.get(name);
        match (value.field(name).or_else(added), value) {
            (Some(found), _) => Ok(found.clone()),
            (None, Value::Map(_)) if matches!(missing_key, MissingKey::Error) => {
                Err(TemplateError::MissingKey { key: name.to_owned() })
            }
            (None, Value::Map(_) | Value::Nil) => Ok(Value::Nil),
            (None, other) => Err(TemplateError::Exec(format!(
                "can't evaluate field {name} in type {}",
                other.type_name()
            ))),
        }
    }
}
