//! The functions that read Vault.

use serde_json::json;

use super::*;
use crate::{Query, VaultQuery};

pub(super) const FUNCTIONS: &[Function] =
    &[("secret", 0..=usize::MAX, secret), ("secrets", 1..=1, secrets)];

/// Reads a path. With `KEY=VALUE` arguments it writes them, as to have a certificate issued.
fn secret(call: &Call<'_>) -> Outcome {
    let path = call.optional_text(0)?.trim().trim_matches('/').to_owned();
    if path.is_empty() {
        return Ok(Value::Nil);
    }
    let mut data = Vec::new();
    for position in 1..call.arguments.len() {
        match call.text(position)?.split_once('=') {
            Some((key, value)) => data.push((key.trim().to_owned(), value.trim().to_owned())),
            None if call.text(position)?.is_empty() => {}
            None => return Err(format!("argument {} is not KEY=VALUE", position + 1)),
        }
    }
    let query = match call.arguments.len() {
        1 => VaultQuery::Read(path),
        _ => VaultQuery::Write { path, data },
    };
    let answer = call.run.host.data(&Query::Vault(query))?;
    let auth = Some(&answer["auth"]).filter(|auth| !auth.is_null()).map(|auth| {
        json!({
            "ClientToken": auth["client_token"], "Accessor": auth["accessor"],
            "Policies": auth["policies"], "Metadata": auth["metadata"],
            "LeaseDuration": auth["lease_duration"], "Renewable": auth["renewable"],
        })
    });
    Ok(from_data(&json!({
        "Data": answer["data"], "LeaseID": answer["lease_id"], "Renewable": answer["renewable"],
        "LeaseDuration": answer["lease_duration"], "Warnings": answer["warnings"], "Auth": auth,
    })))
}

fn secrets(call: &Call<'_>) -> Outcome {
    match call.text(0)?.trim().trim_matches('/') {
        "" => list([]),
        path => Ok(from_data(&*call.run.host.data(&Query::Vault(VaultQuery::List(path.into())))?)),
    }
}
