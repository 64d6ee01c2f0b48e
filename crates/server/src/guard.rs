//! Who may ask a server for what. Without ACLs that is anyone, except for what needs a node's or
//! a server's identity.

use std::sync::Arc;

use futures::future::BoxFuture;
use waggon_protocol::{Caller, Error, ErrorKind, Grants, Guard, Need, Options};

use crate::Server;

impl Guard for Server {
    fn check<'a>(
        &'a self,
        need: Need<'a>,
        _: &'a Options,
        caller: &'a Caller,
    ) -> BoxFuture<'a, Result<Arc<Grants>, Error>> {
        Box::pin(async move {
            match need {
                Need::BeNode(node, secret) if !self.state().is_node_secret(node, secret) => {
                    let message = format!(
                        "Permission denied: node {node} is not registered with that secret"
                    );
                    Err(Error::new(ErrorKind::Denied, message))
                }
                Need::BeServer if !matches!(caller, Caller::Server) => Err(Error::denied()),
                _ => Ok(Arc::new(Grants::everything())),
            }
        })
    }
}
