//! Facts about a Node.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::notice::message::is_instance_id;
use super::notice::{Addressed, Cause};
use super::time::{Time, seconds};
use super::{Clearance, Deregistration, Drain, Instance, Pod, Saved, names};

/// How long a kubelet that is just starting gets to register its Node.
pub const JOIN_WAIT: Duration = seconds(45);

/// Kubernetes itself has moved the pods of a node that has not been ready for this long.
const LONG_DEAD: Duration = seconds(10 * 60);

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
    pub zone: Option<String>,
    /// Where a label names it.
    pub cluster: Option<String>,
    pub is_of_kops: bool,
    pub addresses: Vec<String>,
    pub boot: String,
    pub is_ready: bool,
    pub not_ready_since: Option<Time>,
    pub cordoned: bool,
    pub excluded: bool,
    /// Its exclusion label is there, with the value `false`.
    pub included: bool,
    pub autoscaler_taint: Option<&'static str>,
    pub drain_requested: bool,
    /// It counts only beside a request.
    pub requested_deadline: Option<Time>,
    pub paused: bool,
    pub paused_since: Option<Time>,
    /// By annotation name; `None` where the value is unreadable.
    pub relayed: BTreeMap<String, Option<Addressed>>,
    pub has_load_balancer_request: bool,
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

    /// From when its kubelet is given up on, if it is not ready.
    pub fn dead_from(&self) -> Option<Time> {
        self.not_ready_since.map(|since| since + LONG_DEAD)
    }

    pub fn has_our_exclusion(&self) -> bool {
        self.excluded && self.saved.as_ref().is_some_and(|stored| stored.labelled)
    }

    /// A cordon or a label that was ours still is, when someone has removed the saved state that said so.
    pub fn lost_claims(&self, before: &Self, current: &Saved) -> Option<Saved> {
        let stored = before.saved.as_ref().filter(|_| self.saved.is_none())?;
        let cordoned = stored.cordoned && current.cordoned && self.cordoned;
        let labelled = stored.labelled && current.labelled && self.excluded;
        (cordoned || labelled).then(|| Saved {
            cordoned,
            labelled,
            was_included: stored.was_included,
            ..Saved::new(&current.instance)
        })
    }

    /// Whether the drain annotation was meant for an earlier instance of the same name.
    pub fn has_inherited_request(&self, instance: &str) -> bool {
        let earlier = self.saved.as_ref().filter(|stored| stored.instance != instance);
        earlier.is_some_and(|stored| stored.notices.contains_key(Cause::Requested.name()))
    }

    pub fn keeps_pods_off(&self) -> bool {
        self.cordoned || self.autoscaler_taint.is_some()
    }

    /// Whether its drainer ends the instance as soon as the pods have gone, where no hook can hold it. kops labels the
    /// Node, and detaches the instance from its Auto Scaling group when it surges.
    pub fn ends_with_its_pods(&self) -> bool {
        self.autoscaler_taint == Some(names::KARPENTER_TAINT)
            || self.is_of_kops && self.excluded && !self.has_our_exclusion()
    }

    pub fn is_leaving(&self) -> bool {
        self.keeps_pods_off() || self.excluded
    }

    /// As its agent last stored it.
    pub fn drain(&self) -> Option<&Drain> {
        self.saved.as_ref()?.drain.as_ref()
    }

    pub fn clearance(&self, pod: &Pod) -> Option<Clearance> {
        self.drain()?.cleared.get(&pod.id.uid).copied()
    }

    /// Whether a restarted agent would know to undo this.
    pub fn has_recorded(&self, target: &Deregistration) -> bool {
        let mut stored = self.saved.iter().flat_map(|stored| &stored.deregistrations);
        stored.any(|known| known.ours && known.is(&target.group, &target.target))
    }

    /// How long after its first refusal the gate may hold this node's evictions. The cluster autoscaler gives up after 2
    /// minutes, and EKS and kops after 15.
    pub fn longest_hold(&self) -> Duration {
        if self.autoscaler_taint == Some(names::CLUSTER_AUTOSCALER_TAINT) { seconds(90) } else { seconds(10 * 60) }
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
    pub const PAUSED: &str = "Paused";
    pub const DRAINED: &str = "Drained";
    pub const RETURNING: &str = "Returning";
}
