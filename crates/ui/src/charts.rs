//! Pictures, as SVG whose colours come from the style sheet.

use maud::{Markup, html};

use crate::Visit;
use crate::live::POLL;
use crate::parts::bytes;

/// Two minutes of them.
const READINGS: usize = 60;

/// One part of a bar.
pub(crate) struct Share {
    pub(crate) name: String,
    /// A class of the style sheet.
    pub(crate) colour: String,
    pub(crate) amount: u64,
}

/// What the shares leave of `whole` stays empty.
pub(crate) fn bar(shares: &[Share], whole: u64) -> Markup {
    let percent = |amount: u64| format!("{:.2}%", 100.0 * amount as f64 / whole.max(1) as f64);
    let shown = || shares.iter().filter(|it| it.amount > 0);
    let starts = shown().scan(0, |sum, it| Some(std::mem::replace(sum, *sum + it.amount)));
    let told = crate::parts::joined(shown().map(|it| format!("{} {}", it.name, it.amount)));
    html! { svg.bar role="img" aria-label={ (told) " of " (whole) } {
        @for (share, start) in shown().zip(starts) {
            rect class=(share.colour) x=(percent(start)) width=(percent(share.amount)) height="100%" {
                title { (share.name) ": " (share.amount) }
            }
        }
    } }
}

pub(crate) fn swatch(colour: &str) -> Markup {
    html! { svg.swatch aria-hidden="true" { rect class=(colour) width="100%" height="100%" {} } }
}

/// Adds a reading in MHz and bytes to those of this visit, and draws them against the limits.
pub(crate) fn usage(visit: &Visit, reading: [f64; 2], limits: [f64; 2]) -> Markup {
    let mut readings = visit.readings.lock();
    if readings.len() == READINGS {
        readings.pop_front();
    }
    readings.push_back(reading);
    let told = [
        format!("CPU: {:.0} of {:.0} MHz", reading[0], limits[0]),
        format!("Memory: {} of {}", bytes(reading[1] as u64), bytes(limits[1] as u64)),
    ];
    html! { div.columns { @for (which, told) in told.iter().enumerate() {
        (curve(told, &readings.iter().map(|it| it[which]).collect::<Vec<_>>(), limits[which]))
    } } }
}

fn curve(told: &str, values: &[f64], limit: f64) -> Markup {
    let top = values.iter().fold(limit.max(1.0), |top, value| top.max(*value)) * 1.05;
    let height = |value: f64| format!("{:.1}", 100.0 - 100.0 * value / top);
    let first = READINGS - values.len();
    let steps = values
        .iter()
        .zip(first..)
        .map(|(value, x)| format!("{x},{0} {1},{0} ", height(*value), x + 1));
    let line: String = steps.collect();
    html! { figure {
        figcaption { (told) }
        svg.curve viewBox={ "0 0 " (READINGS) " 100" } preserveAspectRatio="none" role="img" aria-label=(told) {
            polygon points={ (first) ",100 " (line) (READINGS) ",100" } {}
            polyline points=(line) {}
            line x2=(READINGS) y1=(height(limit)) y2=(height(limit)) {}
        }
        small.quiet { "The last " (POLL.as_secs() * READINGS as u64) " seconds in which this page was open. The dashed line is what it has." }
    } }
}
