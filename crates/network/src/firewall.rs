//! Keeps a node's rules in the kernel: its own nftables table, and a way through `FORWARD`.
//!
//! Promise: the table is replaced in one transaction, so no packet sees half a change. Only what
//! carries the node's name is ever removed.

use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rtnetlink::sys::protocols::NETLINK_NETFILTER;
use rtnetlink::sys::{AsyncSocket, AsyncSocketExt, SocketAddr, TokioSocket};

use crate::rules::{self, Mappings};
use crate::{BridgeConfig, bridge, conntrack, program};

/// The bit of `NFNLGRP_NFTABLES`, on which the kernel tells of every change to nftables.
const NFTABLES_GROUP: u32 = 1 << 6;
/// A firewall is reloaded in several steps, which should cause one repair.
const SETTLE: Duration = Duration::from_millis(300);
/// Changes by legacy iptables are not announced.
const LONGEST_QUIET: Duration = Duration::from_secs(30);

/// What the allocations on the bridge need. There is none when it has no allocation.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Needs {
    pub mappings: Mappings,
    pub has_v6: bool,
}

pub(crate) struct Firewall {
    name: String,
    bridge: BridgeConfig,
    /// Unknown until the first change, because an earlier agent may have left anything.
    applied: Option<Option<Needs>>,
    /// The table as `nft` printed it after that change.
    listing: String,
}

impl Firewall {
    pub(crate) fn new(node: &str, bridge: BridgeConfig) -> Self {
        Self { name: format!("waggon-{node}"), bridge, applied: None, listing: String::new() }
    }

    pub(crate) async fn apply(&mut self, needs: Option<Needs>) -> io::Result<()> {
        if self.applied.as_ref() == Some(&needs) {
            return Ok(());
        }
        let (before, name) = (self.applied.take().flatten(), &self.name);
        let table = needs.as_ref().map(|it| rules::table(name, &self.bridge, &it.mappings));
        let script = format!(
            "add table inet {name}\ndelete table inet {name}\n{}",
            table.unwrap_or_default()
        );
        nft(&["-f", "-"], &script).await?;
        let families = |needs: &Option<Needs>| needs.as_ref().map(|needs| needs.has_v6);
        if needs.is_none() || families(&before) != families(&needs) {
            self.open_forwarding(needs.as_ref()).await?;
        }
        let (old, new) = (before.unwrap_or_default(), needs.clone().unwrap_or_default());
        let (old, new) = (old.mappings, new.mappings);
        if new.keys().any(|host| host.ip().is_loopback() || host.ip().is_unspecified()) {
            bridge::set_sysctl(&format!("ipv4/conf/{}/route_localnet", self.bridge.name), "1")?;
        }
        let changed = old.keys().chain(new.keys()).filter(|host| old.get(host) != new.get(host));
        if let Err(error) = conntrack::forget_udp_flows(changed.copied().collect()).await {
            tracing::warn!("UDP senders may not notice that a port has moved: {error}");
        }
        self.listing = if needs.is_some() { self.list().await? } else { String::new() };
        self.applied = Some(needs);
        Ok(())
    }

    /// Puts back what somebody else has removed.
    pub(crate) async fn repair(&mut self, needs: Needs) -> io::Result<()> {
        if self.applied.is_some() && self.list().await.ok().as_ref() != Some(&self.listing) {
            tracing::warn!("the nftables table {} was changed; putting it back", self.name);
            self.applied = None;
        }
        self.open_forwarding(Some(&needs)).await?;
        self.apply(Some(needs)).await
    }

    async fn list(&self) -> io::Result<String> {
        nft(&["list", "table", "inet", &self.name], "").await
    }

    /// An accept in one table does not undo a drop in another, such as the policy that Docker gives
    /// `FORWARD`. So the bridge's traffic is accepted in that chain itself, if it filters at all.
    async fn open_forwarding(&self, needs: Option<&Needs>) -> io::Result<()> {
        let wanted = [("ip", needs.is_some()), ("ip6", needs.is_some_and(|needs| needs.has_v6))];
        for (family, is_wanted) in wanted {
            for iptables in iptables_programs(family) {
                // It fails where the kernel lacks that backend, which then filters nothing.
                let Ok(chain) = program::output(&iptables, &["-w", "-S", "FORWARD"], "").await
                else {
                    continue;
                };
                let is_wanted = is_wanted && chain.trim() != "-P FORWARD ACCEPT";
                for direction in ["-i", "-o"] {
                    self.set_rule(&iptables, &chain, direction, is_wanted).await?;
                }
            }
        }
        Ok(())
    }

    async fn set_rule(
        &self,
        iptables: &Path,
        chain: &str,
        direction: &str,
        is_wanted: bool,
    ) -> io::Result<()> {
        let (bridge, name) = (&self.bridge.name, &self.name);
        let rule = format!("FORWARD {direction} {bridge} -m comment --comment {name} -j ACCEPT");
        let action = match (chain.replace('"', "").contains(&rule), is_wanted) {
            (false, true) => "-I",
            (true, false) => "-D",
            _ => return Ok(()),
        };
        let arguments: Vec<_> = ["-w", action].into_iter().chain(rule.split(' ')).collect();
        program::output(iptables, &arguments, "").await.map(drop)
    }
}

/// The legacy backend has rules of its own, and asking it for them would load it.
fn iptables_programs(family: &str) -> Vec<PathBuf> {
    let tables = std::fs::read_to_string(format!("/proc/net/{family}_tables_names"));
    let has_legacy = tables.is_ok_and(|tables| tables.contains("filter"));
    let legacy = has_legacy.then(|| format!("{family}tables-legacy"));
    let names = [Some(format!("{family}tables")), legacy];
    names.iter().flatten().filter_map(|name| program::find(name)).collect()
}

async fn nft(arguments: &[&str], input: &str) -> io::Result<String> {
    let nft = program::find("nft").ok_or(io::Error::other("the program nft is not installed"))?;
    program::output(&nft, arguments, input).await
}

/// Tells when the firewall may have changed.
pub(crate) struct Alarm(TokioSocket);

impl Alarm {
    pub(crate) fn new() -> io::Result<Self> {
        let mut socket = TokioSocket::new(NETLINK_NETFILTER)?;
        socket.socket_mut().bind(&SocketAddr::new(0, NFTABLES_GROUP))?;
        Ok(Self(socket))
    }

    pub(crate) async fn rings(&self) {
        // An error is an overflow, which is news of a change as well.
        let _ = tokio::time::timeout(LONGEST_QUIET, self.0.recv_from_full()).await;
        tokio::time::sleep(SETTLE).await;
        let socket = self.0.socket_ref();
        while socket.recv(&mut &mut [0; 64][..], 0).is_ok() {}
    }
}
