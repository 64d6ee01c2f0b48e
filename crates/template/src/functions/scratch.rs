//! `scratch`: values that a template sets in one place and reads in another.

use std::sync::{Arc, Mutex, PoisonError};

use gotmpl::{TemplateError, Value};

use super::{Map, Outcome, flag, list, shown, text};
use crate::limits::weigh;

#[derive(Default)]
pub(crate) struct Scratch(Mutex<Map>);

impl Scratch {
    pub(super) fn methods(self: &Arc<Self>) -> Map {
        let method = |name: &'static str| {
            // A strong hold would never end if a template stored `scratch` in itself.
            let scratch = Arc::downgrade(self);
            let function = move |arguments: &[Value]| {
                let outcome =
                    scratch.upgrade().map_or(Ok(Value::Nil), |it| it.call(name, arguments));
                outcome.map_err(|why| {
                    TemplateError::Exec(format!("error calling scratch.{name}: {why}"))
                })
            };
            (name.into(), Value::Function(Arc::new(function)))
        };
        ["Key", "Get", "Set", "SetX", "MapSet", "MapSetX", "MapValues"].map(method).into()
    }

    fn call(&self, method: &str, arguments: &[Value]) -> Outcome {
        let mut values = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let Some((Value::String(key), rest)) = arguments.split_first() else {
            return Err("its first argument must be a string".into());
        };
        match (method, rest) {
            ("Key", []) => return flag(values.contains_key(key)),
            ("Get", []) => return Ok(values.get(key).cloned().unwrap_or(Value::Nil)),
            ("MapValues", []) => {
                let Some(Value::Map(entries)) = values.get(key) else { return list([]) };
                return list(entries.values().cloned());
            }
            ("Set", [value]) => drop(values.insert(key.clone(), value.clone())),
            ("SetX", [value]) => drop(values.entry(key.clone()).or_insert(value.clone())),
            ("MapSet" | "MapSetX", [name, value]) => {
                let stored = values.entry(key.clone()).or_insert(Value::Map(Arc::default()));
                let Value::Map(entries) = stored else {
                    return Err(format!("{key:?} is not a map"));
                };
                if method == "MapSet" || !entries.contains_key(&*shown(name)) {
                    Arc::make_mut(entries).insert(shown(name).into(), value.clone());
                }
                weigh(stored, 0)?;
            }
            _ => return Err(format!("it does not take {} arguments", arguments.len())),
        }
        text("")
    }
}
