//! `lastcall status`.

mod waits;

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::Result;
use serde::Serialize;
use serde_json::json;

use super::print::{self, Tone, paint, plain};
use crate::config::cli::{Format, StatusArguments};
use crate::k8s::{Access, Kubernetes};
use crate::model::notice::{Cause, names_of};
use crate::model::time::{Time, seconds, spell};
use crate::model::{Condition, Mistake, Node, counted};
use waits::Waits;

const NO_AGENT: &str = "no-agent";
const AGENT_DOWN: &str = "agent-down";

const NODE_POLL: Duration = seconds(1);
/// It lists every Node.
const CLUSTER_POLL: Duration = seconds(5);

#[derive(PartialEq, Serialize)]
struct Row {
    node: String,
    instance: Option<String>,
    state: String,
    causes: BTreeSet<Cause>,
    since: Option<Time>,
    deadline: Option<Time>,
    paused: bool,
    message: String,
}

#[derive(PartialEq, Serialize)]
struct Status {
    agents: usize,
    drains: usize,
    cluster_paused_since: Option<Time>,
    nodes: Vec<Row>,
    /// Where one Node was named.
    #[serde(flatten)]
    waits: Option<Waits>,
}

pub async fn run(access: &Access, arguments: &StatusArguments) -> Result<bool> {
    let kubernetes = super::connect_to_agents(access, false).await?;
    let mut shown = read(&kubernetes, arguments).await?;
    let mut is_open = show(&shown, arguments);
    while arguments.watch && is_open {
        tokio::time::sleep(if arguments.node.is_some() { NODE_POLL } else { CLUSTER_POLL }).await;
        match read(&kubernetes, arguments).await {
            Ok(status) if status == shown => {}
            Ok(status) => (is_open, shown) = (show(&status, arguments), status),
            Err(error) if error.is::<Mistake>() => {
                print::progress("The Node has gone. lastcall history shows how its drain ended.");
                break;
            }
            Err(error) => print::progress(format!("{error:#}; trying again")),
        }
    }
    Ok(true)
}

async fn read(kubernetes: &Kubernetes, arguments: &StatusArguments) -> Result<Status> {
    let name = arguments.node.as_deref().map(super::node_name).transpose()?;
    let nodes = async {
        match &name {
            Some(name) => super::named_node(kubernetes, name).await.map(|node| vec![node]),
            None => super::selected_nodes(kubernetes, arguments.selector.as_deref().unwrap_or_default()).await,
        }
    };
    // An idle agent writes nothing, so only its pod shows that it is down.
    let (nodes, pods, pause) = tokio::join!(nodes, kubernetes.agent_pods(name.as_deref()), kubernetes.cluster_pause());
    let (nodes, pod_is_ready) = (nodes?, pods.unwrap_or_default());
    let waits = name.and(nodes.first()).map(|node| Waits::of(&node.name, node.drain()));
    let mut rows: Vec<Row> = nodes.into_iter().map(|node| row(pod_is_ready.get(&node.name).copied(), node)).collect();
    rows.sort_by_key(|row| (row.since.is_none(), row.is(Condition::WATCHING)));
    Ok(Status {
        agents: rows.iter().filter(|row| !row.is(NO_AGENT) && !row.is(AGENT_DOWN)).count(),
        drains: rows.iter().filter(|row| row.since.is_some() && !row.is(Condition::DRAINED)).count(),
        cluster_paused_since: pause.unwrap_or_default(),
        nodes: rows,
        waits,
    })
}

/// Returns whether anything still reads the output.
fn show(status: &Status, arguments: &StatusArguments) -> bool {
    match (arguments.output.format, arguments.watch) {
        (Format::Json, true) => return print::try_line(json!(status)),
        (Format::Json, false) => print::json(status),
        (Format::Text, _) => status.print(arguments.all),
    }
    !arguments.watch || print::try_line("")
}

impl Status {
    fn print(&self, all: bool) {
        let is_shown = |row: &&Row| all || self.waits.is_some() || row.paused || !row.is(Condition::WATCHING);
        let shown: Vec<&Row> = self.nodes.iter().filter(is_shown).collect();
        let cells = |row: &&Row| row.cells(self.waits.as_ref().is_some_and(|waits| !waits.is_empty()));
        if !shown.is_empty() {
            print::table(["NODE", "STATE", "FOR", "DETAIL"], shown.iter().map(cells));
        }
        match &self.waits {
            Some(waits) => waits.print(),
            None => {
                let (nodes, agents) = (counted(self.nodes.len(), "node"), counted(self.agents, "agent"));
                let gap = if shown.is_empty() { "" } else { "\n" };
                print::line(format!("{gap}{nodes}, {agents}, {} under way.", counted(self.drains, "drain")));
            }
        }
        if let Some(since) = self.cluster_paused_since {
            let age = spell(Time::now().since(since));
            print::line(paint(
                Tone::Notable,
                &format!("The cluster has been paused for {age}. lastcall resume ends that."),
            ));
        }
    }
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
        paused: node.paused,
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

    /// With `has_waits` a table of them follows, so the message would only repeat it.
    fn cells(&self, has_waits: bool) -> [String; 4] {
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
        let mut detail = if has_waits && !self.is(AGENT_DOWN) { names_of(&self.causes) } else { plain(&self.message) };
        detail.extend(
            left.as_deref()
                .into_iter()
                .chain((self.paused && !self.is(Condition::PAUSED)).then_some(" (this node is paused)")),
        );
        [self.node.clone(), paint(tone, &plain(&self.state)), since, detail]
    }
}
