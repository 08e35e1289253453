//! The calls that bring Consul's catalog in line with the node's pods. Reads and writes take turns.

use std::time::Duration;

use super::catalog::{self, CATALOG};
use super::health::HEALTH_POLL;
use crate::model::time::{Time, seconds};
use crate::model::{
    Action, CallKey, ConsulCall, ConsulChange, Drain, Node, Outcome, Pod, ServiceInstance, TRANSACTION, counted,
};
use crate::plan::fact::{Fact, Unknown, Watched};
use crate::plan::planner::{Planner, Reader};
use crate::plan::routes::backend::read_services;
use crate::plan::routes::route::{Changes, Wanted};
use crate::plan::routes::service_endpoints::ready_endpoints;
use crate::plan::wait::{Progress, Wait, WaitKind, Waits};

/// Pods that went this close together share a transaction.
const BATCH_SPAN: Duration = seconds(3);
/// Between two looks at what consul-k8s has yet to deregister.
const LONGEST_PAUSE: Duration = seconds(10);
const LISTING_POLL: Duration = seconds(10);
/// The node is removed only on a listing so recent that nothing can have been added unseen.
const REMOVAL_LISTING_AGE: Duration = seconds(3);

/// How the catalog differs from what it should hold.
#[derive(Default)]
struct Difference<'a> {
    writes: Vec<ConsulChange>,
    /// The instances whose pods have gone, each with the time at which its pod went.
    leftovers: Vec<(Time, &'a ServiceInstance)>,
    unknown: Option<Unknown>,
}

/// Makes the catalog's next call, and waits until there is none left to make.
pub fn advance(
    planner: &mut Planner<'_>,
    node: &Node,
    pods: &Watched<'_, Pod>,
    drain: &Drain,
    changes: &Changes,
    pods_gone: bool,
) -> Progress<()> {
    let (inputs, consul) = (planner.inputs, &planner.inputs.picture.consul);
    planner.saved.in_consul |= catalog::instances(inputs).next().is_some();
    let Difference { mut writes, leftovers, unknown } = compare(&mut planner.reader, node, pods, drain, changes);
    let next_look = clear_leftovers(&leftovers, consul.listed, &mut writes);
    let poll = (!pods_gone || unknown.is_some()).then_some(consul.listed + LISTING_POLL);
    let leaving = pods.iter().filter(|pod| changes.get(&pod.id.uid) == Some(&Wanted::Out));
    let for_new_pods = leaving.filter_map(|pod| catalog::listing_due(inputs, pod)).max();
    let read_due = [poll, next_look, for_new_pods].into_iter().flatten().min();

    let emptied = drain.pods_gone.filter(|_| pods_gone);
    let is_current = consul.listing.is_some() && !consul.outdated && emptied.is_none_or(|at| consul.listed >= at);
    let removal = emptied.and(consul.listing.as_ref()).and_then(|listing| listing.virtual_node.as_ref()?.removal());
    let is_stale = removal.is_some() && inputs.now > consul.listed + REMOVAL_LISTING_AGE;
    writes.extend(removal);
    let busy = match leftovers.len() {
        0 => (!is_current || !writes.is_empty()).then(|| format!("waiting for {CATALOG}")),
        count => Some(format!("waiting for consul-k8s to deregister {}", counted(count, "instance"))),
    };
    if !is_current || is_stale || writes.is_empty() && read_due.is_some_and(|due| inputs.reached(due)) {
        planner.call(list(node, consul.listing.is_none()));
    } else if !writes.is_empty() {
        write(planner, writes);
    }
    Waits::until_none(unknown.map(Wait::from).into_iter().chain(busy.map(|why| Wait::new(WaitKind::Consul, why))))
}

fn compare<'a>(
    reader: &mut Reader<'a>,
    node: &Node,
    pods: &Watched<'_, Pod>,
    drain: &Drain,
    changes: &Changes,
) -> Difference<'a> {
    let (inputs, consul, mut difference) = (reader.inputs, &reader.inputs.picture.consul, Difference::default());
    for instance in catalog::instances(inputs).filter(|_| pods.unknown().is_none()) {
        let is_critical = consul.critical.contains_key(&instance.id);
        let wanted = match pods.iter().find(|pod| instance.is_of(pod)) {
            Some(pod) => read_wanted(reader, pod, changes),
            None => {
                let departed = consul.departed.get(&(instance.pod_namespace.clone(), instance.pod_name.clone()));
                let since = departed.copied().unwrap_or(drain.started.max(inputs.picture.since));
                let is_change_due = !is_critical || consul.listed >= since + instance.controller_wait();
                if departed.is_none()
                    && is_change_due
                    && let Err(unknown) = confirm_absence(reader, node, instance)
                {
                    difference.unknown = Some(unknown);
                    continue;
                }
                difference.leftovers.push((since, instance));
                Some(Wanted::Out)
            }
        };
        match (wanted, is_critical) {
            (Some(Wanted::Out), false) => difference.writes.push(ConsulChange::Fail(instance.clone())),
            (Some(Wanted::In), true) => difference.writes.push(ConsulChange::Unfail(instance.clone())),
            _ => {}
        }
    }
    difference
}

