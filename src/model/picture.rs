//! Everything that the agent knows, and how each observation changes it.

use std::collections::BTreeMap;

use super::notice::metadata::Topic;
use super::notice::{Cause, Notice};
use super::readiness::Readiness;
use super::time::Time;
use super::{
    Action, Answer, BEFORE_DRAIN, Call, CallKey, ConsulState, Discovered, Endpoints, Instance, Location, Node, Object,
    Outcome, Pod, PodChange, PodHistory, Query, Saved, StoppedPod, StoppedPods, Unrecorded, View, Viewed,
};

#[derive(Clone, Debug)]
pub enum Observation {
    Metadata(Topic, Vec<Notice>),
    InstanceStarted(Time),
    /// A notice from the queue or the host.
    Heard(Notice),
    Listed(Query, BTreeMap<String, Object>),
    Changed(Query, String, Option<Object>),
    WatchFailed(Query, String),
    Discovered(Time, Discovered),
    /// How many nodes share the load balancer calls, with this one.
    DrainingNodes(u32),
    Answered(Box<Action>, Result<Outcome, String>),
}

#[derive(Clone, Debug, Default)]
pub struct Picture {
    pub instance: Instance,
    /// When this process began to look.
    pub since: Time,
    pub node: NodeIdentity,
    pub metadata: BTreeMap<Topic, Vec<Notice>>,
    /// How often IMDS has shown a new lifecycle state that is no notice, as on a return from a warm pool or from standby.
    pub returns: u32,
    pub heard: BTreeMap<String, Notice>,
    /// When each relayed notice was first seen on the Node, by its key.
    pub hints_seen: BTreeMap<String, Time>,
    /// When Auto Scaling last showed the instance out of service, and whether for more than a warm pool.
    pub seen_leaving: Option<(Time, bool)>,
    pub views: BTreeMap<Query, View>,
    pub calls: BTreeMap<CallKey, Call>,
    /// What discovery has found since it was asked at that time.
    pub discovery: Option<(Time, Discovered)>,
    /// The most nodes that have been seen to drain together with this drain.
    pub draining_nodes: u32,
    readiness: Readiness,
    pub consul: ConsulState,
    /// In the order in which it happened.
    pub unrecorded: Vec<Unrecorded>,
    /// Whether the Node has been read, with whatever an earlier run stored on it.
    pub resumed: bool,
    /// What we have done to each pod, by UID.
    pub history: BTreeMap<String, PodHistory>,
    /// Since when each PodDisruptionBudget has been pinned, by UID.
    pub pinned_since: BTreeMap<String, Time>,
    pub stopped_pods: StoppedPods,
    /// It outlasts the Node.
    pub location: Location,
    pub cordoned_since: Option<Time>,
    /// When a pod on this node was last seen evicted by someone else, and when the eviction happened.
    pub foreign_eviction: Option<(Time, Time)>,
    /// From 0 to 1, and fixed for the process: its place among nodes that drain together.
    pub chance: f64,
    /// A command looks once and then reports, so it waits out no fault.
    pub is_one_look: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum NodeIdentity {
    /// To be found by provider id.
    #[default]
    Unknown,
    Named(String),
    /// The instance is known to have no working Node, so only AWS is dealt with.
    None,
}

impl Picture {
    pub fn new(instance: Instance, node: NodeIdentity, now: Time, chance: f64) -> Self {
        Self { instance, node, since: now, chance, ..Self::default() }
    }

    pub fn begin(&mut self, action: &Action, now: Time) {
        let call = self.calls.entry(action.key()).or_default();
        (call.started, call.in_flight) = (now, true);
        if let (Action::ChangePod(id, change), NodeIdentity::Named(node)) = (action, &self.node)
            && let Some(Object::Pod(pod)) =
                self.views.get(&Query::pods_on(node)).and_then(|view| view.objects.as_ref()?.get(&id.uid))
        {
            let history = self.history.entry(id.uid.clone()).or_default();
            history.workload = pod.family().map(|(namespace, name)| (namespace.to_owned(), name.into_owned()));
            match change {
                PodChange::Evict { budget, .. } => {
                    history.eviction_tried = Some(now);
                    history.charged = budget.filter(|_| pod.shows_ready()).map(|version| (now, version));
                }
                PodChange::Reattach(_) => history.reattached = Some(now),
                _ => {}
            }
        }
    }

