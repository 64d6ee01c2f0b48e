//! All that one caller may do. Whatever no rule grants is denied.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::rules::closest;
use super::{Access, Area, Capability, Level, PoolAccess, Rules, VariableAccess, VolumeAccess};
use crate::wildcard::fits;
use crate::{AccessorId, AllocId, GroupName, JobKey, Namespace, TaskName, Timestamp, VariableKey};

/// All that one caller may do, as found from its token.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Grants {
    pub holder: Holder,
    pub is_management: bool,
    pub rules: Rules,
    /// The index at which each namespace that the rules open was made. A client needs it, because
    /// its node may still have allocations of an earlier namespace with the same name.
    #[serde(rename = "tenancies", default, skip_serializing_if = "BTreeMap::is_empty")]
    pub namespace_starts: BTreeMap<Namespace, u64>,
}

/// Who a caller is: nobody, a token or a running task.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Holder {
    /// A caller without a token, or any caller while access control is off.
    #[default]
    Anonymous,
    Token {
        accessor: AccessorId,
        name: String,
        expires: Option<Timestamp>,
    },
    Task(Workload),
}

/// The task that a workload identity stands for.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Workload {
    /// The task's job. For a dispatched or periodic job, this is the parent that was submitted.
    pub job: JobKey,
    pub group: GroupName,
    pub task: TaskName,
    pub alloc: AllocId,
}

impl Workload {
    /// `nomad/jobs`, and below it the job's, the group's and the task's path.
    fn owns(&self, namespace: &Namespace, path: &str) -> bool {
        let mut own = String::from("nomad");
        let parts = ["jobs", self.job.id.as_str(), self.group.as_str(), self.task.as_str()];
        *namespace == self.job.namespace
            && parts.into_iter().any(|part| {
                own.extend(["/", part]);
                own == path
            })
    }
}

/// The default of each kind of access is its `Deny`.
fn holds<T: Ord + Default>(granted: Option<&BTreeSet<T>>, any_of: &[T]) -> bool {
    granted.is_some_and(|granted| {
        !granted.contains(&T::default()) && any_of.iter().any(|x| granted.contains(x))
    })
}

fn opens(granted: Option<&BTreeSet<Capability>>, capability: Capability) -> bool {
    holds(granted, &[capability]) || holds(granted, capability.wider())
}

impl Grants {
    /// What every caller has while access control is off.
    pub fn everything() -> Self {
        Self { is_management: true, ..Self::default() }
    }

    /// Tells whether these are the grants of [`Self::everything`], for which no token was checked.
    pub fn is_unchecked(&self) -> bool {
        self.is_management && self.holder == Holder::Anonymous
    }

    /// Gives the accessor ID of the caller's token, if the caller has one.
    pub fn accessor(&self) -> Option<AccessorId> {
        match self.holder {
            Holder::Token { accessor, .. } => Some(accessor),
            Holder::Anonymous | Holder::Task(_) => None,
        }
    }

    /// Gives the task that is calling, if the caller is one.
    pub fn workload(&self) -> Option<&Workload> {
        match &self.holder {
            Holder::Task(workload) => Some(workload),
            Holder::Anonymous | Holder::Token { .. } => None,
        }
    }

    /// Tells whether the caller has this capability in the namespace.
    pub fn allows(&self, namespace: &Namespace, capability: Capability) -> bool {
        let granted = || closest(&self.rules.namespaces, namespace.as_str());
        self.is_management || opens(granted(), capability)
    }

    /// Whether some namespace, which need not exist, would allow it.
    pub fn allows_somewhere(&self, capability: Capability) -> bool {
        let mut all = self.rules.namespaces.values();
        self.is_management || all.any(|granted| opens(Some(granted), capability))
    }

    /// Whether anything at all is granted there, so that the caller may know of the namespace.
    pub fn knows(&self, namespace: &Namespace) -> bool {
        let granted = closest(&self.rules.namespaces, namespace.as_str());
        self.is_management
            || granted
                .is_some_and(|granted| !granted.is_empty() && !granted.contains(&Capability::Deny))
            || self.lists_variables(Some(namespace))
    }

