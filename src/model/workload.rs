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
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Workload {
    pub kind: WorkloadKind,
    pub name: String,
    pub uid: String,
    pub replicas: u32,
    pub selector: Selector,
    /// `None` unless it is a Deployment that rolls.
    pub max_surge: Option<Amount>,
    pub min_ready: Duration,
    pub deleting: bool,
    /// Why its controller cannot create pods, such as a quota.
    pub failure: Option<String>,
}

impl fmt::Display for Workload {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:?} {}", self.kind, self.name)
    }
}
