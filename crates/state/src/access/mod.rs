//! Namespaces, quotas and the records of access control, and what follows from them for a caller.
//!
//! A token is found by the digest of its secret, so the time of a lookup tells nothing of a secret.

use std::sync::{Arc, LazyLock};

use serde::{Deserialize, Serialize};
use smol_str::SmolStr;
use waggon_model::acl::*;
use waggon_model::job::Job;
use waggon_model::{
    Allowance, Capacity, JobId, JobKey, JobStatus, Namespace, NamespaceSpec, Quota, Secret,
};

use crate::txn::Txn;
use crate::{Refusal, State};

/// It exists without a record, until somebody changes it.
static DEFAULT_NAMESPACE: LazyLock<NamespaceSpec> = LazyLock::new(|| NamespaceSpec {
    description: "Default shared namespace".into(),
    create_index: 1,
    modify_index: 1,
    ..NamespaceSpec::default()
});

/// A change to one record of access control, such as a token, a policy or a namespace.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum AccessEdit {
    Create(AccessRecord),
    /// An update is refused if the record is gone, so that it cannot undo a revocation.
    Update(AccessRecord),
    /// Creates or updates.
    Put(AccessRecord),
    Delete(AccessKey),
    /// `reset` is what the operator has written to allow another bootstrap.
    Bootstrap {
        token: Box<Token>,
        reset: Option<u64>,
    },
    /// Follows the authoritative region, or drops expired tokens. Nothing is checked, but a
    /// namespace that is still in use here stays.
    Sync {
        put: Vec<AccessRecord>,
        delete: Vec<AccessKey>,
    },
    /// Stores secrets under a newer root key. Each belongs to the token that has its digest.
    Reseal(Vec<SealedSecret>),
}

impl State {
    /// Lists every record of access control.
    pub fn access_records(&self) -> impl Iterator<Item = &Arc<AccessRecord>> {
        self.access.values()
    }

    /// Finds a record of access control by its key.
    pub fn access_record(&self, key: &AccessKey) -> Option<&Arc<AccessRecord>> {
        self.access.get(key)
    }

    /// Finds a record of type `T` by its name, or by its ID if it has one.
    pub fn recorded<T: Recorded>(&self, key: &str) -> Option<&T> {
        T::within(self.access.get(&(T::KIND, key.into()))?)
    }

    /// Lists the records of type `T` whose key starts with `prefix`.
    pub fn all_recorded<'a, T: Recorded>(&'a self, prefix: &'a str) -> impl Iterator<Item = &'a T> {
        let from = self.access.range((T::KIND, SmolStr::new(prefix))..);
        from.map_while(move |((_, key), record)| {
            T::within(record).filter(|_| key.starts_with(prefix))
        })
    }

    /// Finds a namespace. The default one exists even with no record.
    pub fn namespace(&self, name: &Namespace) -> Option<&NamespaceSpec> {
        self.recorded(name.as_str())
            .or((*name == DEFAULT_NAMESPACE.name).then(|| &*DEFAULT_NAMESPACE))
    }

    /// The index at which the namespace was made. What is older belongs to an earlier one with its name.
    pub fn namespace_start(&self, name: &Namespace) -> u64 {
        let spec = self.namespace(name).filter(|spec| spec.name != DEFAULT_NAMESPACE.name);
        spec.map_or(0, |spec| spec.create_index)
    }

    /// The jobs of a namespace that have allocations, evaluations or deployments, purged ones too.
    pub fn jobs_with_work_in(&self, name: &Namespace) -> Vec<JobKey> {
        let from = self.indexes.work.range(JobKey::new(name.clone(), JobId::default())..);
        from.map(|(key, _)| key).take_while(|key| key.namespace == *name).cloned().collect()
    }

