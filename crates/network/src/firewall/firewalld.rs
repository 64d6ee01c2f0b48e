//! The bridge's zone in firewalld, whose default zone forwards nothing that an allocation sends.
//!
//! Promise: only the runtime configuration changes, and a zone that the operator chose is kept.
//! A zone of the bridge's own would take a reload, which discards the operator's runtime rules.

use std::io;
use std::path::PathBuf;

use super::nft;
use crate::program;

const ZONE: &str = "--zone=trusted";

/// firewalld's program if it runs, and whether the bridge is in a zone. The kernel's rules tell,
/// because `firewall-cmd` is too slow to ask after every change. `iptables` is the `filter` table.
async fn find(bridge: &str, iptables: &str) -> Option<(PathBuf, bool)> {
    let program = program::find("firewall-cmd")?;
    if iptables.contains(":FORWARD_ZONES ") {
        return Some((program, iptables.contains(&format!("-A FORWARD_ZONES -i {bridge} "))));
    }
    let table = nft(&["--terse", "list", "table", "inet", "firewalld"], "").await.ok()?;
    Some((program, table.contains(&format!("\"{bridge}\""))))
}

pub(super) async fn join(bridge: &str, iptables: &str) -> io::Result<()> {
    if let Some((program, false)) = find(bridge, iptables).await {
        program::output(&program, &[ZONE, &format!("--add-interface={bridge}")], "").await?;
        tracing::info!("put the bridge {bridge} in firewalld's trusted zone");
    }
    Ok(())
}

pub(super) async fn leave(bridge: &str, iptables: &str) {
    let Some((program, true)) = find(bridge, iptables).await else { return };
    let query = ["--permanent", ZONE, &format!("--query-interface={bridge}")];
    if program::output(&program, &query, "").await.is_err() {
        // It fails, and changes nothing, if the bridge is in another zone.
        let _ =
            program::output(&program, &[ZONE, &format!("--remove-interface={bridge}")], "").await;
    }
}
