//! The mesh's intentions: one at most for each pair of a source and a destination.

use std::sync::Arc;

use waggon_model::mesh::{Intention, ServiceName};

use crate::txn::Txn;
use crate::{Change, Refusal, State};

/// They are one sorted list, which each change copies.
const MOST_INTENTIONS: usize = 10_000;

impl State {
    /// By destination, then by source.
    pub fn intentions(&self) -> &[Intention] {
        &self.header.intentions
    }

    fn find_intention(&self, from: &ServiceName, to: &ServiceName) -> Result<usize, usize> {
        self.intentions().binary_search_by(|it| (&it.destination, &it.source).cmp(&(to, from)))
    }
}

impl Txn<'_> {
    pub(crate) fn put_intention(&mut self, new: Intention, replace: bool) -> Result<(), Refusal> {
        match self.state.find_intention(&new.source, &new.destination) {
            Ok(at) if replace => Arc::make_mut(&mut self.state.header.intentions)[at] = new,
            Ok(_) => {
                let pair = format!("{} => {}", new.source, new.destination);
                return Err(Refusal::Taken("intention", pair.into()));
            }
            Err(_) if self.state.intentions().len() >= MOST_INTENTIONS => {
                let what = format!("an intention beyond the region's {MOST_INTENTIONS}");
                let namespace = new.destination.namespace.as_str().into();
                return Err(Refusal::Forbidden { what, namespace });
            }
            Err(at) => Arc::make_mut(&mut self.state.header.intentions).insert(at, new),
        }
        self.changes.push(Change::Settings);
        Ok(())
    }

    pub(crate) fn delete_intention(
        &mut self,
        source: &ServiceName,
        destination: &ServiceName,
    ) -> Result<(), Refusal> {
        let at = self.state.find_intention(source, destination);
        let at = at.map_err(|_| Refusal::NotFound("intention"))?;
        Arc::make_mut(&mut self.state.header.intentions).remove(at);
        self.changes.push(Change::Settings);
        Ok(())
    }
}
