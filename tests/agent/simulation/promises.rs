//! The promises, as checks on what really happens in a simulated world. None of them asks the agent.

use std::collections::{BTreeMap, BTreeSet};

use lastcall::model::time::Time;
use lastcall::model::{Action, Pod, PodChange};

use super::cluster::{Running, time};
use super::routes::{app_of, moves};
use super::run::{CONSUL_BUFFER, DRAIN_TIMEOUT, HEARTBEAT_TIMEOUT, PORTS, SPOT_NOTICE, World, is_withdrawn};
use super::scenario::{AppKind, Exposure, Fault, Readiness, Service};
use super::{kubectl, on_call};

/// The most that a clock is ahead.
const SKEW: u64 = 2000;
/// How long a deregistration may be on its way through the leader.
const BATCH_LAG: u64 = 1500;
/// How long a crowd may spread its confirmations over, twice.
const CROWD_LAG: u64 = 9000;
/// How long an application load balancer may still send to a deregistered pod.
const BALANCER_LAG: u64 = 15_000;
const ENDPOINT_HOLD: u64 = 3000;
const WATCH_LAG: u64 = 200;
const MOST_PLANS: u32 = 20_000;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Promise {
    NeverEarly,
    NeverLate,
    MakeBeforeBreak,
    BudgetsHold,
    OneFaultStopsOneThing,
    CrashAnywhere,
    GoodNeighbour,
    NeverWorse,
    OutOfTrafficFirst,
    WhoeverDrains,
    EveryDrainEnds,
}

pub struct Breach {
    pub promise: Promise,
    pub what: String,
}

impl std::fmt::Debug for Breach {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "{:?}: {}", self.promise, self.what)
    }
}

macro_rules! require {
    ($holds:expr, $promise:ident, $($what:tt)*) => {
        if !$holds {
            return Err(Breach { promise: Promise::$promise, what: format!($($what)*) });
        }
    };
}
pub(super) use require;

#[derive(Default)]
pub struct Judge {
    plans: u32,
    /// Since when nothing has needed each node.
    free_since: BTreeMap<usize, u64>,
    /// The apps that have lost a pod to a deadline, or as it turned ready.
    damaged: BTreeSet<usize>,
    /// For each detached pod, how many pods its app was known to have ready, with that one, when it was detached.
    had: BTreeMap<String, u32>,
    /// How often each pod was set not ready.
    holds: BTreeMap<String, u32>,
}

fn deadline(world: &World, node: usize) -> Option<u64> {
    let instance = &world.instances[node];
    instance.reclaimed.into_iter().chain(instance.scaled_in.map(|at| at + DRAIN_TIMEOUT)).min()
}

fn last_moment(world: &World, pod: &Running) -> Option<u64> {
    let (instance, spec) = (&world.instances[pod.node?], &world.cluster.apps[pod.app]);
    let notice = if deadline(world, pod.node?) == instance.reclaimed { SPOT_NOTICE } else { DRAIN_TIMEOUT };
    Some(deadline(world, pod.node?)? - if spec.volume { 35_000 } else { 5000 } - spec.grace.min(notice / 2))
}

/// Whether the pod's last moment is no further off than that.
fn is_within(world: &World, pod: &Running, time: u64) -> bool {
    last_moment(world, pod).is_some_and(|last| world.now + SKEW + time >= last)
}

/// When the node's last target will have drained, if all have been deregistered.
pub fn out_of_balancers(world: &World, node: usize) -> Option<u64> {
    let slots = world
        .scenario
        .balancers
        .iter()
        .enumerate()
        .flat_map(|(balancer, delay)| PORTS.map(|port| ((balancer, port), *delay)));
    slots
        .map(|(slot, delay)| Some(world.instances[node].deregistered.get(&slot)? + delay))
        .try_fold(0, |latest, end| Some(latest.max(end?)))
}

fn is_empty(world: &World, node: usize) -> bool {
    let machine = &world.cluster.machines[node].facts;
    machine.cordoned && machine.volumes.is_empty() && world.cluster.on(node).next().is_none()
}

fn only_outage_is(world: &World, service: Service) -> bool {
    world.scenario.faults.iter().all(|fault| matches!(fault, Fault::Outage { service: down, .. } if *down == service))
}

