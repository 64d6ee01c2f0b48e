//! Routes for namespaces, quotas, tokens, policies, roles and logins.

use serde::de::DeserializeOwned;
use serde_json::Value;
use waggon_model::acl::{AccessKind, RoleLink};
use waggon_model::{AccessorId, Namespace};
use waggon_protocol::Error;
use waggon_protocol::acl::*;
use waggon_protocol::identity::{DescribeIssuer, GetSigningKeys};
use waggon_protocol::tenants::*;

use crate::exchange::Exchange;
use crate::reply::Response;
use crate::table::{Method, Table};

pub(super) fn add(table: &mut Table) {
    table.get("/.well-known/jwks.json", |_| Ok(GetSigningKeys));
    table.get("/.well-known/openid-configuration", |_| Ok(DescribeIssuer));
    tenants(table);
    tokens(table);
    policies(table);
    logins(table);
}

fn tenants(table: &mut Table) {
    table.get("/v1/namespaces", |http| Ok(ListNamespaces { prefix: http.prefix() }));
    table.put("/v1/namespace", |http| namespace(http, None));
    table.get("/v1/namespace/{}", |http| Ok(GetNamespace(Namespace::new(http.path::<String>(0)?))));
    table.put("/v1/namespace/{}", |http| namespace(http, Some(http.path(0)?)));
    table.delete("/v1/namespace/{}", |http| deletion(http, AccessKind::Tenant));
    table.get("/v1/quotas", |http| Ok(ListQuotas { prefix: http.prefix() }));
    table.put("/v1/quota", |http| quota(http, None));
    table.get("/v1/quota/{}", |http| Ok(GetQuota(http.path(0)?)));
    table.put("/v1/quota/{}", |http| quota(http, Some(http.path(0)?)));
    table.delete("/v1/quota/{}", |http| deletion(http, AccessKind::Quota));
    table.get("/v1/quota-usages", |http| Ok(ListQuotaUsages { prefix: http.prefix() }));
    table.custom(Method::Get, "/v1/quota/usage/{}", usage);
}

fn tokens(table: &mut Table) {
    table.put("/v1/acl/bootstrap", |http| {
        Ok(BootstrapAcl { secret: http.member("BootstrapSecret")? })
    });
    table.list("/v1/acl/tokens", |http| {
        Ok(ListTokens { prefix: http.prefix(), only_global: http.flag("global")? })
    });
    table.put("/v1/acl/token", |http| token(http, None));
    table.put("/v1/acl/token/onetime", |_| Ok(MakeOneTimeToken));
    table.put("/v1/acl/token/onetime/exchange", |http| {
        http.required_member("OneTimeSecretID").map(ExchangeOneTimeToken)
    });
    table.get("/v1/acl/token/self", |_| Ok(GetToken(None)));
    table.get("/v1/acl/token/{}", |http| Ok(GetToken(Some(http.path(0)?))));
    table.put("/v1/acl/token/{}", |http| token(http, Some(http.path(0)?)));
    table.delete("/v1/acl/token/{}", |http| {
        Ok(DeleteAccessRecord(AccessKind::Token, http.path::<AccessorId>(0)?.to_string().into()))
    });
}

fn policies(table: &mut Table) {
    table.get("/v1/acl/policies", |http| {
        Ok(ListPolicies { prefix: http.prefix(), only_own: false })
    });
    table.get("/v1/acl/policy/self", |http| {
        Ok(ListPolicies { prefix: http.prefix(), only_own: true })
    });
    table.get("/v1/acl/policy/{}", |http| Ok(GetPolicy(http.path(0)?)));
    table.put("/v1/acl/policy/{}", |http| named(http, "Name", Some(http.path(0)?)).map(PutPolicy));
    table.delete("/v1/acl/policy/{}", |http| deletion(http, AccessKind::Policy));
    table.get("/v1/acl/roles", |http| Ok(ListRoles { prefix: http.prefix() }));
    table.put("/v1/acl/role", |http| Ok(PutRole { role: http.whole()?, may_import: true }));
    table.get("/v1/acl/role/{}", |http| {
        Ok(GetRole(RoleLink { id: http.path(0)?, ..RoleLink::default() }))
    });
    table.get("/v1/acl/role/name/{}", |http| {
        Ok(GetRole(RoleLink { name: http.path(0)?, ..RoleLink::default() }))
    });
    table.put("/v1/acl/role/{}", |http| {
        Ok(PutRole { role: named(http, "ID", Some(http.path(0)?))?, may_import: false })
    });
    table.delete("/v1/acl/role/{}", |http| deletion(http, AccessKind::Role));
}

