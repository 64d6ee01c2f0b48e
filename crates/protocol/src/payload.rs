//! The body of a call, an answer or a frame. It is encoded only when it leaves the process.

use std::any::{Any, type_name};
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use futures::stream::{BoxStream, Stream, StreamExt};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Error, encoding, json};

/// What can travel in a [`Payload`].
pub trait Message: Serialize + DeserializeOwned + Clone + Send + Sync + 'static {}

impl<T: Serialize + DeserializeOwned + Clone + Send + Sync + 'static> Message for T {}

trait Value: Any + Send + Sync {
    fn encode(&self) -> Result<Vec<u8>, encoding::EncodeError>;
}

impl<T: Message> Value for T {
    fn encode(&self) -> Result<Vec<u8>, encoding::EncodeError> {
        encoding::to_vec(self)
    }
}

/// A clone is cheap, so that a call can be retried.
#[derive(Clone)]
pub struct Payload(Form);

#[derive(Clone)]
enum Form {
    Value(Arc<dyn Value>),
    Encoded(Bytes),
    Shared(Arc<Shared>),
    /// Only for a call that `wants_json`.
    Json(Bytes),
    Offered(Box<Payload>, Arc<Keep>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Encoding {
    Wire,
    Json,
}

type Keep = dyn Fn(Encoding, &[u8]) + Send + Sync;

struct Shared {
    payload: Payload,
    encoded: OnceLock<Result<Bytes, Error>>,
    json: OnceLock<Result<Bytes, Error>>,
}

impl Payload {
    pub fn new<T: Message>(value: T) -> Self {
        Self(Form::Value(Arc::new(value)))
    }

    /// For bytes that came from [`Payload::encode`] in another process.
    pub fn from_encoded(bytes: Bytes) -> Self {
        Self(Form::Encoded(bytes))
    }

    /// For a payload that goes to many: its clones are encoded once between them.
    pub fn shared(self) -> Self {
        let (encoded, json) = Default::default();
        Self(Form::Shared(Arc::new(Shared { payload: self, encoded, json })))
    }

    /// When it is encoded, `keep` sees the bytes.
    pub fn offered(self, keep: impl Fn(Encoding, &[u8]) + Send + Sync + 'static) -> Self {
        Self(Form::Offered(Box::new(self), Arc::new(keep)))
    }

    /// For bytes that were offered. JSON can only be handed on as it is.
    pub fn from_kept(encoding: Encoding, bytes: Bytes) -> Self {
        Self(match encoding {
            Encoding::Wire => Form::Encoded(bytes),
            Encoding::Json => Form::Json(bytes),
        })
    }

    pub fn encode(&self) -> Result<Bytes, Error> {
        match &self.0 {
            Form::Value(value) => value.encode().map(Bytes::from).map_err(Error::internal),
            Form::Encoded(bytes) => Ok(bytes.clone()),
            Form::Shared(it) => it.encoded.get_or_init(|| it.payload.encode()).clone(),
            Form::Json(_) => Err(only_json()),
            Form::Offered(it, keep) => it.encode().inspect(|bytes| keep(Encoding::Wire, bytes)),
        }
    }

    pub fn to_json<T: Message>(&self) -> Result<Bytes, Error> {
        let write = |value: &T| json::to_vec(value).map(Bytes::from).map_err(Error::internal);
        match &self.0 {
            Form::Value(value) => {
                write((&**value as &dyn Any).downcast_ref().ok_or_else(other::<T>)?)
            }
            Form::Encoded(_) => write(&self.clone().take()?),
            Form::Shared(it) => it.json.get_or_init(|| it.payload.to_json::<T>()).clone(),
            Form::Json(text) => Ok(text.clone()),
            Form::Offered(it, keep) => it.to_json::<T>().inspect(|text| keep(Encoding::Json, text)),
        }
    }

    pub fn take<T: Message>(self) -> Result<T, Error> {
        match self.0 {
            Form::Value(value) => (value as Arc<dyn Any + Send + Sync>)
                .downcast()
                .map(Arc::unwrap_or_clone)
                .map_err(|_| other::<T>()),
            Form::Encoded(bytes) => encoding::from_slice(&bytes).map_err(|cause| {
                Error::invalid(format!("cannot decode a {}: {cause}", type_name::<T>()))
            }),
            Form::Shared(it) => it.payload.clone().take(),
            Form::Json(_) => Err(only_json()),
            Form::Offered(it, _) => it.take(),
        }
    }
}

fn only_json() -> Error {
    Error::internal("the reply was asked for as JSON")
}

fn other<T>() -> Error {
    Error::internal(format!("expected a {}", type_name::<T>()))
}

/// Typed messages that follow a request or a reply. An error ends them; dropping them cancels.
pub type Items<T> = BoxStream<'static, Result<T, Error>>;

/// [`Items`] of any type.
pub type Frames = Items<Payload>;

pub fn frames<T: Message>(items: impl Stream<Item = Result<T, Error>> + Send + 'static) -> Frames {
    items.map(|item| item.map(Payload::new)).boxed()
}

pub fn items<T: Message>(frames: Frames) -> Items<T> {
    frames.map(|frame| frame?.take()).boxed()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_clones_of_a_shared_payload_are_encoded_once() {
        let plain = Payload::new(vec![1_u8, 2]);
        let shared = plain.clone().shared();
        let json = [(); 2].map(|()| shared.clone().to_json::<Vec<u8>>().unwrap());
        let encoded = [(); 2].map(|()| shared.clone().encode().unwrap());
        assert_eq!((&*json[0], json[0].as_ptr()), (&b"[1,2]"[..], json[1].as_ptr()));
        assert_eq!(encoded[0], plain.encode().unwrap());
        assert_eq!(encoded[0].as_ptr(), encoded[1].as_ptr());
        assert_eq!(shared.take::<Vec<u8>>().unwrap(), [1, 2]);
    }
}
