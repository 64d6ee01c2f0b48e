//! The host's network, as the kernel reports it over netlink.

mod changes;
mod interfaces;

pub use changes::changes;
pub use interfaces::{Interface, addresses_for_templates, interfaces};