/// How long the pod has to be out of traffic before it stops, if it gets requests directly.
fn lead(world: &World, pod: &Running) -> Option<u64> {
    // A drain goes on without a Consul that fails.
    let fails = |fault: &Fault| match *fault {
        Fault::Outage { service, from, .. } => service == Service::Consul && from <= world.now,
        _ => matches!(fault, Fault::Flaky { .. }),
    };
    match world.cluster.apps[pod.app].exposure {
        Exposure::Target { .. } => Some(BALANCER_LAG),
        Exposure::Consul { .. } if !world.scenario.faults.iter().any(fails) => Some(CONSUL_BUFFER),
        _ => None,
    }
}

/// Such an eviction is a signal to an operator, or has lost the budget's one disruption to a pod that is evicted first.
fn is_pinned_and_refused(world: &World, pod: &Running) -> bool {
    let spec = &world.cluster.apps[pod.app];
    spec.max_unavailable == Some(0)
        && !world.cluster.may_evict(pod)
        && (spec.kind == AppKind::StatefulSet || !spec.can_overlap())
}

impl Judge {
    pub fn planned(&mut self) -> Result<(), Breach> {
        self.plans += 1;
        require!(self.plans < MOST_PLANS, EveryDrainEnds, "the agents are in a busy loop");
        Ok(())
    }

    /// The gate has had to let one of the app's pods go.
    pub fn excuse(&mut self, app: usize) {
        self.damaged.insert(app);
    }

    /// Judges the end of a ready pod, whoever evicts it.
    pub fn permit_loss(&self, world: &World, pod: &Running) -> Result<(), Breach> {
        let (id, now, left) =
            (&pod.facts.id, world.now, world.cluster.ready(pod.app) - u32::from(pod.facts.shows_ready()));
        require!(left >= self.must_keep(world, pod), MakeBeforeBreak, "evicting {id} at {now} left {left} ready");
        Ok(())
    }

    /// Judges a call just before it takes effect.
    pub fn permit(&mut self, world: &World, node: usize, action: &Action) -> Result<(), Breach> {
        let now = world.now;
        self.permit_moves(world, node, &moves(action))?;
        on_call::permit(world, node, action)?;
        match action {
            Action::Heartbeat(hook) | Action::Complete(hook) if hook.name != "lastcall" => {
                require!(false, GoodNeighbour, "touched hook {}", hook.name)
            }
            Action::Complete(_) if world.is_held(node) && deadline(world, node).is_some_and(|at| now + SKEW < at) => {
                let is_free = is_empty(world, node) && out_of_balancers(world, node).is_some_and(|at| at <= now);
                require!(is_free, NeverEarly, "node {node} was still needed at {now}");
            }
            Action::UpdateNode(change) => {
                require!(change.name == node.to_string(), GoodNeighbour, "changed another Node")
            }
            Action::Deregister(group, targets) if app_of(group).is_none() => require!(
                targets.iter().all(|target| target.id == format!("i-{node}")),
                GoodNeighbour,
                "deregistered {targets:?}"
            ),
            Action::ChangePod(id, change) => {
                let Some(pod) = world.cluster.pods.iter().find(|pod| pod.facts.id == *id && pod.facts.is_running())
                else {
                    return Ok(());
                };
                require!(pod.node == Some(node), GoodNeighbour, "changed {id} on another node");
                match change {
                    PodChange::Delete { grace } => {
                        require!(
                            !grace.is_zero() && last_moment(world, pod).is_some_and(|last| now + SKEW >= last),
                            BudgetsHold,
                            "deleted {id} at {now}"
                        );
                        self.damaged.insert(pod.app);
                    }
                    PodChange::Detach(_) if !pod.facts.detached => {
                        let is_known = |other: &&Running| {
                            let is_ready = other
                                .facts
                                .ready_since
                                .is_some_and(|since| since < time(now.saturating_sub(WATCH_LAG)));
                            other.app == pod.app && other.facts.is_running() && !other.facts.detached && is_ready
                        };
                        self.had.insert(id.uid.clone(), world.cluster.pods.iter().filter(is_known).count() as u32);
                    }
                    PodChange::SetNotReady { version } if *version == pod.facts.version => {
                        self.permit_hold(world, pod)?
                    }
                    PodChange::Evict { version: Some(version), .. } if *version != pod.facts.version => {}
                    PodChange::Evict { .. } if is_pinned_and_refused(world, pod) => {}
                    PodChange::Evict { .. } if pod.facts.ready_since.is_some() => self.permit_eviction(world, pod)?,
                    _ => {}
                }
            }
            _ => {}
        }
        Ok(())
    }

