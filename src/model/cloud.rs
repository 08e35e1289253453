//! Facts about the instance, its Auto Scaling group and its load balancers.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::notice::Cause;
use super::time::{Time, seconds};

/// The SDK gives a stalled refresh of credentials just over 6 s before it goes on with the ones it has.
pub const AWS_CALL_TIMEOUT: Duration = seconds(7);
/// How long a message stays hidden after the agent that holds it has died.
pub const VISIBILITY: Duration = seconds(15);

#[derive(Clone, Debug)]
pub struct QueueMessage {
    pub id: String,
    pub receipt: String,
    pub body: String,
    pub sent: Time,
    /// With this one.
    pub receives: u32,
}

pub type Tags = BTreeMap<String, String>;

/// An Auto Scaling group.
#[derive(Clone, Debug, Default)]
pub struct GroupFacts {
    pub name: String,
    pub tags: Tags,
    pub instances: BTreeSet<String>,
    pub has_instance_in_service: bool,
    pub attached: Vec<TargetGroup>,
    pub has_warm_pool: bool,
    /// It keeps an instance whose termination hook is abandoned.
    pub retains: bool,
}

impl GroupFacts {
    /// The Kubernetes clusters that own it, by its tags.
    pub fn clusters(&self) -> BTreeSet<&str> {
        let owners = self.tags.iter().filter_map(|(key, value)| match (key.as_str(), value.as_str()) {
            ("eks:cluster-name" | "KubernetesCluster", name) => Some(name),
            (key, "owned") => key.strip_prefix("kubernetes.io/cluster/"),
            _ => None,
        });
        owners.collect()
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Instance {
    pub id: String,
    /// The latest start. A notice from before it is stale.
    pub started: Option<Time>,
    pub vpc: Option<String>,
    pub addresses: Vec<String>,
    /// What its Node is probably called.
    pub hostname: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Membership {
    pub group: String,
    /// An open set: AWS adds states.
    pub state: String,
}

impl Membership {
    /// How far the move that a notice of this cause announces has come, such as `:Wait`, if it has begun. The state lags
    /// behind notices, so it may still be that of an earlier move.
    fn stage(&self, cause: Cause) -> Option<&str> {
        let state = self.state.as_str();
        let ending = ["Terminating", "Warmed:Terminating", "ReplacingRootVolume"]
            .iter()
            .find_map(|start| state.strip_prefix(start));
        let ending = ending.or((state.ends_with("Terminated") || state == "RootVolumeReplaced").then_some(":Proceed"));
        let warming = state.strip_prefix("Warmed:").map(|rest| rest.strip_prefix("Pending").unwrap_or(":Proceed"));
        ending.or(warming.filter(|_| cause == Cause::WarmPool))
    }

    pub fn is_leaving_for(&self, cause: Cause) -> bool {
        self.stage(cause).is_some()
    }

    pub fn is_waiting_for(&self, cause: Cause) -> bool {
        self.stage(cause) == Some(":Wait")
    }

    pub fn is_past_hooks_of(&self, cause: Cause) -> bool {
        matches!(self.stage(cause), Some(":Proceed" | ":Retained"))
    }

    pub fn is_in_service(&self) -> bool {
        self.state == "InService" || self.state.starts_with("Pending")
    }
}

/// An Auto Scaling group's lifecycle hooks.
#[derive(Clone, Debug, Default)]
pub struct Hooks {
    pub termination: Vec<Hook>,
    pub launch: Vec<Hook>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Hook {
    pub name: String,
    pub heartbeat: Duration,
    pub global_timeout: Duration,
    pub target_arn: Option<String>,
    pub abandons: bool,
}

/// A target group by its ARN. A classic load balancer holds its targets itself, and is given by its name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(transparent)]
pub struct TargetGroup(pub String);

impl TargetGroup {
    pub fn is_classic(&self) -> bool {
        !self.0.starts_with("arn:")
    }

    pub fn name(&self) -> &str {
        self.0.split('/').nth(1).unwrap_or(&self.0)
    }
}

impl fmt::Display for TargetGroup {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = if self.is_classic() { "classic load balancer" } else { "target group" };
        write!(formatter, "{kind} {}", self.name())
    }
}

/// What a listing says of a group.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct GroupSummary {
    pub group: TargetGroup,
    pub vpc: Option<String>,
    pub holds: TargetType,
    pub network: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum TargetType {
    Instances,
    Addresses,
    Other,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Target {
    pub id: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub port: Option<i32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub zone: Option<String>,
    /// A QUIC group's server id, without which the target cannot be registered again.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub quic: Option<String>,
}

impl Target {
    pub fn is_instance(&self) -> bool {
        self.id.starts_with("i-")
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct TargetHealth {
    #[serde(flatten)]
    pub target: Target,
    pub health: Health,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Health {
    /// Healthy, or in a group that does not check health.
    Serving,
    /// Registered, but starting or failing.
    Unready,
    Draining,
}

/// What discovery has found of one instance so far.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Discovered {
    pub targets: Vec<DiscoveredTarget>,
    /// The groups still to be read, once they have been listed.
    pub unread: Option<usize>,
    pub error: Option<String>,
}

impl Discovered {
    pub fn is_complete(&self) -> bool {
        self.unread == Some(0)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct DiscoveredTarget {
    pub group: TargetGroup,
    pub target: Target,
    pub is_draining: bool,
    pub delay: Option<Duration>,
    pub network: bool,
}
