//! Clears away the catalog entries of nodes that died without a drain.
//!
//! The leader watches the Nodes' names, and keeps them in a ConfigMap so that its successor can tell which have gone
//! meanwhile. Only those names are ever cleared: another cluster may share this Consul.

mod node_list;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use self::node_list::NodeList;
use super::election::Election;
use super::{Clock, Machine, Step};
use crate::model::time::{Time, millis, seconds};
use crate::model::{ConsulChange, ConsulListing, LeaseCall, LeaseOutcome, Office};

pub use node_list::Known;

pub const ENTRY: &str = "nodes";
const RETRY: Duration = seconds(4);
/// However large the fleet, its agents look at the Lease about four times a second in all.
const LOOK_SPACING: Duration = millis(500);
const QUICKEST_LOOKS: Duration = seconds(10);
/// The list is large and the fleet's size changes slowly, so a follower reads it at one look in this many.
const LOOKS_A_RECALL: u32 = 20;
const PARALLEL_NODES: usize = 16;
/// Its instances, then the node, then a look that finds nothing; and room for a conflict or two.
const MOST_LISTINGS: u32 = 5;
/// After this many failures in a row, another agent gets its turn.
const MOST_FAILURES: u32 = 5;
const BAN: Duration = seconds(60);

#[derive(Debug)]
pub enum Event {
    Lease(LeaseOutcome),
    Recalled(Result<Known, String>),
    Saved(Result<(), String>),
    Nodes(BTreeSet<String>),
    Node {
        name: String,
        exists: bool,
    },
    WatchFailed(String),
    Listed(String, ConsulListing),
    /// Whether a Node of that name exists after all.
    Checked(String, bool),
    Changed(String),
    Failed(String, String),
}