    /// Lists the namespaces by name, with the default one.
    pub fn namespaces(&self) -> Vec<&NamespaceSpec> {
        let mut all: Vec<&NamespaceSpec> = self.all_recorded("").collect();
        if let Err(place) = all.binary_search_by(|spec| spec.name.cmp(&DEFAULT_NAMESPACE.name)) {
            all.insert(place, &DEFAULT_NAMESPACE);
        }
        all
    }

    /// Finds a role by its name.
    pub fn role_named(&self, name: &str) -> Option<&Role> {
        self.all_recorded::<Role>("").find(|role| role.name == name)
    }

    /// A region that copies its tokens from another is never bootstrapped itself.
    pub fn has_had_tokens(&self) -> bool {
        self.header.bootstrap_index.is_some() || self.all_recorded::<Token>("").next().is_some()
    }

    /// It may have expired.
    pub fn token_with(&self, secret: &Secret) -> Option<&Token> {
        self.token_with_digest(secret.digest())
    }

    fn token_with_digest(&self, digest: [u8; 32]) -> Option<&Token> {
        self.recorded(self.indexes.tokens_by_secret.get(&digest)?)
    }

    /// The names of a token's policies, with those of its roles. They need not exist.
    pub fn policies_of<'a>(&'a self, token: &'a Token) -> impl Iterator<Item = &'a SmolStr> {
        let roles = token.roles.iter().filter_map(|link| self.recorded::<Role>(&link.id));
        token.policies.iter().chain(roles.flat_map(|role| &role.policies).map(|link| &link.name))
    }

    /// Lists the policies that are bound to the workload.
    pub fn policies_for(&self, workload: &Workload) -> Vec<&Policy> {
        let namespace = SmolStr::new(workload.job.namespace.as_str());
        let of_job = |job: &str| {
            let (namespace, job) = (namespace.clone(), SmolStr::new(job));
            let first = (namespace.clone(), job.clone(), SmolStr::default());
            let from = self.indexes.workload_policies.range(first..);
            from.take_while(move |entry| entry.0 == namespace && entry.1 == job)
        };
        let is_any_or = |pattern: &str, name: &str| pattern.is_empty() || pattern == name;
        let holds = |policy: &&Policy| {
            policy.written.workloads.as_ref().is_some_and(|workloads| {
                is_any_or(&workloads.group, workload.group.as_str())
                    && is_any_or(&workloads.task, workload.task.as_str())
            })
        };
        let named = of_job("").chain(of_job(workload.job.id.as_str()));
        named.filter_map(|(.., name)| self.recorded(name)).filter(holds).collect()
    }

    /// Returns what a caller with no token may do.
    pub fn anonymous_grants(&self) -> Grants {
        grants(Holder::Anonymous, self.recorded(ANONYMOUS))
    }

    /// Returns what the token's holder may do.
    pub fn grants_of_token(&self, token: &Token) -> Grants {
        let (name, expires) = (token.name.clone(), token.expiration_time);
        let holder = token.accessor.map(|accessor| Holder::Token { accessor, name, expires });
        let policies = self.policies_of(token).filter_map(|name| self.recorded(name));
        let is_management = token.kind == TokenType::Management;
        Grants { is_management, ..grants(holder.unwrap_or_default(), policies) }
    }

    /// Returns what a task may do with its workload identity.
    pub fn grants_of_task(&self, workload: Workload) -> Grants {
        let policies = self.policies_for(&workload);
        grants(Holder::Task(workload), policies)
    }

    /// What the live allocations of all namespaces under this quota hold.
    pub fn quota_usage(&self, quota: &str) -> Capacity {
        let is_under = |name| self.namespace(name).is_some_and(|spec| spec.quota == quota);
        self.indexes
            .namespace_usage
            .iter()
            .filter(|(name, _)| is_under(name))
            .map(|(_, held)| *held)
            .sum()
    }

    /// Whether the namespace names a quota.
    pub fn has_quota(&self, namespace: &Namespace) -> bool {
        self.namespace(namespace).is_some_and(|spec| !spec.quota.is_empty())
    }

