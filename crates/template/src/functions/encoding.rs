//! Values to and from JSON, YAML and TOML, laid out as Go's libraries lay them out.

use std::collections::BTreeMap;

use base64::Engine;
use gotmpl::Value;
use serde_json::Value as Json;
use yaml_rust2::Yaml;
use yaml_rust2::parser::{Event, Parser};
use yaml_rust2::scanner::TScalarStyle;

use super::{Map, Outcome, fault, list, map, shown, text};
use crate::limits::{MAX_VALUE_DEPTH, weigh};

/// Up to here a float holds every whole number.
const EXACT_FLOATS: f64 = (1_u64 << 53) as f64;

pub(super) fn from_base64(engine: &impl Engine, encoded: &str) -> Outcome {
    from_bytes(engine.decode(encoded.replace(['\r', '\n'], "")).map_err(fault)?)
}

pub(super) fn from_bytes(bytes: Vec<u8>) -> Outcome {
    text(
        String::from_utf8(bytes)
            .map_err(|_| "the result is not UTF-8, and templates hold only text")?,
    )
}

/// Every number is a float, as in Go.
pub(super) fn from_json(json: &str) -> Outcome {
    let json = serde_json::from_str(json.trim_start_matches('\u{feff}')).map_err(fault)?;
    Ok(convert(&json, false))
}

/// For what the API gives. Whole numbers stay whole, as they are in Nomad's own types.
pub(crate) fn from_data(data: &Json) -> Value {
    convert(data, true)
}

fn convert(json: &Json, keeps_whole: bool) -> Value {
    match json {
        Json::Null => Value::Nil,
        Json::Bool(flag) => Value::Bool(*flag),
        Json::Number(number) => match number.as_i64().filter(|_| keeps_whole) {
            Some(whole) => Value::Int(whole),
            None => Value::Float(number.as_f64().unwrap_or_default()),
        },
        Json::String(text) => Value::String(text.as_str().into()),
        Json::Array(items) => {
            Value::List(items.iter().map(|it| convert(it, keeps_whole)).collect())
        }
        Json::Object(entries) => {
            let entries =
                entries.iter().map(|(key, it)| (key.as_str().into(), convert(it, keeps_whole)));
            Value::Map(Map::from_iter(entries).into())
        }
    }
}

fn as_json(value: &Value) -> Json {
    match value {
        Value::Bool(flag) => (*flag).into(),
        Value::Int(number) => (*number).into(),
        Value::Uint(number) => (*number).into(),
        Value::Float(number) if number.fract() == 0.0 && number.abs() < EXACT_FLOATS => {
            (*number as i64).into()
        }
        Value::Float(number) => (*number).into(),
        Value::String(text) => (**text).into(),
        Value::List(items) => items.iter().map(as_json).collect(),
        Value::Map(entries) => {
            entries.iter().map(|(key, value)| (&**key, as_json(value))).collect()
        }
        _ => Json::Null,
    }
}

pub(super) fn to_json(value: &Value, is_pretty: bool) -> Result<String, String> {
    let json = as_json(value);
    if is_pretty {
        serde_json::to_string_pretty(&json).map_err(fault)
    } else {
        Ok(json.to_string())
    }
}

pub(super) fn escape_html(json: &str) -> String {
    json.replace('<', "\\u003c").replace('>', "\\u003e").replace('&', "\\u0026")
}

/// Reads the first document. An alias shares its anchor's value, and each value is weighed as it is
/// made, so that a few lines of aliases cannot become gigabytes.
pub(super) fn from_yaml(yaml: &str) -> Outcome {
    let mut parser = Parser::new_from_str(yaml.trim_start_matches('\u{feff}'));
    let (mut open, mut anchors) = (Vec::<(usize, Vec<Value>)>::new(), BTreeMap::new());
    loop {
        let (anchor, value) = match parser.next_token().map_err(fault)?.0 {
            Event::StreamEnd => return Ok(Value::Nil),
            Event::Scalar(word, TScalarStyle::Plain, anchor, _) => (anchor, yaml_word(&word)),
            Event::Scalar(quoted, _, anchor, _) => (anchor, text(quoted)?),
            Event::Alias(anchor) => {
                (0, anchors.get(&anchor).cloned().ok_or("an alias is inside its own anchor")?)
            }
            Event::SequenceStart(..) | Event::MappingStart(..) if open.len() >= MAX_VALUE_DEPTH => {
                return Err(format!("it is nested more than {MAX_VALUE_DEPTH} deep"));
            }
            Event::SequenceStart(anchor, _) | Event::MappingStart(anchor, _) => {
                open.push((anchor, Vec::new()));
                continue;
            }
            end @ (Event::SequenceEnd | Event::MappingEnd) => {
                let (anchor, members) = open.pop().unwrap_or_default();
                (
                    anchor,
                    if end == Event::SequenceEnd {
                        list(members)?
                    } else {
                        yaml_mapping(&members)?
                    },
                )
            }
            _ => continue,
        };
        weigh(&value, open.len())?;
        anchors.insert(anchor, value.clone());
        match open.last_mut() {
            Some((_, members)) => members.push(value),
            None => return Ok(value),
        }
    }
}

