//! Lays out HCL2 in its usual style: two spaces of indent, and `=` and comments in columns.
//!
//! Only the space between tokens changes. Strings, heredocs, comments and line ends stay as they are.

use unicode_segmentation::UnicodeSegmentation;

use crate::source::{Cursor, Fault, Sources};
use crate::{Diagnostics, Source, hcl2};

/// Tokens of more than one sign.
const OPERATORS: &[&str] = &["...", "==", "!=", "<=", ">=", "=>", "&&", "||"];

/// Fails if the text is not HCL2.
pub fn format(file: &Source) -> Result<String, Diagnostics> {
    let mut sources = Sources::default();
    let lines = sources
        .open(file)
        .and_then(|cursor| hcl2::parse(cursor.clone()).and_then(|_| lines(cursor)));
    let lines = lines.map_err(|fault| sources.errors(vec![fault]))?;
    let mut open = Vec::new();
    let mut rows: Vec<_> =
        lines.iter().map(|line| Row::new(line, indent(line, &mut open))).collect();
    align(&mut rows, |row| &mut row.assignment);
    align(&mut rows, |row| &mut row.comment);
    Ok(rows.iter().zip(&lines).flat_map(|(row, line)| [&row.text, line.end]).collect())
}

#[derive(Default)]
struct Line<'a> {
    tokens: Vec<&'a str>,
    end: &'a str,
}

fn lines(mut cursor: Cursor<'_>) -> Result<Vec<Line<'_>>, Fault> {
    let (mut lines, mut line) = (Vec::new(), Line::default());
    loop {
        cursor.take_while(|c| c == ' ' || c == '\t');
        let start = cursor.at;
        if cursor.peek().is_none() || cursor.eat("\n") || cursor.eat("\r\n") {
            line.end = &cursor.text[start..cursor.at];
            lines.push(std::mem::take(&mut line));
            if start == cursor.at {
                return Ok(lines);
            }
        } else if !cursor.eat("\r") {
            skip_token(&mut cursor)?;
            let token = cursor.text[start..cursor.at].trim_end_matches('\r');
            cursor.at = start + token.len();
            line.tokens.push(token);
        }
    }
}

fn skip_token(cursor: &mut Cursor<'_>) -> Result<(), Fault> {
    if cursor.sees("#") || cursor.sees("//") {
        cursor.take_while(|c| c != '\n');
    } else if let Some(comment) = cursor.rest().strip_prefix("/*") {
        cursor.at += comment.find("*/").map_or(0, |end| end + "*/".len()) + "/*".len();
    } else if cursor.sees("<<") || cursor.peek().is_some_and(|c| c == '"' || c.is_ascii_digit()) {
        hcl2::skip_literal(cursor)?;
    } else if cursor.peek().is_some_and(hcl2::starts_name) {
        cursor.take_while(hcl2::continues_name);
    } else if !OPERATORS.iter().any(|operator| cursor.eat(operator)) {
        cursor.bump();
    }
    Ok(())
}

fn opens(token: &str) -> bool {
    matches!(token, "{" | "[" | "(")
}

fn closes(token: &str) -> bool {
    matches!(token, "}" | "]" | ")")
}

fn net_brackets(tokens: &[&str]) -> isize {
    tokens.iter().map(|token| isize::from(opens(token)) - isize::from(closes(token))).sum()
}

/// A line that opens several brackets is still one level. `open` holds how many each level opened.
fn indent(line: &Line, open: &mut Vec<isize>) -> usize {
    let mut net = net_brackets(&line.tokens);
    while net < 0
        && let Some(opened) = open.pop()
    {
        open.extend((opened + net > 0).then_some(opened + net));
        net = (opened + net).min(0);
    }
    let level = open.len();
    open.extend((net > 0).then_some(net));
    if line.tokens.is_empty() { 0 } else { 2 * level }
}

fn has_space_after(before: Option<&str>, token: &str, next: &str) -> bool {
    let is_name = |token: &str| token.starts_with(hcl2::starts_name);
    let ends_value = |token: &str| {
        closes(token) || token.starts_with(|c| hcl2::continues_name(c) && c != '-' || c == '"')
    };
    match (token, next) {
        (_, "(") if is_name(token) => false,
        (".", _) | (_, "." | "," | "...") | ("!", _) | ("{", "}") => false,
        (",", _) => true,
        ("in", _) if before.is_some_and(is_name) => true,
        (_, "[") if ends_value(token) && !token.starts_with('"') => false,
        ("-", _) => before.is_some_and(ends_value),
        ("{", _) | (_, "}") => true,
        _ => !opens(token) && !closes(next),
    }
}

/// A line, with the parts that go in columns not yet added to its text.
struct Row {
    text: String,
    assignment: String,
    comment: String,
}

impl Row {
    fn new(line: &Line, indent: usize) -> Self {
        let mut tokens = line.tokens.as_slice();
        let mut comment = String::new();
        if let [code @ .., last] = tokens
            && !code.is_empty()
            && (last.starts_with('#') || last.starts_with("//") || last.starts_with("/*"))
        {
            (tokens, comment) = (code, (*last).to_owned());
        }
        let equals = tokens
            .iter()
            .position(|token| *token == "=")
            .filter(|&at| at > 0 && net_brackets(&tokens[at..]) == 0);
        let (lead, assignment) = tokens.split_at(equals.unwrap_or(tokens.len()));
        Self { text: " ".repeat(indent) + &spaced(lead), assignment: spaced(assignment), comment }
    }
}

fn spaced(tokens: &[&str]) -> String {
    let mut text = String::new();
    for (index, token) in tokens.iter().enumerate() {
        let before = index.checked_sub(1).map(|index| tokens[index]);
        text.push_str(token);
        if tokens.get(index + 1).is_some_and(|next| has_space_after(before, token, next)) {
            text.push(' ');
        }
    }
    text
}

/// Adds a part to its row, in the same column as in the rows next to it that have that part.
fn align(rows: &mut [Row], part: fn(&mut Row) -> &mut String) {
    // Past this, one long line would push all of its neighbours off the screen.
    const WIDEST: usize = 1000;
    let width = |row: &Row| row.text.graphemes(true).count();
    let mut parts: Vec<_> = rows.iter_mut().map(|row| (std::mem::take(part(row)), row)).collect();
    for run in parts.split_mut(|(part, _)| part.is_empty()) {
        let column = run
            .iter()
            .map(|(_, row)| width(row))
            .filter(|&width| width <= WIDEST)
            .max()
            .unwrap_or(0);
        for (part, row) in run {
            row.text += &" ".repeat(column.saturating_sub(width(row)) + 1);
            row.text += part;
        }
    }
}
