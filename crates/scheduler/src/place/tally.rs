//! Counts a group's allocations by the value of one attribute on their nodes, for a `spread` or a
//! `distinct_property`.
//!
//! A value is given a number when it is first seen, so counting and scoring read no text.

use std::borrow::Cow;
use std::collections::BTreeMap;

use smol_str::SmolStr;
use waggon_model::NodeInfo;
use waggon_model::job::Spread;
use waggon_model::schema::MAX_NAME;
use waggon_resources::Operand;

use crate::budget::{Budget, cost};
use crate::constraint::value_on;

/// Stands for every value that a spread's targets do not name.
const OTHERS: &str = "*";

/// The number of a value within one tally.
pub(super) type Value = u32;
/// The value of a node that lacks the attribute. Nothing is counted for it.
pub(super) const ABSENT: Value = 0;

pub(super) struct Tally<'a> {
    pub(super) attribute: Operand<'a>,
    rule: Rule<'a>,
    numbering: Numbering,
    /// The lowest count among the values that still have room somewhere.
    floor: u32,
}

/// The values that a tally has seen. The same tally takes them over in a job's next slice.
pub(super) struct Numbering {
    numbers: BTreeMap<SmolStr, Value>,
    by_value: Vec<Counted>,
    /// About how many bytes it has.
    pub(super) size: usize,
}

#[derive(Clone, Copy, Default)]
struct Counted {
    count: u32,
    /// This is set if the spread has targets.
    percent: Option<u32>,
}

enum Rule<'a> {
    AtMost(u32),
    /// Without targets, this spreads evenly. With them, they are each value's percentage.
    Spread {
        weight: i32,
        targets: BTreeMap<&'a str, u32>,
    },
}

impl<'a> Tally<'a> {
    pub(super) fn at_most(attribute: &'a str, most: u32) -> Self {
        Self::new(attribute, Rule::AtMost(most))
    }

    pub(super) fn of_spread(spread: &'a Spread) -> Self {
        let named = spread.targets.iter().filter(|target| target.value != OTHERS);
        let mut targets: BTreeMap<_, _> =
            named.map(|target| (&*target.value, target.percent)).collect();
        if !spread.targets.is_empty() {
            targets.insert(OTHERS, 100_u32.saturating_sub(targets.values().sum()));
        }
        Self::new(&spread.attribute, Rule::Spread { weight: spread.weight, targets })
    }

    fn new(attribute: &'a str, rule: Rule<'a>) -> Self {
        let by_value = vec![Counted::default()];
        let numbering = Numbering { numbers: BTreeMap::new(), by_value, size: 0 };
        Self { attribute: Operand::new(attribute), rule, numbering, floor: 0 }
    }

    pub(super) fn into_numbering(self) -> Numbering {
        self.numbering
    }

    /// Takes the numbers, and none of the counts.
    pub(super) fn adopt(&mut self, budget: &Budget, numbering: Numbering) {
        self.numbering = numbering;
        budget.spend(cost::COUNT * self.numbering.by_value.len());
        self.numbering.by_value.iter_mut().for_each(|counted| counted.count = 0);
    }

    pub(super) fn value_on(&mut self, budget: &Budget, node: &NodeInfo) -> Value {
        let Some(text) = value_on(budget, &self.attribute, node) else { return ABSENT };
        budget.spend(cost::TEST);
        let (text, percent) = match &self.rule {
            Rule::Spread { targets, .. } if !targets.is_empty() => match targets.get(&*text) {
                Some(percent) => (text, Some(*percent)),
                None => (Cow::Borrowed(OTHERS), targets.get(OTHERS).copied()),
            },
            _ => (text, None),
        };
        let Numbering { numbers, by_value, size } = &mut self.numbering;
        *numbers.entry(text.into()).or_insert_with_key(|text| {
            // A tally keeps its values, and only an unusually long one counts for much.
            budget.hold(text.len().saturating_sub(MAX_NAME));
            *size += 64 + text.len();
            by_value.push(Counted { count: 0, percent });
            (by_value.len() - 1) as Value
        })
    }

    /// Every number that it has given is less than this.
    pub(super) fn count_values(&self) -> usize {
        self.numbering.by_value.len()
    }

    pub(super) fn count(&self, value: Value) -> u32 {
        self.numbering.by_value[value as usize].count
    }

    pub(super) fn add(&mut self, value: Value, copies: i32) {
        if value != ABSENT {
            let count = &mut self.numbering.by_value[value as usize].count;
            *count = count.saturating_add_signed(copies);
        }
    }

    /// Whether it scores its values only by their counts.
    pub(super) fn goes_by_count(&self) -> bool {
        !matches!(&self.rule, Rule::Spread { targets, .. } if !targets.is_empty())
    }

    pub(super) fn is_full(&self, value: Value) -> bool {
        matches!(self.rule, Rule::AtMost(most) if value == ABSENT || self.count(value) >= most)
    }

    /// As `is_full`, for a node whose value may have no number yet.
    pub(super) fn is_full_on(&self, budget: &Budget, node: &NodeInfo) -> bool {
        let Rule::AtMost(most) = self.rule else { return false };
        let Some(text) = value_on(budget, &self.attribute, node) else { return true };
        budget.spend(cost::TEST);
        self.numbering.numbers.get(&*text).map_or(0, |value| self.count(*value)) >= most
    }

    /// An even spread favours the emptiest of these values.
    pub(super) fn set_floor(&mut self, open: impl Iterator<Item = Value>) {
        let present = open.filter(|value| *value != ABSENT);
        self.floor = present.map(|value| self.count(value)).min().unwrap_or(0);
    }

    /// Returns a spread's score from -1 to 1, and its weight. `total` is the group's count.
    pub(super) fn score(&self, value: Value, total: u32) -> Option<(f32, i32)> {
        let Rule::Spread { weight, .. } = self.rule else { return None };
        let score = match self.numbering.by_value[value as usize] {
            _ if value == ABSENT => -1.0,
            Counted { count, percent: None } => even_score(count, self.floor),
            Counted { count, percent: Some(percent) } => target_score(count, percent, total),
        };
        Some((score, weight))
    }
}

/// Scores 1 for a value with the fewest allocations, and from 0 down to -1 for the others.
fn even_score(count: u32, floor: u32) -> f32 {
    match count.saturating_sub(floor) {
        0 => 1.0,
        ahead => 1.0 / ahead as f32 - 1.0,
    }
}

/// Scores above 0.5 while a value is short of its share, and below 0 once it has that.
fn target_score(count: u32, percent: u32, total: u32) -> f32 {
    let (share, used) = (total as f32 * percent as f32 / 100.0, count as f32);
    if used < share { 1.0 - 0.5 * used / share } else { share / (used + 1.0) - 1.0 }
}
