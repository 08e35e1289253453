//! One workload's pods across the cluster, and the rule that keeps several nodes from taking too many.
//!
//! A pod is marked as leaving before it goes, and goes only once its siblings' watch shows that mark.
//! The watch is ordered, so by then it has shown every earlier mark, and those pods count as gone.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::steps::Step;
use super::subject::Context;
use super::{Planner, Wait, WaitKind, catalog, pod_targets};
use crate::model::names;
use crate::model::time::{Time, seconds};
use crate::model::{CallKey, Drain, Endpoints, Filter, Kind, Pod, PodChange, Query, Selector, Service, Workload};

/// A dead agent's mark holds up other nodes for this long.
const MARK_LIFETIME: Duration = seconds(45);
/// A mark with less to live is renewed before it is relied on: a call may take 10 s.
const MARK_RESERVE: Duration = seconds(15);
/// By then a mark's owner has cleared its pod or taken the mark off.
const MARK_SETTLING: Duration = seconds(5);

pub struct App<'a> {
    pub workload: &'a Workload,
    /// Its running pods, on every node.
    pub siblings: Result<Vec<&'a Pod>, Wait>,
    /// The UIDs of the siblings that serve.
    pub available: BTreeSet<&'a str>,
    /// The nodes of its Services' ready endpoints, by pod UID, for each Service.
    pub endpoints: Vec<BTreeMap<&'a str, &'a str>>,
    /// The available siblings that are not marked, less those that this plan marks.
    staying: BTreeSet<&'a str>,
    /// Siblings that hold a place under `maxSurge`, and those that this plan adds.
    pub surging: u32,
    /// This plan has given one of our pods such a place.
    pub placed: bool,
    /// One of our writes is not yet in `siblings`, so the counts are not to be added to.
    pub unsettled: bool,
    /// This plan has stopped one of its pods against the floor.
    pub gave_way: bool,
    /// How many of its pods have been given a fate so far.
    pub queued: u32,
}

impl<'a> App<'a> {
    pub fn observe(planner: &mut Planner<'a>, pod: &Pod, workload: &'a Workload, context: &Context<'a>) -> Self {
        let namespace = &pod.id.namespace;
        let query = Query::new(Kind::Pod, namespace, Filter::Labelled(workload.selector.clone()));
        let pods = planner.look::<Pod>(query, &format!("the pods of {workload}")).current();
        let endpoints: Vec<_> =
            context.services.iter().map(|service| ready_endpoints(planner, namespace, service)).collect();
        let endpoints = endpoints.into_iter().collect::<Result<Vec<_>, _>>();
        let unsettled = pods.iter().flatten().any(|pod| planner.is_writing(&CallKey::change_pod(&pod.id), pod.version));
        let health = pod_targets::read_health(planner, &context.groups);
        let siblings = endpoints.as_ref().map_err(Wait::clone).and(health).and(pods).map(|mut pods| {
            // A selector may also match a canary's pods, a worker's or a Job's.
            pods.retain(|other| {
                other.workload() == pod.workload() && other.is_running() && !is_stopped(planner, other)
            });
            pods
        });
        let endpoints = endpoints.unwrap_or_default();

        let (mut available, mut staying, mut surging) = (BTreeSet::new(), BTreeSet::new(), 0);
        for sibling in siblings.iter().flatten() {
            let is_marked = sibling.mark.is_some_and(|expiry| !planner.reached(expiry));
            let is_routed = context.services.iter().zip(&endpoints).all(|(service, ready)| {
                ready.contains_key(sibling.id.uid.as_str())
                    || !service.selector.as_ref().is_some_and(|by| by.matches(&sibling.labels))
            });
            let is_ready = sibling
                .ready_since
                .is_some_and(|since| workload.min_ready.is_zero() || planner.reached(since + workload.min_ready));
            // A reading may be older than our own change.
            let is_out = sibling.node == pod.node && is_out_of_traffic(planner, sibling);
            if is_ready && is_routed && !is_out && pod_targets::is_healthy(planner, sibling, &context.groups) {
                available.insert(sibling.id.uid.as_str());
                if !is_marked {
                    staying.insert(sibling.id.uid.as_str());
                }
            }
            // A marked pod that is only held until its traffic has ended frees its place. On another node that is a guess.
            let lingers = is_out || sibling.node != pod.node && !context.groups.is_empty() && !sibling.has_pre_stop;
            surging += u32::from(match &sibling.detachment {
                Some(detachment) => sibling.detached && !detachment.held && !(is_marked && lingers),
                None => is_marked,
            });
        }
        Self {
            workload,
            siblings,
            available,
            endpoints,
            staying,
            surging,
            unsettled,
            placed: false,
            gave_way: false,
            queued: 0,
        }
    }

