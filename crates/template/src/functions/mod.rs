//! The functions of templates, and how they read their arguments.

mod catalog;
mod consul;
mod consul_data;
mod encoding;
mod scratch;
mod sprig;
mod time;
mod variables;
mod vault;

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::Arc;

use gotmpl::Value;
use regex::Regex;
use waggon_model::job::Template;

pub(crate) use encoding::from_data;
pub(crate) use scratch::Scratch;

use crate::limits::{ITEM_BYTES, within};
use crate::render::Run;

type Outcome = Result<Value, String>;
type Map = BTreeMap<Arc<str>, Value>;
/// Its names with spaces between them, how many arguments it takes, and what it does.
pub(crate) type Function = (&'static str, RangeInclusive<usize>, fn(&Call<'_>) -> Outcome);

const MANY: usize = usize::MAX;

/// A template that names one of these parses, and fails only if it gets that far.
const ABSENT: Function = ("", 0..=MANY, |_| Err("waggon does not support this function".into()));
const ACTS_ON_HOST: Function = ("plugin writeToFile", 0..=MANY, |_| {
    Err("waggon's templates neither run programs nor write files".into())
});

pub(crate) fn find(name: &str) -> Option<&'static Function> {
    let is_named = |(names, ..): &&Function, name: &str| names.split(' ').any(|own| own == name);
    match name.strip_prefix("sprig_") {
        // Sprig's `mustX` is its `x` with an error in place of a panic, and both fail a template.
        Some(name) => {
            let plain = name
                .strip_prefix("must")
                .and_then(|rest| Some(rest.get(..1)?.to_lowercase() + &rest[1..]));
            let name = plain.as_deref().unwrap_or(name);
            sprig::TABLES.into_iter().flatten().find(|function| is_named(function, name))
        }
        None if Template::ABSENT_FUNCTIONS.contains(&name) => Some(&ABSENT),
        None => consul::FUNCTIONS
            .iter()
            .chain(catalog::FUNCTIONS)
            .chain(consul_data::FUNCTIONS)
            .chain(variables::FUNCTIONS)
            .chain(vault::FUNCTIONS)
            .chain([&ACTS_ON_HOST])
            .find(|function| is_named(function, name)),
    }
}

pub(crate) fn call((_, takes, body): &Function, call: &Call<'_>) -> Outcome {
    match (call.arguments.len(), *takes.start(), *takes.end()) {
        (count, ..) if takes.contains(&count) => body(call),
        (count, least, most) if least == most => {
            Err(format!("it takes {least} arguments, not {count}"))
        }
        (count, least, MANY) => Err(format!("it takes at least {least} arguments, not {count}")),
        (count, least, most) => Err(format!("it takes {least} to {most} arguments, not {count}")),
    }
}

/// The number of arguments is checked before a function runs.
pub(crate) struct Call<'a> {
    pub run: &'a Run,
    pub arguments: &'a [Value],
}

impl std::ops::Index<usize> for Call<'_> {
    type Output = Value;

    fn index(&self, position: usize) -> &Value {
        &self.arguments[position]
    }
}

impl Call<'_> {
    fn wrong(&self, position: usize, wanted: &str) -> String {
        format!("argument {} must be {wanted}, not {}", position + 1, self[position].type_name())
    }

    fn text(&self, position: usize) -> Result<&str, String> {
        self[position].as_str().ok_or_else(|| self.wrong(position, "a string"))
    }

    fn optional_text(&self, position: usize) -> Result<&str, String> {
        if position < self.arguments.len() { self.text(position) } else { Ok("") }
    }

    fn int(&self, position: usize) -> Result<i64, String> {
        match self[position] {
            Value::Int(number) => Ok(number),
            Value::Uint(number) => Ok(number as i64),
            Value::Float(number) if number.fract() == 0.0 => Ok(number as i64),
            _ => Err(self.wrong(position, "a whole number")),
        }
    }

    fn count(&self, position: usize) -> Result<usize, String> {
        self.int(position)?
            .try_into()
            .map_err(|_| format!("argument {} must not be negative", position + 1))
    }

    fn list(&self, position: usize) -> Result<&[Value], String> {
        match &self[position] {
            Value::List(items) => Ok(items),
            Value::Nil => Ok(&[]),
            _ => Err(self.wrong(position, "a list")),
        }
    }

    fn map(&self, position: usize) -> Result<Map, String> {
        match &self[position] {
            Value::Map(entries) => Ok(Map::clone(entries)),
            Value::Nil => Ok(Map::new()),
            _ => Err(self.wrong(position, "a map")),
        }
    }

    fn regex(&self, position: usize) -> Result<Regex, String> {
        Regex::new(self.text(position)?).map_err(fault)
    }
}

