//! How a plan asks for things. Facts are derived with a [`Reader`], which cannot write. Decisions use the [`Planner`].

use std::collections::BTreeSet;
use std::fmt::Display;
use std::time::Duration;

use super::fact::{Fact, Unknown, Watched};
use super::inputs::Inputs;
use super::response::Response;
use crate::model::time::{Time, seconds};
use crate::model::{Action, Answer, CallKey, Drain, Event, NodeIdentity, Pod, Query, Saved, TargetGroup, Viewed};

/// How long after its start an agent keeps its Events back while it has not read its Node.
const NODE_READ_WAIT: Duration = seconds(10);
/// In a row, before a plan goes on without a fact.
const MOST_FAILURES: u32 = 3;

pub struct Reader<'a> {
    pub inputs: Inputs<'a>,
    queries: BTreeSet<Query>,
    actions: Vec<Action>,
    /// The keys of `actions`, since several pods may need one call.
    keys: BTreeSet<CallKey>,
}

impl<'a> Reader<'a> {
    /// What the query's watch shows. The watch lasts for as long as each plan asks for it.
    pub fn watch<T: Viewed>(&mut self, query: Query, what: impl Display) -> Watched<'a, T> {
        let view = self.inputs.picture.views.get(&query);
        self.queries.insert(query);
        let objects = view.and_then(|view| view.objects.as_ref());
        let objects = objects.map(|all| all.values().filter_map(T::from_object).collect());
        match (objects, view.and_then(|view| view.error.as_ref())) {
            (Some(objects), None) => Watched::Current(objects),
            (Some(objects), error) => Watched::Stale(objects, Unknown::new(what, error)),
            (None, error) => Watched::NotListed(Unknown::new(what, error)),
        }
    }

    /// The answer to a read made at `since` or later, which is asked for if there is none.
    pub fn read(&mut self, action: Action, since: Time, what: impl Display) -> Fact<&'a Answer> {
        debug_assert!(action.only_reads());
        match self.inputs.answer(&action).filter(|answer| answer.asked >= since) {
            Some(answer) => Ok(answer),
            None if self.inputs.reached(since) => Err(Unknown::new(what, self.request(action))),
            None => Err(Unknown::pending(what)),
        }
    }

    /// For a fact that the plan goes on without once it has failed. It stays pending through a passing fault.
    pub fn read_patiently(&mut self, action: Action, since: Time, what: &str) -> Fact<&'a Answer> {
        let key = action.key();
        self.read(action, since, what).map_err(|_| self.unanswered(&key, what))
    }

    /// Failed only once the fault has lasted.
    pub fn unanswered(&self, key: &CallKey, what: &str) -> Unknown {
        let tolerated = if self.inputs.picture.is_one_look { 0 } else { MOST_FAILURES };
        Unknown::new(what, self.inputs.lasting_error(key, tolerated))
    }

    /// Repeats a read, and returns its latest answer.
    pub fn poll(&mut self, interval: Duration, action: Action) -> Option<&'a Answer> {
        debug_assert!(action.only_reads());
        self.repeat(interval, action)
    }

    pub fn into_requests(self) -> (Vec<Action>, BTreeSet<Query>) {
        (self.actions, self.queries)
    }

    fn repeat(&mut self, interval: Duration, action: Action) -> Option<&'a Answer> {
        let answer = self.inputs.answer(&action);
        if answer.is_none_or(|answer| self.inputs.reached(answer.asked + interval)) {
            self.request(action);
        }
        answer
    }

    fn request(&mut self, action: Action) -> Option<&'a String> {
        let key = action.key();
        let call = self.inputs.call(&key);
        if call.is_none_or(|call| !call.in_flight && self.inputs.reached(call.retry_at)) && self.keys.insert(key) {
            self.actions.push(action);
        }
        call?.error.as_ref()
    }
}

pub struct Planner<'a> {
    pub inputs: Inputs<'a>,
    pub reader: Reader<'a>,
    /// While a drain is being planned, that drain is out of this and is passed to each stage.
    pub saved: Saved,
    pub response: Response,
    pub discovery: Option<DiscoveryRequest>,
    /// The annotations whose relayed notices are unreadable, another instance's, untrue or over.
    pub spent_relays: Vec<String>,
    /// The UIDs of the stopped pods whose workloads this plan has counted.
    pub counted_pods: Vec<String>,
}

/// Asks the fleet to find the load balancers that hold this instance.
#[derive(Clone, Debug, PartialEq)]
pub struct DiscoveryRequest {
    /// Every target group must be read after this moment.
    pub asked: Time,
    /// Those of its Auto Scaling group, which are read first.
    pub attached: Vec<TargetGroup>,
}

impl<'a> Planner<'a> {
    pub fn new(inputs: Inputs<'a>, saved: Saved) -> Self {
        let reader = Reader { inputs, queries: BTreeSet::new(), actions: Vec::new(), keys: BTreeSet::new() };
        Self {
            inputs,
            reader,
            saved,
            response: Response::default(),
            discovery: None,
            spent_relays: Vec::new(),
            counted_pods: Vec::new(),
        }
    }

    /// Asks for a call, unless it is in flight or backing off. Returns why it last failed, if it did.
    pub fn call(&mut self, action: Action) -> Option<&'a String> {
        self.reader.request(action)
    }

    pub fn call_every(&mut self, interval: Duration, action: Action) {
        self.reader.repeat(interval, action);
    }

    /// Whether this plan makes such a call.
    pub fn is_calling(&self, key: &CallKey) -> bool {
        self.reader.keys.contains(key)
    }

    /// Whether this plan writes to the pod.
    pub fn is_changing(&self, pod: &Pod) -> bool {
        self.is_calling(&CallKey::change_pod(&pod.id))
    }

    /// Reports an Event once. Returns whether it has been reported.
    pub fn report(&mut self, drain: Option<&Drain>, event: Event) -> bool {
        let (causes, location) =
            (drain.map(|drain| drain.causes.clone()).unwrap_or_default(), self.inputs.picture.location.clone());
        let action = Action::Report(Event { drain: drain.map(|drain| drain.started), causes, location, ..event });
        let (is_reported, picture) = (self.inputs.answer(&action).is_some(), self.inputs.picture);
        // Until the Node is read, an Event has nowhere to go, and a resumed drain would be reported as a new one.
        let may_report = picture.resumed
            || picture.node == NodeIdentity::None
            || self.inputs.reached(picture.since + NODE_READ_WAIT);
        if !is_reported && may_report {
            self.call(action);
        }
        is_reported
    }
}
