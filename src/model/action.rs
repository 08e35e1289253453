//! The calls that the planner can ask for, and their outcomes.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::time::Duration;

use super::notice::metadata::Topic;
use super::notice::{HookName, Notice};
use super::time::Time;
use super::{
    Claim, Condition, ConsulCall, ConsulListing, Detachment, Event, GroupSummary, Hook, Membership, Node, NodeGroup,
    PastDrain, Pod, PodId, Quota, Target, TargetGroup, TargetHealth,
};

#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    FindNode,
    ReadNode(String),
    /// List the node's pods afresh, past any cache.
    CountPods(String),
    ReadClaim {
        namespace: String,
        name: String,
    },
    /// Every Node, with these of its labels.
    ListNodes(BTreeSet<String>),
    /// Those of a namespace.
    ListQuotas(String),
    /// Done if the API server reaches the gate, and otherwise gone.
    ProbeGate,
    ReadAdvicePlaces,
    ClaimAdvicePlace(AdviceClaim),
    UpdateNode(NodeChange),
    SetCondition {
        node: String,
        condition: Condition,
        flips: bool,
    },
    ChangePod(PodId, PodChange),
    ReadMetadata(Topic),
    ReadInstanceState,
    ReadMembership,
    /// Whether that Auto Scaling group keeps an instance whose hook is abandoned.
    ReadRetention(String),
    ReadHooks(String),
    ReadAttached(String),
    Heartbeat(HookName),
    Complete(HookName),
    Abandon(HookName),
    ReadGroup(TargetGroup),
    ReadDelay(TargetGroup),
    ReadTargets(TargetGroup),
    Deregister(TargetGroup, Vec<Target>),
    Register(TargetGroup, Vec<Target>),
    Consul(ConsulCall),
    /// Which of these Consul services' instances are healthy.
    ReadPassing(BTreeSet<String>),
    Report(Event),
    RecordHistory(PastDrain),
}

/// The instances that drain on a rebalance recommendation, as the shared ConfigMap has them at that version.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct AdvicePlaces {
    pub version: u64,
    /// Each with the expiry of its place.
    pub holders: BTreeMap<String, Time>,
    /// The size of the cluster.
    pub nodes: u32,
}

#[derive(Clone, Debug, PartialEq)]
pub struct AdviceClaim {
    pub until: Time,
    /// A new claim applies to this version of the ConfigMap only.
    pub version: Option<u64>,
    /// The holders to remove.
    pub expired: Vec<String>,
}

/// `None` removes a label or annotation. The patch applies to one version of the Node only.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeChange {
    pub name: String,
    pub version: u64,
    pub cordon: Option<bool>,
    pub labels: BTreeMap<String, Option<String>>,
    pub annotations: BTreeMap<String, Option<String>>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum PodChange {
    Mark(Time),
    Unmark,
    Detach(Box<Detachment>),
    /// Put the hash label back, so that the ReplicaSet adopts the pod again.
    Reattach(Box<Detachment>),
    /// Remove the last traces of a detachment.
    ClearDetachment(Box<Detachment>),
    /// `budget` is the version of the pod's budget that this attempt was based on.
    Evict {
        evacuated: bool,
        budget: Option<u64>,
        /// In place of its own grace period.
        grace: Option<Duration>,
        /// The version that the pod must still have.
        version: Option<u64>,
    },
    /// An eviction as a dry run.
    TryEviction {
        budget: Option<u64>,
    },
    /// These apply to one version of the pod only, since its kubelet may have news of its own.
    SetNotReady {
        version: u64,
    },
    SetReady {
        version: u64,
        since: Time,
    },
    /// Remove the gate's request.
    ClearRequest,
    SetDisruptionTarget,
    Delete {
        grace: Duration,
    },
    /// Shorten the grace period of a pod that is stopping to one second.
    EndGrace,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum StopMethod {
    /// Evicted after its replacement.
    Evacuated,
    Evicted,
    /// Deleted at its last moment.
    Forced,
}

impl PodChange {
    /// An eviction with nothing special about it.
    pub const EVICT: Self = Self::Evict { evacuated: false, budget: None, grace: None, version: None };

    pub fn stop_method(&self) -> Option<StopMethod> {
        match self {
            Self::Evict { evacuated: true, .. } => Some(StopMethod::Evacuated),
            Self::Evict { .. } => Some(StopMethod::Evicted),
            Self::Delete { .. } => Some(StopMethod::Forced),
            _ => None,
        }
    }
}

/// At most one call with a given key is in flight, and failures back off by key.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct CallKey {
    pub operation: &'static str,
    pub object: String,
}

