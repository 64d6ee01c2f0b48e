//! Parses and renders a task's template.

use std::collections::BTreeSet;
use std::fmt;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use gotmpl::parse::{ListNode, Parser};
use gotmpl::{MissingKey, TemplateError, Value};

use crate::Query;
use crate::fields::Fields;
use crate::functions::{self, Call, Scratch};
use crate::limits::{self, ITEM_BYTES, MAX_BYTES, MAX_NESTED_EXECUTIONS, MAX_WORK};
use crate::rewrite::{FIELD, LINE_MARK, Rewriter, SIZE_CHECK};
use crate::sockaddr::InterfaceAddress;

/// No `define` can have this name, as it is not text that a template can spell by accident.
const TOP: &str = "\0top";

/// All that a template can learn about the world.
pub trait Host: Send + Sync {
    fn env(&self, name: &str) -> Option<String>;
    fn file(&self, path: &str) -> Result<String, String>;
    fn interfaces(&self) -> Result<Vec<InterfaceAddress>, String>;
    fn now(&self) -> jiff::Timestamp;
    /// An error ends the rendering. The host knows whether to try again.
    fn data(&self, query: &Query) -> Result<Arc<serde_json::Value>, String>;
    /// The template cannot go on until this query has another answer. Gives the error to end with.
    fn missing(&self, query: &Query) -> String;
}

#[derive(Clone, Copy, Debug)]
pub struct Options<'a> {
    pub left_delimiter: &'a str,
    pub right_delimiter: &'a str,
    pub error_on_missing_key: bool,
    /// Functions that the operator forbids, in which a final `*` stands for any text.
    pub denied: &'a [String],
}