    /// Tells whether the caller may read services in the namespace, or in any if none is given. A
    /// task may always read those of its own namespace.
    pub fn reads_services(&self, namespace: Option<&Namespace>) -> bool {
        match namespace {
            Some(it) => self.allows(it, Capability::ReadJob) || self.works_in(it),
            None => self.allows_somewhere(Capability::ReadJob) || self.workload().is_some(),
        }
    }

    fn works_in(&self, namespace: &Namespace) -> bool {
        self.workload().is_some_and(|task| task.job.namespace == *namespace)
            && !self.denies(namespace)
    }

    fn denies(&self, namespace: &Namespace) -> bool {
        let granted = closest(&self.rules.namespaces, namespace.as_str());
        granted.is_some_and(|granted| granted.contains(&Capability::Deny))
    }

    /// A task reads its job's own variables, unless a rule that names one exactly denies it.
    pub fn allows_variable(
        &self,
        namespace: &Namespace,
        path: &str,
        access: VariableAccess,
    ) -> bool {
        use VariableAccess::*;
        if path.starts_with(VariableKey::IMPORT_NOTES) {
            return false;
        }
        if self.is_management || self.denies(namespace) {
            return self.is_management;
        }
        let rule = self.rules.for_variable(namespace.as_str(), path);
        let is_own = matches!(access, Read | List)
            && self.workload().is_some_and(|task| task.owns(namespace, path))
            && !rule.is_some_and(|(granted, is_exact)| is_exact && granted.contains(&Deny));
        let any_of: &[_] = if access == List { &[List, Read, Write] } else { &[access] };
        is_own || holds(rule.map(|(granted, _)| granted), any_of)
    }

    /// Tells whether a listing of variables could show anything in the namespace, or in any if none
    /// is given.
    pub fn lists_variables(&self, namespace: Option<&Namespace>) -> bool {
        use VariableAccess::*;
        let mut rules = (self.rules.variables.iter())
            .filter(|(pattern, _)| {
                namespace.is_none_or(|namespace| fits(pattern, namespace.as_str()))
            })
            .flat_map(|(_, paths)| paths.values());
        self.is_management
            || namespace.map_or(self.workload().is_some(), |namespace| self.works_in(namespace))
            || (!namespace.is_some_and(|namespace| self.denies(namespace))
                && rules.any(|granted| holds(Some(granted), &[List, Read, Write])))
    }

    /// Tells whether the caller has this right in the node pool.
    pub fn allows_pool(&self, pool: &str, access: PoolAccess) -> bool {
        self.is_management || holds(closest(&self.rules.pools, pool), &[access])
    }

    /// Tells whether the caller's jobs may mount the host volume in this way.
    pub fn allows_volume(&self, volume: &str, read_only: bool) -> bool {
        use VolumeAccess::*;
        let any_of: &[_] = if read_only { &[ReadOnly, ReadWrite] } else { &[ReadWrite] };
        self.is_management || holds(closest(&self.rules.volumes, volume), any_of)
    }

    /// Tells whether the caller may list CSI plugins, which is less than reading them.
    pub fn lists_plugins(&self) -> bool {
        self.allows_area(Area::Plugin, Access::Read)
            || self.rules.areas.get(&Area::Plugin) == Some(&Level::List)
    }

    /// Tells whether the caller has this access to an area outside namespaces, such as nodes.
    pub fn allows_area(&self, area: Area, access: Access) -> bool {
        self.is_management
            || matches!(
                (self.rules.areas.get(&area), access),
                (Some(Level::Write), _) | (Some(Level::Read), Access::Read)
            )
    }
}

#[cfg(test)]
mod tests {
    use super::VariableAccess::*;
    use super::*;
    use crate::JobId;

