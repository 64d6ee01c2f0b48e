//! Reads the `consul` block: which Consul agent is meant, and how it is reached.

use std::net::IpAddr;

use anyhow::{Context, Result, bail};
use reqwest::{Certificate, Client, Identity, Url};
use waggon_client::ConsulConfig;
use waggon_consul::ConsulApi;
use waggon_spec::agent::{Addresses, AgentConfig, Consul as Settings};

pub(super) fn is_denied(config: &AgentConfig) -> bool {
    ["fingerprint.denylist", "fingerprint.blacklist"].iter().any(|key| {
        let list = config.client.options.get(*key);
        list.is_some_and(|list| list.split(',').any(|name| name.trim() == "consul"))
    })
}

pub(super) fn is_switched_on(settings: &Settings) -> bool {
    settings.auto_advertise || settings.server_auto_join || settings.client_auto_join
}

/// None if the node is not to look for a Consul.
pub(super) fn for_client(config: &AgentConfig, at: &Addresses) -> Result<Option<ConsulConfig>> {
    let is_configured = config.consul.as_ref().is_some_and(is_switched_on);
    if !is_configured && is_denied(config) {
        return Ok(None);
    }
    let api = connect(&config.consul.clone().unwrap_or_default(), at)?;
    Ok(api.map(|api| ConsulConfig { api, is_configured }))
}

/// Whether the address is that of this agent's `ports.consul`.
fn is_own(base: &Url, at: &Addresses) -> bool {
    let ip = match base.host_str().unwrap_or_default() {
        "localhost" => Some(IpAddr::from([127, 0, 0, 1])),
        host => host.trim_matches(['[', ']']).parse().ok(),
    };
    ip.zip(base.port_or_known_default()).is_some_and(|(ip, port)| {
        let is_here = ip.is_loopback() || ip == at.http.socket().ip();
        let mut own = at.consul_bind.iter().filter(|own| own.port() == port);
        own.any(|own| own.ip() == ip || (own.ip().is_unspecified() && is_here))
    })
}

/// A setting, or else the variable that Consul's own tools read for it.
fn setting(value: &str, variable: &str) -> Option<String> {
    let set = |text: &String| !text.is_empty();
    Some(value.to_owned()).filter(set).or_else(|| std::env::var(variable).ok().filter(set))
}

fn read(name: &str, path: &str) -> Result<Vec<u8>> {
    std::fs::read(path).with_context(|| format!("cannot read consul.{name} {path}"))
}

/// None if the settings lead back to this agent.
pub(super) fn connect(settings: &Settings, at: &Addresses) -> Result<Option<ConsulApi>> {
    let address = setting(&settings.address, "CONSUL_HTTP_ADDR");
    let address = address.as_deref().unwrap_or("127.0.0.1:8500");
    let asks_for_tls = setting("", "CONSUL_HTTP_SSL").is_some_and(|it| it == "true" || it == "1");
    let scheme = if settings.ssl.unwrap_or(asks_for_tls) { "https" } else { "http" };
    let mut http = Client::builder().no_proxy();
    let base = match address.split_once("://") {
        Some(("unix", path)) => {
            http = http.unix_socket(path);
            "http://localhost".to_owned()
        }
        Some(("http" | "https", _)) => address.to_owned(),
        Some(_) => bail!("consul.address {address:?} must start with http, https or unix"),
        None => format!("{scheme}://{address}"),
    };
    let base = Url::parse(&base).with_context(|| format!("bad consul.address {address:?}"))?;
    if is_own(&base, at) {
        return Ok(None);
    }

    if base.scheme() == "http" {
        // Loading the system's authorities would cost every agent time and memory.
        http = http.tls_certs_only([]);
    } else if let Some(path) = setting(&settings.ca_file, "CONSUL_CACERT") {
        http = http.tls_certs_only(Certificate::from_pem_bundle(&read("ca_file", &path)?)?);
    }
    let certificate = setting(&settings.cert_file, "CONSUL_CLIENT_CERT");
    if let Some((certificate, key)) =
        certificate.zip(setting(&settings.key_file, "CONSUL_CLIENT_KEY"))
    {
        let both = [read("cert_file", &certificate)?, read("key_file", &key)?].join(&b'\n');
        http = http.identity(Identity::from_pem(&both).context("bad consul.cert_file")?);
    }
    Ok(Some(ConsulApi {
        timeout: settings.timeout.to_std(),
        http: http.tls_danger_accept_invalid_certs(!settings.verify_ssl).build()?,
        base,
        token: setting(&settings.token, "CONSUL_HTTP_TOKEN"),
        auth: setting(&settings.auth, "CONSUL_HTTP_AUTH"),
        namespace: setting(&settings.namespace, "CONSUL_NAMESPACE"),
    }))
}
