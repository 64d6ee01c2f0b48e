//! Amounts of CPU, memory and disk, each with its unit in its type.
//!
//! Arithmetic saturates, so that no sum of requests can wrap round and seem to fit.

use std::fmt;
use std::iter::Sum;
use std::ops::{Add, AddAssign, Sub, SubAssign};

use serde::{Deserialize, Serialize};

use crate::schema::{Kind, Typed};

/// The largest amount that a job may name: an exbibyte in MB, which still fits 64 bits as bytes.
pub(crate) const MAX_AMOUNT: i64 = 1 << 40;

macro_rules! unit {
    ($(#[$doc:meta])* $name:ident, $suffix:literal) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[serde(transparent)]
        pub struct $name(pub u64);

        impl Add for $name {
            type Output = Self;
            fn add(self, other: Self) -> Self {
                Self(self.0.saturating_add(other.0))
            }
        }

        impl Sub for $name {
            type Output = Self;
            fn sub(self, other: Self) -> Self {
                Self(self.0.saturating_sub(other.0))
            }
        }

        impl AddAssign for $name {
            fn add_assign(&mut self, other: Self) {
                *self = *self + other;
            }
        }

        impl SubAssign for $name {
            fn sub_assign(&mut self, other: Self) {
                *self = *self - other;
            }
        }

        impl Sum for $name {
            fn sum<I: Iterator<Item = Self>>(amounts: I) -> Self {
                amounts.fold(Self(0), Add::add)
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "{} {}", self.0, $suffix)
            }
        }

        impl Typed for $name {
            const KIND: Kind = Kind::Int { min: 0, max: MAX_AMOUNT };
        }

        crate::not_interpolated!($name);
    };
}

unit!(
    /// Processor time, as the megahertz of all cores added up.
    CpuMhz, "MHz"
);
unit!(
    /// Memory in mebibytes.
    MemoryMb, "MiB"
);
unit!(
    /// Disk space in mebibytes.
    DiskMb, "MiB"
);
