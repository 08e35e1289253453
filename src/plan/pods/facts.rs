//! Works out, for each pod that has to leave, its phase, what protects it and how it will go.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use super::method::{MoveBy, read_exclusive_volume};
use super::replicas::Replicas;
use super::staying::{Order, reason_to_stay};
use crate::model::time::{Time, seconds};
use crate::model::{Budget, Drain, Filter, Kind, Pod, Query, Saved, WaitPolicy, Workload, names};
use crate::plan::fact::{Fact, Unknown};
use crate::plan::inputs::Inputs;
use crate::plan::node::NodeFacts;
use crate::plan::planner::Reader;
use crate::plan::response::{Deadline, Response};
use crate::plan::routes::{self, Backend, Presence};

/// What is left of the time before the deadline when a pod's grace period has run.
const MARGIN: Duration = seconds(5);
const MARGIN_WITH_VOLUME: Duration = seconds(35);
pub const STUCK_AFTER: Duration = seconds(60);

/// What the record pass has established.
#[derive(Clone, Copy)]
pub struct Situation<'s> {
    pub saved: &'s Saved,
    pub drain: &'s Drain,
    pub response: Response,
    pub deadline: Option<Deadline>,
}

pub struct PodFacts<'a> {
    /// Those that are marked or detached come first, since they have a claim on their workload's slack.
    pub leaving: Vec<LeavingPod<'a>>,
    /// Each with its reason.
    pub staying: Vec<(&'a Pod, &'static str)>,
    /// The earliest order that still has pods here.
    pub order: Option<Order>,
    /// The watch of the node's pods is working.
    pub is_current: bool,
    /// Kubernetes answers, but refuses something that a pod's move needs.
    pub has_failing_call: bool,
}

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
    /// As its workload's watch shows it, where that is used. `None` until that watch has caught up with our writes.
    latest: Option<&'a Pod>,
    pub phase: Phase,
    pub order: Order,
    pub last_moment: Option<Time>,
    /// The annotation that lets it finish, and until when, while it still does.
    pub may_finish: Option<(&'static str, Option<Time>)>,
    pub budgets: Vec<&'a Budget>,
    pub backend: Backend<'a>,
    pub move_by: Fact<MoveBy>,
    pub workload: Option<Rc<Replicas<'a>>>,
    /// The calls that its move needs have failed for so long that it is evicted without them.
    pub is_unguarded: bool,
    pub has_failed_patch: bool,
}

impl<'a> PodFacts<'a> {
    pub fn stuck(&self) -> impl Iterator<Item = &'a Pod> {
        self.leaving.iter().filter(|leaving| leaving.phase == Phase::Stuck).map(|leaving| leaving.pod)
    }

    /// The pods that the drain waits for.
    pub fn awaited(&self) -> impl Iterator<Item = &LeavingPod<'a>> {
        self.leaving.iter().filter(|leaving| leaving.phase != Phase::Stuck)
    }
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
        self.workload.as_deref().filter(|_| !self.is_unguarded)
    }

    /// The same, if its replacement starts first.
    pub fn evacuated_from(&self) -> Option<&Replicas<'a>> {
        self.replicas().filter(|_| self.is_for_evacuation())
    }

    pub fn is_for_evacuation(&self) -> bool {
        self.move_by == Ok(MoveBy::Evacuation)
    }

    pub fn is_ready(&self) -> bool {
        self.latest().ready_since.is_some()
    }

    /// What is not known about it or its workload.
    pub fn unknown(&self) -> Option<&Unknown> {
        self.move_by.as_ref().err().or_else(|| self.workload.as_ref()?.running.as_ref().err())
    }

    fn has_failing_call(&self) -> bool {
        self.has_failed_patch || self.unknown().is_some_and(|unknown| !unknown.is_pending())
    }

    /// The minimum available, which a PodDisruptionBudget replaces. It always lets one pod go.
    pub fn minimum(&self, inputs: Inputs<'_>) -> u32 {
        let Some(Replicas { workload, .. }) = self.replicas().filter(|_| self.budgets.is_empty()) else { return 0 };
        let minimum = self.latest().annotations.min_available.unwrap_or(inputs.policy.min_available);
        minimum.of(workload.replicas).min(workload.replicas.saturating_sub(1))
    }

    /// How many other pods of its workload must be available for it to go.
    pub fn others_needed(&self, inputs: Inputs<'_>) -> u32 {
        let Some(Replicas { workload, .. }) = self.replicas().filter(|_| self.is_ready()) else { return 0 };
        match &self.latest().detachment {
            Some(detachment) if self.is_for_evacuation() => detachment.available_before.min(workload.replicas),
            // A budget does not know whether the others are healthy in their target group.
            _ => self.minimum(inputs).max(u32::from(!self.backend.target_groups.is_empty() && workload.replicas > 1)),
        }
    }
}

pub fn derive<'a>(reader: &mut Reader<'a>, node: &NodeFacts<'a>, situation: Situation<'_>) -> PodFacts<'a> {
    let (inputs, is_current) = (reader.inputs, node.pods.unknown().is_none());
    let (mut leaving, mut staying, mut workloads) = (Vec::new(), Vec::new(), BTreeMap::new());
    for pod in node.pods.iter() {
        match reason_to_stay(inputs, situation.response, situation.drain, pod) {
            Some(why) => staying.push((pod, why)),
            None => leaving.push(derive_pod(reader, situation, &mut workloads, pod)),
        }
    }
    leaving
        .sort_by_key(|LeavingPod { pod, order, .. }| (pod.mark.is_none(), pod.detachment.is_none(), *order, &pod.id));
    let facts = PodFacts { leaving, staying, order: None, is_current, has_failing_call: false };
    let is_ours_to_stop = |leaving: &&LeavingPod<'_>| {
        situation.response.evict || leaving.is_for_evacuation() || !leaving.pod.is_running()
    };
    let order = facts.awaited().filter(is_ours_to_stop).map(|leaving| leaving.order).min();
    let has_failing_call = is_current && facts.awaited().any(LeavingPod::has_failing_call);
    PodFacts { order, has_failing_call, ..facts }
}

