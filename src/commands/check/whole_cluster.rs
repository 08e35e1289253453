//! The checks that cover every node, Auto Scaling group and app.

use std::time::Duration;

use anyhow::Result;
use futures::{StreamExt, TryStreamExt, stream};
use tokio::time::{Instant, sleep};

use crate::aws::Aws;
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

/// Agents spread their start-up checks over 15 s.
const REPORT_WAIT: Duration = seconds(30);

pub struct Cluster {
    pub nodes: Nodes,
    /// `None` if they could not be read.
    pub groups: Option<Vec<ClusterGroup>>,
    pub hooks: Vec<Finding>,
}

impl Cluster {
    /// `region` applies where no Node names one.
    pub async fn read(kubernetes: &Kubernetes, settings: &Settings, region: Option<String>) -> Result<Self> {
        let nodes = Nodes::read(kubernetes).await?;
        let policy = agents_config(kubernetes, nodes.pool_with_agents(), settings).await?.0.policy;
        let aws = Aws::connect_in(nodes.region().or(region)).await;
        let groups = async { inventory::with_hooks(&aws, nodes.groups(&aws).await?).await }.await;
        let hooks = match &groups {
            Ok(groups) => judge_groups(&policy, groups),
            Err(failure) if failure.is_throttled() => {
                vec![Finding::warning("Hooks", failure, "run lastcall check again")]
            }
            Err(failure) => vec![Finding::failed("Hooks", failure, "check your AWS credentials, and the way to AWS")],
        };
        Ok(Self {
            nodes,
            hooks,
            groups: groups.ok().map(|groups| groups.into_iter().map(|(group, _)| group).collect()),
        })
    }

    /// Whether the instance is known to be no node of this cluster, nor about to be one.
    pub fn is_outsider(&self, instance: &str) -> bool {
        let holds = |group: &ClusterGroup| group.no_agent.is_none() && group.facts.instances.contains(instance);
        !self.nodes.all.iter().flat_map(|node| &node.instance).any(|known| known.id == instance)
            && self.groups.as_ref().is_some_and(|groups| !groups.is_empty() && !groups.iter().any(holds))
    }

    /// Off the nodes, it adds what the agents have found, and waits for those that have only just started.
    pub async fn check_agents(&self, kubernetes: &Kubernetes, is_off_node: bool) -> Vec<Finding> {
        let pods = match kubernetes.agent_pods(None).await {
            Ok(pods) => pods,
            Err(failure) => return vec![Finding::skipped("Agents", failure)],
        };
        let level = if is_off_node { Level::Failed } else { Level::Warning };
        let mut findings = judge_agents(&self.nodes, &pods, level, Time::now());
        let meant = self.nodes.all.iter().filter(|node| node.is_meant_to_have_agent).count();
        if is_off_node && without_agent(&self.nodes, &pods).len() < meant {
            findings.extend(await_reports(kubernetes).await);
        }
        findings
    }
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
    let forecasts = async {
        let (forecaster, owners) = tokio::join!(Forecaster::new(kubernetes), kubernetes.pod_owners());
        let of_node = async |name: String| match kubernetes.node(&name).await? {
            Some(node) => forecaster.pods_of(&node, Notice::new(Cause::Requested, Source::Host, Time::now())).await,
            None => Ok(Vec::new()),
        };
        stream::iter(covering_nodes(owners?)).map(of_node).buffer_unordered(NODES_AT_ONCE).try_concat().await
    };
    forecasts.await.map_or_else(|error| vec![Finding::skipped("Apps", format!("{error:#}"))], |all| judge_apps(&all))
}
