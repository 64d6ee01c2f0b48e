//! Linux capabilities by the names that jobs and plugin configs use.

use rustix::thread::CapabilitySet;

/// What Docker grants, less `net_raw`, as on Nomad.
pub(crate) const DEFAULT: [&str; 13] = [
    "audit_write",
    "chown",
    "dac_override",
    "fowner",
    "fsetid",
    "kill",
    "mknod",
    "net_bind_service",
    "setfcap",
    "setgid",
    "setpcap",
    "setuid",
    "sys_chroot",
];

pub(crate) fn default_set() -> CapabilitySet {
    parse(&DEFAULT, CapabilitySet::empty()).expect("the names above are known")
}

/// Takes any letter case, with or without `cap_`. The name `all` stands for `all`.
pub(crate) fn parse(
    names: &[impl AsRef<str>],
    all: CapabilitySet,
) -> Result<CapabilitySet, String> {
    let one = |name: &str| match name.to_ascii_uppercase().trim_start_matches("CAP_") {
        "ALL" => Ok(all),
        known => CapabilitySet::from_name(known).ok_or(format!("has unknown capability {name:?}")),
    };
    names.iter().map(|name| one(name.as_ref())).collect()
}

/// Every capability that this process could pass on.
pub(crate) fn available() -> CapabilitySet {
    let held =
        |one: &CapabilitySet| rustix::thread::capability_is_in_bounding_set(*one) == Ok(true);
    CapabilitySet::all().iter_names().map(|(_, one)| one).filter(held).collect()
}

pub(crate) fn names(set: CapabilitySet) -> String {
    set.iter_names().map(|(name, _)| name.to_ascii_lowercase()).collect::<Vec<_>>().join(", ")
}
