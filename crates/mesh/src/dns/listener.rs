//! One address at which DNS is served, over UDP and TCP.
//!
//! Promise: a listener holds a bounded number of queries and connections, so one task's flood costs
//! no other task its answers.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use hickory_proto::op::{Edns, Message, MessageType, Metadata, OpCode, Query, ResponseCode};
use hickory_proto::rr::{RData, RecordType};
use hickory_proto::serialize::binary::{BinEncodable, BinEncoder};
use tokio::net::{TcpListener, TcpStream, UdpSocket};
use tokio::time::timeout;
use waggon_door::{Door, Guest, Seat};
use waggon_model::Namespace;

use super::Directory;
use super::answer::answer;
use super::forward::{Transport, forward, read_message, write_message};
use super::question::{Question, Subject};

/// What crosses nearly every path without being split, and so the most that is sent by UDP.
const UDP_BYTES: u16 = 1232;
/// Queries that are being forwarded, and TCP connections. Each holds a descriptor.
const AT_ONCE: usize = 256;
/// So that one host's idle connections leave room for the others'.
const CONNECTIONS_PER_ADDRESS: usize = 64;
/// RFC 7766 asks for idle connections to be closed within seconds.
const IDLE: Duration = Duration::from_secs(10);
/// For the first copy of the catalog, which comes from a server or else from disk.
const FIRST_COPY: Duration = Duration::from_millis(1500);
/// After a failed `accept`, such as for want of descriptors.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// Who asks at a listener.
pub enum Audience {
    /// Anyone who reaches the host. Names outside our domains are refused.
    Host,
    /// The tasks in one network namespace.
    Task {
        namespace: Namespace,
        /// Gives the servers for all other names, as they are now.
        upstream: fn() -> Vec<SocketAddr>,
        /// Whether the node has a real Consul, to which the names below `.consul` then belong.
        has_consul: tokio::sync::watch::Receiver<bool>,
    },
}

pub struct Listener {
    udp: std::net::UdpSocket,
    tcp: std::net::TcpListener,
}

pub(super) struct Responder {
    pub(super) directory: Arc<Directory>,
    pub(super) audience: Audience,
}

impl Listener {
    /// Binds in the network namespace of the calling thread, which needs no runtime.
    pub fn bind(address: SocketAddr) -> io::Result<Self> {
        let (udp, tcp) =
            (std::net::UdpSocket::bind(address)?, std::net::TcpListener::bind(address)?);
        udp.set_nonblocking(true)?;
        tcp.set_nonblocking(true)?;
        Ok(Self { udp, tcp })
    }

    /// Serves until it is dropped.
    pub async fn serve(self, directory: Arc<Directory>, audience: Audience) {
        let responder = Responder { directory, audience };
        match (UdpSocket::from_std(self.udp), TcpListener::from_std(self.tcp)) {
            (Ok(udp), Ok(tcp)) => drop(tokio::join!(responder.on_udp(udp), responder.on_tcp(tcp))),
            (Err(error), _) | (_, Err(error)) => tracing::error!("cannot serve DNS: {error}"),
        }
    }
}

impl Responder {
    async fn on_udp(&self, socket: UdpSocket) {
        let (socket, mut buffer) = (&socket, [0; UDP_BYTES as usize]);
        let mut pending = FuturesUnordered::new();
        loop {
            tokio::select! {
                biased;
                Some(()) = pending.next() => {}
                received = socket.recv_from(&mut buffer), if pending.len() < AT_ONCE => {
                    let Ok((length, asker)) = received else { continue };
                    let query = buffer[..length].to_vec();
                    pending.push(async move {
                        if let Some(reply) = self.respond(&query, Transport::Udp).await {
                            // The asker repeats what is lost.
                            let _ = socket.send_to(&reply, asker).await;
                        }
                    });
                }
            }
        }
    }

    async fn on_tcp(&self, listener: TcpListener) {
        let (mut open, door) = (FuturesUnordered::new(), Door::default());
        loop {
            tokio::select! {
                Some(_) = open.next() => {}
                accepted = listener.accept(), if open.len() < AT_ONCE => match accepted {
                    Ok((stream, asker)) => {
                        let seat = door.admit(asker.ip(), CONNECTIONS_PER_ADDRESS);
                        if let Some(seat) = seat.filter(|_| Guest::Caller.may_keep(&stream)) {
                            open.push(self.converse(stream, seat));
                        }
                    }
                    Err(_) => tokio::time::sleep(ACCEPT_PAUSE).await,
                }
            }
        }
    }

