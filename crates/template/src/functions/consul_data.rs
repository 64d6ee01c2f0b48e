//! The functions that read Consul's catalog and keys. The host knows who answers for Consul.
//!
//! Tags and health are applied here, so all readers of one service share one query.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::{Value as Json, json};

use super::catalog::{Selector, sorted_tags};
use super::*;
use crate::{ConsulQuery, ConsulSubject, Query};

#[rustfmt::skip]
pub(super) const FUNCTIONS: &[Function] = &[
    ("service", 0..=2, service),
    ("services", 0..=1, services),
    ("node", 0..=1, node),
    ("nodes", 0..=1, nodes),
    ("key", 1..=1, |c| key(c)?.map_or_else(|| Err(c.run.host.missing(&key_query(c.text(0)?))), text)),
    ("keyExists", 1..=1, |c| flag(!c.text(0)?.is_empty() && key(c)?.is_some())),
    ("keyOrDefault", 2..=2, |c| text(key(c)?.as_deref().filter(|it| !it.is_empty()).unwrap_or(c.text(1)?))),
    ("ls", 1..=1, |c| pairs(c, is_child, false)),
    ("safeLs", 1..=1, |c| pairs(c, is_child, true)),
    ("tree", 1..=1, |c| pairs(c, is_leaf, false)),
    ("safeTree", 1..=1, |c| pairs(c, is_leaf, true)),
];

/// From the best to the worst.
const STATUSES: [&str; 4] = ["passing", "warning", "critical", "maintenance"];

fn query(subject: ConsulSubject, datacenter: &str) -> Query {
    let datacenter = (!datacenter.is_empty()).then(|| datacenter.to_owned());
    Query::Consul(ConsulQuery { subject, datacenter })
}

/// `NAME@DATACENTER`.
fn located(text: &str) -> (&str, &str) {
    text.trim().rsplit_once('@').unwrap_or((text.trim(), ""))
}

/// Answers are sorted by name, so `~NEAR` changes nothing.
fn without_near(text: &str) -> &str {
    text.split_once('~').map_or(text, |(rest, _)| rest)
}

fn status(entry: &Json) -> &'static str {
    let rank = |check: &Json| match string(&check["CheckID"]) {
        id if id == "_node_maintenance" || id.starts_with("_service_maintenance:") => Some(3),
        _ => STATUSES.iter().position(|status| check["Status"] == *status),
    };
    STATUSES[items(&entry["Checks"]).filter_map(rank).max().unwrap_or(0)]
}

/// `TAG.NAME@DATACENTER~NEAR|STATUS,STATUS`. The statuses may also be a second argument.
fn service(call: &Call<'_>) -> Outcome {
    let text = joined(call.arguments.iter().map(shown), "|")?;
    if text.is_empty() {
        return list([]);
    }
    let (text, statuses) = text.split_once('|').unwrap_or((&text, "passing"));
    let statuses: Vec<_> = statuses.split(',').map(str::trim).collect();
    if let Some(other) = statuses.iter().find(|it| **it != "any" && !STATUSES.contains(it)) {
        return Err(format!("{other:?} is none of any, {}", STATUSES.join(", ")));
    }
    let Selector { tag, name, place } = Selector::parse(without_near(text))?;
    let found = call.run.host.data(&query(ConsulSubject::Service(name.to_owned()), place))?;
    let mut wanted = Vec::from_iter(items(&found).filter(|it| {
        tag.is_none_or(|tag| items(&it["Service"]["Tags"]).any(|own| own == tag))
            && statuses.iter().any(|wanted| *wanted == "any" || *wanted == status(it))
    }));
    wanted.sort_by_key(|it| (string(&it["Node"]["Node"]), string(&it["Service"]["ID"])));
    list(wanted.into_iter().map(|entry| {
        let (node, it) = (&entry["Node"], &entry["Service"]);
        let address = if string(&it["Address"]).is_empty() { node } else { it };
        from_data(&json!({
            "ID": it["ID"], "Name": it["Service"], "NodeID": node["ID"], "Node": node["Node"],
            "NodeAddress": node["Address"], "NodeTaggedAddresses": table(&node["TaggedAddresses"]),
            "NodeMeta": table(&node["Meta"]), "Address": address["Address"], "Port": it["Port"],
            "Tags": sorted_tags(it), "Status": status(entry), "Checks": entry["Checks"],
            "ServiceMeta": table(&it["Meta"]), "Weights": it["Weights"],
            "ServiceTaggedAddresses": table(&it["TaggedAddresses"]),
        }))
    }))
}

