//! Serves intentions, and gives nodes what their proxies need.
//!
//! Promise: a node gets a certificate only for a service that it runs, under the name that the
//! allocation was placed with.

mod authority;

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::sync::{Arc, Once};
use std::time::Duration;

use futures::future::select_all;
use futures::{FutureExt, StreamExt};
use waggon_model::job::{Job, sidecar_service_name};
use waggon_model::mesh::{Admission, IntentionAction, ServiceName};
use waggon_model::{CheckStatus, Instance, RootKeyId};
use waggon_protocol::Capability::ReadJob;
use waggon_protocol::identity::OwnTask;
use waggon_protocol::mesh::*;
use waggon_protocol::{Allowed, Error, Router, Written};
use waggon_state::{Command, State, Table};

use self::authority::Authority;
use crate::Server;
use crate::assignments::stamp;
use crate::guard::denied;
use crate::reads::{ReadRoutes, Subject};

/// A new authority signs only when every proxy has had this long to learn to trust it.
const SIGNER_DELAY: Duration = Duration::from_secs(5 * 60);
/// That time passes without a change to the state, so each stream looks again this often.
const LOOK_AGAIN: Duration = Duration::from_secs(60);

pub(crate) fn route(router: &mut Router<Server>) {
    router.list(
        |_| Subject::Table(Table::Settings),
        |state, list: &ListIntentions, grants| {
            let all = state.intentions().iter();
            Ok(all
                .filter(|it| list.0.shows(grants, ReadJob, &it.destination.namespace))
                .cloned()
                .collect())
        },
    );
    router.on(|server: Arc<Server>, it: Allowed<PutIntention>| async move {
        let PutIntention { intention, replace } = it.request;
        intention.check().map_err(Error::invalid)?;
        Ok(Written {
            index: server.commit(Command::PutIntention { intention, replace }).await?.index,
        })
    });
    router.on(|server: Arc<Server>, it: Allowed<DeleteIntention>| async move {
        let DeleteIntention { source, destination } = it.request;
        Ok(Written {
            index: server.commit(Command::DeleteIntention { source, destination }).await?.index,
        })
    });
    router.on(|server: Arc<Server>, it: Allowed<CheckIntention>| async move {
        let state = server.state_for(&Subject::Table(Table::Settings), &it.options).await?;
        Ok(IntentionVerdict {
            allowed: server.admission(&state, &it.destination).admits(&it.source),
        })
    });
    router.on(sign_leaf);
    router.on_stream(|server: Arc<Server>, it: Allowed<WatchMesh>| async move {
        let proxy = Placed::find(&server.state(), &it.request.0)?;
        let next = |(server, proxy, sent): (Arc<Server>, Placed, Option<MeshView>)| async move {
            let news = server.next_news(&proxy, sent).await?;
            let sent = Some(news.view.clone());
            Ok::<_, Error>(Some((news, (server, proxy, sent))))
        };
        Ok(((), futures::stream::try_unfold((server, proxy, None), next).boxed()))
    });
}

/// A proxy of an allocation that has not ended.
struct Placed {
    service: ServiceName,
    /// Each with the datacenter that it is kept to, or an empty one.
    upstreams: Vec<(ServiceName, String)>,
}

impl Placed {
    fn find(state: &State, asked: &OwnTask) -> Result<Self, Error> {
        let found = || {
            let alloc =
                state.alloc(asked.alloc).filter(|it| it.node == asked.node && it.is_holding())?;
            let job = state.revision(alloc.revision)?.as_placed(alloc);
            let sidecar = job.group(alloc.group.as_str())?.sidecar_run_by(&asked.task)?;
            let home = &alloc.job.namespace;
            let upstreams = sidecar.upstreams().iter();
            Some(Self {
                service: ServiceName {
                    namespace: home.clone(),
                    name: sidecar.service.name.clone(),
                },
                upstreams: upstreams
                    .map(|it| (ServiceName::of_upstream(it, home), it.datacenter.clone()))
                    .collect(),
            })
        };
        found().ok_or_else(|| denied("the node runs no such proxy"))
    }

    fn subjects(&self) -> Vec<Subject> {
        let services = self.upstreams.iter().flat_map(|(it, _)| {
            [it.name.clone(), sidecar_service_name(&it.name)]
                .map(|name| Subject::Service(it.namespace.clone(), name.into()))
        });
        services.chain([Table::Settings, Table::RootKeys].map(Subject::Table)).collect()
    }
}

