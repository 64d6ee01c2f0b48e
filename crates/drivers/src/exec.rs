//! The `exec` driver: a process in its own namespaces, whose root is the task's directory.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use futures::future::BoxFuture;
use rustix::thread::CapabilitySet;

use crate::denied_ids::DeniedIds;
use crate::registry::{ConfiguredDriver, DriverDefinition, HostNeeds, NodeContext, PluginConfig};
use crate::supervisor::wire::{Jail, Launch};
use crate::{
    Dns, Driver, DriverStatus, Found, Handle, Isolation, KeyError, Keys, Mount, Propagation, RunId,
    StartError, Supervisors, TaskSpec, capabilities, names,
};

const NAME: &str = "exec";
const HOSTS_RESOLV_CONF: &str = "/etc/resolv.conf";
const SYSTEMD_RESOLVED: &str = "/run/systemd/resolve";
const DEFAULT_USER: &str = "nobody";
/// `mount_setattr`, which makes a whole tree of mounts read-only, came with this release.
pub(crate) const OLDEST_KERNEL: (u32, u32) = (5, 12);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum NamespaceMode {
    #[default]
    Private,
    Host,
}

impl NamespaceMode {
    fn read(keys: &mut Keys, key: &'static str) -> Result<Option<Self>, KeyError> {
        match keys.text(key)?.as_deref() {
            None => Ok(None),
            Some("private") => Ok(Some(Self::Private)),
            Some("host") => Ok(Some(Self::Host)),
            Some(text) => {
                Err(keys.refuse(key, format!("must be \"private\" or \"host\", not {text:?}")))
            }
        }
    }
}

/// The `config` of `plugin "exec"` or `plugin "java"`.
#[derive(Clone, Debug)]
pub(crate) struct ExecOptions {
    default_pid_mode: NamespaceMode,
    default_ipc_mode: NamespaceMode,
    allow_caps: Vec<String>,
    denied_ids: DeniedIds,
}

impl ExecOptions {
    pub(crate) fn read(mut keys: Keys) -> Result<Self, KeyError> {
        if keys.is_on("no_pivot_root")? {
            let why = "is refused: a task's root is always made by pivot_root";
            return Err(keys.refuse("no_pivot_root", why));
        }
        let has_caps = keys.has("allow_caps");
        let mut options = Self {
            default_pid_mode: NamespaceMode::read(&mut keys, "default_pid_mode")?
                .unwrap_or_default(),
            default_ipc_mode: NamespaceMode::read(&mut keys, "default_ipc_mode")?
                .unwrap_or_default(),
            allow_caps: keys.list("allow_caps")?,
            denied_ids: DeniedIds::read(&mut keys)?,
        };
        if !has_caps {
            options.allow_caps = capabilities::DEFAULT.map(String::from).into();
        }
        keys.finish()?;
        Ok(options)
    }
}

/// Host paths and where tasks see them, for a client that sets no `chroot_env`.
pub fn default_chroot_env() -> BTreeMap<PathBuf, PathBuf> {
    let system = ["/bin", "/etc", "/lib", "/lib32", "/lib64", "/sbin", "/usr"];
    // `/etc/resolv.conf` is a link into one of these on many distributions.
    let resolvers = ["/run/resolvconf", SYSTEMD_RESOLVED];
    system.into_iter().chain(resolvers).map(|path| (path.into(), path.into())).collect()
}

/// The keys that isolated drivers share, read without regard to any node.
pub(crate) struct JailConfig {
    pid_mode: Option<NamespaceMode>,
    ipc_mode: Option<NamespaceMode>,
    cap_add: CapabilitySet,
    cap_drop: CapabilitySet,
    work_dir: PathBuf,
}

impl JailConfig {
    pub(crate) fn read(keys: &mut Keys) -> Result<Self, KeyError> {
        let pid_mode = NamespaceMode::read(keys, "pid_mode")?;
        let ipc_mode = NamespaceMode::read(keys, "ipc_mode")?;
        let available = capabilities::available();
        let mut set = |key| {
            capabilities::parse(&keys.list(key)?, available).map_err(|why| keys.refuse(key, why))
        };
        let (cap_add, cap_drop) = (set("cap_add")?, set("cap_drop")?);
        let work_dir = keys.absolute_path("work_dir")?.unwrap_or_else(|| "/".into());
        Ok(Self { pid_mode, ipc_mode, cap_add, cap_drop, work_dir })
    }
}

