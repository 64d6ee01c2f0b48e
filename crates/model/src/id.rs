//! Typed UUIDs, and the prefixes by which people name them.

use std::cmp::Ordering;
use std::fmt;
use std::marker::PhantomData;
use std::ops::RangeInclusive;
use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use uuid::Uuid;

/// The id of a `Kind` of thing. Ids of two kinds do not mix.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Id<Kind>(Uuid, PhantomData<Kind>);

/// The order of the bytes, without a call to `memcmp` at each step of every table's lookup.
impl<Kind: Eq> Ord for Id<Kind> {
    #[inline]
    fn cmp(&self, other: &Self) -> Ordering {
        u128::from_be_bytes(*self.0.as_bytes()).cmp(&u128::from_be_bytes(*other.0.as_bytes()))
    }
}

impl<Kind: Eq> PartialOrd for Id<Kind> {
    #[inline]
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

macro_rules! kinds {
    ($($(#[$doc:meta])* $alias:ident => $kind:ident,)*) => {
        mod kind {
            $(
                /// Marks what kind of thing an [`Id`] names.
                #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
                pub enum $kind {}
            )*
        }
        $($(#[$doc])* pub type $alias = Id<kind::$kind>;)*
    };
}

kinds! {
    AllocId => Alloc,
    EvalId => Eval,
    NodeId => Node,
    DeploymentId => Deployment,
    ServerId => Server,
    RootKeyId => RootKey,
    LockId => Lock,
    HostVolumeId => HostVolume,
    /// Names a sticky claim on a host volume.
    ClaimId => Claim,
    /// Names a token without being its secret.
    AccessorId => Accessor,
    /// This ID is made anew each time that a client starts.
    RunningClientId => RunningClient,
    /// This ID is made once, by a region's first leader.
    ClusterId => Cluster,
    /// Replaced whenever a region's history is rewritten by a restore or a recovery.
    Epoch => Epoch,
    /// The digest of a certificate authority's public key.
    AuthorityId => Authority,
    /// The digest of a join token, which names it without giving it away.
    JoinTokenId => JoinToken,
}

impl<Kind> Id<Kind> {
    /// The least ID, at which a range over all IDs starts.
    pub const MIN: Self = Self::from_u128(0);
    /// The greatest ID, at which a range over all IDs ends.
    pub const MAX: Self = Self::from_u128(u128::MAX);

    /// The caller supplies the randomness.
    pub const fn from_u128(bits: u128) -> Self {
        Self(Uuid::from_u128(bits), PhantomData)
    }

    /// Names `bytes` by the first half of their SHA-256.
    pub fn of_digest(bytes: &[u8]) -> Self {
        let digest = ring::digest::digest(&ring::digest::SHA256, bytes);
        Self::from_u128(u128::from_be_bytes(std::array::from_fn(|at| digest.as_ref()[at])))
    }

    /// Gives the UUID as a number.
    pub const fn as_u128(&self) -> u128 {
        self.0.as_u128()
    }

    /// The first eight characters, which listings show.
    pub fn short(&self) -> String {
        format!("{:08x}", self.as_u128() >> 96)
    }
}

impl<Kind> fmt::Display for Id<Kind> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl<Kind> fmt::Debug for Id<Kind> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// Why a text is not an ID, or not the start of one.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadId {
    #[error("{0:?} is not a UUID of 36 characters")]
    NotUuid(String),
    #[error("{0:?} is not the start of a UUID")]
    NotPrefix(String),
}

impl<Kind> FromStr for Id<Kind> {
    type Err = BadId;

    fn from_str(text: &str) -> Result<Self, BadId> {
        let uuid = Uuid::try_parse(text).map_err(|_| BadId::NotUuid(text.to_owned()))?;
        Ok(Self(uuid, PhantomData))
    }
}

impl<Kind> Serialize for Id<Kind> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.0.serialize(serializer)
    }
}

impl<'de, Kind> Deserialize<'de> for Id<Kind> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Ok(Self(Uuid::deserialize(deserializer)?, PhantomData))
    }
}

/// The first hexadecimal digits of an id. The default matches every id.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct IdPrefix(String);

const DIGITS: usize = 32;

impl IdPrefix {
    /// Gives the range of exactly those IDs that start with this prefix.
    pub fn range<Kind>(&self) -> RangeInclusive<Id<Kind>> {
        let padded = |filler: u32| {
            let digits = self.0.chars().filter_map(|digit| digit.to_digit(16));
            let all = digits.chain(std::iter::repeat(filler)).take(DIGITS);
            Id::from_u128(all.fold(0, |bits, digit| bits << 4 | u128::from(digit)))
        };
        padded(0)..=padded(15)
    }
}

impl FromStr for IdPrefix {
    type Err = BadId;

    fn from_str(text: &str) -> Result<Self, BadId> {
        let digits = text.replace('-', "");
        if digits.len() > DIGITS || !digits.chars().all(|digit| digit.is_ascii_hexdigit()) {
            return Err(BadId::NotPrefix(text.to_owned()));
        }
        Ok(Self(digits))
    }
}

impl TryFrom<String> for IdPrefix {
    type Error = BadId;

    fn try_from(text: String) -> Result<Self, BadId> {
        text.parse()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_prefix_of_any_length_or_case_covers_its_id_and_no_neighbour() {
        let text = "0f1e2d3c-4b5a-6978-8796-a5b4c3d2e1f0";
        let id: AllocId = text.parse().unwrap();
        assert_eq!(id.short(), "0f1e2d3c");
        for length in 0..=text.len() {
            let prefix: IdPrefix = text[..length].to_uppercase().parse().unwrap();
            assert!(prefix.range().contains(&id), "{length}");
        }
        assert!(!"0f1".parse::<IdPrefix>().unwrap().range().contains(&AllocId::MAX));
        assert!(!"0f2".parse::<IdPrefix>().unwrap().range().contains(&id));
        assert_eq!("web".parse::<IdPrefix>(), Err(BadId::NotPrefix("web".into())));
    }
}
