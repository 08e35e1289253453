//! Every decision of a drain, as one pure function of the settings, the picture and the time.

mod app;
mod balancers;
mod budgets;
mod catalog;
mod crowd;
mod evacuation;
pub mod forecast;
mod hook;
mod lifetime;
mod node;
mod notices;
mod pod_targets;
mod pods;
mod progress;
mod steps;
mod subject;
mod traffic;
mod volumes;

use std::collections::BTreeSet;
use std::time::Duration;

use serde::Serialize;

use crate::model::Policy;
use crate::model::time::{Time, seconds};
use crate::model::{
    Action, Answer, Call, CallKey, Drain, Event, NodeIdentity, Picture, Pod, PodId, Query, Saved, TargetGroup, Viewed,
};

use node::Standing;

pub use notices::Response;
pub use subject::{Method, PodForecast};

/// How long after its start an agent keeps its Events back while it has not read its Node.
const ORIENTATION: Duration = seconds(10);

#[derive(Clone, Debug, Default)]
pub struct Plan {
    pub actions: Vec<Action>,
    /// What the drain still waits for.
    pub waits: Vec<Wait>,
    pub forecasts: Vec<PodForecast>,
    /// What to keep watching.
    pub queries: BTreeSet<Query>,
    pub discovery: Option<DiscoveryRequest>,
    /// When to plan again if nothing happens.
    pub wake: Option<Time>,
    /// What to remember from now on.
    pub saved: Saved,
    pub response: Response,
    /// Why the drain is not waiting for Consul.
    pub consul_trouble: Option<String>,
    /// The Node is ours and the watches are current.
    pub ready: bool,
    /// The drain has finished and no hook of ours holds the instance.
    pub may_terminate: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct DiscoveryRequest {
    /// Every group must be read after this moment.
    pub asked: Time,
    pub attached: Vec<TargetGroup>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Wait {
    pub kind: WaitKind,
    pub pod: Option<PodId>,
    pub why: String,
}

/// In the order in which waits are worth naming. Those up to `Annotation` may never end by themselves.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum WaitKind {
    Fault,
    Budget,
    NoReplacement,
    Floor,
    Annotation,
    Volume,
    Replacement,
    Balancer,
    Consul,
    Turn,
    Stopping,
    /// An answer that is on its way.
    Reading,
}

impl WaitKind {
    pub fn is_blocker(self) -> bool {
        self <= Self::Annotation
    }
}

impl Wait {
    fn new(kind: WaitKind, why: impl Into<String>) -> Self {
        Self { kind, pod: None, why: why.into() }
    }

    /// The wait for something not known yet, which is a fault if asking has failed.
    fn unknown(what: &str, error: Option<&String>) -> Self {
        match error {
            Some(error) => Self::new(WaitKind::Fault, format!("cannot read {what}: {error}")),
            None => Self::new(WaitKind::Reading, format!("reading {what}")),
        }
    }
}

impl std::fmt::Display for Wait {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match &self.pod {
            Some(pod) => write!(formatter, "pod {pod}: {}", self.why),
            None => formatter.write_str(&self.why),
        }
    }
}

pub fn plan(policy: &Policy, picture: &Picture, now: Time) -> Plan {
    let plan = Plan { saved: picture.saved.clone(), ..Plan::default() };
    let mut planner = Planner { policy, picture, now, plan, asked: BTreeSet::new() };
    let standing = node::identify(&mut planner);
    let own_pods = pods::observe(&mut planner, &standing);
    planner.plan.response = notices::settle(&mut planner, standing.node());

    if let Some(mut drain) = lifetime::begin_or_end(&mut planner, &own_pods) {
        advance(&mut planner, &standing, &own_pods, &mut drain);
        planner.plan.saved.drain = Some(drain);
    } else {
        balancers::come_back(&mut planner, &standing, None);
        pod_targets::put_back(&mut planner, &own_pods);
        evacuation::undo(&mut planner, &own_pods);
        catalog::undo(&mut planner, standing.node());
    }
    if let Some(node) = standing.node() {
        node::write(&mut planner, node);
    }
    planner.plan
}

fn advance<'a>(planner: &mut Planner<'a>, standing: &Standing<'a>, own_pods: &Seen<'a, Pod>, drain: &mut Drain) {
    let hooks = hook::keep_alive(planner, drain);
    let deadline = notices::deadline(planner, hooks.deadline);
    drain.deadline = deadline.map(|deadline| deadline.at);
    if drain.withdrawn.is_none() {
        node::await_closed(planner, standing, drain);
    }

    let mut cast = subject::cast(planner, own_pods, drain, deadline);
    let load_balancers_left = if planner.plan.response.leave_balancers {
        traffic::await_other_endpoint(planner, &cast, own_pods, drain);
        balancers::leave(planner, standing, drain)
    } else {
        balancers::come_back(planner, standing, Some(drain));
        true
    };
    let (pods_gone, health) = pods::drain(planner, own_pods, &mut cast, drain, load_balancers_left);
    health.conclude(planner, standing.node(), own_pods, drain, pods_gone);
    volumes::await_detach(planner, standing.node(), own_pods, drain, pods_gone);

    if drain.withdrawn.is_none() {
        planner.plan.may_terminate = progress::conclude(planner, drain) && hook::complete(planner, &hooks, drain);
    }
}

