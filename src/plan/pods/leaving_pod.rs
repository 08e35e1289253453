//! The facts about one pod that has to leave.

use std::rc::Rc;
use std::time::Duration;

use super::last_moment::cut_grace;
use super::method::MoveBy;
use super::quota::Quotas;
use super::replicas::Replicas;
use super::staying::Order;
use crate::model::time::{Time, seconds};
use crate::model::{Budget, Drain, EvictionRequest, Pod, PodChange, Workload, WorkloadKind};
use crate::plan::fact::{Fact, Unknown};
use crate::plan::inputs::Inputs;
use crate::plan::response::Response;
use crate::plan::routes::Backend;

/// Where a pod stands. Only one that is in traffic or out of traffic goes through the steps.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Phase {
    /// lastcall has not taken it out of any route. It may be detached, or marked as leaving.
    InTraffic,
    /// It is out of a route, or a call that may take it out is under way.
    OutOfTraffic,
    /// A write to it is in flight, or has yet to show in the watch.
    Changing,
    /// Its last moment has come.
    Overdue,
    Stopping,
    /// It has outlived its grace period, and is no longer waited for.
    Stuck,
}

pub struct LeavingPod<'a> {
    /// As the watch of the node's pods shows it.
    pub pod: &'a Pod,
    /// As its workload's watch shows it, where that is used. `None` until that watch has caught up with our writes,
    /// and agrees with the node's on whether the pod is ready.
    pub(super) latest: Option<&'a Pod>,
    pub phase: Phase,
    pub order: Order,
    /// Another drainer's, through the gate.
    pub request: Option<EvictionRequest>,
    /// Since when the gate has been free to let its eviction through.
    pub cleared_since: Option<Time>,
    pub last_moment: Option<Time>,
    /// When plain eviction has to begin, for its workload's pods to go one by one. Only where that may be needed.
    pub evict_from: Option<Time>,
    /// When it has to have stopped, for its volume to detach in time.
    pub stop_by: Option<Time>,
    /// The annotation that lets it finish, and until when, while it still does.
    pub may_finish: Option<(&'static str, Option<Time>)>,
    pub budgets: Vec<&'a Budget>,
    pub quotas: Quotas<'a>,
    pub backend: Backend<'a>,
    pub move_by: Fact<MoveBy>,
    pub workload: Option<Rc<Replicas<'a>>>,
    pub keeps: Keeps,
    /// The calls that its move needs have failed for so long that it is evicted without them.
    pub has_given_up_on_calls: bool,
    pub has_failed_patch: bool,
}