    /// Takes in an observation. `chance`, from 0 to 1, spreads retries.
    pub fn observe(&mut self, observation: Observation, saved: &Saved, now: Time, chance: f64) {
        match observation {
            Observation::Metadata(topic, notices) => {
                let is_return = topic == Topic::Lifecycle && notices.is_empty();
                self.returns += u32::from(self.metadata.insert(topic, notices).is_some() && is_return);
            }
            Observation::InstanceStarted(at) => self.instance.started = Some(at),
            Observation::Heard(notice) => drop(self.heard.insert(notice.key(), notice)),
            Observation::Discovered(asked, found) => self.discovery = Some((asked, found)),
            Observation::DrainingNodes(nodes) => self.draining_nodes = self.draining_nodes.max(nodes),
            Observation::Listed(query, mut objects) => {
                objects.iter_mut().for_each(|(uid, object)| self.correct(&query, uid, object, saved, now));
                objects.values().for_each(|object| self.notice_object(&query, object, now));
                let known = self.views.get(&query).and_then(|view| view.objects.as_ref());
                for uid in Vec::from_iter(known.into_iter().flat_map(BTreeMap::keys).cloned()) {
                    self.notice_stop(&query, &uid, objects.get(&uid), saved, now);
                }
                if let Some(view) = self.views.get_mut(&query) {
                    *view = View { objects: Some(objects), error: None };
                }
                self.leave_out_ingresses();
            }
            Observation::Changed(query, uid, mut object) => {
                object.iter_mut().for_each(|object| self.correct(&query, &uid, object, saved, now));
                object.iter().for_each(|object| self.notice_object(&query, object, now));
                self.notice_stop(&query, &uid, object.as_ref(), saved, now);
                if let Some(objects) = self.views.get_mut(&query).and_then(|view| view.objects.as_mut()) {
                    match object {
                        Some(object) => _ = objects.insert(uid, object),
                        None => {
                            if let (Some(Object::Pod(pod)), true) = (
                                objects.remove(&uid),
                                query.namespace.is_empty() && self.consul.listing.is_some() && saved.drain.is_some(),
                            ) {
                                self.consul.departed.insert((pod.id.namespace.clone(), pod.id.name.clone()), now);
                            }
                        }
                    }
                }
            }
            Observation::WatchFailed(query, error) => {
                if let Some(view) = self.views.get_mut(&query) {
                    view.error = Some(error);
                }
            }
            Observation::Answered(action, result) => self.answer(*action, result, saved, now, chance),
        }
    }

    fn answer(&mut self, action: Action, result: Result<Outcome, String>, saved: &Saved, now: Time, chance: f64) {
        let call = self.calls.entry(action.key()).or_default();
        let (asked, result) = (call.started, call.judge(&action, result, now));
        match &action {
            Action::Consul(_) | Action::ReadPassing(_) => self.consul.record_duration(now.since(asked)),
            Action::ChangePod(pod, change) => {
                let history = self.history.entry(pod.uid.clone()).or_default();
                let stopped = history.record(pod, change, result.as_ref().ok(), now, chance);
                self.unrecorded.extend(stopped.map(Unrecorded::PodStopped));
            }
            _ => {}
        }
        let outcome = match result {
            Ok(outcome) => outcome,
            Err(error) => return call.fail(&action, error, saved.notices.is_empty(), now, chance),
        };
        call.succeed(&action, &outcome, now);
        match (action, &outcome) {
            (Action::Consul(call), _) => {
                self.consul.record(&call, outcome, asked, now);
                return self.leave_out_ingresses();
            }
            (Action::FindNode, Outcome::Node(Some(node))) => self.node = NodeIdentity::Named(node.name.clone()),
            (Action::ReadMembership, Outcome::Membership(Some(member))) if member.is_leaving_for(Cause::WarmPool) => {
                self.seen_leaving = Some((asked, member.is_leaving_for(Cause::Termination)))
            }
            (Action::Complete(hook) | Action::Abandon(hook), _) => {
                self.unrecorded.push(Unrecorded::HookCompleted(hook.name))
            }
            (Action::Deregister(group, targets), _) => {
                self.unrecorded.push(Unrecorded::Deregistered(group, targets, now))
            }
            (Action::Register(group, targets), _) => {
                let back = saved.deregistrations.iter().filter(|known| known.is_among(&group, &targets));
                for uid in back.filter_map(|known| known.pod.clone()) {
                    self.history.entry(uid).or_default().rejoined = now;
                }
                self.unrecorded.push(Unrecorded::Registered(group, targets));
            }
            _ => {}
        }
        call.answer = Some(Answer { asked, took: now.since(asked), outcome });
    }

    /// Consul's listing and that of the pods may come in either order.
    fn leave_out_ingresses(&mut self) {
        let (NodeIdentity::Named(name), Some(_)) = (&self.node, &self.consul.listing) else { return };
        let objects = |query: Query| {
            self.views.get(&query).and_then(|view| view.objects.as_ref()).into_iter().flat_map(BTreeMap::values)
        };
        let pods: Vec<&Pod> = objects(Query::pods_on(name)).filter_map(Pod::from_object).collect();
        self.consul.leave_out_ingresses(&pods, objects(Query::node(name)).find_map(Node::from_object));
    }

