//! The route through a Service's endpoints.
//!
//! Kubernetes signals a pod and removes its endpoint at the same moment, and proxies take a while to follow. So the pod
//! is set not ready first. Its kubelet sets it ready again every 10 s, which also undoes the write of an agent that dies.

use std::collections::BTreeMap;
use std::time::Duration;

use super::backend::{Backend, read_slices};
use super::route::{Changes, Presence, Route, Scope, Wanted};
use crate::model::time::seconds;
use crate::model::{Action, CallKey, Drain, EndpointHold, Event, KUBELET_SYNC, Pod, PodChange, Reason, Saved, Service};
use crate::plan::fact::{Fact, Unknown};
use crate::plan::inputs::Inputs;
use crate::plan::node::NodeFacts;
use crate::plan::planner::{Planner, Reader};
use crate::plan::wait::{Progress, Wait, WaitKind, Waits};

/// The first, and two more after the kubelet has set the pod ready again.
const MOST_ATTEMPTS: u32 = 3;
/// For the write to reach the EndpointSlices, and for the eviction after the hold.
const MARGIN: Duration = seconds(2);

pub struct ServiceEndpoints;

impl Route for ServiceEndpoints {
    fn scope(&self) -> Scope {
        Scope::Endpoints
    }

    /// Only where taking the pod out gains something, and can be done.
    fn serves(&self, inputs: Inputs<'_>, backend: &Backend<'_>) -> Fact<bool> {
        match &backend.slices {
            _ if hold(inputs, backend).is_none() => Ok(false),
            Err(pending @ Unknown::Pending { .. }) => Err(pending.clone()),
            _ => Ok(other_endpoints(backend).next().is_some()),
        }
    }

    fn read_healthy<'a>(
        &self,
        reader: &mut Reader<'a>,
        backend: &Backend<'a>,
        mut replicas: Vec<&'a Pod>,
    ) -> Fact<Vec<&'a Pod>> {
        let endpoints = ready_endpoints(reader, &backend.pod.id.namespace, &backend.services)?;
        for (service, ready) in backend.services.iter().zip(endpoints) {
            replicas.retain(|replica| ready.contains_key(replica.id.uid.as_str()) || !service.selects(replica));
        }
        Ok(replicas)
    }

    fn presence(&self, _: Inputs<'_>, _: &Saved, pod: &Pod) -> Presence {
        if pod.is_set_not_ready { Presence::Out } else { Presence::In }
    }

    /// The other pods of this node have the same deadline, so they cannot take its requests.
    fn lead(&self, inputs: Inputs<'_>, backend: &Backend<'_>) -> Option<Duration> {
        let pod = backend.pod;
        let hold = hold(inputs, backend)?;
        (pod.is_set_not_ready || other_endpoints(backend).any(|node| Some(node) != pod.node.as_ref()))
            .then_some(hold + MARGIN)
    }

    fn await_quiet(&self, planner: &mut Planner<'_>, _: &Drain, backend: &Backend<'_>) -> Result<(), Wait> {
        let (inputs, pod) = (planner.inputs, backend.pod);
        let Some(hold) = hold(inputs, backend) else { return Ok(()) };
        let waiting = |why: &str| Err(Wait::new(WaitKind::Endpoints, why));
        if !pod.is_set_not_ready {
            if !inputs.is_changing(pod) {
                planner.call(Action::ChangePod(pod.id.clone(), PodChange::SetNotReady { version: pod.version }));
            }
            return waiting("leaving its Services' endpoints");
        }
        let known = inputs.history(pod).map(|history| &history.endpoint_hold);
        // The answer to the write may have been lost, or an earlier run may have made it.
        let last_write = inputs.call(&CallKey::change_pod(&pod.id)).map_or(inputs.picture.since, |call| call.started);
        let written = known.and_then(|known| known.began).unwrap_or(last_write);
        let is_listed = backend.withdrawing_slices().any(|slice| slice.ready.contains_key(&pod.id.uid));
        let left = known.map_or(written, |known| known.left_endpoints.max(written));
        // The EndpointSlice controller may be down.
        if inputs.reached(written + KUBELET_SYNC) || !is_listed && inputs.reached(left + hold) {
            return Ok(());
        }
        waiting("not ready until its Services' proxies have caught up")
    }

    fn apply(
        &self,
        planner: &mut Planner<'_>,
        node: &NodeFacts<'_>,
        drain: &Drain,
        changes: Changes,
        _: bool,
    ) -> Progress<()> {
        let mut histories = planner.inputs.picture.history.values();
        if let Some(why) = histories.find_map(|history| history.endpoint_hold.denied.as_ref()) {
            let message = format!("cannot set a pod not ready, so it may get requests as it stops: {why}");
            planner.report(Some(drain), Event::new(Reason::EndpointHoldRefused, message));
        }
        let is_staying = |pod: &Pod| drain.withdrawn.is_some() && !pod.detached;
        Waits::until_none(set_ready(planner, node, |pod| {
            is_staying(pod) || changes.get(&pod.id.uid) == Some(&Wanted::In)
        }))
    }

    fn undo(&self, planner: &mut Planner<'_>, node: &NodeFacts<'_>) -> Vec<Wait> {
        set_ready(planner, node, |_| true)
    }
}

/// How long the pod is to be out of its endpoints before it stops, unless that has been given up on.
fn hold(inputs: Inputs<'_>, backend: &Backend<'_>) -> Option<Duration> {
    let pod = backend.pod;
    let is_given_up = |known: &EndpointHold| known.denied.is_some() || known.attempts >= MOST_ATTEMPTS;
    let is_worth_trying =
        pod.is_set_not_ready || !inputs.history(pod).is_some_and(|history| is_given_up(&history.endpoint_hold));
    backend.endpoint_hold(inputs.policy).filter(|_| is_worth_trying)
}

/// The node of each other ready endpoint that would get the pod's requests.
fn other_endpoints<'b>(backend: &'b Backend<'_>) -> impl Iterator<Item = &'b String> {
    let ready = backend.withdrawing_slices().flat_map(|slice| &slice.ready);
    ready.filter(|(uid, _)| **uid != backend.pod.id.uid).map(|(_, node)| node)
}

fn set_ready(planner: &mut Planner<'_>, node: &NodeFacts<'_>, is_chosen: impl Fn(&Pod) -> bool) -> Vec<Wait> {
    let (inputs, mut waits) = (planner.inputs, Vec::new());
    for pod in node.pods.iter().filter(|pod| pod.is_set_not_ready && !inputs.is_stopping(pod) && is_chosen(pod)) {
        let Some(since) = pod.ready_since else { continue };
        if !inputs.is_changing(pod) {
            planner.call(Action::ChangePod(pod.id.clone(), PodChange::SetReady { version: pod.version, since }));
        }
        waits.push(Wait::new(WaitKind::Endpoints, "going back into its Services' endpoints").about(&pod.id));
    }
    waits
}

/// For each Service, the node of each of its ready endpoints, by pod UID.
pub fn ready_endpoints<'a>(
    reader: &mut Reader<'a>,
    namespace: &str,
    services: &[&Service],
) -> Fact<Vec<BTreeMap<&'a str, &'a str>>> {
    let of_services = read_slices(reader, namespace, services)?.into_iter();
    let ready = of_services.map(|slices| slices.into_iter().flat_map(|slice| &slice.ready));
    Ok(ready.map(|ready| ready.map(|(uid, node)| (uid.as_str(), node.as_str())).collect()).collect())
}
