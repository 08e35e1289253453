//! Where the cluster's agents are, and where they should be.

use std::collections::{BTreeMap, BTreeSet};

use kube::api::ListParams;
use serde::Deserialize;

use super::raw::{Nothing, Raw, core, resource};
use super::{Failure, Kubernetes, facts, scheduling};
use crate::model::coverage::{AgentPlacement, Distribution, NodeSummary};
use crate::model::names::{INSTANCE_LABEL, NAME_LABEL, SHARED};
use crate::model::{Labels, Pod};

#[derive(Default, Deserialize)]
#[serde(default)]
struct DaemonSetSpec {
    template: Raw,
}

fn labelled_as_agents() -> ListParams {
    ListParams::default().labels(&format!("{NAME_LABEL}=lastcall")).match_any()
}

impl Kubernetes {
    /// The namespaces that have the DaemonSet, or the ConfigMap that agents under systemd make too. A listing that is
    /// refused adds none.
    pub async fn agent_namespaces(&self) -> BTreeSet<String> {
        let (daemon_set, config_map) = (resource("apps", "v1", "DaemonSet"), core("ConfigMap"));
        let find = async |kind, params: ListParams| {
            let mut found = BTreeSet::new();
            let add = |raw: Raw<Nothing, Nothing>| found.extend(raw.metadata.namespace);
            drop(self.visit_metadata(kind, params, add).await);
            found
        };
        let (installed, used) = tokio::join!(
            find(&daemon_set, labelled_as_agents()),
            find(&config_map, ListParams::default().fields(&format!("metadata.name={SHARED}")).match_any())
        );
        &installed | &used
    }

    pub async fn agent_placement(&self) -> Result<AgentPlacement, Failure> {
        let placement =
            |raw: Raw<DaemonSetSpec, Nothing>| Some(scheduling::placement(&raw.spec.template.spec, "", &Labels::new()));
        let mut found = self.list(&resource("apps", "v1", "DaemonSet"), "", labelled_as_agents(), placement).await?;
        Ok(AgentPlacement { daemon_set: found.pop() })
    }

    /// Whether the agent's pod is ready, on each node that has one or on that one. A systemd unit has no pod.
    pub async fn agent_pods(&self, node: Option<&str>) -> Result<BTreeMap<String, bool>, Failure> {
        let params =
            ListParams { field_selector: node.map(|name| format!("spec.nodeName={name}")), ..labelled_as_agents() };
        let mut is_ready = BTreeMap::<String, bool>::new();
        let add = |raw: Raw| {
            let Pod { node, ready_since, .. } = facts::pod(raw);
            node.into_iter().for_each(|node| *is_ready.entry(node).or_default() |= ready_since.is_some());
        };
        self.visit(&core("Pod"), "", params, add).await?;
        Ok(is_ready)
    }

    pub async fn has_daemon_set(&self, namespace: &str, name: &str) -> Result<bool, Failure> {
        let params = ListParams::default().fields(&format!("metadata.name={name}"));
        let kind = resource("apps", "v1", "DaemonSet");
        Ok(!self.list(&kind, namespace, params, |_: Raw<Nothing, Nothing>| Some(())).await?.is_empty())
    }

    pub async fn node_summaries(&self, placement: &AgentPlacement) -> Result<Vec<NodeSummary>, Failure> {
        self.list(&core("Node"), "", ListParams::default(), |raw| Some(summary(raw, placement))).await
    }
}

fn summary(raw: Raw, placement: &AgentPlacement) -> NodeSummary {
    let none = Labels::new();
    let labels = raw.metadata.labels.as_ref().unwrap_or(&none);
    let has = |start: &str| labels.keys().any(|key| key.starts_with(start));
    let is_eks = raw.status.node_info.kubelet_version.contains("-eks-") || has("eks.amazonaws.com/");
    // A taint that came after the agent does not remove it.
    let mut taints = raw.spec.taints.clone();
    taints.retain(|taint| taint.effect == "NoExecute" || !labels.contains_key(INSTANCE_LABEL));
    let summary = NodeSummary {
        made_by: match has("kops.k8s.io/") {
            true => Distribution::Kops,
            false if is_eks || has("alpha.eksctl.io/") => Distribution::Eks,
            false => Distribution::Other,
        },
        is_control_plane: has("node-role.kubernetes.io/control-plane") || has("node-role.kubernetes.io/master"),
        ready_since: raw.status.true_condition("Ready").map(|ready| ready.last_transition_time.unwrap_or_default()),
        is_meant_to_have_agent: placement.includes(labels, &taints),
        ..NodeSummary::default()
    };
    let node = facts::node(raw);
    NodeSummary {
        instance: node.as_instance(),
        has_run_agent: node.agent.is_some(),
        name: node.name,
        region: node.region,
        pool: node.pool,
        cluster: node.cluster,
        ..summary
    }
}
