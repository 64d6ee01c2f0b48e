//! Reads a job file in any of its three syntaxes.
//!
//! HCL2 and HCL1 give some text different meanings. So a file is HCL2 if it can be, and is read as
//! HCL1 only if it uses nothing that only HCL2 has; a warning then names the line that decided.

mod flaws;
mod json;
pub(crate) mod rewrite;

use waggon_model::job::{Job, JobDraft, Problem};
use waggon_model::schema::{Key, Path, Step};

pub use self::flaws::{absent_drivers, lasting_obstacles, template_problems};
use crate::decode::{Decoder, Dialect};
use crate::document::{Data, Entry, Node};
use crate::eval::{Evaluator, Host, Inputs, is_function};
use crate::limits::MAX_DIAGNOSTICS;
use crate::placed::Placed;
use crate::source::{Cursor, Fault, Sources, Span};
use crate::{Diagnostic, Diagnostics, Files, Severity, Source, hcl1, hcl2};

/// What a job file may draw on. The default gives it nothing.
#[derive(Clone, Default)]
pub struct Options<'a> {
    /// Each `-var NAME=VALUE`, in order.
    pub vars: Vec<(String, String)>,
    /// Each `-var-file`, in order.
    pub var_files: Vec<Source>,
    /// Each `NOMAD_VAR_NAME`, without its prefix. Those that the file does not declare are ignored.
    pub env_vars: Vec<(String, String)>,
    /// The files that the job may read. Without them, `file()` and the like fail.
    pub files: Option<&'a dyn Files>,
    /// Fresh random bytes. Without them, `uuidv4()` and `bcrypt()` fail.
    pub entropy: Option<[u8; 32]>,
    /// Read the file as HCL1 even if it could be HCL2.
    pub force_hcl1: bool,
    /// Skip the values of variables that the file does not declare.
    pub allow_undeclared: bool,
}

/// The syntax in which a job's file is written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Syntax {
    Hcl2,
    Hcl1,
    Json,
}

impl Syntax {
    /// Names the syntax as the `Format` of a job's submission does.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Hcl2 => "hcl2",
            Self::Hcl1 => "hcl1",
            Self::Json => "json",
        }
    }
}

/// A job as its file gives it. It has not been validated.
#[derive(Clone, Debug)]
pub struct ParsedJob {
    pub draft: JobDraft,
    pub syntax: Syntax,
    /// Warnings about the text. [`ParsedJob::validate`] finds those about the job.
    pub warnings: Vec<Diagnostic>,
    sources: Sources,
    placed: Placed,
}

/// A valid job, with every warning about it placed in its file.
#[derive(Clone, Debug)]
pub struct ValidJob {
    pub job: Job,
    pub warnings: Vec<Diagnostic>,
}

impl ParsedJob {
    /// Completes the draft as a server would, but for the server's own limits. The warnings include the features that waggon lacks.
    pub fn validate(&self) -> Result<ValidJob, Diagnostics> {
        match self.draft.complete() {
            Ok(completed) => {
                let templates = template_problems(&completed.job);
                if !templates.errors.is_empty() {
                    return Err(Diagnostics(self.place(Severity::Error, &templates.errors)));
                }
                let absent = completed.job.absent_features().into_iter().map(Problem::from);
                let problems: Vec<_> = completed
                    .warnings
                    .into_iter()
                    .chain(absent)
                    .chain(templates.warnings)
                    .collect();
                Ok(ValidJob {
                    job: completed.job,
                    warnings: self.place(Severity::Warning, &problems),
                })
            }
            Err(problems) => Err(Diagnostics(self.place(Severity::Error, &problems.errors))),
        }
    }

    /// Points each problem at the line that caused it.
    pub fn place(&self, severity: Severity, problems: &[Problem]) -> Vec<Diagnostic> {
        let problems = problems.iter().take(MAX_DIAGNOSTICS);
        let faults = problems.map(|problem| self.span(&problem.path).fault(problem.to_string()));
        self.sources.report(severity, faults.collect())
    }

    fn span(&self, path: &Path) -> Span {
        let (nearest, steps) = self.placed.nearest(path);
        // A group's `update` may have come from the job, and a task's `restart` from its group.
        let inherited = match path.steps() {
            all if all.len() == steps => None,
            [.., Step::Key(_), Step::Item(..), Step::Key(block), Step::Key(key)] => {
                self.inherited(&path.steps()[..path.steps().len() - 4], block, key)
            }
            _ => None,
        };
        inherited.unwrap_or(nearest).span
    }

    fn inherited(&self, owner: &[Step], block: &Key, key: &Key) -> Option<&Placed> {
        let owner = owner.iter().try_fold(&self.placed, Placed::child)?;
        let block =
            Job::SCHEMA.hcl_key(block.hcl).and_then(|own| owner.get(own)).or(owner.get(block))?;
        block.get(key)
    }
}

