//! The functions that read variables.

use serde_json::{Value as Json, json};
use waggon_model::{Namespace, Region, Timestamp};

use super::*;
use crate::{Query, Whereabouts};

#[rustfmt::skip]
pub(super) const FUNCTIONS: &[Function] = &[
    ("nomadVar", 1..=1, nomad_var),
    ("nomadVarExists", 1..=1, |c| flag(!c.text(0)?.is_empty() && !c.run.host.data(&variable(c.text(0)?))?.is_null())),
    ("nomadVarList", 0..=1, |c| nomad_var_list(c, false)),
    ("nomadVarListSafe", 0..=1, |c| nomad_var_list(c, true)),
];

/// `PATH@NAMESPACE.REGION`, in which only the path is needed.
fn located(text: &str) -> (&str, Whereabouts) {
    let (path, place) = text.trim().split_once('@').unwrap_or((text.trim(), ""));
    let (namespace, region) = place.split_once('.').unwrap_or((place, ""));
    let place = Whereabouts {
        namespace: (!namespace.is_empty()).then(|| Namespace::new(namespace)),
        region: (!region.is_empty()).then(|| Region::new(region)),
    };
    (path.trim_start_matches('/'), place)
}

fn variable(text: &str) -> Query {
    let (path, place) = located(text);
    Query::Variable { path: path.trim_end_matches('/').to_owned(), place }
}

fn metadata(variable: &Json) -> Map {
    let time = |name: &str| {
        let time = Timestamp::from_nanos(variable[name].as_i64().unwrap_or_default());
        time.to_jiff().strftime("%Y-%m-%d %H:%M:%S%.f +0000 UTC").to_string()
    };
    let plain = ["Namespace", "Path", "CreateIndex", "ModifyIndex"];
    let times = ["CreateTime", "ModifyTime"].map(|name| (name, json!(time(name))));
    let all = plain.map(|name| (name, variable[name].clone())).into_iter().chain(times);
    all.map(|(name, value)| (name.into(), from_data(&value))).collect()
}

/// A map of its items. It and each of them also have the fields that Nomad gives them.
fn nomad_var(call: &Call<'_>) -> Outcome {
    if call.text(0)?.is_empty() {
        return Ok(Value::Nil);
    }
    let query = variable(call.text(0)?);
    let found = call.run.host.data(&query)?;
    let whole = from_data(&found["Items"]);
    let Value::Map(entries) = &whole else { return Err(call.run.host.missing(&query)) };
    let mut parent = metadata(&found);
    let about = map(parent.clone())?;
    parent.insert("Items".into(), whole.clone());
    let shared = [("Metadata", about), ("Parent", map(parent)?)];
    let fields = |own: Vec<(&str, Value)>| -> Map {
        own.into_iter().chain(shared.clone()).map(|(name, value)| (name.into(), value)).collect()
    };
    let mut tuples = Vec::new();
    for (key, item) in entries.iter() {
        let key = Value::String(key.clone());
        call.run.fields.add(item, fields(vec![("Key", key.clone()), ("Value", item.clone())]));
        tuples.push(map([("K".into(), key), ("V".into(), item.clone())].into())?);
    }
    let own = vec![
        ("Keys", texts(entries.keys())?),
        ("Values", list(entries.values().cloned())?),
        ("Tuples", list(tuples)?),
        ("ItemsMap", whole.clone()),
    ];
    call.run.fields.add(&whole, fields(own));
    Ok(whole)
}

/// Each entry prints as its path, and has its metadata as fields.
fn nomad_var_list(call: &Call<'_>, needs_one: bool) -> Outcome {
    let (prefix, place) = located(call.optional_text(0)?);
    let query = Query::Variables { prefix: prefix.to_owned(), place };
    let found = call.run.host.data(&query)?;
    if needs_one && items(&found).next().is_none() {
        return Err(call.run.host.missing(&query));
    }
    list(items(&found).map(|variable| {
        let entry = from_data(&variable["Path"]);
        call.run.fields.add(&entry, metadata(variable));
        entry
    }))
}
