//! Keeps the manual's tables equal to the code. `UPDATE_DOCS=1 cargo test` rewrites them.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use serde_json::Value;
use waggon_model::Duration;
use waggon_model::job::{Job, all_absent_features};
use waggon_model::schema::{Block, Key, Kind};
use waggon_spec::agent::{AgentConfig, NO_EFFECT, REFUSED};

const MARK: &str = "<!-- The table below is made from the code by `UPDATE_DOCS=1 cargo test -p waggon-spec`. -->\n";

fn inner(kind: Kind) -> Option<&'static Block> {
    match kind {
        Kind::Block(block) | Kind::List(&Kind::Block(block)) | Kind::Map(&Kind::Block(block)) => {
            Some(block)
        }
        _ => None,
    }
}

fn heading(key: &Key, block: &Block) -> String {
    format!("{}{}", key.hcl, if block.label().is_some() { " \"NAME\"" } else { "" })
}

fn describe(key: &Key, default: &Value) -> String {
    let name = match (inner(key.kind), key.kind) {
        (Some(block), Kind::Block(_)) => format!("`{} {{}}`", heading(key, block)),
        (Some(block), _) => format!("`{} {{}}`…", heading(key, block)),
        (_, Kind::Map(_) | Kind::FreeForm) => format!("`{} {{}}`", key.hcl),
        (_, Kind::List(_)) => format!("`{} []`", key.hcl),
        _ => format!("`{}`", key.hcl),
    };
    let mut notes = Vec::new();
    match (key.kind, default) {
        (Kind::Word(words), _) => notes.push(
            words
                .iter()
                .filter(|word| !word.is_empty())
                .map(|word| format!("`{word}`"))
                .collect::<Vec<_>>()
                .join(" "),
        ),
        (Kind::Duration, Value::Number(nanos)) if default != 0 => {
            notes.push(Duration::from_nanos(nanos.as_u64().unwrap()).to_string())
        }
        (_, Value::String(text)) if !text.is_empty() => notes.push(format!("`{text}`")),
        (_, Value::Bool(true)) => notes.push("true".into()),
        (_, Value::Number(number)) if number.as_f64() != Some(0.0) => {
            notes.push(number.to_string())
        }
        _ => {}
    }
    notes.extend(key.since.map(|release| format!("since {release}")));
    if notes.is_empty() { name } else { format!("{name} ({})", notes.join("; ")) }
}

fn rows(name: &str, block: &Block, seen: &mut BTreeSet<&str>) -> String {
    let defaults = (block.defaults)();
    let keys = || block.keys.iter().filter(|key| key.in_hcl && !key.label);
    let described: Vec<_> = keys().map(|key| describe(key, &defaults[key.json])).collect();
    let mut table = format!("| {name} | {} |\n", described.join(", "));
    let children = keys().filter_map(|key| Some((key, inner(key.kind)?)));
    for (key, child) in children.filter(|(_, child)| seen.insert(child.name)).collect::<Vec<_>>() {
        let parent = name.trim_matches('`').rsplit(' ').next().filter(|_| name.starts_with('`'));
        table += &rows(
            &format!(
                "`{}{}`",
                parent.map(|parent| format!("{parent} › ")).unwrap_or_default(),
                key.hcl
            ),
            child,
            seen,
        );
    }
    table
}

fn check(page: &str, table: &str) {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../docs").join(page);
    let text = fs::read_to_string(&path).unwrap();
    let (prose, _) = text.split_once(MARK).unwrap();
    let expected = format!("{prose}{MARK}\n{table}");
    if std::env::var_os("UPDATE_DOCS").is_some() {
        fs::write(&path, expected).unwrap();
    } else {
        assert!(
            text == expected,
            "docs/{page} is out of date; run UPDATE_DOCS=1 cargo test -p waggon-spec"
        );
    }
}

#[test]
fn the_manual_lists_every_key() {
    for (page, name, block) in
        [("jobs.md", "`job`", Job::SCHEMA), ("agent.md", "Top level", AgentConfig::SCHEMA)]
    {
        check(
            page,
            &format!("| Block | Keys |\n|---|---|\n{}", rows(name, block, &mut BTreeSet::new())),
        );
    }
}

#[test]
fn the_manual_lists_all_that_is_not_supported() {
    let jobs = all_absent_features().into_iter().map(|(key, feature, blocks)| {
        (
            "Job",
            key,
            format!(
                "{}: no support for {feature}",
                if blocks { "Not placed" } else { "No effect" }
            ),
        )
    });
    let setting =
        |key: &str| key.strip_suffix('_').map_or(key.to_owned(), |start| format!("{start}_*"));
    let refused = REFUSED.iter().map(|(key, feature)| {
        ("Agent", setting(key), format!("Refused: no support for {feature}"))
    });
    let idle = NO_EFFECT
        .iter()
        .map(|(key, reason)| ("Agent", setting(key), format!("No effect: {reason}")));
    let mut merged: Vec<(_, Vec<String>, String)> = Vec::new();
    for (file, key, outcome) in jobs.chain(refused).chain(idle) {
        match merged.iter_mut().find(|(other, _, same)| (*other, same) == (file, &outcome)) {
            Some((_, keys, _)) => keys.push(key),
            None => merged.push((file, vec![key], outcome)),
        }
    }
    let rows = merged
        .iter()
        .map(|(file, keys, outcome)| format!("| {file} | `{}` | {outcome} |\n", keys.join("`, `")));
    check(
        "unsupported.md",
        &format!("| In | Keys | What happens |\n|---|---|---|\n{}", rows.collect::<String>()),
    );
}
