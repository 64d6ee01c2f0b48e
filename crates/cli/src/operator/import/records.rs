//! Brings over all but jobs and volumes: pools, namespaces, access control and variables.

use anyhow::{Result, bail, ensure};
use serde_json::{Map, Value, json};
use waggon_api::endpoints::{
    GET_AUTH_METHOD, GET_BINDING_RULE, GET_NAMESPACE, GET_POLICY, GET_POOL, GET_ROLE, GET_TOKEN,
    GET_VARIABLE, LIST_AUTH_METHODS, LIST_BINDING_RULES, LIST_NAMESPACES, LIST_POLICIES,
    LIST_POOLS, LIST_ROLES, LIST_TOKENS, LIST_VARIABLES, Operation, PUT_BINDING_RULE, PUT_POLICY,
    PUT_ROLE, PUT_TOKEN, PUT_VARIABLE, UPDATE_AUTH_METHOD, UPDATE_BINDING_RULE, UPDATE_NAMESPACE,
    UPDATE_POOL, UPDATE_ROLE, UPDATE_TOKEN,
};
use waggon_model::acl::AuthMethod;
use waggon_model::{ALL_POOLS, DEFAULT_POOL, Namespace, Timestamp};

use super::notes::{LocalCopy, mark};
use super::{Importer, Outcome, Verdict, find, text};
use crate::connection::{VariablePath, path_of, segment};

const SECRET: &str = "OIDCClientSecret";

struct Kind {
    noun: &'static str,
    /// What the notes of earlier imports call this kind. It is stored, so it never changes.
    subject: &'static str,
    list: Operation,
    get: Operation,
    update: Operation,
    /// The route that makes one, unless that is done by `update`.
    create: Option<Operation>,
    /// The member that names one in a path.
    key: &'static str,
    /// What is brought over.
    fields: &'static str,
}

/// Each may refer to those before it.
const KINDS: &[Kind] = &[
    Kind {
        noun: "node pool",
        subject: "node/pool",
        list: LIST_POOLS.operation,
        get: GET_POOL.operation,
        update: UPDATE_POOL.operation,
        create: None,
        key: "Name",
        fields: "Description Meta SchedulerConfiguration",
    },
    Kind {
        noun: "namespace",
        subject: "namespace",
        list: LIST_NAMESPACES.operation,
        get: GET_NAMESPACE.operation,
        update: UPDATE_NAMESPACE.operation,
        create: None,
        key: "Name",
        fields: "Description Meta Capabilities NodePoolConfiguration",
    },
    Kind {
        noun: "policy",
        subject: "acl/policy",
        list: LIST_POLICIES.operation,
        get: GET_POLICY.operation,
        update: PUT_POLICY.operation,
        create: None,
        key: "Name",
        fields: "Description Rules JobACL",
    },
    Kind {
        noun: "role",
        subject: "acl/role",
        list: LIST_ROLES.operation,
        get: GET_ROLE.operation,
        update: UPDATE_ROLE.operation,
        create: Some(PUT_ROLE.operation),
        key: "ID",
        fields: "Name Description Policies",
    },
    Kind {
        noun: "token",
        subject: "acl/token",
        list: LIST_TOKENS.operation,
        get: GET_TOKEN.operation,
        update: UPDATE_TOKEN.operation,
        create: Some(PUT_TOKEN.operation),
        key: "AccessorID",
        fields: "SecretID Name Type Policies Roles Global ExpirationTime",
    },
    Kind {
        noun: "auth method",
        subject: "acl/auth-method",
        list: LIST_AUTH_METHODS.operation,
        get: GET_AUTH_METHOD.operation,
        update: UPDATE_AUTH_METHOD.operation,
        create: None,
        key: "Name",
        fields: "Type TokenLocality MaxTokenTTL Default Config",
    },
    Kind {
        noun: "binding rule",
        subject: "acl/binding-rule",
        list: LIST_BINDING_RULES.operation,
        get: GET_BINDING_RULE.operation,
        update: UPDATE_BINDING_RULE.operation,
        create: Some(PUT_BINDING_RULE.operation),
        key: "ID",
        fields: "Description AuthMethod Selector BindType BindName",
    },
];

/// Returns the value without what is unset, which two servers may spell differently.
pub(super) fn pruned(value: &Value) -> Option<Value> {
    match value {
        Value::Object(members) => {
            let members =
                members.iter().filter_map(|(key, value)| Some((key.clone(), pruned(value)?)));
            Some(members.collect::<Map<_, _>>())
                .filter(|members| !members.is_empty())
                .map(Value::from)
        }
        Value::Array(items) => {
            (!items.is_empty()).then(|| items.iter().filter_map(pruned).collect())
        }
        Value::Null | Value::Bool(false) => None,
        _ => Some(value.clone()).filter(|value| *value != ""),
    }
}

