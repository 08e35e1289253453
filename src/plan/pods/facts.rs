//! Works out, for each pod that has to leave, its phase, what protects it and how it will go.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use super::covered::Covered;
use super::in_the_way::{self, Surroundings};
use super::last_moment::{last_moment, stop_by};
use super::leaving_pod::{Keeps, LeavingPod, Phase};
use super::method::{MoveBy, SURGE_IS_OFF, read_exclusive_volume};
use super::quota::Quotas;
use super::replicas::Replicas;
use super::staying::{Order, reason_to_stay, tolerates_cordon};
use super::workload;
use crate::model::time::{Time, seconds};
use crate::model::{Budget, Drain, Kind, Node, Pod, Query, Saved, WaitPolicy, names};
use crate::plan::fact::{Fact, Unknown};
use crate::plan::inputs::Inputs;
use crate::plan::node::NodeFacts;
use crate::plan::planner::Reader;
use crate::plan::requests;
use crate::plan::response::{Deadline, Response};
use crate::plan::routes::{self, Backend, Presence};

/// A call that has failed for less long may yet work.
const SHORTEST_FAILURE: Duration = seconds(10);
/// What an eviction adds to a pod's start-up, before the next pod can go.
const EVICTION_TIME: Duration = seconds(5);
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
    /// The pods of each PodDisruptionBudget, by its UID.
    pub covered: BTreeMap<&'a str, Option<Fact<Covered<'a>>>>,
    pub node_ends_with_its_pods: bool,
    /// When the gate stops holding the other drainer's evictions.
    pub held_until: Option<Time>,
}

impl<'a> PodFacts<'a> {
    pub fn stuck(&self) -> impl Iterator<Item = &'a Pod> {
        self.leaving.iter().filter(|leaving| leaving.phase == Phase::Stuck).map(|leaving| leaving.pod)
    }

    pub fn has_request_for_pod_behind_node(&self) -> bool {
        self.awaited().any(|leaving| leaving.request.is_some() && leaving.backend.is_reached_through_node())
    }

    /// The pods that the drain waits for.
    pub fn awaited(&self) -> impl Iterator<Item = &LeavingPod<'a>> {
        self.leaving.iter().filter(|leaving| leaving.phase != Phase::Stuck)
    }
}

pub fn derive<'a>(reader: &mut Reader<'a>, node: &NodeFacts<'a>, situation: Situation<'_>) -> PodFacts<'a> {
    let (inputs, is_current) = (reader.inputs, node.pods.unknown().is_none());
    let (mut leaving, mut staying, mut workloads) = (Vec::new(), Vec::new(), BTreeMap::new());
    for pod in node.pods.iter() {
        match reason_to_stay(inputs, situation.response, situation.drain, pod) {
            Some(why) => staying.push((pod, why)),
            None => leaving.push(derive_pod(reader, node, situation, &mut workloads, pod)),
        }
    }
    leaving
        .sort_by_key(|LeavingPod { pod, order, .. }| (pod.mark.is_none(), pod.detachment.is_none(), *order, &pod.id));
    let facts = PodFacts {
        covered: read_covered(reader, &leaving),
        leaving,
        staying,
        order: None,
        is_current,
        node_ends_with_its_pods: node.own().is_some_and(|own| own.ends_with_its_pods()),
        held_until: node.own().and_then(|own| requests::held_until(own, situation.drain)),
    };
    let is_ours_to_stop = |leaving: &&LeavingPod<'_>| {
        leaving.may_be_evicted(situation.response)
            || leaving.may_be_replaced(situation.response) && leaving.is_for_evacuation()
            || !leaving.pod.is_running()
    };
    let order = facts.awaited().filter(is_ours_to_stop).map(|leaving| leaving.order).min();
    PodFacts { order, ..facts }
}

fn read_covered<'a>(reader: &mut Reader<'a>, pods: &[LeavingPod<'a>]) -> BTreeMap<&'a str, Option<Fact<Covered<'a>>>> {
    let mut covered = BTreeMap::new();
    for (pod, budget) in pods.iter().filter_map(|leaving| Some((leaving.pod, leaving.counting_budget()?))) {
        covered.entry(budget.uid.as_str()).or_insert_with(|| Covered::read(reader, &pod.id.namespace, budget));
    }
    covered
}

