//! Tests of the crate as its callers use it.

#![expect(clippy::disallowed_methods, reason = "the cases are files")]

mod configs;
mod corpus;
mod jobs;
mod manual;