    pub fn pods(&self) -> impl Iterator<Item = &'a Pod> {
        self.siblings.iter().flatten().copied()
    }

    /// The pod as its siblings' watch shows it, once that has caught up with our writes.
    pub fn own_view(&self, planner: &Planner<'_>, pod: &Pod) -> Result<&'a Pod, Step> {
        if let Err(wait) = &self.siblings {
            return Err(Step::Wait(wait.clone()));
        }
        let seen = self.pods().find(|sibling| sibling.id == pod.id);
        seen.filter(|seen| !planner.is_writing(&CallKey::change_pod(&pod.id), seen.version)).ok_or(Step::Busy)
    }

    /// The other available pods that would be left if `pod` went.
    pub fn left_without(&self, pod: &Pod) -> impl Iterator<Item = &'a Pod> {
        self.pods().filter(|other| other.id != pod.id && self.staying.contains(other.id.uid.as_str()))
    }

    /// How many those are.
    pub fn others_staying(&self, pod: &Pod) -> u32 {
        self.staying.len() as u32 - u32::from(self.staying.contains(pod.id.uid.as_str()))
    }

    /// Clears `pod`, as `own_view` gives it, to go with `need` others left. `short` is the wait otherwise.
    pub fn clear(&mut self, planner: &mut Planner<'_>, pod: &Pod, need: u32, short: Wait) -> Result<(), Step> {
        if self.others_staying(pod) < need {
            let step = self.shortfall(planner, pod, need, short);
            // Waiting gives up any mark, so the pod is one more for our other pods to count on.
            self.staying.extend(self.available.get(pod.id.uid.as_str()).filter(|_| matches!(step, Step::Wait(_))));
            return Err(step);
        }
        let marked = self.hold_mark(planner, pod);
        if matches!(marked, Err(Step::Change(_))) {
            self.staying.remove(pod.id.uid.as_str());
        }
        marked
    }

    /// The step of a pod that has too few others staying. One that is out of traffic was cleared before any new marks,
    /// whose owners count it as gone. So it does not go back for those alone.
    pub fn shortfall(&self, planner: &mut Planner<'_>, pod: &Pod, need: u32, wait: Wait) -> Step {
        if pod.live_mark(planner.now).is_none() || !may_be_out_of_traffic(planner, pod) {
            return Step::Wait(wait);
        }
        let others = self.pods().filter(|other| other.id != pod.id && self.available.contains(other.id.uid.as_str()));
        let is_undecided = |other: &&Pod| {
            other.live_mark(planner.now).is_none_or(|expiry| !planner.reached(expiry - MARK_LIFETIME + MARK_SETTLING))
        };
        let may_stay = others.filter(is_undecided).count();
        if may_stay >= need as usize { Step::Hold(wait) } else { Step::Wait(wait) }
    }

    pub fn hold_mark(&self, planner: &mut Planner<'_>, pod: &Pod) -> Result<(), Step> {
        if pod.mark.is_some_and(|expiry| !planner.reached(expiry - MARK_RESERVE)) {
            return Ok(());
        }
        let paused_until = planner.picture.history.get(&pod.id.uid).map(|history| history.paused_until);
        if pod.mark.is_none() && (self.unsettled || paused_until.is_some_and(|until| !planner.reached(until))) {
            return Err(Step::Busy);
        }
        Err(Step::Change(PodChange::Mark(planner.now + MARK_LIFETIME)))
    }

    /// When the workload last came a step nearer to being off the node of `own`, one of its pods.
    pub fn last_progress(&self, planner: &Planner<'_>, own: &Pod, drain: &Drain) -> Time {
        let may_terminate =
            self.pods().filter(|pod| pod.node == own.node).filter_map(|pod| Some(pod.detachment.as_ref()?.at));
        // Creation times, because a crash-looping pod becomes ready again and again.
        let arrived = self.pods().filter(|pod| self.available.contains(pod.id.uid.as_str())).map(|pod| pod.created);
        let history = planner.picture.history.values().filter(|history| {
            history
                .workload
                .as_ref()
                .is_some_and(|(namespace, name)| *name == self.workload.name && *namespace == own.id.namespace)
        });
        let stopped = history.filter_map(|history| history.stopped);
        may_terminate.chain(arrived).chain(stopped).fold(drain.closed.unwrap_or(drain.started), Time::max)
    }

    /// Why no new pod is serving, as far as Kubernetes says.
    pub fn trouble(&self) -> Option<String> {
        let mut waiting: Vec<&Pod> = self.pods().filter(|pod| pod.ready_since.is_none()).collect();
        waiting.sort_by_key(|pod| pod.created);
        let newest = waiting.last().and_then(|pod| Some(format!("{}: {}", pod.id.name, pod.trouble.as_ref()?)));
        self.workload.failure.clone().or(newest)
    }

    pub fn floor(&self, planner: &Planner<'_>, pod: &Pod) -> u32 {
        let replicas = self.workload.replicas;
        pod.annotations
            .min_available
            .unwrap_or(planner.policy.min_available)
            .of(replicas)
            .min(replicas.saturating_sub(1))
    }

    pub fn floor_wait(&self, need: u32) -> Wait {
        let (workload, trouble) = (self.workload, self.trouble().map(|why| format!(" ({why})")).unwrap_or_default());
        Wait::new(
            WaitKind::Floor,
            format!("{workload} keeps {need} of its {} replicas ready{trouble}", workload.replicas),
        )
    }
}

