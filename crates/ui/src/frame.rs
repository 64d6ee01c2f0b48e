//! What is around every page: the bar, the heading, the tabs and the buttons.

use http::StatusCode;
use maud::{DOCTYPE, Markup, html};
use waggon_protocol::members::ListRegions;

use crate::paths::{SIGN_IN, escaped};
use crate::reply::{self, Response};
use crate::{PageContext, Settings};

const ICON: &str = "data:image/svg+xml,%3Csvg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 16 16' \
    fill='%23c2571a'%3E%3Crect x='1' y='3' width='14' height='7' rx='1'/%3E%3Ccircle cx='4.5' cy='12.5' \
    r='2'/%3E%3Ccircle cx='11.5' cy='12.5' r='2'/%3E%3C/svg%3E";
const SECTIONS: [(&str, &str); 8] = [
    ("jobs", "Jobs"),
    ("services", "Services"),
    ("variables", "Variables"),
    ("storage", "Storage"),
    ("clients", "Nodes"),
    ("topology", "Capacity"),
    ("servers", "Servers"),
    ("namespaces", "Namespaces"),
];

#[derive(Default)]
pub(crate) struct Page {
    pub(crate) title: String,
    /// What is shown beside the title.
    pub(crate) status: Markup,
    /// Links to what it is a part of.
    pub(crate) above: Markup,
    pub(crate) buttons: Markup,
    pub(crate) tabs: Markup,
    pub(crate) body: Markup,
    /// It holds a form or a stream, which an update would destroy.
    pub(crate) is_still: bool,
    pub(crate) code: StatusCode,
}

impl Page {
    pub(crate) fn new(title: impl ToString, body: Markup) -> Self {
        Self { title: title.to_string(), body, ..Self::default() }
    }

    pub(crate) fn still(self) -> Self {
        Self { is_still: true, ..self }
    }
}

/// Draws the part that a live update replaces.
pub(crate) fn content(page: &Page) -> Markup {
    html! {
        div.above { (page.above) }
        div.heading { h1 { (page.title) } (page.status) div.buttons { (page.buttons) } }
        (page.tabs)
        (page.body)
    }
}

pub(crate) async fn whole(context: &PageContext, page: Page) -> Response {
    let regions = context.service.ask(ListRegions).await.unwrap_or_default();
    let section = match context.segments().first().copied() {
        Some("allocations" | "evaluations") => "jobs",
        first => first.unwrap_or_default(),
    };
    let html = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { (page.title) " · waggon" }
                link rel="icon" href=(ICON);
                link rel="stylesheet" href="/ui/style.css";
                script src="/ui/live.js" defer {}
            }
            body {
                a.skip href="#main" { "Skip to the content" }
                header {
                    a.brand href=(context.to("/ui/jobs")) { img src=(ICON) alt=""; "waggon" }
                    @if !context.settings.label.is_empty() { span #label { (context.settings.label) } }
                    nav aria-label="Sections" {
                        @for (path, name) in SECTIONS {
                            a href=(context.to(format!("/ui/{path}"))) aria-current=[(path == section).then_some("page")] { (name) }
                        }
                        @for (name, url) in &context.settings.links { a href=(url) { (name) } }
                    }
                    form role="search" action="/ui/search" {
                        input #search type="search" name="q" placeholder="Search ( / )" aria-label="Search" value=[context.query("q")];
                        (crate::parts::region_field(context))
                    }
                    @if regions.len() > 1 {
                        nav aria-label="Regions" {
                            @for region in &regions {
                                @let is_shown = context.options.region.as_ref() == Some(region);
                                a href={ "/ui/jobs?region=" (escaped(region)) } aria-current=[is_shown.then_some("true")] { (region) }
                            }
                        }
                    }
                    a href=(context.to(SIGN_IN)) { @if context.options.token.is_some() { "Token" } @else { "Sign in" } }
                }
                p #offline role="status" hidden { "The agent does not answer, so this page may be out of date." }
                main #main tabindex="-1" data-live[!page.is_still] { (content(&page)) }
            }
        }
    };
    reply::whole(page.code, "text/html; charset=utf-8", html.into_string())
}

/// Stands in for any page, where the request has the cookie and not its key. Its script writes the
/// real page in its place, so nothing may follow that script.
pub(crate) fn shell() -> Response {
    let html = html! {
        (DOCTYPE)
        meta charset="utf-8";
        noscript {
            form method="post" action={ (SIGN_IN) "?do=sign-out" } {
                p { "While you are signed in, these pages need JavaScript." }
                button { "Sign out" }
            }
        }
        script src="/ui/shell.js" {}
    };
    reply::whole(StatusCode::OK, "text/html; charset=utf-8", html.into_string())
}

/// Writes the label's style. What is not a colour is left out, so that it stays out of the style
/// sheet.
pub(crate) fn label_style(settings: &Settings) -> String {
    let is_colour =
        |text: &str| text.chars().all(|c| c.is_ascii_alphanumeric() || "#(),.% ".contains(c));
    let colours =
        [("background-color", &settings.label_background), ("color", &settings.label_text)];
    let given = colours.into_iter().filter(|(_, colour)| !colour.is_empty() && is_colour(colour));
    given.map(|(property, colour)| format!("#label {{ {property}: {colour}; }}\n")).collect()
}
