//! Tables and colour. Colour is stripped unless the output is a terminal.

use std::io::Write;

use anstyle::{AnsiColor, Style};
use comfy_table::{ColumnConstraint, ContentArrangement, Table, presets};
use serde::Serialize;

use crate::check::{Finding, Level};
use crate::model::Mistake;

#[derive(Clone, Copy)]
pub enum Tone {
    Good,
    Notable,
    Bad,
    Quiet,
}

pub fn paint(tone: Tone, text: &str) -> String {
    let style = match tone {
        Tone::Good => AnsiColor::Green.on_default(),
        Tone::Notable => AnsiColor::Yellow.on_default(),
        Tone::Bad => AnsiColor::Red.on_default().bold(),
        Tone::Quiet => Style::new().dimmed(),
    };
    format!("{style}{text}{style:#}")
}

/// Text from the cluster, which must not steer the terminal.
pub fn plain(text: &str) -> String {
    text.replace(char::is_control, " ")
}

/// A closed pipe, as after `| head`, is not an error.
pub fn line(text: impl std::fmt::Display) {
    try_line(text);
}

/// Returns whether the pipe is still open.
pub fn try_line(text: impl std::fmt::Display) -> bool {
    writeln!(anstream::stdout(), "{text}").is_ok()
}

pub fn progress(text: impl std::fmt::Display) {
    let _ = writeln!(anstream::stderr(), "{text}");
}

/// Asks on stderr, so that the question shows while the result goes to a pipe. `asker` is the command or flag that asks.
pub fn confirm(question: &str, asker: &str) -> anyhow::Result<bool> {
    progress(format!("{question} [y/N]"));
    let mut answer = String::new();
    if std::io::stdin().read_line(&mut answer)? == 0 {
        anyhow::bail!(Mistake(format!("{asker} needs an answer, or --yes; nothing was changed")));
    }
    Ok(matches!(answer.trim().to_lowercase().as_str(), "y" | "yes"))
}

/// Shows what one node waits for, whenever that changes.
pub struct Progress<'a> {
    node: &'a str,
    shown: String,
}

impl<'a> Progress<'a> {
    pub fn new(node: &'a str) -> Self {
        Self { node, shown: String::new() }
    }

    pub fn show(&mut self, text: String) {
        if text != self.shown {
            progress(format!("{}: {}", self.node, plain(&text)));
            self.shown = text;
        }
    }

    pub fn shown(&self) -> &str {
        &self.shown
    }
}

pub fn json(value: &impl Serialize) {
    line(serde_json::to_string_pretty(value).unwrap_or_default());
}

/// On a terminal, the last column wraps, or goes on lines of its own, so that no name is broken.
/// Elsewhere each row is one whole line, for `grep`.
pub fn table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) {
    const LEAST_FOR_LAST_COLUMN: u16 = 24;
    let mut rows: Vec<[String; N]> = rows.into_iter().collect();
    let width = Table::new().width();
    // A long text that only repeats the row above is left out.
    for index in (1..rows.len()).rev().filter(|_| width.is_some()) {
        if rows[index][N - 1] == rows[index - 1][N - 1] && rows[index][N - 1].len() > LEAST_FOR_LAST_COLUMN.into() {
            rows[index][N - 1] = "as above".to_owned();
        }
    }
    let mut table = laid_out(&header, rows.iter().map(|row| row.as_slice()));
    let widths = table.column_max_content_widths();
    let needed = widths[..N - 1]
        .iter()
        .fold(widths[N - 1].min(LEAST_FOR_LAST_COLUMN), |sum, width| sum.saturating_add(width + 2));
    if width.is_none_or(|width| needed <= width) {
        return line(table.trim_fmt());
    }
    table = laid_out(&header[..N - 1], rows.iter().map(|row| &row[..N - 1]));
    let details = [None].into_iter().chain(rows.iter().map(|row| Some(&row[N - 1])));
    for (names, detail) in table.set_content_arrangement(ContentArrangement::Disabled).lines().zip(details) {
        line(names.trim_end());
        detail.into_iter().for_each(|detail| line(format!("    {detail}")));
    }
}

fn laid_out<'r>(header: &[&str], rows: impl Iterator<Item = &'r [String]>) -> Table {
    let mut table = Table::new();
    table.load_preset(presets::NOTHING).set_content_arrangement(ContentArrangement::Dynamic);
    table.set_header(header.iter().map(|title| paint(Tone::Quiet, title))).add_rows(rows);
    for column in table.column_iter_mut() {
        column.set_padding((0, 0));
        if column.index + 1 < header.len() {
            column.set_padding((0, 2)).set_constraint(ColumnConstraint::ContentWidth);
        }
    }
    table
}

pub fn findings(findings: &[Finding]) {
    let rows = findings.iter().map(|finding| {
        let level = match finding.level {
            Level::Ok => paint(Tone::Good, "ok"),
            Level::Skipped => paint(Tone::Quiet, "skipped"),
            Level::Warning => paint(Tone::Notable, "warning"),
            Level::Failed => paint(Tone::Bad, "FAILED"),
        };
        let fix = finding.fix.as_ref().map(|fix| format!("\nFix: {}", plain(fix))).unwrap_or_default();
        [finding.check.clone(), level, plain(&finding.message) + &fix]
    });
    table(["CHECK", "RESULT", "DETAIL"], rows);
}
