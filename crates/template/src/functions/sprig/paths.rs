//! Sprig's functions on paths.

use crate::functions::*;

#[rustfmt::skip]
pub(super) const FUNCTIONS: &[Function] = &[
    ("clean osClean", 1..=1, |c| text(clean(c.text(0)?))),
    ("dir osDir", 1..=1, |c| text(clean(c.text(0)?.trim_end_matches(|letter| letter != '/')))),
    ("base osBase", 1..=1, |c| text(base(c.text(0)?))),
    ("ext osExt", 1..=1, |c| text(extension(c.text(0)?))),
    ("isAbs osIsAbs", 1..=1, |c| flag(c.text(0)?.starts_with('/'))),
];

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
