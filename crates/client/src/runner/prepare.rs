//! Turns a task of the job into what its driver starts.
//!
//! Promise: every step can be repeated, and runs again before each start, so that a task comes back
//! whole after a reboot.

use std::fmt::Display;
use std::sync::Arc;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use futures::FutureExt;
use waggon_drivers::{
    Isolation, Limits, Logs, Mount, OwnNetwork, Propagation, RunId, Signal, StartError, TaskSpec,
    User,
};
use waggon_model::TaskName;
use waggon_model::job::{MemoryMax, NetworkMode, PropagationMode, Task, VolumeMount};

use crate::alloc_dir::{AllocDir, LOCAL, LOGS, SHARED};
use crate::allocs::{Assigned, Resident};
use crate::env::{self, Sources, TaskEnv};
use crate::fingerprint::MB;
use crate::lifecycle::events;
use crate::lifecycle::task::{Failure, Task as TaskLife};
use crate::node::{self, Node};
use crate::place::{Owner, Places};
use crate::templates::{Rendered, Renderer};
use crate::{artifacts, blocking, mesh, network};

/// The size of `secrets/` for a task that sets none, as on Nomad.
const DEFAULT_SECRETS_MB: u64 = 1;

/// A task in its place on this node.
pub(crate) struct Setting {
    pub node: Arc<Node>,
    pub assigned: Assigned,
    pub dir: AllocDir,
    pub isolation: Isolation,
    pub user: Option<User>,
    /// `None` leaves it to the driver.
    pub stop_signal: Option<Signal>,
    /// None for a proxy, and while it is being set up.
    pub credentials: Option<Arc<crate::credentials::Credentials>>,
    /// Its position in its group.
    index: usize,
}

pub(super) struct Prepared {
    pub spec: TaskSpec,
    pub rendered: Vec<Rendered>,
}

/// The job asks for what this node never does.
pub(crate) fn refused(why: impl Display) -> Failure {
    Failure { event: events::invalid(why).into(), may_pass: false }
}

/// The node is in trouble, which may pass.
pub(crate) fn passing(why: impl Display) -> Failure {
    Failure { event: events::setup_failure(why).into(), may_pass: true }
}

pub(super) fn not_started(error: StartError) -> Failure {
    let may_pass = matches!(error, StartError::Supervisor(_) | StartError::Engine(_));
    match error {
        StartError::Config(_) => refused(error),
        _ => Failure { event: events::driver_failure(error).into(), may_pass },
    }
}

impl Setting {
    /// Finds the task's user and builds its directory. It blocks.
    pub(super) fn set_up(
        node: Arc<Node>,
        assigned: Assigned,
        name: &TaskName,
    ) -> Result<Self, Failure> {
        let index = assigned.group().tasks.iter().position(|task| task.name == *name);
        let index = index.ok_or_else(|| refused("the job no longer has this task"))?;
        let task = &assigned.group().tasks[index];
        let driver =
            node.driver(&task.driver).filter(|it| node::is_driver_allowed(&node.config, it.name()));
        let driver =
            driver.ok_or_else(|| refused(format!("this node has no driver {:?}", task.driver)))?;
        let (isolation, default_user) = (driver.isolation(), driver.default_user());
        let dir = AllocDir::new(&node.config.alloc_dir, assigned.alloc.id);
        let mut setting = Self {
            node,
            assigned,
            dir,
            isolation,
            user: None,
            credentials: None,
            stop_signal: None,
            index,
        };

        let (env, task) = (setting.env(), setting.task());
        let (user, signal) = (env.resolved(&task.user), env.resolved(&task.kill_signal));
        let secrets_mb =
            Some(task.resources.secrets.0).filter(|&mb| mb > 0).unwrap_or(DEFAULT_SECRETS_MB);
        if !signal.is_empty() {
            setting.stop_signal =
                Some(signal.parse().map_err(|why| refused(format!("kill_signal: {why}")))?);
        }
        let user = Some(user.as_str()).filter(|user| !user.is_empty()).or(default_user);
        match isolation {
            Isolation::Image => setting.check_image_user(user.unwrap_or("root"))?,
            _ => setting.user = user.map(|name| setting.find_user(name)).transpose()?,
        }

        let Self { dir, node, user, .. } = &setting;
        let built =
            dir.build(node.id).and_then(|()| dir.build_task(name, user.as_ref(), secrets_mb));
        built.map_err(|error| {
            passing(format!("cannot build {}: {error}", dir.task_path(name).display()))
        })?;
        setting.credentials =
            (!mesh::is_proxy(&setting)).then(|| setting.node.keyring.open(&setting));
        Ok(setting)
    }

