//! Turns questions into as few calls as will answer them: everyone's for the leader, and its own for a node alone.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use super::batches::Batches;
use super::calls::{AwsCall, AwsOutcome, Read};
use super::candidates::Candidates;
use super::discovery::{Discovery, Members, without_own_id};
use super::pace::{Gathering, Pace};
use super::protocol::{Publication, Question, QuestionId, Reply};
use super::scope::Scope;
use crate::fleet::Clock;
use crate::model::time::{Time, seconds};
use crate::model::{TargetGroup, TargetHealth};

/// Of reads, and of deregistrations. One answer can hold thousands of targets.
const PARALLEL_CALLS: usize = 4;
/// Between two answers from AWS, while there are open questions and all is well.
const LONGEST_LULL: Duration = seconds(4);
/// The share of the reads that each kind is sure of, so that none can starve another.
const READ_ORDER: [ReadKind; 5] =
    [ReadKind::Asked, ReadKind::Likely, ReadKind::Asked, ReadKind::Likely, ReadKind::Remaining];

#[derive(Clone, Copy)]
enum ReadKind {
    Asked,
    Likely,
    Remaining,
}

pub struct Worker {
    discovery: Discovery,
    batches: Batches,
    open: BTreeSet<QuestionId>,
    asked: BTreeMap<QuestionId, AskedRead>,
    /// The publication that the candidates came from, until they change. Its searches can go on where they were.
    inherited: Option<Arc<Publication>>,
    inherited_number: Option<u64>,
    /// Each with the count at which it began.
    reading: BTreeMap<Read, u64>,
    read_pace: Pace,
    deregistration_pace: Pace,
    new_searches: Gathering,
    new_reads: Gathering,
    new_deregistrations: Gathering,
    /// What has failed since the last read that worked, and since the last deregistration.
    failed_reads: BTreeSet<Read>,
    failed_groups: BTreeSet<TargetGroup>,
    last_answer: Time,
    is_shared: bool,
    /// The final replies, until they are taken.
    pub replies: Vec<(QuestionId, Arc<Reply>)>,
    /// A search has found a target or met a fault.
    pub has_news: bool,
}

struct AskedRead {
    read: Read,
    instances: Vec<String>,
    /// The count of calls when it came.
    since: u64,
    is_due: bool,
}

impl Worker {
    pub fn new(scope: Scope) -> Self {
        Self {
            discovery: Discovery::new(Candidates::new(scope)),
            batches: Batches::default(),
            open: BTreeSet::new(),
            asked: BTreeMap::new(),
            inherited: None,
            inherited_number: None,
            reading: BTreeMap::new(),
            read_pace: Pace::READS,
            deregistration_pace: Pace::DEREGISTRATIONS,
            new_searches: Gathering::default(),
            new_reads: Gathering::default(),
            new_deregistrations: Gathering::default(),
            failed_reads: BTreeSet::new(),
            failed_groups: BTreeSet::new(),
            last_answer: Time::EPOCH,
            is_shared: false,
            replies: Vec::new(),
            has_news: false,
        }
    }

    pub fn candidates(&self) -> &Candidates {
        &self.discovery.candidates
    }

    pub fn is_idle(&self) -> bool {
        self.open.is_empty() && self.reading.is_empty()
    }

    pub fn is_working(&self, now: Time) -> bool {
        now < self.last_answer + LONGEST_LULL
    }

    pub fn is_deregistering(&self) -> bool {
        self.batches.calls_under_way() > 0
    }

    /// Different calls fail one after another, so the fault is more likely this agent's than one group's.
    pub fn take_failure(&mut self) -> bool {
        let is_failing = self.failed_reads.len() > 1 || self.failed_groups.len() > 1;
        if is_failing {
            (self.failed_reads, self.failed_groups) = Default::default();
        }
        is_failing
    }

    /// Goes on from what another agent has published, unless work of its own is under way.
    pub fn inherit(&mut self, publication: &Arc<Publication>, now: Time) {
        if self.is_idle()
            && publication.candidates.scope == self.candidates().scope
            && self.inherited_number != Some(publication.number)
        {
            self.discovery = Discovery::new(publication.candidates.clone());
            (self.inherited, self.inherited_number) = (Some(publication.clone()), Some(publication.number));
            if publication.replies.iter().any(|(reply, _)| matches!(&**reply, Reply::Found(_)) && !reply.is_final()) {
                self.read_pace.forgo_burst(now);
            }
        }
    }

    /// For an agent that cannot share, and so cannot know how many others read too.
    pub fn forgo_burst(&mut self, now: Time) {
        self.read_pace.forgo_burst(now);
    }

