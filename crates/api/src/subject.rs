//! Notes the names in a request's body as it is read, for the audit log.

use std::sync::{Arc, OnceLock};

use serde_json::{Map, Value};

/// This is longer than any name that is accepted.
const LONGEST_NAME: usize = 512;

/// What a request's body names, once that has been read.
#[derive(Clone, Default)]
pub(crate) struct Subject(Arc<OnceLock<Value>>);

impl Subject {
    pub(crate) fn note(&self, body: &Map<String, Value>) {
        const NAMES: [&str; 6] =
            ["ID", "Name", "Namespace", "JobID", "AccessorID", "AuthMethodName"];
        let is_wrapper =
            |key: &str| ["Job", "Volume"].iter().any(|it| it.eq_ignore_ascii_case(key));
        let inner = body.iter().find(|(key, _)| is_wrapper(key));
        let named = inner.and_then(|(_, inner)| inner.as_object()).unwrap_or(body).iter();
        let named = named.filter(|(key, value)| {
            NAMES.iter().any(|name| name.eq_ignore_ascii_case(key))
                && value.as_str().is_some_and(|text| (1..=LONGEST_NAME).contains(&text.len()))
        });
        let _ = self.0.set(named.map(|(key, value)| (key.to_lowercase(), value.clone())).collect());
    }

    /// Gives the names, if the body has been read.
    pub(crate) fn names(&self) -> Option<&Value> {
        self.0.get()
    }
}