    /// How many others must be ready, or in traffic, for the pod to go.
    fn must_keep(&self, world: &World, pod: &Running) -> u32 {
        let (spec, at_first) = (&world.cluster.apps[pod.app], &world.scenario.apps[pod.app]);
        let is_evacuated = matches!(spec.kind, AppKind::Deployment { max_surge: 1.. }) && spec.can_overlap();
        let had = self.had.get(&pod.facts.id.uid).filter(|_| pod.facts.detached && spec.exposure == Exposure::None);
        let had = had.map(|had| spec.replicas.min(*had));
        // The minimum gives way under a deadline, and cannot be counted without the workload or agreed without marks.
        let has_no_room = world.scenario.room.is_none_or(|room| room > 0 && world.now < room + 10_000);
        let may_stall =
            (spec.readiness == Readiness::Never || has_no_room) && deadline(world, pod.node.unwrap()).is_some();
        let knows_its_size = at_first.scaling.is_none() || world.scenario.faults.is_empty();
        match spec.kind {
            _ if self.damaged.contains(&pod.app) => 0,
            _ if may_stall || world.scenario.has_lasting_fault() || !knows_its_size => 0,
            _ if at_first.scaling.is_some() => had.unwrap_or(0),
            _ if is_evacuated => spec.replicas,
            _ if spec.max_unavailable.is_some() => had.unwrap_or(0),
            _ => had.unwrap_or(spec.replicas.div_ceil(2).min(spec.replicas - 1)),
        }
    }

    /// Judges a call that takes pods out of traffic, or puts them back.
    fn permit_moves(&mut self, world: &World, node: usize, moves: &[(&str, bool)]) -> Result<(), Breach> {
        let (now, cluster) = (world.now, &world.cluster);
        let serves = |pod: &Running| world.routes.serves(cluster, pod, now);
        for (uid, is_out) in moves {
            let Some(pod) = cluster.pods.iter().find(|pod| pod.facts.id.uid == *uid) else { continue };
            require!(pod.node == Some(node), GoodNeighbour, "moved {uid} on another node");
            let Some(lead) = lead(world, pod) else { continue };
            if is_within(world, pod, lead) {
                self.damaged.insert(pod.app);
            }
            let stays = |other: &&Running| serves(other) && !moves.contains(&(&other.facts.id.uid, true));
            let must_keep = self.must_keep(world, pod);
            let left = cluster.pods.iter().filter(|other| other.app == pod.app).filter(stays).count() as u32;
            require!(
                !is_out || !serves(pod) || left >= must_keep,
                MakeBeforeBreak,
                "taking {uid} out of traffic at {now} left {left} in it"
            );
            let is_undisturbed = world.scenario.faults.is_empty()
                && world.scenario.apps[pod.app].scaling.is_none()
                && !(0..world.scenario.nodes).any(|node| is_withdrawn(world, node));
            // Nodes do not agree on who gets a budget's last disruption, and one may evict what another counts on.
            let is_assured = must_keep > 0 && cluster.apps[pod.app].can_overlap()
                || world.scenario.nodes == 1 && world.scenario.room == Some(0);
            // A pod that it counted on has since had to leave another node, with an earlier deadline.
            let is_overtaken = world.routes.out_since.get(*uid).is_some_and(|out_since| {
                let since = out_since.saturating_sub(BATCH_LAG);
                let is_newly_pressed = |other: &Running| {
                    let has_news =
                        |(of, at, _): &(usize, u64, _)| Some(*of) == other.node && (since..=now).contains(at);
                    let is_new = |at: Time| at >= time(since) || world.scenario.notices.iter().any(has_news);
                    other.facts.detachment.as_ref().is_some_and(|it| it.deadline.is_some() && is_new(it.at))
                };
                cluster.pods.iter().filter(|other| other.app == pod.app && other.node != pod.node).any(is_newly_pressed)
            });
            require!(
                *is_out || !is_undisturbed || !is_assured || is_overtaken,
                MakeBeforeBreak,
                "{uid} was taken out in vain, and put back at {now}"
            );
        }
        Ok(())
    }

