//! The body of a call, an answer or a frame. It is encoded only when it leaves the process.

use std::any::{Any, type_name};
use std::sync::Arc;

use bytes::Bytes;
use futures::stream::{BoxStream, Stream, StreamExt};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Error, encoding};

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
}

impl Payload {
    pub fn new<T: Message>(value: T) -> Self {
        Self(Form::Value(Arc::new(value)))
    }

    /// For bytes that came from [`Payload::encode`] in another process.
    pub fn from_encoded(bytes: Bytes) -> Self {
        Self(Form::Encoded(bytes))
    }

    pub fn encode(&self) -> Result<Bytes, Error> {
        match &self.0 {
            Form::Value(value) => value.encode().map(Bytes::from).map_err(Error::internal),
            Form::Encoded(bytes) => Ok(bytes.clone()),
        }
    }

    pub fn take<T: Message>(self) -> Result<T, Error> {
        match self.0 {
            Form::Value(value) => (value as Arc<dyn Any + Send + Sync>)
                .downcast()
                .map(Arc::unwrap_or_clone)
                .map_err(|_| Error::internal(format!("expected a {}", type_name::<T>()))),
            Form::Encoded(bytes) => encoding::from_slice(&bytes).map_err(|cause| {
                Error::invalid(format!("cannot decode a {}: {cause}", type_name::<T>()))
            }),
        }
    }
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
