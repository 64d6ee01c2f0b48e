//! Who may ask a server for what. Without ACLs that is anyone, except for what needs a node's or
//! a server's identity.

use waggon_protocol::{Caller, Error, ErrorKind, Guard, Need, Options};

use crate::Server;

impl Guard for Server {
    fn check(&self, need: Need<'_>, _options: &Options, caller: &Caller) -> Result<(), Error> {
        match need {
            Need::BeNode(node, secret) if !self.state().is_node_secret(node, secret) => {
                let message =
                    format!("Permission denied: node {node} is not registered with that secret");
                Err(Error::new(ErrorKind::Denied, message))
            }
            Need::BeServer if !matches!(caller, Caller::Server) => Err(Error::denied()),
            _ => Ok(()),
        }
    }
}
