//! Moves bytes in large steps, because system calls are most of what a proxy costs.
//!
//! Promise: a connection that waits for data holds no buffer here.

use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::pin::{Pin, pin};
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio::net::TcpStream;

/// Four TLS records, which is what rustls takes at once.
const STEP_BYTES: usize = 64 * 1024;

/// The end of one direction is passed on, and the other goes on until its own.
pub(super) async fn both_ways(
    one: impl AsyncRead + AsyncWrite,
    other: impl AsyncRead + AsyncWrite,
) -> io::Result<()> {
    let (one, other) = (tokio::io::split(one), tokio::io::split(other));
    tokio::try_join!(one_way(one.0, other.1), one_way(other.0, one.1)).map(drop)
}

async fn one_way(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
) -> io::Result<()> {
    loop {
        let (bytes, end) = poll_fn(|context| take_ready(&mut from, context)).await;
        to.write_all(&bytes).await?;
        to.flush().await?;
        if let Some(end) = end {
            end?;
            return to.shutdown().await;
        }
    }
}

/// What can be read without waiting, and how the stream ended if it did.
fn take_ready(
    from: &mut (impl AsyncRead + Unpin),
    context: &mut Context<'_>,
) -> Poll<(Vec<u8>, Option<io::Result<()>>)> {
    let mut bytes = Vec::with_capacity(STEP_BYTES);
    while bytes.len() < STEP_BYTES {
        let read = pin!(from.read_buf(&mut bytes)).poll(context);
        match read {
            Poll::Ready(Ok(1..)) => {}
            Poll::Ready(end) => return Poll::Ready((bytes, Some(end.map(drop)))),
            Poll::Pending if bytes.is_empty() => return Poll::Pending,
            Poll::Pending => break,
        }
    }
    Poll::Ready((bytes, None))
}

/// A socket for rustls, which by itself reads 4 kB at a time.
pub(super) struct ReadAhead {
    socket: TcpStream,
    bytes: Vec<u8>,
    taken: usize,
}

impl From<TcpStream> for ReadAhead {
    fn from(socket: TcpStream) -> Self {
        Self { socket, bytes: Vec::new(), taken: 0 }
    }
}

impl AsyncRead for ReadAhead {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        into: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let Self { socket, bytes, taken } = self.get_mut();
        if bytes.is_empty() {
            let mut fresh = Vec::with_capacity(STEP_BYTES);
            ready!(pin!(socket.read_buf(&mut fresh)).poll(context))?;
            *bytes = fresh;
        }
        let count = into.remaining().min(bytes.len() - *taken);
        into.put_slice(&bytes[*taken..][..count]);
        *taken += count;
        if *taken == bytes.len() {
            (*bytes, *taken) = (Vec::new(), 0);
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for ReadAhead {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.socket).poll_write(context, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.socket).poll_write_vectored(context, parts)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(context)
    }
}
