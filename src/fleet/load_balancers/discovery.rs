//! Finds the load balancers that hold each of many instances.
//!
//! AWS has no look-up from an instance to its groups, so every candidate has to be read after a search has begun.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::calls::Read;
use super::candidates::{Candidates, Row};
use super::protocol::{Found, OWN_INSTANCE, QuestionId, Search};
use crate::fleet::Clock;
use crate::model::time::{Time, backoff, seconds};
use crate::model::{Discovered, DiscoveredTarget, GroupSummary, Health, Target, TargetGroup, TargetHealth};

/// A delay that was read this recently serves newcomers too. It only says when to look whether a target has gone.
const DELAY_LIFETIME: Duration = seconds(30);

#[derive(Default)]
pub struct Discovery {
    pub candidates: Candidates,
    searches: BTreeMap<QuestionId, Searching>,
    delays_read: BTreeMap<TargetGroup, Time>,
    failures: BTreeMap<Read, Failing>,
}

struct Searching {
    search: Search,
    /// The count of calls when it began.
    since: u64,
    /// It was not begun by an earlier leader.
    is_new: bool,
    /// No read is made for it while it gathers with others.
    is_due: bool,
    targets: Vec<DiscoveredTarget>,
    lacking_delay: BTreeSet<TargetGroup>,
}

struct Failing {
    times: u32,
    retry_at: Time,
    error: String,
}

pub type Members<'m> = BTreeMap<&'m str, Vec<&'m TargetHealth>>;

impl Discovery {
    pub fn new(candidates: Candidates) -> Self {
        Self { candidates, ..Self::default() }
    }

    /// `earlier` is how far it had come with these same candidates.
    pub fn add(&mut self, id: QuestionId, search: &Search, earlier: Option<&Found>) {
        let targets = earlier.map(|found| found.so_far.targets.clone()).unwrap_or_default();
        let lacking_delay = targets.iter().filter(|found| found.delay.is_none()).map(|found| found.group.clone());
        let since = earlier.map_or(self.candidates.count, |found| found.since);
        let lacking_delay = lacking_delay.collect();
        self.searches.insert(
            id,
            Searching {
                search: search.clone(),
                since,
                is_new: earlier.is_none(),
                is_due: false,
                targets,
                lacking_delay,
            },
        );
    }

    pub fn set_attached(&mut self, id: QuestionId, attached: &Vec<TargetGroup>) {
        self.searches.entry(id).and_modify(|searching| searching.search.attached.clone_from(attached));
    }

    pub fn retain(&mut self, is_kept: impl Fn(QuestionId) -> bool) {
        self.searches.retain(|id, _| is_kept(*id));
        if self.searches.is_empty() {
            self.failures.clear();
        }
    }

    pub fn make_due(&mut self) {
        for searching in self.searches.values_mut().filter(|searching| !searching.is_due) {
            searching.is_due = true;
            // Searches that gathered together then have equal replies, which the publication holds once.
            if searching.is_new {
                searching.since = self.candidates.count;
            }
        }
    }

    fn due(&self) -> impl Iterator<Item = &Searching> {
        self.searches.values().filter(|searching| searching.is_due)
    }

    /// The groups that some search lacks, those read longest ago first.
    fn unread(&self) -> Vec<&Row> {
        let newest = self.due().map(|searching| searching.since).max();
        let mut rows: Vec<&Row> = self.candidates.rows.iter().filter(|row| Some(row.read) <= newest).collect();
        rows.sort_by_key(|row| row.read);
        rows
    }

    /// The groups that an instance is likely to be in, and then their delays.
    pub fn likely_reads(&self) -> impl Iterator<Item = Read> {
        let attached = self.due().flat_map(|searching| &searching.search.attached);
        let attached: BTreeSet<&str> = attached.map(|group| self.candidates.row_name(group)).collect();
        let mut rows = self.unread();
        rows.retain(|row| row.known || attached.contains(row.name.as_str()));
        rows.sort_by_key(|row| !attached.contains(row.name.as_str()));
        let delays = self.searches.values().flat_map(|searching| &searching.lacking_delay).cloned().map(Read::Delay);
        rows.into_iter().map(|row| Read::Targets(self.candidates.group(row))).chain(delays)
    }

    /// Everything else, in the order that serves the oldest search first.
    pub fn remaining_reads(&self) -> impl Iterator<Item = Read> {
        let (rows, began) = (self.unread(), || self.due().map(|searching| searching.since));
        let stalest = rows.first().map_or(u64::MAX, |row| row.read);
        let oldest = began().filter(|since| *since >= stalest).min().or(began().max());
        let is_lacked = move |classic: &bool| Some(self.candidates.listed[usize::from(*classic)]) <= oldest;
        let lists = [false, true].into_iter().filter(is_lacked).map(|classic| Read::List { classic });
        lists.chain(rows.into_iter().map(|row| Read::Targets(self.candidates.group(row))))
    }