    /// Nothing in Kubernetes checks a budget or a minimum when a pod is set not ready.
    fn permit_hold(&mut self, world: &World, pod: &Running) -> Result<(), Breach> {
        let (cluster, id, now) = (&world.cluster, &pod.facts.id, world.now);
        *self.holds.entry(id.uid.clone()).or_default() += 1;
        if is_within(world, pod, ENDPOINT_HOLD + 2000) {
            self.damaged.insert(pod.app);
        }
        let is_budgeted = cluster.apps[pod.app].max_unavailable.is_some()
            && world.scenario.apps[pod.app].scaling.is_none()
            && !self.damaged.contains(&pod.app);
        let left = cluster.ready(pod.app) - 1;
        require!(
            !is_budgeted || left >= cluster.desired(pod.app),
            BudgetsHold,
            "setting {id} not ready at {now} left {left}"
        );
        self.permit_loss(world, pod)
    }

    /// While there is time and another pod has long been serving, a pod is out of its Service's endpoints before it stops.
    pub fn require_hold(&self, world: &World, pod: &Running) -> Result<(), Breach> {
        let (spec, id, now) = (&world.cluster.apps[pod.app], &pod.facts.id, world.now);
        let is_known = |pod: &Pod| pod.ready_since <= Some(time(now.saturating_sub(WATCH_LAG)));
        let has_other =
            world.cluster.serving(pod.app).any(|other| other.id != *id && other.mark.is_none() && is_known(other));
        let is_due = !matches!(spec.exposure, Exposure::None | Exposure::HostPort)
            && !world.scenario.faults.iter().any(Fault::hinders_kubernetes)
            && has_other
            && is_known(&pod.facts)
            && !is_within(world, pod, 1000);
        // The kubelet may undo a hold as the eviction is on its way.
        let is_held = pod.set_not_ready_at.map_or(self.holds.contains_key(&id.uid), |at| now >= at + ENDPOINT_HOLD);
        require!(!is_due || is_held, OutOfTrafficFirst, "{id} was still an endpoint just before {now}");
        Ok(())
    }

    fn permit_eviction(&self, world: &World, pod: &Running) -> Result<(), Breach> {
        let (spec, now, id) = (&world.cluster.apps[pod.app], world.now, &pod.facts.id);
        let is_drained = out_of_balancers(world, pod.node.unwrap()).is_some_and(|at| at <= now);
        // A withdrawal may come while the eviction is on its way.
        let is_withdrawn = is_withdrawn(world, pod.node.unwrap());
        // No agent can know of a pod that has become ready since its watch last spoke.
        let stalls = world.scenario.faults.iter().filter_map(|fault| match *fault {
            Fault::StaleWatches { node, from, until } if Some(node) == pod.node && now <= until + WATCH_LAG => {
                Some(from)
            }
            _ => None,
        });
        let known_until = stalls.fold(now, u64::min).saturating_sub(WATCH_LAG);
        let is_news = pod.facts.ready_since > Some(time(known_until));
        // With its replacement blocked and no replica elsewhere, the delay would only prolong the outage.
        let may_have_been_known = |other: &Running| {
            other.app == pod.app
                && other.node != pod.node
                && other.facts.is_running()
                && !other.facts.detached
                && other.facts.ready_since.is_some_and(|since| since <= time(known_until))
        };
        let is_alone = !spec.can_overlap() && !world.cluster.pods.iter().any(may_have_been_known);
        require!(
            !spec.takes_traffic() || is_alone || is_drained || is_within(world, pod, 1000) || is_withdrawn || is_news,
            NeverEarly,
            "{id} still took traffic at {now}"
        );
        let out_for = world.routes.out_since.get(&id.uid).map(|since| now - since);
        require!(
            lead(world, pod) <= out_for || is_news,
            NeverEarly,
            "{id} was out of traffic for {out_for:?} at {now}"
        );
        self.require_hold(world, pod)?;
        self.permit_loss(world, pod)
    }

