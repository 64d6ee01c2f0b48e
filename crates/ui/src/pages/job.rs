//! One job, with its tabs.

use std::cmp::Reverse;

use maud::{Markup, html};
use waggon_model::{JobId, JobKey};
use waggon_protocol::explain::ExplainJob;
use waggon_protocol::jobs::*;
use waggon_protocol::services::ListJobServices;
use waggon_protocol::views::JobView;
use waggon_protocol::{Error, Scope};

use super::jobs::{EVAL_TITLES, JOB_TITLES, eval_row, job_row, shares, shares_bar, told};
use super::{Rendered, alloc, deployments, editor, explain, services, variables, versions};
use crate::Visit;
use crate::frame::Page;
use crate::parts::*;
use crate::paths;

const TABS: [(&str, &str); 8] = [
    ("", "Overview"),
    ("definition", "Definition"),
    ("versions", "Versions"),
    ("deployments", "Deployments"),
    ("allocations", "Allocations"),
    ("evaluations", "Evaluations"),
    ("services", "Services"),
    ("explain", "Explain"),
];

pub(crate) fn key(visit: &Visit, name: &str) -> JobKey {
    let (id, namespace) = visit.in_namespace(name);
    JobKey::new(namespace, JobId::new(id))
}

pub(super) async fn show(visit: &Visit, name: &str, rest: &[&str]) -> Rendered {
    let key = key(visit, name);
    let (job, tab) = (visit.ask(GetJob(key.clone())).await?, rest.first().copied().unwrap_or(""));
    let body = match tab {
        "" | "dispatch" => overview(visit, &key, &job).await?,
        "definition" => editor::of_job(visit, &key, &job).await,
        "versions" => versions::list(visit, key.clone()).await?,
        "deployments" => deployments::list(visit, key.clone()).await?,
        "allocations" | "clients" => allocs(visit, &key, None).await?,
        "evaluations" => {
            let evals = visit.ask(ListJobEvals(key.clone())).await?;
            paged(visit, EVAL_TITLES, &evals, |eval| eval_row(visit, eval))
        }
        "services" => services::instances(visit, &visit.ask(ListJobServices(key.clone())).await?),
        "explain" => explain::whole(visit, &visit.ask(ExplainJob(key.clone())).await?),
        "variables" => return variables::list(visit, &["nomad", "jobs", key.id.as_str()]).await,
        group if job.body.group(group).is_some() => {
            section(format!("Group {group}"), allocs(visit, &key, Some(group)).await?)
        }
        _ => return Err(Error::not_found("group")),
    };
    let parent = job.body.parent_key();
    Ok(Page {
        status: badge(if job.facts.stop { "stopped" } else { job.facts.status.as_str() }),
        above: html! {
            (link(visit.to(format!("/ui/jobs?namespace={}", paths::escaped(&key.namespace))), &key.namespace))
            @if let Some(it) = parent { (link(visit.to(paths::job(&it.namespace, &it.id)), &it.id)) }
        },
        buttons: buttons(visit, &key, job.facts.stop),
        tabs: tabs(visit, &paths::job(&key.namespace, &key.id), &TABS, tab),
        is_still: tab == "definition",
        ..Page::new(&key.id, body)
    })
}

fn buttons(visit: &Visit, key: &JobKey, is_stopped: bool) -> Markup {
    html! { @if is_stopped {
        (button(visit, "start", "Start", None, html! {}))
        (button(visit, "purge", "Purge", Some(format!("Forget {} and its history?", key.id)), html! {}))
    } @else {
        (button(visit, "stop", "Stop", Some(format!("Stop every task of {}?", key.id)), html! {}))
    } }
}

async fn overview(visit: &Visit, key: &JobKey, view: &JobView) -> Result<Markup, Error> {
    let (job, base) = (&view.body, paths::job(&key.namespace, &key.id));
    let about = facts([
        row!["Type", job.kind],
        row!["Version", view.facts.version],
        row!["Priority", job.priority],
        row!["Datacenters", joined(&job.datacenters)],
        row!["Node pool", job.node_pool],
        row!["Submitted", age(view.facts.submit_time)],
    ]);
    if job.is_launcher() {
        let (scope, prefix) = (Scope::One(key.namespace.clone()), format!("{}/", key.id));
        let launched =
            visit.ask(ListJobs { scope, prefix, with_meta: false }).await.map(|mut jobs| {
                jobs.retain(|it| it.parent_id == key.id);
                jobs.sort_by_key(|it| Reverse(it.create_index));
                paged(visit, JOB_TITLES, &jobs, |it| job_row(visit, it))
            });
        return Ok(html! { (about) (section("Launched jobs", or_why(launched))) });
    }
    let summary = visit.ask(GetJobSummary(key.clone())).await?;
    let groups = job.groups.iter().map(|group| {
        let shares = shares(summary.groups.get(&group.name).into_iter());
        let tasks =
            joined(group.tasks.iter().map(|task| format!("{} ({})", task.name, task.driver)));
        let name = link(visit.to(format!("{base}/{}", paths::escaped(&group.name))), &group.name);
        row![name, group.count, shares_bar(&shares), told(&shares), tasks]
    });
    let groups = table("Group|Count|Allocations||Tasks", groups);
    let unplaced = match summary.groups.values().any(|group| group.queued > 0) {
        true => explain::unplaced(visit, &visit.ask(ExplainJob(key.clone())).await?.unplaced),
        false => html! {},
    };
    let latest = visit.ask(GetLatestDeployment(key.clone())).await?;
    let allocs = allocs(visit, key, None).await?;
    Ok(html! {
        (about) (unplaced)
        @if let Some(latest) = latest { (section("Latest deployment", deployments::card(visit, &latest))) }
        (section("Groups", groups))
        (section("Allocations", allocs))
    })
}

async fn allocs(visit: &Visit, key: &JobKey, group: Option<&str>) -> Result<Markup, Error> {
    let mut allocs = visit.ask(ListJobAllocs { job: key.clone(), all: false }).await?;
    allocs.retain(|alloc| group.is_none_or(|group| alloc.task_group.as_str() == group));
    Ok(alloc::list(visit, allocs.iter().collect()))
}