fn is_out_of_traffic(planner: &Planner<'_>, pod: &Pod) -> bool {
    pod_targets::is_taken_out(planner, pod) || catalog::is_critical(planner, pod)
}

/// Also while a write that may take it out is under way.
pub fn may_be_out_of_traffic(planner: &Planner<'_>, pod: &Pod) -> bool {
    let is_calling = planner.is_in_flight(&CallKey::CONSUL_CATALOG);
    is_out_of_traffic(planner, pod) || is_calling && catalog::entries_of(planner, pod).next().is_some()
}

pub fn is_stopped(planner: &Planner<'_>, pod: &Pod) -> bool {
    planner.picture.history.get(&pod.id.uid).is_some_and(|history| history.stopped.is_some())
}

/// The node of each of a Service's ready endpoints, by pod UID.
pub fn ready_endpoints<'a>(
    planner: &mut Planner<'a>,
    namespace: &str,
    service: &Service,
) -> Result<BTreeMap<&'a str, &'a str>, Wait> {
    let selector = Selector::equal([(names::SERVICE_LABEL.to_owned(), service.name.clone())]);
    let slices =
        planner.look::<Endpoints>(Query::new(Kind::Endpoints, namespace, Filter::Labelled(selector)), "EndpointSlices");
    Ok(slices
        .current()?
        .into_iter()
        .flat_map(|slice| &slice.ready)
        .map(|(uid, node)| (uid.as_str(), node.as_str()))
        .collect())
}
