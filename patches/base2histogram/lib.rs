//! Releases 0.2.0 to 0.2.4 build tables for all sixteen bucket widths on first use, which takes
//! 26 MB. openraft uses one width, and only what 0.1.4 has too.

pub use lean::{AsciiChart, Histogram, PercentileStats};
