//! Serves what people and tools ask about volumes and plugins. The work with plugins is in
//! `crate::storage`; these handlers check permissions and build replies.

mod csi;
mod host;
mod plugins;
mod snapshots;
mod tenants;

use std::sync::Arc;

use waggon_model::Alloc;
use waggon_model::storage::Parameters;
use waggon_protocol::views::{AllocStub, PluginSecrets};
use waggon_protocol::{Capability, Grants, Router, Written};
use waggon_state::State;

pub(crate) use self::csi::view as csi_view;
pub(crate) use self::host::{add_dynamic_volumes, view as host_view};
pub(crate) use self::plugins::stub as plugin_stub;
pub(crate) use self::tenants::check_csi_use;
use crate::Server;
use crate::handlers::views::alloc_stubs;

pub(crate) fn route(router: &mut Router<Server>) {
    csi::route(router);
    host::route(router);
    plugins::route(router);
    snapshots::route(router);
}

/// Describes those of the allocations whose jobs the caller may read.
fn readable<'a>(
    state: &State,
    grants: &Grants,
    allocs: impl Iterator<Item = &'a Arc<Alloc>>,
) -> Vec<AllocStub> {
    let is_shown = |alloc: &&Arc<Alloc>| grants.allows(&alloc.job.namespace, Capability::ReadJob);
    alloc_stubs(state, allocs.filter(is_shown))
}

fn exposed(secrets: &PluginSecrets) -> Parameters {
    secrets.iter().map(|(key, value)| (key.clone(), value.expose().to_owned())).collect()
}

fn written(server: &Server) -> Written {
    Written { index: server.state().index() }
}
