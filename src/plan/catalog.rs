//! Leaving Consul's catalog: instances turn critical before their pods stop, and are cleared away after.

use std::collections::BTreeSet;
use std::time::Duration;

use sha1::{Digest, Sha1};

use super::app::{App, is_stopped, ready_endpoints};
use super::steps::Step;
use super::subject::{Subject, registered_by, services_of};
use super::{Planner, Seen, Wait, WaitKind};
use crate::model::time::{Time, millis, seconds};
use crate::model::{
    Action, CONTROLLER_WAIT, CallKey, ConsulCall, ConsulChange, Drain, Event, Node, Outcome, Pod, Reason,
    ServiceInstance, TRANSACTION, counted,
};

/// Pods that went this close together share a transaction.
const BATCH_SPAN: Duration = seconds(3);
const PASSING_WAIT: Duration = seconds(30);
/// After this much slowness the drain no longer waits for Consul. With one last timeout, that is under 15 s.
const PATIENCE: Duration = seconds(10);
const HEALTH_POLL: Duration = millis(500);
const LISTING_POLL: Duration = seconds(10);

/// The pods, by UID, that this plan wants critical or passing. Other pods' health stays as it is.
#[derive(Default)]
pub struct WantedHealth {
    stopping: BTreeSet<String>,
    staying: BTreeSet<String>,
    /// When to list again for a pod that is newer than the listing.
    listing_due: Option<Time>,
}

pub fn entries_of<'a>(planner: &Planner<'a>, pod: &Pod) -> impl Iterator<Item = &'a ServiceInstance> {
    planner.picture.consul.listing.iter().flat_map(|listing| &listing.entries).filter(|entry| entry.is_of(pod))
}

pub fn is_critical(planner: &Planner<'_>, pod: &Pod) -> bool {
    entries_of(planner, pod).any(|entry| planner.picture.consul.critical.contains_key(&entry.id))
}

/// Why the drain does not wait for Consul, if it does not.
fn trouble(planner: &Planner<'_>) -> Option<String> {
    let error =
        [CallKey::CONSUL_CATALOG, CallKey::CONSUL_HEALTH].iter().find_map(|key| planner.call_of(key)?.error.clone());
    error.or_else(|| (planner.picture.consul.delay > PATIENCE).then(|| "Consul answers too slowly".to_owned()))
}

/// The buffer, if Consul is in use and in order.
fn buffer(planner: &Planner<'_>) -> Option<Duration> {
    planner.policy.consul_buffer.filter(|_| trouble(planner).is_none())
}

impl WantedHealth {
    pub fn stays_for_now(&mut self, pod: &Pod) {
        self.staying.insert(pod.id.uid.clone());
    }

    /// Turns the pod critical whatever else it waits for, if its last moment is that near.
    pub fn stop_if_late(&mut self, planner: &mut Planner<'_>, subject: &Subject<'_>) {
        if subject
            .last_moment
            .zip(planner.policy.consul_buffer)
            .is_some_and(|(last, buffer)| planner.reached(last - buffer))
        {
            self.stopping.insert(subject.pod.id.uid.clone());
        }
    }

    /// Turns the pod's instances critical, and waits until their watchers have had time to notice.
    pub fn await_quiet(&mut self, planner: &mut Planner<'_>, pod: &Pod) -> Result<(), Wait> {
        self.stopping.insert(pod.id.uid.clone());
        let Some(buffer) = buffer(planner) else { return Ok(()) };
        await_listing(planner)?;
        let registered = registered_by(planner, pod);
        if planner.picture.consul.listed < registered && entries_of(planner, pod).next().is_none() {
            self.listing_due = self.listing_due.max(Some(registered));
            return Err(Wait::unknown("Consul's catalog", None));
        }
        let critical = &planner.picture.consul.critical;
        match entries_of(planner, pod).map(|entry| critical.get(&entry.id)).collect::<Option<Vec<_>>>() {
            Some(since) if since.iter().max().is_none_or(|latest| planner.reached(**latest + buffer)) => Ok(()),
            _ => Err(Wait::new(WaitKind::Consul, "critical in Consul until its watchers have caught up")),
        }
    }

