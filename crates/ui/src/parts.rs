//! The pieces that pages are made of.

use std::fmt::Display;
use std::time::SystemTime;

use maud::{Markup, Render, html};
use waggon_model::Timestamp;
use waggon_protocol::{Error, ErrorKind};

use crate::context::{PageContext, ROWS};

/// A row of a table, or a name and its value, from anything that renders.
macro_rules! row {
    ($($cell:expr),* $(,)?) => { vec![$(maud::html! { ($cell) }),*] };
}
pub(crate) use row;

pub(crate) type Row = Vec<Markup>;

pub(crate) fn link(href: String, text: impl Display) -> Markup {
    html! { a href=(href) { (text) } }
}

pub(crate) fn code(text: impl Display) -> Markup {
    html! { code { (text) } }
}

/// The word carries the meaning, and the colour only repeats it.
pub(crate) fn badge(word: impl Display) -> Markup {
    let word = word.to_string();
    let mood = match word.as_str() {
        "running" | "ready" | "alive" | "passing" | "success" | "successful" | "healthy"
        | "stable" | "allow" | "leader" | "attached" => "good",
        "pending" | "paused" | "blocked" | "initializing" | "warning" | "unknown" | "draining"
        | "ineligible" | "canary" | "disconnected" | "creating" | "expanding" | "deleting"
        | "waiting" | "attaching" | "detaching" => "warn",
        "failed" | "failure" | "lost" | "down" | "critical" | "unhealthy" | "deny"
        | "unavailable" => "bad",
        _ => "",
    };
    html! { span class={ "badge " (mood) } { (word) } }
}

/// Shows how long ago a time was. Its unit is coarse, so that a live page does not change each
/// second for it.
pub(crate) fn age(time: Timestamp) -> Markup {
    let text = match Timestamp::from(SystemTime::now()).since(time).as_secs() / 60 {
        0 => "just now".to_owned(),
        minutes @ ..120 => format!("{minutes} min ago"),
        minutes @ ..2880 => format!("{} h ago", minutes / 60),
        minutes => format!("{} days ago", minutes / 1440),
    };
    html! { time datetime=(time) title=(time) { (text) } }
}

/// Shows a time to the second, for events that are read beside logs.
pub(crate) fn moment(time: Timestamp) -> Markup {
    let whole = time.to_string();
    let shown = whole.get(..19).unwrap_or(&whole).replace('T', " ");
    html! { time datetime=(whole) { (shown) } }
}

pub(crate) fn bytes(count: u64) -> String {
    bytesize::ByteSize(count).display().iec().to_string()
}

pub(crate) fn joined(items: impl IntoIterator<Item = impl Display>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

pub(crate) fn section(title: impl Display, body: impl Render) -> Markup {
    html! { section { h2 { (title) } (body) } }
}

/// The titles are separated by `|`.
pub(crate) fn table(titles: &str, rows: impl IntoIterator<Item = Row>) -> Markup {
    let rows: Vec<_> = rows.into_iter().collect();
    html! {
        @if rows.is_empty() { p.quiet { "None." } } @else {
            div.scroll { table {
                thead { tr { @for title in titles.split('|') { th scope="col" { (title) } } } }
                tbody { @for row in rows { tr { @for cell in row { td { (cell) } } } } }
            } }
        }
    }
}

/// Each row is a name and its value. One without a value is left out.
pub(crate) fn facts(rows: impl IntoIterator<Item = Row>) -> Markup {
    html! { dl.facts { @for row in rows { @if !row[1].0.is_empty() { div { dt { (row[0]) } dd { (row[1]) } } } } } }
}

pub(crate) fn pairs(map: impl IntoIterator<Item = (impl Display, impl Display)>) -> Markup {
    table("Key|Value", map.into_iter().map(|(key, value)| row![code(key), value]))
}

/// `id` lets it stay open across a live update.
pub(crate) fn folded(id: impl Display, title: impl Render, body: impl Render) -> Markup {
    html! { details id=(id) { summary { (title) } (body) } }
}

/// Gives the positions of the rows that the query asks for. Pages count from 1, as in Nomad's
/// links.
pub(crate) fn page_of(context: &PageContext, count: usize) -> std::ops::Range<usize> {
    let asked = context.query("page").and_then(|text| text.parse().ok()).unwrap_or(1_usize);
    let first = (asked.clamp(1, count.div_ceil(ROWS).max(1)) - 1) * ROWS;
    first..count.min(first + ROWS)
}

pub(crate) fn page_links(context: &PageContext, count: usize) -> Markup {
    let std::ops::Range { start, end } = page_of(context, count);
    html! { @if count > ROWS { p.pager {
        span { (start + 1) " to " (end) " of " (count) }
        @if start > 0 { (link(context.with("page", start / ROWS), "Previous")) }
        @if end < count { (link(context.with("page", start / ROWS + 2), "Next")) }
    } } }
}

/// One page of a table whose rows are all at hand.
pub(crate) fn paged<T>(
    context: &PageContext,
    titles: &str,
    all: &[T],
    row: impl Fn(&T) -> Row,
) -> Markup {
    html! { (table(titles, all[page_of(context, all.len())].iter().map(row))) (page_links(context, all.len())) }
}

/// Draws the links of a listing that the server has cut into pages.
pub(crate) fn pager(context: &PageContext, next_token: Option<String>) -> Markup {
    html! { p.pager {
        @if context.query("page").is_some() { (link(context.with("page", ""), "First page")) }
        @if let Some(token) = next_token { (link(context.with("page", token), "Next")) }
    } }
}

/// Each tab is the path below `base` and its name.
pub(crate) fn tabs(context: &PageContext, base: &str, all: &[(&str, &str)], shown: &str) -> Markup {
    html! { nav.tabs aria-label="Parts" { @for (path, name) in all {
        @let href = context.to(format!("{base}/{path}").trim_end_matches('/'));
        a href=(href) aria-current=[(*path == shown).then_some("page")] { (name) }
    } } }
}

/// Does `action` to the thing that the page shows, after a `question` if it cannot be undone.
pub(crate) fn button(
    context: &PageContext,
    action: &str,
    label: &str,
    question: Option<String>,
    fields: Markup,
) -> Markup {
    html! { form method="post" action=(context.with("do", action)) data-confirm=[&question] {
        (fields) button.danger[question.is_some()] { (label) }
    } }
}

pub(crate) fn hidden(name: &str, value: impl Display) -> Markup {
    html! { input type="hidden" name=(name) value=(value); }
}

pub(crate) fn region_field(context: &PageContext) -> Markup {
    html! { @if let Some(region) = &context.options.region { (hidden("region", region)) } }
}

/// A part of a page that may be out of reach while the rest is not.
pub(crate) fn or_why(part: Result<Markup, Error>) -> Markup {
    part.unwrap_or_else(|error| match error.kind {
        ErrorKind::Denied => html! { p.quiet { "Your token may not see this." } },
        _ => html! { p.quiet { (error) } },
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_stays_text_in_every_part() {
        let evil = "\"><script>";
        let cells =
            row![evil, badge(evil), code(evil), link(evil.into(), evil), hidden(evil, evil)];
        let html = html! { (table(evil, [cells.clone()])) (facts([cells])) (folded(evil, evil, section(evil, evil))) };
        assert!(!html.0.contains("<script") && html.0.contains("&quot;&gt;&lt;script"));
    }
}
