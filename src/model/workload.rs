//! Facts about what replicates a pod.

use std::fmt;
use std::time::Duration;

use super::{Amount, Selector};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum WorkloadKind {
    #[default]
    Deployment,
    StatefulSet,
    ReplicaSet,
    ReplicationController,
    /// Argo's.
    Rollout,
    /// Any other controller. It is never read, and its name includes its kind.
    Other,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Workload {
    pub kind: WorkloadKind,
    pub name: String,
    pub uid: String,
    pub replicas: u32,
    pub selector: Selector,
    /// `None` unless it is a Deployment that rolls, or a canary Rollout.
    pub max_surge: Option<Amount>,
    pub max_unavailable: Option<Amount>,
    /// A Rollout that routes traffic by its pods' hash.
    pub has_traffic_routing: bool,
    pub min_ready: Duration,
    pub deleting: bool,
    /// Why its controller cannot create pods, such as a quota.
    pub failure: Option<String>,
}

impl Workload {
    /// How many of its pods its own rollout would have unavailable.
    pub fn may_be_unavailable(&self) -> u32 {
        self.max_unavailable.map_or(0, |amount| amount.of_rounded_down(self.replicas))
    }
}

impl fmt::Display for Workload {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.kind {
            WorkloadKind::Other => formatter.write_str(&self.name),
            kind => write!(formatter, "{kind:?} {}", self.name),
        }
    }
}