/// Parses a job's file, in HCL2, HCL1 or JSON.
pub fn parse(file: &Source, options: &Options<'_>) -> Result<ParsedJob, Diagnostics> {
    let mut sources = Sources::default();

    let outcome = sources.open(file).map_err(|fault| vec![fault]).and_then(|cursor| {
        let has_vars = !options.vars.is_empty()
            || options.var_files.iter().any(|file| !file.text().trim().is_empty());
        if has_vars && (file.is_json() || options.force_hcl1) {
            Err(vec![cursor.here().fault("only a job in HCL2 has variables to set")])
        } else if file.is_json() {
            let job = json::read(cursor).map_err(|fault| vec![fault])?;
            Ok(Interpretation { job, syntax: Syntax::Json, warnings: Vec::new(), hcl1_habit: None })
        } else if options.force_hcl1 {
            let document = hcl1::parse(cursor).map_err(|fault| vec![fault])?;
            decode_hcl1(&document)
        } else {
            read_hcl(cursor, &mut sources, options, !has_vars)
        }
    });
    let Interpretation { job: placed, syntax, warnings, .. } =
        outcome.map_err(|faults| sources.errors(faults))?;
    let draft = JobDraft::try_from(placed.to_json()).map_err(|problems| {
        let errors = problems.errors.into_iter();
        sources.errors(
            errors.map(|error| placed.nearest(&error.path).0.span.fault(error.message)).collect(),
        )
    })?;
    if draft.text(Job::ID).or(draft.text(Job::NAME)).is_none() && syntax == Syntax::Json {
        return Err(sources.errors(vec![placed.span.fault("this JSON is not a job: it has no ID")]));
    }
    let warnings = sources.report(Severity::Warning, warnings);
    Ok(ParsedJob { draft, syntax, warnings, sources, placed })
}

/// A job as one syntax reads it.
struct Interpretation {
    job: Placed,
    syntax: Syntax,
    warnings: Vec<Fault>,
    hcl1_habit: Option<Fault>,
}

fn read_hcl(
    cursor: Cursor<'_>,
    sources: &mut Sources,
    options: &Options<'_>,
    may_be_hcl1: bool,
) -> Result<Interpretation, Vec<Fault>> {
    let parsed = hcl2::parse(cursor.clone()).map_err(|fault| vec![fault]);
    let is_well_formed = parsed.is_ok();
    let as_hcl2 = parsed.and_then(|file| decode_hcl2(&file, sources, options));
    let objection = match &as_hcl2 {
        Ok(reading) => reading.hcl1_habit.as_ref(),
        Err(faults) => faults.iter().min(),
    };
    let Some(Fault { span, message }) = objection.filter(|_| may_be_hcl1) else { return as_hcl2 };
    let Some(document) = hcl1::parse(cursor).ok().filter(|document| !needs_hcl2(document)) else {
        return as_hcl2;
    };
    match decode_hcl1(&document) {
        Ok(mut reading) => {
            let message =
                format!("this file is read as HCL1, because it is not valid HCL2: {message}");
            reading.warnings.push(span.fault(message));
            Ok(reading)
        }
        Err(faults) if !is_well_formed => Err(faults),
        Err(_) => as_hcl2,
    }
}

/// Tells whether reading this as HCL1 would silently skip something that its author meant to be
/// evaluated.
fn needs_hcl2(node: &Node) -> bool {
    match &node.data {
        Data::Body(entries) => entries.iter().any(|Entry { name, value, .. }| {
            let is_block = matches!(value.data, Data::Body(_));
            (is_block
                && ["variable", "variables", "locals", "dynamic"].contains(&name.text.as_str()))
                || needs_hcl2(value)
        }),
        Data::List(items) => items.iter().any(needs_hcl2),
        Data::Text(text) => text.split("${").skip(1).any(|rest| {
            let inside = rest.split('}').next().unwrap_or_default();
            let mut before_parentheses = inside.rsplit('(').skip(1);
            before_parentheses.any(|text| {
                text.rsplit(|c| !hcl2::continues_name(c) && c != '.')
                    .next()
                    .is_some_and(is_function)
            })
        }),
        Data::Null | Data::Bool(_) | Data::Number(_) => false,
    }
}

fn decode_hcl2(
    file: &hcl2::File,
    sources: &mut Sources,
    options: &Options<'_>,
) -> Result<Interpretation, Vec<Fault>> {
    let inputs = Inputs {
        environment: &options.env_vars,
        files: &options.var_files,
        flags: &options.vars,
        allow_undeclared: options.allow_undeclared,
    };
    let mut evaluator = Evaluator::new(sources, Host::new(options.files, options.entropy));
    let items = evaluator.declare(file, inputs)?;
    let (entries, faults) = evaluator.document(items);
    decode(&entries, Dialect::Hcl2Job, faults)
}

fn decode_hcl1(document: &Node) -> Result<Interpretation, Vec<Fault>> {
    let entries = match &document.data {
        Data::Body(entries) => entries.as_slice(),
        _ => &[],
    };
    decode(entries, Dialect::Hcl1Job, Vec::new())
}

#[waggon_derive::block(config)]
struct JobFile {
    job: Option<Box<Job>>,
}

fn decode(
    entries: &[Entry],
    dialect: Dialect,
    faults: Vec<Fault>,
) -> Result<Interpretation, Vec<Fault>> {
    let mut decoder = Decoder::new(dialect, rewrite::LANGUAGE);
    decoder.faults = faults;
    let job = decoder.fields(JobFile::SCHEMA, "a job file", entries).remove(JobFile::JOB.json);
    match job {
        _ if !decoder.faults.is_empty() => Err(decoder.faults),
        Some(job) => {
            let syntax = if dialect == Dialect::Hcl1Job { Syntax::Hcl1 } else { Syntax::Hcl2 };
            Ok(Interpretation {
                job,
                syntax,
                warnings: decoder.warnings,
                hcl1_habit: decoder.hcl1_habit,
            })
        }
        None => Err(vec![Span::default().fault("this file has no job block")]),
    }
}