/// Whether the pod's instances should be critical or passing, or `None` to leave them as they are.
fn read_wanted(reader: &mut Reader<'_>, pod: &Pod, changes: &Changes) -> Option<Wanted> {
    let wanted = changes.get(&pod.id.uid).copied();
    if wanted == Some(Wanted::Out) || reader.inputs.is_stopping(pod) {
        return Some(Wanted::Out);
    }
    // Endpoints have the last word: a Service may publish a pod that is not ready.
    let services = read_services(reader, pod).ok()?;
    let is_ready = match ready_endpoints(reader, &pod.id.namespace, &services).ok()?.as_slice() {
        [] => pod.ready_since.is_some(),
        endpoints => endpoints.iter().any(|ready| ready.contains_key(pod.id.uid.as_str())),
    };
    if is_ready { wanted.or(pod.stays().then_some(Wanted::In)) } else { Some(Wanted::Out) }
}

/// Waits until a fresh listing of the node's pods lacks the instance's pod too. A watch can fall behind without a sign.
fn confirm_absence(reader: &mut Reader<'_>, node: &Node, instance: &ServiceInstance) -> Fact<()> {
    let (what, listed) = ("the node's pods once more", reader.inputs.picture.consul.listed);
    match &reader.read(Action::CountPods(node.name.clone()), listed, what)?.outcome {
        Outcome::Pods(pods) if !pods.iter().any(|pod| instance.is_of(pod)) => Ok(()),
        _ => Err(Unknown::pending(what)),
    }
}

/// Removes the leftovers that consul-k8s has had time to remove itself. Returns when to look again.
fn clear_leftovers(
    leftovers: &[(Time, &ServiceInstance)],
    listed: Time,
    writes: &mut Vec<ConsulChange>,
) -> Option<Time> {
    let first = leftovers.iter().map(|(departed, _)| *departed).min()?;
    let batch = || leftovers.iter().filter(|(departed, _)| *departed <= first + BATCH_SPAN);
    let last = batch().map(|(departed, _)| *departed).max()?;
    let due = batch().map(|(departed, instance)| *departed + instance.controller_wait()).max()?;
    if listed >= due {
        writes.extend(batch().map(|(_, instance)| ConsulChange::Remove((*instance).clone())));
    }
    // consul-k8s is usually quick, so the looks start close together.
    Some((listed.max(last) + (listed.since(last) / 2).clamp(HEALTH_POLL, LONGEST_PAUSE)).min(due))
}

fn list(node: &Node, checks: bool) -> Action {
    Action::Consul(ConsulCall::Read { node: node.name.clone(), checks })
}

fn write(planner: &mut Planner<'_>, mut writes: Vec<ConsulChange>) {
    writes.truncate(TRANSACTION);
    planner.call(Action::Consul(ConsulCall::Write(writes)));
}

/// Takes our checks off, once there is no drain.
pub fn remove_checks(planner: &mut Planner<'_>, node: &Node) -> Result<(), Wait> {
    let (inputs, consul) = (planner.inputs, &planner.inputs.picture.consul);
    if !planner.saved.in_consul {
        return Ok(());
    }
    if inputs.policy.consul_buffer.is_none() {
        return Err(Wait::new(WaitKind::Fault, "cannot remove its Consul checks: CONSUL_HTTP_ADDR is not set"));
    }
    // A write that was in flight as the drain ended may not be in the last listing.
    let is_read = consul.listing.as_ref().is_some_and(|listing| listing.critical.is_some()) && !consul.outdated;
    if !is_read || consul.listed < planner.saved.called_off.unwrap_or_default() {
        planner.call(list(node, true));
    } else if consul.critical.is_empty() {
        planner.saved.in_consul = false;
        return Ok(());
    } else {
        let critical = catalog::instances(inputs).filter(|instance| consul.critical.contains_key(&instance.id));
        write(planner, critical.cloned().map(ConsulChange::Unfail).collect());
    }
    let error = inputs.error(&CallKey::CONSUL_CATALOG);
    Err(Wait::new(WaitKind::Consul, "removing its Consul checks").unless_failed("remove its Consul checks", error))
}
