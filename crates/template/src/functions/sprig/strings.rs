//! Sprig's functions on text: case, cutting, patterns, encodings and paths.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use data_encoding::BASE32;
use heck::{ToKebabCase, ToSnakeCase, ToUpperCamelCase};
use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, SHA256, SHA512};

use crate::functions::*;

#[rustfmt::skip]
pub(super) const FUNCTIONS: &[Function] = &[
    ("upper", 1..=1, |c| text(c.text(0)?.to_uppercase())),
    ("lower", 1..=1, |c| text(c.text(0)?.to_lowercase())),
    ("title", 1..=1, |c| initials_changed(c.text(0)?, str::to_uppercase)),
    ("untitle", 1..=1, |c| initials_changed(c.text(0)?, str::to_lowercase)),
    ("swapcase", 1..=1, |c| text(c.text(0)?.chars().map(swap_case).collect::<String>())),
    ("snakecase", 1..=1, |c| text(c.text(0)?.to_snake_case())),
    ("kebabcase", 1..=1, |c| text(c.text(0)?.to_kebab_case())),
    ("camelcase", 1..=1, |c| text(c.text(0)?.to_upper_camel_case())),
    ("initials", 1..=1, |c| text(c.text(0)?.split_whitespace().filter_map(|word| word.chars().next()).collect::<String>())),

    ("trim", 1..=1, |c| text(c.text(0)?.trim())),
    ("trimAll trimall", 2..=2, |c| text(c.text(1)?.trim_matches(&*Vec::from_iter(c.text(0)?.chars())))),
    ("trimPrefix", 2..=2, |c| text(c.text(1)?.strip_prefix(c.text(0)?).unwrap_or(c.text(1)?))),
    ("trimSuffix", 2..=2, |c| text(c.text(1)?.strip_suffix(c.text(0)?).unwrap_or(c.text(1)?))),
    ("nospace", 1..=1, |c| text(c.text(0)?.replace(char::is_whitespace, ""))),
    ("substr", 3..=3, |c| text(between(c.text(2)?, c.count(0).unwrap_or(0), c.count(1).unwrap_or(MANY)))),
    ("trunc", 2..=2, truncate),
    ("abbrev", 2..=2, abbreviate),
    ("wrap", 2..=2, |c| wrap(c.text(1)?, c.count(0)?, "\n", false)),
    ("wrapWith", 3..=3, |c| wrap(c.text(2)?, c.count(0)?, c.text(1)?, true)),
    ("repeat", 2..=2, |c| within(c.count(0)?.saturating_mul(c.text(1)?.len())).and_then(|_| text(c.text(1)?.repeat(c.count(0)?)))),
    ("replace", 3..=3, |c| replace(c.text(2)?, c.text(0)?, c.text(1)?)),
    ("indent", 2..=2, |c| text(indent(c)?)),
    ("nindent", 2..=2, |c| text(format!("\n{}", indent(c)?))),
    ("contains", 2..=2, |c| flag(c.text(1)?.contains(c.text(0)?))),
    ("hasPrefix", 2..=2, |c| flag(c.text(1)?.starts_with(c.text(0)?))),
    ("hasSuffix", 2..=2, |c| flag(c.text(1)?.ends_with(c.text(0)?))),
    ("plural", 3..=3, |c| Ok(c[usize::from(c.int(2)? != 1)].clone())),
    ("cat", 0..=MANY, |c| each_shown(c, |it| it)),
    ("quote", 0..=MANY, |c| each_shown(c, |it| serde_json::Value::from(it).to_string())),
    ("squote", 0..=MANY, |c| each_shown(c, |it| format!("'{it}'"))),
    ("toString", 1..=1, |c| text(c[0].to_string())),
    ("toStrings", 1..=1, |c| texts(as_texts(&c[0]))),
    ("join", 2..=2, |c| text(joined(as_texts(&c[1]), c.text(0)?)?)),
    ("sortAlpha", 1..=1, |c| { let mut items = as_texts(&c[0]); items.sort(); texts(items) }),
    ("splitList", 2..=2, |c| texts(split(c.text(1)?, c.text(0)?))),
    ("split", 2..=2, |c| numbered(split(c.text(1)?, c.text(0)?))),
    ("splitn", 3..=3, |c| numbered(c.text(2)?.splitn(c.count(1).unwrap_or(MANY), c.text(0)?))),

    ("regexMatch", 2..=2, |c| flag(c.regex(0)?.is_match(c.text(1)?))),
    ("regexFind", 2..=2, |c| text(c.regex(0)?.find(c.text(1)?).map_or("", |found| found.as_str()))),
    ("regexFindAll", 3..=3, |c| texts(c.regex(0)?.find_iter(c.text(1)?).take(c.count(2).unwrap_or(MANY)).map(|it| it.as_str()))),
    ("regexSplit", 3..=3, |c| texts(c.regex(0)?.splitn(c.text(1)?, c.count(2).unwrap_or(MANY)))),
    ("regexReplaceAll", 3..=3, |c| replace_matches(&c.regex(0)?, c.text(1)?, c.text(2)?, true)),
    ("regexReplaceAllLiteral", 3..=3, |c| replace_matches(&c.regex(0)?, c.text(1)?, c.text(2)?, false)),
    ("regexQuoteMeta", 1..=1, |c| replace_matches(&Regex::new(r"[\\.+*?()|\[\]{}^$]").map_err(fault)?, c.text(0)?, r"\$0", true)),

    ("b64enc", 1..=1, |c| text(BASE64_STANDARD.encode(c.text(0)?))),
    ("b64dec", 1..=1, |c| encoding::from_base64(&BASE64_STANDARD, c.text(0)?)),
    ("b32enc", 1..=1, |c| text(BASE32.encode(c.text(0)?.as_bytes()))),
    ("b32dec", 1..=1, |c| encoding::from_bytes(BASE32.decode(c.text(0)?.as_bytes()).map_err(fault)?)),
    ("sha1sum", 1..=1, |c| digest(&SHA1_FOR_LEGACY_USE_ONLY, c)),
    ("sha256sum", 1..=1, |c| digest(&SHA256, c)),
    ("sha512sum", 1..=1, |c| digest(&SHA512, c)),
    ("adler32sum", 1..=1, |c| text(adler32(c.text(0)?).to_string())),
    ("fromJson", 1..=1, |c| encoding::from_json(c.text(0)?)),
    ("toJson", 1..=1, |c| text(encoding::escape_html(&encoding::to_json(&c[0], false)?))),
    ("toPrettyJson", 1..=1, |c| text(encoding::escape_html(&encoding::to_json(&c[0], true)?))),
    ("toRawJson", 1..=1, |c| text(encoding::to_json(&c[0], false)?)),

    ("clean osClean", 1..=1, |c| text(clean(c.text(0)?))),
    ("dir osDir", 1..=1, |c| text(clean(c.text(0)?.trim_end_matches(|letter| letter != '/')))),
    ("base osBase", 1..=1, |c| text(base(c.text(0)?))),
    ("ext osExt", 1..=1, |c| text(extension(c.text(0)?))),
    ("isAbs osIsAbs", 1..=1, |c| flag(c.text(0)?.starts_with('/'))),
    ("urlParse", 1..=1, parse_url),
    ("urlJoin", 1..=1, join_url),
];

