//! Facts about Kubernetes objects other than pods, cut down to what a drain needs.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::time::Duration;

use super::notice::Addressed;
use super::notice::message::is_instance_id;
use super::time::{Time, seconds};
use super::{Amount, Instance, Saved, Selector, TargetGroup};

/// How long a kubelet that is just starting gets to register its Node.
pub const JOIN_WAIT: Duration = seconds(45);

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Node {
    pub name: String,
    pub uid: String,
    pub version: u64,
    /// The instance in its provider id.
    pub instance: Option<String>,
    pub region: Option<String>,
    /// Tells its node pool from others, as far as its labels do.
    pub pool: String,
    /// The instance in the label that its agent sets.
    pub agent: Option<String>,
    pub addresses: Vec<String>,
    pub boot: String,
    pub not_ready_since: Option<Time>,
    pub cordoned: bool,
    pub excluded: bool,
    /// Its exclusion label is there, with the value `false`.
    pub included: bool,
    pub autoscaler_taint: Option<&'static str>,
    pub drain_requested: bool,
    /// By annotation name; `None` where the value is unreadable.
    pub relayed: BTreeMap<String, Option<Addressed>>,
    pub saved: Option<Saved>,
    pub condition: Option<Condition>,
    pub volumes: BTreeSet<String>,
    /// Annotations that could not be read.
    pub mistakes: Vec<String>,
}

impl Node {
    pub fn instance_id(&self) -> Option<&str> {
        self.instance.as_deref().or(self.agent.as_deref())
    }

    /// The instance, for where IMDS cannot be asked.
    pub fn as_instance(&self) -> Option<Instance> {
        let id = self.instance_id().filter(|id| is_instance_id(id))?.to_owned();
        Some(Instance { id, addresses: self.addresses.clone(), ..Instance::default() })
    }

    pub fn is_leaving(&self) -> bool {
        self.cordoned || self.excluded || self.autoscaler_taint.is_some()
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Condition {
    pub drained: bool,
    pub reason: String,
    pub message: String,
}

/// The reasons that the commands act on.
impl Condition {
    pub const WATCHING: &str = "Watching";
    pub const BLOCKED: &str = "Blocked";
    pub const DRAINED: &str = "Drained";
    pub const RETURNING: &str = "Returning";
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum WorkloadKind {
    Deployment,
    StatefulSet,
    ReplicaSet,
    ReplicationController,
}

#[derive(Clone, Debug, PartialEq)]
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

#[derive(Clone, Debug, PartialEq)]
pub struct Budget {
    pub name: String,
    pub uid: String,
    pub version: u64,
    pub selector: Option<Selector>,
    pub allowed: u32,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Service {
    pub name: String,
    pub selector: Option<Selector>,
    /// The node ports that lead only to pods on the same node.
    pub local_ports: Vec<i32>,
}

/// One EndpointSlice's ready endpoints: the node of each, by pod UID.
#[derive(Clone, Debug, PartialEq)]
pub struct Endpoints {
    pub ready: BTreeMap<String, String>,
}

/// A TargetGroupBinding that registers pods by address.
#[derive(Clone, Debug, PartialEq)]
pub struct Binding {
    pub service: String,
    pub group: Option<TargetGroup>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Claim {
    /// It cannot be attached to two nodes.
    pub exclusive: bool,
    /// The storage system's own id, where the volume is one that attaches.
    pub handle: Option<String>,
}
