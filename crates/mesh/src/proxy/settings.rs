//! The file through which an agent tells a proxy everything.

use std::io::{self, Read};
use std::net::SocketAddr;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use waggon_model::Secret;
use waggon_model::mesh::ServiceName;
use waggon_protocol::mesh::{Leaf, MeshNews};

/// A proxy outlives the agent that started it, so a newer agent may add fields and nothing else.
pub const SETTINGS_FORMAT: u32 = 1;

#[derive(Clone, Serialize, Deserialize)]
pub struct Settings {
    pub format: u32,
    pub listeners: Listeners,
    /// In PEM.
    pub key: Secret,
    pub leaf: Leaf,
    pub news: MeshNews,
}

impl Settings {
    pub fn read(file: impl Read) -> io::Result<Self> {
        let settings: Self = serde_json::from_reader(io::BufReader::new(file))?;
        match settings.format {
            SETTINGS_FORMAT => Ok(settings),
            other => Err(io::Error::other(format!("the settings are in the format {other}"))),
        }
    }
}

/// What stays the same for as long as a proxy runs.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Listeners {
    pub service: ServiceName,
    pub inbound_port: u16,
    /// A host and a port. None for a service that only calls others.
    pub app: Option<(String, u16)>,
    pub upstreams: Vec<Outlet>,
    pub exposed: Vec<Exposed>,
    /// Each with the path that is served there.
    pub metrics: Vec<(SocketAddr, String)>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Outlet {
    pub service: ServiceName,
    pub door: Door,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Door {
    Tcp(SocketAddr),
    Unix { path: PathBuf, mode: u32 },
}

/// A port at which anyone may ask for some paths, without TLS.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Exposed {
    pub port: u16,
    /// Each with the host and the port that serve it.
    pub paths: Vec<(String, (String, u16))>,
}