fn swap_case(letter: char) -> String {
    if letter.is_uppercase() {
        letter.to_lowercase().collect()
    } else {
        letter.to_uppercase().collect()
    }
}

/// By bytes, as in Go, but never through a character.
fn between(whole: &str, start: usize, end: usize) -> &str {
    whole.get(whole.floor_char_boundary(start)..whole.floor_char_boundary(end)).unwrap_or_default()
}

fn truncate(call: &Call<'_>) -> Outcome {
    let (count, whole) = (call.int(0)?, call.text(1)?);
    let length = count.unsigned_abs() as usize;
    text(if count < 0 {
        between(whole, whole.len().saturating_sub(length), MANY)
    } else {
        between(whole, 0, length)
    })
}

fn abbreviate(call: &Call<'_>) -> Outcome {
    let (width, whole) = (call.count(0)?, call.text(1)?);
    if width < 4 || whole.len() <= width {
        text(whole)
    } else {
        text(format!("{}...", between(whole, 0, width - 3)))
    }
}

fn wrap(whole: &str, width: usize, ending: &str, cuts_words: bool) -> Outcome {
    let (width, mut rest, mut lines) = (width.max(1), whole, Vec::new());
    while rest.len() > width {
        let space = between(rest, 0, width + 1).rfind(' ');
        let cut =
            space.or(cuts_words.then(|| rest.ceil_char_boundary(width))).or_else(|| rest.find(' '));
        let Some(cut) = cut else { break };
        lines.push(&rest[..cut]);
        rest = rest[cut..].trim_start_matches(' ');
    }
    text(joined(lines.into_iter().chain([rest]), ending)?)
}

