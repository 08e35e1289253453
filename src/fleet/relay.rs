//! Takes notices off the shared queue and passes each to its owner, through an annotation on its Node.
//!
//! A message is deleted only once it has been dealt with, and is kept hidden until then. It goes back to the queue only
//! if this agent dies or loses Kubernetes.

mod delivery;
mod triage;

use std::collections::BTreeMap;
use std::time::Duration;

use super::{Clock, Machine, Step};
use crate::model::names::RELAYED_PREFIX;
use crate::model::notice::{Addressed, Notice, message};
use crate::model::time::{Time, backoff, seconds};
use crate::model::{Node, Policy, QueueMessage, VISIBILITY};
use delivery::{Delivery, Index};

pub use delivery::{Ending, Errand, Finding};

/// How long a Node's agent gets to take up a hook's notice before it is reported missing.
const UPTAKE_WAIT: Duration = seconds(15);
/// The longest heartbeat timeout. A message that could not be dealt with by then is of no more use.
pub const LONGEST_HOLD: Duration = seconds(7200);
/// Once Kubernetes has failed this agent for this long, another is more likely to pass its messages on.
const CUT_OFF_WAIT: Duration = seconds(5);
/// A message that this many agents have failed at meets a fault that all share. Passed round, it would be dead-lettered.
const MOST_RECEIVES: u32 = 3;
const LONGEST_PAUSE: Duration = seconds(60);
/// Past this many, messages stay in the queue for other agents.
const MOST_HELD: usize = 1000;
/// Of one message.
const PARALLEL_INSTANCES: usize = 16;
const DELETE_TRIES: u32 = 3;

/// A message's number in this process, and a notice's place in it.
pub type NoticeId = (u64, usize);

#[derive(Debug)]
pub enum Event {
    Received(Vec<QueueMessage>),
    ReceiveFailed,
    Found(NoticeId, Finding),
    Failed(NoticeId, String),
    /// The Node of each instance, unless the listing failed.
    Searched(Option<BTreeMap<String, String>>),
    Deleted(u64, bool),
    /// Whether the agent's watch of its own Node is failing.
    Watching {
        is_failing: bool,
    },
    Probed {
        is_answered: bool,
    },
    /// The Node, some time after it was given this notice.
    Uptake(Box<Node>, Addressed),
}

#[derive(Debug)]
pub enum Call {
    /// A notice for this agent's own instance.
    Hear(Notice),
    Errand(NoticeId, Addressed, Errand),
    Search,
    /// Hides the message with that receipt for this long from now.
    Hide(String, Duration),
    Delete(u64, String),
    /// Any read of Kubernetes.
    Probe,
    ReadUptake(String, Addressed),
    ReportNoAgent(String, Addressed),
    Log(Note),
}

#[derive(Debug)]
pub enum Note {
    /// The message's id, and why it cannot be read if it cannot.
    NoNotice(String, Option<String>),
    Ended(Addressed, Ending),
    /// With how many times in a row.
    Failed(String, u32),
    CutOff,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Receiving;

struct Held {
    receipt: String,
    /// By AWS's clock.
    sent: Time,
    received: Time,
    has_been_passed_round: bool,
    hidden: Time,
    deliveries: Vec<Delivery>,
    delete_tries: u32,
    /// `None` while a deletion is under way.
    delete_at: Option<Time>,
}

impl Held {
    /// Whether it is as well off here with no Kubernetes: it is this instance's, or its hook is being completed.
    fn can_stay(&self) -> bool {
        let open = || self.deliveries.iter().filter(|delivery| delivery.ending.is_none());
        open().all(|delivery| delivery.is_own)
            || open().any(|delivery| matches!(delivery.errand, Some((Errand::Drain, _))))
    }
}

pub struct Relay {
    own: String,
    policy: Policy,
    random: fastrand::Rng,
    held: BTreeMap<u64, Held>,
    received: u64,
    receive_at: Time,
    receive_failures: u32,
    index: Index,
    /// When the search under way began.
    searching: Option<Time>,
    search_at: Time,
    search_failing_since: Option<Time>,
    watch_failing_since: Option<Time>,
    /// While it is cut off from Kubernetes: when to try it next, unless a try is under way.
    cut_off: Option<Option<Time>>,
    /// Since it last relayed a notice. A right to read may come with none to write, so each pause is longer.
    cut_offs: u32,
    uptakes: Vec<(Time, String, Addressed)>,
    calls: Vec<Call>,
}

impl Relay {
    pub fn new(own: &str, policy: Policy, seed: u64) -> Self {
        Self {
            own: own.to_owned(),
            policy,
            random: fastrand::Rng::with_seed(seed),
            held: BTreeMap::new(),
            received: 0,
            receive_at: Time::default(),
            receive_failures: 0,
            index: Index::default(),
            searching: None,
            search_at: Time::default(),
            search_failing_since: None,
            watch_failing_since: None,
            cut_off: None,
            cut_offs: 0,
            uptakes: Vec::new(),
            calls: Vec::new(),
        }
    }