    pub fn may_try(&self, read: &Read, clock: &Clock) -> bool {
        self.failures.get(read).is_none_or(|failing| clock.reached(failing.retry_at))
    }

    pub fn record_failure(&mut self, read: &Read, error: String, now: Time, chance: f64) {
        let is_needed = match read {
            Read::List { .. } => true,
            Read::Targets(group) => self.candidates.row_mut(group).is_some(),
            // Without the delay, a node polls its target instead.
            Read::Delay(group) => return self.record_delay(group, None, now),
            Read::Summary(_) => false,
        };
        if is_needed && !self.searches.is_empty() {
            let times = self.failures.get(read).map_or(1, |failing| failing.times + 1);
            let retry_at = now + backoff(times + 2, seconds(10), chance);
            self.failures.insert(read.clone(), Failing { times, retry_at, error });
        }
    }

    pub fn record_listing(&mut self, classic: bool, listed: &[GroupSummary], count: u64) {
        self.candidates.relist(classic, listed, count);
        let groups: BTreeSet<&TargetGroup> = listed.iter().map(|listed| &listed.group).collect();
        self.failures.retain(|read, _| match read {
            Read::Targets(group) => group.is_classic() != classic || groups.contains(group),
            other => *other != Read::List { classic },
        });
    }

    pub fn record_delay(&mut self, group: &TargetGroup, delay: Option<Duration>, now: Time) {
        if let Some(row) = self.candidates.row_mut(group) {
            row.delay_seconds = delay.map(|delay| delay.as_secs());
            self.delays_read.insert(group.clone(), now);
        }
        for searching in self.searches.values_mut() {
            searching.lacking_delay.remove(group);
            searching.targets.iter_mut().filter(|found| found.group == *group).for_each(|found| found.delay = delay);
        }
    }

    /// Returns whether a search has found a new target.
    pub fn record_targets(&mut self, group: &TargetGroup, members: &Members<'_>, count: u64, now: Time) -> bool {
        self.failures.remove(&Read::Targets(group.clone()));
        let Some(row) = self.candidates.row_mut(group) else { return false };
        (row.read, row.known) = (count, row.known && !members.is_empty());
        let has_delay = self.delays_read.get(group).is_some_and(|read| now < *read + DELAY_LIFETIME);
        let (delay, mut has_news) = (row.delay_seconds.filter(|_| has_delay).map(seconds), false);
        for Searching { search, targets, lacking_delay, .. } in self.searches.values_mut().filter(|of| of.since < count)
        {
            let ids = search.addresses.iter().chain([&search.instance]);
            for member in ids.filter_map(|id| members.get(id.as_str())).flatten() {
                row.known = true;
                let target = without_own_id(&member.target, &search.instance);
                if !search.is_first && !targets.iter().any(|found| found.group == *group && found.target == target) {
                    let (group, is_draining) = (group.clone(), member.health == Health::Draining);
                    lacking_delay.extend((!has_delay).then(|| group.clone()));
                    targets.push(DiscoveredTarget { group, target, is_draining, delay, network: row.network });
                    has_news = true;
                }
            }
        }
        has_news
    }

    pub fn complete(&mut self) -> Vec<QuestionId> {
        let stalest = self.candidates.stalest();
        self.candidates.whole |= stalest > 0;
        let is_complete = |searching: &Searching| searching.since < stalest && searching.lacking_delay.is_empty();
        self.searches.iter().filter(|(_, searching)| is_complete(searching)).map(|(id, _)| *id).collect()
    }

    pub fn found(&self, id: QuestionId) -> Option<Found> {
        let Searching { since, targets, lacking_delay, .. } = self.searches.get(&id)?;
        let unread = self.candidates.unread_since(*since).map(|unread| unread + lacking_delay.len());
        let error = self.failures.values().next().map(|failing| failing.error.clone());
        let keeps_failing = |read: Read| self.failures.get(&read).is_some_and(|failing| failing.times > 1);
        let mut rows = self.candidates.rows.iter().filter(|row| row.read <= *since);
        let is_stuck = self.failures.values().any(|failing| failing.times > 1)
            && rows.all(|row| keeps_failing(Read::Targets(self.candidates.group(row))));
        let mut targets = targets.clone();
        targets.sort();
        Some(Found { since: *since, so_far: Discovered { targets, unread, error }, is_stuck })
    }
}

pub fn without_own_id(target: &Target, instance: &str) -> Target {
    Target { id: if target.id == instance { OWN_INSTANCE } else { &target.id }.to_owned(), ..target.clone() }
}