    /// Returns the limit and the use of the job's quota, or `None` if no quota limits the job.
    pub fn allowance(&self, job: &JobKey) -> Option<Allowance> {
        let name = &self.namespace(&job.namespace).filter(|spec| !spec.quota.is_empty())?.quota;
        let limit = self.recorded::<Quota>(name)?.limit_in(&self.current_job(job)?.1.region)?;
        Some(Allowance { limit, used: self.quota_usage(name) })
    }

    pub(crate) fn check_namespace(&self, job: &Job) -> Result<(), Refusal> {
        let name = || job.namespace.as_str().into();
        let spec =
            self.namespace(&job.namespace).ok_or_else(|| Refusal::NoSuchNamespace(name()))?;
        spec.forbids(job).map_or(Ok(()), |what| Err(Refusal::Forbidden { what, namespace: name() }))
    }

    fn check_references(&self, record: &AccessRecord) -> Result<(), Refusal> {
        let exists = |kind, name: &SmolStr| match self.access_record(&(kind, name.clone())) {
            Some(_) => Ok(()),
            None => Err(Refusal::Dangling(kind.noun(), name.clone())),
        };
        match record {
            AccessRecord::Namespace(spec) if !spec.quota.is_empty() => {
                exists(AccessKind::Quota, &spec.quota)
            }
            AccessRecord::Role(role)
                if self.role_named(&role.name).is_some_and(|x| x.id != role.id) =>
            {
                Err(Refusal::Taken(AccessKind::Role.noun(), role.name.clone()))
            }
            AccessRecord::Role(role) => {
                role.policies.iter().try_for_each(|link| exists(AccessKind::Policy, &link.name))
            }
            AccessRecord::Token(token) => {
                let twin = token.secret_digest().and_then(|digest| self.token_with_digest(digest));
                if twin.is_some_and(|twin| twin.accessor != token.accessor) {
                    return Err(Refusal::Taken("a token with", "that secret".into()));
                }
                token.roles.iter().try_for_each(|link| exists(AccessKind::Role, &link.id))
            }
            AccessRecord::AuthMethod(it) if it.default => {
                match self.all_recorded::<AuthMethod>("").find(|x| x.default && x.name != it.name) {
                    Some(other) => Err(Refusal::Taken("default auth method", other.name.clone())),
                    None => Ok(()),
                }
            }
            AccessRecord::BindingRule(rule) => exists(AccessKind::AuthMethod, &rule.auth_method),
            _ => Ok(()),
        }
    }

    fn check_unused(&self, (kind, name): &AccessKey) -> Result<(), Refusal> {
        let user = match kind {
            AccessKind::Namespace if name == DEFAULT_NAMESPACE.name.as_str() => {
                Some("it is built in".into())
            }
            AccessKind::Namespace => {
                let namespace = Namespace::new(name);
                let mut jobs = self.jobs_starting_with(&namespace, "");
                let alive = jobs.find(|job| job.status != JobStatus::Dead);
                let variable = || self.variables_starting_with(&namespace, "").next();
                (alive.map(|job| format!("it has non-terminal jobs, such as {:?}", job.key.id)))
                    .or_else(|| {
                        variable().map(|variable| {
                            format!("it has variables, such as {:?}", variable.key.path)
                        })
                    })
                    .or_else(|| {
                        let volume = self.any_volume_in(&namespace)?;
                        Some(format!("it has volumes, such as {volume:?}"))
                    })
            }
            AccessKind::Quota => {
                let spec = self.all_recorded::<NamespaceSpec>("").find(|spec| spec.quota == *name);
                spec.map(|spec| format!("namespace {:?} uses it", spec.name))
            }
            _ => None,
        };
        user.map_or(Ok(()), |why| {
            Err(Refusal::InUse { noun: kind.noun(), name: name.clone(), why })
        })
    }
}

fn grants<'a>(holder: Holder, policies: impl IntoIterator<Item = &'a Policy>) -> Grants {
    let mut rules = Rules::default();
    policies.into_iter().for_each(|policy| rules.add(&policy.rules));
    Grants { holder, rules, ..Grants::default() }
}

