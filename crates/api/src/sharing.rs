//! Which answers pages of other sites may read.
//!
//! Only a client's files and figures are shared, and only for reading, because dashboards fetch
//! those from each node. With ACLs the page needs a token as any caller does.

use http::header::*;
use http::{Method, Request, StatusCode};

use crate::reply::{self, Response};

fn is_shared(path: &str) -> bool {
    let of_alloc = path.strip_prefix("/v1/client/allocation/");
    path.starts_with("/v1/client/fs/")
        || ["/v1/client/stats", "/v1/client/metadata"].contains(&path)
        || of_alloc.is_some_and(|rest| rest.ends_with("/stats") || rest.ends_with("/checks"))
}

/// Whether the answer to this request may be read by the page that sent it.
pub(crate) fn allows<B>(request: &Request<B>) -> bool {
    request.headers().contains_key(ORIGIN)
        && [Method::GET, Method::OPTIONS].contains(request.method())
        && is_shared(request.uri().path())
}

/// The answer to a browser that asks what it may send.
pub(crate) fn preflight() -> Response {
    let mut response = reply::whole(StatusCode::NO_CONTENT, reply::TEXT, "");
    let headers = response.headers_mut();
    headers.insert(ACCESS_CONTROL_ALLOW_METHODS, HeaderValue::from_static("GET"));
    headers.insert(ACCESS_CONTROL_ALLOW_HEADERS, HeaderValue::from_static("*, Authorization"));
    response
}

pub(crate) fn share(response: &mut Response) {
    let headers = response.headers_mut();
    headers.insert(ACCESS_CONTROL_ALLOW_ORIGIN, HeaderValue::from_static("*"));
    headers.insert(ACCESS_CONTROL_EXPOSE_HEADERS, HeaderValue::from_static("*"));
}
