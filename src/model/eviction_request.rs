//! Another drainer's eviction, which the gate turns into a request to the node's agent.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::time::{Time, seconds};

/// A `kubectl drain` that gives up leaves its cordon behind, so only its silence shows that it has.
pub const REQUEST_LIFETIME: Duration = seconds(3 * 60);

/// Stored on the pod, by the gate.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct EvictionRequest {
    /// The drainer's first try.
    pub first: Time,
    /// Its last, to within the gate's pace of writing.
    pub last: Time,
    /// What the drainer asked for in place of the pod's own grace period.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub grace_seconds: Option<u64>,
    /// The drainer named no UID, so its next try would also fit another pod of this name.
    #[serde(default)]
    pub by_name: bool,
}

impl EvictionRequest {
    pub fn lapses(self) -> Time {
        self.last + REQUEST_LIFETIME
    }

    /// One that is dated far ahead would never lapse, so it does not count either.
    pub fn is_live(self, now: Time) -> bool {
        self.first <= self.last && now < self.lapses() && self.last < now + REQUEST_LIFETIME
    }
}

/// Stored on the Node, by its agent: what the gate has to know of the node's requests as a whole.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeRequests {
    /// It outlasts the pod whose eviction that was.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub first_refusal: Option<Time>,
    /// When the drainer last tried any pod, or the gate last answered a probe.
    pub last: Time,
    /// When the agent was last at work on a request.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub heartbeat: Option<Time>,
}

impl NodeRequests {
    pub fn lapses(self) -> Time {
        self.last + REQUEST_LIFETIME
    }
}

/// The agent has done all for a pod but evict it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Clearance {
    pub since: Time,
    /// It holds for this version of the pod only, and so ends when the kubelet sets the pod ready again.
    pub version: u64,
}