impl Kind {
    fn essence(&self, record: &Value) -> Value {
        let fields = self.fields.split(' ').chain([self.key]);
        let mut essence: Value = fields.map(|field| (field, record[field].clone())).collect();
        // A token stays the same when one of its roles is renamed.
        for link in essence.get_mut("Roles").and_then(Value::as_array_mut).into_iter().flatten() {
            *link = json!({"ID": link["ID"]});
        }
        essence
    }

    /// An auth method's secret is not shown, so only its time tells that it was changed.
    fn mark_here(&self, record: &Value) -> String {
        mark(&json!([pruned(&self.essence(record)), record["ModifyTime"]]))
    }

    fn compare(&self, ours: &Value, theirs: &Value) -> LocalCopy {
        let content = pruned(&self.essence(ours));
        let is_untouched = ours["ModifyIndex"] == ours["CreateIndex"];
        let has_only_name = content == Some(json!({"Name": ours["Name"]}));
        LocalCopy {
            mark: self.mark_here(ours),
            is_alike: content == pruned(theirs) && text(&ours["Config"], SECRET).is_empty(),
            is_blank: match self.noun {
                "node pool" => is_untouched && has_only_name,
                // No write has the first index.
                "namespace" => ours["ModifyIndex"] == 1,
                _ => false,
            },
        }
    }
}

/// The paths of the records without which this one cannot be stored.
fn needs(record: &Value) -> impl Iterator<Item = String> {
    let linked = |field: &str, key: &'static str, path: &'static str| {
        let links = record[field].as_array().into_iter().flatten();
        links.filter_map(move |link| Some(format!("{path}/{}", link[key].as_str()?)))
    };
    let method = record["AuthMethod"].as_str().map(|name| format!("acl/auth-method/{name}"));
    linked("Policies", "Name", "acl/policy").chain(linked("Roles", "ID", "acl/role")).chain(method)
}

fn has_expired(record: &Value, now: Timestamp) -> bool {
    let end = text(record, "ExpirationTime").parse().ok().and_then(Timestamp::from_jiff);
    end.is_some_and(|end| end <= now)
}

