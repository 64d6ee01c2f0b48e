//! Finds the handler of a call, and checks the caller's permission first.

use std::collections::BTreeMap;
use std::future::ready;
use std::sync::Arc;

use futures::future::{BoxFuture, FutureExt, TryFutureExt};

use crate::{Allowed, Answer, Call, Error, ErrorKind, Guard, Items, Request, Streaming, frames};

type Pending = BoxFuture<'static, Result<Answer, Error>>;
type Handler<S> = Box<dyn Fn(Arc<S>, Call) -> Result<Pending, Error> + Send + Sync>;

/// The handlers of one role. `S` is that role's shared state, and its guard.
pub struct Router<S> {
    handlers: BTreeMap<&'static str, Handler<S>>,
}

impl<S> Default for Router<S> {
    fn default() -> Self {
        Self { handlers: BTreeMap::new() }
    }
}

impl<S: Guard> Router<S> {
    pub fn on<R, F>(&mut self, handler: impl Fn(Arc<S>, Allowed<R>) -> F + Send + Sync + 'static)
    where
        R: Request,
        F: Future<Output = Result<R::Reply, Error>> + Send + 'static,
    {
        self.on_answer(move |role, request| handler(role, request).map_ok(Answer::new));
    }

    pub fn on_stream<R, F>(
        &mut self,
        handler: impl Fn(Arc<S>, Allowed<R>) -> F + Send + Sync + 'static,
    ) where
        R: Streaming,
        F: Future<Output = Result<(R::Reply, Items<R::Item>), Error>> + Send + 'static,
    {
        self.on_answer(move |role, request| {
            handler(role, request).map_ok(|(reply, items)| Answer {
                output: Some(frames(items)),
                ..Answer::new(reply)
            })
        });
    }

    /// For a handler that makes the whole answer. Its body must be an `R::Reply`.
    pub fn on_answer<R, F>(
        &mut self,
        handler: impl Fn(Arc<S>, Allowed<R>) -> F + Send + Sync + 'static,
    ) where
        R: Request,
        F: Future<Output = Result<Answer, Error>> + Send + 'static,
    {
        let handler = Arc::new(handler);
        let checked = move |role: Arc<S>, call: Call| {
            let (Call { options, body, input, caller, wants_json, .. }, handler) =
                (call, handler.clone());
            let request: R = body.take()?;
            Ok(async move {
                let grants = role.check(request.needs(), &options, &caller).await?;
                handler(role, Allowed { request, options, caller, grants, input, wants_json }).await
            }
            .boxed())
        };
        let earlier = self.handlers.insert(R::NAME, Box::new(checked));
        assert!(earlier.is_none(), "{} has two handlers", R::NAME);
    }

    pub fn names(&self) -> impl Iterator<Item = &'static str> {
        self.handlers.keys().copied()
    }

    pub fn serves(&self, name: &str) -> bool {
        self.handlers.contains_key(name)
    }

    pub fn dispatch(&self, role: Arc<S>, call: Call) -> Pending {
        let pending = match self.handlers.get(&*call.name) {
            Some(handler) => handler(role, call),
            None => {
                let message = format!("this agent does not serve the request {}", call.name);
                Err(Error::new(ErrorKind::Unsupported, message))
            }
        };
        pending.unwrap_or_else(|error| ready(Err(error)).boxed())
    }
}
