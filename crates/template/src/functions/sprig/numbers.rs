//! Sprig's arithmetic, series and versions. What is not a number counts as zero.

use semver::{Version, VersionReq};

use crate::functions::*;

#[rustfmt::skip]
pub(super) const FUNCTIONS: &[Function] = &[
    ("int int64", 1..=1, |c| Ok(Value::Int(whole(&c[0])))),
    ("atoi", 1..=1, |c| Ok(Value::Int(c.text(0)?.parse().unwrap_or(0)))),
    ("float64", 1..=1, |c| Ok(Value::Float(real(&c[0])))),
    ("toDecimal", 1..=1, |c| Ok(Value::Int(i64::from_str_radix(&shown(&c[0]), 8).unwrap_or(0)))),
    ("add1", 1..=1, |c| Ok(Value::Int(whole(&c[0]).wrapping_add(1)))),
    ("add", 0..=MANY, |c| fold_whole(c, |a, b| Some(a.wrapping_add(b)))),
    ("sub", 2..=2, |c| fold_whole(c, |a, b| Some(a.wrapping_sub(b)))),
    ("mul", 1..=MANY, |c| fold_whole(c, |a, b| Some(a.wrapping_mul(b)))),
    ("div", 2..=2, |c| fold_whole(c, i64::checked_div)),
    ("mod", 2..=2, |c| fold_whole(c, i64::checked_rem)),
    ("max biggest", 1..=MANY, |c| fold_whole(c, |a, b| Some(a.max(b)))),
    ("min", 1..=MANY, |c| fold_whole(c, |a, b| Some(a.min(b)))),
    ("add1f", 1..=1, |c| Ok(Value::Float(real(&c[0]) + 1.0))),
    ("addf", 0..=MANY, |c| fold_real(c, |a, b| a + b)),
    ("subf", 1..=MANY, |c| fold_real(c, |a, b| a - b)),
    ("mulf", 1..=MANY, |c| fold_real(c, |a, b| a * b)),
    ("divf", 1..=MANY, |c| fold_real(c, |a, b| a / b)),
    ("maxf", 1..=MANY, |c| fold_real(c, f64::max)),
    ("minf", 1..=MANY, |c| fold_real(c, f64::min)),
    ("ceil", 1..=1, |c| Ok(Value::Float(real(&c[0]).ceil()))),
    ("floor", 1..=1, |c| Ok(Value::Float(real(&c[0]).floor()))),
    ("round", 2..=2, |c| { let scale = 10_f64.powf(real(&c[1])); Ok(Value::Float((real(&c[0]) * scale).round() / scale)) }),
    ("until", 1..=1, |c| list(steps(0, c.int(0)?, c.int(0)?.signum()).map(Value::Int))),
    ("untilStep", 3..=3, |c| list(steps(c.int(0)?, c.int(1)?, c.int(2)?).map(Value::Int))),
    ("seq", 1..=3, sequence),
    ("duration", 1..=1, |c| text(waggon_model::Duration::from_nanos(whole(&c[0]).unsigned_abs().saturating_mul(1_000_000_000)).to_string())),
    ("semver", 1..=1, describe_version),
    ("semverCompare", 2..=2, compare_version),
];

fn real(value: &Value) -> f64 {
    match value {
        Value::String(text) => text.parse().unwrap_or(0.0),
        Value::Bool(flag) => f64::from(u8::from(*flag)),
        other => other.as_float().unwrap_or(0.0),
    }
}

fn whole(value: &Value) -> i64 {
    match value {
        Value::Int(number) => *number,
        Value::String(text) => text.parse().unwrap_or(0),
        other => real(other) as i64,
    }
}

fn fold_whole(call: &Call<'_>, step: fn(i64, i64) -> Option<i64>) -> Outcome {
    let mut numbers = call.arguments.iter().map(whole);
    let first = numbers.next().unwrap_or(0);
    numbers.try_fold(first, step).map(Value::Int).ok_or("division by zero".into())
}

/// Sprig works in decimal, so 0.1 and 0.2 make 0.3. Fifteen digits hide the binary error.
fn fold_real(call: &Call<'_>, step: fn(f64, f64) -> f64) -> Outcome {
    let result = call.arguments.iter().map(real).reduce(step).unwrap_or(0.0);
    format!("{result:.14e}").parse().map(Value::Float).map_err(fault)
}

fn steps(start: i64, end: i64, step: i64) -> impl Iterator<Item = i64> {
    let all = std::iter::successors(Some(start), move |number| number.checked_add(step));
    all.take_while(move |&number| (step > 0 && number < end) || (step < 0 && number > end))
}

/// As the program `seq`, which includes the end.
fn sequence(call: &Call<'_>) -> Outcome {
    let count = call.arguments.len();
    let (start, end) = (if count == 1 { 1 } else { call.int(0)? }, call.int(count - 1)?);
    let step = if count == 3 {
        call.int(1)?
    } else if end < start {
        -1
    } else {
        1
    };
    text(joined(
        steps(start, end.saturating_add(step.signum()), step).map(|number| number.to_string()),
        " ",
    )?)
}

/// Takes a leading `v`, and versions of one or two numbers.
fn version(text: &str) -> Result<Version, String> {
    let text = text.trim().trim_start_matches('v');
    let (numbers, rest) = text.split_at(text.find(['-', '+']).unwrap_or(text.len()));
    let missing = ".0".repeat(2_usize.saturating_sub(numbers.matches('.').count()));
    Version::parse(&format!("{numbers}{missing}{rest}")).map_err(fault)
}

fn describe_version(call: &Call<'_>) -> Outcome {
    let version = version(call.text(0)?)?;
    let numbers = [("Major", version.major), ("Minor", version.minor), ("Patch", version.patch)];
    let words = [
        ("Prerelease", version.pre.as_str()),
        ("Metadata", version.build.as_str()),
        ("Original", call.text(0)?),
    ];
    let numbers = numbers.map(|(key, number)| (key.into(), Value::Uint(number)));
    map(numbers
        .into_iter()
        .chain(words.map(|(key, word)| (key.into(), Value::String(word.into()))))
        .collect())
}

fn compare_version(call: &Call<'_>) -> Outcome {
    let version = version(call.text(1)?)?;
    let comparison =
        Regex::new(r"([<>=!~^]*)\s*v?([0-9xX*][^\s,]*)(?:\s+-\s+v?([^\s,]+))?").map_err(fault)?;
    let mut is_met = false;
    for alternative in call.text(0)?.split("||") {
        let mut verdicts = Vec::new();
        for parts in comparison.captures_iter(alternative) {
            // To the library a bare version is a caret range, and there is no `!=`.
            let requirement = match (&parts[1], &parts[2], parts.get(3)) {
                (_, low, Some(high)) => format!(">={low}, <={}", high.as_str()),
                ("" | "!=", "*" | "x" | "X", _) => "*".to_owned(),
                ("" | "!=", exact, _) => format!("={exact}"),
                ("~>", near, _) => format!("~{near}"),
                (operator, bound, _) => format!("{operator}{bound}"),
            };
            verdicts.push(
                VersionReq::parse(&requirement).map_err(fault)?.matches(&version)
                    != (&parts[1] == "!="),
            );
        }
        is_met |= verdicts
            .into_iter()
            .reduce(|a, b| a && b)
            .ok_or(format!("{alternative:?} is not a constraint"))?;
    }
    flag(is_met)
}
