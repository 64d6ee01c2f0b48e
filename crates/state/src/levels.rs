//! Feature levels, by which servers of different releases agree on what a log may hold.
//!
//! Each server says the highest level that it can apply, and the leader raises the region's level to
//! the lowest of those. A command states its level in [`Command::level`](crate::Command::level).

/// The highest feature level that this release can apply. A release that adds a command or a
/// stored field raises it, and uses the addition only once the state has reached that level.
pub const FEATURE_LEVEL: u32 = STORAGE_LEVEL;

/// A region has this level from its first leader's first command on.
pub const FIRST_LEVEL: u32 = 1;

/// From this level on, sticky disks have claims, and a place has one copy through any chain of
/// replacements. Below it, commands must have the effect that they had when they were logged.
pub const SUCCESSION_LEVEL: u32 = 2;

/// From this level on, ports and virtual addresses are given by the rules in docs/networks.md, and
/// the catalog lists the agents and knows which nodes are silent.
pub const ADDRESS_LEVEL: u32 = 3;

/// From this level on, there are join tokens and enrolments, and the secrets of nodes and of ACL
/// tokens are stored only hashed or sealed.
pub const ADMISSION_LEVEL: u32 = 4;

/// From this level on, an evaluation that is too costly can be refused for good.
pub const BUDGET_LEVEL: u32 = ADMISSION_LEVEL;

/// From this level on, there are CSI volumes and dynamic host volumes.
pub const STORAGE_LEVEL: u32 = 5;
