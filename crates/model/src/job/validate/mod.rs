//! The rules that a complete job must keep. Every rule is tried, so one run names all problems.
//!
//! Text that holds a reference is not judged: its value is known only once it is placed.

mod group;
mod mesh;
mod placement;
mod policies;
mod service;
mod task;

use std::collections::BTreeSet;

use super::*;
use crate::schema::{Key, Path, Step};

/// The most that any server allows. Each checks its own `job_max_priority`, which is 100 by default.
const MAX_PRIORITY: u32 = 32_766;

/// A place in the job, from which problems are reported.
struct At<'a> {
    /// The enclosing place's own, with `added` more steps until this is dropped.
    path: &'a mut Path,
    added: usize,
    problems: &'a mut Problems,
    patterns: &'a mut placement::Patterns,
}

impl Drop for At<'_> {
    fn drop(&mut self) {
        (0..self.added).for_each(|_| self.path.pop());
    }
}

impl At<'_> {
    fn within<const N: usize>(&mut self, steps: [Step; N]) -> At<'_> {
        steps.into_iter().for_each(|step| self.path.push(step));
        At { path: self.path, added: N, problems: self.problems, patterns: self.patterns }
    }

    fn key(&mut self, key: &'static Key) -> At<'_> {
        self.within([Step::Key(key)])
    }

    fn entry(&mut self, key: &'static Key, name: &str) -> At<'_> {
        self.within([Step::Key(key), Step::Entry(name.into())])
    }

    fn each<T: crate::interpolation::Interpolate>(
        &mut self,
        key: &'static Key,
        items: &[T],
        mut check: impl FnMut(&mut At, &T),
    ) {
        for (index, item) in items.iter().enumerate() {
            let step = Step::Item(index, item.label().map(Into::into));
            check(&mut self.within([Step::Key(key), step]), item);
        }
    }

    fn some<T>(&mut self, key: &'static Key, block: &Option<T>, check: impl FnOnce(&mut At, &T)) {
        if let Some(block) = block {
            check(&mut self.key(key), block);
        }
    }

    fn refuse(&mut self, is_wrong: bool, message: impl std::fmt::Display) {
        if is_wrong {
            self.problems.error(self.path.clone(), message.to_string());
        }
    }

    fn refuse_key(&mut self, key: &'static Key, is_wrong: bool, message: impl std::fmt::Display) {
        if is_wrong {
            self.key(key).refuse(true, message);
        }
    }

    fn require(&mut self, key: &'static Key, text: &str) {
        self.refuse_key(key, text.is_empty(), "is required");
    }

    fn warn_key(&mut self, key: &'static Key, applies: bool, message: impl std::fmt::Display) {
        if applies {
            self.problems.warn(self.path.key(key), message.to_string());
        }
    }
}

fn has_reference(text: &str) -> bool {
    text.contains("${")
}

const PLAIN_NAME: &str = "must be letters, digits, `-` and `_`, up to a limit of 128";

fn is_plain_name(name: &str) -> bool {
    (1..=128).contains(&name.len())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c))
}

/// Checks a constraint that is outside a job, such as a host volume's.
pub fn check_constraint(constraint: &Constraint) -> Result<(), String> {
    let (mut problems, patterns) = (Problems::default(), &mut placement::Patterns::default());
    let path = &mut Path::default();
    placement::constraint(
        &mut At { path, added: 0, problems: &mut problems, patterns },
        constraint,
    );
    problems.errors.first().map_or(Ok(()), |problem| Err(problem.to_string()))
}

pub(super) fn job(job: &Job, problems: &mut Problems) {
    let patterns = &mut placement::Patterns::default();
    let at = &mut At { path: &mut Path::default(), added: 0, problems, patterns };
    at.require(Job::ID, job.id.as_str());
    at.refuse_key(
        Job::ID,
        job.id.as_str().contains([' ', '\0']),
        "must not hold a space or a null character",
    );
    at.refuse_key(
        Job::ID,
        matches!(job.id.as_str(), "." | ".."),
        "must not be . or .., which a URL cannot name",
    );
    at.refuse_key(Job::NAME, job.name.contains('\0'), "must not hold a null character");
    at.refuse_key(
        Job::PRIORITY,
        job.priority > MAX_PRIORITY,
        format_args!("must be from 1 to {MAX_PRIORITY}"),
    );
    at.refuse_key(
        Job::DATACENTERS,
        job.datacenters.iter().any(String::is_empty),
        "must not hold an empty name",
    );
    at.refuse_key(Job::NODE_POOL, !is_plain_name(&job.node_pool), PLAIN_NAME);
    at.refuse_key(
        Job::DISPATCHED,
        job.dispatched,
        "is set only by dispatching a parameterized job",
    );
    at.each(Job::CONSTRAINTS, &job.constraints, placement::constraint);
    placement::preferences(
        at,
        job.kind,
        (Job::AFFINITIES, &job.affinities),
        (Job::SPREADS, &job.spreads),
    );
    at.some(Job::PERIODIC, &job.periodic, |at, block| periodic(at, block, job.kind));
    at.some(Job::PARAMETERIZED, &job.parameterized, |at, block| parameterized(at, block, job.kind));
    at.each(Job::SECRETS, &job.secrets, task::secret);

    at.refuse(job.groups.is_empty(), "a job needs at least one group");
    let mut names = BTreeSet::new();
    at.each(Job::GROUPS, &job.groups, |at, group| {
        at.refuse(!names.insert(group.name.clone()), "another group has this name");
        group::group(at, group, job.kind);
    });
}

fn periodic(at: &mut At, periodic: &Periodic, kind: JobType) {
    at.refuse(!kind.is_batch(), "only a batch or sysbatch job can be periodic");
    let (has_one, has_list) = (!periodic.cron.is_empty(), !periodic.crons.is_empty());
    at.refuse(periodic.enabled && has_one == has_list, "needs either cron or crons");
    for why in periodic.expressions().filter_map(|text| super::cron::parse(text).err()) {
        at.refuse_key(if has_list { Periodic::CRONS } else { Periodic::CRON }, true, why);
    }
}

fn parameterized(at: &mut At, parameters: &Parameterized, kind: JobType) {
    at.refuse(!kind.is_batch(), "only a batch or sysbatch job can be parameterized");
    let required: BTreeSet<_> = parameters.meta_required.iter().collect();
    for name in parameters.meta_optional.iter().filter(|name| required.contains(name)) {
        at.refuse_key(
            Parameterized::META_OPTIONAL,
            true,
            format_args!("{name:?} is also in meta_required"),
        );
    }
}
