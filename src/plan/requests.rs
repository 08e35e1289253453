//! The agent's side of the gate: which pods another drainer has asked for, and the sign that they are in hand.

use std::collections::BTreeSet;
use std::time::Duration;

use super::node::NodeFacts;
use super::planner::Planner;
use super::wait::{Wait, WaitKind};
use crate::model::time::{Time, seconds};
use crate::model::{Action, Drain, Node, NodeRequests, Outcome, PodChange, REQUEST_LIFETIME, names};

/// A third of the silence that the gate puts up with.
const HEARTBEAT_INTERVAL: Duration = seconds(5);
const PROBE_INTERVAL: Duration = seconds(10);
/// A gate that has missed several probes is not coming back in time.
const GATE_OUTAGE: Duration = seconds(35);
/// The pods' watch may show a request before the Node's watch shows the cordon that led to it.
const WATCH_LAG: Duration = seconds(2);

/// Adds the pods' requests to the drain, and decides whether only those pods move.
pub fn record(planner: &mut Planner<'_>, node: &NodeFacts<'_>, drain: &mut Drain) {
    let (inputs, Some(own), None) = (planner.inputs, node.own(), drain.withdrawn) else { return };
    for request in node.pods.iter().filter_map(|pod| inputs.request(pod)) {
        // One pod's annotation must not end the hold for all the others.
        let first = request.first.max(drain.started - REQUEST_LIFETIME);
        let known = drain.requests.filter(|known| first < known.lapses()).unwrap_or_default();
        let first_refusal = Some(known.first_refusal.map_or(first, |earlier| earlier.min(first)));
        drain.requests = Some(NodeRequests { first_refusal, last: known.last.max(request.last), ..known });
    }
    planner.response.on_request = match own.autoscaler_taint {
        _ if planner.response.evict => false,
        // Karpenter launches a node first, and would launch another for replacements that are pending meanwhile.
        Some(names::KARPENTER_TAINT) => {
            node.pods.iter().any(|pod| inputs.request(pod).is_some())
                || may_reach_gate(planner, drain)
                || drain.requests.is_some_and(|known| !inputs.reached(known.last + GATE_OUTAGE))
        }
        // The cluster autoscaler leaves no time to lose.
        Some(_) => false,
        None => drain.requests.is_some() || may_reach_gate(planner, drain),
    };
}

/// Whether the API server reaches the gate, or that is not known yet.
fn may_reach_gate(planner: &mut Planner<'_>, drain: &mut Drain) -> bool {
    let answer = planner.reader.poll(PROBE_INTERVAL, Action::ProbeGate);
    if let Some(answer) = answer.filter(|answer| answer.outcome == Outcome::Done) {
        let known = drain.requests.get_or_insert_default();
        known.last = known.last.max(answer.asked);
    }
    planner.inputs.error(&Action::ProbeGate.key()).is_none()
        && answer.is_none_or(|answer| answer.outcome == Outcome::Done)
}

/// When the gate lets every eviction from this node through, whatever the agent is at.
pub fn held_until(node: &Node, drain: &Drain) -> Option<Time> {
    Some(drain.requests?.first_refusal? + node.longest_hold())
}

/// Shows the gate that a request is in hand. Where only a fault of ours holds the pods, the gate should let them go.
pub fn send_heartbeat(
    planner: &Planner<'_>,
    node: &NodeFacts<'_>,
    drain: &mut Drain,
    waits: &[Wait],
    cannot_leave_load_balancers: bool,
) {
    let inputs = planner.inputs;
    let asked: BTreeSet<_> = node.pods.iter().filter(|pod| inputs.request(pod).is_some()).map(|pod| &pod.id).collect();
    let of_asked = || waits.iter().filter(|wait| wait.pod.as_ref().is_some_and(|pod| asked.contains(pod)));
    let is_faulty = |wait: &Wait| {
        wait.kind == WaitKind::Fault || wait.kind == WaitKind::LoadBalancer && cannot_leave_load_balancers
    };
    // A pod that waits its turn may be waiting behind the fault.
    let has_fault = of_asked().any(is_faulty);
    let is_futile = |wait: &Wait| is_faulty(wait) || has_fault && wait.kind == WaitKind::Turn;
    let is_in_hand = node.is_current && !of_asked().all(is_futile);
    let is_held = node.own().and_then(|own| held_until(own, drain)).is_some_and(|until| inputs.now < until);
    if let Some(requests) = drain.requests.as_mut().filter(|_| is_held && is_in_hand)
        && requests.heartbeat.is_none_or(|last| inputs.reached(last + HEARTBEAT_INTERVAL))
    {
        requests.heartbeat = Some(inputs.now);
        inputs.wake_at(inputs.now + HEARTBEAT_INTERVAL);
    }
}

/// Takes the requests that are over off their pods.
pub fn clear_ended(planner: &mut Planner<'_>, node: &NodeFacts<'_>) -> Vec<Wait> {
    let (inputs, Some(own)) = (planner.inputs, node.own()) else { return Vec::new() };
    let mut waits = Vec::new();
    for pod in node.pods.iter().filter(|pod| !inputs.is_stopping(pod)) {
        let Some(request) = pod.request.filter(|_| inputs.request(pod).is_none() || !own.keeps_pods_off()) else {
            continue;
        };
        let clear = Action::ChangePod(pod.id.clone(), PodChange::ClearRequest);
        let is_settled = !request.is_live(inputs.now) || inputs.reached(request.last + WATCH_LAG);
        if is_settled && !inputs.is_writing(&clear.key(), pod.version) {
            planner.call(clear);
        }
        waits.push(Wait::new(WaitKind::Turn, "removing the request for its eviction").about(&pod.id));
    }
    waits
}
