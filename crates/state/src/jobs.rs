//! Jobs: registering and stopping them, their versions, their status and their summaries.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use waggon_model::job::{Job, JobType};
use waggon_model::{
    Children, JobKey, JobRecord, JobStatus, JobSummary, JobVersion, RevisionId, Submission, Trigger,
};

use crate::tables::Revision;
use crate::txn::Txn;
use crate::{Change, Refusal, SUCCESSION_LEVEL, State};

/// A job to register, with the conditions of its submission.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Registration {
    pub job: Arc<Job>,
    #[serde(default)]
    pub stop: bool,
    #[serde(default)]
    pub submission: Option<Arc<Submission>>,
    /// The `JobModifyIndex` that the job must have; 0 if it must not exist.
    #[serde(default)]
    pub check_index: Option<u64>,
    /// Groups that exist keep their count.
    #[serde(default)]
    pub preserve_counts: bool,
    /// Tasks that exist keep their CPU and memory.
    #[serde(default)]
    pub preserve_resources: bool,
    /// The priority of the evaluation, if not the job's.
    #[serde(default)]
    pub eval_priority: Option<u32>,
}

impl Registration {
    /// Registers `job` to run, with no conditions and no source.
    pub fn of(job: Arc<Job>) -> Self {
        let (submission, check_index, eval_priority) = (None, None, None);
        Self {
            job,
            stop: false,
            submission,
            check_index,
            preserve_counts: false,
            preserve_resources: false,
            eval_priority,
        }
    }
}

fn keep_resources(old: &Job, new: &mut Job) {
    for group in &mut new.groups {
        let earlier = old.group(group.name.as_str()).into_iter().flat_map(|group| &group.tasks);
        for old in earlier {
            for task in group.tasks.iter_mut().filter(|task| task.name == old.name) {
                task.resources = old.resources.clone();
            }
        }
    }
}

impl State {
    pub(crate) fn check_job_index(
        &self,
        key: &JobKey,
        expected: Option<u64>,
    ) -> Result<(), Refusal> {
        match (expected, self.job(key).map(|record| record.current.index)) {
            (Some(0), Some(_)) => Err(Refusal::JobExists),
            (Some(expected @ 1..), None) => Err(Refusal::JobAbsent(expected)),
            (Some(expected), Some(actual)) if expected != actual => {
                Err(Refusal::JobMoved { expected, actual })
            }
            _ => Ok(()),
        }
    }

    fn status_of(&self, record: &JobRecord, job: &Job) -> JobStatus {
        if job.kind == JobType::System || job.is_launcher() {
            return if record.current.stop { JobStatus::Dead } else { JobStatus::Running };
        }
        match self.indexes.work.get(&record.key) {
            Some(work) if work.live_allocs > 0 => JobStatus::Running,
            Some(work) if !work.open_evals.is_empty() && !record.current.stop => JobStatus::Pending,
            _ => JobStatus::Dead,
        }
    }
}