/// By UID, so that a workload is worked out once however many pods it has here.
type Workloads<'a> = BTreeMap<&'a str, Rc<Replicas<'a>>>;

fn derive_pod<'a>(
    reader: &mut Reader<'a>,
    situation: Situation<'_>,
    workloads: &mut Workloads<'a>,
    pod: &'a Pod,
) -> LeavingPod<'a> {
    let (inputs, drain) = (reader.inputs, situation.drain);
    let last_moment = situation.deadline.map(|deadline| last_moment(pod, deadline));
    let mut leaving = LeavingPod {
        pod,
        latest: Some(pod),
        phase: phase(inputs, situation.saved, pod, last_moment),
        order: Order::of(inputs, situation.response, pod),
        last_moment,
        may_finish: None,
        budgets: Vec::new(),
        backend: Backend::bare(pod),
        move_by: Ok(MoveBy::Eviction("already stopping".to_owned())),
        workload: None,
        is_unguarded: false,
        has_failed_patch: inputs.history(pod).is_some_and(|history| history.patch_failed),
    };
    if !pod.is_running() {
        return leaving;
    }
    leaving.may_finish = may_finish(inputs, drain, pod);
    // Everything is asked for before anything is awaited, so that the reads overlap.
    let budgets = reader.watch::<Budget>(Query::selecting(Kind::Budget, pod), "PodDisruptionBudgets").listed();
    let (backend, workload, exclusive) =
        (Backend::read(reader, pod), read_workload(reader, pod), read_exclusive_volume(reader, pod));
    leaving.move_by = backend.and_then(|backend| {
        let (workload, exclusive) = (workload?, exclusive?);
        let replicas = workload.map(|workload| {
            let read = || Rc::new(Replicas::read(reader, situation.saved, workload, &backend));
            workloads.entry(&workload.uid).or_insert_with(read).clone()
        });
        // Budgets that cannot be read are still enforced by the Eviction API.
        if let Err(unknown @ Unknown::Pending { .. }) = &budgets {
            return Err(unknown.clone());
        }
        let move_by = MoveBy::of(&backend, workload, exclusive, leaving.order, drain);
        (leaving.backend, leaving.workload) = (backend, replicas);
        Ok(move_by)
    });
    leaving.budgets = budgets.unwrap_or_default();
    // With a deadline, a call that keeps being refused is like a replacement that never comes.
    leaving.is_unguarded = leaving.has_failing_call()
        && drain.deadline.is_some()
        && inputs.reached(drain.failing_since.unwrap_or(inputs.now) + inputs.policy.surge_timeout);
    if let Some(replicas) = leaving.replicas() {
        leaving.latest = replicas.find(pod).filter(|seen| !inputs.is_changing(seen));
    }
    leaving
}

fn phase(inputs: Inputs<'_>, saved: &Saved, pod: &Pod, last_moment: Option<Time>) -> Phase {
    if is_stuck(inputs, pod) {
        Phase::Stuck
    } else if inputs.is_stopping(pod) {
        Phase::Stopping
    } else if last_moment.is_some_and(|last| inputs.reached(last)) {
        Phase::Overdue
    } else if inputs.is_changing(pod) {
        Phase::Changing
    } else if routes::presence(inputs, saved, pod) == Presence::In {
        Phase::InTraffic
    } else {
        Phase::OutOfTraffic
    }
}

pub fn is_stuck(inputs: Inputs<'_>, pod: &Pod) -> bool {
    pod.terminating.is_some_and(|grace_ends| inputs.reached(grace_ends + STUCK_AFTER))
}

fn last_moment(pod: &Pod, deadline: Deadline) -> Time {
    let margin = if pod.has_volume() { MARGIN_WITH_VOLUME } else { MARGIN };
    deadline.at - margin - pod.grace.min(deadline.at.since(deadline.from) / 2)
}

fn may_finish(inputs: Inputs<'_>, drain: &Drain, pod: &Pod) -> Option<(&'static str, Option<Time>)> {
    // Karpenter counts its duration from the pod's start.
    let policies = [
        (names::WAIT, pod.annotations.wait, drain.started),
        (names::DO_NOT_DISRUPT, pod.annotations.do_not_disrupt, pod.created),
    ];
    policies.into_iter().filter(|_| !pod.pending).find_map(|(annotation, policy, from)| match policy? {
        WaitPolicy::UntilFinished => Some((annotation, None)),
        WaitPolicy::For(duration) => (!inputs.reached(from + duration)).then_some((annotation, Some(from + duration))),
    })
}

fn read_workload<'a>(reader: &mut Reader<'a>, pod: &Pod) -> Fact<Option<&'a Workload>> {
    let Some((kind, name)) = pod.workload() else { return Ok(None) };
    let query = Query::new(Kind::Workload(kind), &pod.id.namespace, Filter::Named(name.to_owned()));
    let named = reader.watch::<Workload>(query, format_args!("{kind:?} {name}")).listed()?;
    Ok(named.into_iter().find(|workload| workload.selector.matches(&pod.labels)))
}