    /// Makes the catalog's next call, and adds what the node still waits for there.
    pub fn conclude(
        mut self,
        planner: &mut Planner<'_>,
        node: Option<&Node>,
        own_pods: &Seen<'_, Pod>,
        drain: &Drain,
        pods_gone: bool,
    ) {
        let (Some(node), Some(_)) = (node, planner.policy.consul_buffer) else { return };
        let mut waits = Vec::new();
        // DaemonSet pods serve to the end, which is now.
        if pods_gone && drain.deadline.is_some() {
            let ending = own_pods.iter().filter(|pod| pod.is_running());
            waits.extend(
                ending.filter_map(|pod| {
                    Some(Wait { pod: Some(pod.id.clone()), ..self.await_quiet(planner, pod).err()? })
                }),
            );
        }
        let catalog = &planner.picture.consul;
        let mut changes = Vec::new();
        let entries = || catalog.listing.iter().flat_map(|listing| &listing.entries);
        planner.plan.saved.in_consul |= entries().next().is_some();
        let (mut leftovers, mut doubt) = (Vec::new(), None);
        for entry in entries().filter(|_| own_pods.doubt.is_none()) {
            let pod = own_pods.iter().find(|pod| entry.is_of(pod));
            if pod.is_none() {
                let departed = catalog.departed.get(&(entry.pod_namespace.clone(), entry.pod_name.clone())).copied();
                let since = departed.unwrap_or(drain.started.max(planner.picture.since));
                let is_change_due =
                    !catalog.critical.contains_key(&entry.id) || catalog.listed >= since + CONTROLLER_WAIT;
                if departed.is_none()
                    && is_change_due
                    && let Err(wait) = confirm_absence(planner, node, entry)
                {
                    doubt = Some(wait);
                    continue;
                }
                leftovers.push((since, entry));
            }
            match (pod.map_or(Some(true), |pod| self.is_unfit(planner, pod)), catalog.critical.contains_key(&entry.id))
            {
                (Some(true), false) => changes.push(ConsulChange::Fail(entry.clone())),
                (Some(false), true) => changes.push(ConsulChange::Unfail(entry.clone())),
                _ => {}
            }
        }
        let next_look = clear_leftovers(&leftovers, catalog.listed, &mut changes);
        let poll = (!pods_gone || doubt.is_some()).then_some(catalog.listed + LISTING_POLL);
        let read_due = [poll, next_look, self.listing_due].into_iter().flatten().min();
        let leftovers = leftovers.len();
        waits.extend(doubt);

        let emptied = drain.pods_gone.filter(|_| pods_gone);
        let is_current =
            catalog.listing.is_some() && !catalog.outdated && emptied.is_none_or(|emptied| catalog.listed >= emptied);
        let removal = catalog
            .listing
            .as_ref()
            .and_then(|listing| listing.virtual_node.as_ref()?.removal())
            .filter(|_| emptied.is_some());
        // The node goes only on a listing so recent that nothing can have been added unseen.
        let is_stale = removal.is_some() && planner.now > catalog.listed + seconds(3);
        changes.extend(removal);
        let is_busy = !is_current || !changes.is_empty() || leftovers > 0;
        if !is_current || is_stale || changes.is_empty() && read_due.is_some_and(|due| planner.reached(due)) {
            planner.call(read(node, catalog.listing.is_none()));
        } else if !changes.is_empty() {
            write(planner, changes);
        }

        if let Some(why) = trouble(planner) {
            planner.report(
                Some(drain),
                Event::new(Reason::ConsulTrouble, format!("the drain goes on without Consul: {why}")),
            );
            planner.plan.consul_trouble = Some(why);
        } else {
            let what = if leftovers > 0 {
                format!("consul-k8s to deregister {}", counted(leftovers, "instance"))
            } else {
                "Consul's catalog".to_owned()
            };
            planner.plan.waits.extend(
                waits.into_iter().chain(is_busy.then(|| Wait::new(WaitKind::Consul, format!("waiting for {what}")))),
            );
        }
    }

    /// Whether the pod's instances should be critical, or `None` to leave them as they are.
    fn is_unfit(&self, planner: &mut Planner<'_>, pod: &Pod) -> Option<bool> {
        let uid = pod.id.uid.as_str();
        if self.stopping.contains(uid) || !pod.is_running() || is_stopped(planner, pod) {
            return Some(true);
        }
        // Endpoints have the last word: a Service may publish a pod that is not ready.
        let services = services_of(planner, pod).ok()?;
        let endpoints: Vec<_> =
            services.iter().map(|service| ready_endpoints(planner, &pod.id.namespace, service)).collect();
        let endpoints = endpoints.into_iter().collect::<Result<Vec<_>, _>>().ok()?;
        let is_ready = if endpoints.is_empty() {
            pod.ready_since.is_some()
        } else {
            endpoints.iter().any(|ready| ready.contains_key(uid))
        };
        if is_ready { (self.staying.contains(uid) || pod.stays()).then_some(false) } else { Some(true) }
    }
}

/// Waits until a fresh listing of the node's pods lacks the entry's pod too. A watch can fall behind without a sign.
fn confirm_absence(planner: &mut Planner<'_>, node: &Node, entry: &ServiceInstance) -> Result<(), Wait> {
    let what = "the node's pods once more";
    match &planner.read(Action::CountPods(node.name.clone()), planner.picture.consul.listed, what)?.outcome {
        Outcome::Pods(pods) if !pods.iter().any(|pod| entry.is_of(pod)) => Ok(()),
        _ => Err(Wait::unknown(what, None)),
    }
}