/// The command with its arguments, and the rest of an `exec` task's `config`.
fn read(keys: &mut Keys) -> Result<(Vec<String>, JailConfig), KeyError> {
    let (command, args) = (keys.required("command"), keys.list("args")?);
    let jail = JailConfig::read(keys)?;
    keys.finish()?;
    Ok(([vec![command?], args].concat(), jail))
}

pub(crate) struct Definition;

impl DriverDefinition for Definition {
    fn name(&self) -> &str {
        NAME
    }

    fn host_needs(&self) -> HostNeeds {
        HostNeeds { oldest_kernel: Some(OLDEST_KERNEL), program: None }
    }

    fn check_task(&self, keys: &mut Keys) -> Result<(), KeyError> {
        read(keys).map(drop)
    }

    fn configure(&self, plugin: &PluginConfig<'_>) -> Result<ConfiguredDriver, KeyError> {
        let options = ExecOptions::read(plugin.keys(NAME))?;
        Ok(ConfiguredDriver::new(move |node| Exec::new(options.clone(), node)))
    }
}

pub(crate) struct Exec {
    options: ExecOptions,
    chroot_env: BTreeMap<PathBuf, PathBuf>,
    /// Files and directories of the agent, which are hidden where `chroot_env` would show them.
    private_paths: Vec<PathBuf>,
    pub supervisors: Arc<Supervisors>,
}

impl Exec {
    pub(crate) fn new(options: ExecOptions, node: &NodeContext) -> Self {
        Self {
            options,
            chroot_env: node.chroot_env.clone(),
            private_paths: node.private_paths.clone(),
            supervisors: node.supervisors.clone(),
        }
    }

