//! Finds things by a part of their name, or by the start of their ID.

use maud::html;
use waggon_model::{JobId, Namespace};
use waggon_protocol::search::{FuzzyMatch, FuzzySearch, Search, SearchContext};
use waggon_protocol::{ErrorKind, Scope};

use super::Rendered;
use crate::PageContext;
use crate::frame::Page;
use crate::parts::*;
use crate::paths;

/// The kinds of match, in the order shown, each with its heading.
const KINDS: [(&str, &str); 13] = [
    ("jobs", "Jobs"),
    ("nodes", "Nodes"),
    ("services", "Services"),
    ("groups", "Groups"),
    ("tasks", "Tasks"),
    ("allocs", "Allocations"),
    ("vars", "Variables"),
    ("volumes", "CSI volumes"),
    ("host_volumes", "Host volumes"),
    ("plugins", "CSI plugins"),
    ("namespaces", "Namespaces"),
    ("images", "Images"),
    ("commands", "Commands"),
];

fn page_of_match(kind: &str, FuzzyMatch { name, scope }: &FuzzyMatch) -> String {
    match (kind, &scope[..]) {
        ("nodes", [id]) => format!("/ui/clients/{id}"),
        ("allocs", [.., id]) => format!("/ui/allocations/{id}"),
        ("vars", [namespace, path]) => paths::variable(&Namespace::new(namespace), path),
        ("volumes", [namespace, id]) => paths::volume("csi", namespace, id),
        ("host_volumes", [namespace, id]) => paths::volume("host", namespace, id),
        ("plugins", _) => paths::plugin(name),
        (_, [namespace, job, ..]) => paths::job(&Namespace::new(namespace), &JobId::new(job)),
        _ => paths::jobs(name),
    }
}

pub(super) async fn results(context: &PageContext) -> Rendered {
    let text = context.query("q").unwrap_or_default().trim();
    let search = Search { scope: Scope::All, text: text.to_owned(), context: None };
    // The text may be too short for it, or the servers may have it switched off.
    let (mut found, problem) = match context.ask(FuzzySearch(search.clone())).await {
        Err(error) if error.kind == ErrorKind::Invalid => (Default::default(), Some(error)),
        other => (other?.matches, None),
    };
    let mut by_id = context.ask(search).await?.matches;
    for kind_of_id in [SearchContext::Nodes, SearchContext::Allocs] {
        let ids = by_id.remove(&kind_of_id).into_iter().flatten();
        found
            .entry(kind_of_id.to_string())
            .or_default()
            .extend(ids.map(|id| FuzzyMatch { name: id.clone(), scope: vec![id] }));
    }
    let kinds: Vec<_> = KINDS
        .iter()
        .filter_map(|(kind, title)| {
            Some((kind, title, found.get(*kind).filter(|matches| !matches.is_empty())?))
        })
        .collect();
    let body = html! {
        @if let Some(problem) = problem { p.caution { "Only IDs were searched: " (problem) } }
        @else if kinds.is_empty() { p.quiet { "Nothing has that in its name." } }
        @for (kind, title, matches) in kinds {
            @let row = |found: &FuzzyMatch| row![link(context.to(page_of_match(kind, found)), &found.name), found.scope.join(" / ")];
            (section(title, table("Name|Where", matches.iter().map(row))))
        }
    };
    Ok(Page::new(format!("Search for “{text}”"), body).still())
}
