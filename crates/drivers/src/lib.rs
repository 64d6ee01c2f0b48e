//! Runs tasks, and finds them again after the agent restarts.
//!
//! Promise: a task does not depend on the agent's life, and no process outlives its task.
//! Restart policies, templates and events are absent on purpose: they belong to the client.

mod capabilities;
mod cgroups;
mod container;
mod driver;
mod exec;
#[cfg(feature = "fuzz")]
pub mod fuzz;
mod java;
mod keys;
mod names;
mod process;
mod raw_exec;
mod shutdown;
mod signals;
mod supervised;
mod supervisor;
mod sys;
mod users;
mod validate;

pub use cgroups::{CgroupVersion, Cgroups, format_cpu_list, parse_cpu_list};
pub use container::{ContainerOptions, Containers, Flavor};
pub use driver::{
    AwaitedDns, Driver, DriverAddress, DriverStatus, ExecIo, Exit, Found, Handle, Isolation,
    Limits, Logs, Mount, Names, OwnNetwork, Port, Progress, Propagation, RunId, StartError, Stop,
    TaskSpec, Usage,
};
pub use exec::{Exec, ExecOptions, NamespaceMode, default_chroot_env};
pub use java::Java;
pub use keys::{mapped_port, names_search_domains};
pub use names::{Dns, Resolvers};
pub use process::boot_id;
pub use raw_exec::{RawExec, RawExecOptions};
pub use signals::Signal;
pub use supervised::Supervisors;
pub use supervisor::logs::log_file_indexes;
pub use supervisor::supervise_if_asked;
pub use users::{DeniedIds, User};
pub use validate::config_problems;
