//! The replicated state: `(state, command) -> state`, and its indexes.
//!
//! Applying an [`Entry`] is deterministic: it carries its own time and the seed of its ids, and its
//! conditions are checked here. A refused command changes nothing. A clone of [`State`] is a
//! snapshot, and costs a few pointer copies.

mod access;
mod agents;
mod allocs;
mod change;
mod command;
mod deployments;
mod disks;
mod drains;
mod evals;
mod garbage;
mod ids;
mod intentions;
pub mod invariants;
mod jobs;
mod launches;
mod nodes;
mod plan;
mod read;
mod records;
mod services;
mod settings;
mod tables;
mod timers;
mod txn;
mod usage;
mod variables;
mod versions;
mod virtual_addresses;

pub use access::AccessEdit;
pub use change::{Change, Delta, Table};
pub use command::{Applied, Command, Entry, Outcome, Receipt, Refusal};
pub use drains::DrainOrder;
pub use garbage::Cutoffs;
pub use ids::Ids;
pub use jobs::Registration;
pub use launches::Dispatch;
pub use plan::{Conclusion, Placement, Plan, RolloutStep, Step};
pub use records::{Record, Restorer};
pub use services::instances_to_give;
pub use tables::{ADDRESS_LEVEL, FEATURE_LEVEL, Identity, SUCCESSION_LEVEL, State};
pub use usage::Usage;
pub use variables::{RootKeyEdit, VariableEdit};
