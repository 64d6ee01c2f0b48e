//! A node's DNS label. It is derived once from the name, and then outlives every rename.

use smol_str::SmolStr;

use crate::NodeId;

/// The attribute that shows it.
pub const DNS_LABEL: &str = "unique.dns_label";
/// RFC 1123.
const LONGEST: usize = 63;

fn sanitise(text: &str, room: usize) -> String {
    let words = text.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
    let mut label = words.collect::<Vec<_>>().join("-").to_ascii_lowercase();
    label.truncate(room);
    label.trim_end_matches('-').to_owned()
}

/// Valid labels for a node, the plainest first. The last holds the whole id, so no other has it.
pub fn dns_labels(name: &str, id: NodeId) -> impl Iterator<Item = SmolStr> {
    let with_suffix = |suffix: String| {
        sanitise(&format!("{}-{suffix}", sanitise(name, LONGEST - 1 - suffix.len())), LONGEST)
    };
    let labels = [sanitise(name, LONGEST), with_suffix(id.short()), with_suffix(id.to_string())];
    labels.into_iter().filter(|label| !label.is_empty()).map(SmolStr::from)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_name_gives_valid_labels() {
        let labels = |name: &str| dns_labels(name, NodeId::MAX).collect::<Vec<_>>();
        assert_eq!(labels("Web.1")[..2], ["web-1", "web-1-ffffffff"]);
        assert_eq!(labels("ノード")[0], "ffffffff");
        let valid = regex::Regex::new("^[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?$").unwrap();
        for name in
            ["", "-", "lol/what?This is weird. Ümlauts rule!", &"x".repeat(80), &"x-".repeat(40)]
        {
            assert!(labels(name).iter().all(|label| valid.is_match(label)), "{name}");
        }
    }
}
