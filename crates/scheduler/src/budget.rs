//! What planning may cost, in time and in memory.
//!
//! Promise: work that is run by [`Budget::run`] ends soon after it passes either limit, however deep
//! in a search it is. The scheduler reads no clock, so time is counted as [`Effort`]. Every loop whose
//! length a job or the fleet chooses must spend some.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::rc::Rc;

use regex::Regex;
use waggon_model::job::{Group, Job, compile_pattern};

/// A measure of work. One is about a nanosecond of a release build.
pub(crate) type Effort = usize;

const MILLISECOND: Effort = 1_000_000;

/// A plan that has got somewhere ends after this much, so that other jobs have a turn.
pub(crate) const SLICE_EFFORT: Effort = 25 * MILLISECOND;
/// A job whose plan takes more is planned apart, where it holds up only others like it.
pub(crate) const QUICK_EFFORT: Effort = 100 * MILLISECOND;
/// An evaluation that gets nowhere with this much is refused. It suffices to try a thousand groups
/// on ten thousand nodes.
pub(crate) const MAX_EFFORT: Effort = 10_000 * MILLISECOND;
/// What one plan may hold while it is made.
const MAX_MEMORY: usize = 256 << 20;
/// Patterns that differ on every node would otherwise pile up.
const MAX_CACHED_PATTERNS: usize = 16 << 20;

/// What the steps of planning cost.
pub(crate) mod cost {
    use super::Effort;

    /// Reading or changing one count of a spread or a distinct property.
    pub(crate) const COUNT: Effort = 5;
    /// Passing an item of a list or an index.
    pub(crate) const ITEM: Effort = 40;
    /// Looking something up on a node, or trying one rule or one port there.
    pub(crate) const TEST: Effort = 100;
    /// Trying whether an allocation fits on a node, beside its ports.
    pub(crate) const FIT: Effort = 300;
    /// Finding out where one of a job's allocations stands.
    pub(crate) const ALLOC: Effort = 600;
    /// Reading or copying a task or a service.
    pub(crate) const BLOCK: Effort = 2_000;
    /// Making one allocation, beside its size.
    pub(crate) const PLACEMENT: Effort = 3_000;
}

/// Why planning was given up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Overrun {
    Time,
    Memory,
    /// The plan has more than this many bytes, and cannot be cut into slices.
    PlanSize(usize),
    /// The scheduler panicked.
    Bug,
}

impl fmt::Display for Overrun {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Time => write!(
                f,
                "planning this job passes the limit of about {} s of work; split it, or give it \
                 fewer or simpler constraints, affinities and spreads",
                MAX_EFFORT / MILLISECOND / 1000
            ),
            Self::Memory => write!(
                f,
                "planning this job passes the limit of {} MiB of memory; split it",
                MAX_MEMORY >> 20
            ),
            Self::PlanSize(limit) => write!(
                f,
                "this job's plan passes the limit of {} MiB; split the job, or remove all_at_once",
                limit >> 20
            ),
            Self::Bug => f.write_str("the scheduler has a bug; the server's log says where"),
        }
    }
}

/// What one piece of work has spent, and may spend.
#[derive(Debug, Default)]
pub(crate) struct Budget {
    limit: Effort,
    spent: Cell<Effort>,
    held: Cell<usize>,
    patterns: RefCell<Patterns>,
}

/// A regular expression, and what matching it costs for each byte of text at worst.
#[derive(Debug)]
pub(crate) struct Pattern {
    pub(crate) regex: Regex,
    pub(crate) cost_per_byte: Effort,
}

/// A pattern that does not compile is `None`.
#[derive(Debug, Default)]
struct Patterns {
    of_job: BTreeMap<String, Option<Rc<Pattern>>>,
    of_nodes: BTreeMap<String, Option<Rc<Pattern>>>,
    size_of_nodes: usize,
}

impl Budget {
    /// Returns the outcome, and the effort that was spent.
    pub(crate) fn run<T>(
        limit: Effort,
        work: impl FnOnce(&Self) -> T,
    ) -> (Result<T, Overrun>, Effort) {
        let budget = Self { limit, ..Self::default() };
        let outcome = catch_unwind(AssertUnwindSafe(|| work(&budget)));
        let overrun = |cause: Box<dyn std::any::Any + Send>| {
            cause.downcast().map_or(Overrun::Bug, |known| *known)
        };
        (outcome.map_err(overrun), budget.spent().min(limit))
    }

    /// Returns to [`Self::run`]. Unwinding spares every iterator on the way an error of its own, and
    /// unlike a panic this logs nothing.
    pub(crate) fn give_up(&self, overrun: Overrun) -> ! {
        resume_unwind(Box::new(overrun))
    }

    pub(crate) fn spent(&self) -> Effort {
        self.spent.get()
    }

    pub(crate) fn left(&self) -> Effort {
        self.limit - self.spent()
    }

    pub(crate) fn spend(&self, effort: Effort) {
        self.spent.update(|spent| spent.saturating_add(effort));
        if self.spent() > self.limit {
            self.give_up(Overrun::Time);
        }
    }

    /// Counts memory that is about to be taken until the work ends.
    pub(crate) fn hold(&self, bytes: usize) {
        self.held.update(|held| held.saturating_add(bytes));
        if self.held.get() > MAX_MEMORY {
            self.give_up(Overrun::Memory);
        }
        self.spend(bytes / 2);
    }

    /// Spends what it takes to read a group once, with all that it inherits.
    pub(crate) fn read(&self, job: &Job, group: &Group) {
        let of_tasks = group.tasks.iter().map(|task| {
            let texts = task.templates.iter().map(|template| cost::BLOCK + 4 * template.data.len());
            let items = task.env.len() + task.meta.len() + task.constraints.len();
            cost::BLOCK * (1 + task.services.len()) + cost::TEST * items + texts.sum::<usize>()
        });
        let own = of_tasks.sum::<usize>() + cost::BLOCK * group.services.len();
        self.spend(own + cost::TEST * group.constraints.len() + 2 * job.inherited_size(group));
    }

    /// Compiles a pattern, unless this work has already. One that `is_fixed` is the same on every node.
    pub(crate) fn pattern(&self, text: &str, is_fixed: bool) -> Option<Rc<Pattern>> {
        let patterns = &mut *self.patterns.borrow_mut();
        if let Some(known) = patterns.of_job.get(text).or_else(|| patterns.of_nodes.get(text)) {
            return known.clone();
        }
        let (compiled, size) = compile_pattern(text);
        self.spend(10 * size);
        let cost_per_byte = size / 2000;
        let pattern = compiled.ok().map(|go| Rc::new(Pattern { regex: go.regex, cost_per_byte }));
        if is_fixed {
            self.hold(size);
            patterns.of_job.insert(text.to_owned(), pattern.clone());
        } else {
            patterns.size_of_nodes += size;
            if patterns.size_of_nodes > MAX_CACHED_PATTERNS {
                (patterns.of_nodes, patterns.size_of_nodes) = (BTreeMap::new(), size);
            }
            patterns.of_nodes.insert(text.to_owned(), pattern.clone());
        }
        pattern
    }
}
