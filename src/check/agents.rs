//! Whether each node has an agent, and what the agents have found out about their own AWS rights.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::Deserialize;

use super::{Finding, Level, name_some};
use crate::fleet::checks::start_up_rounds;
use crate::inventory::Nodes;
use crate::model::counted;
use crate::model::coverage::NodeSummary;
use crate::model::time::{Time, seconds, spell};

const CHECK: &str = "Agents";
const REPORT: &str = "Agents' checks";
/// A node gets this long to pull the image and start its agent.
const START_TIME: Duration = seconds(120);
/// An agent whose checks fail repeats them well within this, so an older failure is of a node that has gone.
const FAILURE_LASTS: Duration = seconds(15 * 60);

/// `pod_is_ready` is by node. An idle agent writes nothing, so only its pod shows that it is down.
pub fn without_agent<'a>(nodes: &'a Nodes, pod_is_ready: &BTreeMap<String, bool>) -> Vec<&'a NodeSummary> {
    let has_agent = |node: &NodeSummary| match pod_is_ready.get(&node.name) {
        Some(is_ready) => *is_ready && node.has_run_agent,
        None => node.has_run_agent && nodes.placement.daemon_set.is_none(),
    };
    nodes.all.iter().filter(|node| node.is_meant_to_have_agent && !has_agent(node)).collect()
}

/// `level` is that of a node that has long been Ready without one.
pub fn judge_agents(nodes: &Nodes, pod_is_ready: &BTreeMap<String, bool>, level: Level, now: Time) -> Vec<Finding> {
    let names = |nodes: &[&NodeSummary]| Vec::from_iter(nodes.iter().map(|node| node.name.clone()));
    let left_out = names(&Vec::from_iter(nodes.all.iter().filter(|node| !node.is_meant_to_have_agent)));
    let missing = without_agent(nodes, pod_is_ready);
    let running = nodes.all.len() - left_out.len() - missing.len();
    let is_overdue = |node: &&NodeSummary| node.ready_since.is_some_and(|since| now > since + START_TIME);
    let level = if running == 0 || missing.iter().any(is_overdue) { level } else { Level::Warning };
    let missing = names(&missing);
    let mut findings = vec![match missing.len() {
        0 => Finding::ok(CHECK, format!("{} with an agent", counted(running, "node"))),
        count => {
            let message = format!("no agent runs on {}: {}", counted(count, "node"), name_some(&missing));
            let fix = match nodes.placement.daemon_set {
                Some(_) => "see why with kubectl get pods --all-namespaces -o wide -l app.kubernetes.io/name=lastcall",
                None => "install the chart, or start the systemd unit there",
            };
            Finding { level, ..Finding::warning(CHECK, message, fix) }.naming(missing)
        }
    }];
    if !left_out.is_empty() {
        let message = format!("{} not meant to have one: {}", counted(left_out.len(), "node"), name_some(&left_out));
        findings.push(Finding::skipped(CHECK, message).naming(left_out));
    }
    findings
}

/// Only an agent can try the agents' credentials. `entries` are the shared ConfigMap's; `None` if no agent has reported.
pub fn judge_reports(entries: &BTreeMap<String, String>, now: Time) -> Option<Vec<Finding>> {
    let (mut findings, mut latest) = (Vec::<Finding>::new(), None);
    for round in start_up_rounds(entries) {
        let source = format!("as checked on {}, {} ago", round.by, spell(now.since(round.at)));
        let found = Vec::<Finding>::deserialize(round.findings.unwrap_or_default()).unwrap_or_default();
        let is_current = |finding: &Finding| finding.level < Level::Failed || now < round.at + FAILURE_LASTS;
        let needs_agent = |finding: &Finding| ["IAM", "AWS", "Queue", "Balancers"].contains(&finding.check.as_str());
        for finding in found.into_iter().filter(needs_agent).filter(is_current) {
            if !findings.iter().any(|known| known.message.starts_with(&finding.message)) {
                findings.push(Finding { message: format!("{} ({source})", finding.message), ..finding });
            }
        }
        latest = latest.max(Some((round.at, source)));
    }
    let (_, source) = latest?;
    findings.extend(findings.is_empty().then(|| Finding::ok(REPORT, format!("their AWS calls are allowed, {source}"))));
    Some(findings)
}

pub fn no_report() -> Finding {
    let fix = "run kubectl -n lastcall exec daemonset/lastcall -- lastcall check";
    Finding::warning(REPORT, "no agent has reported on its AWS rights; one in a dry run never does", fix)
}
