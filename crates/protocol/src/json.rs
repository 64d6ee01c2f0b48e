//! Writes replies as compact JSON.
//!
//! Promise: the bytes are those of `serde_json`, which still does all escaping and every number.
//! That library, like the SIMD ones, scans each field's name for escapes as it runs, and a reply is
//! mostly names. Here the scan is inlined, so the compiler does it. It does not know the private
//! wrappers of that library's `raw_value` and `arbitrary_precision` features, so keep those off.

use serde::ser::{self, Error as _, Serialize};
use serde_json::{Error, Result, to_writer};

/// Room for a job, a node or an allocation.
const USUAL_BYTES: usize = 8 << 10;

pub(crate) fn to_vec(value: &impl Serialize) -> Result<Vec<u8>> {
    let mut writer = Writer(Vec::with_capacity(USUAL_BYTES));
    value.serialize(&mut writer).map(|()| writer.0)
}

struct Writer(Vec<u8>);

impl Writer {
    #[inline(always)]
    fn text(&mut self, text: &str) {
        let is_special = |byte| (byte < b' ') | (byte == b'"') | (byte == b'\\');
        if text.bytes().fold(false, |found, byte| found | is_special(byte)) {
            return self.escaped(text);
        }
        self.0.reserve(text.len() + 2);
        self.0.push(b'"');
        self.0.extend_from_slice(text.as_bytes());
        self.0.push(b'"');
    }

    #[cold]
    fn escaped(&mut self, text: &str) {
        to_writer(&mut self.0, text).expect("a vector takes any text");
    }

    #[inline]
    fn open(&mut self, opening: u8, closing: &'static [u8]) -> Result<Members<'_>> {
        self.0.push(opening);
        Ok(Members { writer: self, closing })
    }

    /// The start of `{"variant":…}`.
    fn tag(&mut self, variant: &str) -> &mut Self {
        self.0.push(b'{');
        self.text(variant);
        self.0.push(b':');
        self
    }

    /// Makes text of the key that starts at `start`.
    #[cold]
    fn quote(&mut self, start: usize) -> Result<()> {
        if b"[{n".contains(&self.0[start]) {
            return Err(Error::custom("key must be a string"));
        }
        self.0.insert(start, b'"');
        self.0.push(b'"');
        Ok(())
    }
}

/// Of a list or an object. Each is followed by a comma, and the last comma is taken back.
struct Members<'a> {
    writer: &'a mut Writer,
    closing: &'static [u8],
}

impl Members<'_> {
    #[inline(always)]
    fn name(&mut self, name: &'static str) {
        self.writer.text(name);
        self.writer.0.push(b':');
    }

    #[inline]
    fn key(&mut self, key: &(impl Serialize + ?Sized)) -> Result<()> {
        let start = self.writer.0.len();
        key.serialize(&mut *self.writer)?;
        if self.writer.0[start] != b'"' {
            self.writer.quote(start)?;
        }
        self.writer.0.push(b':');
        Ok(())
    }

    #[inline]
    fn value(&mut self, value: &(impl Serialize + ?Sized)) -> Result<()> {
        value.serialize(&mut *self.writer).map(|()| self.writer.0.push(b','))
    }

    #[inline]
    fn close(self) -> Result<()> {
        self.writer.0.pop_if(|last| *last == b',');
        self.writer.0.extend_from_slice(self.closing);
        Ok(())
    }
}

macro_rules! by_the_library {
    ($($method:ident($ty:ty))*) => {$(
        #[inline]
        fn $method(self, value: $ty) -> Result<()> {
            serde_json::Serializer::new(&mut self.0).$method(value)
        }
    )*};
}

impl<'a> ser::Serializer for &'a mut Writer {
    type Ok = ();
    type Error = Error;
    type SerializeSeq = Members<'a>;
    type SerializeTuple = Members<'a>;
    type SerializeTupleStruct = Members<'a>;
    type SerializeTupleVariant = Members<'a>;
    type SerializeMap = Members<'a>;
    type SerializeStruct = Members<'a>;
    type SerializeStructVariant = Members<'a>;

    by_the_library! {
        serialize_bool(bool) serialize_char(char) serialize_bytes(&[u8])
        serialize_i8(i8) serialize_i16(i16) serialize_i32(i32) serialize_i64(i64)
        serialize_u8(u8) serialize_u16(u16) serialize_u32(u32) serialize_u64(u64)
        serialize_i128(i128) serialize_u128(u128) serialize_f32(f32) serialize_f64(f64)
    }

    #[inline]
    fn serialize_str(self, text: &str) -> Result<()> {
        self.text(text);
        Ok(())
    }

    #[inline]
    fn serialize_unit(self) -> Result<()> {
        serde_json::Serializer::new(&mut self.0).serialize_unit()
    }

    #[inline]
    fn serialize_none(self) -> Result<()> {
        self.serialize_unit()
    }

    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Result<()> {
        value.serialize(self)
    }

    fn serialize_unit_struct(self, _: &str) -> Result<()> {
        self.serialize_unit()
    }

    fn serialize_unit_variant(self, _: &str, _: u32, variant: &str) -> Result<()> {
        self.serialize_str(variant)
    }