    fn with_paths(paths: &[(&str, VariableAccess)]) -> Grants {
        let paths = paths.iter().map(|(path, access)| (path.to_string(), [*access].into()));
        let variables = [("*".to_owned(), paths.collect())].into();
        Grants { rules: Rules { variables, ..Rules::default() }, ..Grants::default() }
    }

    #[test]
    fn the_closest_path_decides_and_writing_lists_but_does_not_read() {
        let grants = with_paths(&[("app/*", Read), ("app/root/*", Deny), ("inbox/*", Write)]);
        let may = |path| {
            [List, Read, Write]
                .map(|access| grants.allows_variable(&Namespace::default(), path, access))
        };
        assert_eq!(may("app/db"), [true, true, false]);
        assert_eq!(may("app/root/key"), [false; 3]);
        assert_eq!(may("inbox/a"), [true, false, true]);
        assert_eq!(may("other"), [false; 3]);
    }

    #[test]
    fn a_task_reads_its_own_four_paths_in_its_own_namespace() {
        let job = JobKey::new(Namespace::default(), JobId::new("web"));
        let (group, task) = (GroupName::new("g"), TaskName::new("t"));
        let holder = Holder::Task(Workload { job, group, task, alloc: AllocId::MIN });
        let grants = Grants { holder, ..Grants::default() };
        let reads = |space, path| grants.allows_variable(&Namespace::new(space), path, Read);
        for path in ["nomad/jobs", "nomad/jobs/web", "nomad/jobs/web/g", "nomad/jobs/web/g/t"] {
            assert!(reads("default", path) && !reads("other", path), "{path}");
            assert!(!grants.allows_variable(&Namespace::default(), path, Write));
        }
        for path in ["nomad", "nomad/jobs/web-2", "nomad/jobs/web/h", "nomad/jobs/web/g/t/x"] {
            assert!(!reads("default", path), "{path}");
        }
    }

    #[test]
    fn the_notes_on_imports_are_nobodys_variables() {
        let path = format!("{}acl/token/1", VariableKey::IMPORT_NOTES);
        assert!(!Grants::everything().allows_variable(&Namespace::default(), &path, List));
    }

    #[test]
    fn no_level_lets_a_caller_run_a_plugin_or_choose_a_path_of_a_node() {
        use Capability::*;
        let asked = [CsiReadVolume, CsiWriteVolume, CsiRegisterPlugin];
        let asked =
            [&asked[..], &[HostVolumeCreate, HostVolumeRegister, HostVolumeDelete]].concat();
        let opened = |granted: Vec<Capability>| {
            let granted = granted.into_iter().collect();
            Vec::from_iter(asked.iter().copied().filter(|it| opens(Some(&granted), *it)))
        };
        assert_eq!(opened(Capability::of_level(Level::Read).unwrap()), [CsiReadVolume]);
        let write = opened(Capability::of_level(Level::Write).unwrap());
        assert_eq!(write, [CsiReadVolume, CsiWriteVolume, HostVolumeCreate, HostVolumeDelete]);
        assert_eq!(opened(vec![HostVolumeWrite]), asked[3..]);
        assert_eq!(opened(vec![HostVolumeWrite, Deny]), []);
    }

    #[test]
    fn deny_beats_what_another_policy_grants() {
        let policy = |level| Rules {
            namespaces: [("a".into(), Capability::of_level(level).unwrap().into_iter().collect())]
                .into(),
            areas: [(Area::Node, level)].into(),
            ..Rules::default()
        };
        let mut grants = Grants { rules: policy(Level::Write), ..Grants::default() };
        let may = |grants: &Grants| {
            let reads_job = grants.allows(&Namespace::new("a"), Capability::ReadJob);
            (reads_job, grants.allows_area(Area::Node, Access::Read))
        };
        assert_eq!(may(&grants), (true, true));
        grants.rules.add(&policy(Level::Deny));
        assert_eq!(may(&grants), (false, false));
    }
}
