//! Keeps each proxy's settings current: its certificate, its peers and its intentions.
//!
//! Promise: a proxy's private key is made here and is written only to its `secrets/`, which is in
//! memory. What a proxy knows is never replaced by something older.

mod driver;
mod gateway;
mod listeners;
mod transparent;

use std::error::Error;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use waggon_mesh::proxy::{Listeners, SETTINGS_FILE, SETTINGS_FORMAT, Settings};
use waggon_model::interpolation::references;
use waggon_model::job::{NetworkMode, PROXY_DRIVER, Sidecar};
use waggon_model::{NodeInfo, RootKeyId, Secret, Timestamp};
use waggon_protocol::Options;
use waggon_protocol::identity::OwnTask;
use waggon_protocol::mesh::{Leaf, MeshNews, SignLeaf, WatchMesh};

pub(crate) use self::driver::ProxyDriver;
pub(crate) use self::transparent::redirect;
use crate::allocs::Resident;
use crate::blocking;
use crate::fingerprint::network::OwnAddresses;
use crate::lifecycle::events;
use crate::lifecycle::task::{Event, Failure};
use crate::place::{Owner, Place};
use crate::setting::{Setting, refused};

const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
/// Without news, a certificate's age is looked at this often.
const RENEWAL_LOOK: Duration = Duration::from_secs(10 * 60);

type Trouble = Box<dyn Error + Send + Sync>;

pub(crate) fn is_proxy(setting: &Setting) -> bool {
    setting.task().driver == PROXY_DRIVER
}

/// Writes the settings before a start. It waits for the servers only if there are none from before.
pub(crate) async fn provide(setting: &Arc<Setting>, resident: &Resident) -> Result<(), Failure> {
    let mut feed = Feed::open(setting.clone()).await?;
    if setting.node.info().meta.get("connect.proxy_concurrency").is_some_and(|it| it != "1") {
        let news = "The node's connect.proxy_concurrency has no effect: a proxy has one thread";
        resident.note(Some(&setting.task().name), events::setup(news));
    }
    if let Some(known) = feed.known.clone()
        && feed.write(Settings { listeners: feed.listeners.clone(), ..known }).await.is_ok()
    {
        return Ok(());
    }
    let mut pause = FIRST_PAUSE;
    while let Err(why) = feed.follow(true).await {
        if pause < LONGEST_PAUSE && pause * 2 >= LONGEST_PAUSE {
            let news = format!("Waiting for the proxy's certificate: {why}");
            resident.note(Some(&setting.task().name), events::setup(news));
        }
        wait(&mut pause).await;
    }
    Ok(())
}

/// It ends only if the proxy cannot be served at all, or must start again.
pub(crate) async fn keep_current(setting: Arc<Setting>) -> Event {
    let mut feed = match Feed::open(setting).await {
        Ok(feed) => feed,
        Err(failure) => return Event::Failed(failure),
    };
    let readdressed = feed.readdressed();
    let following = async {
        let mut pause = FIRST_PAUSE;
        loop {
            if let Err(why) = feed.follow(false).await {
                let service = &feed.listeners.service;
                tracing::debug!("the proxy of {service} is not being updated: {why}");
            }
            wait(&mut pause).await;
        }
    };
    tokio::select! {
        biased;
        () = readdressed => Event::Restart("The node has a new address".to_owned()),
        never = following => never,
    }
}

async fn wait(pause: &mut Duration) {
    tokio::time::sleep(pause.mul_f64(rand::random_range(0.5..1.0))).await;
    *pause = (*pause * 2).min(LONGEST_PAUSE);
}

/// Where a gateway on the host's network listens, unless a port or the job says otherwise.
fn gateway_address(node: &NodeInfo) -> IpAddr {
    node.main_address().unwrap_or([127, 0, 0, 1].into())
}

fn is_fresh(leaf: &Leaf, signer: RootKeyId, now: Timestamp) -> bool {
    leaf.signer == signer && now < leaf.renew_time
}

/// The servers know a name as it was placed, so one that was left open would match nothing.
fn check_names(as_placed: Sidecar<'_>) -> Result<(), String> {
    let open = as_placed.shared_names().find_map(|name| Some((name, references(name).next()?.1)));
    if let Some((name, reference)) = open {
        return Err(format!(
            "the name {name:?} needs ${{{reference}}}, which had no value when the allocation was placed"
        ));
    }
    // In an intention these mean something else.
    match &as_placed.service.name {
        name if name.is_empty() || name.contains(['*', '/']) => {
            Err(format!("a service in the mesh cannot be named {name:?}"))
        }
        _ => Ok(()),
    }
}

struct Feed {
    setting: Arc<Setting>,
    listeners: Listeners,
    file: Place,
    /// What the file holds.
    known: Option<Settings>,
}