impl<'a> LeavingPod<'a> {
    /// The view of the pod that its workload's counts are based on.
    pub fn latest(&self) -> &'a Pod {
        self.latest.unwrap_or(self.pod)
    }

    /// Its routes, with that view of the pod.
    pub fn latest_backend(&self) -> Backend<'a> {
        Backend { pod: self.latest(), ..self.backend.clone() }
    }

    pub fn is_seen_by_workload_watch(&self) -> bool {
        self.latest.is_some()
    }

    /// The workload whose replicas protect it.
    pub fn replicas(&self) -> Option<&Replicas<'a>> {
        self.workload.as_deref().filter(|replicas| !self.has_given_up_on_calls || replicas.running.is_ok())
    }

    /// The same, if its replacement starts first.
    pub fn evacuated_from(&self) -> Option<&Replicas<'a>> {
        self.replicas().filter(|_| self.is_for_evacuation() && !self.has_given_up_on_calls)
    }

    pub fn may_be_evicted(&self, response: Response) -> bool {
        response.evict || self.request.is_some()
    }

    pub fn may_be_replaced(&self, response: Response) -> bool {
        !response.on_request || self.request.is_some() || self.pod.detached
    }

    pub fn is_for_evacuation(&self) -> bool {
        self.move_by == Ok(MoveBy::Evacuation)
    }

    /// Whether its replacement cannot come until it has gone, and no other node has a replica. Holding it for the node's
    /// load balancers would leave new requests unserved for their whole delay.
    pub fn is_only_pod_in_the_way(&self) -> bool {
        let is_served_elsewhere =
            || self.replicas().is_some_and(|all| all.available().any(|other| other.node != self.pod.node));
        matches!(self.move_by, Ok(MoveBy::InTheWay(_))) && !is_served_elsewhere()
    }

    pub fn is_ready(&self) -> bool {
        self.latest().ready_since.is_some()
    }

    /// What is not known about it or its workload.
    pub fn unknown(&self) -> Option<&Unknown> {
        self.move_by.as_ref().err().or_else(|| self.workload.as_ref()?.running.as_ref().err())
    }

    pub fn has_failing_call(&self) -> bool {
        self.keeps_failing(true)
    }

    /// A write that failed is not tried again while the pod waits for something else, so it is no lasting fault then.
    pub fn keeps_failing(&self, is_writing: bool) -> bool {
        self.has_failed_patch && (is_writing || self.has_given_up_on_calls)
            || self.unknown().is_some_and(|unknown| !unknown.is_pending())
    }

    /// A pod that asks to finish still gets its replacement before its last moment.
    pub fn is_replaced_while_finishing(&self, inputs: Inputs<'_>) -> bool {
        self.may_finish.is_some()
            && self.is_for_evacuation()
            && self.last_moment.is_some_and(|last| inputs.reached(last - inputs.policy.surge_timeout))
    }

    /// Whether a pod that waited any longer would be deleted, and not evicted.
    pub fn is_at_last_chance(&self, inputs: Inputs<'_>) -> bool {
        self.last_moment.is_some_and(|last| inputs.reached(last - seconds(1)))
    }

    /// Its one PodDisruptionBudget, if that counts it as healthy.
    pub fn counting_budget(&self) -> Option<&'a Budget> {
        let [budget] = self.budgets[..] else { return None };
        self.pod.ready_since.map(|_| budget)
    }

    /// What one link takes, in a chain of pods that go one after another.
    pub fn turn(&self, inputs: Inputs<'_>) -> Duration {
        let start_up = self.replicas().map(|replicas| replicas.start_up(inputs, self.pod));
        start_up.unwrap_or_default() + self.backend.endpoint_hold(inputs.policy).unwrap_or_default()
    }

    pub fn budget_version(&self) -> Option<u64> {
        self.budgets.first().map(|budget| budget.version)
    }

    pub fn eviction(&self, now: Time) -> PodChange {
        let budget = self.budget_version();
        let asked = self.request.and_then(|request| request.grace_seconds).map(seconds);
        let grace = cut_grace(self.pod, self.stop_by, now).into_iter().chain(asked).min();
        // A pod that is not ready goes without being counted. If it has just turned ready, another node may count on it.
        let version = (!self.is_ready() && self.workload.is_some()).then_some(self.latest().version);
        PodChange::Evict { evacuated: self.pod.detached, budget, grace, version }
    }

    /// The minimum available, which a PodDisruptionBudget replaces. It always lets one pod go.
    pub fn minimum(&self, inputs: Inputs<'_>) -> u32 {
        let Some(Replicas { workload, .. }) = self.replicas() else { return 0 };
        let asked = self.latest().annotations.min_available.unwrap_or(inputs.policy.min_available);
        let minimum = if self.budgets.is_empty() { asked.of(workload.replicas) } else { 0 };
        match self.keeps {
            Keeps::Nothing => 0,
            Keeps::Minimum => minimum,
            Keeps::AsItsRolloutWould => minimum.max(workload.replicas.saturating_sub(workload.may_be_unavailable())),
        }
        .min(workload.replicas.saturating_sub(1))
    }

    /// How many other pods of its workload must be available for it to go.
    pub fn others_needed(&self, inputs: Inputs<'_>) -> u32 {
        let Some(Replicas { workload, .. }) = self.replicas().filter(|_| self.is_ready()) else { return 0 };
        match &self.latest().detachment {
            Some(detachment) if self.evacuated_from().is_some() => detachment.available_before.min(workload.replicas),
            _ if self.keeps == Keeps::Nothing => 0,
            // A budget does not know whether the others are healthy in their target group.
            _ => self.minimum(inputs).max(u32::from(!self.backend.target_groups.is_empty() && workload.replicas > 1)),
        }
    }
}

/// What a workload keeps available while its pods are evicted.
#[derive(Clone, Copy, PartialEq)]
pub enum Keeps {
    Minimum,
    /// Its replacement never got ready, and no deadline presses.
    AsItsRolloutWould,
    /// Its controller creates no successors.
    Nothing,
}

impl Keeps {
    pub fn of(drain: &Drain, workload: &Workload) -> Self {
        if workload.kind == WorkloadKind::Other && drain.fallen_back.contains(&workload.uid) {
            Self::Nothing
        } else if drain.deadline.is_none() && drain.never_ready.contains(&workload.uid) {
            Self::AsItsRolloutWould
        } else {
            Self::Minimum
        }
    }
}
