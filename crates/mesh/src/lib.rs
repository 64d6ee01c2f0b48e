//! The mesh proxy, its certificates, and DNS.
