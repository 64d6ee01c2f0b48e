//! Launches periodic jobs on time.
//!
//! The state refuses a launch that it has had, so a new leader cannot repeat one. Of the launches
//! that were missed while nobody led, one is made up for.

use std::collections::{BTreeMap, BTreeSet};

use jiff::tz::TimeZone;
use waggon_model::job::Job;
use waggon_model::{JobKey, Timestamp};
use waggon_protocol::Error;
use waggon_state::{Change, Command, State};

use super::planning::LONGEST_NAP;
use crate::Server;

/// The zone of a periodic job, from this host's database.
pub(crate) fn zone_of(job: &Job) -> Result<TimeZone, Error> {
    match job.periodic.as_ref().map(|periodic| periodic.time_zone.as_str()) {
        None | Some("" | "UTC") => Ok(TimeZone::UTC),
        Some("Local") => Ok(TimeZone::system()),
        Some(name) => {
            TimeZone::get(name).map_err(|why| Error::invalid(format!("periodic.time_zone: {why}")))
        }
    }
}

pub(crate) fn next_launch(job: &Job, after: Timestamp) -> Option<Timestamp> {
    let zone = zone_of(job)
        .inspect_err(|error| tracing::error!(job = %job.key(), "cannot launch: {error}"));
    job.schedule()?.next_after(after, zone.ok()?)
}

#[derive(Default)]
struct Calendar {
    times: BTreeMap<JobKey, Timestamp>,
    queue: BTreeSet<(Timestamp, JobKey)>,
}

impl Calendar {
    fn refresh(&mut self, state: &State, key: &JobKey) {
        if let Some(old) = self.times.remove(key) {
            self.queue.remove(&(old, key.clone()));
        }
        let next = state.current_job(key).filter(|(record, _)| !record.current.stop).and_then(
            |(record, job)| {
                next_launch(
                    job,
                    record.last_launch.unwrap_or_default().max(record.current.submit_time),
                )
            },
        );
        if let Some(time) = next {
            self.times.insert(key.clone(), time);
            self.queue.insert((time, key.clone()));
        }
    }
}

/// Returns if it has missed some of the feed.
pub(super) async fn run(server: &Server) -> Result<(), Error> {
    let (state, mut feed) = server.store.follow();
    let mut calendar = Calendar::default();
    state.jobs().for_each(|record| calendar.refresh(&state, &record.key));
    drop(state);
    loop {
        let (now, first) = (server.platform().now(), calendar.queue.first().cloned());
        let wait = first.as_ref().map_or(LONGEST_NAP, |(due, _)| due.since(now).min(LONGEST_NAP));
        tokio::select! {
            biased;
            update = feed.recv() => {
                let Some(update) = update.ok().filter(|update| update.commits.is_some()) else { return Ok(()) };
                for change in update.changes() {
                    if let Change::Job(delta) = change {
                        calendar.refresh(&update.state, &delta.row().key);
                    }
                }
            }
            () = tokio::time::sleep(wait) => {
                if let Some((due, job)) = first.filter(|(due, _)| *due <= server.platform().now()) {
                    launch(server, &job, due).await?;
                    calendar.refresh(&server.state(), &job);
                }
            }
        }
    }
}

async fn launch(server: &Server, key: &JobKey, due: Timestamp) -> Result<(), Error> {
    let (state, now) = (server.state(), server.platform().now());
    let Some((record, job)) = state.current_job(key) else { return Ok(()) };
    let missed_several = next_launch(job, due).is_some_and(|next| next <= now);
    let (job_index, time) = (record.current.index, if missed_several { now } else { due });
    drop(state);
    server.commit(Command::LaunchOnTime { job: key.clone(), job_index, time }).await.map(drop)
}
