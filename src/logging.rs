//! The log of the agent and of the gate.

use std::fmt;

use serde_json::Value;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::prelude::*;
use tracing_subscriber::registry::LookupSpan;

use crate::config::Logging;

/// Only our own lines: a library's may hold a URL or a whole object.
pub fn start(logging: Logging) {
    let ours = Targets::new().with_target("lastcall", logging.level).with_target("aws_config", Level::ERROR);
    let lines = tracing_subscriber::fmt::layer().with_target(false).with_writer(std::io::stderr);
    let lines = match logging.as_json {
        true => lines.json().flatten_event(true).map_event_format(ReportAsObject).boxed(),
        false => lines.boxed(),
    };
    tracing_subscriber::registry().with(lines).with(ours).init();
}

/// tracing's fields cannot nest, so the closing report comes as text.
struct ReportAsObject<F>(F);

impl<S, N, F> FormatEvent<S, N> for ReportAsObject<F>
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
    F: FormatEvent<S, N>,
{
    fn format_event(&self, context: &FmtContext<'_, S, N>, mut writer: Writer<'_>, event: &Event<'_>) -> fmt::Result {
        if event.metadata().fields().field("report").is_none() {
            return self.0.format_event(context, writer, event);
        }
        let mut text = String::new();
        self.0.format_event(context, Writer::new(&mut text), event)?;
        let mut line: Value = serde_json::from_str(&text).map_err(|_| fmt::Error)?;
        if let Some(report) = line.get_mut("report") {
            *report = serde_json::from_str(report.as_str().unwrap_or_default()).map_err(|_| fmt::Error)?;
        }
        writeln!(writer, "{line}")
    }
}