    fn hold(&mut self, QueueMessage { id, receipt, body, sent, receives }: QueueMessage, now: Time) {
        let notices = message::read(&body, sent);
        if !notices.as_ref().is_ok_and(|notices| !notices.is_empty()) {
            self.calls.push(Call::Log(Note::NoNotice(id, notices.as_ref().err().map(|error| format!("{error:#}")))));
        }
        let deliver = |to: Addressed| {
            let is_own = to.instance == self.own;
            self.calls.extend(is_own.then(|| Call::Hear(to.notice.clone())));
            Delivery::new(to, is_own)
        };
        let deliveries = notices.unwrap_or_default().into_iter().map(deliver).collect();
        self.received += 1;
        let held = Held {
            receipt,
            sent,
            received: now,
            has_been_passed_round: receives >= MOST_RECEIVES,
            hidden: now,
            deliveries,
            delete_tries: 0,
            delete_at: Some(now),
        };
        self.held.insert(self.received, held);
    }

    fn pause(&mut self) -> Duration {
        backoff(self.cut_offs + 6, LONGEST_PAUSE, self.random.f64())
    }

    /// Stops receiving and hands the others' messages back, while Kubernetes fails this agent.
    fn mind_kubernetes(&mut self, clock: &Clock) {
        let fresh = self.held.values().filter(|held| !held.has_been_passed_round);
        let deliveries = fresh.flat_map(|held| &held.deliveries).filter(|delivery| !delivery.is_own);
        let failures = deliveries.filter_map(|delivery| delivery.cut_off_since);
        let since = failures.chain(self.watch_failing_since).chain(self.search_failing_since).min();
        if self.cut_off.is_none() && since.is_some_and(|since| clock.reached(since + CUT_OFF_WAIT)) {
            self.cut_off = Some(Some(clock.now + self.pause()));
            (self.cut_offs, self.search_failing_since) = (self.cut_offs.saturating_add(1).min(16), None);
            self.calls.push(Call::Log(Note::CutOff));
        }
        let Some(probe_at) = &mut self.cut_off else { return };
        let can_read = self.watch_failing_since.is_none();
        let handed_back =
            self.held.extract_if(.., |_, held| !(held.can_stay() || held.has_been_passed_round && can_read));
        self.calls.extend(handed_back.map(|(_, held)| Call::Hide(held.receipt, Duration::ZERO)));
        if self.watch_failing_since.is_none() && probe_at.take_if(|at| clock.reached(*at)).is_some() {
            self.calls.push(Call::Probe);
        }
    }

    fn deliver(&mut self, clock: &Clock) {
        self.index.is_wanted = false;
        for (number, held) in &mut self.held {
            let (aws_time, is_late) =
                (held.sent + clock.now.since(held.received), clock.reached(held.received + LONGEST_HOLD));
            let mut errands = held.deliveries.iter().filter(|delivery| delivery.errand.is_some()).count();
            for (place, delivery) in held.deliveries.iter_mut().enumerate() {
                if is_late && delivery.errand.is_none() {
                    delivery.ending.get_or_insert(Ending::TimedOut);
                }
                if errands < PARALLEL_INSTANCES
                    && let Some(errand) = delivery.advance(clock, aws_time, &mut self.index)
                {
                    errands += 1;
                    self.calls.push(Call::Errand((*number, place), delivery.to.clone(), errand));
                }
            }
            if held.deliveries.iter().all(|delivery| delivery.ending.is_some()) {
                for Delivery { to, ending, is_own, .. } in held.deliveries.drain(..) {
                    if let (Some(Ending::Relayed(node)), Some(_), false) = (&ending, &to.notice.hook, is_own) {
                        self.uptakes.push((clock.now + UPTAKE_WAIT, node.clone(), to.clone()));
                    }
                    self.calls.extend(ending.map(|ending| Call::Log(Note::Ended(to, ending))));
                }
                self.calls.extend(
                    held.delete_at
                        .take_if(|at| clock.reached(*at))
                        .map(|_| Call::Delete(*number, held.receipt.clone())),
                );
            } else if clock.reached(held.hidden + VISIBILITY / 3) {
                held.hidden = clock.now;
                clock.reached(held.hidden + VISIBILITY / 3);
                self.calls.push(Call::Hide(held.receipt.clone(), VISIBILITY));
            }
        }
        if self.index.is_wanted && self.searching.is_none() && clock.reached(self.search_at) {
            self.searching = Some(clock.now);
            self.calls.push(Call::Search);
        }
    }