impl Importer<'_> {
    /// `now` is the source's time.
    pub(super) fn import_records(&mut self, now: Timestamp) {
        for kind in KINDS {
            let is_built_in = |record: &Value| {
                kind.subject == "node/pool"
                    && [ALL_POOLS, DEFAULT_POOL].contains(&text(record, "Name"))
            };
            let mut listing = self.source.list(kind.list.pattern, None);
            listing.iter_mut().for_each(|all| {
                all.retain(|record| !is_built_in(record) && !has_expired(record, now))
            });
            let name = |record: &Value| {
                record["Name"]
                    .as_str()
                    .filter(|name| !name.is_empty())
                    .unwrap_or(text(record, kind.key))
                    .to_owned()
            };
            self.each(kind.noun, listing, name, |run, stub, is_forced| {
                run.import_record(kind, stub, is_forced)
            });
        }
    }

    fn import_record(&self, kind: &Kind, stub: &Value, is_forced: bool) -> Outcome {
        let key = text(stub, kind.key);
        let subject = format!("{}/{key}", kind.subject);
        let own_path = kind.get.path(&[segment(key)]);
        let mut record = kind.essence(&self.source.read(&own_path, None)?);
        let known = find(self.here, &own_path)?;
        let grants_nothing = match kind.noun {
            "role" => !self.drop_lost_policies(&mut record)?,
            "token" => !self.drop_empty_roles(&mut record)?,
            _ => false,
        };
        if grants_nothing {
            // One that an earlier run brought must not keep what it has lost there since.
            ensure!(known.is_none(), "it grants nothing there any more; delete it here");
            return Ok((Verdict::Kept, ", as it grants nothing there".into()));
        }
        let theirs = mark(&pruned(&record).into());
        let ours = known.as_ref().map(|known| kind.compare(known, &record));
        // The servers here take the word to mean that their secret stays.
        let lacks_secret = record["Config"][SECRET] == AuthMethod::REDACTED
            && known.as_ref().is_none_or(|known| text(&known["Config"], SECRET).is_empty());
        if lacks_secret {
            record["Config"][SECRET] = Value::Null;
        }
        let write = || {
            let call = match kind.create.filter(|_| known.is_none()) {
                Some(create) => self.here.call_operation(create, &[]),
                None => self.here.call_operation(kind.update, &[&key]),
            };
            let reply = call.json(&record)?.send()?.bytes()?;
            // A copy in this region may lag, so the reply counts wherever it shows the record.
            let stored = serde_json::from_slice(&reply).ok();
            let stored = stored.filter(|record: &Value| !record[kind.key].is_null());
            Ok(kind.mark_here(stored.as_ref().unwrap_or(&record)))
        };
        let (verdict, why) = match self.lacks(needs(&record)) {
            Some(left_out) => left_out,
            None => self.settle(&subject, theirs, ours, is_forced, write)?,
        };
        let is_made_again = kind.noun == "namespace"
            && self.is_made_again(key, is_forced || verdict == Verdict::New)?;
        if is_made_again || (verdict == Verdict::Kept && known.is_none()) {
            self.gone.borrow_mut().insert(subject);
        } else if lacks_secret {
            bail!(
                "the source hides its {SECRET}, so it comes without one. Set the secret here with \
                 `acl auth-method update -config`"
            );
        }
        Ok((verdict, why))
    }

    /// Whether the namespace here is a later one than that which an import filled. It may be another
    /// tenant's, so it gets nothing of the source's.
    fn is_made_again(&self, name: &str, is_new: bool) -> Result<bool> {
        let Some(ours) = find(self.here, &path_of(GET_NAMESPACE, [&name]))? else {
            return Ok(false);
        };
        // Stored notes have the name with all but its letters and digits escaped.
        let subject = format!("namespace/{}/made", segment(name));
        let made = ours["CreateIndex"].to_string();
        // The default namespace cannot be deleted.
        if ours["Name"] == Namespace::default().as_str() {
            return Ok(false);
        }
        match self.note_on(&subject)?.filter(|_| !is_new) {
            Some(note) => Ok(note.here != made),
            None if self.is_dry => Ok(false),
            None => self.leave_note(&subject, String::new(), made).map(|()| false),
        }
    }

    /// Nomad lets a role name a policy that was deleted. Says whether any is left.
    fn drop_lost_policies(&self, role: &mut Value) -> Result<bool> {
        let mut kept = Vec::new();
        for link in role["Policies"].as_array().into_iter().flatten() {
            let policy = self.source.find(&path_of(GET_POLICY, [&text(link, "Name")]))?;
            kept.extend(policy.map(|_| link.clone()));
        }
        let has_any = !kept.is_empty();
        role["Policies"] = kept.into();
        Ok(has_any)
    }

    /// Drops the token's empty roles, which are not imported. Says whether the token still grants
    /// anything.
    fn drop_empty_roles(&self, token: &mut Value) -> Result<bool> {
        let mut kept = Vec::new();
        for link in token["Roles"].as_array().into_iter().flatten() {
            let role = self.source.find(&path_of(GET_ROLE, [&text(link, "ID")]))?;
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

    pub(super) fn import_variables(&mut self) {
        let name = |variable: &Value| {
            format!("{}@{}", text(variable, "Path"), text(variable, "Namespace"))
        };
        let listing = self.source.list(&path_of(LIST_VARIABLES, []), Some("*"));
        self.each("variable", listing, name, Self::import_variable);
    }

    fn import_variable(&self, stub: &Value, is_forced: bool) -> Outcome {
        let variable = VariablePath(text(stub, "Path"));
        let path = path_of(GET_VARIABLE, [&variable]);
        let namespace = text(stub, "Namespace");
        if let Some(left_out) = self.lacks_namespace(namespace) {
            return Ok(left_out);
        }
        let items = self.source.read(&path, Some(namespace))?["Items"].take();
        let here = self.here.in_namespace(&Namespace::new(namespace));
        let known = find(&here, &path)?;
        let ours = known.as_ref().map(|variable| LocalCopy {
            mark: mark(&variable["Items"]),
            is_alike: variable["Items"] == items,
            is_blank: false,
        });
        let subject = format!("var/{}@{namespace}", text(stub, "Path"));
        self.settle(&subject, mark(&items), ours, is_forced, || {
            let check_index =
                known.and_then(|variable| variable["ModifyIndex"].as_u64()).unwrap_or(0);
            let request = here.call(PUT_VARIABLE, [&variable]).with("cas", check_index);
            request.json(&json!({"Items": items}))?.send()?;
            Ok(mark(&items))
        })
    }
}
