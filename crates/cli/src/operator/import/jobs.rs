//! Brings over jobs, and asks the scheduler here whether each will run.

use anyhow::Result;
use serde_json::{Value, json};
use waggon_api::endpoints::{
    GET_JOB, GET_JOB_SUBMISSION, GET_NAMESPACE, GET_POOL, LIST_JOBS, PLAN_JOB, REGISTER_JOB,
};
use waggon_model::job::WILL_NOT_START;
use waggon_model::{JobId, JobKey, Namespace};
use waggon_protocol::imports::{ImportNote, job_subject};
use waggon_protocol::versions::JobPlan;

use super::{Importer, Outcome, Verdict, additions, find, text};
use crate::connection::{Connection, path_of};
use crate::monitor::describe_failures;

/// A note's mark is the job's modify index, and is empty unless an import left the job stopped.
/// Such a job is collected after some hours, which is nobody's wish, so then it comes again.
fn why_kept(
    note: Option<&ImportNote>,
    known: Option<&Value>,
    is_forced: bool,
) -> Option<&'static str> {
    match (note, known) {
        (_, Some(job)) if job["Stop"] == false => Some("is started"),
        _ if is_forced => None,
        (None, known) => known.map(|_| "was written"),
        (Some(note), None) => (note.is_edited || note.here.is_empty()).then_some("was deleted"),
        (Some(note), Some(job)) => {
            let is_as_left = note.here.parse().ok() == job["JobModifyIndex"].as_u64();
            (note.is_edited || !is_as_left).then_some("was changed")
        }
    }
}

impl Importer<'_> {
    pub(super) fn import_jobs(&mut self) {
        let mut listing = self.source.list(&path_of(LIST_JOBS, []), Some("*"));
        // A launched job is work that its parent has already handed out there.
        listing.iter_mut().for_each(|all| all.retain(|job| text(job, "ParentID").is_empty()));
        let name = |job: &Value| format!("{}@{}", text(job, "ID"), text(job, "Namespace"));
        self.each("job", listing, name, Self::import_job);
    }

    fn import_job(&self, stub: &Value, is_forced: bool) -> Outcome {
        let (id, namespace) = (text(stub, "ID"), text(stub, "Namespace"));
        let path = path_of(GET_JOB, [&id]);
        if let Some(left_out) = self.lacks_namespace(namespace) {
            return Ok(left_out);
        }
        let key = JobKey::new(Namespace::new(namespace), JobId::new(id));
        let (here, subject) = (self.here.in_namespace(&key.namespace), job_subject(&key));
        let known = find(&here, &path)?;
        let note = self.note_on(&subject)?;
        if let Some(why) = why_kept(note.as_ref(), known.as_ref(), is_forced) {
            if note.is_none() && !self.is_dry {
                // Without a note, the next import would bring back a job that was purged here.
                self.leave_note(&subject, String::new(), String::new())?;
            }
            return Ok((Verdict::Kept, format!(", as it {why} here")));
        }
        let mut job = self.source.read(&path, Some(namespace))?;
        // A job that came as JSON has no source.
        let file = self
            .source
            .read(
                &format!("{}?version={}", path_of(GET_JOB_SUBMISSION, [&id]), job["Version"]),
                Some(namespace),
            )
            .ok();
        // A batch job that has finished there must not do its work again.
        let starts = self.start && job["Stop"] == false && job["Status"] != "dead";
        let held = self.volume_in_use(&job).filter(|_| starts);
        let starts = starts && held.is_none();
        additions::remove(&mut job);
        let (will_run, why) = self.obstacles(&here, job.clone())?;
        let index = known.as_ref().and_then(|job| job["JobModifyIndex"].as_u64());
        let mut verdict = if known.is_some() { Verdict::Changed } else { Verdict::New };
        if !self.is_dry {
            job["Stop"] = (!starts).into();
            let body = json!({"Job": job, "Submission": file, "EnforceIndex": true, "JobModifyIndex": index});
            let written = here.ask_with(REGISTER_JOB, [], &body)?.job_modify_index;
            // One that ran here and has finished must not do its work again either.
            let note = if starts { String::new() } else { written.to_string() };
            self.leave_note(&subject, String::new(), note)?;
            if Some(written) == index {
                verdict = Verdict::Same;
            }
        }
        let state = match held {
            Some(volume) => format!("stopped, as its volume {volume:?} is in use at the source"),
            None => if starts { "started" } else { "stopped" }.to_owned(),
        };
        Ok(match will_run {
            true => (verdict, format!(", {state}; it will run here{why}")),
            false => {
                (Verdict::WillNotRun, format!(" ({}, {state}){why}", verdict.words(self.is_dry)))
            }
        })
    }

    /// Whether the job would run on the nodes that are here now, and lines with why not and with
    /// the servers' warnings.
    fn obstacles(&self, here: &Connection, mut job: Value) -> Result<(bool, String)> {
        let pool = text(&job, "NodePool").to_owned();
        if !pool.is_empty() && find(here, &path_of(GET_POOL, [&pool]))?.is_none() {
            return Ok((false, format!("\n  No node is in the pool {pool:?}")));
        }
        // A dry run has not made the namespace, and a plan leaves no trace in another.
        let has_namespace =
            find(here, &path_of(GET_NAMESPACE, [&text(&job, "Namespace")]))?.is_some();
        let here =
            if has_namespace { here.clone() } else { here.in_namespace(&Namespace::default()) };
        // What counts is whether the jobs that it launches will be placed.
        job["Stop"] = false.into();
        // It also counts whether a group that is scaled to nothing could be scaled up.
        let groups = job["TaskGroups"].as_array_mut().into_iter().flatten();
        for group in groups.filter(|group| group["Count"] == 0) {
            (group["Count"], group["Scaling"]) = (1.into(), Value::Null);
        }
        let is_launcher =
            !job["Periodic"].take().is_null() | !job["ParameterizedJob"].take().is_null();

        if is_launcher {
            job["ID"] = format!("{}-launch", text(&job, "ID")).into();

            additions::each_task(&mut job, |task| drop(task["DispatchPayload"].take()));
        }
        let plan: JobPlan = here.ask_with(PLAN_JOB, [&text(&job, "ID")], &json!({"Job": job}))?;
        let warnings = plan
            .warnings
            .lines()
            .filter(|line| line.starts_with('*'))
            .map(|line| format!("\n  {line}"));
        let failures = describe_failures(&plan.failures, "  ");
        let why: String =
            failures.lines().map(|line| format!("\n{line}")).chain(warnings).collect();
        // A task that cannot get its Vault token is placed all the same.
        Ok((plan.failures.is_empty() && !plan.warnings.contains(WILL_NOT_START), why))
    }
}