    /// Why this node cannot isolate tasks.
    pub(crate) fn obstacle(&self) -> Option<String> {
        let release = rustix::system::uname().release().to_string_lossy().into_owned();
        let mut numbers = release.split(['.', '-']).map(|part| part.parse().unwrap_or(0));
        if !rustix::process::geteuid().is_root() {
            Some("the agent does not run as root".to_owned())
        } else if self.supervisors.cgroups().is_none() {
            Some("cgroups are not available".to_owned())
        } else if (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0)) < OLDEST_KERNEL {
            let (major, minor) = OLDEST_KERNEL;
            Some(format!("it needs Linux {major}.{minor}, and this is {release}"))
        } else {
            None
        }
    }

    /// `keys` is what `config` was read from.
    pub(crate) fn isolate(
        &self,
        task: &TaskSpec,
        config: JailConfig,
        keys: &Keys,
    ) -> Result<Launch, StartError> {
        let is_private =
            |mode: Option<_>, default| mode.unwrap_or(default) == NamespaceMode::Private;
        let private_pids = is_private(config.pid_mode, self.options.default_pid_mode);
        let private_ipc = is_private(config.ipc_mode, self.options.default_ipc_mode);
        let (bounding, ambient) = self.capabilities(&config, keys)?;
        if let Some(why) = self.obstacle() {
            return Err(StartError::Config(format!("this node cannot isolate tasks: {why}")));
        }
        if task.mounts.iter().any(|mount| mount.propagation == Propagation::Bidirectional) {
            let why = "propagation_mode \"bidirectional\" needs a privileged container";
            return Err(StartError::Config(why.to_owned()));
        }
        self.options.denied_ids.check(task.user.as_ref())?;
        let may_mount = bounding.contains(CapabilitySet::SYS_ADMIN);
        let plugin_dir = task.plugin_mount(may_mount);
        let host_devices = may_mount && plugin_dir.is_some();
        let mut files = self.name_files(task)?;
        let chroot_env = self.chroot_env_beside(&files);
        // A mount point in the task's own `etc` would turn the host's into a snapshot.
        let shows_hosts =
            self.chroot_env.get(Path::new("/etc")).is_some_and(|target| target == "/etc")
                && Path::new(HOSTS_RESOLV_CONF).symlink_metadata().is_ok();
        // Laying it over keeps a spare copy in the task's own `/dev`.
        let is_laid_over = |file: &mut Mount| {
            shows_hosts && !host_devices && file.task_path == Path::new(HOSTS_RESOLV_CONF)
        };
        let resolv_conf = files.extract_if(.., is_laid_over).next().map(|file| file.host_path);
        let jail = Some(Jail {
            root: task.task_dir.clone(),
            shared_dir: task.shared_dir.clone(),
            chroot_env,
            resolv_conf,
            private_paths: self.private_paths.clone(),
            mounts: [files, task.mounts.clone(), Vec::from_iter(plugin_dir)].concat(),
            block_devices: task.block_devices.clone(),
            host_devices,
            private_pids,
            private_ipc,
            bounding_capabilities: bounding.bits(),
            ambient_capabilities: ambient.bits(),
        });
        let plain = self.supervisors.plain_launch(task, Vec::new());
        Ok(Launch { jail, task_dir: "/".into(), work_dir: config.work_dir, ..plain })
    }

    /// The `resolv.conf` and `hosts` of its network, unless the job has put its own in their place.
    fn name_files(&self, task: &TaskSpec) -> io::Result<Vec<Mount>> {
        let hostname = task.network.as_ref().and_then(|network| network.hostname.as_ref());
        let hosts = hostname.map(|hostname| names::hosts(task, hostname, &[]));
        // The operator has named servers for tasks, which only a job's `dns` block overrules.
        let is_operators = task.resolvers.written == Dns::default()
            && self.chroot_env.iter().any(|(from, to)| to == HOSTS_RESOLV_CONF && from != to);
        let dns = match task.network {
            Some(_) => Some(task.resolvers.in_group()),
            None => task.resolvers.on_host().filter(|_| !is_operators),
        };
        let files = dns.map(|dns| names::resolv_conf(task, &dns)).into_iter().chain(hosts);
        let mut files = files.collect::<io::Result<Vec<_>>>()?;
        files.retain(|Mount { task_path, .. }| {
            let own = task.task_dir.join(task_path.strip_prefix("/").unwrap_or(task_path));
            // An earlier run may have copied the host's link.
            let is_copied =
                own.read_link().is_ok_and(|link| task_path.read_link().ok() == Some(link));
            (is_copied || !own.symlink_metadata().is_ok_and(|own| own.len() > 0))
                && !task.mounts.iter().any(|volume| task_path.starts_with(&volume.task_path))
        });
        Ok(files)
    }

    /// With systemd-resolved's socket in sight, glibc would ask there and never read `resolv.conf`.
    fn chroot_env_beside(&self, files: &[Mount]) -> Vec<(PathBuf, PathBuf)> {
        let mut shown = self.chroot_env.clone();
        if files.iter().any(|file| file.task_path.ends_with(names::RESOLV_CONF))
            && let Some((source, target)) = shown.remove_entry(Path::new(SYSTEMD_RESOLVED))
        {
            let files = ["resolv.conf", "stub-resolv.conf"];
            shown.extend(files.map(|file| (source.join(file), target.join(file))));
        }
        shown.into_iter().collect()
    }

    /// What root holds, and what another user holds: low ports, and what the job adds by name.
    fn capabilities(
        &self,
        config: &JailConfig,
        keys: &Keys,
    ) -> Result<(CapabilitySet, CapabilitySet), StartError> {
        let available = capabilities::available();
        let of_plugin = |why| StartError::Config(format!("this node's allow_caps {why}"));
        let allowed =
            capabilities::parse(&self.options.allow_caps, available).map_err(of_plugin)?;
        let default = capabilities::default_set();
        let (added, dropped) = (config.cap_add, config.cap_drop);
        let forbidden = added - (allowed & available);
        if !forbidden.is_empty() {
            let names = capabilities::names(forbidden);
            return Err(keys
                .refuse("cap_add", format!("asks for {names}, beyond allow_caps"))
                .into());
        }
        let kept = (default & allowed & available) - dropped;
        Ok((kept | added, (kept & CapabilitySet::NET_BIND_SERVICE) | added))
    }
}

impl Driver for Exec {
    fn name(&self) -> &str {
        NAME
    }

    fn status(&self) -> BoxFuture<'_, DriverStatus> {
        let status = self.obstacle().map_or(DriverStatus::healthy(NAME), DriverStatus::absent);
        Box::pin(std::future::ready(status))
    }

    fn isolation(&self) -> Isolation {
        Isolation::Root
    }

    fn default_user(&self) -> Option<&str> {
        Some(DEFAULT_USER)
    }

    fn start(&self, task: TaskSpec) -> BoxFuture<'_, Result<Arc<dyn Handle>, StartError>> {
        Box::pin(async move {
            let mut keys = Keys::new(NAME, task.config.clone());
            let (argv, config) = read(&mut keys)?;
            let launch = self.isolate(&task, config, &keys)?;
            self.supervisors.launch(&task, Launch { argv, ..launch }).await
        })
    }

    fn recover<'a>(&'a self, run: &'a RunId) -> BoxFuture<'a, io::Result<Found>> {
        Box::pin(self.supervisors.recover(run))
    }

    fn kill<'a>(&'a self, run: &'a RunId) -> BoxFuture<'a, ()> {
        Box::pin(self.supervisors.kill(run))
    }

    fn forget(&self, run: &RunId) {
        self.supervisors.forget(run);
    }
}
