//! Tells when an interface, an address or a default route has come, gone or changed.

use std::io;
use std::time::Duration;

use futures::{FutureExt, Stream, StreamExt};
use rtnetlink::MulticastGroup;
use rtnetlink::packet_core::NetlinkPayload;
use rtnetlink::packet_route::RouteNetlinkMessage;

/// Changes come in bursts, as when an interface goes with all its addresses.
const SETTLE: Duration = Duration::from_millis(100);

/// One item for each burst of changes since this call. It ends if the kernel's socket fails.
pub fn changes() -> io::Result<impl Stream<Item = ()> + Send> {
    use MulticastGroup::{Ipv4Ifaddr, Ipv4Route, Ipv6Ifaddr, Ipv6Route, Link};
    let groups = [Link, Ipv4Ifaddr, Ipv6Ifaddr, Ipv4Route, Ipv6Route];
    let (connection, handle, messages) = rtnetlink::new_multicast_connection(&groups)?;
    // A router's other routes change all the time, and choose no interface.
    let messages = messages.filter(|(message, _)| {
        std::future::ready(match &message.payload {
            NetlinkPayload::InnerMessage(
                RouteNetlinkMessage::NewRoute(route) | RouteNetlinkMessage::DelRoute(route),
            ) => route.header.destination_prefix_length == 0,
            _ => true,
        })
    });
    // The connection moves messages only while it is polled, and ends with its last handle.
    let messages = Box::pin(messages.take_until(connection.map(move |()| drop(handle))));
    Ok(futures::stream::unfold(messages, |mut messages| async move {
        messages.next().await?;
        let swallow = async { while messages.next().await.is_some() {} };
        let _ = tokio::time::timeout(SETTLE, swallow).await;
        Some(((), messages))
    }))
}
