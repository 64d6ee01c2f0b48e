//! The one binary encoding of the wire, the log and snapshots: MessagePack with named fields.
//!
//! Names let fields be added in either direction. The human-readable mode is needed on both sides:
//! without it an address under `flatten` or `tag` is written and cannot be read back.

use std::io::{Read, Write};

use serde::Serialize;
use serde::de::DeserializeOwned;

pub type EncodeError = rmp_serde::encode::Error;
pub type DecodeError = rmp_serde::decode::Error;

/// Twice what a job may nest, and far below what overflows a stack.
const MAX_DEPTH: usize = 256;

pub fn write<T: Serialize + ?Sized>(out: &mut dyn Write, value: &T) -> Result<(), EncodeError> {
    out.write_all(&to_vec(value)?).map_err(serde::ser::Error::custom)
}

pub fn to_vec<T: Serialize + ?Sized>(value: &T) -> Result<Vec<u8>, EncodeError> {
    let mut bytes = Vec::with_capacity(256);
    let encoder = rmp_serde::Serializer::new(&mut bytes);
    value.serialize(&mut encoder.with_struct_map().with_human_readable())?;
    Ok(bytes)
}

pub fn from_slice<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, DecodeError> {
    let mut decoder = rmp_serde::Deserializer::from_read_ref(bytes).with_human_readable();
    decoder.set_max_depth(MAX_DEPTH);
    T::deserialize(&mut decoder)
}

/// Reads one value, and no byte beyond it.
pub fn read<T: DeserializeOwned>(input: &mut dyn Read) -> Result<T, DecodeError> {
    let mut decoder = rmp_serde::Deserializer::new(input).with_human_readable();
    decoder.set_max_depth(MAX_DEPTH);
    T::deserialize(&mut decoder)
}
