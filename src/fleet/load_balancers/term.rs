//! One leader's time with the Lease: the other nodes' requests, and the publications that answer them.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;

use super::candidates::Candidates;
use super::protocol::{Publication, Question, QuestionId, REQUEST_LIFETIME, Reply, Request};
use super::scope::Scope;
use super::worker::Worker;
use crate::fleet::Clock;
use crate::model::time::{Time, millis, seconds};

/// The first calls wait this long at most to learn of every draining node.
const LISTING_WAIT: Duration = millis(500);
const SHORTEST_PAUSE: Duration = millis(100);
/// While a question is open, so that its node sees progress.
const HEARTBEAT: Duration = seconds(3);
const RETRY: Duration = seconds(1);
/// Each publication goes to every draining node, so publications are spaced to keep the API servers' traffic to this.
const BYTES_A_SECOND: u64 = 50_000_000;
/// Beside the quota of 3,000 groups, this keeps the ConfigMap under its 1 MiB.
const MOST_REPLY_BYTES: usize = 500_000;
const ID_BYTES: usize = 16;
const MOST_FAULTS: u32 = 3;

pub struct Term {
    began: Time,
    scope: Scope,
    /// By Node; `None` until they are listed.
    requests: Option<BTreeMap<String, Request>>,
    watch_at: Time,
    watch_faults: u32,
    /// The final ones, for as long as their questions are posted.
    replies: BTreeMap<QuestionId, Arc<Reply>>,
    /// The number of the last publication that each was on. A dead agent never collects its own, so they rotate.
    shown: BTreeMap<QuestionId, u64>,
    /// The latest publication's number.
    number: u64,
    /// When each of the latest publications was sent.
    sent: VecDeque<Time>,
    last_sent: Time,
    last_open: Time,
    pause: Duration,
    is_publishing: bool,
    was_full: bool,
    has_resigned: bool,
    /// The candidates and the open searches as the Lease was given up, after which the worker drops those searches.
    handover: Option<(Candidates, BTreeMap<QuestionId, Reply>)>,
    publish_faults: u32,
    pub has_news: bool,
}

impl Term {
    /// `earlier` is the last leader's publication, and `number` is random.
    pub fn new(scope: Scope, earlier: Option<&Publication>, number: u64, now: Time) -> Self {
        // A failure may have been that leader's alone.
        let is_lasting = |reply: &Reply| reply.is_final() && !matches!(reply, Reply::Failed(_));
        let lasting =
            earlier.iter().flat_map(|publication| &publication.replies).filter(|(reply, _)| is_lasting(reply));
        Self {
            began: now,
            scope,
            requests: None,
            watch_at: now,
            watch_faults: 0,
            replies: lasting.flat_map(|(reply, ids)| ids.iter().map(|id| (*id, reply.clone()))).collect(),
            shown: BTreeMap::new(),
            number,
            sent: VecDeque::new(),
            last_sent: now,
            last_open: now,
            pause: Duration::ZERO,
            is_publishing: false,
            was_full: false,
            has_resigned: false,
            handover: None,
            publish_faults: 0,
            has_news: false,
        }
    }

    pub fn is_ready(&self, clock: &Clock) -> bool {
        self.requests.is_some() || clock.reached(self.began + LISTING_WAIT)
    }

    pub fn is_watching(&self, clock: &Clock) -> bool {
        clock.reached(self.watch_at)
    }

    pub fn is_publishing(&self) -> bool {
        self.is_publishing
    }

    /// Its last publication has gone out.
    pub fn has_ended(&self) -> bool {
        self.has_resigned
    }

    /// It cannot hear the other nodes, or cannot answer them.
    pub fn is_failing(&self) -> bool {
        self.watch_faults.max(self.publish_faults) >= MOST_FAULTS
    }

    /// With the leader.
    pub fn draining_nodes(&self, own_node: Option<&String>) -> u32 {
        let nodes = self.requests.iter().flat_map(BTreeMap::keys);
        nodes.filter(|node| Some(*node) != own_node).count() as u32 + 1
    }

    pub fn list(&mut self, requests: BTreeMap<String, Request>) {
        self.has_news |= !requests.is_empty();
        (self.requests, self.watch_faults) = (Some(requests), 0);
    }

    pub fn change(&mut self, node: String, request: Option<Request>, now: Time) {
        // A request that has lapsed is made again once its node sees a newer publication.
        let has_lapsed = request.as_ref().is_some_and(|request| !self.valid(now).contains(&request.publication));
        self.has_news |= has_lapsed || self.was_full;
        let Some(requests) = &mut self.requests else { return };
        requests.remove(&node);
        requests.extend(request.map(|request| (node, request)));
    }

    pub fn record_watch_failure(&mut self, now: Time) {
        (self.requests, self.watch_at, self.watch_faults) = (None, now + RETRY, self.watch_faults + 1);
        // The next listing is from a cache, and may show a request that has since been withdrawn.
        self.sent.clear();
    }

    pub fn record_publication(&mut self, is_published: bool) {
        self.is_publishing = false;
        self.publish_faults = if is_published { 0 } else { self.publish_faults + 1 };
        if !is_published {
            (self.has_news, self.pause) = (true, self.pause.max(RETRY));
        }
    }

    pub fn record_reply(&mut self, id: QuestionId, reply: Arc<Reply>) {
        self.replies.insert(id, reply);
        self.has_news = true;
    }

