//! The mesh proxy, and DNS.

pub mod dns;
pub mod proxy;
