//! Passes a query on to other name servers, and their reply back, byte for byte.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, UdpSocket};

/// A stub resolver gives up after five seconds, and by then the second server has had its turn.
const PATIENCE: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Transport {
    Udp,
    Tcp,
}

/// The first reply that is no failure of the server itself, or else the last.
pub(super) async fn forward(
    query: &[u8],
    servers: &[SocketAddr],
    by: Transport,
) -> Option<Vec<u8>> {
    const SERVER_FAILURE: u8 = 2;
    const REFUSED: u8 = 5;
    let mut last = None;
    for server in servers {
        if let Ok(Ok(reply)) = tokio::time::timeout(PATIENCE, exchange(query, *server, by)).await {
            if reply
                .get(3)
                .is_some_and(|flags| ![SERVER_FAILURE, REFUSED].contains(&(flags & 0x0f)))
            {
                return Some(reply);
            }
            last = Some(reply);
        }
    }
    last
}

async fn exchange(query: &[u8], server: SocketAddr, by: Transport) -> io::Result<Vec<u8>> {
    if by == Transport::Tcp {
        let mut stream = TcpStream::connect(server).await?;
        write_message(&mut stream, query).await?;
        return read_message(&mut stream).await;
    }
    // A new socket for each query has a port that cannot be guessed.
    let socket = match server {
        SocketAddr::V4(_) => UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0)).await?,
        SocketAddr::V6(_) => UdpSocket::bind((Ipv6Addr::UNSPECIFIED, 0)).await?,
    };
    socket.connect(server).await?;
    socket.send(query).await?;
    let mut reply = Vec::with_capacity(u16::MAX.into());
    while reply.get(..2) != query.get(..2) {
        reply.clear();
        socket.recv_buf(&mut reply).await?;
    }
    Ok(reply)
}

pub(super) async fn read_message(stream: &mut TcpStream) -> io::Result<Vec<u8>> {
    let mut message = vec![0; stream.read_u16().await?.into()];
    stream.read_exact(&mut message).await.map(|_| message)
}

pub(super) async fn write_message(stream: &mut TcpStream, message: &[u8]) -> io::Result<()> {
    let length = u16::try_from(message.len()).map_err(io::Error::other)?;
    stream.write_all(&[&length.to_be_bytes(), message].concat()).await
}