impl Txn<'_> {
    pub(crate) fn register_job(&mut self, registration: Registration) -> Result<(), Refusal> {
        let Registration { mut job, stop, submission, .. } = registration;
        let key = job.key();
        self.state.check_job_index(&key, registration.check_index)?;
        self.state.check_namespace(&job)?;
        if self.state.pool(&job.node_pool).is_none() {
            return Err(Refusal::NoSuchPool(job.node_pool.as_str().into()));
        }
        let mut is_unchanged = false;
        if let Some((record, old)) = self.state.current_job(&key) {
            if old.kind != job.kind {
                return Err(Refusal::TypeChange { from: old.kind, to: job.kind });
            }
            if old.is_launcher() != job.is_launcher() {
                return Err(Refusal::LauncherChange);
            }
            if registration.preserve_counts {
                for group in &mut Arc::make_mut(&mut job).groups {
                    group.count =
                        old.group(group.name.as_str()).map_or(group.count, |old| old.count);
                }
            }
            if registration.preserve_resources {
                keep_resources(old, Arc::make_mut(&mut job));
            }
            is_unchanged = *old == job && record.current.stop == stop;
        }
        let is_launcher = job.is_launcher();
        if !is_unchanged {
            self.add_version(job, stop, submission);
        }
        if !is_launcher {
            let mut eval = self.draft_eval(&key, Trigger::JobRegister);
            eval.priority = registration.eval_priority.unwrap_or(eval.priority);
            self.open_eval(eval);
        }
        self.note_job(&key);
        Ok(())
    }

    pub(crate) fn stop_job(
        &mut self,
        key: &JobKey,
        purge: bool,
        no_shutdown_delay: bool,
        eval_priority: Option<u32>,
    ) -> Result<(), Refusal> {
        let (record, job) = self.state.current_job(key).ok_or(Refusal::NotFound("job"))?;
        let (current, job) = (record.current.clone(), job.clone());
        if !job.is_launcher() {
            let mut eval = self.draft_eval(key, Trigger::JobDeregister);
            eval.priority = eval_priority.unwrap_or(eval.priority);
            self.open_eval(eval);
        }
        if no_shutdown_delay {
            let live = self.state.allocs_of(key).filter(|alloc| alloc.is_live());
            for id in live.map(|alloc| alloc.id).collect::<Vec<_>>() {
                self.assign(id, |alloc| alloc.no_shutdown_delay = true);
            }
        }
        if purge {
            self.unbind_job(key);
            self.remove_job(key);
        } else if !current.stop {
            self.add_version(job, true, current.submission.clone());
        }
        self.note_job(key);
        Ok(())
    }

    pub(crate) fn evaluate_job(&mut self, key: &JobKey, force: bool) -> Result<(), Refusal> {
        let (_, job) = self.state.current_job(key).ok_or(Refusal::NotFound("job"))?;
        if job.is_launcher() {
            return Err(Refusal::NothingToEvaluate);
        }
        let trigger = if force { Trigger::ForceReschedule } else { Trigger::JobRegister };
        let eval = self.draft_eval(key, trigger);
        self.open_eval(eval);
        self.note_job(key);
        Ok(())
    }

    pub(crate) fn note_job(&mut self, key: &JobKey) {
        let index = self.state.job(key).map_or(self.index, |record| record.current.index);
        self.receipt.job = Some((key.clone(), index));
    }

    /// Makes `job` the current version, and cancels the rollout of the one before.
    pub(crate) fn add_version(
        &mut self,
        job: Arc<Job>,
        stop: bool,
        source: Option<Arc<Submission>>,
    ) {
        let key = job.key();
        let why = if stop { "because job is stopped" } else { "due to newer version of job" };
        self.cancel_deployment_of(&key, why);
        let old = self.state.job(&key).cloned();
        let current = Arc::new(JobVersion {
            number: old.as_ref().map_or(0, |old| old.current.number + 1),
            revision: self.revision_for(old.as_deref(), &job),
            stop,
            stable: false,
            submit_time: self.now,
            index: self.index,
            submission: source,
            tag: None,
        });
        let record = match old {
            Some(old) => JobRecord {
                current,
                earlier: history_of(&old, self.state.header.tracked_versions),
                ..(*old).clone()
            },
            None => JobRecord {
                key: key.clone(),
                current,
                earlier: Vec::new(),
                status: JobStatus::Pending,
                last_launch: None,
                scaling_events: Arc::default(),
                create_index: self.index,
                modify_index: self.index,
            },
        };
        self.start_summary(&key, &job);
        self.put_job(record);
    }

    /// A body that the history already holds is not stored again.
    fn revision_for(&mut self, record: Option<&JobRecord>, job: &Arc<Job>) -> RevisionId {
        let mut known =
            record.into_iter().flat_map(JobRecord::versions).map(|version| version.revision);
        known.find(|id| self.state.revision(*id) == Some(job)).unwrap_or_else(|| {
            self.state.header.revisions += 1;
            let id = RevisionId(self.state.header.revisions);
            self.state.store(&Arc::new(Revision { id, job: job.clone() }));
            id
        })
    }

    fn start_summary(&mut self, key: &JobKey, job: &Job) {
        if self.state.summary(key).is_none() {
            let mut summary = JobSummary {
                job: key.clone(),
                groups: Default::default(),
                children: Children::default(),
                create_index: self.index,
                modify_index: 0,
            };
            // A purged job of this name may have left allocations that are still stopping.
            for alloc in self.state.allocs_of(key).filter(|alloc| alloc.is_holding()) {
                *summary
                    .groups
                    .entry(alloc.group.clone())
                    .or_default()
                    .count_mut(alloc.status()) += 1;
            }
            // It may have left children too.
            if job.is_launcher() && self.state.has_reached(SUCCESSION_LEVEL) {
                let prefix = format!("{}/", key.id);
                for child in self.state.jobs_starting_with(&key.namespace, &prefix) {
                    let body = self.state.revision(child.current.revision);
                    if body.is_some_and(|child| child.parent_id == key.id) {
                        *summary.children.count_mut(child.status) += 1;
                    }
                }
            }
            self.state.store(&Arc::new(summary));
        }
        self.edit_summary(key, |summary| {
            for group in &job.groups {
                summary.groups.entry(group.name.clone()).or_default();
            }
        });
    }

    pub(crate) fn edit_summary(&mut self, key: &JobKey, edit: impl FnOnce(&mut JobSummary)) {
        // No index depends on a summary, so it can be edited in place.
        let Some(summary) = self.state.summaries.get_mut(key).map(Arc::make_mut) else { return };
        edit(summary);
        if std::mem::replace(&mut summary.modify_index, self.index) != self.index {
            self.changes.push(Change::Summary(key.clone()));
        }
    }

    pub(crate) fn put_job(&mut self, mut record: JobRecord) {
        record.modify_index = self.index;
        let new = Arc::new(record);
        let old = self.state.store(&new);
        self.count_child(&new.key, old.as_ref().map(|old| old.status), Some(new.status));
        self.touch_job(&new.key);
        self.announce(old, Some(new));
    }

    pub(crate) fn remove_job(&mut self, key: &JobKey) {
        self.cancel_deployment_of(key, "because job is stopped");
        self.count_child(key, self.state.job(key).map(|record| record.status), None);
        self.state.discard::<JobSummary>(key);
        self.remove::<JobRecord>(key);
    }

    /// Keeps the summary of the job that launched this one. A child that is removed counts as dead.
    fn count_child(&mut self, key: &JobKey, was: Option<JobStatus>, is: Option<JobStatus>) {
        let is = is.unwrap_or(JobStatus::Dead);
        let parent = self.state.current_job(key).and_then(|(_, job)| job.parent_key());
        let Some(parent) = parent.filter(|_| was != Some(is)) else { return };
        self.edit_summary(&parent, |summary| {
            if let Some(count) = was.map(|was| summary.children.count_mut(was)) {
                *count = count.saturating_sub(1);
            }
            *summary.children.count_mut(is) += 1;
        });
    }

    pub(crate) fn refresh_job_status(&mut self, key: &JobKey) {
        let Some((record, job)) = self.state.current_job(key) else { return };
        let status = self.state.status_of(record, job);
        if status != record.status {
            self.put_job(JobRecord { status, ..(**record).clone() });
        }
    }
}

/// The versions that stay when a new one is added.
fn history_of(record: &JobRecord, tracked: u32) -> Vec<Arc<JobVersion>> {
    let newest_stable =
        record.versions().find(|version| version.stable).map(|version| version.number);
    let mut room = tracked.saturating_sub(1);
    let stays = |version: &&Arc<JobVersion>| {
        if version.tag.is_some() {
            return true;
        }
        let has_room = room > 0;
        room = room.saturating_sub(1);
        has_room || Some(version.number) == newest_stable
    };
    record.versions().filter(stays).cloned().collect()
}
