//! The checks that cover every node, Auto Scaling group and app.

use std::time::Duration;

use anyhow::Result;
use futures::{StreamExt, stream};
use tokio::time::{Instant, sleep};

use crate::aws::{self, Aws};
use crate::check::agents::{judge_agents, judge_reports, no_report, without_agent};
use crate::check::apps::{covering_nodes, judge_apps};
use crate::check::hooks::judge_groups;
use crate::check::{Finding, Level};
use crate::commands::forecast::{Forecaster, NODES_AT_ONCE};
use crate::commands::{agents_config, print};
use crate::config::cli::Settings;
use crate::inventory::{self, Nodes};
use crate::k8s::Kubernetes;
use crate::model::coverage::ClusterGroup;
use crate::model::names::SHARED;
use crate::model::notice::{Cause, Notice, Source};
use crate::model::time::{Time, seconds};
use crate::model::{Hooks, Policy};

/// Agents spread their start-up checks over 15 s.
const REPORT_WAIT: Duration = seconds(30);

pub struct Cluster {
    nodes: Nodes,
    policy: Policy,
    groups: Result<Vec<(ClusterGroup, Hooks)>, aws::Failure>,
}

impl Cluster {
    /// `region` applies where no Node names one.
    pub async fn read(kubernetes: &Kubernetes, settings: &Settings, region: Option<String>) -> Result<Self> {
        let nodes = Nodes::read(kubernetes).await?;
        let policy = agents_config(kubernetes, nodes.pool_with_agents(), settings).await?.0.policy;
        let aws = Aws::connect_in(nodes.region().or(region)).await;
        let groups = async { inventory::with_hooks(&aws, nodes.groups(&aws).await?).await }.await;
        Ok(Self { nodes, policy, groups })
    }

    pub fn check_hooks(&self, is_off_node: bool) -> Vec<Finding> {
        match &self.groups {
            Ok(groups) => judge_groups(&self.policy, groups, level_of_gap(is_off_node)),
            Err(failure) if failure.is_throttled() => {
                vec![Finding::warning("Hooks", failure, "run lastcall check again")]
            }
            Err(failure) => vec![Finding::failed("Hooks", failure, "check your AWS credentials, and the way to AWS")],
        }
    }

    /// Whether the instance is known to be no node of this cluster, nor about to be one.
    pub fn is_outsider(&self, instance: &str) -> bool {
        let holds =
            |(group, _): &(ClusterGroup, Hooks)| group.no_agent.is_none() && group.facts.instances.contains(instance);
        !self.nodes.all.iter().flat_map(|node| &node.instance).any(|known| known.id == instance)
            && self.groups.as_ref().is_ok_and(|groups| !groups.is_empty() && !groups.iter().any(holds))
    }

    /// Off the nodes, it adds what the agents have found, and waits for those that have only just started.
    pub async fn check_agents(&self, kubernetes: &Kubernetes, is_off_node: bool) -> Vec<Finding> {
        let level = level_of_gap(is_off_node);
        let pods = match kubernetes.agent_pods(None).await {
            Ok(pods) => pods,
            Err(failure) => {
                return vec![Finding { level, ..Finding::warning("Agents", failure, "fix the access to Kubernetes") }];
            }
        };
        let mut findings = judge_agents(&self.nodes, &pods, level, Time::now());
        let meant = self.nodes.all.iter().filter(|node| node.is_meant_to_have_agent).count();
        if is_off_node && without_agent(&self.nodes, &pods).len() < meant {
            findings.extend(await_reports(kubernetes).await);
        }
        findings
    }
}

/// A check of one node only warns of what the rest of the cluster lacks.
fn level_of_gap(is_off_node: bool) -> Level {
    if is_off_node { Level::Failed } else { Level::Warning }
}

async fn await_reports(kubernetes: &Kubernetes) -> Vec<Finding> {
    let (began, mut progress) = (Instant::now(), print::Progress::new("agents"));
    while began.elapsed() < REPORT_WAIT {
        match kubernetes.config_map(SHARED).await.map(|shared| judge_reports(&shared.entries, Time::now())) {
            Ok(Some(findings)) => return findings,
            Ok(None) => progress.show("waiting for their start-up checks".into()),
            Err(_) => break,
        }
        sleep(seconds(1)).await;
    }
    vec![no_report()]
}

/// Plans a drain of enough nodes to meet every app once.
pub async fn check_apps(kubernetes: &Kubernetes) -> Vec<Finding> {
    let (forecaster, owners) = tokio::join!(Forecaster::new(kubernetes), kubernetes.pod_owners());
    let of_node = async |name: String| match kubernetes.node(&name).await? {
        Some(node) => forecaster.pods_of(&node, Notice::new(Cause::Requested, Source::Host, Time::now())).await,
        None => Ok(Vec::new()),
    };
    let results: Vec<Result<_>> = match owners {
        Ok(owners) => stream::iter(covering_nodes(owners)).map(of_node).buffer_unordered(NODES_AT_ONCE).collect().await,
        Err(failure) => vec![Err(failure.into())],
    };
    let failure = results.iter().find_map(|result| result.as_ref().err());
    let gap = failure
        .map(|error| Finding::warning("Apps", format!("some were not judged: {error:#}"), "run lastcall check again"));
    gap.into_iter().chain(judge_apps(&Vec::from_iter(results.into_iter().flatten().flatten()))).collect()
}
