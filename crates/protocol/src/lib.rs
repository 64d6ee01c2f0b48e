//! Every request, with its reply, its permission and where it is served.
//!
//! A [`Request`] becomes a [`Call`], which any [`Service`] takes: a server, a client, or a
//! connection to either. Within one process nothing is encoded. The agent that serves a call hands
//! it to a [`Router`], which checks its permission before any handler sees it.

pub mod acl;
pub mod admission;
pub mod agent;
pub mod agent_control;
pub mod alloc_control;
pub mod alloc_fs;
pub mod allocs;
mod call;
pub mod consul;
pub mod deployments;
mod error;
pub mod evals;
pub mod events;
pub mod exec_frames;
pub mod explain;
mod guard;
pub mod identity;
pub mod imports;
pub mod jobs;
pub mod members;
pub mod mesh;
mod meta;
pub mod metrics;
pub mod namespaces;
pub mod node_link;
pub mod nodes;
pub mod operator;
mod packed;
mod payload;
mod permission;
pub mod recent_jobs;
mod request;
pub mod root_keys;
mod router;
pub mod scheduling;
pub mod search;
pub mod services;
pub mod status;
pub mod storage_link;
pub mod usage;
pub mod variables;
pub mod versions;
pub mod views;
pub mod volumes;

pub use call::{Answer, Call, Caller, Options, Page, Service};
pub use error::{Error, ErrorKind};
pub use guard::{Allowed, Guard};
pub use meta::Meta;
pub use packed::Packed;
pub use payload::{Codec, Frames, Items, Message, Payload, frames, items};
pub use permission::{Need, Scope};
pub use request::{Request, Served, Streaming, Written};
pub use router::Router;
pub use waggon_codec as encoding;
pub use waggon_model::acl::{Access, Capability, Grants, PoolAccess, VariableAccess};