fn logins(table: &mut Table) {
    table.get("/v1/acl/auth-methods", |_| Ok(ListAuthMethods));
    table.put("/v1/acl/auth-method", |http| http.whole().map(PutAuthMethod));
    table.get("/v1/acl/auth-method/{}", |http| Ok(GetAuthMethod(http.path(0)?)));
    table.put("/v1/acl/auth-method/{}", |http| {
        named(http, "Name", Some(http.path(0)?)).map(PutAuthMethod)
    });
    table.delete("/v1/acl/auth-method/{}", |http| deletion(http, AccessKind::AuthMethod));
    table.get("/v1/acl/binding-rules", |_| Ok(ListBindingRules));
    table.put("/v1/acl/binding-rule", |http| {
        Ok(PutBindingRule { rule: http.whole()?, may_import: true })
    });
    table.get("/v1/acl/binding-rule/{}", |http| Ok(GetBindingRule(http.path(0)?)));
    table.put("/v1/acl/binding-rule/{}", |http| {
        Ok(PutBindingRule { rule: named(http, "ID", Some(http.path(0)?))?, may_import: false })
    });
    table.delete("/v1/acl/binding-rule/{}", |http| deletion(http, AccessKind::BindingRule));
    table.put("/v1/acl/oidc/auth-url", oidc_login);
    table.put("/v1/acl/oidc/complete-auth", |http| {
        Ok(CompleteOidcLogin { begun: oidc_login(http)?, code: http.required_member("Code")? })
    });
    table.put("/v1/acl/login", |http| {
        let method = http.required_member("AuthMethodName")?;
        Ok(LogIn { method, jwt: http.required_member("LoginToken")? })
    });
}

fn oidc_login(http: &mut Exchange) -> Result<BeginOidcLogin, Error> {
    Ok(BeginOidcLogin {
        method: http.required_member("AuthMethodName")?,
        redirect_uri: http.required_member("RedirectURI")?,
        nonce: http.required_member("ClientNonce")?,
    })
}

fn deletion(http: &Exchange, kind: AccessKind) -> Result<DeleteAccessRecord, Error> {
    Ok(DeleteAccessRecord(kind, http.path(0)?))
}

/// The whole body, whose `key` may be given by the path instead.
fn named<T: DeserializeOwned>(
    http: &mut Exchange,
    key: &str,
    in_path: Option<String>,
) -> Result<T, Error> {
    let in_body = http.member::<String>(key)?.filter(|name| !name.is_empty());
    if in_path.is_some() && in_body.is_some() && in_path != in_body {
        return Err(Error::invalid(format!("{key} is not the one in the path")));
    }
    http.set_member(key, in_path.or(in_body).unwrap_or_default().into());
    http.whole()
}

fn token(http: &mut Exchange, accessor: Option<String>) -> Result<PutToken, Error> {
    Ok(PutToken { may_import: accessor.is_none(), token: named(http, "AccessorID", accessor)? })
}

fn namespace(http: &mut Exchange, name: Option<String>) -> Result<PutNamespace, Error> {
    for key in ["VaultConfiguration", "ConsulConfiguration"] {
        if http.raw_member(key).is_some() {
            return Err(Error::invalid(format!("waggon does not support a namespace's {key}")));
        }
    }
    named(http, "Name", name).map(PutNamespace)
}

fn quota(http: &mut Exchange, name: Option<String>) -> Result<PutQuota, Error> {
    let limits = http.raw_member("Limits").unwrap_or_default();
    if let Some(key) = limits.as_array().into_iter().flatten().find_map(other_limit) {
        return Err(Error::invalid(format!("a quota limits only CPU and MemoryMB, not {key}")));
    }
    http.set_member("Limits", limits);
    named(http, "Name", name).map(PutQuota)
}

/// A key that sets a limit which waggon would not keep.
fn other_limit(limit: &Value) -> Option<&String> {
    limit.as_object()?.iter().find_map(|(key, value)| match key.to_lowercase().as_str() {
        "region" | "hash" | "cpu" | "memorymb" => None,
        "regionlimit" => other_limit(value),
        _ => (!value.is_null() && value != 0).then_some(key),
    })
}

async fn usage(http: Exchange) -> Result<Response, Error> {
    let name: String = http.path(0)?;
    let (usages, meta) = http.ask(ListQuotaUsages { prefix: name.clone() }).await?;
    let usage = usages.iter().find(|it| it.name == name);
    http.json(usage.ok_or_else(|| Error { meta, ..Error::not_found("quota") })?, meta)
}
