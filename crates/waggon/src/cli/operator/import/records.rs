//! Brings over all but jobs: pools, namespaces, access control and variables.

use anyhow::Result;
use serde_json::{Map, Value, json};
use waggon_model::{ALL_POOLS, DEFAULT_POOL, Namespace, Timestamp};

use super::{Move, Outcome, Verdict, find, text};
use crate::cli::connection::segment;
use crate::cli::var;

struct Kind {
    noun: &'static str,
    listing: &'static str,
    /// One is made here, and is read and changed below here, by its key.
    path: &'static str,
    key: &'static str,
    /// Whether one is made by writing to its own path.
    is_named: bool,
    /// What is brought over.
    fields: &'static str,
}

/// Each may refer to those before it.
#[rustfmt::skip]
const KINDS: &[Kind] = &[
    Kind { noun: "node pool", listing: "node/pools", path: "node/pool", key: "Name", is_named: true, fields: "Description Meta SchedulerConfiguration" },
    Kind { noun: "namespace", listing: "namespaces", path: "namespace", key: "Name", is_named: true, fields: "Description Meta Capabilities NodePoolConfiguration" },
    Kind { noun: "policy", listing: "acl/policies", path: "acl/policy", key: "Name", is_named: true, fields: "Description Rules JobACL" },
    Kind { noun: "role", listing: "acl/roles", path: "acl/role", key: "ID", is_named: false, fields: "Name Description Policies" },
    Kind { noun: "token", listing: "acl/tokens", path: "acl/token", key: "AccessorID", is_named: false, fields: "SecretID Name Type Policies Roles Global ExpirationTime" },
    Kind { noun: "auth method", listing: "acl/auth-methods", path: "acl/auth-method", key: "Name", is_named: true, fields: "Type TokenLocality MaxTokenTTL Default Config" },
    Kind { noun: "binding rule", listing: "acl/binding-rules", path: "acl/binding-rule", key: "ID", is_named: false, fields: "Description AuthMethod Selector BindType BindName" },
];

/// Without what is unset, which two servers may spell differently.
fn pruned(value: &Value) -> Option<Value> {
    match value {
        Value::Object(members) => {
            let members = members.iter().filter_map(|(key, it)| Some((key.clone(), pruned(it)?)));
            Some(members.collect::<Map<_, _>>()).filter(|it| !it.is_empty()).map(Value::from)
        }
        Value::Array(items) => {
            (!items.is_empty()).then(|| items.iter().filter_map(pruned).collect())
        }
        Value::Null | Value::Bool(false) => None,
        _ => Some(value.clone()).filter(|it| *it != ""),
    }
}

impl Kind {
    fn essence(&self, record: &Value) -> Value {
        self.fields
            .split(' ')
            .chain([self.key])
            .map(|field| (field, record[field].clone()))
            .collect()
    }
}

fn has_expired(record: &Value) -> bool {
    let end = text(record, "ExpirationTime").parse().ok().and_then(Timestamp::from_jiff);
    end.is_some_and(|end| end <= crate::output::now())
}

impl Move<'_> {
    pub(super) fn bring_records(&mut self) {
        for kind in KINDS {
            let is_built_in = |it: &Value| {
                kind.path == "node/pool" && [ALL_POOLS, DEFAULT_POOL].contains(&text(it, "Name"))
            };
            let mut listing = self.source.list(kind.listing, None);
            listing
                .iter_mut()
                .for_each(|all| all.retain(|it| !is_built_in(it) && !has_expired(it)));
            let name = |it: &Value| {
                it["Name"]
                    .as_str()
                    .filter(|it| !it.is_empty())
                    .unwrap_or(text(it, kind.key))
                    .to_owned()
            };
            self.each(kind.noun, listing, name, |run, stub| run.bring_record(kind, stub));
        }
    }

    fn bring_record(&self, kind: &Kind, stub: &Value) -> Outcome {
        let own_path = format!("{}/{}", kind.path, segment(text(stub, kind.key)));
        let mut record = kind.essence(&self.source.read(&own_path, None)?);
        let grants_nothing = match kind.noun {
            "role" => !self.drop_lost_policies(&mut record)?,
            "token" => !self.drop_empty_roles(&mut record)?,
            _ => false,
        };
        if grants_nothing {
            // One that an earlier run brought must not keep what it has lost there since.
            if find(self.here, &own_path)?.is_none() {
                return Ok((Verdict::Kept, ", as it grants nothing there".into()));
            }
            anyhow::bail!("it grants nothing there any more; delete it here");
        }
        let (verdict, path) = match find(self.here, &own_path)? {
            Some(known) if pruned(&kind.essence(&known)) == pruned(&record) => {
                return Ok((Verdict::Same, String::new()));
            }
            Some(_) => (Verdict::Changed, own_path.as_str()),
            None => (Verdict::New, if kind.is_named { &own_path } else { kind.path }),
        };
        if !self.is_dry {
            self.here.request(reqwest::Method::PUT, path).json(&record)?.send()?;
        }
        Ok((verdict, String::new()))
    }

    /// Nomad lets a role name a policy that was deleted. Says whether any is left.
    fn drop_lost_policies(&self, role: &mut Value) -> Result<bool> {
        let mut kept = Vec::new();
        for link in role["Policies"].as_array().into_iter().flatten() {
            let policy =
                self.source.find(&format!("acl/policy/{}", segment(text(link, "Name"))))?;
            kept.extend(policy.map(|_| link.clone()));
        }
        let has_any = !kept.is_empty();
        role["Policies"] = kept.into();
        Ok(has_any)
    }

    /// Those are not brought over. Says whether the token still grants anything.
    fn drop_empty_roles(&self, token: &mut Value) -> Result<bool> {
        let mut kept = Vec::new();
        for link in token["Roles"].as_array().into_iter().flatten() {
            let role = self.source.find(&format!("acl/role/{}", segment(text(link, "ID"))))?;
            if let Some(mut role) = role
                && self.drop_lost_policies(&mut role)?
            {
                kept.push(link.clone());
            }
        }
        let has_any = !kept.is_empty() || pruned(&token["Policies"]).is_some();
        token["Roles"] = kept.into();
        Ok(has_any || token["Type"] == "management")
    }

    pub(super) fn bring_variables(&mut self) {
        let name = |it: &Value| format!("{}@{}", text(it, "Path"), text(it, "Namespace"));
        self.each("variable", self.source.list("vars", Some("*")), name, Self::bring_variable);
    }

    fn bring_variable(&self, stub: &Value) -> Outcome {
        let (path, namespace) = (var::route(text(stub, "Path")), text(stub, "Namespace"));
        let (theirs, here) = (
            self.source.read(&path, Some(namespace))?,
            self.here.in_namespace(&Namespace::new(namespace)),
        );
        let (verdict, check_index) = match find(&here, &path)? {
            None => (Verdict::New, 0.into()),
            Some(ours) if ours["Items"] == theirs["Items"] => {
                return Ok((Verdict::Same, String::new()));
            }
            Some(ours) if ours["ModifyTime"].as_i64() > theirs["ModifyTime"].as_i64() => {
                return Ok((Verdict::Kept, ", as it was written here later".into()));
            }
            Some(ours) => (Verdict::Changed, ours["ModifyIndex"].clone()),
        };
        if !self.is_dry {
            let request = here.request(reqwest::Method::PUT, path).with("cas", check_index);
            request.json(&json!({"Items": theirs["Items"]}))?.send()?;
        }
        Ok((verdict, String::new()))
    }
}
