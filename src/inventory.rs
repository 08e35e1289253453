//! Reads a whole cluster's Nodes, Auto Scaling groups and lifecycle hooks.

use std::collections::BTreeSet;

use futures::{StreamExt, TryStreamExt};

use crate::aws::{self, Aws, retry_throttled};
use crate::k8s::{self, Kubernetes};
use crate::model::Hooks;
use crate::model::coverage::{AgentPlacement, ClusterGroup, GroupsWithNodes, NodeSummary};

/// AWS publishes no rate limit for Auto Scaling, and drains need their share of it.
const READS_AT_ONCE: usize = 4;

#[derive(Default)]
pub struct Nodes {
    pub placement: AgentPlacement,
    pub all: Vec<NodeSummary>,
}

impl Nodes {
    pub async fn read(kubernetes: &Kubernetes) -> Result<Self, k8s::Failure> {
        let placement = kubernetes.agent_placement().await?;
        Ok(Self { all: kubernetes.node_summaries(&placement).await?, placement })
    }

    pub fn region(&self) -> Option<String> {
        self.all.iter().find_map(|node| node.region.clone())
    }

    /// A node pool whose agents have published their settings, if there is one.
    pub fn pool_with_agents(&self) -> &str {
        self.all.iter().find(|node| node.has_run_agent).map_or("", |node| &node.pool)
    }

    pub async fn with_groups(&self, aws: &Aws) -> Result<GroupsWithNodes<'_>, aws::Failure> {
        Ok(GroupsWithNodes::new(aws.all_groups().await?, &self.all))
    }

    /// The cluster's groups, under whatever names its Nodes show.
    pub async fn groups(&self, aws: &Aws) -> Result<Vec<ClusterGroup>, aws::Failure> {
        let groups = self.with_groups(aws).await?;
        let names: BTreeSet<String> = groups.cluster_names();
        Ok(groups.of_cluster(&names, &self.placement))
    }
}

/// In the order of `groups`.
pub async fn hooks_of(aws: &Aws, groups: Vec<String>) -> Result<Vec<Hooks>, aws::Failure> {
    let read = |group: String| async move { retry_throttled(|| aws.hooks(&group)).await };
    futures::stream::iter(groups).map(read).buffered(READS_AT_ONCE).try_collect().await
}

pub async fn with_hooks(aws: &Aws, groups: Vec<ClusterGroup>) -> Result<Vec<(ClusterGroup, Hooks)>, aws::Failure> {
    let hooks = hooks_of(aws, groups.iter().map(|group| group.facts.name.clone()).collect()).await?;
    Ok(groups.into_iter().zip(hooks).collect())
}