    fn posted(&self) -> impl Iterator<Item = (&Request, QuestionId, &Question)> {
        let requests = self.requests.iter().flat_map(BTreeMap::values).filter(|request| request.scope == self.scope);
        requests.flat_map(|request| request.questions.iter().map(move |(id, question)| (request, *id, question)))
    }

    /// Or had some a moment ago: a node whose request has just lapsed learns that from the next publication.
    pub fn has_open_questions(&mut self, now: Time) -> bool {
        if self.open_questions(now).next().is_some() {
            self.last_open = now;
        }
        now < self.last_open + HEARTBEAT * 2 + self.pause
            && self.posted().any(|(_, id, _)| !self.replies.contains_key(&id))
    }

    /// Those to work on. A deregistration counts only while its request is fresh, so that none is made late.
    pub fn open_questions(&self, now: Time) -> impl Iterator<Item = (QuestionId, &Question)> {
        let valid = self.valid(now);
        self.posted()
            .filter(move |(request, _, question)| !question.is_deregistration() || valid.contains(&request.publication))
            .filter(|(_, id, _)| !self.replies.contains_key(id))
            .map(|(_, id, question)| (id, question))
    }

    fn valid(&self, now: Time) -> RangeInclusive<u64> {
        self.number + 1 - self.sent.iter().filter(|sent| now < **sent + REQUEST_LIFETIME).count() as u64..=self.number
    }

    /// Keeps how far the searches have come, so that the next leader need not read every candidate again.
    pub fn hand_over(self, worker: &Worker, own: &[QuestionId]) -> Self {
        let open = self.posted().map(|(_, id, _)| id).chain(own.iter().copied());
        let progress = open.filter_map(|id| Some((id, worker.progress(id)?))).collect();
        Self { handover: Some((worker.candidates().clone(), progress)), ..self }
    }

    pub fn is_publication_due(&mut self, clock: &Clock, is_searching: bool) -> bool {
        let is_beat_due = (is_searching || self.has_open_questions(clock.now))
            && clock.reached(self.last_sent + HEARTBEAT + self.pause);
        !self.is_publishing && (self.has_news || is_beat_due) && clock.reached(self.last_sent + self.pause)
    }

    /// `own` are the leader's own searches, whose progress it would need if it lost the Lease.
    pub fn publish(
        &mut self,
        leader: Option<&str>,
        draining_nodes: u32,
        worker: &Worker,
        own: &[QuestionId],
        now: Time,
    ) -> Publication {
        let posted: BTreeSet<QuestionId> = self.posted().map(|(_, id, _)| id).chain(own.iter().copied()).collect();
        if self.requests.is_some() {
            self.replies.retain(|id, _| posted.contains(id));
        }
        let (replies, is_full) = self.fit_replies(&posted, worker);
        self.sent.retain(|sent| now < *sent + REQUEST_LIFETIME);
        self.sent.push_back(now);
        self.number += 1;
        self.shown.retain(|id, _| posted.contains(id));
        self.shown.extend(
            replies.iter().filter(|(reply, _)| reply.is_final()).flat_map(|(_, ids)| ids).map(|id| (*id, self.number)),
        );
        let mut publication = Publication {
            leader: leader.map(str::to_owned),
            number: self.number,
            oldest_valid: *self.valid(now).start(),
            draining_nodes,
            is_working: worker.is_working(now),
            is_full,
            candidates: self.handover.as_ref().map_or(worker.candidates(), |(candidates, _)| candidates).clone(),
            replies: replies.into_iter().collect(),
            ..Publication::default()
        };
        self.pause =
            millis(u64::from(draining_nodes) * size(&publication) as u64 * 1000 / BYTES_A_SECOND).max(SHORTEST_PAUSE);
        publication.pause_millis = self.pause.as_millis() as u64;
        (self.last_sent, self.is_publishing, self.has_news) = (now, true, false);
        (self.was_full, self.has_resigned) = (is_full, leader.is_none());
        publication
    }

    /// As many as there is room for, the final ones first, and whether any is left out.
    fn fit_replies(
        &self,
        posted: &BTreeSet<QuestionId>,
        worker: &Worker,
    ) -> (BTreeMap<Arc<Reply>, Vec<QuestionId>>, bool) {
        let open = posted.iter().filter(|id| !self.replies.contains_key(id));
        let progress = |id: &QuestionId| {
            self.handover.as_ref().map_or_else(|| worker.progress(*id), |(_, kept)| kept.get(id).cloned())
        };
        let open = open.map(|id| (*id, Arc::new(progress(id).unwrap_or(Reply::Pending))));
        let (mut replies, mut bytes) = (BTreeMap::<Arc<Reply>, Vec<QuestionId>>::new(), 0);
        let mut settled: Vec<_> = self.replies.iter().map(|(id, reply)| (*id, reply.clone())).collect();
        settled.sort_by_key(|(id, _)| self.shown.get(id));
        for (id, reply) in settled.into_iter().chain(open) {
            let is_new = !replies.contains_key(&reply);
            bytes += ID_BYTES + if is_new { size(&reply) } else { 0 };
            if bytes > MOST_REPLY_BYTES && !replies.is_empty() {
                break;
            }
            replies.entry(reply).or_default().push(id);
        }
        replies.values_mut().for_each(|ids| ids.sort_unstable());
        (replies, bytes > MOST_REPLY_BYTES)
    }
}

fn size(value: &impl Serialize) -> usize {
    serde_json::to_vec(value).map_or(0, |text| text.len())
}
