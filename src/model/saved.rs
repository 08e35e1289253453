//! What cannot be observed again after a crash, as it is stored on the Node.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::notice::{Cause, Notice, names_of};
use super::time::{Time, seconds};
use super::{Clearance, Harm, NodeRequests, Pod, Policy, StoredWait, Target, TargetGroup};

pub const SAVED_VERSION: u32 = 1;

pub fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Saved {
    pub version: u32,
    pub instance: String,
    /// The cordon is ours to undo. Written in the same patch as the cordon itself.
    #[serde(skip_serializing_if = "is_default")]
    pub cordoned: bool,
    /// The exclusion label is ours to undo.
    #[serde(skip_serializing_if = "is_default")]
    pub labelled: bool,
    /// The label was `false` before that.
    #[serde(skip_serializing_if = "is_default")]
    pub was_included: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub notices: BTreeMap<String, Heard>,
    #[serde(skip_serializing_if = "is_default")]
    pub drain: Option<Drain>,
    #[serde(rename = "departures", skip_serializing_if = "is_default")]
    pub deregistrations: Vec<Deregistration>,
    /// Consul may hold checks of ours.
    #[serde(skip_serializing_if = "is_default")]
    pub in_consul: bool,
    /// The agent runs with `--assist=false`, so the gate holds no eviction from this node.
    #[serde(skip_serializing_if = "is_default")]
    pub unassisted: bool,
    /// When a drain was last called off. Evictions before it are not another drainer's.
    #[serde(skip_serializing_if = "is_default")]
    pub called_off: Option<Time>,
    /// When the instance last came back from a warm pool without a restart.
    #[serde(skip_serializing_if = "is_default")]
    pub left_warm_pool: Option<Time>,
    /// The termination notices up to then are over: the instance is back in service, with a new root volume.
    #[serde(skip_serializing_if = "is_default")]
    pub returned: Option<Time>,
    /// The start of the latest scheduled reboot that has happened.
    #[serde(skip_serializing_if = "is_default")]
    pub rebooted_for: Option<Time>,
}

/// The fields of `Saved` that every version keeps. After a rollback the drain is worked out anew, but the cordon and the
/// label are still ours.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct StableFields {
    pub version: u32,
    instance: String,
    cordoned: bool,
    labelled: bool,
    was_included: bool,
}

