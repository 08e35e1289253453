//! Facts about a pod.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::names;
use super::time::Time;
use super::{Labels, PodAnnotations, WorkloadKind};

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct PodId {
    pub namespace: String,
    pub name: String,
    pub uid: String,
}

impl fmt::Display for PodId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}/{}", self.namespace, self.name)
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Pod {
    pub id: PodId,
    pub version: u64,
    pub node: Option<String>,
    /// Its labels, with the hash put back if it is detached.
    pub labels: Arc<Labels>,
    pub controller: Option<Owner>,
    pub is_static: bool,
    pub created: Time,
    pub ready_since: Option<Time>,
    pub pending: bool,
    pub finished: bool,
    /// When its grace runs out, if it has been told to stop.
    pub terminating: Option<Time>,
    pub evicted: Option<Time>,
    pub grace: Duration,
    pub critical: bool,
    /// Which of the cordon's and the autoscalers' taints it tolerates.
    pub tolerates: Vec<&'static str>,
    pub claims: Vec<VolumeClaim>,
    pub has_inline_disk: bool,
    pub host_network: bool,
    pub host_ports: Vec<i32>,
    pub addresses: Vec<String>,
    /// Every container that may serve has a `preStop` hook.
    pub has_pre_stop: bool,
    pub has_safe_to_evict: bool,
    /// Why it is not running yet.
    pub trouble: Option<String>,
    pub detachment: Option<Detachment>,
    /// It has a `detachment`, and has not got its hash label back.
    pub detached: bool,
    /// The expiry of its mark as leaving.
    pub mark: Option<Time>,
    pub annotations: PodAnnotations,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Owner {
    pub kind: String,
    pub name: String,
}

#[derive(Clone, Debug, PartialEq)]
pub struct VolumeClaim {
    pub name: String,
    /// A replacement would mount this same claim, where an ephemeral volume would be made anew.
    pub shared: bool,
}

/// Stored on a detached pod: all that is needed to finish or undo its evacuation.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Detachment {
    pub hash: String,
    pub deployment: String,
    pub deployment_uid: String,
    pub at: Time,
    /// The Deployment's available pods when the evacuation began.
    #[serde(rename = "had")]
    pub available_before: u32,
    /// It takes a load balancer's traffic on its node, so it does not count against `maxSurge`.
    pub held: bool,
    /// We added `safe-to-evict`, without which the cluster autoscaler gives up on a node whose pod has no controller.
    #[serde(rename = "vouched")]
    pub added_safe_to_evict: bool,
}

impl Pod {
    /// DaemonSet and static pods serve until the node ends.
    pub fn stays(&self) -> bool {
        self.is_static || self.controller.as_ref().is_some_and(|owner| owner.kind == "DaemonSet")
    }

    /// When its mark expires, unless it has already.
    pub fn live_mark(&self, now: Time) -> Option<Time> {
        self.mark.filter(|expiry| *expiry > now)
    }

    pub fn is_running(&self) -> bool {
        !self.finished && self.terminating.is_none()
    }

    pub fn has_volume(&self) -> bool {
        self.has_inline_disk || !self.claims.is_empty()
    }

    /// The replicated workload that it belongs to. A Deployment names its ReplicaSets `<name>-<hash>`.
    pub fn workload(&self) -> Option<(WorkloadKind, &str)> {
        if let Some(detachment) = &self.detachment {
            return Some((WorkloadKind::Deployment, &detachment.deployment));
        }
        let Owner { kind, name } = self.controller.as_ref()?;
        let deployment = || name.strip_suffix(self.labels.get(names::HASH_LABEL)?.as_str())?.strip_suffix('-');
        match kind.as_str() {
            "ReplicaSet" => {
                Some(deployment().map_or((WorkloadKind::ReplicaSet, name), |name| (WorkloadKind::Deployment, name)))
            }
            "StatefulSet" => Some((WorkloadKind::StatefulSet, name)),
            "ReplicationController" => Some((WorkloadKind::ReplicationController, name)),
            _ => None,
        }
    }
}