/// The inputs, and the plan as it is being built.
struct Planner<'a> {
    policy: &'a Policy,
    picture: &'a Picture,
    now: Time,
    plan: Plan,
    /// The keys of the plan's actions, since several pods may need one call.
    asked: BTreeSet<CallKey>,
}

/// A view's objects as last seen, and the reason if they may not be current.
struct Seen<'a, T> {
    objects: Option<Vec<&'a T>>,
    doubt: Option<Wait>,
}

impl<'a, T> Seen<'a, T> {
    /// For facts that rarely change, where the last listing will do.
    fn listed(self) -> Result<Vec<&'a T>, Wait> {
        match (self.objects, self.doubt) {
            (None, Some(doubt)) => Err(doubt),
            (objects, _) => Ok(objects.unwrap_or_default()),
        }
    }

    fn current(self) -> Result<Vec<&'a T>, Wait> {
        self.doubt.map_or(Ok(self.objects.unwrap_or_default()), Err)
    }

    fn iter(&self) -> impl Iterator<Item = &'a T> {
        self.objects.iter().flatten().copied()
    }
}

impl<'a> Planner<'a> {
    /// Looks at a view, which keeps it watched.
    fn look<T: Viewed>(&mut self, query: Query, what: &str) -> Seen<'a, T> {
        let view = self.picture.views.get(&query);
        self.plan.queries.insert(query);
        let objects = view.and_then(|view| view.objects.as_ref());
        let objects: Option<Vec<&T>> = objects.map(|all| all.values().filter_map(T::from_object).collect());
        let error = view.and_then(|view| view.error.as_ref());
        let doubt = (objects.is_none() || error.is_some()).then(|| Wait::unknown(what, error));
        Seen { objects, doubt }
    }

    /// Whether `moment` has come. If it has not, the plan wakes then.
    fn reached(&mut self, moment: Time) -> bool {
        if self.now < moment {
            self.plan.wake = Some(self.plan.wake.map_or(moment, |wake| wake.min(moment)));
        }
        self.now >= moment
    }

    fn call_of(&self, key: &CallKey) -> Option<&'a Call> {
        self.picture.calls.get(key)
    }

    fn error_of(&self, key: &CallKey) -> Option<&'a String> {
        self.call_of(key)?.error.as_ref()
    }

    /// When a budget last refused the pod's eviction, and that budget's version.
    fn refusal(&self, pod: &Pod) -> Option<(Time, Option<u64>)> {
        self.picture.history.get(&pod.id.uid)?.refused
    }

    /// Asks for an action, unless it is in flight or backing off. Returns why it last failed, if it did.
    fn call(&mut self, action: Action) -> Option<&'a String> {
        let key = action.key();
        let call = self.call_of(&key);
        if call.is_none_or(|call| !call.in_flight && self.reached(call.retry_at)) && self.asked.insert(key) {
            self.plan.actions.push(action);
        }
        call?.error.as_ref()
    }

    fn answer(&self, action: &Action) -> Option<&'a Answer> {
        self.call_of(&action.key())?.answer.as_ref()
    }

    /// The answer to a read made at `since` or later, which is asked for if there is none.
    fn read(&mut self, action: Action, since: Time, what: &str) -> Result<&'a Answer, Wait> {
        match self.answer(&action).filter(|answer| answer.asked >= since) {
            Some(answer) => Ok(answer),
            None if self.reached(since) => Err(Wait::unknown(what, self.call(action))),
            None => Err(Wait::unknown(what, None)),
        }
    }

    /// Repeats an action, and returns its latest answer.
    fn every(&mut self, interval: Duration, action: Action) -> Option<&'a Answer> {
        let answer = self.answer(&action);
        if answer.is_none_or(|answer| self.reached(answer.asked + interval)) {
            self.call(action);
        }
        answer
    }

    fn is_in_flight(&self, key: &CallKey) -> bool {
        self.call_of(key).is_some_and(|call| call.in_flight)
    }

    /// Whether a write is in flight, or has happened and is not yet in the object at `version`.
    fn is_writing(&self, key: &CallKey, version: u64) -> bool {
        self.call_of(key).is_some_and(|call| call.in_flight || call.written > version)
    }

    /// Tells an Event once. Returns whether it has been told.
    fn report(&mut self, drain: Option<&Drain>, event: Event) -> bool {
        let action = Action::Report(Event { drain: drain.map(|drain| drain.started), ..event });
        let told = self.answer(&action).is_some();
        // Until the Node is read, an Event has nowhere to go, and a resumed drain would be told as a new one.
        let is_oriented = self.picture.resumed
            || self.picture.node == NodeIdentity::None
            || self.reached(self.picture.since + ORIENTATION);
        if !told && is_oriented {
            self.call(action);
        }
        told
    }

    fn wait(&mut self, wait: Wait) {
        self.plan.waits.push(wait);
    }
}