impl Txn<'_> {
    pub(crate) fn edit_access(&mut self, edit: AccessEdit) -> Result<(), Refusal> {
        let exists = |record: &AccessRecord| self.state.access_record(&record.key()).is_some();
        match edit {
            AccessEdit::Create(record) if exists(&record) => {
                let (kind, name) = record.key();
                return Err(Refusal::Taken(kind.noun(), name));
            }
            AccessEdit::Update(record) if !exists(&record) => {
                return Err(Refusal::NotFound(record.key().0.noun()));
            }
            AccessEdit::Create(record) | AccessEdit::Update(record) | AccessEdit::Put(record) => {
                self.state.check_references(&record)?;
                self.put_access(record);
            }
            AccessEdit::Delete(key) => {
                self.state.check_unused(&key)?;
                self.state.access_record(&key).ok_or(Refusal::NotFound(key.0.noun()))?;
                self.delete_access(&key);
            }
            AccessEdit::Bootstrap { token, reset } => {
                if let Some(done) =
                    self.state.header.bootstrap_index.filter(|index| reset != Some(*index))
                {
                    return Err(Refusal::Bootstrapped(done));
                }
                let same_secret =
                    token.secret_digest().and_then(|digest| self.state.token_with_digest(digest));
                if let Some(older) = same_secret.cloned() {
                    self.delete_access(&AccessRecord::from(older).key());
                }
                self.state.header.bootstrap_index = Some(self.index);
                self.put_access(AccessRecord::Token(token));
            }
            AccessEdit::Sync { put, delete } => {
                for key in delete.iter().rev() {
                    if key.0 != AccessKind::Namespace || self.state.check_unused(key).is_ok() {
                        self.delete_access(key);
                    }
                }
                put.into_iter().for_each(|record| self.put_access(record));
            }
            AccessEdit::Reseal(secrets) => {
                let methods = Vec::from_iter(self.state.all_recorded::<AuthMethod>("").cloned());
                let methods = Vec::from_iter(methods.into_iter().map(AccessRecord::from));
                for sealed in secrets {
                    let token = self.state.token_with_digest(sealed.digest).cloned();
                    let methods =
                        methods.iter().filter(|it| it.secret_digest() == Some(sealed.digest));
                    // No caller sees a difference, so each record keeps its indexes.
                    for record in methods.cloned().chain(token.map(AccessRecord::from)) {
                        self.put(&Arc::new(record.with_secret(None, Some(sealed.clone()))));
                    }
                }
            }
        }
        Ok(())
    }

    fn put_access(&mut self, record: AccessRecord) {
        let key = record.key();
        let created = self.state.access_record(&key).map_or(self.index, |old| old.indexes().0);
        self.put(&Arc::new(record.with_indexes((created, self.index))));
    }

    /// What would come back to life under a later record of the same name goes with it.
    fn delete_access(&mut self, key: &AccessKey) {
        self.remove::<AccessRecord>(key);
        match key {
            (AccessKind::AuthMethod, name) => {
                let rules = self.state.all_recorded::<BindingRule>("");
                let own =
                    rules.filter(|rule| rule.auth_method == *name).map(|rule| rule.id.clone());
                for id in own.collect::<Vec<_>>() {
                    self.delete_access(&(AccessKind::BindingRule, id));
                }
            }
            (AccessKind::Namespace, name) => {
                let namespace = Namespace::new(name);
                let dead =
                    self.state.jobs_starting_with(&namespace, "").map(|record| record.key.clone());
                for job in dead.collect::<Vec<_>>() {
                    // No evaluation follows, which would let go of its disks.
                    let allocs = Vec::from_iter(self.state.allocs_of(&job).map(|alloc| alloc.id));
                    allocs.into_iter().for_each(|id| self.claim_place(id, None));
                    self.remove_job(&job);
                }
            }
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests;
