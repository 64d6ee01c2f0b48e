//! The functions of consul-template that need no server. A piped value is the last argument.

use base64::Engine;
use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE};
use gotmpl::Value;
use md5::{Digest, Md5};
use ring::hmac;

use super::*;
use crate::limits::MAX_VALUE_DEPTH;
use crate::sockaddr;

#[rustfmt::skip]
pub(super) const FUNCTIONS: &[Function] = &[
    ("env", 1..=1, |c| text(c.run.host.env(c.text(0)?).unwrap_or_default())),
    ("envOrDefault", 2..=2, |c| text(c.run.host.env(c.text(0)?).as_deref().unwrap_or(c.text(1)?))),
    ("mustEnv", 1..=1, must_env),
    ("file", 1..=1, |c| if c.text(0)?.is_empty() { text("") } else { text(c.run.host.file(c.text(0)?)?) }),
    ("sockaddr", 1..=MANY, interface_address),
    ("timestamp", 0..=1, timestamp),
    ("scratch", 0..=0, |c| map(c.run.scratch.methods())),
    ("executeTemplate", 1..=2, |c| text(c.run.execute_defined(c.text(0)?, c.arguments.get(1).unwrap_or(&Value::Nil))?)),

    ("base64Encode", 1..=1, |c| text(BASE64_STANDARD.encode(c.text(0)?))),
    ("base64URLEncode", 1..=1, |c| text(BASE64_URL_SAFE.encode(c.text(0)?))),
    ("base64Decode", 1..=1, |c| encoding::from_base64(&BASE64_STANDARD, c.text(0)?)),
    ("base64URLDecode", 1..=1, |c| encoding::from_base64(&BASE64_URL_SAFE, c.text(0)?)),
    ("md5sum", 1..=1, |c| text(hex::encode(Md5::digest(c.text(0)?)))),
    ("sha256Hex", 1..=1, |c| digest(&ring::digest::SHA256, c)),
    ("hmacSHA256Hex", 2..=2, |c| text(hex::encode(hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, c.text(1)?.as_bytes()), c.text(0)?.as_bytes())))),

    ("parseBool", 1..=1, parse_bool),
    ("parseInt", 1..=1, |c| parse_number(c).map(Value::Int)),
    ("parseUint", 1..=1, |c| parse_number(c).map(Value::Uint)),
    ("parseFloat", 1..=1, |c| parse_number(c).map(Value::Float)),
    ("parseJSON", 1..=1, |c| if c.text(0)?.is_empty() { map(Map::new()) } else { encoding::from_json(c.text(0)?) }),
    ("parseYAML", 1..=1, |c| if c.text(0)?.is_empty() { map(Map::new()) } else { encoding::from_yaml(c.text(0)?) }),
    ("toJSON", 1..=1, |c| text(encoding::escape_html(&encoding::to_json(&c[0], false)?))),
    ("toJSONPretty", 1..=1, |c| text(encoding::escape_html(&encoding::to_json(&c[0], true)?))),
    ("toUnescapedJSON", 1..=1, |c| text(encoding::to_json(&c[0], false)?)),
    ("toUnescapedJSONPretty", 1..=1, |c| text(encoding::to_json(&c[0], true)?)),
    ("toYAML", 1..=1, |c| text(encoding::to_yaml(&c[0], 0).trim())),
    ("toTOML", 1..=1, |c| text(encoding::to_toml(&c.map(0)?, &[]).trim())),
    ("spew_sdump", 0..=MANY, |c| text(c.arguments.iter().map(|it| format!("({}) {it}\n", it.type_name())).collect::<String>())),

    ("toLower", 1..=1, |c| text(c.text(0)?.to_lowercase())),
    ("toUpper", 1..=1, |c| text(c.text(0)?.to_uppercase())),
    ("toTitle", 1..=1, |c| initials_changed(c.text(0)?, str::to_uppercase)),
    ("trimSpace", 1..=1, |c| text(c.text(0)?.trim())),
    ("trim", 2..=2, |c| text(c.text(1)?.trim_matches(&*Vec::from_iter(c.text(0)?.chars())))),
    ("trimPrefix", 2..=2, |c| text(c.text(1)?.strip_prefix(c.text(0)?).unwrap_or(c.text(1)?))),
    ("trimSuffix", 2..=2, |c| text(c.text(1)?.strip_suffix(c.text(0)?).unwrap_or(c.text(1)?))),
    ("replaceAll", 3..=3, |c| replace(c.text(2)?, c.text(0)?, c.text(1)?)),
    ("regexMatch", 2..=2, |c| flag(c.regex(0)?.is_match(c.text(1)?))),
    ("regexReplaceAll", 3..=3, |c| replace_matches(&c.regex(0)?, c.text(2)?, c.text(1)?, true)),
    ("indent", 2..=2, indent),
    ("join", 2..=2, |c| text(joined(c.list(1)?.iter().map(shown), c.text(0)?)?)),
    ("split", 2..=2, |c| if c.text(1)?.trim().is_empty() { list([]) } else { texts(split(c.text(1)?.trim(), c.text(0)?)) }),
    ("splitToMap", 3..=3, split_to_map),

    ("in", 2..=2, |c| flag(holds(&c[0], &c[1]))),
    ("contains", 2..=2, |c| flag(holds(&c[1], &c[0]))),
    ("containsAll", 2..=2, |c| flag(c.list(0)?.iter().all(|it| holds(&c[1], it)))),
    ("containsAny", 2..=2, |c| flag(c.list(0)?.iter().any(|it| holds(&c[1], it)))),
    ("containsNone", 2..=2, |c| flag(!c.list(0)?.iter().any(|it| holds(&c[1], it)))),
    ("containsNotAll", 2..=2, |c| flag(!c.list(0)?.iter().all(|it| holds(&c[1], it)))),
    ("loop", 1..=2, series),
    ("explode", 1..=1, explode_pairs),
    ("explodeMap", 1..=1, |c| explode(c.map(0)?)),
    ("mergeMap", 2..=2, |c| merge_all(c, false)),
    ("mergeMapWithOverride", 2..=2, |c| merge_all(c, true)),

    ("add", 2..=2, |c| arithmetic(c, |a, b| Some(a.wrapping_add(b)), |a, b| a + b)),
    ("subtract", 2..=2, |c| arithmetic(c, |a, b| Some(a.wrapping_sub(b)), |a, b| a - b)),
    ("multiply", 2..=2, |c| arithmetic(c, |a, b| Some(a.wrapping_mul(b)), |a, b| a * b)),
    ("divide", 2..=2, |c| arithmetic(c, i64::checked_div, |a, b| a / b)),
    ("modulo", 2..=2, |c| c.int(1)?.checked_rem(c.int(0)?).map(Value::Int).ok_or("division by zero".into())),
    ("minimum", 2..=2, |c| arithmetic(c, |a, b| Some(a.min(b)), f64::min)),
    ("maximum", 2..=2, |c| arithmetic(c, |a, b| Some(a.max(b)), f64::max)),
];

