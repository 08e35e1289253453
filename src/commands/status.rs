//! `lastcall status`.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use kube::api::ListParams;
use serde::Serialize;
use serde_json::json;

use super::print::{self, Tone, paint, plain};
use crate::config::cli::Format;
use crate::k8s::raw::{Raw, core};
use crate::k8s::{Kubernetes, facts};
use crate::model::notice::Cause;
use crate::model::time::{Time, spell};
use crate::model::{Condition, Node, counted};

const AGENT_PODS: &str = "app.kubernetes.io/name=lastcall";

const NO_AGENT: &str = "no-agent";
const AGENT_DOWN: &str = "agent-down";

#[derive(Serialize)]
struct Row {
    node: String,
    instance: Option<String>,
    state: String,
    causes: BTreeSet<Cause>,
    since: Option<Time>,
    deadline: Option<Time>,
    message: String,
}

pub async fn run(selector: Option<&str>, all: bool, format: Format) -> Result<bool> {
    let kubernetes = Kubernetes::connect(None).await?;
    // An idle agent writes nothing, so only its pod shows that it is down. A systemd unit has none.
    let readiness = |raw: Raw| Some(facts::pod(raw)).and_then(|pod| Some((pod.node?, pod.ready_since.is_some())));
    let pod_kind = core("Pod");
    let pods = kubernetes.list(&pod_kind, "", ListParams::default().labels(AGENT_PODS).match_any(), readiness);
    let (nodes, pods) = tokio::join!(super::selected_nodes(&kubernetes, selector.unwrap_or_default()), pods);
    let mut pod_is_ready: BTreeMap<String, bool> = BTreeMap::new();
    for (node, is_ready) in pods.unwrap_or_default() {
        *pod_is_ready.entry(node).or_default() |= is_ready;
    }
    let mut rows: Vec<Row> = nodes?.into_iter().map(|node| row(pod_is_ready.get(&node.name).copied(), node)).collect();
    rows.sort_by_key(|row| (row.since.is_none(), row.is(Condition::WATCHING)));

    let agents = rows.iter().filter(|row| !row.is(NO_AGENT) && !row.is(AGENT_DOWN)).count();
    let drains = rows.iter().filter(|row| row.since.is_some() && !row.is(Condition::DRAINED)).count();
    if format == Format::Json {
        print::json(&json!({"agents": agents, "drains": drains, "nodes": rows}));
        return Ok(true);
    }
    let shown: Vec<&Row> = rows.iter().filter(|row| all || !row.is(Condition::WATCHING)).collect();
    if !shown.is_empty() {
        print::table(["NODE", "STATE", "FOR", "DETAIL"], shown.into_iter().map(Row::cells));
        print::line("");
    }
    print::line(format!(
        "{}, {}, {} under way.",
        counted(rows.len(), "node"),
        counted(agents, "agent"),
        counted(drains, "drain")
    ));
    Ok(true)
}

fn row(pod_is_ready: Option<bool>, node: Node) -> Row {
    let drain = node.saved.as_ref().and_then(|saved| saved.drain.clone());
    let (state, message) = match (&node.condition, pod_is_ready) {
        (_, Some(false)) => (AGENT_DOWN.to_owned(), "its lastcall pod is not ready".to_owned()),
        (Some(condition), _) if node.agent.is_some() => (condition.reason.to_lowercase(), condition.message.clone()),
        _ => (NO_AGENT.to_owned(), "no agent has run here".to_owned()),
    };
    Row {
        instance: node.instance_id().map(str::to_owned),
        node: node.name,
        state,
        since: drain.as_ref().map(|drain| drain.started),
        deadline: drain.as_ref().and_then(|drain| drain.deadline),
        causes: drain.map(|drain| drain.causes).unwrap_or_default(),
        message,
    }
}

impl Row {
    fn is(&self, state: &str) -> bool {
        self.state.eq_ignore_ascii_case(state)
    }

    fn cells(&self) -> [String; 4] {
        let tones = [
            (Condition::WATCHING, Tone::Quiet),
            (Condition::DRAINED, Tone::Good),
            (Condition::BLOCKED, Tone::Bad),
            (NO_AGENT, Tone::Bad),
            (AGENT_DOWN, Tone::Bad),
        ];
        let tone = tones.into_iter().find(|(state, _)| self.is(state)).map_or(Tone::Notable, |(_, tone)| tone);
        let now = Time::now();
        let left = self
            .deadline
            .filter(|_| !self.is(Condition::DRAINED))
            .map(|deadline| format!(" ({} left)", spell(deadline.since(now))));
        let since = self.since.map_or("-".to_owned(), |since| spell(now.since(since)));
        [self.node.clone(), paint(tone, &plain(&self.state)), since, plain(&self.message) + &left.unwrap_or_default()]
    }
}