/// Those of a JSON list. `null` has none.
fn items(data: &serde_json::Value) -> impl Iterator<Item = &serde_json::Value> {
    data.as_array().into_iter().flatten()
}

fn string(data: &serde_json::Value) -> &str {
    data.as_str().unwrap_or_default()
}

fn fault(error: impl ToString) -> String {
    error.to_string()
}

fn text(text: impl AsRef<str>) -> Outcome {
    Ok(Value::String(text.as_ref().into()))
}

fn flag(flag: bool) -> Outcome {
    Ok(Value::Bool(flag))
}

/// Stops at the size limit, so that an endless series is refused and not collected.
fn list(items: impl IntoIterator<Item = Value>) -> Outcome {
    let counted =
        items.into_iter().enumerate().map(|(count, item)| within(count * ITEM_BYTES).map(|_| item));
    Ok(Value::List(counted.collect::<Result<_, _>>()?))
}

fn texts(items: impl IntoIterator<Item = impl AsRef<str>>) -> Outcome {
    list(items.into_iter().map(|item| Value::String(item.as_ref().into())))
}

fn map(entries: Map) -> Outcome {
    Ok(Value::Map(Arc::new(entries)))
}

/// As Go prints it, but nothing for nil.
fn shown(value: &Value) -> String {
    if matches!(value, Value::Nil) { String::new() } else { value.to_string() }
}

/// Joins pieces, and stops at the size limit.
fn joined(
    pieces: impl IntoIterator<Item = impl AsRef<str>>,
    separator: &str,
) -> Result<String, String> {
    let mut whole = String::new();
    for (position, piece) in pieces.into_iter().enumerate() {
        whole.extend([if position == 0 { "" } else { separator }, piece.as_ref()]);
        within(whole.len())?;
    }
    Ok(whole)
}

/// Go's split, which cuts between characters when the separator is empty.
fn split<'a>(whole: &'a str, separator: &'a str) -> impl Iterator<Item = &'a str> {
    whole.split(separator).filter(move |piece| !separator.is_empty() || !piece.is_empty())
}

fn replace(whole: &str, old: &str, new: &str) -> Outcome {
    text(joined(whole.split(old), new)?)
}

fn replace_matches(pattern: &Regex, whole: &str, new: &str, expands: bool) -> Outcome {
    let (mut replaced, mut copied) = (String::new(), 0);
    for found in pattern.captures_iter(whole) {
        let span = found.get_match().range();
        replaced.push_str(&whole[copied..span.start]);
        within(replaced.len() + new.matches('$').count().saturating_mul(span.len()))?;
        if expands {
            found.expand(new, &mut replaced)
        } else {
            replaced.push_str(new)
        }
        copied = span.end;
    }
    text(replaced + &whole[copied..])
}

/// Changes the first letter of each word. Words are runs of letters, digits and underscores.
fn initials_changed(whole: &str, change: fn(&str) -> String) -> Outcome {
    let words = whole.split_inclusive(|letter: char| !letter.is_alphanumeric() && letter != '_');
    let changed = words.map(|word| {
        let (first, rest) = word.split_at(word.ceil_char_boundary(1));
        change(first) + rest
    });
    text(changed.collect::<String>())
}

/// Adds what `other` has to `own`, level by level.
fn merge(own: &mut Map, other: Map, overwrites: bool) {
    for (key, theirs) in other {
        match (own.get_mut(&key), theirs) {
            (Some(Value::Map(ours)), Value::Map(theirs)) => {
                merge(Arc::make_mut(ours), Arc::unwrap_or_clone(theirs), overwrites)
            }
            (Some(ours), _) if ours.is_truthy() && !overwrites => {}
            (_, theirs) => drop(own.insert(key, theirs)),
        }
    }
}

fn merge_all(call: &Call<'_>, overwrites: bool) -> Outcome {
    let mut merged = call.map(0)?;
    for position in 1..call.arguments.len() {
        merge(&mut merged, call.map(position)?, overwrites);
    }
    map(merged)
}

fn digest(algorithm: &'static ring::digest::Algorithm, call: &Call<'_>) -> Outcome {
    text(hex::encode(ring::digest::digest(algorithm, call.text(0)?.as_bytes())))
}
