//! The replicated state: `(state, command) -> state`, and its indexes.
//!
//! Applying an [`Entry`] is deterministic: it carries its own time and the seed of its ids, and its
//! conditions are checked here. A refused command changes nothing. A clone of [`State`] is a
//! snapshot, and costs a few pointer copies.

mod access;
mod admission;
mod agents;
mod allocs;
mod apply;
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
mod levels;
mod nodes;
mod ordered;
mod outcome;
mod plan;
mod read;
mod services;
mod settings;
mod storage;
mod tables;
mod timers;
mod txn;
mod variables;
mod versions;
mod virtual_addresses;

pub use access::AccessEdit;
pub use admission::{AdmissionEdit, NodeApplication};
pub use command::{Command, Entry, LevelNotReached};
pub use drains::DrainOrder;
pub use garbage::Cutoffs;
pub use ids::Ids;
pub use jobs::Registration;
pub use launches::Dispatch;
pub use levels::{
    ADDRESS_LEVEL, ADMISSION_LEVEL, BUDGET_LEVEL, FEATURE_LEVEL, FIRST_LEVEL, STORAGE_LEVEL,
    SUCCESSION_LEVEL,
};
pub use ordered::{Ordered, Walk};
pub use outcome::{AdmissionRefusal, Applied, Outcome, Receipt, Refusal};
pub use plan::{Conclusion, Placement, Plan, RolloutStep, Step};
pub use services::instances_to_give;
pub use storage::{AttachmentEvent, AttachmentStep, Claimant, Obstacle, StorageEdit};
pub use tables::{
    Change, Claims, Delta, EvalStage, Header, Identity, NodeRecord, Record, Restorer, Revision,
    State, Table,
};
pub use variables::{RootKeyEdit, VariableEdit};
pub use waggon_resources::Usage;