impl From<StableFields> for Saved {
    fn from(StableFields { instance, cordoned, labelled, was_included, .. }: StableFields) -> Self {
        Self { cordoned, labelled, was_included, ..Self::new(&instance) }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Heard {
    #[serde(flatten)]
    pub notice: Notice,
    pub heard: Time,
    /// The host's boot id as the scheduled reboot came near.
    #[serde(default, skip_serializing_if = "is_default")]
    pub boot: Option<String>,
    /// Another agent relayed it, and AWS could not be asked.
    #[serde(default, skip_serializing_if = "is_default")]
    pub unconfirmed: bool,
}

impl Heard {
    /// When the instance stops, if that is certain. Only that overrides a budget.
    pub fn deadline(&self) -> Option<Time> {
        let keeps_running = self.notice.maintenance.as_ref().is_some_and(|event| event.keeps_running);
        self.notice.deadline.filter(|_| !self.unconfirmed && !keeps_running)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Drain {
    pub started: Time,
    pub causes: BTreeSet<Cause>,
    #[serde(skip_serializing_if = "is_default")]
    pub deadline: Option<Time>,
    /// When new pods were first seen to be kept off the node.
    #[serde(skip_serializing_if = "is_default")]
    pub closed: Option<Time>,
    /// When the node was cleared to leave its load balancers.
    #[serde(skip_serializing_if = "is_default")]
    pub leaving: Option<Time>,
    #[serde(rename = "surveyed", skip_serializing_if = "is_default")]
    pub discovered: Option<Time>,
    #[serde(skip_serializing_if = "is_default")]
    pub pods_gone: Option<Time>,
    #[serde(rename = "balancersLeft", skip_serializing_if = "is_default")]
    pub load_balancers_left: Option<Time>,
    #[serde(skip_serializing_if = "is_default")]
    pub finished: Option<Time>,
    /// When its reason went. It lasts until the pods that already have replacements have gone.
    #[serde(skip_serializing_if = "is_default")]
    pub withdrawn: Option<Time>,
    #[serde(skip_serializing_if = "is_default")]
    pub hook_heard: Option<Time>,
    #[serde(skip_serializing_if = "is_default")]
    pub hook_began: Option<Time>,
    #[serde(skip_serializing_if = "is_default")]
    pub hooks_completed: BTreeSet<String>,
    /// They were completed with `ABANDON`.
    #[serde(skip_serializing_if = "is_default")]
    pub abandoned: bool,
    /// The pods that tolerate the cordon and were here at the start. Their successors may stay.
    #[serde(skip_serializing_if = "is_default")]
    pub tolerating: Option<BTreeSet<String>>,
    /// The UIDs of the workloads that got no replacement in time.
    #[serde(skip_serializing_if = "is_default")]
    pub fallen_back: BTreeSet<String>,
    /// Those among them whose replacement started and never got ready, with no deadline.
    #[serde(skip_serializing_if = "is_default")]
    pub never_ready: BTreeSet<String>,
    /// How many pods each other controller had when the drain began, by UID.
    #[serde(skip_serializing_if = "is_default")]
    pub owners: BTreeMap<String, u32>,
    #[serde(skip_serializing_if = "is_default")]
    pub volumes: BTreeSet<String>,
    /// Since when Kubernetes, while it answers, has refused something that a pod's careful move needs.
    #[serde(rename = "hampered", skip_serializing_if = "is_default")]
    pub failing_since: Option<Time>,
    /// Once the gate is known to pass on another drainer's evictions.
    #[serde(skip_serializing_if = "is_default")]
    pub requests: Option<NodeRequests>,
    /// The pods whose next eviction the gate lets through, by UID.
    #[serde(skip_serializing_if = "is_default")]
    pub cleared: BTreeMap<String, Clearance>,
    pub tally: PodCounts,
    #[serde(skip_serializing_if = "is_default")]
    pub hurt: Vec<Harm>,
    #[serde(skip_serializing_if = "is_default")]
    pub waits: Vec<StoredWait>,
    /// When `waits` last changed.
    #[serde(skip_serializing_if = "is_default")]
    pub waits_stored: Option<Time>,
    /// Since when a pause has held it.
    #[serde(skip_serializing_if = "is_default")]
    pub paused: Option<Time>,
    /// When the last pause ended. Timeouts count from then.
    #[serde(skip_serializing_if = "is_default")]
    pub resumed: Option<Time>,
    /// The deadline that was too near for it to pause.
    #[serde(skip_serializing_if = "is_default")]
    pub ignores_pause_for: Option<Time>,
}

impl Drain {
    pub fn seconds_until(&self, moment: Time) -> f64 {
        moment.since(self.started).as_millis() as f64 / 1000.0
    }

    pub fn cause_names(&self) -> String {
        names_of(&self.causes)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct PodCounts {
    pub evacuated: u32,
    pub evicted: u32,
    pub forced: u32,
    pub stuck: u32,
}

impl std::fmt::Display for PodCounts {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { evacuated, evicted, forced, stuck } = self;
        write!(
            formatter,
            "{} evacuated, {evicted} evicted, {forced} forced, {stuck} stuck",
            super::counted(*evacuated as usize, "pod")
        )
    }
}

/// One target on its way out of one target group.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Deregistration {
    pub group: TargetGroup,
    #[serde(flatten)]
    pub target: Target,
    /// The UID of the pod, where the target is a pod and not the node.
    #[serde(default, skip_serializing_if = "is_default")]
    pub pod: Option<String>,
    /// It was we who took it out, so it is ours to put back.
    pub ours: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub network: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub delay_seconds: Option<u64>,
    pub stage: TargetState,
    /// When it was found registered, or when it began to drain.
    pub since: Time,
    /// How often its controller has put it back into traffic.
    #[serde(default, skip_serializing_if = "is_default")]
    pub restarts: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum TargetState {
    Registered,
    /// We deregistered it at `since`.
    Draining,
    /// It began to drain at some moment before `since`.
    FoundDraining,
    /// A pod that was registered again but has not passed its health checks, so its quiet still dates from `since`.
    Returned,
    Gone,
}

impl std::fmt::Display for Deregistration {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.target.port {
            Some(port) => write!(formatter, "{} (port {port})", self.group),
            None => self.group.fmt(formatter),
        }
    }
}

impl Deregistration {
    pub fn is(&self, group: &TargetGroup, target: &Target) -> bool {
        self.target == *target && self.group == *group
    }

    pub fn is_among(&self, group: &TargetGroup, targets: &[Target]) -> bool {
        self.group == *group && targets.contains(&self.target)
    }

    pub fn is_registered(&self) -> bool {
        matches!(self.stage, TargetState::Registered | TargetState::Returned)
    }

    pub fn is_of(&self, pod: &Pod) -> bool {
        self.pod.as_ref() == Some(&pod.id.uid)
    }

    /// `--nlb-hold`, for the target of a network load balancer.
    pub fn nlb_hold(&self, policy: &Policy) -> Option<Duration> {
        self.network.then_some(policy.nlb_hold)
    }

    pub fn delay(&self) -> Option<Duration> {
        self.delay_seconds.map(seconds)
    }

    pub fn enter(&mut self, stage: TargetState, at: Time) {
        (self.stage, self.since) = (stage, at);
        self.ours |= stage == TargetState::Registered;
    }
}

impl Saved {
    pub fn new(instance: &str) -> Self {
        Self { version: SAVED_VERSION, instance: instance.to_owned(), ..Self::default() }
    }

    /// Whether there is anything to undo.
    pub fn has_changes(&self) -> bool {
        self.drain.is_some() || self.cordoned || self.labelled || self.in_consul || !self.deregistrations.is_empty()
    }

    pub fn drain_started(&self) -> Option<Time> {
        self.drain.as_ref().map(|drain| drain.started)
    }

    /// The targets that are the node itself, rather than one of its pods.
    pub fn node_targets(&self) -> impl Iterator<Item = &Deregistration> {
        self.deregistrations.iter().filter(|known| known.pod.is_none())
    }
}
