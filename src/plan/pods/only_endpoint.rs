//! Keeps the node in its load balancers while it has a Service's only endpoint and another is on its way.

use std::collections::BTreeMap;
use std::time::Duration;

use super::facts::PodFacts;
use super::leaving_pod::LeavingPod;
use super::replicas::Replicas;
use super::steps::await_other_node;
use crate::model::time::seconds;
use crate::model::{Drain, Pod};
use crate::plan::fact::Unknown;
use crate::plan::load_balancers::LABEL_WAIT;
use crate::plan::node::NodeFacts;
use crate::plan::planner::Planner;
use crate::plan::routes;
use crate::plan::wait::{Wait, WaitKind};

/// How long a ready replacement gets to pass its load balancer's health checks.
const HEALTH_WAIT: Duration = seconds(60);
/// How long a Kubernetes that does answer gets to show what the node's pods are.
const READING_WAIT: Duration = seconds(10);

/// Clears the node to leave its load balancers, as soon as no pod needs it in them.
pub fn await_other_endpoints(
    planner: &mut Planner<'_>,
    node: &NodeFacts<'_>,
    facts: &PodFacts<'_>,
    drain: &mut Drain,
) -> Result<(), Wait> {
    if drain.leaving.is_some() {
        return Ok(());
    }
    planner.response.pause.map_or(Ok(()), |pause| Err(pause.wait()))?;
    let (inputs, mut holds) = (planner.inputs, Vec::<Wait>::new());
    if !node.pods.is_listed() && node.pods.unknown().is_none_or(Unknown::is_pending) {
        holds.push(Unknown::pending("the node's pods").into());
    }
    for leaving in facts.leaving.iter().filter(|leaving| leaving.pod.is_running()) {
        let hold = match (&leaving.move_by, &leaving.workload) {
            (Err(unknown), _) => Some(unknown.clone().into()),
            (Ok(_), Some(replicas)) if leaving.backend.is_reached_through_node() && leaving.is_for_evacuation() => {
                await_other_endpoint(planner, leaving, replicas, drain).err()
            }
            _ if leaving.backend.is_reached_through_node() => {
                await_other_node(&mut planner.reader, facts, leaving, drain).err()
            }
            _ => None,
        };
        let is_in_time = leaving.last_moment.is_none_or(|last| !inputs.reached(last));
        holds.extend(hold.filter(|hold| is_in_time && hold.kind != WaitKind::Fault));
    }
    let began = drain.resumed.unwrap_or(drain.started).max(inputs.picture.since);
    // A namespace is watched only during a drain, so its listing is as much a sign of life as the cordon.
    let is_answering = drain.closed.is_some()
        || inputs.picture.views.iter().any(|(query, view)| !query.namespace.is_empty() && view.objects.is_some());
    let unread_until = began + if is_answering { READING_WAIT } else { LABEL_WAIT };
    holds.retain(|hold| hold.kind != WaitKind::Reading || !inputs.reached(unread_until));
    holds.into_iter().min_by_key(|hold| hold.kind).map_or(Ok(()), Err)?;
    drain.leaving = Some(inputs.now);
    Ok(())
}

fn await_other_endpoint(
    planner: &mut Planner<'_>,
    leaving: &LeavingPod<'_>,
    replicas: &Replicas<'_>,
    drain: &Drain,
) -> Result<(), Wait> {
    let (inputs, pod, reader) = (planner.inputs, leaving.pod, &mut planner.reader);
    replicas.running.as_ref().map_err(Unknown::clone)?;
    if leaving.may_finish.is_some() && !leaving.is_replaced_while_finishing(inputs) {
        return Ok(());
    }
    let mut elsewhere: Vec<&Pod> =
        replicas.available().filter(|other| other.node != pod.node && !other.detached).collect();
    elsewhere.sort_by_key(|other| std::cmp::Reverse(other.created));
    // Another workload's endpoints serve too, if every Service has one on that node.
    let endpoints = routes::ready_endpoints(reader, &pod.id.namespace, &leaving.backend.services)?;
    let foreign =
        |ready: &BTreeMap<&str, &str>, node: &str| ready.iter().any(|(uid, at)| *at == node && !replicas.has_seen(uid));
    let others = endpoints.iter().take(1).flat_map(|ready| ready.values().copied());
    let others: Vec<&str> = others
        .filter(|node| Some(*node) != pod.node.as_deref() && endpoints.iter().all(|ready| foreign(ready, node)))
        .collect();

    // An endpoint on a node that is leaving too gets no more traffic than this one would.
    let staying = routes::read_staying_nodes(reader, elsewhere.iter().filter_map(|other| other.node.as_deref()));
    let has_had_time = |other: &&Pod| {
        staying.iter().any(|node| Some(&node.name) == other.node.as_ref())
            && other.ready_since.is_some_and(|ready| inputs.reached(ready + HEALTH_WAIT))
    };
    let is_covered = !routes::read_staying_nodes(reader, others.into_iter()).is_empty()
        || elsewhere.iter().any(has_had_time)
        || !staying.is_empty()
            && routes::read_health_elsewhere(reader, &planner.saved, drain, &leaving.backend, &staying);
    let detached = replicas.find(pod).and_then(|seen| Some(seen.detachment.as_ref()?.at));
    let may_detach_from = match leaving.request {
        Some(request) => request.first.max(drain.started),
        None if leaving.may_be_replaced(planner.response) => drain.started,
        None => inputs.now,
    };
    let began = detached.or(Some(may_detach_from).filter(|_| !leaving.has_failed_patch));
    if !is_covered
        && began.is_some_and(|began| {
            !inputs.reached(began.max(drain.resumed.unwrap_or_default()) + inputs.policy.surge_timeout)
        })
    {
        let why = format!("staying in the load balancers until {} has a healthy endpoint elsewhere", replicas.workload);
        return Err(Wait::new(WaitKind::Replacement, why));
    }
    // Its own detachment has to show first. Of several nodes that drain together, the last then sees all the others.
    detached.map(drop).ok_or_else(|| Wait::new(WaitKind::Reading, format!("detaching pod {}", pod.id)))
}