/// Removes the instances, each with the time its pod went, that consul-k8s has had its turn at.
/// Returns when to look again.
fn clear_leftovers(
    leftovers: &[(Time, &ServiceInstance)],
    listed: Time,
    changes: &mut Vec<ConsulChange>,
) -> Option<Time> {
    let first = leftovers.iter().map(|(departed, _)| *departed).min()?;
    let batch = || leftovers.iter().filter(|(departed, _)| *departed <= first + BATCH_SPAN);
    let last = batch().map(|(departed, _)| *departed).max()?;
    if listed >= last + CONTROLLER_WAIT {
        changes.extend(batch().map(|(_, entry)| ConsulChange::Remove((*entry).clone())));
    }
    // consul-k8s is usually quick, so the looks start close together.
    Some((listed.max(last) + (listed.since(last) / 2).max(HEALTH_POLL)).min(last + CONTROLLER_WAIT))
}

/// Waits until it is known which pods are in Consul.
pub fn await_listing(planner: &Planner<'_>) -> Result<(), Wait> {
    match buffer(planner).is_some() && planner.picture.consul.listing.is_none() {
        true => Err(Wait::unknown("Consul's catalog", None)),
        false => Ok(()),
    }
}

fn read(node: &Node, checks: bool) -> Action {
    Action::Consul(ConsulCall::Read { node: node.name.clone(), checks })
}

fn write(planner: &mut Planner<'_>, mut changes: Vec<ConsulChange>) {
    changes.truncate(TRANSACTION);
    planner.call(Action::Consul(ConsulCall::Write(changes)));
}

/// Waits until `need` of the pods that stay pass their checks in Consul too.
pub fn await_passing(planner: &mut Planner<'_>, pod: &Pod, app: &App<'_>, need: u32) -> Result<(), Step> {
    let entries: Vec<&ServiceInstance> =
        entries_of(planner, pod).filter(|entry| twin_ids(entry, pod).contains(&entry.id.id)).collect();
    if buffer(planner).is_none() || entries.is_empty() || is_critical(planner, pod) {
        return Ok(());
    }
    let newest = app.left_without(pod).filter_map(|other| other.ready_since).max();
    if newest.is_none_or(|newest| planner.reached(newest + app.workload.min_ready + PASSING_WAIT)) {
        return Ok(());
    }
    // One reading serves every pod of the node.
    let all = planner.picture.consul.listing.iter().flat_map(|listing| &listing.entries);
    let answer = planner.every(HEALTH_POLL, Action::ReadPassing(all.map(|entry| entry.service.clone()).collect()));
    if let Some(Outcome::Passing(passing)) = answer.map(|answer| &answer.outcome) {
        let passes =
            |other: &&Pod| entries.iter().all(|entry| twin_ids(entry, other).iter().any(|id| passing.contains(id)));
        if app.left_without(pod).filter(passes).take(need as usize).count() == need as usize {
            return Ok(());
        }
    }
    let wait = Wait::new(WaitKind::Replacement, "waiting for a replacement to pass its checks in Consul");
    Err(app.shortfall(planner, pod, need, wait))
}

/// The ids that consul-k8s would give this instance if it were `pod`'s.
fn twin_ids(entry: &ServiceInstance, pod: &Pod) -> Vec<String> {
    let service = &entry.service;
    if entry.synced {
        pod.addresses
            .iter()
            .map(|address| format!("{service}-{:.12}", hex::encode(Sha1::digest(format!("{service}-{address}")))))
            .collect()
    } else {
        entry.id.id.strip_prefix(&entry.pod_name).map(|rest| format!("{}{rest}", pod.id.name)).into_iter().collect()
    }
}

/// Takes our checks off, once there is no drain.
pub fn undo(planner: &mut Planner<'_>, node: Option<&Node>) {
    let (true, Some(node)) = (planner.plan.saved.in_consul, node) else { return };
    let catalog = &planner.picture.consul;
    if planner.policy.consul_buffer.is_none() {
        return planner
            .wait(Wait::new(WaitKind::Fault, "cannot remove its Consul checks: CONSUL_HTTP_ADDR is not set"));
    }
    // A write that was in flight as the drain ended may not be in the last listing.
    let is_read = catalog.listing.as_ref().is_some_and(|listing| listing.critical.is_some()) && !catalog.outdated;
    if !is_read || catalog.listed < planner.plan.saved.called_off.unwrap_or_default() {
        planner.call(read(node, true));
    } else if catalog.critical.is_empty() {
        planner.plan.saved.in_consul = false;
        return;
    } else {
        let entries = catalog.listing.iter().flat_map(|listing| &listing.entries);
        write(
            planner,
            entries
                .filter(|entry| catalog.critical.contains_key(&entry.id))
                .cloned()
                .map(ConsulChange::Unfail)
                .collect(),
        );
    }
    planner.wait(match planner.error_of(&CallKey::CONSUL_CATALOG) {
        Some(error) => Wait::new(WaitKind::Fault, format!("cannot remove its Consul checks: {error}")),
        None => Wait::new(WaitKind::Consul, "removing its Consul checks"),
    });
}
