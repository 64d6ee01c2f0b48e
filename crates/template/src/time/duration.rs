//! Go's durations, which are signed nanoseconds.

pub(crate) const SECOND: i64 = 1_000_000_000;
pub(crate) const MINUTE: i64 = 60 * SECOND;
pub(crate) const HOUR: i64 = 60 * MINUTE;

pub(crate) fn format(nanos: i64) -> String {
    let size = waggon_model::Duration::from_nanos(nanos.unsigned_abs());
    format!("{}{size}", if nanos < 0 { "-" } else { "" })
}

pub(crate) fn parse(text: &str) -> Result<i64, String> {
    waggon_model::Duration::parse_signed(text).map_err(|error| error.to_string())
}