/// The proxies that are healthy themselves and stand before a healthy instance of the service.
fn peers(state: &State, service: &ServiceName, datacenter: &str) -> Vec<SocketAddr> {
    let is_fit = |it: &&Arc<Instance>| {
        it.service.health() != CheckStatus::Critical
            && (datacenter.is_empty() || it.datacenter == datacenter)
    };
    let instances = state.instances_named(&service.namespace, &service.name);
    let healthy: BTreeSet<_> = instances.filter(is_fit).map(|it| it.alloc).collect();
    let name = sidecar_service_name(&service.name);
    let proxies = state.instances_named(&service.namespace, &name).filter(is_fit);
    proxies
        .filter(|it| healthy.contains(&it.alloc))
        .filter_map(|it| Some(SocketAddr::new(it.service.address.parse().ok()?, it.service.port)))
        .collect()
}

async fn sign_leaf(server: Arc<Server>, it: Allowed<SignLeaf>) -> Result<Leaf, Error> {
    static WARNING: Once = Once::new();
    if server.config.acl.is_none() {
        WARNING.call_once(|| {
            tracing::warn!(
                "without ACLs, whoever reaches a server can obtain any identity in the mesh"
            );
        });
    }
    let state = server.state_for(&Subject::Everything, &it.options).await?;
    let proxy = Placed::find(&state, &it.of)?;
    let authority = server.mesh_authority(&state, server.signer(&state)?).await?;
    let region = server.cluster.me().profile.region.clone();
    let now = server.platform().now();
    authority.sign(&it.public_key, &proxy.service, region.as_str(), now).map_err(Error::invalid)
}

impl Server {
    /// Consul's intentions do not hold in this mesh, so their owner must agree to it first.
    pub(crate) fn check_mesh(&self, job: &Job) -> Result<(), Error> {
        if self.config.refuses_mesh && job.groups.iter().any(|it| it.sidecars().count() > 0) {
            return Err(Error::invalid(
                "the servers use Consul, whose intentions do not apply to waggon's mesh. To run \
                 jobs with a sidecar_service, add `mesh { enabled = true }` to their config",
            ));
        }
        Ok(())
    }

    fn admission(&self, state: &State, service: &ServiceName) -> Admission {
        let otherwise =
            if self.config.acl.is_some() { IntentionAction::Deny } else { IntentionAction::Allow };
        Admission::to(service, state.intentions(), otherwise)
    }

    fn signer(&self, state: &State) -> Result<RootKeyId, Error> {
        let known_since = self.platform().now() - SIGNER_DELAY;
        let known = state.root_keys().filter(|it| it.create_time <= known_since);
        let oldest = state.root_keys().min_by_key(|it| it.create_index);
        let signer = known.max_by_key(|it| it.create_index).or(oldest);
        signer.map(|it| it.id).ok_or_else(|| Error::unavailable("there is no root key yet"))
    }

    async fn mesh_authority(&self, state: &State, id: RootKeyId) -> Result<Authority, Error> {
        let identity = state.identity().ok_or_else(|| Error::unavailable("No cluster leader"))?;
        let seed = self.root_key(id).await?.derive("mesh authority");
        Authority::new(identity.cluster, id, seed).map_err(Error::internal)
    }

    /// Waits until the proxy's view differs from the one that was sent.
    async fn next_news(&self, proxy: &Placed, sent: Option<MeshView>) -> Result<MeshNews, Error> {
        let subjects = proxy.subjects();
        loop {
            let state = self.state();
            let mut roots = Vec::new();
            for id in Vec::from_iter(state.root_keys().map(|it| it.id)) {
                roots.push(
                    self.mesh_authority(&state, id)
                        .await?
                        .certificate()
                        .map_err(Error::internal)?,
                );
            }
            let view = MeshView {
                roots,
                signer: self.signer(&state)?,
                admission: self.admission(&state, &proxy.service),
                peers: proxy.upstreams.iter().map(|it| peers(&state, &it.0, &it.1)).collect(),
            };
            if sent.as_ref() != Some(&view) {
                let stamp = stamp(&state).ok_or_else(|| Error::unavailable("No cluster leader"))?;
                return Ok(MeshNews { stamp, view });
            }
            let mut changes = Vec::new();
            for subject in &subjects {
                changes
                    .push(self.store.wait_past(subject, subject.index(&state), LOOK_AGAIN).boxed());
            }
            drop(state);
            select_all(changes).await;
        }
    }
}
