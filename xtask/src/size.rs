//! Holds the release binary to a budget.
//!
//! The time of a build follows the size of the code, and size is the same on every run.

use std::fs;

use anyhow::{Result, ensure};

use crate::build;

/// A feature that needs more raises this in its own commit, which says what the bytes are for.
const BUDGET_BYTES: u64 = 54_500_000;

pub(crate) fn run() -> Result<()> {
    let bytes = fs::metadata(build::binary("release")?)?.len();
    ensure!(
        bytes <= BUDGET_BYTES,
        "the release binary has {bytes} bytes, and its budget in xtask/src/size.rs is \
         {BUDGET_BYTES}; CONTRIBUTING.md says how to find what has grown"
    );
    println!("The release binary has {bytes} bytes, of a budget of {BUDGET_BYTES}.");
    Ok(())
}
