//! What one rendering may use. Templates run inside the agent, and any job can bring one.

use gotmpl::Value;

/// The stack that a thread needs to render any template, at the deepest nesting allowed.
pub const STACK_BYTES: usize = 64 * 1024 * 1024;
/// For the output and for each value. A bundle of every public CA is 200 KB.
pub(crate) const MAX_BYTES: usize = 16 * 1024 * 1024;
/// The sum of all values that are made, and of a charge for each action: a second or two of work.
pub(crate) const MAX_WORK: usize = 1024 * 1024 * 1024;
/// What an action or an item of a list counts as, in bytes.
pub(crate) const ITEM_BYTES: usize = 32;
/// Values are printed and dropped by recursion. JSON parsers stop at about this depth too.
pub(crate) const MAX_VALUE_DEPTH: usize = 128;
/// Each `executeTemplate` may nest 200 actions of its own, and all must fit [`STACK_BYTES`].
pub(crate) const MAX_NESTED_EXECUTIONS: usize = 16;

pub(crate) fn within(bytes: usize) -> Result<usize, String> {
    if bytes > MAX_BYTES {
        Err(format!("a value would be larger than {MAX_BYTES} bytes"))
    } else {
        Ok(bytes)
    }
}

/// Counts shared parts as often as they appear, as printing would, and stops at the limit.
pub(crate) fn weigh(value: &Value, depth: usize) -> Result<usize, String> {
    let add = |sum: usize, (key, item): (usize, &Value)| {
        within(sum + ITEM_BYTES + key + weigh(item, depth + 1)?)
    };
    match value {
        _ if depth > MAX_VALUE_DEPTH => {
            Err(format!("a value is nested more than {MAX_VALUE_DEPTH} deep"))
        }
        Value::String(text) => within(text.len()),
        Value::List(items) => items.iter().map(|item| (0, item)).try_fold(0, add),
        Value::Map(entries) => entries.iter().map(|(key, item)| (key.len(), item)).try_fold(0, add),
        _ => Ok(0),
    }
}