/// By the UID of a pod's workload and its family, so that each is worked out once however many pods it has here.
type Workloads<'a> = BTreeMap<(String, Option<(&'a str, Cow<'a, str>)>), Rc<Replicas<'a>>>;

fn derive_pod<'a>(
    reader: &mut Reader<'a>,
    node: &NodeFacts<'a>,
    situation: Situation<'_>,
    workloads: &mut Workloads<'a>,
    pod: &'a Pod,
) -> LeavingPod<'a> {
    let (inputs, drain) = (reader.inputs, situation.drain);
    let last_moment = situation.deadline.map(|deadline| last_moment(pod, deadline));
    let mut leaving = LeavingPod {
        pod,
        latest: Some(pod),
        phase: phase(inputs, node, situation.saved, pod, last_moment),
        order: Order::of(inputs, situation.response, pod),
        request: inputs.request(pod).filter(|_| drain.withdrawn.is_none()),
        cleared_since: drain.cleared.get(&pod.id.uid).map(|clearance| clearance.since),
        last_moment,
        evict_from: None,
        stop_by: situation.deadline.and_then(|deadline| stop_by(pod, deadline)),
        may_finish: None,
        budgets: Vec::new(),
        quotas: Quotas::default(),
        backend: Backend::bare(pod),
        move_by: Ok(MoveBy::Eviction("already stopping".to_owned())),
        workload: None,
        keeps: Keeps::Minimum,
        has_given_up_on_calls: false,
        has_failed_patch: inputs.history(pod).is_some_and(|history| history.patch_failed),
    };
    if !pod.is_running() {
        return leaving;
    }
    leaving.may_finish = may_finish(inputs, drain, pod);
    leaving.move_by = read_protections(reader, node, situation, workloads, &mut leaving);
    if leaving.has_failing_call() || !leaving.quotas.is_empty() {
        leaving.evict_from = last_moment.map(|last| last - time_to_evict_in_turn(inputs, node, pod));
    }
    // A call that keeps being refused is like a replacement that never comes.
    let since = drain.failing_since.unwrap_or(inputs.now);
    let in_time = leaving.evict_from.map(|from| from.max(since + SHORTEST_FAILURE));
    leaving.has_given_up_on_calls = leaving.has_failing_call()
        && inputs.reached(in_time.into_iter().fold(since + inputs.policy.surge_timeout, Time::min));
    if let Some(replicas) = leaving.replicas() {
        // How the pod moves was decided by the node's watch, and whether others count on it by the workload's.
        let agrees = |seen: &&Pod| !inputs.is_changing(seen) && seen.ready_since.is_some() == pod.ready_since.is_some();
        (leaving.latest, leaving.keeps) = (replicas.find(pod).filter(agrees), Keeps::of(drain, &replicas.workload));
    }
    leaving
}

