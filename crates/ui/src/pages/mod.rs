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
mod namespaces;
pub(crate) mod node;
mod search;
mod servers;
mod services;
mod storage;
mod token;
pub(crate) mod variables;
mod versions;

use futures::FutureExt;
use futures::future::BoxFuture;
use http::StatusCode;
use maud::html;
use waggon_protocol::{Error, ErrorKind};

use crate::PageContext;
use crate::frame::Page;

type Rendered = Result<Page, Error>;

pub(crate) async fn render(context: &PageContext) -> Rendered {
    let segments = context.segments();
    let page: BoxFuture<'_, Rendered> = match &segments[..] {
        ["jobs"] => jobs::list(context).boxed(),
        ["jobs", "run", ..] => return Ok(editor::blank(context)),
        ["jobs", name, rest @ ..] => job::show(context, name, rest).boxed(),
        // Nomad's terminal, which is absent.
        ["exec", name, ..] => job::show(context, name, &["allocations"]).boxed(),
        ["evaluations"] => jobs::evaluations(context).boxed(),
        ["allocations", id, rest @ ..] => alloc::show(context, id, rest).boxed(),
        ["clients"] => node::list(context).boxed(),
        ["clients", id, rest @ ..] => node::show(context, id, rest).boxed(),
        ["topology"] => capacity::show(context).boxed(),
        ["servers", ..] => servers::list(context).boxed(),
        ["services"] => services::list(context).boxed(),
        ["services", name] => services::show(context, name).boxed(),
        ["variables", "new"] => return Ok(variables::blank(context)),
        ["variables", "var", ..] => variables::show(context).boxed(),
        ["variables"] => variables::list(context, &[]).boxed(),
        ["variables", "path", prefix @ ..] => variables::list(context, prefix).boxed(),
        ["storage" | "csi", rest @ ..] => storage::show(context, rest).boxed(),
        ["namespaces"] => namespaces::list(context).boxed(),
        ["settings", ..] => token::page(context).boxed(),
        ["search"] => search::results(context).boxed(),
        _ => return Err(Error::not_found("page")),
    };
    page.await
}

/// Makes a page that waits for the thing or the agent to come, or that asks for a token.
pub(crate) fn failure(context: &PageContext, error: &Error) -> Page {
    let (code, title) = match error.kind {
        ErrorKind::Denied => (StatusCode::FORBIDDEN, "Not allowed"),
        ErrorKind::NotFound => (StatusCode::NOT_FOUND, "Not found"),
        ErrorKind::Invalid | ErrorKind::TooLarge => (StatusCode::BAD_REQUEST, "That did not work"),
        ErrorKind::Conflict => (StatusCode::CONFLICT, "It has changed meanwhile"),
        _ => (StatusCode::SERVICE_UNAVAILABLE, "No answer"),
    };
    let body = html! {
        p.problem role="alert" { (error) }
        @if error.kind == ErrorKind::Denied { (token::sign_in_form(context)) }
        @if context.query("do").is_some() { p { a href=(context.here()) { "Back to the page" } } }
    };
    Page {
        code,
        is_still: context.query("do").is_some() || error.kind == ErrorKind::Denied,
        ..Page::new(title, body)
    }
}
