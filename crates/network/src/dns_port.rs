//! Lets DNS be asked at port 53 of a loopback address, while nothing binds that port.
//!
//! A socket on port 53 would keep every name server in that network, a task or the host's own, from
//! binding the wildcard address. So an nftables table rewrites the port.
//!
//! Promise: it tracks no connection, and comes after the firewall one way and before it the other,
//! so the operator's rules see port 53 alone.

use std::io;
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};

use ipnet::Ipv4Net;
use rtnetlink::sys::protocols::NETLINK_NETFILTER;
use rtnetlink::sys::{AsyncSocket, AsyncSocketExt, SocketAddr, TokioSocket};

use crate::program;

/// What is bound in place of port 53. It is privileged, and its own protocol is long out of use.
pub const BOUND: u16 = 153;
/// The addresses whose port is rewritten on the host's network.
pub const HOST_RANGE: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(127, 153, 0, 0), 16);
/// The bit of `NFNLGRP_NFTABLES`.
const NFTABLES_GROUP: u32 = 1 << 6;

/// The table goes with the namespace.
pub async fn rewrite_within(namespace: &Path, address: Ipv4Addr) -> io::Result<()> {
    let script = table("waggon-dns", address.into());
    program::output_within(namespace, &nft()?, &["-f", "-"], &script).await.map(drop)
}

/// A node's table on the host's network.
pub struct HostTable(String);

impl HostTable {
    /// `node` is the start of the node's ID.
    pub fn of(node: &str) -> Self {
        Self(format!("waggon-dns-{node}"))
    }

    pub async fn apply(&self) -> io::Result<()> {
        program::output(&nft()?, &["-f", "-"], &table(&self.0, HOST_RANGE)).await.map(drop)
    }

    pub async fn remove(&self) -> io::Result<()> {
        program::output(&nft()?, &["-f", "-"], &removal(&self.0)).await.map(drop)
    }

    /// Puts the table back at once whenever somebody changes it, as a firewall's reload does.
    pub async fn guard(&self) -> io::Result<std::convert::Infallible> {
        let mut socket = TokioSocket::new(NETLINK_NETFILTER)?;
        socket.socket_mut().bind(&SocketAddr::new(0, NFTABLES_GROUP))?;
        loop {
            if !self.is_whole().await {
                self.apply().await?;
            }
            // An error is an overflow, which may have lost news of this table.
            while socket.recv_from_full().await.is_ok_and(|(news, _)| !self.is_named_in(&news)) {}
            while socket.socket_ref().recv(&mut &mut [0; 64][..], 0).is_ok() {}
        }
    }

    fn is_named_in(&self, news: &[u8]) -> bool {
        news.windows(self.0.len()).any(|window| window == self.0.as_bytes())
    }

    async fn is_whole(&self) -> bool {
        let list = async { program::output(&nft()?, &["list", "table", "ip", &self.0], "").await };
        list.await.is_ok_and(|listing| listing.matches("port set ").count() == RULES)
    }
}

fn nft() -> io::Result<PathBuf> {
    program::find("nft").ok_or(io::Error::other("the program nft is not installed"))
}

fn removal(name: &str) -> String {
    format!("add table ip {name}\ndelete table ip {name}\n")
}

const RULES: usize = 4;

fn table(name: &str, range: Ipv4Net) -> String {
    removal(name)
        + &format!(
            "table ip {name} {{
  chain queries {{
    type filter hook input priority 500
    ip daddr {range} udp dport 53 udp dport set {BOUND}
    ip daddr {range} tcp dport 53 tcp dport set {BOUND}
  }}
  chain replies {{
    type filter hook output priority -350
    ip saddr {range} udp sport {BOUND} udp sport set 53
    ip saddr {range} tcp sport {BOUND} tcp sport set 53
  }}
}}
"
        )
}
