//! The few requests to a Consul agent by which waggon's agents list and find each other.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use anyhow::{Context, Result, bail};
use reqwest::{Certificate, Client, Identity, Method, Url};
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::Value;
use waggon_spec::agent::Consul as Settings;

pub(super) struct ConsulApi {
    http: Client,
    base: Url,
    token: Option<String>,
    auth: Option<String>,
    namespace: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(super) struct Instance {
    /// The node's, which counts when the service has none.
    address: String,
    service_address: String,
    service_port: u16,
    #[serde(default)]
    pub(super) service_meta: Option<BTreeMap<String, String>>,
}

impl Instance {
    pub(super) fn address(&self) -> String {
        let host =
            if self.service_address.is_empty() { &self.address } else { &self.service_address };
        match host.parse::<IpAddr>() {
            Ok(ip) => SocketAddr::new(ip, self.service_port).to_string(),
            Err(_) => format!("{host}:{}", self.service_port),
        }
    }
}

/// A setting, or else the variable that Consul's own tools read for it.
fn setting(value: &str, variable: &str) -> Option<String> {
    let set = |text: &String| !text.is_empty();
    Some(value.to_owned()).filter(set).or_else(|| std::env::var(variable).ok().filter(set))
}

fn read(name: &str, path: &str) -> Result<Vec<u8>> {
    std::fs::read(path).with_context(|| format!("cannot read consul.{name} {path}"))
}

impl ConsulApi {
    pub(super) fn new(settings: &Settings) -> Result<Self> {
        let address = setting(&settings.address, "CONSUL_HTTP_ADDR");
        let address = address.as_deref().unwrap_or("127.0.0.1:8500");
        let asks_for_tls =
            setting("", "CONSUL_HTTP_SSL").is_some_and(|it| it == "true" || it == "1");
        let scheme = if settings.ssl.unwrap_or(asks_for_tls) { "https" } else { "http" };
        let mut http = Client::builder().no_proxy().timeout(settings.timeout.to_std());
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
        Ok(Self {
            http: http.tls_danger_accept_invalid_certs(!settings.verify_ssl).build()?,
            base,
            token: setting(&settings.token, "CONSUL_HTTP_TOKEN"),
            auth: setting(&settings.auth, "CONSUL_HTTP_AUTH"),
            namespace: setting(&settings.namespace, "CONSUL_NAMESPACE"),
        })
    }

    async fn send(
        &self,
        method: Method,
        path: &[&str],
        query: &[(&str, &str)],
        body: Option<&Value>,
    ) -> Result<bytes::Bytes> {
        let mut url = self.base.clone();
        url.path_segments_mut()
            .ok()
            .context("bad consul.address")?
            .pop_if_empty()
            .push("v1")
            .extend(path);
        url.query_pairs_mut()
            .extend_pairs(query)
            .extend_pairs(self.namespace.iter().map(|it| ("ns", it)));
        let mut request = self.http.request(method, url);
        if let Some(token) = &self.token {
            request = request.header("X-Consul-Token", token);
        }
        if let Some(auth) = &self.auth {
            let (user, password) = auth.split_once(':').unwrap_or((auth, ""));
            request = request.basic_auth(user, Some(password));
        }
        let response = request.body(body.map(Value::to_string).unwrap_or_default()).send().await?;
        let (status, body) = (response.status(), response.bytes().await?);
        if !status.is_success() {
            bail!("{} answered {status}: {}", self.base, String::from_utf8_lossy(&body).trim());
        }
        Ok(body)
    }

    async fn get<T: DeserializeOwned>(&self, path: &[&str], query: &[(&str, &str)]) -> Result<T> {
        Ok(serde_json::from_slice(&self.send(Method::GET, path, query, None).await?)?)
    }

    /// The ids of the services on this Consul agent.
    pub(super) async fn registered(&self) -> Result<Vec<String>> {
        let services: BTreeMap<String, IgnoredAny> = self.get(&["agent", "services"], &[]).await?;
        Ok(services.into_keys().collect())
    }

    pub(super) async fn register(&self, service: &Value) -> Result<()> {
        self.send(Method::PUT, &["agent", "service", "register"], &[], Some(service))
            .await
            .map(drop)
    }

    pub(super) async fn deregister(&self, id: &str) -> Result<()> {
        self.send(Method::PUT, &["agent", "service", "deregister", id], &[], None).await.map(drop)
    }

    /// The nearest first.
    pub(super) async fn datacenters(&self) -> Result<Vec<String>> {
        self.get(&["catalog", "datacenters"], &[]).await
    }

    pub(super) async fn instances(
        &self,
        datacenter: &str,
        service: &str,
        tag: &str,
    ) -> Result<Vec<Instance>> {
        let query = [("dc", datacenter), ("tag", tag), ("stale", "")];
        self.get(&["catalog", "service", service], &query).await
    }
}
