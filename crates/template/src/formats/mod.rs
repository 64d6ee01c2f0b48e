//! Values to and from JSON, YAML and TOML, laid out as Go's libraries lay them out.

pub(crate) mod json;
pub(crate) mod spew;
pub(crate) mod toml;
pub(crate) mod yaml_reader;
pub(crate) mod yaml_writer;
