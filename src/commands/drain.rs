//! `lastcall drain`: asks agents through the annotation, and follows their condition.

use std::cell::Cell;
use std::time::Duration;

use anyhow::Result;
use futures::StreamExt;
use serde::Serialize;
use serde_json::json;
use tokio::time::{Instant, sleep};

use super::print::{self, Progress, Tone, paint, plain};
use super::{Mistake, named_nodes, selected_nodes};
use crate::config::cli::Format;
use crate::k8s::Kubernetes;
use crate::model::names::DRAIN_REQUEST;
use crate::model::notice::Cause;
use crate::model::time::{millis, seconds, spell};
use crate::model::{Amount, Node, counted};

/// An agent answers within a second. This allows for one that is restarting.
const ANSWER_WAIT: Duration = seconds(15);
const POLL: Duration = millis(250);

#[derive(Serialize)]
struct Ending {
    node: String,
    result: Verdict,
    seconds: f64,
    message: String,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
enum Verdict {
    Drained,
    Deleted,
    TimedOut,
    NoAgent,
    Withdrawn,
    Failed,
    NotStarted,
}

impl Verdict {
    fn is_success(self) -> bool {
        matches!(self, Self::Drained | Self::Deleted)
    }
}

pub async fn run(
    names: &[String],
    selector: Option<&str>,
    max_unavailable: Amount,
    timeout: Duration,
    format: Format,
) -> Result<bool> {
    if max_unavailable.of(1) == 0 {
        return Err(Mistake("--max-unavailable: no node could drain under a limit of 0".into()).into());
    }
    let kubernetes = Kubernetes::connect(None).await?;
    let mut nodes = match selector {
        Some(selector) => selected_nodes(&kubernetes, selector).await?,
        None => named_nodes(&kubernetes, names).await?,
    };
    if nodes.is_empty() {
        return Err(Mistake("no Node matches the selector".into()).into());
    }
    // Those that an earlier run left draining already count against the limit.
    nodes.sort_by_key(|node| !node.drain_requested);
    let at_once = max_unavailable.of(nodes.len() as u32) as usize;
    print::progress(format!("draining {}, {} at a time", counted(nodes.len(), "node"), at_once.min(nodes.len())));

    // A node that fails may stay unavailable, so no more are started.
    let has_failed = Cell::new(false);
    let drain = async |node: &Node| {
        let began = Instant::now();
        let (result, message) = match has_failed.get() {
            true => (Verdict::NotStarted, "an earlier node failed".to_owned()),
            false => drain_one(&kubernetes, &node.name, timeout)
                .await
                .unwrap_or_else(|error| (Verdict::Failed, format!("{error:#}"))),
        };
        has_failed.set(has_failed.get() || !result.is_success());
        Ending { node: node.name.clone(), result, seconds: began.elapsed().as_millis() as f64 / 1000.0, message }
    };
    let endings: Vec<Ending> = futures::stream::iter(&nodes).map(drain).buffer_unordered(at_once).collect().await;

    if format == Format::Json {
        print::json(&json!({"ok": !has_failed.get(), "nodes": endings}));
    } else {
        let row = |ending: &Ending| {
            let tone = if ending.result.is_success() { Tone::Good } else { Tone::Bad };
            let result = paint(tone, json!(ending.result).as_str().unwrap_or_default());
            [ending.node.clone(), result, spell(Duration::from_secs_f64(ending.seconds)), plain(&ending.message)]
        };
        print::table(["NODE", "RESULT", "TIME", "DETAIL"], endings.iter().map(row));
    }
    Ok(!has_failed.get())
}

async fn drain_one(kubernetes: &Kubernetes, name: &str, timeout: Duration) -> Result<(Verdict, String)> {
    let began = Instant::now();
    kubernetes.annotate_node(name, DRAIN_REQUEST, Some("true")).await?;
    let (mut progress, mut has_answered) = (Progress::new(name), false);
    loop {
        let news = match kubernetes.node(name).await {
            Ok(None) => return Ok((Verdict::Deleted, "the Node no longer exists".into())),
            Ok(Some(node)) if !node.drain_requested => {
                return Ok((Verdict::Withdrawn, format!("someone removed {DRAIN_REQUEST}")));
            }
            Ok(Some(node)) => {
                // What a dead agent or an earlier instance left on the Node is no answer.
                let saved = node
                    .saved
                    .as_ref()
                    .filter(|saved| node.cordoned && Some(saved.instance.as_str()) == node.instance_id());
                let is_taken_up = saved.is_some_and(|saved| saved.notices.contains_key(Cause::Requested.name()));
                has_answered |= is_taken_up;
                match node.condition.filter(|_| is_taken_up) {
                    Some(condition) if condition.drained && node.excluded => {
                        print::progress(format!(
                            "{name}: {} in {}",
                            paint(Tone::Good, "drained"),
                            spell(began.elapsed())
                        ));
                        return Ok((
                            Verdict::Drained,
                            node.saved
                                .and_then(|saved| saved.drain)
                                .map(|drain| drain.tally.to_string())
                                .unwrap_or_default(),
                        ));
                    }
                    Some(condition) if condition.reason != crate::model::Condition::WATCHING => {
                        // The first wait is the weightiest, and the rest change every second.
                        let waits = condition.message.trim_start_matches("requested: ");
                        waits.split("; ").next().unwrap_or(waits).to_owned()
                    }
                    None if !has_answered && began.elapsed() > ANSWER_WAIT.min(timeout) => {
                        // An agent that came later would otherwise drain the node with nobody watching.
                        kubernetes.annotate_node(name, DRAIN_REQUEST, None).await?;
                        return Ok((Verdict::NoAgent, "no agent answered, so the request was withdrawn".into()));
                    }
                    _ => progress.shown().to_owned(),
                }
            }
            Err(failure) => failure.to_string(),
        };
        progress.show(news);
        if began.elapsed() > timeout + POLL * 2 {
            return Ok((Verdict::TimedOut, format!("still draining; waiting for {}", progress.shown())));
        }
        // A long drain is not worth four calls a second.
        sleep((began.elapsed() / 30).clamp(POLL, seconds(2))).await;
    }
}
