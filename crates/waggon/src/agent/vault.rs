//! Reads the agent's `vault` block.

use std::sync::Arc;

use anyhow::{Context, Result};
use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use reqwest::{Certificate, Identity, Url};
use waggon_model::{Secret, job};
use waggon_spec::agent::{AgentConfig, Vault};

use super::Settings;

/// Dials the address's own host, whatever name the certificate must have.
struct Dial(String);

impl Resolve for Dial {
    fn resolve(&self, _: Name) -> Resolving {
        let host = self.0.clone();
        Box::pin(async { Ok(Box::new(tokio::net::lookup_host((host, 0)).await?) as Addrs) })
    }
}

fn read(path: impl AsRef<std::path::Path>) -> Result<Vec<u8>> {
    std::fs::read(&path).with_context(|| format!("cannot read {}", path.as_ref().display()))
}

fn connect(block: &Vault) -> Result<waggon_vault::Vault> {
    let address =
        Url::parse(&block.address).ok().filter(|it| matches!(it.scheme(), "http" | "https"));
    let mut address = address.context("address is not a URL such as https://vault.example:8200")?;
    let (mut http, mut authorities) = (reqwest::Client::builder(), Vec::new());
    if !block.ca_file.is_empty() {
        authorities = Certificate::from_pem_bundle(&read(&block.ca_file)?)?;
    } else if !block.ca_path.is_empty() {
        let entries = std::fs::read_dir(&block.ca_path).context("cannot read ca_path")?;
        for path in entries.flatten().map(|entry| entry.path()).filter(|path| path.is_file()) {
            authorities.extend(Certificate::from_pem_bundle(&read(path)?)?);
        }
    }
    if !block.ca_file.is_empty() || !block.ca_path.is_empty() || address.scheme() == "http" {
        http = http.tls_certs_only(authorities);
    }
    if !block.cert_file.is_empty() || !block.key_file.is_empty() {
        let both = [read(&block.cert_file)?, read(&block.key_file)?].join(&b'\n');
        http =
            http.identity(Identity::from_pem(&both).context("cannot use cert_file with key_file")?);
    }
    let host = address.host_str().unwrap_or_default().trim_matches(['[', ']']).to_owned();
    if ["127.0.0.1", "localhost", "::1"].contains(&host.as_str()) {
        http = http.no_proxy();
    }
    if !block.tls_server_name.is_empty() && address.scheme() == "https" {
        address.set_host(Some(&block.tls_server_name)).context("tls_server_name is not a name")?;
        http = http.no_proxy().dns_resolver(Arc::new(Dial(host)));
    }
    let http = http.tls_danger_accept_invalid_certs(block.tls_skip_verify == Some(true));
    waggon_vault::Vault::new(http, address, &block.namespace).map_err(anyhow::Error::msg)
}

/// None unless Vault is enabled.
fn connection(settings: &Settings) -> Result<Option<waggon_vault::Vault>> {
    let block = &settings.config.vault;
    let connected = block.enabled.then(|| connect(block)).transpose();
    settings.at(&[AgentConfig::VAULT], connected.map_err(|why| format!("{why:#}")))
}

pub(super) fn for_client(settings: &Settings) -> Result<Option<waggon_client::VaultConfig>> {
    let jwt_mount = settings.config.vault.jwt_auth_backend_path.clone();
    Ok(connection(settings)?.map(|client| waggon_client::VaultConfig { client, jwt_mount }))
}

pub(super) fn for_server(settings: &Settings) -> Result<Option<waggon_server::VaultConfig>> {
    let block = &settings.config.vault;
    let tokens = [Some(block.token.clone()), std::env::var("VAULT_TOKEN").ok()];
    Ok(connection(settings)?.map(|client| waggon_server::VaultConfig {
        client,
        token: tokens.into_iter().flatten().find(|token| !token.is_empty()).map(Secret::new),
        create_from_role: block.create_from_role.clone(),
        allow_unauthenticated: block.allow_unauthenticated,
        task_token_ttl: block.task_token_ttl.to_std(),
        default_identity: block.default_identity.as_ref().map(|it| job::Identity {
            name: job::Identity::FOR_VAULT.into(),
            audience: it.aud.clone(),
            ttl: it.ttl.unwrap_or_default(),
            extra_claims: it.extra_claims.clone(),
            ..job::Identity::default()
        }),
    }))
}