fn must_env(call: &Call<'_>) -> Outcome {
    let name = call.text(0)?;
    let value = call.run.host.env(name).filter(|value| !value.is_empty());
    text(value.ok_or(format!("required environment variable {name} is empty"))?)
}

fn interface_address(call: &Call<'_>) -> Outcome {
    let expression = joined(call.arguments.iter().map(shown), " ")?;
    text(sockaddr::render(&format!("{{{{ {expression} }}}}"), &call.run.host.interfaces()?)?)
}

fn timestamp(call: &Call<'_>) -> Outcome {
    let now = call.run.host.now();
    match if call.arguments.is_empty() { "2006-01-02T15:04:05Z07:00" } else { call.text(0)? } {
        "unix" => text(now.as_second().to_string()),
        layout => text(time::format(now, layout)),
    }
}

fn parse_bool(call: &Call<'_>) -> Outcome {
    match call.text(0)? {
        "1" | "t" | "T" | "true" | "TRUE" | "True" => flag(true),
        "" | "0" | "f" | "F" | "false" | "FALSE" | "False" => flag(false),
        _ => Err("the text is neither true nor false".into()),
    }
}

/// Empty text is zero. The error leaves the text out, because it may be a secret.
fn parse_number<T: std::str::FromStr<Err: ToString> + Default>(
    call: &Call<'_>,
) -> Result<T, String> {
    if call.text(0)?.is_empty() { Ok(T::default()) } else { call.text(0)?.parse().map_err(fault) }
}