fn indent(call: &Call<'_>) -> Result<String, String> {
    let margin = " ".repeat(within(call.count(0)?)?);
    joined(call.text(1)?.split('\n').map(|line| format!("{margin}{line}")), "\n")
}

fn each_shown(call: &Call<'_>, dress: fn(String) -> String) -> Outcome {
    let present = call.arguments.iter().filter(|value| !matches!(value, Value::Nil));
    text(joined(present.map(shown).map(dress), " ")?)
}

fn as_texts(value: &Value) -> Vec<String> {
    let items = if let Value::List(items) = value { items } else { std::slice::from_ref(value) };
    items.iter().filter(|item| !matches!(item, Value::Nil)).map(shown).collect()
}

fn numbered<'a>(pieces: impl Iterator<Item = &'a str>) -> Outcome {
    let entry = |(position, piece): (usize, &str)| {
        within(position * ITEM_BYTES)?;
        Ok((format!("_{position}").into(), text(piece)?))
    };
    map(pieces.enumerate().map(entry).collect::<Result<_, String>>()?)
}

fn adler32(whole: &str) -> u32 {
    const MODULUS: u32 = 65_521;
    let step = |(low, high), byte| {
        ((low + u32::from(byte)) % MODULUS, (high + low + u32::from(byte)) % MODULUS)
    };
    let (low, high) = whole.bytes().fold((1, 0), step);
    high << 16 | low
}

fn clean(path: &str) -> String {
    let (is_absolute, mut parts) = (path.starts_with('/'), Vec::new());
    for part in path.split('/') {
        match part {
            ".." if parts.last().is_some_and(|last| *last != "..") => {
                parts.truncate(parts.len() - 1)
            }
            ".." if is_absolute => {}
            "" | "." => {}
            _ => parts.push(part),
        }
    }
    match (is_absolute, parts.join("/")) {
        (true, rest) => format!("/{rest}"),
        (false, rest) if rest.is_empty() => ".".to_owned(),
        (false, rest) => rest,
    }
}

fn base(path: &str) -> &str {
    path.rsplit('/').find(|part| !part.is_empty()).unwrap_or(if path.is_empty() {
        "."
    } else {
        "/"
    })
}

fn extension(path: &str) -> &str {
    path.rfind(['.', '/'])
        .map(|at| &path[at..])
        .filter(|end| end.starts_with('.'))
        .unwrap_or_default()
}

fn parse_url(call: &Call<'_>) -> Outcome {
    use url::Position::{AfterPassword, AfterPort, BeforeHost, BeforeUsername};
    let url = url::Url::parse(call.text(0)?).map_err(fault)?;
    let parts = [
        ("scheme", url.scheme()),
        ("host", &url[BeforeHost..AfterPort]),
        ("hostname", url.host_str().unwrap_or_default()),
        ("path", url.path()),
        ("query", url.query().unwrap_or_default()),
        ("fragment", url.fragment().unwrap_or_default()),
        ("userinfo", &url[BeforeUsername..AfterPassword]),
        ("opaque", ""),
    ];
    map(parts.map(|(key, part)| (key.into(), Value::String(part.into()))).into())
}

fn join_url(call: &Call<'_>) -> Outcome {
    let parts = call.map(0)?;
    let part = |(before, key, after): (&str, &str, &str)| {
        let part = parts.get(key).map(shown).filter(|part| !part.is_empty())?;
        Some(format!("{before}{part}{after}"))
    };
    let layout = [
        ("", "scheme", "://"),
        ("", "userinfo", "@"),
        ("", "host", ""),
        ("", "path", ""),
        ("?", "query", ""),
        ("#", "fragment", ""),
    ];
    text(layout.into_iter().filter_map(part).collect::<String>())
}
