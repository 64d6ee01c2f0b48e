//! Applies one command: hands it to its subject, and then settles what follows from its writes.
//!
//! Invariant: a refused command changes nothing, whatever it wrote before it was refused.

use std::sync::Arc;

use crate::txn::{RolledBack, Txn};
use crate::{Applied, Change, Command, Entry, Receipt, State};

impl State {
    /// Applies the next entry of the log. Every server gets the same result.
    pub fn apply(&mut self, entry: Entry) -> Applied {
        let mut txn = Txn::begin(self, entry.time, entry.seed);
        let result = txn.run(entry.command);
        txn.finish(result)
    }
}

impl Txn<'_> {
    /// An arm that can be refused compiles only inside `atomically`.
    fn run(&mut self, command: Command) -> Result<(), RolledBack> {
        match command {
            Command::Lead { scheduler, tracked_versions } => self.lead(scheduler, tracked_versions),
            Command::RaiseFeatureLevel(level) => self.raise_feature_level(level),
            Command::Tick => self.fire_timers(),
            Command::RegisterJob(registration) => {
                self.atomically(|txn| txn.register_job(registration))?
            }
            Command::StopJob { job, purge, no_shutdown_delay, eval_priority } => {
                self.atomically(|txn| txn.stop_job(&job, purge, no_shutdown_delay, eval_priority))?
            }
            Command::EvaluateJob { job, force_reschedule } => {
                self.atomically(|txn| txn.evaluate_job(&job, force_reschedule))?
            }
            Command::RevertJob { job, to, from } => {
                self.atomically(|txn| txn.revert_job(&job, to, from))?
            }
            Command::EditVersion { job, edit } => {
                self.atomically(|txn| txn.edit_version(&job, edit))?
            }
            Command::ScaleJob { job, order } => {
                self.atomically(|txn| txn.scale_job(&job, order))?
            }
            Command::Dispatch(dispatch) => self.atomically(|txn| txn.dispatch(dispatch))?,
            Command::LaunchOnTime { job, job_index, time } => {
                self.launch_on_time(&job, job_index, time)
            }
            Command::LaunchNow(job) => self.atomically(|txn| txn.launch_now(&job))?,
            Command::ApplyPlans(plans) => plans.into_iter().for_each(|plan| self.apply_plan(plan)),
            Command::ReportAllocs { node, reports } => {
                self.for_many(reports, |txn, (id, report)| txn.take_report(node, id, report))
            }
            Command::StopAlloc { alloc, no_shutdown_delay } => {
                self.atomically(|txn| txn.stop_alloc_on_request(alloc, no_shutdown_delay))?
            }
            Command::DeleteInstance(key) => self.atomically(|txn| txn.delete_instance(&key))?,
            Command::ControlDeployment { deployment, action } => {
                self.atomically(|txn| txn.control_deployment(deployment, action))?
            }
            Command::RegisterNode { info, secret } => {
                self.atomically(|txn| txn.register_node(info, secret))?
            }
            Command::MarkNodesDown(nodes) => self.for_many(nodes, Self::mark_down),
            Command::SetSilence { node, is_silent } => self.set_silence(node, is_silent),
            Command::ListServers(servers) => self.list_servers(servers),
            Command::SetEligibility { node, eligibility } => {
                self.atomically(|txn| txn.set_eligibility(node, eligibility))?
            }
            Command::Drain { node, order } => {
                self.atomically(|txn| txn.order_drain(node, order))?
            }
            Command::EvaluateNode(node) => self.atomically(|txn| txn.evaluate_node(node))?,
            Command::PurgeNode(node) => self.atomically(|txn| txn.purge_node(node))?,
            Command::SetScheduler { config, check_index } => {
                self.atomically(|txn| txn.set_scheduler(config, check_index))?
            }
            Command::PutPool(pool) => self.atomically(|txn| txn.put_pool(pool))?,
            Command::DeletePool(name) => self.atomically(|txn| txn.delete_pool(name))?,
            Command::EditVariable { key, check_index, edit } => {
                self.atomically(|txn| txn.edit_variable(key, check_index, edit))?
            }
            Command::EditRootKey { id, edit } => {
                self.atomically(|txn| txn.edit_root_key(id, edit))?
            }
            Command::Access(edit) => self.atomically(|txn| txn.edit_access(edit))?,
            Command::Admission(edit) => self.atomically(|txn| txn.edit_admission(edit))?,
            Command::Storage(edit) => self.atomically(|txn| txn.edit_storage(edit))?,
            Command::PutIntention { intention, replace } => {
                self.atomically(|txn| txn.put_intention(intention, replace))?
            }
            Command::DeleteIntention { source, destination } => {
                self.atomically(|txn| txn.delete_intention(source, destination))?
            }
            Command::DeleteEvals(evals) => self.atomically(|txn| txn.delete_evals(evals))?,
            Command::Collect { jobs, nodes, cutoffs } => self.collect(&jobs, &nodes, cutoffs),
        }
        Ok(())
    }

    fn finish(mut self, result: Result<(), RolledBack>) -> Applied {
        while let Some(alloc) = self.touched_disks.pop_first() {
            self.settle_disk(alloc);
        }
        while let Some((volume, node)) = self.touched_volumes.pop_first() {
            self.settle_volume(&volume, node);
        }
        while let Some(node) = self.emptier_nodes.pop_first() {
            self.advance_drain(node);
        }
        while let Some(job) = self.touched_jobs.pop_first() {
            self.refresh_job_status(&job);
        }
        if !self.changes.is_empty() {
            let header = &mut self.state.header;
            header.commits += 1;
            if self.changes.iter().any(Change::is_removal) {
                header.removal_index = self.index;
            }
            let tables = self.changes.iter().map(|change| (change.table(), self.index));
            Arc::make_mut(&mut header.table_indexes).extend(tables);
        }
        let receipt = Receipt { index: self.state.index(), ..self.receipt };
        let outcome = result.map(|()| receipt).map_err(RolledBack::into_refusal);
        Applied { changes: self.changes, outcome }
    }
}