#[derive(Debug)]
pub enum Call {
    Lease(LeaseCall),
    Recall,
    Save(Known),
    List(String),
    CheckNode(String),
    Change(String, Vec<ConsulChange>),
    /// The node that it is about, if any, and the error.
    Warn(Option<String>, String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct NodeNames;

#[derive(Default)]
struct Term {
    /// `None` until it has been recalled.
    list: Option<NodeList>,
    existing: Option<BTreeSet<String>>,
    /// Those that have been seen since the list was last brought up to date.
    seen: BTreeSet<String>,
    clearing: BTreeMap<String, Clearing>,
    is_saving: bool,
    retry_at: Time,
    failures: u32,
}

#[derive(Default)]
struct Clearing {
    listings: u32,
    changes: Vec<ConsulChange>,
}

pub struct Sweep {
    election: Election,
    random: fastrand::Rng,
    fleet: u32,
    is_recalling: bool,
    /// The stored list, until the next step.
    recalled: Option<Known>,
    term: Option<Term>,
    banned_until: Time,
    calls: Vec<Call>,
}

impl Sweep {
    pub fn new(identity: &str, seed: u64) -> Self {
        Self {
            election: Election::new(Office::CONSUL, identity),
            random: fastrand::Rng::with_seed(seed),
            fleet: 0,
            is_recalling: false,
            recalled: None,
            term: None,
            banned_until: Time::default(),
            calls: Vec::new(),
        }
    }

    fn fail(&mut self, node: Option<String>, error: String, now: Time) {
        if let Some(term) = &mut self.term {
            (term.failures, term.retry_at) = (term.failures + u32::from(now >= term.retry_at), now + RETRY);
            if let (Some(node), Some(list)) = (&node, &mut term.list) {
                term.clearing.remove(node);
                list.attempted(node, false, now);
            }
        }
        self.calls.push(Call::Warn(node, error));
    }

    fn record_clearing(&mut self, node: String, event: Event, now: Time) {
        let Some(Term { list: Some(list), clearing, failures, .. }) = &mut self.term else { return };
        let Some(under_way) = clearing.get_mut(&node) else { return };
        let call = match event {
            Event::Listed(_, listing) if listing.filtered => {
                return self.fail(Some(node), "an ACL hides part of its listing".into(), now);
            }
            Event::Listed(_, listing) => {
                under_way.changes = listing.clearance();
                (!under_way.changes.is_empty()).then(|| Call::CheckNode(node.clone()))
            }
            Event::Checked(_, exists) => {
                (!exists).then(|| Call::Change(node.clone(), std::mem::take(&mut under_way.changes)))
            }
            _ if under_way.listings + 1 == MOST_LISTINGS => {
                return self.fail(Some(node), "its entries keep changing".into(), now);
            }
            _ => {
                under_way.listings += 1;
                Some(Call::List(node.clone()))
            }
        };
        if call.is_none() {
            clearing.remove(&node);
            list.attempted(&node, true, now);
            *failures = 0;
        }
        self.calls.extend(call);
    }

    fn lead(&mut self, clock: &Clock) {
        let Some(term) = self.term.as_mut().filter(|term| clock.reached(term.retry_at)) else { return };
        let (Some(list), Some(existing)) = (&mut term.list, &term.existing) else {
            if term.list.is_none() && !std::mem::replace(&mut self.is_recalling, true) {
                self.calls.push(Call::Recall);
            }
            return;
        };
        list.take_in(std::mem::take(&mut term.seen), existing, clock.now);
        let mut due = list.due(clock);
        due.retain(|node| !term.clearing.contains_key(node));
        self.random.shuffle(&mut due);
        for node in due.into_iter().take(PARALLEL_NODES.saturating_sub(term.clearing.len())) {
            term.clearing.insert(node.clone(), Clearing::default());
            self.calls.push(Call::List(node));
        }
        if !term.is_saving
            && let Some(known) = list.unsaved(clock)
        {
            term.is_saving = true;
            self.calls.push(Call::Save(known));
        }
    }
}

impl Machine for Sweep {
    type Event = Event;
    type Call = Call;
    type Watch = NodeNames;

    fn observe(&mut self, event: Event, now: Time) {
        match (event, &mut self.term) {
            (Event::Lease(outcome), _) => {
                if let LeaseOutcome::Failed(error) = &outcome {
                    self.calls.push(Call::Warn(None, error.clone()));
                }
                self.election.record(outcome, now);
            }
            (Event::Recalled(result), _) => {
                self.is_recalling = false;
                result.map(|known| self.recalled = Some(known)).unwrap_or_else(|error| self.fail(None, error, now));
            }
            (Event::Saved(result), Some(term)) => {
                term.is_saving = false;
                term.list.iter_mut().for_each(|list| list.has_changed |= result.is_err());
                result.unwrap_or_else(|error| self.fail(None, error, now));
            }
            (Event::Nodes(names), Some(term)) => (term.seen, term.existing) = (names.clone(), Some(names)),
            (Event::Node { name, exists }, Some(Term { existing: Some(existing), seen, .. })) => {
                _ = if exists { existing.insert(name.clone()) } else { existing.remove(&name) };
                seen.insert(name);
            }
            (Event::WatchFailed(error), Some(term)) => {
                term.existing = None;
                self.fail(None, error, now);
            }
            (Event::Failed(node, error), _) => self.fail(Some(node), error, now),
            (event, _) => {
                if let Event::Listed(node, _) | Event::Checked(node, _) | Event::Changed(node) = &event {
                    self.record_clearing(node.clone(), event, now);
                }
            }
        }
    }

    fn advance(&mut self, clock: &Clock) -> Step<Self> {
        if let Some(list) = self.recalled.take().map(|known| known.still_ours(clock)) {
            self.fleet = list.size() as u32;
            if let Some(term) = &mut self.term {
                term.list.get_or_insert(list);
            }
        }
        if self.term.as_ref().is_some_and(|term| term.failures >= MOST_FAILURES) {
            self.banned_until = clock.now + BAN;
        }
        let pause = (LOOK_SPACING * self.fleet).max(QUICKEST_LOOKS).mul_f64(self.random.f64());
        let call = self.election.advance(clock, clock.reached(self.banned_until), pause);
        let is_count_due = self.fleet == 0 || self.random.u32(..LOOKS_A_RECALL) == 0;
        if call == Some(LeaseCall::Read) && is_count_due && !std::mem::replace(&mut self.is_recalling, true) {
            self.calls.push(Call::Recall);
        }
        self.calls.extend(call.map(Call::Lease));
        self.term = self.election.is_leading(clock).then(|| self.term.take().unwrap_or_default());
        self.lead(clock);
        let is_watching =
            self.term.as_ref().is_some_and(|term| term.existing.is_some() || clock.reached(term.retry_at));
        Step { calls: std::mem::take(&mut self.calls), watches: Vec::from_iter(is_watching.then_some(NodeNames)) }
    }
}