    /// Corrects what a watch shows, where the last that it showed says better.
    fn correct(&mut self, query: &Query, uid: &str, object: &mut Object, saved: &Saved, now: Time) {
        let before = self.views.get(query).and_then(|view| view.objects.as_ref()?.get(uid));
        if let Some(pod) = Pod::from_object(object)
            && let Some(ready) = self.readiness.correct(pod, before.and_then(Pod::from_object), now)
        {
            *object = Pod { ready_since: Some(ready), ..pod.clone() }.into();
        }
        if let Some((node, before)) = Node::from_object(object).zip(before.and_then(Node::from_object))
            && let Some(claims) = node.lost_claims(before, saved)
        {
            *object = Node { saved: Some(claims), ..node.clone() }.into();
        }
    }

    /// Keeps a ready pod of this node as a drainer stops it. One that its own controller deletes is no part of the drain.
    fn notice_stop(&mut self, query: &Query, uid: &str, after: Option<&Object>, saved: &Saved, now: Time) {
        let known = self.views.get(query).filter(|_| query.namespace.is_empty());
        let Some(Object::Pod(pod)) = known.and_then(|view| view.objects.as_ref()?.get(uid)) else { return };
        let after = after.and_then(Pod::from_object);
        let was_serving = pod.is_running() && pod.ready_since.is_some() && !pod.stays() && !pod.runs_to_completion;
        let is_drained =
            self.history.contains_key(uid) || pod.evicted.or(after.and_then(|after| after.evicted)).is_some();
        if was_serving && is_drained && after.is_none_or(|after| !after.is_running()) {
            self.stopped_pods.retain(|_, earlier| saved.drain.is_some() || now < earlier.at + BEFORE_DRAIN);
            self.stopped_pods.insert(uid.to_owned(), StoppedPod { pod: pod.clone(), at: now, is_counted: false });
        }
    }

    /// Keeps what could come and go between two plans.
    fn notice_object(&mut self, query: &Query, object: &Object, now: Time) {
        match object {
            Object::Node(node) => {
                self.cordoned_since = node.cordoned.then(|| self.cordoned_since.unwrap_or(now));
                let ours = node.saved.as_ref().filter(|stored| stored.instance == self.instance.id);
                if let (false, Some(stored)) = (self.resumed, ours) {
                    self.unrecorded.push(Unrecorded::Stored(Box::new(stored.clone())));
                }
                self.resumed = true;
                self.location = Location {
                    cluster: node.cluster.clone(),
                    pool: node.pool.clone(),
                    zone: node.zone.clone().unwrap_or_default(),
                };
                let hints = node.relayed.values().flatten().map(|to| to.notice.key());
                self.hints_seen =
                    hints.map(|key| (key.clone(), self.hints_seen.get(&key).copied().unwrap_or(now))).collect();
            }
            Object::Pod(pod)
                if query.namespace.is_empty() && !self.calls.contains_key(&CallKey::change_pod(&pod.id)) =>
            {
                let known = self.views.get(query).and_then(|view| view.objects.as_ref()?.get(&pod.id.uid));
                let is_news = !matches!(known, Some(Object::Pod(before)) if before.evicted.is_some());
                if let Some(evicted) = pod.evicted.filter(|_| is_news) {
                    self.foreign_eviction = Some((now, evicted));
                }
            }
            Object::Budget(budget) if budget.is_pinned => {
                _ = self.pinned_since.entry(budget.uid.clone()).or_insert(now)
            }
            Object::Budget(budget) => _ = self.pinned_since.remove(&budget.uid),
            Object::Endpoints(slice) => {
                let known = self.views.get(query).and_then(|view| view.objects.as_ref());
                let known = || known.into_iter().flat_map(BTreeMap::values).filter_map(Endpoints::from_object);
                for uid in &slice.not_ready {
                    if let Some(history) = self.history.get_mut(uid)
                        && !known().any(|before| before.not_ready.contains(uid))
                    {
                        history.endpoint_hold.left_endpoints = now;
                    }
                }
            }
            _ => {}
        }
    }

    /// Drops what was learned for a drain that is over, so that the next one starts afresh.
    pub fn forget_drain(&mut self) {
        let lasting = [CallKey::UPDATE_NODE, CallKey::SET_CONDITION];
        self.calls.retain(|key, call| call.in_flight || lasting.contains(key) || key.is_event_outside_drain());
        // A pause chosen while idle is too long for a drain.
        self.calls.values_mut().for_each(|call| call.retry_at = Time::default());
        self.history.clear();
        self.pinned_since.clear();
        self.stopped_pods.retain(|_, stopped| !stopped.is_counted);
        self.readiness = Readiness::default();
        (self.discovery, self.draining_nodes) = (None, 0);
        self.consul = ConsulState::default();
        self.foreign_eviction = None;
    }
}