impl Action {
    pub fn key(&self) -> CallKey {
        let (operation, object) = match self {
            Self::FindNode => ("find_node", String::new()),
            Self::ReadNode(name) => ("read_node", name.clone()),
            Self::CountPods(_) => ("count_pods", String::new()),
            Self::ReadClaim { namespace, name } => ("read_claim", format!("{namespace}/{name}")),
            Self::ListNodes(_) => ("list_nodes", String::new()),
            Self::ListQuotas(namespace) => ("list_quotas", namespace.clone()),
            Self::ProbeGate => ("probe_gate", String::new()),
            Self::ReadAdvicePlaces => ("read_rebalancing", String::new()),
            Self::ClaimAdvicePlace(_) => ("claim_rebalancing", String::new()),
            Self::UpdateNode(_) => return CallKey::UPDATE_NODE,
            Self::SetCondition { .. } => return CallKey::SET_CONDITION,
            // A forced deletion must not wait behind an eviction that hangs or backs off.
            Self::ChangePod(pod, PodChange::Delete { .. }) => ("delete_pod", pod.uid.clone()),
            Self::ChangePod(pod, PodChange::SetDisruptionTarget) => ("set_disruption_target", pod.uid.clone()),
            Self::ChangePod(pod, PodChange::EndGrace) => ("end_grace", pod.uid.clone()),
            Self::ChangePod(pod, PodChange::ClearRequest) => ("clear_request", pod.uid.clone()),
            Self::ChangePod(pod, _) => return CallKey::change_pod(pod),
            Self::ReadMembership => ("read_lifecycle", String::new()),
            Self::ReadMetadata(topic) => ("read_imds", topic.path().to_owned()),
            Self::ReadInstanceState => ("read_instance", String::new()),
            Self::ReadRetention(group) => ("read_retention", group.clone()),
            Self::ReadHooks(group) => ("read_hooks", group.clone()),
            Self::ReadAttached(group) => ("read_attached", group.clone()),
            Self::Heartbeat(hook) => ("heartbeat", hook.name.clone()),
            Self::Complete(hook) | Self::Abandon(hook) => ("complete_hook", hook.name.clone()),
            Self::ReadGroup(group) => ("read_group", group.0.clone()),
            Self::ReadDelay(group) => ("read_delay", group.0.clone()),
            Self::ReadTargets(group) => ("read_members", group.0.clone()),
            Self::Deregister(group, _) | Self::Register(group, _) => return CallKey::change_targets(group),
            Self::Consul(_) => return CallKey::CONSUL_CATALOG,
            Self::ReadPassing(_) => return CallKey::CONSUL_HEALTH,
            Self::Report(event) if event.drain.is_none() => ("announce", event.key()),
            Self::Report(event) => ("tell", event.key()),
            Self::RecordHistory(past) => {
                ("record_history", format!("{} {:?} {} {:?}", past.key(), past.result, past.hurt.len(), past.causes))
            }
        };
        CallKey { operation, object }
    }

    /// The same for two writes that are after the same effect.
    pub fn aim(&self) -> String {
        match self {
            Self::ChangePod(_, change) => format!("{:?}", std::mem::discriminant(change)),
            Self::UpdateNode(NodeChange { cordon: None, labels, annotations, .. }) if labels.is_empty() => {
                BuildHasherDefault::<DefaultHasher>::new().hash_one(annotations).to_string()
            }
            Self::UpdateNode(NodeChange { cordon, labels, .. }) => format!("{cordon:?} {labels:?}"),
            other => format!("{other:?}"),
        }
    }

    pub fn reads_only_kubernetes(&self) -> bool {
        matches!(
            self,
            Self::FindNode
                | Self::ReadNode(_)
                | Self::CountPods(_)
                | Self::ReadClaim { .. }
                | Self::ListNodes(_)
                | Self::ListQuotas(_)
                | Self::ProbeGate
                | Self::ReadAdvicePlaces
        )
    }

    /// Whether a dry run may carry it out.
    pub fn only_reads(&self) -> bool {
        self.reads_only_kubernetes()
            || matches!(
                self,
                Self::ReadMetadata(_)
                    | Self::ReadInstanceState
                    | Self::ReadRetention(_)
                    | Self::ReadMembership
                    | Self::ReadHooks(_)
                    | Self::ReadAttached(_)
                    | Self::ReadGroup(_)
                    | Self::ReadDelay(_)
                    | Self::ReadTargets(_)
                    | Self::Consul(ConsulCall::Read { .. })
                    | Self::ReadPassing(_)
            )
    }
}

impl CallKey {
    pub const UPDATE_NODE: Self = Self { operation: "update_node", object: String::new() };
    pub const SET_CONDITION: Self = Self { operation: "set_condition", object: String::new() };

    /// Reads and writes of the catalog take turns, so a listing is never older than a write.
    pub const CONSUL_CATALOG: Self = Self { operation: "consul_catalog", object: String::new() };
    pub const CONSUL_HEALTH: Self = Self { operation: "consul_health", object: String::new() };

    pub fn change_pod(pod: &PodId) -> Self {
        Self { operation: "change_pod", object: pod.uid.clone() }
    }

    pub fn is_event_outside_drain(&self) -> bool {
        self.operation == "announce"
    }

    pub fn is_for_history(&self) -> bool {
        self.operation == "record_history"
    }

    pub fn is_targets_read(&self) -> bool {
        self.operation == "read_members"
    }

    pub fn is_needed_to_complete_hook(&self) -> bool {
        matches!(self.operation, "complete_hook" | "read_hooks" | "read_lifecycle")
    }

    pub fn change_targets(group: &TargetGroup) -> Self {
        Self { operation: "change_targets", object: group.0.clone() }
    }
}

/// An expected answer. Failures are errors.
#[derive(Clone, Debug, PartialEq)]
pub enum Outcome {
    Done,
    /// The object was changed, and now has this version.
    Written(u64),
    /// The object changed since the plan was made.
    Conflict,
    /// The object is no longer there, or the hook is not waiting.
    Gone,
    /// A disruption budget refused the eviction.
    Refused,
    /// An admission webhook refused the eviction, or a policy the write, with this message.
    Denied(String),
    /// With the labels that were asked for.
    NodeGroups(BTreeSet<String>, Vec<NodeGroup>),
    Quotas(Vec<Quota>),
    AdvicePlaces(AdvicePlaces),
    Node(Option<Box<Node>>),
    Pods(Vec<Pod>),
    Claim(Claim),
    Membership(Option<Membership>),
    Notices(Vec<Notice>),
    InstanceState(String),
    Retains(bool),
    Hooks(Vec<Hook>),
    Attached(Vec<TargetGroup>),
    GroupSummary(Option<GroupSummary>),
    Delay(Duration),
    Targets(Vec<TargetHealth>),
    Consul(ConsulListing),
    Passing(BTreeSet<String>),
}
