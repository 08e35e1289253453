//! `lastcall drain`: asks agents through the annotation, and follows their condition.

mod preview;

use std::cell::Cell;
use std::time::Duration;

use anyhow::Result;
use futures::StreamExt;
use serde::Serialize;
use serde_json::json;
use tokio::time::{Instant, sleep};

use super::print::{self, Progress, Tone, paint, plain};
use super::{chosen_nodes, connect_to_agents};
use crate::config::cli::{DrainArguments, Format};
use crate::k8s::{Access, Kubernetes};
use crate::model::names::DRAIN_REQUEST;
use crate::model::notice::Cause;
use crate::model::time::{Time, millis, seconds, spell};
use crate::model::{Drain, Harm, Mistake, Node, Saved, counted, harm_summary};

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

pub async fn run(access: &Access, arguments: &DrainArguments) -> Result<bool> {
    let DrainArguments { nodes, max_unavailable, deadline, .. } = arguments;
    let format = arguments.output.format;
    if max_unavailable.of(1) == 0 {
        return Err(Mistake("--max-unavailable: no node could drain under a limit of 0".into()).into());
    }
    let kubernetes = connect_to_agents(access, false).await?;
    let mut nodes = chosen_nodes(&kubernetes, nodes).await?;
    if let Some(within) = deadline.filter(|_| !arguments.yes) {
        let forced = preview::forced_pods(&kubernetes, &nodes, within).await?;
        if !preview::confirm(&forced, within)? {
            match format {
                Format::Json => print::json(&json!({"ok": false, "would_force": forced})),
                Format::Text => print::line("Nothing was changed."),
            }
            return Ok(false);
        }
    }
    // The last pods are still stopping at the deadline.
    let timeout = arguments.timeout.max(deadline.map(|within| within + seconds(60)).unwrap_or_default());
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
            false => drain_one(&kubernetes, node, *deadline, timeout)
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

async fn drain_one(
    kubernetes: &Kubernetes,
    node: &Node,
    within: Option<Duration>,
    timeout: Duration,
) -> Result<(Verdict, String)> {
    let (name, began) = (&node.name, Instant::now());
    let deadline = within.map(|within| Time::now() + within);
    // A request that is under way keeps its deadline, and a new one does not inherit an old one.
    kubernetes.request_drain(name, true, (deadline.is_some() || !node.drain_requested).then_some(deadline)).await?;
    let mut asked_for = deadline;
    let (mut progress, mut has_answered) = (Progress::new(name), false);
    loop {
        let news = match kubernetes.node(name).await {
            Ok(None) => return Ok((Verdict::Deleted, "the Node no longer exists".into())),
            Ok(Some(node)) if !node.drain_requested => {
                return Ok((Verdict::Withdrawn, format!("someone removed {DRAIN_REQUEST}")));
            }
            Ok(Some(node)) => {
                // What a dead agent or an earlier instance left on the Node is no answer.
                let is_paused = |saved: &Saved| saved.drain.as_ref().is_some_and(|drain| drain.paused.is_some());
                let saved = node.saved.as_ref().filter(|saved| {
                    (node.cordoned || is_paused(saved)) && Some(saved.instance.as_str()) == node.instance_id()
                });
                let is_taken_up = saved.is_some_and(|saved| saved.notices.contains_key(Cause::Requested.name()));
                has_answered |= is_taken_up;
                let is_heard = |at: &mut Time| {
                    saved.is_some_and(|saved| saved.notices.values().any(|heard| heard.deadline() == Some(*at)))
                };
                if let Some(asked) = asked_for.take_if(is_heard)
                    && let Some(earlier) = node.drain().and_then(|drain| drain.deadline).filter(|at| *at < asked)
                {
                    print::progress(format!("{name}: AWS's deadline of {earlier} comes first, and cannot be put off"));
                }
                match node.condition.filter(|_| is_taken_up) {
                    Some(condition) if condition.drained && node.excluded => {
                        print::progress(format!(
                            "{name}: {} in {}",
                            paint(Tone::Good, "drained"),
                            spell(began.elapsed())
                        ));
                        return Ok((
                            Verdict::Drained,
                            node.saved.and_then(|saved| saved.drain).map(outcome).unwrap_or_default(),
                        ));
                    }
                    Some(condition) if condition.reason != crate::model::Condition::WATCHING => {
                        // The first wait is the weightiest, and the rest change every second.
                        let waits = condition.message.trim_start_matches("requested: ");
                        waits.split("; ").next().unwrap_or(waits).to_owned()
                    }
                    None if !has_answered && began.elapsed() > ANSWER_WAIT.min(timeout) => {
                        // An agent that came later would otherwise drain the node with nobody watching.
                        kubernetes.request_drain(name, false, Some(None)).await?;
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

fn outcome(drain: Drain) -> String {
    let end = drain.finished.unwrap_or_else(Time::now);
    let hurt: Vec<Harm> = drain.hurt.into_iter().map(|harm| harm.until(end)).collect();
    format!("{}; {}", harm_summary(&hurt), drain.tally)
}
