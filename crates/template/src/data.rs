//! Renders a template over JSON, for the command line's `-t`.

use std::sync::Arc;

use serde_json::Value as Json;

use crate::functions::from_data;
use crate::sockaddr::InterfaceAddress;
use crate::{Error, Host, Options, Query, Template};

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

    fn data(&self, query: &Query) -> Result<Arc<Json>, String> {
        Err(self.missing(query))
    }

    fn missing(&self, _query: &Query) -> String {
        "this template cannot read from the cluster".into()
    }
}

/// Sprig's functions have their plain names here.
pub fn render_data(text: &str, data: &Json, now: jiff::Timestamp) -> Result<String, Error> {
    let template = Template::parse_with(text, &Options::default(), true)?;
    template.render_over(Arc::new(Nowhere(now)), &from_data(data))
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