impl Default for Options<'_> {
    fn default() -> Self {
        Self {
            left_delimiter: "{{",
            right_delimiter: "}}",
            error_on_missing_key: false,
            denied: &[],
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("line {line}: {message}")]
pub struct Error {
    pub line: usize,
    pub message: String,
}

pub struct Template {
    trees: Vec<(String, ListNode)>,
    functions: BTreeSet<String>,
    missing_key: MissingKey,
}

/// The state of one rendering.
pub(crate) struct Run {
    pub host: Arc<dyn Host>,
    pub scratch: Arc<Scratch>,
    pub fields: Fields,
    engine: Weak<gotmpl::Template>,
    line: AtomicUsize,
    work: AtomicUsize,
    nesting: AtomicUsize,
}

impl Template {
    /// Checks the syntax and the names of functions.
    pub fn parse(text: &str, options: &Options<'_>) -> Result<Self, Error> {
        Self::parse_with(text, options, false)
    }

    pub(crate) fn parse_with(
        text: &str,
        options: &Options<'_>,
        bare_sprig: bool,
    ) -> Result<Self, Error> {
        let or = |own, default| if str::is_empty(own) { default } else { own };
        let (left, right) = (or(options.left_delimiter, "{{"), or(options.right_delimiter, "}}"));
        let (top, defines) =
            Parser::new(text, left, right).and_then(Parser::parse).map_err(|it| placed(it, 1))?;
        let named = defines.into_iter().map(|define| (define.name.to_string(), define.body));
        let mut trees: Vec<_> = named.chain([(TOP.to_owned(), top)]).collect();
        let mut rewriter =
            Rewriter { denied: options.denied, bare_sprig, functions: BTreeSet::new() };
        trees.iter_mut().try_for_each(|(_, tree)| rewriter.list(tree))?;
        let missing_key =
            if options.error_on_missing_key { MissingKey::Error } else { MissingKey::default() };
        Ok(Self { trees, functions: rewriter.functions, missing_key })
    }

    /// Call it on a thread with [`crate::STACK_BYTES`].
    pub fn render(&self, host: Arc<dyn Host>) -> Result<String, Error> {
        self.render_over(host, &Value::Nil)
    }

    pub(crate) fn render_over(&self, host: Arc<dyn Host>, data: &Value) -> Result<String, Error> {
        let mut shared = None;
        let engine = Arc::new_cyclic(|engine| {
            let [line, work, nesting] = [1, 0, 0].map(AtomicUsize::new);
            let run = Run {
                host,
                scratch: Arc::default(),
                fields: Fields::default(),
                engine: engine.clone(),
                line,
                work,
                nesting,
            };
            self.engine(shared.insert(Arc::new(run)))
        });
        execute(&engine, TOP, data)
            .map_err(|error| placed(error, shared.map_or(1, |run| run.line.load(Relaxed))))
    }

    fn engine(&self, run: &Arc<Run>) -> gotmpl::Template {
        let (marking, checking) = (run.clone(), run.clone());
        let (reading, missing_key) = (run.clone(), self.missing_key);
        let mut engine = gotmpl::Template::new("")
            .missing_key(self.missing_key)
            .func(LINE_MARK, move |line| {
                marking
                    .line
                    .store(line.first().and_then(Value::as_int).unwrap_or(0) as usize, Relaxed);
                marking.charge(Value::String("".into())).map_err(TemplateError::Exec)
            })
            .func(FIELD, move |arguments| match arguments {
                [value, Value::String(name)] => reading.fields.get(value, name, missing_key),
                _ => Ok(Value::Nil),
            })
            .func(SIZE_CHECK, move |value| {
                checking
                    .charge(value.first().cloned().unwrap_or(Value::Nil))
                    .map_err(TemplateError::Exec)
            });
        for name in &self.functions {
            let (run, own_name) = (run.clone(), name.clone());
            let Some(function) = functions::find(name) else { continue };
            engine = engine.func(name, move |arguments| {
                let outcome = functions::call(function, &Call { run: &run, arguments });
                let outcome = outcome.and_then(|value| run.charge(value));
                outcome
                    .map_err(|why| TemplateError::Exec(format!("error calling {own_name}: {why}")))
            });
        }
        self.trees
            .iter()
            .fold(engine, |engine, (name, tree)| engine.add_parse_tree(name, tree.clone()))
    }
}

impl Run {
    fn charge(&self, value: Value) -> Result<Value, String> {
        let cost = limits::weigh(&value, 0)? + 4 * ITEM_BYTES;
        if self.work.fetch_add(cost, Relaxed) > MAX_WORK {
            Err("the template takes too many steps".into())
        } else {
            Ok(value)
        }
    }

    pub(crate) fn execute_defined(&self, name: &str, data: &Value) -> Result<String, String> {
        let engine = self
            .engine
            .upgrade()
            .filter(|_| self.nesting.fetch_add(1, Relaxed) < MAX_NESTED_EXECUTIONS);
        let engine =
            engine.ok_or(format!("it is nested more than {MAX_NESTED_EXECUTIONS} deep"))?;
        let outcome = execute(&engine, name, data);
        self.nesting.fetch_sub(1, Relaxed);
        outcome.map_err(|error| placed(error, 0).message)
    }
}

fn execute(engine: &gotmpl::Template, name: &str, data: &Value) -> Result<String, TemplateError> {
    let mut output = Bounded(String::new());
    engine.execute_template_fmt(&mut output, name, data).map(|()| output.0)
}

struct Bounded(String);

impl fmt::Write for Bounded {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        limits::within(self.0.len() + text.len()).map_err(|_| fmt::Error)?;
        self.0.write_str(text)
    }
}

fn placed(error: TemplateError, line: usize) -> Error {
    match error {
        TemplateError::Parse { line, message, .. } | TemplateError::Lex { line, message, .. } => {
            Error { line, message }
        }
        TemplateError::Exec(message) => Error { line, message },
        TemplateError::Write => {
            Error { line, message: format!("the output is larger than {MAX_BYTES} bytes") }
        }
        other => Error { line, message: other.to_string() },
    }
}
