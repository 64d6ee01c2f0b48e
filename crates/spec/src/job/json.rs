//! Reads a job in the API's JSON, bare or wrapped in `{"Job": ...}`.

use serde_json::Value;
use waggon_model::job::Job;
use waggon_model::schema::Kind;

use crate::document::{Data, Node};
use crate::placed::{Placed, Shape};
use crate::source::{Cursor, Fault};

pub(super) fn read(cursor: Cursor<'_>) -> Result<Placed, Fault> {
    let root = crate::hcl1::parse_json(cursor)?;
    let wrapped = match &root.data {
        Data::Body(entries) => {
            entries.iter().find(|entry| entry.name.text.eq_ignore_ascii_case("Job"))
        }
        _ => None,
    };
    Ok(place(Kind::Block(Job::SCHEMA), wrapped.map_or(&root, |entry| &entry.value)))
}

/// Keeps every value as it is, and spells known keys as the schema does, so that paths find them.
fn place(kind: Kind, node: &Node) -> Placed {
    let member = match kind {
        Kind::List(member) | Kind::Map(member) => *member,
        _ => Kind::FreeForm,
    };
    let shape = match &node.data {
        Data::Null => Shape::Leaf(Value::Null),
        Data::Bool(value) => Shape::Leaf((*value).into()),
        Data::Number(number) => Shape::Leaf(number.to_json()),
        Data::Text(text) => Shape::Leaf(text.as_str().into()),
        Data::List(items) => Shape::List(items.iter().map(|item| place(member, item)).collect()),
        Data::Body(entries) => {
            let entries = entries.iter().map(|entry| {
                let key = match kind {
                    Kind::Block(block) => block.json_key(&entry.name.text),
                    _ => None,
                };
                let (name, kind) =
                    key.map_or((entry.name.text.as_str(), member), |key| (key.json, key.kind));
                (name.to_owned(), place(kind, &entry.value))
            });
            Shape::Map(entries.collect())
        }
    };
    Placed { span: node.span, shape }
}
