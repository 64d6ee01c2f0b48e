//! Shows values with their types, as the `spew_` functions do.

use crate::print::{self, Spec};
use crate::text::{append, joined, quote};
use crate::value::Value;

pub(crate) fn dump(values: &[Value]) -> Result<Vec<u8>, String> {
    let mut output = Vec::new();
    for value in values {
        write(&mut output, value, 0)?;
        append(&mut output, "\n")?;
    }
    Ok(output)
}

fn type_name(value: &Value) -> &'static str {
    if *value == Value::Nil { "interface {}" } else { value.type_name() }
}

fn write(output: &mut Vec<u8>, value: &Value, depth: usize) -> Result<(), String> {
    append(output, format!("({}) ", type_name(value)))?;
    let length = match value {
        Value::Text(text) if !text.is_empty() => format!("(len={}) ", text.len()),
        Value::List(list) if value.is_true() => format!("(len={0} cap={0}) ", list.items.len()),
        Value::Map(map) if value.is_true() => format!("(len={}) ", map.entries().len()),
        _ => String::new(),
    };
    append(output, length)?;
    let members: Vec<(Option<Value>, Value)> = match value {
        Value::Text(text) => return append(output, quote(text, '"', false)),
        Value::List(list) if list.is_nil => return append(output, "<nil>"),
        Value::List(list) => list.items.iter().map(|item| (None, item.clone())).collect(),
        Value::Map(map) => {
            map.entries().iter().map(|(k, v)| (Some(k.to_value()), v.clone())).collect()
        }
        Value::Record(record) if record.text.is_none() => {
            record.fields.iter().map(|(k, v)| (Some(Value::text(k)), v.clone())).collect()
        }
        _ => return append(output, print::plain(value)?),
    };
    append(output, "{\n")?;
    for (position, (key, member)) in members.iter().enumerate() {
        append(output, " ".repeat(depth + 1))?;
        if let Some(key) = key {
            match value {
                Value::Record(_) => append(output, print::plain(key)?)?,
                _ => write(output, key, depth + 1)?,
            }
            append(output, ": ")?;
        }
        write(output, member, depth + 1)?;
        append(output, if position + 1 < members.len() { ",\n" } else { "\n" })?;
    }
    append(output, format!("{}}}", " ".repeat(depth)))
}

/// Under spew, `%v` ignores its width and `%#v` shows types in parentheses.
pub(crate) fn verb(spec: &Spec, value: &Value) -> Option<Result<Vec<u8>, String>> {
    (spec.verb == 'v').then(|| if spec.sharp { typed(value) } else { print::plain(value) })
}

fn typed(value: &Value) -> Result<Vec<u8>, String> {
    // Only the members of a collection of anything show their own types.
    let member = if value.type_name().ends_with("{}") { typed } else { print::plain };
    let (opening, parts, closing): (_, Result<Vec<_>, String>, _) = match value {
        Value::List(list) => ("[", list.items.iter().map(member).collect(), "]"),
        Value::Map(map) => {
            let entries = map.entries();
            let pairs = entries.iter().map(|(k, v)| joined([&*k.to_bytes(), &member(v)?], ":"));
            ("map[", pairs.collect(), "]")
        }
        _ => ("", print::plain(value).map(|text| vec![text]), ""),
    };
    let start = format!("({}){opening}", type_name(value));
    joined([start.as_bytes(), &joined(parts?, " ")?, closing.as_bytes()], "")
}
