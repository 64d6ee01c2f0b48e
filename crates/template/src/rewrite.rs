//! Gives a parsed template what the engine lacks: checked function names, lines in errors, methods,
//! dictionaries that change, and a limit on what the built-in functions make.

use std::collections::BTreeSet;

use gotmpl::parse::{ActionNode, CommandNode, Expr, ListNode, Node, Number, PipeNode, Pos};

use crate::{Error, fields, functions};

/// No template can spell these names.
pub(crate) const FIELD: &str = " field";
pub(crate) const LINE_MARK: &str = " line";
pub(crate) const SIZE_CHECK: &str = " size";

/// `.item.Parent.Items.other.Metadata.Path` is as far as added fields sensibly lead.
const LONGEST_CHAIN: usize = 6;

const BUILT_IN: [&str; 13] =
    ["and", "call", "eq", "ge", "gt", "index", "le", "len", "lt", "ne", "not", "or", "slice"];
const BUILT_IN_THAT_GROW: [&str; 6] = ["html", "js", "print", "printf", "println", "urlquery"];
/// In Go these change their first argument. Here values never change, so the variable is set anew.
const CHANGING: [&str; 6] = [
    "sprig_set",
    "sprig_unset",
    "sprig_merge",
    "sprig_mergeOverwrite",
    "sprig_mustMerge",
    "sprig_mustMergeOverwrite",
];

pub(crate) struct Rewriter<'a> {
    pub denied: &'a [String],
    /// Whether `x` means `sprig_x` where there is one.
    pub bare_sprig: bool,
    /// Those that the template calls, without the built-in ones.
    pub functions: BTreeSet<String>,
}

fn call(pos: Pos, name: &str, arguments: impl IntoIterator<Item = Expr>) -> CommandNode {
    CommandNode {
        pos,
        args: std::iter::once(Expr::Identifier(pos, name.into())).chain(arguments).collect(),
    }
}

fn pipeline(pos: Pos, commands: Vec<CommandNode>) -> PipeNode {
    PipeNode { pos, decl: Vec::new(), commands, is_assign: false }
}

/// Turns `x.Keys` into a call that also finds what [`fields`] has added to `x`.
fn reach_added_fields(expression: &mut Expr) {
    let pos = expression.pos();
    let (mut reached, names) = match &*expression {
        Expr::Field(_, names) => (Expr::Dot(pos), names),
        Expr::Variable(_, name, names) => (Expr::Variable(pos, name.clone(), Vec::new()), names),
        Expr::Chain(_, inner, names) => ((**inner).clone(), names),
        _ => return,
    };
    // The engine walks a longer chain by itself, with no recursion.
    if names.len() <= LONGEST_CHAIN && names.iter().any(|it| fields::NAMES.contains(&it.as_str())) {
        for name in names {
            let step = call(pos, FIELD, [reached, Expr::String(pos, name.as_str().into())]);
            reached = Expr::Pipe(pos, pipeline(pos, vec![step]));
        }
        *expression = reached;
    }
}

impl Rewriter<'_> {
    pub(crate) fn list(&mut self, list: &mut ListNode) -> Result<(), Error> {
        for mut node in std::mem::take(&mut list.nodes) {
            if let Some(pos) = self.node(&mut node)? {
                let line = Expr::Number(pos, Number::Int(pos.line as i64));
                let pipe = pipeline(pos, vec![call(pos, LINE_MARK, [line])]);
                list.nodes.push(Node::Action(ActionNode { pos, pipe }));
            }
            list.nodes.push(node);
        }
        Ok(())
    }

    /// Gives the node's position if running it can fail.
    fn node(&mut self, node: &mut Node) -> Result<Option<Pos>, Error> {
        match node {
            Node::Action(action) => self.pipe(&mut action.pipe).map(|()| Some(action.pos)),
            Node::If(branch) | Node::Range(branch) | Node::With(branch) => {
                self.pipe(&mut branch.pipe)?;
                self.list(&mut branch.body)?;
                branch.else_body.iter_mut().try_for_each(|body| self.list(body))?;
                Ok(Some(branch.pos))
            }
            Node::Template(call) => {
                call.pipe.iter_mut().try_for_each(|pipe| self.pipe(pipe))?;
                Ok(Some(call.pos))
            }
            Node::List(list) => self.list(list).map(|()| None),
            Node::Define(define) => self.list(&mut define.body).map(|()| None),
            Node::Text(_) | Node::Break(_) | Node::Continue(_) => Ok(None),
        }
    }

    fn pipe(&mut self, pipe: &mut PipeNode) -> Result<(), Error> {
        for mut command in std::mem::take(&mut pipe.commands) {
            command.args.iter_mut().try_for_each(|argument| self.expression(argument))?;
            let (pos, has_arguments) =
                (command.pos, command.args.len() > 1 || !pipe.commands.is_empty());
            match &command.args[..] {
                // A method is a field that holds a function.
                [Expr::Field(..) | Expr::Chain(..), ..] if has_arguments => {
                    pipe.commands.push(call(pos, "call", command.args))
                }
                [Expr::Variable(_, _, fields), ..] if has_arguments && !fields.is_empty() => {
                    pipe.commands.push(call(pos, "call", command.args));
                }
                [Expr::Identifier(_, name), ..] if BUILT_IN_THAT_GROW.contains(&name.as_str()) => {
                    pipe.commands.extend([command, call(pos, SIZE_CHECK, [])]);
                }
                [Expr::Identifier(_, name), Expr::Variable(_, variable, fields), ..]
                    if fields.is_empty() && CHANGING.contains(&name.as_str()) =>
                {
                    let decl = vec![variable.clone()];
                    pipe.commands.push(command);
                    let inner = PipeNode {
                        decl,
                        is_assign: true,
                        ..pipeline(pos, std::mem::take(&mut pipe.commands))
                    };
                    pipe.commands.push(CommandNode { pos, args: vec![Expr::Pipe(pos, inner)] });
                }
                _ => pipe.commands.push(command),
            }
        }
        pipe.commands.iter_mut().flat_map(|command| &mut command.args).for_each(reach_added_fields);
        Ok(())
    }

    fn expression(&mut self, expression: &mut Expr) -> Result<(), Error> {
        match expression {
            Expr::Pipe(_, pipe) => self.pipe(pipe),
            Expr::Chain(_, inner, _) => self.expression(inner),
            Expr::Identifier(pos, name) => {
                let of_sprig = format!("sprig_{name}");
                if self.bare_sprig
                    && !BUILT_IN.contains(&name.as_str())
                    && functions::find(&of_sprig).is_some()
                {
                    *name = of_sprig.into();
                }
                self.function(name).map_err(|message| Error { line: pos.line, message })
            }
            _ => Ok(()),
        }
    }

    fn function(&mut self, name: &str) -> Result<(), String> {
        let covers = |pattern: &String| {
            pattern.strip_suffix('*').map_or(pattern == name, |start| name.starts_with(start))
        };
        if BUILT_IN.contains(&name) || BUILT_IN_THAT_GROW.contains(&name) {
            Ok(())
        } else if self.denied.iter().any(covers) {
            Err(format!("function {name:?} is disabled by the client's function_denylist"))
        } else if functions::find(name).is_some() {
            self.functions.insert(name.to_owned());
            Ok(())
        } else {
            Err(format!("function {name:?} not defined"))
        }
    }
}
