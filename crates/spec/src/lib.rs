//! Text to job or agent configuration, with source positions.
//!
//! Each syntax is read into one kind of document, and one decoder, driven by the model's schema,
//! takes it from there. Nothing here does I/O: files, interfaces and randomness are handed in.

pub mod access;
pub mod agent;
mod decode;
mod diagnostic;
mod document;
mod eval;
mod files;
mod hcl1;
mod hcl2;
pub mod job;
mod layout;
pub mod limits;
mod placed;
pub mod pool;
mod small_file;
mod source;
mod value;
pub mod variable;
pub mod volume;

pub use diagnostic::{Diagnostic, Diagnostics, Location, Severity};
pub use files::{FileKind, Files};
pub use layout::format;
pub use source::Source;
