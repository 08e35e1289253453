//! Facts about a pod.

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::names;
use super::time::Time;
use super::{EvictionRequest, Labels, Placement, PodAnnotations, Policy, Usage, WorkloadKind};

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
    pub scheduled: Option<Time>,
    /// It is kept while only lastcall has set the pod not ready.
    pub ready_since: Option<Time>,
    pub is_set_not_ready: bool,
    pub pending: bool,
    /// One of its init containers has started, so it may be at work while it is pending.
    pub has_begun_init: bool,
    /// Its `restartPolicy` is not `Always`.
    pub runs_to_completion: bool,
    pub finished: bool,
    /// When its grace runs out, if it has been told to stop.
    pub terminating: Option<Time>,
    pub evicted: Option<Time>,
    pub grace: Duration,
    pub priority: i32,
    pub placement: Placement,
    pub usage: Usage,
    /// Which of the cordon's and the autoscalers' taints it tolerates.
    pub tolerates: Vec<&'static str>,
    pub claims: Vec<VolumeClaim>,
    pub has_inline_disk: bool,
    pub host_network: bool,
    pub declares_ports: bool,
    pub host_ports: Vec<i32>,
    pub addresses: Vec<String>,
    /// How long every container that may serve is known to go on doing so once it is told to stop.
    pub pre_stop_sleep: Duration,
    pub has_safe_to_evict: bool,
    /// Why it is not running yet.
    pub trouble: Option<String>,
    pub detachment: Option<Box<Detachment>>,
    /// It has a `detachment`, and has not got its hash label back.
    pub detached: bool,
    /// The expiry of its mark as leaving.
    pub mark: Option<Time>,
    pub request: Option<EvictionRequest>,
    pub annotations: PodAnnotations,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Owner {
    pub kind: String,
    pub name: String,
    pub uid: String,
}

impl fmt::Display for Owner {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} {}", self.kind, self.name)
    }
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
    /// Or the Rollout.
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
    /// That of its node's drain. Where replacements are few, the earliest goes first.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub deadline: Option<Time>,
    /// When its agent last showed that it still waits for a replacement.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub renewed: Option<Time>,
    /// The annotation's name says this.
    #[serde(skip)]
    pub from_rollout: bool,
}

impl Detachment {
    pub fn annotation(&self) -> &'static str {
        if self.from_rollout { names::DETACHED_FROM_ROLLOUT } else { names::DETACHED }
    }

    pub fn hash_label(&self) -> &'static str {
        if self.from_rollout { names::ROLLOUT_HASH_LABEL } else { names::HASH_LABEL }
    }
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

    /// As its Services and its PodDisruptionBudget see it.
    pub fn shows_ready(&self) -> bool {
        self.ready_since.is_some() && !self.is_set_not_ready
    }

    /// How long it is to be not ready before it is evicted. An operator might answer that with a failover, so its pods
    /// have to ask for it.
    pub fn endpoint_hold(&self, policy: &Policy) -> Option<Duration> {
        let is_replica = self.workload().is_some_and(|(kind, _)| kind != WorkloadKind::ReplicationController);
        let hold = self.annotations.endpoint_hold.or(is_replica.then_some(policy.endpoint_hold))?;
        (hold > self.pre_stop_sleep).then_some(hold)
    }

    pub fn has_volume(&self) -> bool {
        self.has_inline_disk || !self.claims.is_empty()
    }

    /// The built-in workload that it belongs to, which for a Rollout's pod is its ReplicaSet.
    pub fn workload(&self) -> Option<(WorkloadKind, Cow<'_, str>)> {
        let (kind, name) = match self.detachment.as_deref() {
            Some(Detachment { from_rollout: true, deployment, hash, .. }) => {
                return Some((WorkloadKind::ReplicaSet, format!("{deployment}-{hash}").into()));
            }
            Some(detachment) => (WorkloadKind::Deployment, detachment.deployment.as_str()),
            None => {
                let Owner { kind, name, .. } = self.controller.as_ref()?;
                match (kind.as_str(), self.replica_set_owner(names::HASH_LABEL)) {
                    (_, Some(deployment)) => (WorkloadKind::Deployment, deployment),
                    ("ReplicaSet", _) => (WorkloadKind::ReplicaSet, name.as_str()),
                    ("StatefulSet", _) => (WorkloadKind::StatefulSet, name.as_str()),
                    ("ReplicationController", _) => (WorkloadKind::ReplicationController, name.as_str()),
                    _ => return None,
                }
            }
        };
        Some((kind, name.into()))
    }

    /// With its kind, as people know it. A pod with no controller stands for itself.
    pub fn workload_name(&self) -> String {
        match (self.rollout(), self.workload(), &self.controller) {
            (Some(rollout), ..) => format!("Rollout {rollout}"),
            (_, Some((kind, name)), _) => format!("{kind:?} {name}"),
            (_, _, Some(owner)) => owner.to_string(),
            _ => format!("Pod {}", self.id.name),
        }
    }

    pub fn rollout(&self) -> Option<&str> {
        match &self.detachment {
            Some(detachment) => detachment.from_rollout.then_some(&detachment.deployment),
            None => self.replica_set_owner(names::ROLLOUT_HASH_LABEL),
        }
    }

    /// Whether it is of a kind whose replacement can start first.
    pub fn may_be_evacuated(&self) -> bool {
        matches!(self.workload(), Some((WorkloadKind::Deployment, _))) || self.rollout().is_some()
    }

    /// A Deployment or a Rollout names its ReplicaSets `<name>-<hash>`.
    fn replica_set_owner(&self, hash_label: &str) -> Option<&str> {
        let set = self.controller.as_ref().filter(|owner| owner.kind == "ReplicaSet")?;
        set.name.strip_suffix(self.labels.get(hash_label)?.as_str())?.strip_suffix('-')
    }

    /// The namespace and name that it shares with its fellow replicas.
    pub fn family(&self) -> Option<(&str, Cow<'_, str>)> {
        let name =
            self.workload().map(|(_, name)| name).or(self.controller.as_ref().map(|owner| owner.name.as_str().into()));
        Some((&self.id.namespace, name?))
    }

    /// How long it took to get ready, which is the best guess for its successor. A pod whose readiness has flapped
    /// seems to have taken as long as it has lived, so the guess is bounded.
    pub fn start_up(&self, policy: &Policy) -> Duration {
        self.ready_since
            .map_or(Duration::ZERO, |ready| ready.since(self.created))
            .max(Duration::from_secs(1))
            .min(policy.surge_timeout)
    }
}
