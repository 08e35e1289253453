//! Facts about the Kubernetes objects around a pod, cut down to what a drain needs.

use std::collections::{BTreeMap, BTreeSet};

use super::{Pod, Selector, TargetGroup};

#[derive(Clone, Debug, PartialEq)]
pub struct Budget {
    pub name: String,
    pub uid: String,
    pub version: u64,
    pub selector: Option<Selector>,
    pub allowed: u32,
    pub desired_healthy: u32,
    /// It would allow no disruption even with all of its pods healthy.
    pub is_pinned: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Service {
    pub name: String,
    pub selector: Option<Selector>,
    /// The node ports that lead only to pods on the same node.
    pub local_ports: Vec<i32>,
    pub publishes_not_ready: bool,
}

impl Service {
    pub fn selects(&self, pod: &Pod) -> bool {
        self.selector.as_ref().is_some_and(|selector| selector.matches(&pod.labels))
    }
}

/// One EndpointSlice, by pod UID.
#[derive(Clone, Debug, PartialEq)]
pub struct Endpoints {
    /// Each with its node.
    pub ready: BTreeMap<String, String>,
    pub not_ready: BTreeSet<String>,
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
