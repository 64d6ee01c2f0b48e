//! The mesh proxy, its certificates, and DNS.

pub mod dns;