impl Feed {
    async fn open(setting: Arc<Setting>) -> Result<Self, Failure> {
        let (env, assigned) = (setting.env(), &setting.assigned);
        let mut group = assigned.group().clone();
        let as_placed = assigned.group().sidecar_run_by(&setting.task().name);
        as_placed.map(check_names).transpose().map_err(refused)?;
        let position = as_placed.map(|it| it.position);
        group.services = env.resolved(&group.services);
        let sidecar = position.and_then(|position| group.sidecars().nth(position));
        let sidecar = sidecar.ok_or_else(|| refused("the task is no service's proxy"))?;
        let home = &assigned.alloc.job.namespace;
        let node = setting.node.info();
        let is_on_host = *group.network_mode() == NetworkMode::Host;
        let site = listeners::Site {
            home,
            bindings: &env.bindings,
            alloc_dir: setting.dir.path(),
            host_address: is_on_host.then(|| gateway_address(&node)),
        };
        let mut listeners = listeners::of(sidecar, &site).map_err(refused)?;
        if let Some(level) = node.meta.get("connect.log_level") {
            listeners.log_level = level.parse().map_err(refused)?;
        }
        let file = setting.places().destination(SETTINGS_FILE).map_err(refused)?;
        let stored = file.clone();
        let known = blocking(move || Settings::read(stored.open_file()?)).await.ok();
        Ok(Self { setting, listeners, file, known })
    }

    /// Ends when the node's address, at which a gateway without ports listens, has been replaced.
    /// One that has ports is replaced with its allocation.
    fn readdressed(&self) -> impl Future<Output = ()> + use<> {
        let ips = |listeners: &Listeners| -> Vec<IpAddr> {
            listeners.entrances.iter().flat_map(|it| &it.addresses).map(|it| it.ip()).collect()
        };
        let Setting { node, assigned, .. } = &*self.setting;
        let follows_node = assigned.alloc.held.ports.is_empty()
            && ips(&self.listeners).contains(&gateway_address(&node.info()));
        let bound = self.known.as_ref().map(|it| ips(&it.listeners)).unwrap_or_default();
        let mut addresses = node.addresses.subscribe();
        async move {
            let is_replaced = |own: &OwnAddresses| {
                own.main.is_some_and(|main| !bound.contains(&main))
                    && bound.iter().any(|ip| !ip.is_unspecified() && !own.all.contains(ip))
            };
            if !follows_node || addresses.wait_for(is_replaced).await.is_err() {
                std::future::pending().await
            }
        }
    }

    fn own_task(&self) -> OwnTask {
        let Setting { node, assigned, .. } = &*self.setting;
        let task = self.setting.task().name.clone();
        OwnTask { node: node.id, secret: node.secret.clone(), alloc: assigned.alloc.id, task }
    }

    async fn follow(&mut self, is_once: bool) -> Result<(), Trouble> {
        let servers = self.setting.node.servers.clone();
        let ((), mut all) = servers.open(WatchMesh(self.own_task()), Options::default()).await?;
        loop {
            let written = self.known.as_ref().map(|it| it.clock_offset);
            let clock_moves = self.setting.node.clock.moved_from(written.unwrap_or_default());
            let next = tokio::select! {
                news = all.next() => Some(news),
                () = clock_moves, if written.is_some() && !is_once => None,
                () = tokio::time::sleep(RENEWAL_LOOK) => None,
            };
            let news = match next {
                Some(news) => news.ok_or("the stream ended")??,
                None => self.known.as_ref().ok_or("the server is silent")?.news.clone(),
            };
            self.take(news).await?;
            if is_once {
                return Ok(());
            }
        }
    }

    async fn take(&mut self, news: MeshNews) -> Result<(), Trouble> {
        let last = self.known.as_ref().map(|it| it.news.stamp);
        if last.is_some_and(|it| it.epoch == news.stamp.epoch && it.index > news.stamp.index) {
            return Err("the server lags behind the proxy".into());
        }
        let written = self.known.as_ref().map(|it| it.clock_offset);
        let clock_offset = self.setting.node.clock.offset().or(written).unwrap_or_default();
        let now = clock_offset.correct(crate::now());
        let fresh = self.known.as_ref().filter(|it| is_fresh(&it.leaf, news.view.signer, now));
        let (key, leaf) = match fresh {
            Some(known) => (known.key.clone(), known.leaf.clone()),
            None => {
                let key = rcgen::KeyPair::generate()?;
                let request = SignLeaf { of: self.own_task(), public_key: key.public_key_pem() };
                (Secret::new(key.serialize_pem()), self.setting.node.servers.ask(request).await?)
            }
        };
        let listeners = self.listeners.clone();
        self.write(Settings { format: SETTINGS_FORMAT, listeners, key, leaf, news, clock_offset })
            .await
    }

    async fn write(&mut self, settings: Settings) -> Result<(), Trouble> {
        let (file, content) = (self.file.clone(), serde_json::to_vec(&settings)?);
        let user = self.setting.user.as_ref();
        let owner = Owner { uid: user.map(|it| it.uid), gid: user.map(|it| it.gid) };
        blocking(move || file.replace(&content, 0o600, owner)).await?;
        self.known = Some(settings);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_certificate_is_renewed_when_it_is_due_or_another_authority_signs() {
        let (now, second) = (Timestamp::default(), Duration::from_secs(1));
        let leaf =
            Leaf { certificate: String::new(), signer: RootKeyId::MIN, renew_time: now + second };
        assert!(is_fresh(&leaf, RootKeyId::MIN, now));
        assert!(!is_fresh(&leaf, RootKeyId::MIN, now + second));
        assert!(!is_fresh(&leaf, "00000000-0000-0000-0000-000000000001".parse().unwrap(), now));
    }
}
