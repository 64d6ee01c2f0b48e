//! How much a node may say about itself. Every server keeps all of it, and the scheduler reads it.

use crate::NodeInfo;
use crate::schema::MAX_NAME;

/// Of its attributes, its meta, its drivers or its volumes. A real node has a few hundred.
const MAX_ENTRIES: usize = 10_000;
/// Of the text in any one of those.
const MAX_BYTES: usize = 1 << 20;
/// Each port that is chosen on a node is compared with each of its addresses.
const MAX_ADDRESSES: usize = 1_000;

/// A part of a node's description is past its limit.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("the node's {part} has {size} {unit}, and the limit is {limit}")]
pub struct NodeTooLarge {
    part: &'static str,
    size: usize,
    unit: &'static str,
    limit: usize,
}

fn check(
    part: &'static str,
    size: usize,
    unit: &'static str,
    limit: usize,
) -> Result<(), NodeTooLarge> {
    if size > limit { Err(NodeTooLarge { part, size, unit, limit }) } else { Ok(()) }
}

/// Checks the length of a node's name, datacenter, class or pool.
pub fn check_node_name(part: &'static str, name: &str) -> Result<(), NodeTooLarge> {
    check(part, name.len(), "bytes", MAX_NAME)
}

/// Checks one of a node's tables, given the bytes of each entry.
pub fn check_node_table(
    part: &'static str,
    entries: impl Iterator<Item = usize>,
) -> Result<(), NodeTooLarge> {
    let (count, bytes) = entries.fold((0, 0), |(count, sum), bytes| (count + 1, sum + bytes));
    check(part, count, "entries", MAX_ENTRIES)?;
    check(part, bytes, "bytes", MAX_BYTES)
}

impl NodeInfo {
    /// Finds the first part that is past its limit.
    pub fn check_size(&self) -> Result<(), NodeTooLarge> {
        check_node_name("name", &self.name)?;
        check_node_name("datacenter", &self.datacenter)?;
        check_node_name("class", &self.class)?;
        check_node_name("pool", &self.pool)?;
        let tables = [
            ("list of attributes", &self.attributes),
            ("meta", &self.meta),
            ("list of origins", &self.origins),
        ];
        for (part, table) in tables {
            check_node_table(part, table.iter().map(|(key, value)| key.len() + value.len()))?;
        }
        let drivers =
            self.drivers.iter().map(|(name, driver)| name.len() + driver.health_description.len());
        check_node_table("list of drivers", drivers)?;
        let volumes = self.host_volumes.iter().map(|(name, volume)| name.len() + volume.path.len());
        check_node_table("list of volumes", volumes)?;
        check_node_table(
            "list of network modes",
            self.networks.modes.iter().map(|mode| mode.len()),
        )?;
        let storage = crate::weight::weight_of(&self.storage);
        check("list of plugins", storage, "bytes", MAX_BYTES)?;
        let addresses = self.networks.addresses.len() + self.networks.unmatched.len();
        check("list of addresses", addresses, "entries", MAX_ADDRESSES)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::NodeId;

    #[test]
    fn a_node_is_taken_up_to_each_limit_and_refused_by_name_past_it() {
        let refusal = |name: usize, entries: usize, value: usize| {
            let mut node = NodeInfo::bare(NodeId::MIN, &"n".repeat(name));
            node.meta
                .extend((0..entries).map(|key| (key.to_string().into(), "v".repeat(value).into())));
            node.check_size().err().map(|error| error.to_string())
        };
        assert_eq!(refusal(512, 10_000, 100), None);
        assert_eq!(
            refusal(513, 0, 0).unwrap(),
            "the node's name has 513 bytes, and the limit is 512"
        );
        assert_eq!(
            refusal(1, 10_001, 0).unwrap(),
            "the node's meta has 10001 entries, and the limit is 10000"
        );
        assert_eq!(
            refusal(1, 1, 1 << 20).unwrap(),
            "the node's meta has 1048577 bytes, and the limit is 1048576"
        );
    }
}
