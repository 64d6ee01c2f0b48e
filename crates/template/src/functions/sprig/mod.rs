//! Sprig's functions, which templates call as `sprig_NAME`.
//!
//! Those that read the clock, chance, the environment or DNS are absent on purpose, as on Nomad
//! since 1.10: a template that renders differently each time restarts its task each time.

mod collections;
mod numbers;
mod strings;

use super::Function;

pub(super) const TABLES: [&[Function]; 3] =
    [strings::FUNCTIONS, collections::FUNCTIONS, numbers::FUNCTIONS];
