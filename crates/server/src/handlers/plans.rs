//! Implements `job plan`, which registers a job on a copy of the state, and asks the scheduler what
//! it would do.

use std::sync::Arc;

use waggon_model::job::Job;
use waggon_model::{GroupChanges, StopReason, Timestamp};
use waggon_protocol::versions::{Annotations, Diff, Difference, JobPlan, PlanJob};
use waggon_protocol::views::Metrics;
use waggon_protocol::{Allowed, Capability, Error, Grants, Payload, Router};
use waggon_scheduler::{needs_new_tasks, preview};
use waggon_state::{Command, Conclusion, Entry, Ids, Registration, State, Step};

use crate::Server;
use crate::handlers::diff::diff;
use crate::handlers::jobs::{Admitted, warnings_text};
use crate::handlers::views::alloc_stubs;
use crate::schedules::next_launch;
use crate::server::lanes::{answer_in, is_remote};
use crate::server::refused;

pub(crate) fn route(router: &mut Router<Server>) {
    router.on_answer(|server: Arc<Server>, request: Allowed<PlanJob>| async move {
        let PlanJob { namespace, job, with_diff } = request.request;
        let grants = request.grants;
        let admitted = server.admit(namespace, job, &request.options).await?;
        crate::handlers::volumes::check_csi_use(&grants, &admitted.job)?;
        server.cluster.read_barrier().await?;
        let (state, now, seed) = (server.founded().await?, server.platform().now(), server.seed());
        let planning = Box::new(move || {
            plan(&state, &grants, admitted, with_diff, now, seed).map(Payload::new)
        });
        let is_remote = is_remote(&request.caller);
        answer_in(&server.lanes.job_files, &request.options, is_remote, planning).await
    });
}

fn plan(
    before: &State,
    grants: &Grants,
    admitted: Admitted,
    with_diff: bool,
    now: Timestamp,
    seed: [u64; 2],
) -> Result<JobPlan, Error> {
    let Admitted { job, warnings } = admitted;
    let mut state = before.clone();
    let command = Command::RegisterJob(Registration::of(job.clone()));
    let receipt = state.apply(Entry { time: now, seed, command }).outcome.map_err(refused)?;
    let (mut annotations, mut failures) = (Annotations::default(), Default::default());
    if let Some(eval) = receipt.evals.first().and_then(|id| state.eval(*id)) {
        let preview = preview(&state, eval, now, &mut Ids::new(seed)).map_err(Error::invalid)?;
        let stops = preview.plan.steps.iter().flat_map(|step| match step {
            Step::Place(placement) => placement.stops.as_slice(),
            _ => &[],
        });
        let victims = stops.filter(|(_, why)| matches!(why, StopReason::PreemptedBy(_)));
        let shown = victims.filter_map(|(id, _)| state.alloc(*id)).filter(|alloc| {
            alloc.job.namespace == job.namespace
                || grants.allows(&alloc.job.namespace, Capability::ReadJob)
        });
        let preempted = alloc_stubs(&state, shown);
        annotations = Annotations { groups: preview.changes, preempted };
        if let Conclusion::Complete { failures: unplaced } = &preview.plan.conclusion {
            failures = Metrics::of_failures(unplaced, Some(&job));
        }
    }
    let old = before.current_job(&job.key());
    let old_job = old.map(|(_, job)| &**job);
    Ok(JobPlan {
        diff: with_diff.then(|| annotated(diff(old_job, &job), old_job, &job, &annotations)),
        annotations,
        failures,
        job_modify_index: old.map_or(0, |(record, _)| record.current.index),
        next_periodic_launch: next_launch(&job, now),
        warnings: warnings_text(&warnings),
        index: before.index(),
    })
}

fn updates(changes: &GroupChanges) -> impl Iterator<Item = (String, u32)> {
    let named = [
        ("ignore", changes.ignore),
        ("create", changes.place),
        ("migrate", changes.migrate),
        ("destroy", changes.stop),
        ("in-place update", changes.in_place),
        ("create/destroy update", changes.destructive),
        ("canary", changes.canary),
    ];
    named.into_iter().filter(|(_, count)| *count > 0).map(|(name, count)| (name.to_owned(), count))
}

/// Says beside each change what it does to allocations.
fn annotated(mut diff: Diff, old: Option<&Job>, new: &Job, annotations: &Annotations) -> Diff {
    for group in &mut diff.task_groups {
        group
            .updates
            .extend(annotations.groups.get(group.name.as_str()).into_iter().flat_map(updates));
        let both = old
            .and_then(|old| Some(((old, old.group(&group.name)?), (new, new.group(&group.name)?))));
        if let Some(((_, old), (_, new))) = both {
            let effect = if new.count > old.count { "forces create" } else { "forces destroy" };
            group
                .fields
                .iter_mut()
                .filter(|field| field.name == "Count")
                .for_each(|field| field.annotations.push(effect.into()));
        }
        let replaces = both.is_some_and(|(old, new)| needs_new_tasks(old, new));
        for task in &mut group.tasks {
            task.annotations.extend(match task.kind {
                Difference::None => None,
                _ if replaces => Some("forces create/destroy update".into()),
                Difference::Added => Some("forces create".into()),
                Difference::Deleted => Some("forces destroy".into()),
                Difference::Edited => Some("forces in-place update".into()),
            });
        }
    }
    diff
}