    fn record_search(&mut self, nodes: Option<BTreeMap<String, String>>, now: Time) {
        let Some(began) = self.searching.take() else { return };
        self.search_failing_since = nodes.is_none().then(|| self.search_failing_since.unwrap_or(began));
        match nodes {
            Some(nodes) => (self.index.began, self.index.nodes) = (began, nodes),
            None => self.search_at = now + seconds(1),
        }
    }

    fn record_deletion(&mut self, number: u64, is_deleted: bool, now: Time) {
        let Some(held) = self.held.get_mut(&number) else { return };
        held.delete_tries += 1;
        held.delete_at = Some(now + backoff(held.delete_tries, seconds(5), self.random.f64()));
        if is_deleted || held.delete_tries == DELETE_TRIES {
            self.held.remove(&number);
        }
    }
}

fn delivery(held: &mut BTreeMap<u64, Held>, (number, place): NoticeId) -> Option<&mut Delivery> {
    held.get_mut(&number)?.deliveries.get_mut(place)
}

/// An agent removes a notice that is stale, and saves one that is not.
fn is_untouched(node: &Node, to: &Addressed) -> bool {
    let key = to.notice.key();
    node.relayed.contains_key(&format!("{RELAYED_PREFIX}{key}"))
        && !node.saved.as_ref().is_some_and(|saved| saved.notices.contains_key(&key))
}

impl Machine for Relay {
    type Event = Event;
    type Call = Call;
    type Watch = Receiving;

    fn observe(&mut self, event: Event, now: Time) {
        match event {
            Event::Received(messages) => {
                self.receive_failures = 0;
                messages.into_iter().for_each(|message| self.hold(message, now));
            }
            Event::ReceiveFailed => {
                self.receive_failures = self.receive_failures.saturating_add(1);
                self.receive_at = now + backoff(self.receive_failures, seconds(5), self.random.f64());
            }
            Event::Found(id, finding) => {
                let Some(delivery) = delivery(&mut self.held, id) else { return };
                delivery.record(finding, &self.policy, &self.own, &self.index, now);
                if matches!(delivery.ending, Some(Ending::Relayed(_))) && !delivery.is_own {
                    self.cut_offs = 0;
                }
            }
            Event::Failed(id, error) => {
                let Some(delivery) = delivery(&mut self.held, id) else { return };
                delivery.record_failure(now, self.random.f64());
                self.calls.push(Call::Log(Note::Failed(error, delivery.failures)));
            }
            Event::Searched(nodes) => self.record_search(nodes, now),
            Event::Deleted(number, is_deleted) => self.record_deletion(number, is_deleted, now),
            Event::Watching { is_failing } => {
                self.watch_failing_since = is_failing.then(|| self.watch_failing_since.unwrap_or(now))
            }
            Event::Probed { is_answered: true } => self.cut_off = None,
            Event::Probed { is_answered: false } => self.cut_off = Some(Some(now + self.pause())),
            Event::Uptake(node, to) if is_untouched(&node, &to) => self.calls.push(Call::ReportNoAgent(node.name, to)),
            Event::Uptake(..) => {}
        }
    }

    fn advance(&mut self, clock: &Clock) -> Step<Self> {
        self.mind_kubernetes(clock);
        self.deliver(clock);
        let due = self.uptakes.extract_if(.., |(at, ..)| clock.reached(*at));
        self.calls.extend(due.map(|(_, node, to)| Call::ReadUptake(node, to)));
        let is_receiving = self.cut_off.is_none() && self.held.len() < MOST_HELD && clock.reached(self.receive_at);
        Step { calls: std::mem::take(&mut self.calls), watches: Vec::from_iter(is_receiving.then_some(Receiving)) }
    }
}
