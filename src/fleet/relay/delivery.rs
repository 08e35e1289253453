//! One notice's way from the queue to its owner.

use std::collections::BTreeMap;
use std::time::Duration;

use super::triage::{Known, Verdict, triage};
use crate::fleet::Clock;
use crate::model::notice::{Addressed, HookName};
use crate::model::time::{Time, backoff, seconds};
use crate::model::{GroupFacts, Hook, Membership, Node, Policy};

const JOIN_POLL: Duration = seconds(3);
/// A third of the shortest heartbeat timeout.
const HEARTBEAT_INTERVAL: Duration = seconds(10);

#[derive(Clone, Debug)]
pub enum Errand {
    FindLabelled,
    ReadNode(String),
    Annotate(String),
    /// Its lifecycle state, and the hooks of that Auto Scaling group.
    ReadHooks(String),
    /// That Auto Scaling group, and the agent's own.
    ReadGroups(String),
    Heartbeat(HookName),
    /// Runs the AWS half of a drain, since the instance has no agent to do it.
    Drain,
}

impl Errand {
    pub fn needs_kubernetes(&self) -> bool {
        matches!(self, Self::FindLabelled | Self::ReadNode(_) | Self::Annotate(_))
    }
}

#[derive(Debug)]
pub enum Finding {
    Node(Option<Box<Node>>),
    Hooks(Option<Membership>, Vec<Hook>),
    Groups {
        theirs: GroupFacts,
        own: GroupFacts,
    },
    /// Whether the Node was still there, the hook still waiting, or the drain finished.
    Done(bool),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Ending {
    Relayed(String),
    Discarded(&'static str),
    HookCompleted,
    HookNotCompleted,
    TimedOut,
}

/// The latest search of every Node.
#[derive(Default)]
pub struct Index {
    pub began: Time,
    /// The Node of each instance.
    pub nodes: BTreeMap<String, String>,
    pub is_wanted: bool,
}

pub struct Delivery {
    pub to: Addressed,
    pub is_own: bool,
    pub errand: Option<(Errand, Time)>,
    pub ending: Option<Ending>,
    /// Since when its calls to Kubernetes have failed.
    pub cut_off_since: Option<Time>,
    known: Known,
    has_looked: bool,
    /// When it asked for a search, by the monotonic clock and by AWS's.
    searching: Option<(Time, Time)>,
    pub failures: u32,
    next_step: Time,
    next_heartbeat: Time,
}

impl Delivery {
    pub fn new(to: Addressed, is_own: bool) -> Self {
        Self {
            to,
            is_own,
            errand: None,
            ending: None,
            cut_off_since: None,
            known: Known::default(),
            has_looked: false,
            searching: None,
            failures: 0,
            next_step: Time::default(),
            next_heartbeat: Time::default(),
        }
    }

    /// `aws_time` is a moment that has passed by AWS's clock. This machine's may be wrong.
    pub fn advance(&mut self, clock: &Clock, aws_time: Time, index: &mut Index) -> Option<Errand> {
        if self.errand.is_some() || self.ending.is_some() || !clock.reached(self.next_step) {
            return None;
        }
        let errand = self.next_errand(clock, aws_time, index)?;
        self.errand = Some((errand.clone(), clock.now));
        Some(errand)
    }

    fn next_errand(&mut self, clock: &Clock, aws_time: Time, index: &mut Index) -> Option<Errand> {
        if self.known.node.is_none() && !self.has_looked {
            return Some(Errand::FindLabelled);
        }
        if let Some((asked, at)) = self.searching {
            // Notices that arrive together share one listing.
            if index.began < asked {
                index.is_wanted = true;
                return None;
            }
            match index.nodes.get(&self.to.instance) {
                Some(name) => return Some(Errand::ReadNode(name.clone())),
                None => (self.searching, self.known.searched) = (None, Some(at)),
            }
        }
        match (triage(&self.to.notice, self.is_own, &self.known, aws_time), &self.to.notice.hook) {
            (Verdict::Deliver(node), _) => return Some(Errand::Annotate(node)),
            (Verdict::CompleteHook, _) => return Some(Errand::Drain),
            (Verdict::AskIfHeld, Some(hook)) => return Some(Errand::ReadHooks(hook.group.clone())),
            (Verdict::AskIfOfCluster, Some(hook)) => return Some(Errand::ReadGroups(hook.group.clone())),
            (Verdict::Wait { heartbeat: true }, Some(hook)) if clock.now >= self.next_heartbeat => {
                return Some(Errand::Heartbeat(hook.clone()));
            }
            (Verdict::Discard(why), _) => self.ending = Some(Ending::Discarded(why)),
            (Verdict::Search, _) => (self.searching, index.is_wanted) = (Some((clock.now, aws_time)), true),
            _ => {
                (self.next_step, self.has_looked) = (clock.now + JOIN_POLL, false);
                clock.reached(self.next_step);
            }
        }
        None
    }

    pub fn record_failure(&mut self, now: Time, chance: f64) {
        let Some((errand, sent)) = self.errand.take() else { return };
        self.failures = self.failures.saturating_add(1);
        self.next_step = now + backoff(self.failures, seconds(5), chance);
        self.cut_off_since = errand.needs_kubernetes().then(|| self.cut_off_since.unwrap_or(sent));
    }

    pub fn record(&mut self, finding: Finding, policy: &Policy, own: &str, index: &Index, now: Time) {
        let Some((errand, _)) = self.errand.take() else { return };
        (self.failures, self.cut_off_since) = (0, None);
        let known = &mut self.known;
        match (errand, finding, &self.to.notice.hook) {
            (Errand::ReadNode(_), Finding::Node(node), _) => {
                (known.node, known.searched) = (node.map(|node| *node), self.searching.take().map(|(_, at)| at))
            }
            (_, Finding::Node(node), _) => (known.node, self.has_looked) = (node.map(|node| *node), true),
            (Errand::Annotate(node), Finding::Done(true), _) => self.ending = Some(Ending::Relayed(node)),
            (Errand::Annotate(_), ..) => (known.node, self.has_looked, self.next_step) = (None, false, now + JOIN_POLL),
            (Errand::Drain, Finding::Done(true), _) => self.ending = Some(Ending::HookCompleted),
            (Errand::Drain, ..) => self.ending = Some(Ending::HookNotCompleted),
            (_, Finding::Done(is_held), _) => {
                (known.held, self.next_heartbeat) = (Some(is_held), now + HEARTBEAT_INTERVAL)
            }
            (_, Finding::Hooks(member, hooks), Some(hook)) => {
                // The state may lag behind the message, so only one that is past its hooks rules it out.
                let is_there = member
                    .is_some_and(|member| member.group == hook.group && !member.is_past_hooks_of(self.to.notice.cause));
                known.held =
                    Some(is_there && hooks.iter().any(|listed| listed.name == hook.name && policy.owns(listed)));
            }
            (_, Finding::Groups { theirs, own: ours }, _) => {
                let has_node = theirs.instances.iter().any(|id| id == own || index.nodes.contains_key(id));
                known.of_cluster = Some(has_node || !theirs.clusters().is_disjoint(&ours.clusters()));
            }
            (_, Finding::Hooks(..), None) => {}
        }
    }
}