    /// Judges the world as it stands.
    pub fn observe(&mut self, world: &World) -> Result<(), Breach> {
        let (now, is_calm) = (world.now, world.scenario.faults.is_empty());
        for node in (0..world.scenario.nodes).filter(|node| world.cluster.machines[*node].alive) {
            let instance = &world.instances[node];
            if instance.reclaimed.is_some_and(|at| now + 35_000 >= at) {
                self.damaged
                    .extend(world.cluster.on(node).filter(|pod| pod.facts.is_running() && !is_calm).map(|pod| pod.app));
            }
            if is_empty(world, node) {
                self.free_since.entry(node).or_insert(now);
            } else {
                self.free_since.remove(&node);
            }
            if let (true, Some(begins), Some(scaled_in)) =
                (world.is_held(node), instance.hook_begins, instance.scaled_in)
            {
                require!(
                    now <= begins.max(instance.heartbeat) + HEARTBEAT_TIMEOUT,
                    OneFaultStopsOneThing,
                    "node {node}'s hook timed out"
                );
                // The agent waits 2 s for a pod that may be bound late.
                let settled = world.cluster.machines[node].cordoned_at.unwrap_or(now).max(scaled_in) + 2000;
                let due = self
                    .free_since
                    .get(&node)
                    .zip(out_of_balancers(world, node))
                    .map(|(free, out)| out.max(*free).max(begins).max(settled).max(instance.discovered));
                require!(
                    !is_calm
                        || due.is_none_or(|due| now
                            <= due
                                + if world.scenario.crowded || world.scenario.has_leader { CROWD_LAG } else { 1000 }),
                    NeverLate,
                    "node {node} was free at {due:?} and still held at {now}"
                );
            }
            let Some(noticed) =
                instance.scaled_in.into_iter().chain(instance.reclaimed.map(|at| at - SPOT_NOTICE)).min()
            else {
                continue;
            };
            for pod in world.cluster.on(node).filter(|pod| pod.facts.is_running()) {
                let (spec, id) = (&world.cluster.apps[pod.app], &pod.facts.id);
                require!(
                    !is_calm || last_moment(world, pod).is_none_or(|last| now <= last + 1000),
                    BudgetsHold,
                    "{id} was not stopped in time"
                );
                let is_free = spec.replicas == 1
                    && world.scenario.apps[pod.app].scaling.is_none()
                    && !matches!(spec.kind, AppKind::Deployment { max_surge: 1.. })
                    && spec.max_unavailable.is_none()
                    && matches!(spec.exposure, Exposure::None | Exposure::Service);
                require!(
                    !is_free || !only_outage_is(world, Service::Balancers) || now <= noticed + 3000,
                    OneFaultStopsOneThing,
                    "{id} waited for AWS"
                );
            }
            // A notice in the queue may reach its owner only through Kubernetes.
            let has_no_hold = only_outage_is(world, Service::Kubernetes)
                && !world.scenario.has_queue
                && world.cluster.apps.iter().all(|spec| !spec.takes_traffic());
            require!(
                !has_no_hold || now <= noticed + 15_000 || out_of_balancers(world, node).is_some(),
                OneFaultStopsOneThing,
                "node {node}'s balancers waited for Kubernetes"
            );
        }
        Ok(())
    }

    /// Judges the world once everything has had time to end.
    pub fn conclude(&self, world: &World) -> Result<(), Breach> {
        for node in (0..world.scenario.nodes).filter(|node| world.instances[*node].reclaimed.is_none()) {
            let (instance, facts) = (&world.instances[node], &world.cluster.machines[node].facts);
            if let Some(scaled_in) = instance.scaled_in {
                require!(instance.completed.is_some(), EveryDrainEnds, "node {node}'s hook was never completed");
                let can_move = |spec: &super::scenario::AppSpec| {
                    let is_evacuated =
                        matches!(spec.kind, AppKind::Deployment { max_surge: 1.. }) && spec.can_overlap();
                    spec.readiness != Readiness::Never && (spec.max_unavailable != Some(0) || is_evacuated)
                };
                let is_unblocked = world.scenario.room == Some(0)
                    && !world.scenario.has_lasting_fault()
                    && world.cluster.apps.iter().all(can_move);
                require!(
                    !is_unblocked || instance.completed < Some(scaled_in + 300_000),
                    EveryDrainEnds,
                    "node {node} sat out its deadline"
                );
                continue;
            }
            if world.scenario.is_requested_for_good(node) {
                continue;
            }
            let state =
                (facts.cordoned, facts.excluded, facts.saved.as_ref().is_some_and(|saved| saved.drain.is_some()));
            require!(
                state == (world.scenario.cordoned == Some(node), false, false),
                CrashAnywhere,
                "node {node} was left as {facts:?}"
            );
            require!(
                world.cluster.on(node).all(|pod| pod.facts.detachment.is_none() && pod.facts.mark.is_none()),
                CrashAnywhere,
                "node {node} kept a released or marked pod"
            );
            require!(
                world.cluster.on(node).all(|pod| !world.routes.out_since.contains_key(&pod.facts.id.uid)),
                CrashAnywhere,
                "node {node} kept a pod out of traffic"
            );
            require!(
                instance.deregistered.is_empty(),
                CrashAnywhere,
                "node {node} was left out of {:?}",
                instance.deregistered
            );
        }
        kubectl::compare(world, &self.damaged)
    }
}