/// Empty lines stay empty.
fn indent(call: &Call<'_>) -> Outcome {
    let margin = " ".repeat(within(call.count(0)?)?);
    let lines = call
        .text(1)?
        .split('\n')
        .map(|line| if line.is_empty() { String::new() } else { format!("{margin}{line}") });
    text(joined(lines, "\n")?)
}

fn split_to_map(call: &Call<'_>) -> Outcome {
    let (between, mut entries) = (call.text(1)?, Map::new());
    for pair in split(call.text(2)?.trim(), call.text(0)?).filter(|pair| !pair.is_empty()) {
        let (key, value) = pair.split_once(between).unwrap_or((pair, ""));
        entries.insert(key.into(), text(value)?);
    }
    map(entries)
}

fn holds(whole: &Value, part: &Value) -> bool {
    match (whole, part) {
        (Value::String(whole), Value::String(part)) => whole.contains(&**part),
        (Value::List(items), _) => items.contains(part),
        _ => false,
    }
}

/// The bounds may be text, as they are when they come from `env`.
fn series(call: &Call<'_>) -> Outcome {
    let bound = |position: usize| {
        call[position].as_str().map_or_else(|| call.int(position), |it| it.parse().map_err(fault))
    };
    let range = if call.arguments.len() == 1 { 0..bound(0)? } else { bound(0)?..bound(1)? };
    list(range.map(Value::Int))
}

fn explode_pairs(call: &Call<'_>) -> Outcome {
    let entry = |pair: &Value| {
        Some((shown(&pair.field("Key")?.clone()).into(), pair.field("Value")?.clone()))
    };
    let entries: Option<Map> = call.list(0)?.iter().map(entry).collect();
    explode(entries.ok_or_else(|| call.wrong(0, "what ls or tree gives"))?)
}

fn explode(entries: Map) -> Outcome {
    let mut whole = Map::new();
    for (path, value) in entries {
        let mut names = path.rsplitn(MAX_VALUE_DEPTH, '/');
        let leaf = Map::from([(names.next().unwrap_or_default().into(), value)]);
        let nested =
            names.fold(leaf, |inner, name| Map::from([(name.into(), Value::Map(inner.into()))]));
        merge(&mut whole, nested, true);
    }
    map(whole)
}

/// The piped value comes first: `10 | subtract 3` is 7. Whole numbers stay whole.
fn arithmetic(
    call: &Call<'_>,
    whole: fn(i64, i64) -> Option<i64>,
    real: fn(f64, f64) -> f64,
) -> Outcome {
    let float = |position: usize| match call[position] {
        Value::Float(number) => Ok(number),
        _ => call
            .int(position)
            .map(|number| number as f64)
            .map_err(|_| call.wrong(position, "a number")),
    };
    let (first, second) = (float(1)?, float(0)?);
    if call.arguments.iter().any(|argument| matches!(argument, Value::Float(_))) {
        Ok(Value::Float(real(first, second)))
    } else {
        whole(call.int(1)?, call.int(0)?).map(Value::Int).ok_or("division by zero".into())
    }
}