    fn serialize_newtype_struct<T: Serialize + ?Sized>(self, _: &str, value: &T) -> Result<()> {
        value.serialize(self)
    }

    fn serialize_newtype_variant<T: Serialize + ?Sized>(
        self,
        _: &str,
        _: u32,
        variant: &str,
        value: &T,
    ) -> Result<()> {
        value.serialize(self.tag(variant)).map(|()| self.0.push(b'}'))
    }

    #[inline]
    fn serialize_seq(self, _: Option<usize>) -> Result<Members<'a>> {
        self.open(b'[', b"]")
    }

    fn serialize_tuple(self, _: usize) -> Result<Members<'a>> {
        self.open(b'[', b"]")
    }

    fn serialize_tuple_struct(self, _: &str, _: usize) -> Result<Members<'a>> {
        self.open(b'[', b"]")
    }

    fn serialize_tuple_variant(
        self,
        _: &str,
        _: u32,
        variant: &str,
        _: usize,
    ) -> Result<Members<'a>> {
        self.tag(variant).open(b'[', b"]}")
    }

    #[inline]
    fn serialize_map(self, _: Option<usize>) -> Result<Members<'a>> {
        self.open(b'{', b"}")
    }

    #[inline]
    fn serialize_struct(self, _: &str, _: usize) -> Result<Members<'a>> {
        self.open(b'{', b"}")
    }

    fn serialize_struct_variant(
        self,
        _: &str,
        _: u32,
        variant: &str,
        _: usize,
    ) -> Result<Members<'a>> {
        self.tag(variant).open(b'{', b"}}")
    }
}

macro_rules! members {
    ($($kind:ident::$method:ident($($key:ident)?))*) => {$(
        impl ser::$kind for Members<'_> {
            type Ok = ();
            type Error = Error;

            #[inline(always)]
            fn $method<T: Serialize + ?Sized>(&mut self, $($key: &'static str,)? value: &T) -> Result<()> {
                $(self.name($key);)?
                self.value(value)
            }

            #[inline]
            fn end(self) -> Result<()> {
                self.close()
            }
        }
    )*};
}

members! {
    SerializeSeq::serialize_element()
    SerializeTuple::serialize_element()
    SerializeTupleStruct::serialize_field()
    SerializeTupleVariant::serialize_field()
    SerializeStruct::serialize_field(key)
    SerializeStructVariant::serialize_field(key)
}

impl ser::SerializeMap for Members<'_> {
    type Ok = ();
    type Error = Error;

    #[inline(always)]
    fn serialize_key<T: Serialize + ?Sized>(&mut self, key: &T) -> Result<()> {
        self.key(key)
    }

    #[inline]
    fn serialize_value<T: Serialize + ?Sized>(&mut self, value: &T) -> Result<()> {
        self.value(value)
    }

    #[inline]
    fn end(self) -> Result<()> {
        self.close()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};
    use serde::Serialize;
    use serde_json::Value;

    #[derive(Serialize)]
    enum Shape {
        Unit,
        Newtype(Option<i128>),
        Tuple((), char),
        #[serde(rename = "\"")]
        Struct {
            #[serde(rename = "\n")]
            bytes: bytes::Bytes,
        },
        Empty {},
    }

    #[derive(Serialize)]
    struct Flat {
        #[serde(flatten)]
        inner: BTreeMap<String, Value>,
        shapes: [Shape; 5],
        by_number: BTreeMap<i8, f32>,
        by_truth: BTreeMap<bool, (u8, u64)>,
    }

    fn values() -> impl Strategy<Value = Value> {
        let leaf = prop_oneof![
            Just(Value::Null),
            any::<bool>().prop_map(Value::from),
            any::<i64>().prop_map(Value::from),
            any::<f64>().prop_map(Value::from),
            texts().prop_map(Value::from),
        ];
        leaf.prop_recursive(4, 30, 4, |inner| {
            let members = prop::collection::vec((texts(), inner.clone()), 0..4);
            prop_oneof![
                prop::collection::vec(inner, 0..4).prop_map(Value::from),
                members.prop_map(Value::from_iter),
            ]
        })
    }

    fn texts() -> impl Strategy<Value = String> {
        r#"[a,"\\\x00\x1f \x7fé😀]{0,3}|[a-z,]{0,40}[\n"]?"#
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        #[test]
        fn the_bytes_are_those_of_serde_json(key in texts(), value in values(), letter: char) {
            let flat = Flat {
                shapes: [
                    Shape::Unit,
                    Shape::Newtype(Some(i128::MIN)),
                    Shape::Tuple((), letter),
                    Shape::Struct { bytes: key.clone().into() },
                    Shape::Empty {},
                ],
                inner: [(key, value)].into(),
                by_number: [(-1, f32::NAN), (2, 0.1)].into(),
                by_truth: [(true, (0, u64::MAX))].into(),
            };
            let ours = String::from_utf8(super::to_vec(&flat).unwrap()).unwrap();
            prop_assert_eq!(ours, serde_json::to_string(&flat).unwrap());
        }
    }

    #[test]
    fn a_key_that_cannot_be_text_is_refused() {
        assert!(super::to_vec(&BTreeMap::from([((1, 2), 3)])).is_err());
        assert!(super::to_vec(&BTreeMap::from([(None::<u8>, 3)])).is_err());
    }
}