/// Consul writes null for an empty map.
fn table(data: &Json) -> serde_json::Map<String, Json> {
    data.as_object().cloned().unwrap_or_default()
}

fn services(call: &Call<'_>) -> Outcome {
    let datacenter = located(call.optional_text(0)?).1;
    let found = call.run.host.data(&query(ConsulSubject::Services, datacenter))?;
    let sorted = BTreeMap::from_iter(found.as_object().into_iter().flatten());
    list(sorted.into_iter().map(|(name, tags)| {
        from_data(&json!({"Name": name, "Tags": sorted_tags(&json!({"Tags": tags}))}))
    }))
}

fn node_fields(it: &Json) -> Json {
    json!({
        "ID": it["ID"], "Node": it["Node"], "Address": it["Address"], "Datacenter": it["Datacenter"],
        "TaggedAddresses": table(&it["TaggedAddresses"]), "Meta": table(&it["Meta"]),
    })
}

fn nodes(call: &Call<'_>) -> Outcome {
    let datacenter = located(without_near(call.optional_text(0)?)).1;
    let found = call.run.host.data(&query(ConsulSubject::Nodes, datacenter))?;
    let mut sorted = Vec::from_iter(items(&found));
    sorted.sort_by_key(|it| string(&it["Node"]));
    list(sorted.into_iter().map(|it| from_data(&node_fields(it))))
}

fn node(call: &Call<'_>) -> Outcome {
    let (name, datacenter) = located(call.optional_text(0)?);
    let found = call.run.host.data(&query(ConsulSubject::Node(name.to_owned()), datacenter))?;
    let mut services = Vec::from_iter(found["Services"].as_object().into_iter().flatten());
    services.sort_by_key(|(id, it)| (string(&it["Service"]), *id));
    let services = services.into_iter().map(|(_, it)| {
        json!({
            "ID": it["ID"], "Service": it["Service"], "Tags": sorted_tags(it), "Port": it["Port"],
            "Meta": table(&it["Meta"]), "Address": it["Address"],
            "EnableTagOverride": it["EnableTagOverride"],
        })
    });
    let node = (!found["Node"].is_null()).then(|| node_fields(&found["Node"]));
    Ok(from_data(&json!({"Node": node, "Services": services.collect::<Json>()})))
}

fn key_query(text: &str) -> Query {
    let (key, datacenter) = located(text);
    query(ConsulSubject::Key(key.trim_start_matches('/').to_owned()), datacenter)
}

fn value_of(pair: &Json) -> Result<String, String> {
    let bytes = BASE64_STANDARD.decode(string(&pair["Value"])).map_err(fault)?;
    String::from_utf8(bytes)
        .map_err(|_| format!("the value of the key {} is not text", pair["Key"]))
}

fn key(call: &Call<'_>) -> Result<Option<String>, String> {
    if call.text(0)?.is_empty() {
        return Ok(Some(String::new()));
    }
    let found = call.run.host.data(&key_query(call.text(0)?))?;
    found.get(0).map(value_of).transpose()
}

fn is_leaf(key: &str) -> bool {
    !key.is_empty() && !key.ends_with('/')
}

fn is_child(key: &str) -> bool {
    !key.is_empty() && !key.contains('/')
}

/// The keys in a folder. `is_wanted` is given each one's path from there.
fn pairs(call: &Call<'_>, is_wanted: fn(&str) -> bool, needs_one: bool) -> Outcome {
    if call.text(0)?.is_empty() {
        return list([]);
    }
    let (folder, datacenter) = located(call.text(0)?);
    let prefix = match folder.trim_matches('/') {
        "" => String::new(),
        folder => format!("{folder}/"),
    };
    let query = query(ConsulSubject::Tree(prefix.clone()), datacenter);
    let (found, mut pairs) = (call.run.host.data(&query)?, Vec::new());
    for it in items(&found) {
        if let Some(key) = string(&it["Key"]).strip_prefix(&prefix).filter(|key| is_wanted(key)) {
            pairs.push(from_data(&json!({
                "Path": it["Key"], "Key": key, "Value": value_of(it)?, "Flags": it["Flags"],
                "CreateIndex": it["CreateIndex"], "ModifyIndex": it["ModifyIndex"],
                "LockIndex": it["LockIndex"], "Session": string(&it["Session"]),
            })));
        }
    }
    if needs_one && pairs.is_empty() { Err(call.run.host.missing(&query)) } else { list(pairs) }
}
