//! A node's side of asking the leader: its request, the publications, and how long it waits for them.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use super::protocol::{Publication, Question, QuestionId, REQUEST_LIFETIME, Reply, Request};
use super::scope::Scope;
use crate::fleet::Clock;
use crate::model::AWS_CALL_TIMEOUT;
use crate::model::time::{Time, backoff, millis, seconds};

/// How long Kubernetes gets to answer before a node goes on without it.
pub const SILENCE: Duration = seconds(2);
/// Writes queue at the API server, so each draining node adds this.
const SILENCE_A_NODE: Duration = millis(8);
/// How long a leader gets to show progress. A dead one has been replaced by then.
const PATIENCE: Duration = seconds(9);
/// In a row. A node that has gone on alone may lack the rights, so after these it asks the leader again.
const MOST_OWN_FAILURES: u32 = 3;

#[derive(Default)]
pub struct Follower {
    pub publication: Option<Arc<Publication>>,
    is_publication_own: bool,
    /// When the node goes on alone, unless the leader shows progress.
    gives_up_at: Time,
    /// A leader or a Lease has answered since the node began to ask.
    has_contact: bool,
    own_failures: u32,
    watch_at: Time,
    watch_faults: u32,
    /// What is or may be on the Node.
    posted: Option<Request>,
    /// That is certain, since the last write succeeded.
    is_posted: bool,
    posting_since: Option<Time>,
    post_at: Time,
    post_faults: u32,
    /// The deregistrations that a leader has been asked for and has not answered.
    unanswered: BTreeSet<QuestionId>,
    /// Until then, a leader may still deregister for a question that was given up.
    quiet_from: Time,
}

impl Follower {
    pub fn begin(&mut self, now: Time) {
        self.publication = None;
        self.wait_anew(now);
    }

    pub fn wait_anew(&mut self, now: Time) {
        (self.gives_up_at, self.has_contact) = (now + SILENCE, false);
    }

    /// As the last leader counted it.
    pub fn draining_nodes(&self) -> Option<u32> {
        self.publication
            .as_ref()
            .filter(|publication| publication.leader.is_some() && !self.is_publication_own)
            .map(|publication| publication.draining_nodes)
    }

    pub fn has_given_up(&self, clock: &Clock) -> bool {
        let silence = SILENCE + SILENCE_A_NODE * self.draining_nodes().unwrap_or_default();
        clock.reached(self.gives_up_at) || self.posting_since.is_some_and(|since| clock.reached(since + silence))
    }

    pub fn give_up(&mut self, now: Time) {
        (self.gives_up_at, self.has_contact) = (self.gives_up_at.min(now), true);
    }

    /// There is a leader to wait for.
    pub fn record_contact(&mut self, now: Time) {
        if !self.has_contact {
            self.record_progress(now);
        }
    }

    pub fn record_progress(&mut self, now: Time) {
        let pause = self.publication.as_ref().map_or(0, |publication| publication.pause_millis.min(60_000));
        (self.gives_up_at, self.has_contact) = (now + PATIENCE + millis(pause) * 2, true);
    }

    /// For a call that the node made alone. Returns whether it now waits for the leader again.
    pub fn record_own_call(&mut self, has_failed: bool, now: Time) -> bool {
        self.own_failures = if has_failed { self.own_failures.saturating_add(1) } else { 0 };
        let asks_again = self.own_failures >= MOST_OWN_FAILURES && self.draining_nodes().is_some();
        if asks_again {
            self.own_failures = 0;
            self.record_progress(now);
        }
        asks_again
    }

    pub fn is_watching(&self, clock: &Clock) -> bool {
        clock.reached(self.watch_at)
    }

    /// Whether the publication has been read, or has been tried in vain.
    pub fn has_looked(&self) -> bool {
        self.publication.is_some() || self.watch_faults > 0
    }

    pub fn record_publication(&mut self, publication: Arc<Publication>, is_own: bool) {
        self.unanswered.retain(|id| publication.reply(*id).is_none_or(|reply| **reply != Reply::Done));
        (self.publication, self.is_publication_own, self.watch_faults) = (Some(publication), is_own, 0);
    }

    pub fn record_watch_failure(&mut self, now: Time, chance: f64) {
        self.watch_faults += 1;
        self.watch_at = now + backoff(self.watch_faults + 2, seconds(10), chance);
        if self.publication.is_none() {
            self.give_up(now);
        }
    }

    /// An earlier run left a request on the Node.
    pub fn record_leftover(&mut self, now: Time) {
        (self.posted, self.quiet_from) = (Some(Request::default()), now + REQUEST_LIFETIME + AWS_CALL_TIMEOUT);
    }

    pub fn record_post(&mut self, is_posted: bool, now: Time, chance: f64) {
        (self.posting_since, self.is_posted) = (None, is_posted);
        self.post_faults = if is_posted { 0 } else { self.post_faults + 1 };
        if is_posted {
            self.posted.take_if(|request| request.questions.is_empty());
        } else {
            self.post_at = now + backoff(self.post_faults + 2, seconds(30), chance);
            self.give_up(now);
        }
    }

    /// Whether a target that is registered now is safe from a late deregistration.
    pub fn may_register(&self, clock: &Clock) -> bool {
        clock.reached(self.quiet_from)
    }

    /// Returns what to write to the Node, where no questions means none. With `is_tidy` answered ones come off at once,
    /// and otherwise with the next write.
    pub fn advance(
        &mut self,
        clock: &Clock,
        scope: &Scope,
        questions: Vec<(QuestionId, Question)>,
        is_tidy: bool,
    ) -> Option<Request> {
        let is_wanted = |id: &QuestionId| questions.iter().any(|(wanted, _)| wanted == id);
        if self.unanswered.extract_if(.., |id| !is_wanted(id)).count() > 0 {
            (self.quiet_from, self.is_posted) = (clock.now + REQUEST_LIFETIME + AWS_CALL_TIMEOUT, false);
        }
        let led = self.publication.as_ref().filter(|publication| publication.leader.is_some());
        let is_due = match &self.posted {
            None => !questions.is_empty(),
            Some(posted) => {
                let has_lapsed =
                    !self.unanswered.is_empty() && led.is_some_and(|led| !led.valid().contains(&posted.publication));
                !self.is_posted
                    || has_lapsed
                    || questions.iter().any(|question| !posted.questions.contains(question))
                    || (is_tidy || led.is_some_and(|led| led.is_full)) && questions.len() < posted.questions.len()
            }
        };
        if !is_due || self.posting_since.is_some() || !clock.reached(self.post_at) {
            return None;
        }
        self.unanswered.extend(questions.iter().filter(|(_, question)| question.is_deregistration()).map(|(id, _)| id));
        let request = Request {
            publication: self.publication.as_ref().map_or(0, |publication| publication.number),
            scope: scope.clone(),
            questions,
        };
        (self.posted, self.posting_since) = (Some(request.clone()), Some(clock.now));
        Some(request)
    }
}
