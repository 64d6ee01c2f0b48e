//! Sprig's functions, which templates call as `sprig_NAME`.

mod case;
mod certificates;
mod chance;
mod collections;
pub(super) mod dates;
mod numbers;
mod passwords;
mod paths;
mod strings;
mod urls;
pub(super) mod versions;

use super::Function;

pub(super) const TABLES: [&[Function]; 11] = [
    case::FUNCTIONS,
    certificates::FUNCTIONS,
    chance::FUNCTIONS,
    collections::FUNCTIONS,
    dates::FUNCTIONS,
    numbers::FUNCTIONS,
    passwords::FUNCTIONS,
    paths::FUNCTIONS,
    strings::FUNCTIONS,
    urls::FUNCTIONS,
    versions::FUNCTIONS,
];
