//! Sprig's functions on lists and dictionaries, and those that choose between values.

use std::collections::BTreeSet;

use crate::functions::*;

#[rustfmt::skip]
pub(super) const FUNCTIONS: &[Function] = &[
    ("default", 1..=2, |c| Ok(c.arguments.get(1).filter(|it| it.is_truthy()).unwrap_or(&c[0]).clone())),
    ("empty", 1..=1, |c| flag(!c[0].is_truthy())),
    ("coalesce", 0..=MANY, |c| or_nil(c.arguments.iter().find(|it| it.is_truthy()))),
    ("all", 0..=MANY, |c| flag(c.arguments.iter().all(Value::is_truthy))),
    ("any", 0..=MANY, |c| flag(c.arguments.iter().any(Value::is_truthy))),
    ("ternary", 3..=3, |c| Ok(c[usize::from(!c[2].is_truthy())].clone())),
    ("fail", 1..=1, |c| Err(shown(&c[0]))),
    ("deepCopy", 1..=1, |c| Ok(c[0].clone())),
    ("deepEqual", 2..=2, |c| flag(c[0] == c[1])),
    ("kindOf", 1..=1, |c| text(go_names(&c[0]).0)),
    ("kindIs", 2..=2, |c| flag(go_names(&c[1]).0 == c.text(0)?)),
    ("typeOf", 1..=1, |c| text(go_names(&c[0]).1)),
    ("typeIs typeIsLike", 2..=2, |c| flag(go_names(&c[1]).1 == c.text(0)?)),

    ("list tuple", 0..=MANY, |c| list(c.arguments.to_vec())),
    ("first", 1..=1, |c| or_nil(c.list(0)?.first())),
    ("last", 1..=1, |c| or_nil(c.list(0)?.last())),
    ("rest", 1..=1, |c| list(c.list(0)?.iter().skip(1).cloned())),
    ("initial", 1..=1, |c| list(c.list(0)?.iter().rev().skip(1).rev().cloned())),
    ("append push", 2..=2, |c| list(c.list(0)?.iter().chain([&c[1]]).cloned())),
    ("prepend", 2..=2, |c| list([&c[1]].into_iter().chain(c.list(0)?).cloned())),
    ("concat", 0..=MANY, |c| list((0..c.arguments.len()).map(|it| c.list(it)).collect::<Result<Vec<_>, _>>()?.into_iter().flatten().cloned())),
    ("reverse", 1..=1, |c| list(c.list(0)?.iter().rev().cloned())),
    ("uniq", 1..=1, unique),
    ("without", 1..=MANY, |c| list(c.list(0)?.iter().filter(|it| !c.arguments[1..].contains(it)).cloned())),
    ("compact", 1..=1, |c| list(c.list(0)?.iter().filter(|it| it.is_truthy()).cloned())),
    ("has", 2..=2, |c| flag(c.list(1)?.contains(&c[0]))),
    ("slice", 1..=3, |c| c[0].slice(c.arguments.get(1).and_then(Value::as_int), c.arguments.get(2).and_then(Value::as_int)).map_err(fault)),
    ("chunk", 2..=2, |c| list(c.list(1)?.chunks(c.count(0)?.max(1)).map(|chunk| Value::List(chunk.into())))),

    ("dict", 0..=MANY, dictionary),
    ("get", 2..=2, |c| c[0].field(c.text(1)?).cloned().map_or(text(""), Ok)),
    ("hasKey", 2..=2, |c| flag(c[0].field(c.text(1)?).is_some())),
    ("set", 3..=3, |c| map(c.map(0)?.into_iter().chain([(c.text(1)?.into(), c[2].clone())]).collect())),
    ("unset omit", 1..=MANY, |c| map(c.map(0)?.into_iter().filter(|(key, _)| !is_listed(c, key)).collect())),
    ("pick", 1..=MANY, |c| map(c.map(0)?.into_iter().filter(|(key, _)| is_listed(c, key)).collect())),
    ("pluck", 1..=MANY, |c| { let key = c.text(0)?; list(c.arguments[1..].iter().filter_map(|it| it.field(key)).cloned()) }),
    ("keys", 0..=MANY, |c| texts((0..c.arguments.len()).map(|it| c.map(it)).collect::<Result<Vec<_>, _>>()?.into_iter().flat_map(Map::into_keys))),
    ("values", 1..=1, |c| list(c.map(0)?.into_values())),
    ("merge", 1..=MANY, |c| merge_all(c, false)),
    ("mergeOverwrite", 1..=MANY, |c| merge_all(c, true)),
    ("dig", 3..=MANY, dig),
];

fn or_nil(value: Option<&Value>) -> Outcome {
    Ok(value.cloned().unwrap_or(Value::Nil))
}

/// The kind and the type that Go would give.
fn go_names(value: &Value) -> (&'static str, &'static str) {
    match value {
        Value::Nil => ("invalid", "<nil>"),
        Value::Bool(_) => ("bool", "bool"),
        Value::Int(_) => ("int", "int"),
        Value::Uint(_) => ("uint64", "uint64"),
        Value::Float(_) => ("float64", "float64"),
        Value::String(_) => ("string", "string"),
        Value::List(_) => ("slice", "[]interface {}"),
        Value::Map(_) => ("map", "map[string]interface {}"),
        _ => ("func", "func"),
    }
}

fn unique(call: &Call<'_>) -> Outcome {
    let mut seen = BTreeSet::new();
    list(call.list(0)?.iter().filter(|item| seen.insert(format!("{item:?}"))).cloned())
}

fn dictionary(call: &Call<'_>) -> Outcome {
    let entry = |pair: &[Value]| {
        (shown(&pair[0]).into(), pair.get(1).cloned().unwrap_or(Value::String("".into())))
    };
    map(call.arguments.chunks(2).map(entry).collect())
}

fn is_listed(call: &Call<'_>, key: &str) -> bool {
    call.arguments[1..].iter().any(|listed| listed.as_str() == Some(key))
}

/// The keys come first, then the default, then the dictionary.
fn dig(call: &Call<'_>) -> Outcome {
    let (keys, last) = call.arguments.split_at(call.arguments.len() - 2);
    Ok(keys
        .iter()
        .try_fold(&last[1], |inside, key| inside.field(key.as_str()?))
        .unwrap_or(&last[0])
        .clone())
}