    /// The deny list is checked by number too, so that `user = "0"` is no way round it.
    fn find_user(&self, name: &str) -> Result<User, Failure> {
        let (config, user) = (&self.node.config, User::find(name).map_err(refused)?);
        let checked = config.option_list("user.checked_drivers", "exec,java");
        let is_denied =
            |denied: &&str| User::find(denied).is_ok_and(|denied| denied.uid == user.uid);
        if checked.contains(&self.task().driver.as_str())
            && config.option_list("user.denylist", "root").iter().any(is_denied)
        {
            return Err(refused(format!(
                "running as user {name:?} is disallowed by this node's user.denylist"
            )));
        }
        Ok(user)
    }

    /// An image has its own users, so only a name or a number can be compared.
    fn check_image_user(&self, user: &str) -> Result<(), Failure> {
        let (config, name) = (&self.node.config, user.split(':').next().unwrap_or(user));
        let is_denied = |denied: &&str| {
            *denied == name || User::find(denied).is_ok_and(|it| name.parse() == Ok(it.uid))
        };
        if config.option_list("user.checked_drivers", "").contains(&self.task().driver.as_str())
            && config.option_list("user.denylist", "root").iter().any(is_denied)
        {
            return Err(refused(format!(
                "running as user {name:?} is disallowed by this node's user.denylist"
            )));
        }
        Ok(())
    }

    /// As the job has it, with its references unresolved.
    pub(crate) fn task(&self) -> &Task {
        &self.assigned.group().tasks[self.index]
    }

    /// Built when it is needed and not kept, because it is most of what a task would cost here.
    pub(crate) fn env(&self) -> TaskEnv {
        let mut env = TaskEnv::build(&Sources {
            config: &self.node.config,
            inherited: &self.node.inherited_env,
            node: &self.node.info(),
            alloc: &self.assigned.alloc,
            job: &self.assigned.job,
            group: self.assigned.group(),
            task: self.task(),
            network: self.network().as_ref(),
            isolation: self.isolation,
            user: self.user.as_ref().filter(|_| !self.task().user.is_empty()),
        });
        if let Some(credentials) = self.credentials.as_ref().filter(|it| it.can_change()) {
            env.add_credentials(self.task(), credentials.exposed(&self.node));
        }
        env
    }

    fn network(&self) -> Option<waggon_network::Attachment> {
        self.node.networks.get(&self.assigned.alloc.id.to_string())
    }

    pub(crate) fn places(&self) -> Places {
        Places {
            alloc: self.dir.clone(),
            task: self.task().name.clone(),
            isolation: self.isolation,
        }
    }

    /// `before` is what earlier starts of the task have done.
    pub(super) async fn prepare(
        self: Arc<Self>,
        resident: Arc<Resident>,
        before: TaskLife,
    ) -> Result<Prepared, Failure> {
        let is_restart = before.state.restarts > 0;
        crate::fingerprint::drivers::wait_for_engine(&self, &resident, is_restart).boxed().await;
        let provided = network::provide(&self, &resident).await;
        provided.map_err(|why| passing(format!("cannot set up the network: {why}")))?;
        if let Some(credentials) = &self.credentials {
            credentials.provide(&self, &resident).boxed().await?;
        }
        if mesh::is_proxy(&self) {
            mesh::provide(&self, &resident).boxed().await?;
        }
        let mut env = self.env();
        self.write_payload(&env).await?;
        self.fetch_artifacts(&resident, &env, before.has_artifacts).boxed().await?;
        let mut rendered = Vec::new();
        for (index, renderer) in Renderer::all(&self, &resident).into_iter().enumerate() {
            let (done, variables) = renderer.provide(before.rendered.get(index)).boxed().await?;
            env.variables.extend(variables);
            rendered.push(done);
        }
        let spec = self.spec(env)?;
        if let Some(driver) = self.node.driver(&self.task().driver) {
            let progress = |text| resident.note(Some(&self.task().name), events::driver(text));
            driver.fetch(&spec, &progress).await.map_err(not_started)?;
        }
        Ok(Prepared { spec, rendered })
    }

    async fn write_payload(&self, env: &TaskEnv) -> Result<(), Failure> {
        let Some((wanted, payload)) =
            self.task().dispatch_payload.as_ref().zip(self.assigned.job.payload.as_ref())
        else {
            return Ok(());
        };
        let place = self
            .places()
            .destination(&format!("{LOCAL}/{}", env.resolved(&wanted.file)))
            .map_err(refused)?;
        let payload = BASE64_STANDARD
            .decode(&**payload)
            .map_err(|_| refused("the payload is not in base64"))?;
        let written = blocking(move || place.replace(&payload, 0o644, Owner::default())).await;
        written.map_err(|error| passing(format!("cannot write the dispatch payload: {error}")))
    }