#[cfg(test)]
mod tests {
    use waggon_model::job::Job;
    use waggon_model::mesh::{Intention, ServiceName};
    use waggon_model::{
        DEFAULT_POOL, JobId, Namespace, NodeId, NodeInfo, SchedulerConfig, Secret, Timestamp,
    };

    use super::*;
    use crate::invariants::assert_sound;
    use crate::{
        ADDRESS_LEVEL, FIRST_LEVEL, LevelNotReached, Record, Refusal, Registration, Table,
    };

    fn apply(state: &mut State, command: Command) -> Applied {
        let applied = state.apply(Entry { time: Timestamp::default(), seed: [1, 2], command });
        assert_sound(state);
        applied
    }

    fn founded() -> State {
        let mut state = State::default();
        let lead = Command::Lead { scheduler: SchedulerConfig::default(), tracked_versions: 1 };
        assert_eq!(state.check_level(&lead), Ok(()));
        apply(&mut state, lead);
        state
    }

    #[test]
    fn a_command_that_is_refused_after_it_wrote_changes_nothing() {
        let mut state = founded();
        let before = state.clone();
        let job = Job { id: JobId::new("web"), node_pool: DEFAULT_POOL.into(), ..Job::default() };
        let mut txn = Txn::begin(&mut state, Timestamp::default(), [1, 2]);
        let result = txn.atomically(|txn| {
            txn.register_node(Arc::new(NodeInfo::bare(NodeId::MIN, "one")), Secret::new("s"))?;
            txn.register_job(Registration::of(Arc::new(job)))?;
            txn.raise_feature_level(ADDRESS_LEVEL);
            assert_eq!(txn.state.jobs().count(), 1);
            Err(Refusal::Draining)
        });
        let applied = txn.finish(result);
        assert_eq!(applied.outcome, Err(Refusal::Draining));
        assert!(applied.changes.is_empty());
        assert!(state == before);
    }

    #[test]
    fn a_command_above_the_level_may_not_be_proposed_and_is_still_replayed() {
        let mut state = founded();
        let command = Command::ListServers(Vec::new());
        let refusal = LevelNotReached { needed: ADDRESS_LEVEL, reached: FIRST_LEVEL };
        assert_eq!(state.check_level(&command), Err(refusal));
        assert!(apply(&mut state, command.clone()).outcome.is_ok());
        apply(&mut state, Command::RaiseFeatureLevel(ADDRESS_LEVEL));
        assert_eq!(state.check_level(&command), Ok(()));
    }

    #[test]
    fn intentions_are_saved_in_the_header_and_move_only_the_index_of_the_settings() {
        let mut state = founded();
        let name = |text| ServiceName::parse(text, &Namespace::default());
        for (source, destination) in [("a", "z"), ("b", "y"), ("c", "y")] {
            let (source, destination) = (name(source), name(destination));
            let intention = Intention { source, destination, ..Intention::default() };
            apply(&mut state, Command::PutIntention { intention, replace: false });
        }
        apply(&mut state, Command::DeleteIntention { source: name("c"), destination: name("y") });
        let sources: Vec<_> = state.intentions().map(|row| row.source.name.as_str()).collect();
        assert_eq!(sources, ["b", "a"]);
        assert_eq!(state.table_index(Table::Settings), state.index());
        assert_eq!(state.index_of_row(None), 1);
        assert!(
            state.records().all(|record| matches!(record, Record::Header(_) | Record::Pool(_)))
        );
    }
}
