//! An agent's part in the fleet's calls to Elastic Load Balancing.
//!
//! One `DeregisterTargets` call takes many targets, and one `DescribeTargetHealth` answer has them all. So nodes that
//! drain together elect one of themselves, which makes the calls for all. A node that gets no answer makes its own.

mod batches;
mod calls;
mod candidates;
mod clients;
mod discovery;
mod follower;
mod pace;
pub mod protocol;
mod scope;
mod term;
mod worker;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::election::{Election, Standing};
use super::{Clock, Machine, Step};
use crate::model::time::{Time, millis, seconds};
use crate::model::{Action, LeaseCall, LeaseOutcome, Observation, Office};
use clients::Clients;
use follower::Follower;
use protocol::{Publication, Question, QuestionId, Reply, Request, Search};
use term::Term;
use worker::Worker;

pub use calls::{AwsCall, AwsOutcome, Read};
pub use candidates::Candidates;
pub use clients::{ClientId, Order, Situation, is_for_fleet};
pub use pace::pass_time;
pub use scope::{Scope, is_named};

/// A drain's calls come in bursts, so the Lease, the watch and the request outlast the last by this long.
const LINGER: Duration = seconds(30);
/// A leader that resigned because its calls failed does not stand again for this long.
const BAN: Duration = seconds(60);
/// Reads of Auto Scaling wait this long at most to learn how many nodes drain.
const COUNT_WAIT: Duration = seconds(5);
/// Each node past the first few adds this to the time over which draining nodes first read Auto Scaling.
const AUTO_SCALING_SPACING: Duration = millis(100);
const FEW_NODES: u32 = 10;
/// Half of the shortest heartbeat timeout, since a hook's first heartbeat needs those reads.
const LONGEST_HOOK_SPREAD: Duration = seconds(15);

#[derive(Debug)]
pub enum Event {
    Order(ClientId, Order),
    /// Learn which groups hold the cluster's nodes, unless that is under way or, but for a repeat, known.
    DiscoverCluster {
        is_repeat: bool,
    },
    /// The instances and addresses of its Nodes.
    Cluster(Vec<String>),
    Lease(LeaseOutcome),
    Aws(AwsCall, AwsOutcome),
    Posted(bool),
    Published(bool),
    Publication(Arc<Publication>),
    Requests(BTreeMap<String, Request>),
    Request(String, Option<Request>),
    WatchFailed(Watch),
}