/// Fills in the pod's budgets, routes, workload and quotas, and returns how it moves.
fn read_protections<'a>(
    reader: &mut Reader<'a>,
    node: &NodeFacts<'a>,
    situation: Situation<'_>,
    workloads: &mut Workloads<'a>,
    leaving: &mut LeavingPod<'a>,
) -> Fact<MoveBy> {
    let (inputs, drain, pod) = (reader.inputs, situation.drain, leaving.pod);
    // Everything is asked for before anything is awaited, so that the reads overlap.
    let has_budget = match reader.watch::<Budget>(Query::selecting(Kind::Budget, pod), "PodDisruptionBudgets").listed()
    {
        Ok(budgets) => {
            leaving.budgets = budgets;
            Ok(!leaving.budgets.is_empty())
        }
        // Budgets that cannot be read are still enforced by the Eviction API.
        Err(Unknown::Failed { .. }) => Ok(false),
        Err(pending) => Err(pending),
    };
    let quotas = if pod.may_be_evacuated() { Quotas::read(reader, &pod.id.namespace) } else { Ok(Quotas::default()) };
    let (backend, exclusive) = (Backend::read(reader, pod), read_exclusive_volume(reader, pod));
    let workload = workload::read(reader, drain, pod, has_budget.clone());
    leaving.backend = backend?;
    let (backend, workload, exclusive) = (&leaving.backend, workload?, exclusive?);
    let move_by =
        MoveBy::of(backend, workload.as_deref(), exclusive, tolerates_cordon(inputs, situation.response, pod), drain);
    let replicas = workload.map(|workload| {
        let entry = workloads.entry((workload.uid.clone(), pod.family()));
        entry
            .or_insert_with(|| Rc::new(Replicas::read(reader, situation.saved, workload, drain.deadline, backend)))
            .clone()
    });
    has_budget?;
    replicas.iter().for_each(|replicas| leaving.backend.stay_in_leaders_groups(replicas.pods()));
    leaving.workload = replicas;
    let (MoveBy::Evacuation, Some(replicas), None) = (&move_by, &leaving.workload, drain.withdrawn) else {
        return Ok(move_by);
    };
    // A pod whose replacement is there already has nothing to gain, and its ReplicaSet might delete that replacement.
    let others = replicas.available().filter(|other| other.id != pod.id).count() as u32;
    let needed = pod.detachment.as_ref().map_or(0, |it| it.available_before.min(replicas.workload.replicas));
    if pod.annotations.surge == Some(false) && replicas.running.is_ok() && others < needed {
        return Ok(MoveBy::Eviction(SURGE_IS_OFF.to_owned()));
    }
    leaving.quotas = if pod.detached { quotas.unwrap_or_default() } else { quotas? };
    // Going back into traffic would cost more than a change of mind could gain.
    let may_be_in_the_way = !pod.placement.rules.is_empty() || !leaving.quotas.is_empty();
    if leaving.phase == Phase::OutOfTraffic && pod.detachment.is_none() && may_be_in_the_way {
        // Only a pod that is in the way gets as far as its endpoint hold, and that must not send it back a step.
        let move_by = if pod.is_set_not_ready { MoveBy::InTheWay } else { MoveBy::Eviction };
        return Ok(move_by("it is already out of traffic".to_owned()));
    }
    let around =
        Surroundings { own_pods: &node.pods, replicas, budgets: &leaving.budgets, quotas: leaving.quotas, drain };
    Ok(in_the_way::read(reader, replicas.find(pod).unwrap_or(pod), &around)?.map_or(move_by, MoveBy::InTheWay))
}

/// Twice what it should take to evict the workload's pods on this node one by one, each after the last one's successor.
fn time_to_evict_in_turn(inputs: Inputs<'_>, node: &NodeFacts<'_>, pod: &Pod) -> Duration {
    let family = pod.family();
    let count = node.pods.iter().filter(|other| other.is_running() && other.family() == family).count() as u32;
    (pod.start_up(inputs.policy) + EVICTION_TIME).saturating_mul(2 * count)
}

fn phase(inputs: Inputs<'_>, node: &NodeFacts<'_>, saved: &Saved, pod: &Pod, last_moment: Option<Time>) -> Phase {
    if is_stuck(inputs, node, pod) {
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

/// A kubelet that is long dead will not end the pod, however much of its grace period is left.
pub fn is_stuck(inputs: Inputs<'_>, node: &NodeFacts<'_>, pod: &Pod) -> bool {
    let is_dead = || node.own().and_then(Node::dead_from).is_some_and(|from| inputs.reached(from));
    pod.terminating.is_some_and(|grace_ends| inputs.reached(grace_ends + STUCK_AFTER) || is_dead())
}

fn may_finish(inputs: Inputs<'_>, drain: &Drain, pod: &Pod) -> Option<(&'static str, Option<Time>)> {
    let is_unsafe_to_evict =
        pod.runs_to_completion && pod.annotations.safe_to_evict == Some(false) && pod.annotations.wait.is_none();

    // Karpenter counts its duration from the pod's start.
    let policies = [
        (names::WAIT, pod.annotations.wait, drain.started),
        (names::SAFE_TO_EVICT, is_unsafe_to_evict.then_some(WaitPolicy::UntilFinished), drain.started),
        (names::DO_NOT_DISRUPT, pod.annotations.do_not_disrupt, pod.created),
    ];
    policies.into_iter().filter(|_| !pod.pending || pod.has_begun_init).find_map(|(annotation, policy, from)| {
        match policy? {
            WaitPolicy::UntilFinished => Some((annotation, None)),
            WaitPolicy::For(duration) => {
                (!inputs.reached(from + duration)).then_some((annotation, Some(from + duration)))
            }
        }
    })
}
