//! One gRPC call over a plugin's socket. It takes and gives bytes, so it is compiled once.
//!
//! Promise: a call has its own connection, which ends with it. It has a deadline, and its reply a
//! limit on its size.

use std::io;
use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::{Buf, BufMut, Bytes};
use futures::future::BoxFuture;
use http::uri::{PathAndQuery, Uri};
use http_body_util::{BodyExt, Collected, Limited};
use hyper::client::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo};
use rustix::fs::{FileType, Mode, OFlags};
use tokio::net::UnixStream;
use tonic::body::Body;
use tonic::client::{Grpc, GrpcService};
use tonic::codec::{Codec, DecodeBuf, Decoder, EncodeBuf, Encoder};
use tonic::{Code, Status};
use waggon_model::storage::MAX_VOLUME_BYTES;

use crate::error::CsiError;

/// An error's words travel in a header, and may hold the whole output of `fsck`.
const MAX_HEADER_BYTES: u32 = 256 << 10;
/// The flag and the length before a message.
const FRAME_BYTES: usize = 5;

/// A method of one of CSI's services, with its limits.
#[derive(Clone, Copy)]
pub(crate) struct Method {
    path: &'static str,
    deadline: Duration,
    max_reply_bytes: usize,
}

impl Method {
    /// A plugin says who it is in a few hundred bytes, which go to the servers with the node.
    pub(crate) const fn question(path: &'static str) -> Self {
        Self { path, deadline: Duration::from_secs(10), max_reply_bytes: 16 << 10 }
    }

    /// A cloud attaches a disk within a minute. What takes longer goes on in the next call.
    pub(crate) const fn action(path: &'static str) -> Self {
        Self { path, deadline: Duration::from_secs(120), max_reply_bytes: MAX_VOLUME_BYTES }
    }

    /// gRPC's usual limit holds ten thousand entries, and a listing has pages.
    pub(crate) const fn listing(path: &'static str) -> Self {
        Self { max_reply_bytes: 4 << 20, ..Self::action(path) }
    }

    pub(crate) fn name(self) -> &'static str {
        self.path.rsplit('/').next().unwrap_or(self.path)
    }

    pub(crate) fn broken(self, why: impl std::fmt::Display) -> CsiError {
        CsiError::Broken { call: self.name(), why: why.to_string() }
    }
}

pub(crate) async fn call(socket: &Path, method: Method, request: Bytes) -> Result<Bytes, CsiError> {
    let call = async {
        let stream = connect(socket).await.map_err(|error| match error.kind() {
            io::ErrorKind::NotFound => CsiError::Unreachable("it has not made its socket".into()),
            _ => CsiError::Unreachable(error.to_string()),
        })?;
        let mut builder = http2::Builder::new(TokioExecutor::new());
        let handshake = builder.max_header_list_size(MAX_HEADER_BYTES);
        let handshake = handshake.handshake(TokioIo::new(stream)).await;
        let (sender, connection) = handshake.map_err(|error| method.broken(error))?;
        let mut exchange = std::pin::pin!(exchange(sender, method, request));
        tokio::select! {
            reply = &mut exchange => reply,
            _ = connection => exchange.await,
        }
    };
    let late = |_| Err(method.broken(format_args!("no answer within {:?}", method.deadline)));
    tokio::time::timeout(method.deadline, call).await.unwrap_or_else(late)
}

/// Goes by a descriptor, so the path may have any length, and no link leads to another socket.
async fn connect(socket: &Path) -> io::Result<UnixStream> {
    let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let found = rustix::fs::open(socket, flags, Mode::empty())?;
    if FileType::from_raw_mode(rustix::fs::fstat(&found)?.st_mode) != FileType::Socket {
        return Err(io::Error::other(format!("{} is not a socket", socket.display())));
    }
    UnixStream::connect(waggon_allocdir::by_handle(&found)).await
}

async fn exchange(
    sender: http2::SendRequest<Body>,
    method: Method,
    request: Bytes,
) -> Result<Bytes, CsiError> {
    let limit = method.max_reply_bytes;
    let said = Arc::new(OnceLock::new());
    let transport = Transport { sender, limit, said: said.clone() };
    let mut grpc = Grpc::with_origin(transport, Uri::from_static("http://localhost"))
        .max_decoding_message_size(limit);
    let mut request = tonic::Request::new(request);
    request.set_timeout(method.deadline);
    let path = PathAndQuery::from_static(method.path);
    let reply = grpc.unary(request, path, Verbatim).await;
    reply.map(tonic::Response::into_inner).map_err(|status| match said.get() {
        Some(&code) if code == status.code() => {
            CsiError::Answered { call: method.name(), code, words: status.message().to_owned() }
        }
        _ => method.broken(status.message()),
    })
}

/// Reads the whole reply. `said` tells the plugin's own status from one that tonic has made up.
struct Transport {
    sender: http2::SendRequest<Body>,
    limit: usize,
    said: Arc<OnceLock<Code>>,
}

impl GrpcService<Body> for Transport {
    type ResponseBody = Collected<Bytes>;
    type Error = io::Error;
    type Future = BoxFuture<'static, io::Result<http::Response<Collected<Bytes>>>>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.sender.poll_ready(context).map_err(io::Error::other)
    }

    fn call(&mut self, request: http::Request<Body>) -> Self::Future {
        let (reply, limit, said) =
            (self.sender.send_request(request), self.limit, self.said.clone());
        Box::pin(async move {
            let ended =
                || io::Error::other("the plugin closed the connection or broke its protocol");
            let (head, body) = reply.await.map_err(|_| ended())?.into_parts();
            let body = Limited::new(body, limit + FRAME_BYTES).collect().await;
            let body =
                body.map_err(|error| match error.is::<http_body_util::LengthLimitError>() {
                    true => io::Error::other(format!("its reply has more than {limit} bytes")),
                    false => ended(),
                })?;
            if let Some(code) = body.trailers().unwrap_or(&head.headers).get(Status::GRPC_STATUS) {
                let _ = said.set(Code::from_bytes(code.as_bytes()));
            }
            Ok(http::Response::from_parts(head, body))
        })
    }
}

/// Passes messages on as the bytes that they are.
struct Verbatim;

impl Codec for Verbatim {
    type Encode = Bytes;
    type Decode = Bytes;
    type Encoder = Self;
    type Decoder = Self;

    fn encoder(&mut self) -> Self {
        Self
    }

    fn decoder(&mut self) -> Self {
        Self
    }
}

impl Encoder for Verbatim {
    type Item = Bytes;
    type Error = Status;

    fn encode(&mut self, message: Bytes, out: &mut EncodeBuf<'_>) -> Result<(), Status> {
        out.put_slice(&message);
        Ok(())
    }
}

impl Decoder for Verbatim {
    type Item = Bytes;
    type Error = Status;

    fn decode(&mut self, message: &mut DecodeBuf<'_>) -> Result<Option<Bytes>, Status> {
        Ok(Some(message.copy_to_bytes(message.remaining())))
    }
}

/// Decodes the reply to a call of `method`.
pub(crate) fn decode<R: prost::Message + Default>(
    method: Method,
    reply: Bytes,
) -> Result<R, CsiError> {
    R::decode(reply).map_err(|error| method.broken(error))
}
