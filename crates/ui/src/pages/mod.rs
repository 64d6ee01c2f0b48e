//! Every page, by its path. The paths of jobs, allocations, clients and variables are Nomad's.

pub(crate) mod alloc;
mod calls;
mod capacity;
mod deployments;
pub(crate) mod editor;
mod explain;
mod files;
pub(crate) mod job;
mod jobs;
pub(crate) mod launches;
pub(crate) mod logs;
pub(crate) mod node;
mod search;
mod servers;
mod services;
mod tenants;
pub(crate) mod variables;
mod versions;

use futures::FutureExt;
use futures::future::BoxFuture;
use http::StatusCode;
use maud::html;
use waggon_protocol::{Error, ErrorKind};

use crate::Visit;
use crate::frame::Page;

type Rendered = Result<Page, Error>;

pub(crate) async fn render(visit: &Visit) -> Rendered {
    let segments = visit.segments();
    let page: BoxFuture<'_, Rendered> = match &segments[..] {
        ["jobs"] => jobs::list(visit).boxed(),
        ["jobs", "run", ..] => return Ok(editor::blank(visit)),
        ["jobs", name, rest @ ..] => job::show(visit, name, rest).boxed(),
        // Nomad's terminal, which is absent.
        ["exec", name, ..] => job::show(visit, name, &["allocations"]).boxed(),
        ["evaluations"] => jobs::evaluations(visit).boxed(),
        ["allocations", id, rest @ ..] => alloc::show(visit, id, rest).boxed(),
        ["clients"] => node::list(visit).boxed(),
        ["clients", id, rest @ ..] => node::show(visit, id, rest).boxed(),
        ["topology"] => capacity::show(visit).boxed(),
        ["servers", ..] => servers::list(visit).boxed(),
        ["services"] => services::list(visit).boxed(),
        ["services", name] => services::show(visit, name).boxed(),
        ["variables", "new"] => return Ok(variables::blank(visit)),
        ["variables", "var", ..] => variables::show(visit).boxed(),
        ["variables"] => variables::list(visit, &[]).boxed(),
        ["variables", "path", prefix @ ..] => variables::list(visit, prefix).boxed(),
        ["namespaces"] => tenants::namespaces(visit).boxed(),
        ["settings", ..] => tenants::token(visit).boxed(),
        ["search"] => search::results(visit).boxed(),
        _ => return Err(Error::not_found("page")),
    };
    page.await
}

/// A page that waits for the thing or the agent to come, or that asks for a token.
pub(crate) fn failure(visit: &Visit, error: &Error) -> Page {
    let (code, title) = match error.kind {
        ErrorKind::Denied => (StatusCode::FORBIDDEN, "Not allowed"),
        ErrorKind::NotFound => (StatusCode::NOT_FOUND, "Not found"),
        ErrorKind::Invalid | ErrorKind::TooLarge => (StatusCode::BAD_REQUEST, "That did not work"),
        ErrorKind::Conflict => (StatusCode::CONFLICT, "It has changed meanwhile"),
        _ => (StatusCode::SERVICE_UNAVAILABLE, "No answer"),
    };
    let body = html! {
        p.problem role="alert" { (error) }
        @if error.kind == ErrorKind::Denied { (tenants::sign_in_form(visit)) }
        @if visit.query("do").is_some() { p { a href=(visit.here()) { "Back to the page" } } }
    };
    Page {
        code,
        is_still: visit.query("do").is_some() || error.kind == ErrorKind::Denied,
        ..Page::new(title, body)
    }
}