#[derive(Debug)]
pub enum Call {
    Tell(ClientId, Observation),
    /// The drain's own call, whose answer goes straight to it.
    Execute(ClientId, Action),
    Aws(AwsCall),
    Lease(LeaseCall),
    /// To that Node. A request with no questions comes off.
    Post(String, Request),
    /// With whether it takes the place of version 1's entry.
    Publish(Arc<Publication>, bool),
    ListCluster,
    Log(Change),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Change {
    Leading,
    Resigned { is_failing: bool },
    Alone,
    FirstDiscoveryOver { was_own: bool },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Watch {
    Publication,
    Requests,
}

enum First {
    Wanted { is_repeat: bool },
    ListingCluster,
    Searching(QuestionId, Question),
    Ending,
}

pub struct Member {
    identity: String,
    /// If not, as in a dry run, it writes nothing to Kubernetes.
    may_share: bool,
    random: fastrand::Rng,
    /// From when the reads of Auto Scaling are spread, and over how many nodes.
    spread: Option<(Time, u32)>,
    /// From 0 to 1, among the nodes that drain together.
    place: f64,
    clients: Clients,
    node: Option<String>,
    /// Since when it has had questions, and when it last had one.
    active: Option<(Time, Time)>,
    first: Option<First>,
    /// This agent has begun the search for `first` itself.
    has_searched: bool,
    election: Election,
    banned_until: Time,
    term: Option<Term>,
    /// A term whose Lease is being freed, and whose last publication follows.
    ending: Option<Term>,
    /// The number of the last publication that it published.
    last_published: Option<u64>,
    follower: Follower,
    is_alone: bool,
    worker: Worker,
}

impl Member {
    pub fn new(identity: &str, scope: Scope, may_share: bool, seed: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        Self {
            identity: identity.to_owned(),
            may_share,
            place: random.f64(),
            random,
            clients: Clients::default(),
            node: None,
            active: None,
            spread: None,
            first: None,
            has_searched: false,
            election: Election::new(Office::LOAD_BALANCERS, identity),
            banned_until: Time::default(),
            term: None,
            ending: None,
            last_published: None,
            follower: Follower::default(),
            is_alone: false,
            worker: Worker::new(scope),
        }
    }

    /// Small enough for any JSON reader.
    fn new_number(&mut self) -> u64 {
        self.random.u64(1..1 << 48)
    }

    fn take_order(&mut self, client: ClientId, order: Order, now: Time) {
        if let (Order::Situation(Situation { node: Some((name, has_request)), .. }), None) = (&order, &self.node) {
            self.node = Some(name.clone());
            if *has_request {
                self.follower.record_leftover(now);
            }
        }
        let (id, was_idle) = (self.new_number(), self.clients.open.is_empty());
        self.clients.take(client, order, id, now);
        if was_idle && !self.clients.open.is_empty() && self.active.is_some() && !self.is_alone {
            self.follower.wait_anew(now);
        }
    }

    fn is_own(&self, publication: &Publication) -> bool {
        self.last_published.is_some_and(|last| last.wrapping_sub(publication.number) < 1 << 20)
    }

    fn take_publication(&mut self, publication: Arc<Publication>, now: Time) {
        let before = self.follower.publication.as_ref().map(|before| before.number);
        let is_live = before.is_some_and(|number| number != publication.number);
        self.follower.record_publication(publication.clone(), self.is_own(&publication));
        if matches!(self.first, Some(First::Wanted { is_repeat }) if is_live || publication.candidates.whole && !is_repeat)
        {
            self.first = Some(First::Ending);
        }
        if self.term.is_some() || self.is_own(&publication) {
            return;
        }
        if is_live && publication.leader.is_none() {
            self.election.look_by(now + (millis(10) * publication.draining_nodes).min(seconds(1)).mul_f64(self.place));
        }
        if publication.candidates.scope != self.worker.candidates().scope {
            // It may be in another account, where our load balancers would seem to have been deleted.
            if is_live && publication.leader.is_some() {
                self.follower.give_up(now);
            }
            return;
        }
        let replies: Vec<_> = self.clients.open.keys().filter_map(|id| Some((*id, publication.reply(*id)?))).collect();
        let is_progress =
            |reply: &Reply| publication.is_working || reply.is_final() && !matches!(reply, Reply::Failed(_));
        if is_live && (publication.is_full || replies.iter().any(|(_, reply)| is_progress(reply))) {
            self.follower.record_progress(now);
        }
        for (id, reply) in replies {
            match (&**reply, self.clients.open.get_mut(&id)) {
                (Reply::Failed(_), Some(open)) => open.is_local = true,
                (Reply::Found(found), Some(open)) => {
                    open.is_local = found.is_stuck;
                    self.clients.answer(id, reply);
                }
                _ => self.clients.answer(id, reply),
            }
        }
    }

    fn collect_replies(&mut self) {
        for (id, reply) in std::mem::take(&mut self.worker.replies) {
            let is_own = self.clients.open.contains_key(&id);
            self.clients.answer(id, &reply);
            if matches!(self.first, Some(First::Searching(first, _)) if first == id) {
                self.first = Some(First::Ending);
            }
            if let Some(term) = self.term.as_mut().filter(|_| !is_own || matches!(*reply, Reply::Found(_))) {
                term.record_reply(id, reply);
            }
        }
        let has_news = std::mem::take(&mut self.worker.has_news);
        self.term.iter_mut().for_each(|term| term.has_news |= has_news);
    }

    fn draining_nodes(&self) -> u32 {
        self.term
            .as_ref()
            .map(|term| term.draining_nodes(self.node.as_ref()))
            .or(self.follower.draining_nodes())
            .unwrap_or(1)
    }

    fn can_lead(&self) -> bool {
        self.clients.all.values().any(|client| client.situation.can_lead)
    }

    /// Returns whether it has work now, or had some a moment ago.
    fn stay_active(&mut self, clock: &Clock) -> bool {
        let has_work = !self.clients.open.is_empty() || self.first.is_some();
        match &mut self.active {
            Some((_, last)) if has_work => *last = clock.now,
            None if has_work => {
                (self.active, self.election.standing) = (Some((clock.now, clock.now)), Standing::Unknown);
                self.follower.begin(clock.now);
                self.election.look_by(clock.now);
            }
            _ => {}
        }
        let lingers = self.can_lead();
        self.active.take_if(|(_, last)| !has_work && (!lingers || clock.reached(*last + LINGER)));
        self.active.is_some()
    }

    /// Stands for the Lease while it has questions, and keeps it while it lingers.
    fn elect(&mut self, clock: &Clock, is_active: bool, calls: &mut Vec<Call>) {
        let is_failing = self.worker.take_failure() || self.term.as_ref().is_some_and(Term::is_failing);
        if is_failing {
            self.banned_until = clock.now + BAN;
        }
        let may_stand = self.may_share && self.ending.is_none() && (!is_active || clock.reached(self.banned_until));
        let is_seeking = !self.clients.open.is_empty() || !matches!(self.first, None | Some(First::Ending));
        let is_staying = self.term.is_some() && (is_active && self.can_lead() || self.worker.is_deregistering());
        let pause =
            (millis(2) * self.draining_nodes()).clamp(millis(700), seconds(3)).mul_f64(1.0 + self.random.f64() / 2.0);
        calls.extend(self.election.advance(clock, may_stand && (is_seeking || is_staying), pause).map(Call::Lease));

        match (self.election.is_leading(clock), &self.election.standing) {
            (true, _) if self.term.is_none() && self.follower.has_looked() => {
                let number = self.new_number();
                self.term = Some(Term::new(
                    self.worker.candidates().scope.clone(),
                    self.follower.publication.as_deref(),
                    number,
                    clock.now,
                ));
                calls.push(Call::Log(Change::Leading));
            }
            (true, _) => {}
            (false, standing) if self.term.is_some() => {
                let has_resigned = *standing == Standing::Unknown && !self.election.has_lapsed();
                self.ending = self
                    .term
                    .take()
                    .filter(|_| has_resigned)
                    .map(|term| term.hand_over(&self.worker, &self.clients.searches()));
                self.follower.give_up(clock.now);
                calls.push(Call::Log(Change::Resigned { is_failing: clock.now < self.banned_until }));
            }
            (false, Standing::Following) => self.follower.record_contact(clock.now),
            (false, Standing::Unavailable(_)) if self.follower.draining_nodes().is_none() => {
                self.follower.give_up(clock.now)
            }
            (false, _) => {}
        }
    }

    fn discover_first(&mut self, clock: &Clock, calls: &mut Vec<Call>) {
        let has_lost = self.term.is_none() && matches!(self.first, Some(First::ListingCluster | First::Searching(..)));
        let is_barred = clock.now < self.banned_until || matches!(self.election.standing, Standing::Unavailable(_));
        let is_stuck = |id: QuestionId| matches!(self.worker.progress(id), Some(Reply::Found(found)) if found.is_stuck);
        let is_stuck = matches!(self.first, Some(First::Searching(id, _)) if is_stuck(id));
        if self.first.is_some() && (has_lost || is_barred || is_stuck) {
            self.first = Some(First::Ending);
        }
        match &self.first {
            Some(First::Ending) if self.ending.is_none() && (self.election.is_idle() || self.can_lead()) => {
                self.first = None;
                calls.push(Call::Log(Change::FirstDiscoveryOver { was_own: std::mem::take(&mut self.has_searched) }));
            }
            Some(First::Wanted { .. }) if self.term.is_some() => {
                (self.first, self.has_searched) = (Some(First::ListingCluster), true);
                calls.push(Call::ListCluster);
            }
            _ => {}
        }
    }

    /// Makes the calls for everyone as the leader, and otherwise only for what no leader answers.
    fn work(&mut self, clock: &Clock, calls: &mut Vec<Call>) {
        let is_ready = self.term.as_ref().is_some_and(|term| term.is_ready(clock));
        let has_own = !self.clients.open.is_empty();
        let was_alone = self.is_alone;
        self.is_alone = match (self.may_share, has_own) {
            _ if self.term.is_some() || self.active.is_none() => false,
            (false, _) => self.follower.has_looked() || self.follower.has_given_up(clock),
            (true, true) => self.follower.has_given_up(clock),
            (true, false) => was_alone,
        };
        if self.may_share && self.is_alone && !was_alone {
            self.worker.forgo_burst(clock.now);
            calls.push(Call::Log(Change::Alone));
        }
        // Work that is under way goes on while a new term lists the requests.
        let is_local = is_ready || self.is_alone || self.term.is_some() && !self.worker.is_idle();
        // A deregistration stays with the agent that began it, since a second might start the delay again.
        let deregistrations = self.clients.open.values_mut().filter(|open| open.question.is_deregistration());
        deregistrations.for_each(|open| open.is_local |= is_local);
        let own = self.clients.open.iter().filter(|(_, open)| is_local || open.is_local);
        let mut questions: BTreeMap<QuestionId, &Question> = own.map(|(id, open)| (*id, &open.question)).collect();
        if let Some(term) = self.term.as_ref().filter(|_| is_ready) {
            questions.extend(term.open_questions(clock.now));
            if let Some(First::Searching(id, question)) = &self.first {
                questions.insert(*id, question);
            }
        }
        if let Some(publication) =
            self.follower.publication.as_ref().filter(|publication| !questions.is_empty() && !self.is_own(publication))
        {
            self.worker.inherit(publication, clock.now);
        }
        self.worker.set_questions(&questions, clock.now);
        let is_shared = self.term.is_some() && self.draining_nodes() > 1;
        let may_deregister = !is_shared || !self.election.is_overdue(clock.now);
        calls.extend(self.worker.advance(clock, is_shared, may_deregister).into_iter().map(Call::Aws));
        self.collect_replies();
        for id in self.clients.searches() {
            self.worker.progress(id).into_iter().for_each(|progress| self.clients.answer(id, &progress));
        }
    }

    fn publish(&mut self, clock: &Clock, calls: &mut Vec<Call>) {
        let (draining_nodes, own) = (self.draining_nodes(), self.clients.searches());
        let is_searching = !own.is_empty() || matches!(self.first, Some(First::Searching(..)));
        let is_due =
            self.term.as_mut().is_some_and(|term| term.is_ready(clock) && term.is_publication_due(clock, is_searching));
        let publication = match (&mut self.term, &mut self.ending) {
            (Some(term), _) if is_due => {
                term.publish(Some(&self.identity), draining_nodes, &self.worker, &own, clock.now)
            }
            (_, Some(term)) if self.election.is_idle() && !term.is_publishing() => {
                term.publish(None, term.draining_nodes(self.node.as_ref()), &self.worker, &own, clock.now)
            }
            _ => return,
        };
        let is_migration = self.follower.publication.as_ref().is_some_and(|publication| publication.is_of_version_1);
        self.last_published = Some(publication.number);
        calls.push(Call::Publish(Arc::new(publication), is_migration));
    }

    fn post(&mut self, clock: &Clock, calls: &mut Vec<Call>) {
        let is_asking =
            self.term.is_none() && (self.election.standing == Standing::Following || clock.now < self.banned_until);
        let is_shared = |open: &clients::Open| !(open.question.is_deregistration() && open.is_local);
        let shared = self.clients.open.iter().filter(|(_, open)| is_asking && is_shared(open));
        let questions = shared.map(|(id, open)| (*id, open.question.clone())).collect();
        let is_tidy = self.term.is_some() || self.active.is_none();
        if let Some(node) = self.node.as_ref().filter(|_| self.may_share) {
            calls.extend(
                self.follower
                    .advance(clock, &self.worker.candidates().scope, questions, is_tidy)
                    .map(|request| Call::Post(node.clone(), request)),
            );
        }
    }

    /// Lets the drains' own calls go: registrations once nothing can undo them, and reads of Auto Scaling spread out.
    fn release_held(&mut self, clock: &Clock, calls: &mut Vec<Call>) {
        // A count from before the leader saw this node's request may lack most of the others too.
        let is_seen =
            |publication: &Arc<Publication>| self.clients.open.keys().any(|id| publication.reply(*id).is_some());
        let is_counted = self.is_alone
            || self.clients.open.is_empty()
            || self.follower.draining_nodes().is_some() && self.follower.publication.as_ref().is_some_and(is_seen)
            || self.term.as_ref().is_some_and(|term| term.is_ready(clock));
        // The count falls as nodes finish, which must not let the others' reads go all at once.
        let earlier = self.spread.filter(|_| self.active.is_some() || !self.clients.held.is_empty());
        let begun = earlier.or(self.active.map(|(since, _)| (since, 0)));
        self.spread = begun.map(|(since, most)| (since, most.max(self.draining_nodes())));
        let Clients { held, all, .. } = &mut self.clients;
        let is_due = |(client, action): &mut (ClientId, Action)| match (action, self.spread) {
            (Action::Register(..), _) => self.follower.may_register(clock) && !self.worker.is_deregistering(),
            (_, Some((since, _))) if self.may_share && !is_counted && !clock.reached(since + COUNT_WAIT) => false,
            (_, Some((since, nodes))) => {
                let spread = AUTO_SCALING_SPACING * nodes.saturating_sub(FEW_NODES);
                let has_hook = all.get(client).is_some_and(|client| client.situation.has_hook);
                clock.reached(
                    since + if has_hook { spread.min(LONGEST_HOOK_SPREAD) } else { spread }.mul_f64(self.place),
                )
            }
            (_, None) => true,
        };
        calls.extend(held.extract_if(.., is_due).map(|(client, action)| Call::Execute(client, action)));
    }

    fn tell(&mut self, calls: &mut Vec<Call>) {
        let draining_nodes = self.draining_nodes();
        for (id, client) in self.clients.all.iter_mut().filter(|(_, client)| client.told_draining != draining_nodes) {
            client.told_draining = draining_nodes;
            calls.push(Call::Tell(*id, Observation::DrainingNodes(draining_nodes)));
        }
        calls.extend(self.clients.news.drain(..).map(|(client, news)| Call::Tell(client, news)));
    }
}

impl Machine for Member {
    type Event = Event;
    type Call = Call;
    type Watch = Watch;

    fn observe(&mut self, event: Event, now: Time) {
        let chance = self.random.f64();
        match (event, &mut self.term) {
            (Event::Order(client, order), _) => self.take_order(client, order, now),
            (Event::DiscoverCluster { is_repeat }, _) => self.first = Some(First::Wanted { is_repeat }),
            (Event::Cluster(addresses), _) if matches!(self.first, Some(First::ListingCluster)) => {
                let search = Search { addresses, is_first: true, ..Search::default() };
                self.first = Some(First::Searching(self.new_number(), Question::Discover(Box::new(search))));
            }
            (Event::Lease(outcome), _) => self.election.record(outcome, now),
            (Event::Aws(call, outcome), _) => {
                // A search would have to start over, and the leader has been asked for it in any case.
                if self.is_alone && self.clients.searches().is_empty() {
                    self.is_alone = !self.follower.record_own_call(matches!(outcome, AwsOutcome::Failed(_)), now);
                }
                self.worker.record(call, outcome, now, chance);
                self.collect_replies();
            }
            (Event::Posted(is_posted), _) => self.follower.record_post(is_posted, now, chance),
            (Event::Published(is_published), Some(term)) => term.record_publication(is_published),
            (Event::Published(is_published), None) => {
                self.ending.iter_mut().for_each(|term| term.record_publication(is_published));
                self.ending.take_if(|term| term.has_ended());
            }
            (Event::Publication(publication), _) => self.take_publication(publication, now),
            (Event::WatchFailed(Watch::Publication), _) => self.follower.record_watch_failure(now, chance),
            (Event::Requests(requests), Some(term)) => term.list(requests),
            (Event::Request(node, request), Some(term)) => term.change(node, request, now),
            (Event::WatchFailed(Watch::Requests), Some(term)) => term.record_watch_failure(now),
            (Event::Cluster(_) | Event::Requests(_) | Event::Request(..) | Event::WatchFailed(_), _) => {}
        }
    }

    fn advance(&mut self, clock: &Clock) -> Step<Self> {
        let mut calls = Vec::new();
        self.clients.time_out(clock);
        if let (Some(term), Some((_, last))) = (&mut self.term, &mut self.active)
            && term.has_open_questions(clock.now)
        {
            *last = clock.now;
        }
        let is_active = self.stay_active(clock);
        self.elect(clock, is_active, &mut calls);
        self.discover_first(clock, &mut calls);
        self.work(clock, &mut calls);
        self.publish(clock, &mut calls);
        self.post(clock, &mut calls);
        self.release_held(clock, &mut calls);
        self.tell(&mut calls);
        if !calls.is_empty() {
            // What a later stage has changed may let an earlier one go on.
            clock.reached(clock.now + millis(1));
        }
        let publication = (is_active && self.follower.is_watching(clock)).then_some(Watch::Publication);
        let requests = self.term.as_ref().filter(|term| term.is_watching(clock)).map(|_| Watch::Requests);
        Step { calls, watches: publication.into_iter().chain(requests).collect() }
    }
}