    async fn converse(&self, mut stream: TcpStream, _seat: Seat) -> io::Result<()> {
        loop {
            let query = timeout(IDLE, read_message(&mut stream)).await??;
            let Some(reply) = self.respond(&query, Transport::Tcp).await else { return Ok(()) };
            timeout(IDLE, write_message(&mut stream, &reply)).await??;
        }
    }

    /// None for what is no query, to which a reply could start a loop.
    pub(super) async fn respond(&self, bytes: &[u8], by: Transport) -> Option<Vec<u8>> {
        let request = Message::from_vec(bytes).ok()?;
        if request.metadata.message_type != MessageType::Query {
            return None;
        }
        let mut reply = Message::response(0, OpCode::Query);
        reply.metadata = Metadata::response_from_request(&request.metadata);
        reply.metadata.recursion_available = matches!(self.audience, Audience::Task { .. });
        reply.queries.extend(request.queries.first().cloned());
        reply.edns = request.edns.as_ref().map(|_| Edns::new().set_max_payload(UDP_BYTES).clone());
        let failure = match &request.queries[..] {
            _ if request.metadata.op_code != OpCode::Query => Some(ResponseCode::NotImp),
            [query] => match (self.own_question(query), &self.audience) {
                (Some(question), _) => self.look_up(&mut reply, query, &question).await,
                (None, Audience::Host) => Some(ResponseCode::Refused),
                (None, Audience::Task { upstream, .. }) => {
                    match forward(bytes, &upstream(), by).await {
                        Some(theirs) => return Some(theirs),
                        None => Some(ResponseCode::ServFail),
                    }
                }
            },
            _ => Some(ResponseCode::FormErr),
        };
        reply.metadata.response_code = failure.unwrap_or(reply.metadata.response_code);
        let room =
            if by == Transport::Udp { request.max_payload().min(UDP_BYTES) } else { u16::MAX };
        encode(reply, room)
    }

    fn own_question(&self, query: &Query) -> Option<Question> {
        let domain = query.name.iter().next_back();
        let is_consuls = domain.is_some_and(|it| it.eq_ignore_ascii_case(b"consul"))
            && matches!(&self.audience, Audience::Task { has_consul, .. } if *has_consul.borrow());
        // Consul's virtual addresses mean nothing to our proxies.
        Question::of(&query.name)
            .filter(|it| !is_consuls || matches!(it.subject, Subject::Virtual(_)))
    }

    /// Gives the failure, if there is one.
    async fn look_up(
        &self,
        reply: &mut Message,
        query: &Query,
        question: &Question,
    ) -> Option<ResponseCode> {
        let mut copy = self.directory.0.subscribe();
        match timeout(FIRST_COPY, copy.wait_for(Option::is_some)).await {
            Ok(Ok(catalog)) => answer(reply, query, question, &self.audience, catalog.as_ref()?),
            _ => return Some(ResponseCode::ServFail),
        }
        self.follow_alias(reply, query).await;
        None
    }

    /// A task's resolver does not follow an alias by itself.
    async fn follow_alias(&self, reply: &mut Message, query: &Query) -> Option<()> {
        let RData::CNAME(alias) = &reply.answers.first()?.data else { return None };
        let onward = Query::query(alias.0.clone(), query.query_type);
        if ![RecordType::A, RecordType::AAAA].contains(&query.query_type) {
            return None;
        }
        let mut further = Message::query();
        match (Question::of(&onward.name), &self.audience) {
            (Some(question), _) => {
                answer(
                    &mut further,
                    &onward,
                    &question,
                    &self.audience,
                    self.directory.0.borrow().as_ref()?,
                );
            }
            (None, Audience::Task { upstream, .. }) => {
                further.metadata.recursion_desired = true;
                let bytes = further.add_query(onward).to_vec().ok()?;
                further =
                    Message::from_vec(&forward(&bytes, &upstream(), Transport::Udp).await?).ok()?;
            }
            (None, Audience::Host) => {}
        }
        reply.answers.extend(further.answers);
        Some(())
    }
}

/// What is only additional goes first. Answers that still do not fit are cut, and marked so.
fn encode(mut reply: Message, room: u16) -> Option<Vec<u8>> {
    let whole = reply.to_vec().ok().filter(|bytes| bytes.len() <= room.into());
    whole.or_else(|| {
        reply.additionals.clear();
        let mut bytes = Vec::new();
        let mut encoder = BinEncoder::new(&mut bytes);
        encoder.set_max_size(room);
        reply.emit(&mut encoder).ok().map(|()| bytes)
    })
}
