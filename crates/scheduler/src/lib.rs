//! Decides placements: `(snapshot, evaluation) -> plan`.
//!
//! Planning has two pure steps. `reconcile` says what should exist, and `place` says where, using
//! the [`Fleet`]: an index of free capacity that also knows of plans not yet committed. The
//! [`Scheduler`] decides which evaluation is next. Time and randomness are arguments, and all
//! work runs under a budget.

mod agenda;
mod budget;
mod constraint;
mod costly;
mod explain;
mod feasibility;
mod fleet;
mod needs;
mod place;
mod planner;
mod queue;
mod reach;
mod reconcile;
mod slice;
mod turns;
mod volumes;
mod waiting;

pub use budget::Overrun;
pub use costly::{CostlyPlan, CostlyPlanning};
pub use explain::{Verdicts, explain};
pub use planner::{Preview, preview};
pub use queue::{Batch, Scheduler};
pub use reconcile::needs_new_tasks;
pub use slice::size_of_plan;
pub use volumes::try_constraints;
