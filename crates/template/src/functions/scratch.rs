//! `scratch`: values that a template sets in one place and reads in another.

use super::*;

pub(super) const TYPE: &str = "*template.Scratch";

#[rustfmt::skip]
pub(super) const METHODS: &[Function] = &[
    ("Key", 2..=2, |c| flag(c.run.scratch.get(c.key(1)?).is_some())),
    ("Get", 2..=2, |c| Ok(c.run.scratch.get(c.key(1)?).unwrap_or_default())),
    ("Set SetX", 3..=3, |c| set(c, &c.run.scratch, 1)),
    ("MapSet MapSetX", 4..=4, |c| set(c, &inner_map(c)?, 2)),
    ("MapValues", 2..=2, map_values),
];

/// The key is at `position`, and the value follows it. A name that ends in X keeps an old value.
fn set(call: &Call<'_>, map: &Rc<Map>, position: usize) -> Outcome {
    let key = Key::Text(call.key(position)?.to_bytes());
    let mut entries = call.run.change(map)?;
    if !call.name.ends_with('X') || !entries.contains_key(&key) {
        entries.insert(key, call[position + 1].clone());
    }
    text("")
}

fn inner_map(call: &Call<'_>) -> Result<Rc<Map>, String> {
    let key = call.key(1)?;
    let mut entries = call.run.change(&call.run.scratch)?;
    match entries.entry(key).or_insert_with(|| Value::map(Entries::new())) {
        Value::Map(map) => Ok(map.clone()),
        other => Err(format!("the key holds a {}, and not a map", other.type_name())),
    }
}

fn map_values(call: &Call<'_>) -> Outcome {
    match call.run.scratch.get(call.key(1)?) {
        Some(Value::Map(map)) => list(map.entries().values().cloned()),
        _ => Ok(Value::nil_list(ANY_LIST)),
    }
}
