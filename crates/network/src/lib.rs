//! The host's network, as the kernel reports it over netlink.

mod interfaces;

pub use interfaces::{Interface, addresses_for_templates, interfaces};