    /// Makes these the open questions. Any other is dropped, and no further call is made for it.
    pub fn set_questions(&mut self, questions: &BTreeMap<QuestionId, &Question>, now: Time) {
        self.retain(|id| questions.contains_key(&id));
        for (id, question) in questions {
            match (self.open.insert(*id), question) {
                (true, _) => self.add(*id, question, now),
                (false, Question::Discover(search)) => self.discovery.set_attached(*id, &search.attached),
                (false, _) => {}
            }
        }
    }

    fn retain(&mut self, is_kept: impl Fn(QuestionId) -> bool + Copy) {
        if self.open.extract_if(.., |id| !is_kept(*id)).count() > 0 {
            self.asked.retain(|id, _| is_kept(*id));
            self.discovery.retain(is_kept);
            self.batches.retain(is_kept);
        }
    }

    fn add(&mut self, id: QuestionId, question: &Question, now: Time) {
        let (read, instances) = match question {
            Question::Discover(search) => {
                let earlier = self.inherited.as_ref().and_then(|publication| publication.reply(id));
                let earlier =
                    earlier.and_then(|reply| if let Reply::Found(found) = &**reply { Some(found) } else { None });
                self.discovery.add(id, search, earlier);
                return self.new_searches.add(now);
            }
            Question::Deregister(_, targets) if targets.is_empty() => {
                return self.settle(vec![(id, Reply::Done.into())]);
            }
            Question::Deregister(group, targets) => {
                self.batches.add(id, group, targets);
                return self.new_deregistrations.add(now);
            }
            Question::Targets(group, instances) => (Read::Targets(group.clone()), instances.clone()),
            Question::Delay(group) => (Read::Delay(group.clone()), Vec::new()),
            Question::Summary(group) => (Read::Summary(group.clone()), Vec::new()),
        };
        self.asked.insert(id, AskedRead { read, instances, since: self.candidates().count, is_due: false });
        self.new_reads.add(now);
    }

    fn settle(&mut self, replies: Vec<(QuestionId, Arc<Reply>)>) {
        let settled: BTreeSet<QuestionId> = replies.iter().map(|(id, _)| *id).collect();
        self.retain(|id| !settled.contains(&id));
        self.replies.extend(replies);
    }

    /// How far an open search has come.
    pub fn progress(&self, id: QuestionId) -> Option<Reply> {
        self.discovery.found(id).map(Reply::Found)
    }

    pub fn advance(&mut self, clock: &Clock, is_shared: bool, may_deregister: bool) -> Vec<AwsCall> {
        self.is_shared = is_shared;
        if self.new_searches.release(clock, is_shared) {
            self.discovery.make_due();
            self.settle_searches();
        }
        if self.new_reads.release(clock, is_shared) {
            self.asked.values_mut().for_each(|asked| asked.is_due = true);
        }
        if self.new_deregistrations.release(clock, is_shared) {
            self.batches.make_due();
        }
        let mut calls = Vec::new();
        while may_deregister
            && self.batches.calls_under_way() < PARALLEL_CALLS
            && self.batches.has_due()
            && self.deregistration_pace.allows(clock)
        {
            self.deregistration_pace.book(1, clock.now);
            calls.extend(self.batches.next().map(|(group, targets)| AwsCall::Deregister(group, targets)));
        }
        while !self.open.is_empty()
            && self.reading.len() < PARALLEL_CALLS
            && self.read_pace.allows(clock)
            && let Some(read) = self.next_read(clock)
        {
            self.read_pace.book(1, clock.now);
            self.discovery.candidates.count += 1;
            self.reading.insert(read.clone(), self.discovery.candidates.count);
            calls.push(AwsCall::Read(read));
        }
        calls
    }

    fn next_read(&self, clock: &Clock) -> Option<Read> {
        let is_free = |read: &Read| !self.reading.contains_key(read) && self.discovery.may_try(read, clock);
        let next = |kind: ReadKind| match kind {
            ReadKind::Asked => {
                let due = self.asked.values().filter(|asked| asked.is_due && !self.reading.contains_key(&asked.read));
                due.min_by_key(|asked| asked.since).map(|asked| asked.read.clone())
            }
            ReadKind::Likely => self.discovery.likely_reads().find(is_free),
            ReadKind::Remaining => self.discovery.remaining_reads().find(is_free),
        };
        let kind = READ_ORDER[(self.candidates().count % READ_ORDER.len() as u64) as usize];
        [kind, ReadKind::Likely, ReadKind::Asked, ReadKind::Remaining].into_iter().find_map(next)
    }

