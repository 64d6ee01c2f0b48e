//! Variables, their locks, and the names of the root keys that seal them.
//!
//! Invariant: a root key stays while any variable is sealed under it.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use waggon_model::acl::AccessRecord;
use waggon_model::{
    Lock, LockTerms, Namespace, RootKey, RootKeyId, Sealed, Secret, Variable, VariableKey,
};

use crate::txn::Txn;
use crate::{Refusal, State};

/// A change to one variable or its lock.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum VariableEdit {
    /// A locked variable takes a write only with its lock's id.
    Put {
        items: Sealed,
        lock: Option<Secret>,
    },
    Delete,
    /// Takes the lock. Without `replace`, a variable that exists keeps its items.
    Acquire {
        id: Secret,
        terms: LockTerms,
        items: Sealed,
        replace: bool,
    },
    Renew(Secret),
    Release(Secret),
    /// The same items under another root key. Readers see no change.
    Reseal(Sealed),
}

/// A change to one root key.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RootKeyEdit {
    /// Makes the key the active one. With `rekey`, all that older keys sealed is to be sealed
    /// again.
    Activate {
        rekey: bool,
    },
    EndRekeying,
    Remove,
}

impl State {
    /// Finds a variable by its namespace and path.
    pub fn variable(&self, key: &VariableKey) -> Option<&Arc<Variable>> {
        self.variables.get(key)
    }

    /// Lists the variables by namespace, then by path.
    pub fn variables(&self) -> impl Iterator<Item = &Arc<Variable>> {
        self.variables.values()
    }

    /// Lists the namespace's variables whose path starts with `prefix`.
    pub fn variables_starting_with<'a>(
        &'a self,
        namespace: &'a Namespace,
        prefix: &'a str,
    ) -> impl Iterator<Item = &'a Arc<Variable>> {
        let from = self.variables.range(VariableKey::new(namespace.clone(), prefix)..);
        from.map(|(_, variable)| variable).take_while(move |variable| {
            variable.key.namespace == *namespace && variable.key.path.starts_with(prefix)
        })
    }

    /// Lists the records of the root keys, which hold no key material.
    pub fn root_keys(&self) -> impl Iterator<Item = &Arc<RootKey>> {
        self.root_keys.values()
    }

    /// Returns the root key that seals and signs now.
    pub fn active_root_key(&self) -> Option<&Arc<RootKey>> {
        self.root_keys().find(|key| key.retired.is_none())
    }
}

