//! Keeps the manual's lists of keys equal to the schema. `UPDATE_DOCS=1 cargo test` rewrites them.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use serde_json::Value;
use waggon_model::Duration;
use waggon_model::job::Job;
use waggon_model::schema::{Block, Key, Kind};
use waggon_spec::agent::AgentConfig;

const MARK: &str = "<!-- The table below is made from the schema by `UPDATE_DOCS=1 cargo test -p waggon-spec`. -->\n";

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

fn check(page: &str, name: &str, block: &Block) {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../docs").join(page);
    let text = fs::read_to_string(&path).unwrap();
    let (prose, _) = text.split_once(MARK).unwrap();
    let expected = format!(
        "{prose}{MARK}\n| Block | Keys |\n|---|---|\n{}",
        rows(name, block, &mut BTreeSet::new())
    );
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
    check("jobs.md", "`job`", Job::SCHEMA);
    check("agent.md", "Top level", AgentConfig::SCHEMA);
}