/// Go's library reads YAML 1.1, in which `yes` and `off` are booleans.
fn yaml_word(word: &str) -> Value {
    match (word.to_ascii_lowercase().as_str(), Yaml::from_str(word)) {
        ("y" | "yes" | "on" | "true", _) => Value::Bool(true),
        ("n" | "no" | "off" | "false", _) => Value::Bool(false),
        ("" | "~" | "null", _) => Value::Nil,
        (_, Yaml::Integer(number)) => Value::Int(number),
        (_, other) => other.as_f64().map_or(Value::String(word.into()), Value::Float),
    }
}

fn yaml_mapping(members: &[Value]) -> Outcome {
    let mut entries = Map::new();
    for [key, value] in members.as_chunks().0 {
        match (key.as_str(), value) {
            (Some("<<"), Value::Map(merged)) => {
                entries = Map::clone(merged).into_iter().chain(entries).collect()
            }
            _ => drop(entries.insert(shown(key).into(), value.clone())),
        }
    }
    map(entries)
}

/// The first line carries on where the caller stopped; the others start at `margin`.
pub(super) fn to_yaml(value: &Value, margin: usize) -> String {
    let next_line = |margin: usize| format!("\n{:margin$}", "");
    let lines: Vec<String> = match value {
        Value::List(items) if !items.is_empty() => {
            items.iter().map(|item| format!("- {}", to_yaml(item, margin + 2))).collect()
        }
        Value::Map(entries) if !entries.is_empty() => (entries.iter())
            .map(|(key, value)| match (yaml_text(key), value) {
                (key, Value::List(_)) if value.is_truthy() => {
                    format!("{key}:{}{}", next_line(margin), to_yaml(value, margin))
                }
                (key, Value::Map(_)) if value.is_truthy() => {
                    format!("{key}:{}{}", next_line(margin + 2), to_yaml(value, margin + 2))
                }
                (key, _) => format!("{key}: {}", to_yaml(value, margin + 2)),
            })
            .collect(),
        Value::String(text) => vec![yaml_text(text)],
        other => vec![as_json(other).to_string()],
    };
    lines.join(&next_line(margin))
}

fn yaml_text(text: &str) -> String {
    let is_numeric = text.chars().all(|letter| letter.is_ascii_digit() || ":_-".contains(letter));
    let has_syntax = text.starts_with(|first| ",[]{}#&*!|>'\"%@` ".contains(first))
        || ["- ", "? ", "---", "..."].iter().any(|start| format!("{text} ").starts_with(start))
        || text.ends_with([':', ' '])
        || text.contains(": ")
        || text.contains(" #");
    if is_numeric || yaml_word(text).as_str().is_none() || text.contains(char::is_control) {
        Json::from(text).to_string()
    } else if has_syntax {
        format!("'{}'", text.replace('\'', "''"))
    } else {
        text.to_owned()
    }
}

/// A table's plain keys come before its tables, and each level is indented by two.
pub(super) fn to_toml(table: &Map, path: &[String]) -> String {
    let margin = "  ".repeat(path.len());
    let (mut plain, mut tables) = (String::new(), String::new());
    for (key, value) in table {
        let below = [path, &[toml_key(key)]].concat();
        let name = below.join(".");
        match value {
            Value::Nil => {}
            Value::Map(inner) => {
                tables += &format!(
                    "{}{margin}[{name}]\n{}",
                    if path.is_empty() { "\n" } else { "" },
                    to_toml(inner, &below)
                );
            }
            Value::List(items) if matches!(items.first(), Some(Value::Map(_))) => {
                for item in items.iter() {
                    let Value::Map(inner) = item else { continue };
                    tables += &format!("\n{margin}[[{name}]]\n{}", to_toml(inner, &below));
                }
            }
            _ => plain += &format!("{margin}{} = {}\n", toml_key(key), toml_value(value)),
        }
    }
    plain + &tables
}

fn toml_key(key: &str) -> String {
    let is_bare = !key.is_empty()
        && key.chars().all(|letter| letter.is_ascii_alphanumeric() || "_-".contains(letter));
    if is_bare { key.to_owned() } else { Json::from(key).to_string() }
}

fn toml_value(value: &Value) -> String {
    match value {
        Value::List(items) => {
            format!("[{}]", Vec::from_iter(items.iter().map(toml_value)).join(", "))
        }
        Value::Map(entries) => {
            let pairs = entries
                .iter()
                .map(|(key, value)| format!("{} = {}", toml_key(key), toml_value(value)));
            format!("{{{}}}", Vec::from_iter(pairs).join(", "))
        }
        Value::Float(number) => format!("{number:?}"),
        other => as_json(other).to_string(),
    }
}
