//! Carries connections between the application and other proxies.
//!
//! Promise: no byte of a caller reaches the application before its certificate and the intentions
//! have admitted it.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::client::TlsStream;
use waggon_protocol::mesh::server_name;

use super::Proxy;
use super::metrics::Counters;
use super::trust::{Trust, holder};

/// For a connection with its handshake, as in Consul.
const CONNECT_PATIENCE: Duration = Duration::from_secs(5);
/// So that a caller hears of an outage within a quarter of a minute.
const MOST_TRIES: usize = 3;
/// One TLS record.
const BUFFER_BYTES: usize = 16 * 1024;
/// Finds a peer whose host has vanished, which sends nothing.
const KEEPALIVE_IDLE: Duration = Duration::from_secs(60);

impl Proxy {
    pub(super) async fn take_call(self: Arc<Self>, caller: TcpStream) {
        keep_alive(&caller);
        let acceptor = self.trust.borrow().acceptor.clone();
        let mut caller = match timeout(CONNECT_PATIENCE, acceptor.accept(caller)).await {
            Ok(Ok(caller)) => caller,
            // A TCP check connects and hangs up.
            Ok(Err(error)) if error.kind() != io::ErrorKind::InvalidData => return,
            _ => return self.inbound.count_refusal(),
        };
        let name = caller.get_ref().1.peer_certificates().and_then(|it| holder(it.first()?));
        let Some(name) = name else { return self.inbound.count_refusal() };
        if !self.trust.borrow().view.admission.admits(&name) {
            eprintln!("denied by intentions: {name} => {}", self.listeners.service);
            return self.inbound.count_refusal();
        }
        let app = self.listeners.app.as_ref().ok_or(io::Error::other("it has no port"));
        match async { connect_to_app(app?).await }.await {
            Ok(mut app) => carry(&mut caller, &mut app, &self.inbound).await,
            Err(why) => {
                self.inbound.failed.fetch_add(1, Relaxed);
                eprintln!("cannot pass {name} on to {}: {why}", self.listeners.service);
            }
        }
    }

    pub(super) async fn call_out(
        self: Arc<Self>,
        upstream: usize,
        mut app: impl AsyncRead + AsyncWrite + Unpin,
    ) {
        if let Some(mut peer) = Box::pin(self.reach(upstream)).await {
            carry(&mut peer, &mut app, &self.outbound[upstream]).await;
        }
    }

    /// Takes the peers in turn, and goes on to the next if one cannot be reached.
    async fn reach(&self, upstream: usize) -> Option<TlsStream<TcpStream>> {
        let (trust, counters) = (self.trust.borrow().clone(), &self.outbound[upstream]);
        let service = &self.listeners.upstreams[upstream].service;
        let peers = trust.view.peers.get(upstream).map_or(&[][..], Vec::as_slice);
        if peers.is_empty() {
            counters.failed.fetch_add(1, Relaxed);
            eprintln!("{service} has no healthy instance");
        }
        let (first, name) = (counters.turn.fetch_add(1, Relaxed), server_name(service));
        for attempt in 0..peers.len().min(MOST_TRIES) {
            let peer = peers[first.wrapping_add(attempt) % peers.len()];
            let dialled = timeout(CONNECT_PATIENCE, dial(&trust, peer, name.clone())).await;
            match dialled.unwrap_or_else(|late| Err(late.into())) {
                Ok(stream) => return Some(stream),
                Err(why) => {
                    counters.failed.fetch_add(1, Relaxed);
                    eprintln!("cannot reach {service} at {peer}: {why}");
                }
            }
        }
        None
    }
}

async fn dial(trust: &Trust, peer: SocketAddr, name: String) -> io::Result<TlsStream<TcpStream>> {
    let stream = TcpStream::connect(peer).await?;
    stream.set_nodelay(true)?;
    keep_alive(&stream);
    trust.connector.connect(ServerName::try_from(name).map_err(io::Error::other)?, stream).await
}

pub(super) async fn connect_to_app((host, port): &(String, u16)) -> io::Result<TcpStream> {
    let stream = timeout(CONNECT_PATIENCE, TcpStream::connect((host.as_str(), *port))).await??;
    stream.set_nodelay(true)?;
    Ok(stream)
}

fn keep_alive(stream: &TcpStream) {
    let _ = rustix::net::sockopt::set_socket_keepalive(stream, true);
    let _ = rustix::net::sockopt::set_tcp_keepidle(stream, KEEPALIVE_IDLE);
}

/// The end of one direction is passed on, and the other goes on until its own.
async fn carry(
    peer: &mut (impl AsyncRead + AsyncWrite + Unpin),
    app: &mut (impl AsyncRead + AsyncWrite + Unpin),
    counters: &Counters,
) {
    counters.opened.fetch_add(1, Relaxed);
    counters.open.fetch_add(1, Relaxed);
    let carried =
        tokio::io::copy_bidirectional_with_sizes(peer, app, BUFFER_BYTES, BUFFER_BYTES).await;
    counters.open.fetch_sub(1, Relaxed);
    if carried.is_err() {
        counters.broken.fetch_add(1, Relaxed);
    }
}
