//! Renders a template over JSON, for the command line's `-t`.

use std::sync::Arc;

use gotmpl::Value;
use serde_json::Value as Json;

use crate::sockaddr::InterfaceAddress;
use crate::{Error, Host, Options, Template};

/// A template over data has nothing else to read.
struct Nowhere(jiff::Timestamp);

impl Host for Nowhere {
    fn env(&self, _name: &str) -> Option<String> {
        None
    }

    fn file(&self, _path: &str) -> Result<String, String> {
        Err("this template cannot read files".into())
    }

    fn interfaces(&self) -> Result<Vec<InterfaceAddress>, String> {
        Err("this template cannot read the host's interfaces".into())
    }

    fn now(&self) -> jiff::Timestamp {
        self.0
    }
}

/// Whole numbers stay whole, as they are in Nomad's own types.
fn convert(json: &Json) -> Value {
    match json {
        Json::Null => Value::Nil,
        Json::Bool(flag) => Value::Bool(*flag),
        Json::Number(it) => {
            it.as_i64().map_or(Value::Float(it.as_f64().unwrap_or(0.0)), Value::Int)
        }
        Json::String(text) => Value::String(text.as_str().into()),
        Json::Array(items) => Value::List(items.iter().map(convert).collect()),
        Json::Object(entries) => Value::Map(Arc::new(
            entries.iter().map(|(key, it)| (key.as_str().into(), convert(it))).collect(),
        )),
    }
}

/// Sprig's functions have their plain names here.
pub fn render_data(text: &str, data: &Json, now: jiff::Timestamp) -> Result<String, Error> {
    let template = Template::parse_with(text, &Options::default(), true)?;
    template.render_over(Arc::new(Nowhere(now)), &convert(data))
}

#[cfg(test)]
mod tests {
    #[test]
    fn data_is_the_dot_and_sprig_has_no_prefix() {
        let data = serde_json::json!([{"ID": "a", "Index": 12345678901_u64, "Tags": ["x", "y"]}]);
        let text =
            r#"{{range .}}{{upper .ID}} {{.Index}} {{join "," .Tags}} {{toJson .Tags}}{{end}}"#;
        let rendered = super::render_data(text, &data, jiff::Timestamp::UNIX_EPOCH);
        assert_eq!(rendered.unwrap(), r#"A 12345678901 x,y ["x","y"]"#);
    }
}