    async fn fetch_artifacts(
        &self,
        resident: &Resident,
        env: &TaskEnv,
        is_on_disk: bool,
    ) -> Result<(), Failure> {
        let progress =
            |text: String| resident.note(Some(&self.task().name), events::downloading(text));
        let mut announcement = Some("Client is downloading artifacts".to_owned());
        for artifact in &env.resolved(&self.task().artifacts) {
            let destination = self.places().destination(&artifact.destination).map_err(refused)?;
            // A reboot empties `secrets/`.
            if is_on_disk && !destination.is_secret() {
                continue;
            }
            announcement.take().into_iter().for_each(progress);
            let user = self.user.as_ref().filter(|_| artifact.chown);
            let owner = Owner { uid: user.map(|user| user.uid), gid: user.map(|user| user.gid) };
            let (config, staging) = (&self.node.config.artifact, self.dir.path());
            let request = artifacts::Request {
                artifact,
                destination,
                owner,
                config,
                staging,
                progress: &progress,
            };
            let failure =
                |why| Failure { event: events::download_failure(why).into(), may_pass: true };
            artifacts::fetch(request).await.map_err(failure)?;
        }
        Ok(())
    }

    fn spec(&self, env: TaskEnv) -> Result<TaskSpec, Failure> {
        let task = env.resolved(self.task());
        let log_dir = self.dir.open().and_then(|dir| dir.open_dir(LOGS)).map_err(passing)?;
        let logs = Logs {
            task: task.name.to_string(),
            max_files: task.logs.max_files.into(),
            max_file_bytes: u64::from(task.logs.max_file_size) * MB,
        };
        let mounts = task.volume_mounts.iter().map(|mount| self.mount(mount, &env));
        let block = self.assigned.group().networks.first().map(|block| env.resolved(block));
        let attached = self.network();
        if attached.is_none() && *self.assigned.group().network_mode() != NetworkMode::Host {
            return Err(passing("the allocation's network is being made anew"));
        }
        Ok(TaskSpec {
            names: network::names(self),
            ports: network::ports::of_task(&env.bindings, &task.name),
            dns: network::resolver::resolver(
                block.as_ref(),
                attached.as_ref(),
                self.node.dns.serves(self.assigned.alloc.id),
            ),
            spare_name_servers: match self.isolation {
                Isolation::Image if crate::dns::is_wanted(&self.node, &self.assigned) => {
                    network::resolver::with_listener()
                }
                _ => Vec::new(),
            },
            network: attached.map(|attached| OwnNetwork {
                namespace: attached.namespace,
                address: attached.address,
                gateway: attached.gateway,
                hostname: block.map(|block| block.hostname).filter(|name| !name.is_empty()),
            }),
            run: RunId::new(self.assigned.alloc.id, rand::random()),
            mounts: mounts.collect::<Result<_, _>>()?,
            limits: self.limits(),
            user: self.user.clone(),
            user_name: Some(task.user.clone()).filter(|name| !name.is_empty()),
            task_dir: self.dir.task_path(&task.name),
            shared_dir: self.dir.path().join(SHARED),
            log_dir: log_dir.into(),
            logs: (!task.logs.disabled).then_some(logs),
            config: task.config.into_iter().collect(),
            env: env.variables,
        })
    }

    fn limits(&self) -> Limits {
        let (alloc, task) = (&self.assigned.alloc, self.task());
        let memory = Some(task.resources.memory.0 * MB);
        let (memory_max_bytes, memory_reserved_bytes) = match env::memory_max(alloc, task) {
            MemoryMax::Unset => (memory, None),
            MemoryMax::Unlimited => (None, memory),
            MemoryMax::Limit(most) => (Some(most.0 * MB), memory),
        };
        let cores = alloc.held.cores.get(&task.name).cloned().unwrap_or_default();
        Limits {
            cpu_shares: env::cpu_mhz(&self.node.info(), task),
            cores,
            memory_max_bytes,
            memory_reserved_bytes,
        }
    }

    fn mount(&self, mount: &VolumeMount, env: &TaskEnv) -> Result<Mount, Failure> {
        let volumes = env.resolved(&self.assigned.group().volumes);
        let claim = volumes.get(&mount.volume);
        let claim =
            claim.ok_or_else(|| refused(format!("the group has no volume {:?}", mount.volume)))?;
        let source = match claim.per_alloc {
            true => format!("{}[{}]", claim.source, self.assigned.alloc.index),
            false => claim.source.clone(),
        };
        let volume = self.node.config.host_volumes.get(source.as_str());
        let volume =
            volume.ok_or_else(|| refused(format!("this node has no host volume {source:?}")))?;
        Ok(Mount {
            host_path: volume.path.clone().into(),
            task_path: mount.destination.clone().into(),
            read_only: volume.read_only || claim.read_only || mount.read_only,
            selinux_label: Some(mount.selinux_label.clone()).filter(|label| !label.is_empty()),
            propagation: match mount.propagation_mode {
                PropagationMode::Private => Propagation::Private,
                PropagationMode::HostToTask => Propagation::HostToTask,
                PropagationMode::Bidirectional => Propagation::Bidirectional,
            },
        })
    }
}
