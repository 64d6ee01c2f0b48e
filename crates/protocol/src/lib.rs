//! Every request, with its reply, its permission and where it is served.
//!
//! A [`Request`] becomes a [`Call`], which any [`Service`] takes: a server, a client, or a
//! connection to either. Within one process nothing is encoded. The agent that serves a call hands
//! it to a [`Router`], which checks its permission before any handler sees it.

pub mod alloc_control;
pub mod alloc_fs;
mod call;
pub mod encoding;
mod error;
pub mod node_link;
mod payload;
mod permission;
mod request;
mod router;
pub mod usage;

pub use call::{Answer, Call, Caller, Meta, Options, Served, Service};
pub use error::{Error, ErrorKind};
pub use payload::{Frames, Items, Message, Payload, frames, items};
pub use permission::{Access, Allowed, Capability, Guard, Need, Scope};
pub use request::{Request, Streaming};
pub use router::Router;