    /// `chance`, from 0 to 1, spreads retries.
    pub fn record(&mut self, call: AwsCall, outcome: AwsOutcome, now: Time, chance: f64) {
        if !matches!(outcome, AwsOutcome::Failed(_)) {
            self.last_answer = now;
        }
        let is_throttled = matches!(outcome, AwsOutcome::Throttled(_));
        match call {
            AwsCall::Read(read) => {
                self.read_pace.record(is_throttled, now, chance);
                self.record_read(read, outcome, now, chance);
            }
            AwsCall::Deregister(group, targets) => {
                self.deregistration_pace.record(is_throttled, now, chance);
                let outcome = match outcome {
                    // Shared questions wait here. A node alone tries again itself, and says why it waits.
                    AwsOutcome::Throttled(error) if !self.is_shared => AwsOutcome::Failed(error),
                    AwsOutcome::Failed(_) => {
                        self.failed_groups.insert(group.clone());
                        outcome
                    }
                    _ => {
                        self.failed_groups.clear();
                        outcome
                    }
                };
                let settled = self.batches.record(&group, targets.len(), outcome);
                self.settle(settled.into_iter().map(|(id, reply)| (id, Arc::new(reply))).collect());
            }
        }
    }

    fn record_read(&mut self, read: Read, outcome: AwsOutcome, now: Time, chance: f64) {
        let Some(count) = self.reading.remove(&read) else { return };
        self.inherited = None;
        if !matches!(outcome, AwsOutcome::Failed(_)) {
            self.failed_reads.clear();
        }
        let reply = match (&read, outcome) {
            (_, AwsOutcome::Throttled(_)) if self.is_shared => None,
            (_, AwsOutcome::Throttled(error)) => Some(Reply::Failed(error)),
            (_, AwsOutcome::Failed(error)) => {
                self.failed_reads.extend(matches!(read, Read::List { .. } | Read::Targets(_)).then(|| read.clone()));
                self.discovery.record_failure(&read, error.clone(), now, chance);
                self.has_news = true;
                Some(Reply::Failed(error))
            }
            (Read::List { classic }, AwsOutcome::Listed(listed, pages)) => {
                self.read_pace.book(pages.saturating_sub(1), now);
                self.discovery.record_listing(*classic, &listed, count);
                None
            }
            (Read::Targets(group), AwsOutcome::Targets(listed)) => {
                self.record_targets(group, &listed, count, now);
                None
            }
            (Read::Delay(group), AwsOutcome::Delay(delay)) => {
                self.discovery.record_delay(group, Some(delay), now);
                self.has_news = true;
                Some(Reply::DelaySeconds(delay.as_secs()))
            }
            (_, AwsOutcome::Summary(summary)) => Some(Reply::Summary(summary)),
            _ => None,
        };
        if let Some(reply) = reply.map(Arc::new) {
            self.settle(self.answered_by(&read, count).map(|(id, _)| (*id, reply.clone())).collect());
        }
        self.settle_searches();
    }

    fn answered_by(&self, read: &Read, count: u64) -> impl Iterator<Item = (&QuestionId, &AskedRead)> {
        self.asked.iter().filter(move |(_, asked)| asked.read == *read && asked.since < count)
    }

    fn record_targets(&mut self, group: &TargetGroup, listed: &[TargetHealth], count: u64, now: Time) {
        let mut members = Members::new();
        listed.iter().for_each(|member| members.entry(&member.target.id).or_default().push(member));
        self.has_news |= self.discovery.record_targets(group, &members, count, now);

        let (read, mut shared) = (Read::Targets(group.clone()), BTreeMap::new());
        let replies = self.answered_by(&read, count).map(|(id, AskedRead { instances, .. })| {
            let wanted = instances.iter().filter_map(|instance| members.get(instance.as_str())).flatten();
            let wanted: Vec<TargetHealth> = wanted
                .map(|member| TargetHealth { target: without_own_id(&member.target, &instances[0]), ..**member })
                .collect();
            let reply = shared.entry(wanted).or_insert_with_key(|wanted| {
                let addresses = listed.iter().filter(|member| !member.target.is_instance());
                Arc::new(Reply::Targets(wanted.iter().chain(addresses).cloned().collect()))
            });
            (*id, reply.clone())
        });
        self.settle(replies.collect());
    }

    fn settle_searches(&mut self) {
        let (complete, mut shared) = (self.discovery.complete(), BTreeSet::<Arc<Reply>>::new());
        let replies = complete.into_iter().filter_map(|id| {
            let reply = Arc::new(self.progress(id)?);
            shared.insert(reply.clone());
            Some((id, shared.get(&reply)?.clone()))
        });
        self.settle(replies.collect());
    }
}
