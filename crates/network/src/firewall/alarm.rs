//! Tells when the firewall, or a switch for forwarding, may have changed.

use std::io;
use std::time::Duration;

use rtnetlink::MulticastGroup;
use rtnetlink::sys::protocols::{NETLINK_NETFILTER, NETLINK_ROUTE};
use rtnetlink::sys::{AsyncSocket, AsyncSocketExt, SocketAddr, TokioSocket};

/// `NFNLGRP_NFTABLES`, on which the kernel tells of every change to nftables.
const NFTABLES_GROUP: u32 = 7;
/// A firewall is reloaded in several steps, which should cause one repair.
const SETTLE: Duration = Duration::from_millis(300);

pub(crate) struct Alarm([TokioSocket; 2]);

impl Alarm {
    pub(crate) fn new() -> io::Result<Self> {
        // These groups also tell of each new interface.
        let switches = [MulticastGroup::Ipv4Netconf as u32, MulticastGroup::Ipv6Netconf as u32];
        Ok(Self([listen(NETLINK_NETFILTER, &[NFTABLES_GROUP])?, listen(NETLINK_ROUTE, &switches)?]))
    }

    pub(crate) async fn rings_within(&self, patience: Duration) -> bool {
        // An error is an overflow, which is news of a change as well.
        tokio::select! {
            _ = self.0[0].recv_from_full() => {}
            _ = self.0[1].recv_from_full() => {}
            () = tokio::time::sleep(patience) => return false,
        }
        tokio::time::sleep(SETTLE).await;
        for socket in &self.0 {
            while socket.socket_ref().recv(&mut &mut [0; 64][..], 0).is_ok() {}
        }
        true
    }
}

fn listen(protocol: isize, groups: &[u32]) -> io::Result<TokioSocket> {
    let mut socket = TokioSocket::new(protocol)?;
    let bits = groups.iter().map(|group| 1 << (group - 1)).sum();
    socket.socket_mut().bind(&SocketAddr::new(0, bits))?;
    Ok(socket)
}