impl Txn<'_> {
    /// A check index of 0 asks that the variable is absent.
    pub(crate) fn edit_variable(
        &mut self,
        key: VariableKey,
        check_index: Option<u64>,
        edit: VariableEdit,
    ) -> Result<(), Refusal> {
        let old = self.state.variable(&key).cloned();
        let index = old.as_ref().map_or(0, |old| old.modify_index);
        let is_gone_already = old.is_none() && matches!(edit, VariableEdit::Delete);
        if check_index.is_some_and(|expected| expected != index) && !is_gone_already {
            return Err(Refusal::VariableMoved(index));
        }
        let lock = old.as_ref().and_then(|old| old.lock.clone());
        let held_by =
            |id: Option<&Secret>| lock.clone().filter(|lock| lock.is_held_by(id, self.now));
        let present = || old.as_deref().cloned().ok_or(Refusal::NotFound("variable"));
        let new = match edit {
            VariableEdit::Put { lock: id, .. }
                if lock.is_some() && held_by(id.as_ref()).is_none() =>
            {
                return Err(Refusal::VariableLocked);
            }
            VariableEdit::Delete | VariableEdit::Acquire { .. } if lock.is_some() => {
                return Err(Refusal::VariableLocked);
            }
            VariableEdit::Put { items, .. } => Some(self.written(key.clone(), items, lock)?),
            VariableEdit::Delete => None,
            VariableEdit::Acquire { id, terms, items, replace } => {
                let items = old
                    .as_ref()
                    .filter(|_| !replace)
                    .map_or(items, |variable| variable.items.clone());
                Some(self.written(
                    key.clone(),
                    items,
                    Some(Lock { id, terms, renewed: self.now }),
                )?)
            }
            VariableEdit::Renew(id) => {
                let variable = present()?;
                let lock = held_by(Some(&id)).ok_or(Refusal::LockNotHeld)?;
                Some(Variable { lock: Some(Lock { renewed: self.now, ..lock }), ..variable })
            }
            VariableEdit::Release(id) => {
                let variable = present()?;
                lock.filter(|lock| lock.id == id).ok_or(Refusal::LockNotHeld)?;
                Some(self.written(key.clone(), variable.items, None)?)
            }
            VariableEdit::Reseal(items) => {
                self.check_root_key(&items)?;
                Some(Variable { items, ..present()? })
            }
        };
        self.put_variable(&key, new);
        Ok(())
    }

    pub(crate) fn free_lock(&mut self, key: &VariableKey) {
        let (modify_index, modify_time) = (self.index, self.now);
        let old = self.state.variable(key).map(|old| Variable::clone(old));
        self.put_variable(
            key,
            old.map(|variable| Variable { lock: None, modify_index, modify_time, ..variable }),
        );
    }

    fn check_root_key(&self, items: &Sealed) -> Result<(), Refusal> {
        let is_known = self.state.root_keys.contains_key(&items.root_key);
        is_known.then_some(()).ok_or(Refusal::NotFound("root key"))
    }

    fn written(
        &self,
        key: VariableKey,
        items: Sealed,
        lock: Option<Lock>,
    ) -> Result<Variable, Refusal> {
        self.check_root_key(&items)?;
        let namespace = self.state.namespace(&key.namespace);
        namespace.ok_or_else(|| Refusal::NoSuchNamespace(key.namespace.as_str().into()))?;
        let (modify_index, modify_time) = (self.index, self.now);
        let old = self.state.variable(&key);
        let (create_index, create_time) =
            old.map_or((modify_index, modify_time), |old| (old.create_index, old.create_time));
        Ok(Variable { key, items, lock, create_index, modify_index, create_time, modify_time })
    }

    fn put_variable(&mut self, key: &VariableKey, new: Option<Variable>) {
        let new = new.map(Arc::new);
        match &new {
            Some(new) => self.put(new),
            None => self.remove::<Variable>(key),
        };
        self.receipt.variable = new;
    }

    pub(crate) fn edit_root_key(
        &mut self,
        id: RootKeyId,
        edit: RootKeyEdit,
    ) -> Result<(), Refusal> {
        let old = self.state.root_keys.get(&id).cloned().ok_or(Refusal::NotFound("root key"));
        match edit {
            RootKeyEdit::Activate { rekey } => {
                for old in self.state.root_keys.clone().values() {
                    let (retired, rekeying) =
                        (old.retired.or(Some(self.now)), old.rekeying || rekey);
                    if (retired, rekeying) != (old.retired, old.rekeying) {
                        self.put_root_key(RootKey { retired, rekeying, ..**old });
                    }
                }
                let (create_time, create_index) = (self.now, self.index);
                let (retired, rekeying, modify_index) = (None, false, self.index);
                let key =
                    RootKey { id, create_time, retired, rekeying, create_index, modify_index };
                self.put_root_key(key);
            }
            RootKeyEdit::EndRekeying => self.put_root_key(RootKey { rekeying: false, ..*old? }),
            RootKeyEdit::Remove => {
                let old = old?;
                let sealed =
                    self.state.variables().filter(|variable| variable.items.root_key == id).count();
                let seals = |record: &Arc<AccessRecord>| {
                    record.secret().1.is_some_and(|sealed| sealed.text.root_key == id)
                };
                let seals_volume = (self.state.csi_volumes(None))
                    .any(|it| it.secrets.as_ref().is_some_and(|sealed| sealed.root_key == id));
                match (old.retired, sealed) {
                    (None, _) => return Err(Refusal::RootKeyActive),
                    (_, 0) if seals_volume || self.state.access_records().any(seals) => {
                        return Err(Refusal::RootKeySealsTokens);
                    }
                    (_, 1..) => return Err(Refusal::RootKeyInUse(sealed)),
                    (Some(_), 0) => drop(self.remove::<RootKey>(&id)),
                }
            }
        }
        Ok(())
    }

    fn put_root_key(&mut self, key: RootKey) {
        self.put(&Arc::new(RootKey { modify_index: self.index, ..key }));
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use waggon_model::{SchedulerConfig, Timestamp};

    use super::VariableEdit::*;
    use super::*;
    use crate::{Command, Entry, Outcome};

    struct World(State);

    fn key() -> VariableKey {
        VariableKey::new(Namespace::default(), "a")
    }

    fn sealed(root_key: u128) -> Sealed {
        Sealed { root_key: RootKeyId::from_u128(root_key), bytes: "x".into() }
    }

    fn acquire(id: &str) -> VariableEdit {
        let terms = LockTerms { ttl: Duration::from_secs(10), delay: Duration::from_secs(5) };
        Acquire { id: Secret::new(id), terms, items: sealed(1), replace: false }
    }

    impl World {
        fn new() -> Self {
            let mut world = Self(State::default());
            let lead = Command::Lead { scheduler: SchedulerConfig::default(), tracked_versions: 1 };
            world.run(0, lead).unwrap();
            world.root_key(1, RootKeyEdit::Activate { rekey: false }).unwrap();
            world
        }

        fn run(&mut self, second: i64, command: Command) -> Outcome {
            let time = Timestamp::from_nanos(second * 1_000_000_000);
            let outcome = self.0.apply(Entry { time, seed: [1, 2], command }).outcome;
            crate::invariants::assert_sound(&self.0);
            outcome
        }

        fn root_key(&mut self, id: u128, edit: RootKeyEdit) -> Outcome {
            self.run(0, Command::EditRootKey { id: RootKeyId::from_u128(id), edit })
        }

        fn edit(&mut self, second: i64, check_index: Option<u64>, edit: VariableEdit) -> Outcome {
            self.run(second, Command::EditVariable { key: key(), check_index, edit })
        }
    }

    #[test]
    fn check_and_set_takes_only_the_current_index() {
        let (mut world, put) = (World::new(), || Put { items: sealed(1), lock: None });
        let first = world.edit(0, Some(0), put()).unwrap().index;
        assert_eq!(world.edit(0, Some(0), put()), Err(Refusal::VariableMoved(first)));
        let second = world.edit(0, Some(first), put()).unwrap().index;
        assert_eq!(world.edit(0, Some(first), Delete), Err(Refusal::VariableMoved(second)));
        world.edit(0, Some(second), Delete).unwrap();
        assert_eq!(world.edit(0, Some(second), put()), Err(Refusal::VariableMoved(0)));
    }

    #[test]
    fn a_lock_that_ran_out_is_free_only_after_its_delay() {
        let mut world = World::new();
        world.edit(0, None, acquire("one")).unwrap();
        let stranger = Put { items: sealed(1), lock: None };
        assert_eq!(world.edit(1, None, stranger), Err(Refusal::VariableLocked));
        assert_eq!(world.edit(1, None, Release(Secret::new("two"))), Err(Refusal::LockNotHeld));
        world.edit(9, None, Renew(Secret::new("one"))).unwrap();
        assert_eq!(world.edit(19, None, Renew(Secret::new("one"))), Err(Refusal::LockNotHeld));
        world.run(23, Command::Tick).unwrap();
        assert_eq!(world.edit(23, None, acquire("two")), Err(Refusal::VariableLocked));
        world.run(24, Command::Tick).unwrap();
        world.edit(24, None, acquire("two")).unwrap();
    }

    #[test]
    fn a_root_key_stays_while_it_seals_a_variable() {
        let mut world = World::new();
        let index = world.edit(0, None, Put { items: sealed(1), lock: None }).unwrap().index;
        assert_eq!(world.root_key(1, RootKeyEdit::Remove), Err(Refusal::RootKeyActive));
        world.root_key(2, RootKeyEdit::Activate { rekey: true }).unwrap();
        assert_eq!(world.root_key(1, RootKeyEdit::Remove), Err(Refusal::RootKeyInUse(1)));
        world.edit(0, Some(index), Reseal(sealed(2))).unwrap();
        assert_eq!(world.0.variable(&key()).unwrap().modify_index, index);
        world.root_key(1, RootKeyEdit::Remove).unwrap();
        let late = Put { items: sealed(1), lock: None };
        assert_eq!(world.edit(0, None, late), Err(Refusal::NotFound("root key")));
    }
}
