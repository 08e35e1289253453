//! Discovery's state and its decisions: what to read next, how fast, and when each target may be deregistered.
//!
//! "Read since its notice" is told by a counter, not a clock: a client has the count at which it joined,
//! and each reading the count at which it was asked for.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::model::Policy;
use crate::model::time::{Time, backoff, millis, seconds};
use crate::model::{
    Discovered, DiscoveredTarget, GroupSummary, Health, Instance, Target, TargetGroup, TargetHealth, TargetType,
    is_default,
};

pub const VERSION: u32 = 1;
/// Half of the account's 10 calls a second, and half of its burst of 40.
const READS: Pace = Pace { spacing: millis(200), burst: 20 };
/// Just under the account's 4 deregistrations a second, and half of its burst of 20.
const DEREGISTRATIONS: Pace = Pace { spacing: millis(270), burst: 10 };
/// Keeps the ConfigMap under 1 MiB beside 3,000 groups. Clients past it wait for those ahead.
const MOST_TARGETS: usize = 6000;
const MOST_CLIENTS: usize = 500;
/// The default deregistration delay: for this long a client goes on reading its groups.
const DRAINING_MEMORY: Duration = seconds(300);
/// One read in this many goes to the oldest client, so that newcomers cannot starve it.
const OLDEST_SHARE: u64 = 5;

struct Pace {
    spacing: Duration,
    burst: u32,
}

impl Pace {
    /// Books the next slot, and returns when it is.
    fn book(&self, booked_until: &mut Time, now: Time) -> Time {
        *booked_until = (*booked_until).max(now - self.spacing * self.burst) + self.spacing;
        (*booked_until).max(now)
    }
}

/// Agents share a discovery only if they search the same groups.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Scope {
    pub vpc: Option<String>,
    pub named: Vec<String>,
}

/// How long it takes to read that many groups.
pub fn pass_time(candidates: usize) -> Duration {
    READS.spacing * candidates as u32
}

impl Scope {
    pub fn of(instance: &Instance, policy: &Policy) -> Self {
        Self { vpc: instance.vpc.clone(), named: policy.target_groups.clone() }
    }

    pub fn covers(&self, listed: &GroupSummary) -> bool {
        if self.named.is_empty() {
            listed.holds == TargetType::Instances && (self.vpc.is_none() || listed.vpc == self.vpc)
        } else {
            listed.holds != TargetType::Other && self.named.iter().any(|name| is_named(&listed.group, name))
        }
    }
}

pub fn is_named(group: &TargetGroup, name: &str) -> bool {
    group.0 == name || group.name().eq_ignore_ascii_case(name)
}

/// One instance's request to be searched for.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Request {
    pub posted: Time,
    pub scope: Scope,
    pub addresses: Vec<String>,
    pub attached: Vec<TargetGroup>,
    /// It only wants the groups known; no drain depends on it.
    #[serde(rename = "first_survey", skip_serializing_if = "is_default")]
    pub is_first: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct DiscoveryState {
    pub version: u32,
    pub scope: Scope,
    #[serde(rename = "surveyor")]
    pub leader: Option<String>,
    pub published: Time,
    /// Every group has been read at least once.
    pub whole: bool,
    count: u64,
    /// The count at the latest listing of target groups, and of classic load balancers.
    listed: [u64; 2],
    /// What all target groups' ARNs begin with.
    prefix: String,
    rows: Vec<Row>,
    clients: BTreeMap<String, Client>,
    joined_lately: Vec<Time>,
    reads_booked: Time,
    #[serde(rename = "turnsBooked")]
    deregistrations_booked: Time,
    error: Option<String>,
    #[serde(skip)]
    failures: BTreeMap<Read, (u32, Time)>,
    #[serde(skip)]
    throttles: u32,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Client {
    posted: Time,
    joined: u64,
    #[serde(skip)]
    request: Request,
}

/// Field names are short because there may be 3,000 rows.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
struct Row {
    #[serde(rename = "g")]
    group: String,
    #[serde(rename = "r", skip_serializing_if = "is_default")]
    read: u64,
    /// It has held a node of this cluster.
    #[serde(rename = "k", skip_serializing_if = "is_default")]
    known: bool,
    #[serde(rename = "n", skip_serializing_if = "is_default")]
    network: bool,
    #[serde(rename = "d", skip_serializing_if = "is_default")]
    delay_seconds: Option<u64>,
    #[serde(rename = "e", skip_serializing_if = "is_default")]
    delay_read: u64,
    #[serde(rename = "m", skip_serializing_if = "Vec::is_empty")]
    targets: Vec<ClientTarget>,
}

/// A client's instance, its target, and when to deregister that unless it is draining.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct ClientTarget(String, Target, Option<Time>);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Read {
    List { classic: bool },
    Targets(TargetGroup),
    Delay(TargetGroup),
}

pub enum Reading {
    Listed(Vec<GroupSummary>, u32),
    Targets(Vec<TargetHealth>),
    Delay(Duration),
    Throttled,
    Failed(String),
}

impl DiscoveryState {
    pub fn new(scope: Scope) -> Self {
        Self { version: VERSION, scope, ..Self::default() }
    }

    fn group(&self, row: &Row) -> TargetGroup {
        TargetGroup(if row.group.contains('/') { format!("{}{}", self.prefix, row.group) } else { row.group.clone() })
    }

    fn row_name<'g>(&self, group: &'g TargetGroup) -> &'g str {
        if group.is_classic() { &group.0 } else { group.0.strip_prefix(&self.prefix).unwrap_or(&group.0) }
    }

    /// For where IMDS cannot be asked.
    pub fn vpc(&self) -> Option<String> {
        self.scope.vpc.clone()
    }

    /// The longest deregistration delay among the groups known to hold this cluster's nodes.
    pub fn longest_delay(&self) -> Option<Duration> {
        self.rows.iter().filter(|row| row.known).filter_map(|row| row.delay_seconds).max().map(seconds)
    }

    /// Makes the clients those of `requests`, as far as there is room. Returns whether any has joined.
    pub fn admit(&mut self, requests: &BTreeMap<String, Request>, now: Time) -> bool {
        self.clients
            .retain(|instance, client| requests.get(instance).is_some_and(|request| request.posted == client.posted));
        self.rows.iter_mut().for_each(|row| row.targets.retain(|target| self.clients.contains_key(&target.0)));
        self.joined_lately.retain(|joined| now < *joined + DRAINING_MEMORY);
        let room = (MOST_TARGETS / self.rows.iter().filter(|row| row.known).count().max(1)).clamp(1, MOST_CLIENTS);
        let mut queue: Vec<_> = requests.iter().filter(|(_, request)| request.scope == self.scope).collect();
        queue.sort_by_key(|(instance, request)| (self.leader.as_ref() != Some(*instance), request.posted));
        let before = self.clients.len();
        for (instance, request) in queue {
            if let Some(client) = self.clients.get_mut(instance) {
                client.request = request.clone();
            } else if self.clients.len() < room || self.leader.as_ref() == Some(instance) {
                self.clients.insert(
                    instance.clone(),
                    Client { posted: request.posted, joined: self.count, request: request.clone() },
                );
                if !request.is_first && self.joined_lately.len() < MOST_CLIENTS {
                    self.joined_lately.push(now);
                }
            }
        }
        self.clients.len() > before
    }

    /// The reads that the pace allows now, at most `most` of them.
    pub fn next_reads(&mut self, most: usize, now: Time) -> Vec<Read> {
        let mut reads = Vec::new();
        while reads.len() < most && self.reads_booked + READS.spacing <= now {
            let is_free =
                |read: &Read| !reads.contains(read) && self.failures.get(read).is_none_or(|(_, retry)| *retry <= now);
            let (urgent, oldest) = (|| self.known_reads().find(is_free), || self.remaining_reads().find(is_free));
            let is_oldests_turn = self.count % OLDEST_SHARE == OLDEST_SHARE - 1;
            let Some(read) = (if is_oldests_turn { oldest().or_else(urgent) } else { urgent().or_else(oldest) }) else {
                break;
            };
            self.count += 1;
            READS.book(&mut self.reads_booked, now);

            reads.push(read);
        }
        reads
    }

    /// The groups that some client is likely to be in and has not had read, and then their delays.
    fn known_reads(&self) -> impl Iterator<Item = Read> {
        let newest = self.clients.values().map(|client| client.joined).max();
        let attached: BTreeSet<&str> = self
            .clients
            .values()
            .flat_map(|client| &client.request.attached)
            .map(|group| self.row_name(group))
            .collect();
        let is_attached = |row: &Row| attached.contains(row.group.as_str());
        let mut rows: Vec<&Row> =
            self.rows.iter().filter(|row| Some(row.read) <= newest && (row.known || is_attached(row))).collect();
        rows.sort_by_key(|row| (!is_attached(row), row.read));
        rows.into_iter().map(|row| Read::Targets(self.group(row))).chain(self.delay_reads(newest))
    }

    /// Everything else that some client lacks. What was read longest ago is what the oldest client lacks.
    fn remaining_reads(&self) -> impl Iterator<Item = Read> {
        let newest = self.clients.values().map(|client| client.joined).max();
        let mut rows: Vec<&Row> = self.rows.iter().filter(|row| Some(row.read) <= newest).collect();
        rows.sort_by_key(|row| row.read);
        let stalest = rows.first().map_or(u64::MAX, |row| row.read);
        let oldest =
            self.clients.values().map(|client| client.joined).filter(|joined| *joined >= stalest).min().or(newest);
        let lists = [false, true].into_iter().filter(move |classic| Some(self.listed[usize::from(*classic)]) <= oldest);

        let members = rows.into_iter().map(|row| Read::Targets(self.group(row)));
        lists.map(|classic| Read::List { classic }).chain(self.delay_reads(oldest)).chain(members)
    }

    /// The delays lacked by clients that had joined by that count.
    fn delay_reads(&self, joined_by: Option<u64>) -> impl Iterator<Item = Read> {
        let is_lacked = move |row: &&Row| self.lacking_delay(row).any(|(_, joined)| Some(joined) <= joined_by);
        self.rows.iter().filter(is_lacked).map(|row| Read::Delay(self.group(row)))
    }

    /// The clients in this group that have not had its delay read, and when each joined.
    fn lacking_delay<'s>(&'s self, row: &'s Row) -> impl Iterator<Item = (&'s str, u64)> {
        let clients =
            row.targets.iter().filter_map(|target| Some((target.0.as_str(), self.clients.get(&target.0)?.joined)));
        clients.filter(|(_, joined)| row.delay_read <= *joined)
    }

    /// Takes in a read's result, and returns whether it is news to a client. `cluster` holds its nodes' instances, if known.
    pub fn record(&mut self, read: Read, reading: Reading, cluster: &BTreeSet<String>, now: Time, chance: f64) -> bool {
        let position = match &read {
            Read::Targets(group) | Read::Delay(group) => {
                self.rows.iter().position(|row| row.group == self.row_name(group))
            }
            Read::List { .. } => None,
        };
        self.throttles = if matches!(reading, Reading::Throttled) { self.throttles + 1 } else { 0 };
        let is_news = match (&read, reading, position) {
            (_, Reading::Throttled, _) => {
                self.reads_booked = self.reads_booked.max(now + backoff(self.throttles + 2, seconds(5), chance));
                return false;
            }
            // Without the delay, a client polls its target instead.
            (Read::Delay(_), reading, Some(index)) => {
                let row = &mut self.rows[index];
                row.delay_read = self.count;
                row.delay_seconds = if let Reading::Delay(delay) = reading { Some(delay.as_secs()) } else { None };
                true
            }
            (_, Reading::Failed(error), _) => {
                let (failures, retry) = self.failures.entry(read).or_default();
                *failures += 1;
                *retry = now + backoff(*failures + 2, seconds(10), chance);
                return self.error.replace(error).is_none();
            }
            (Read::List { classic }, Reading::Listed(listed, calls), _) => {
                self.reads_booked = self.reads_booked + READS.spacing * calls.saturating_sub(1);
                self.relist(*classic, &listed);
                false
            }
            (_, Reading::Targets(members), Some(index)) => self.record_targets(index, &members, cluster, now),
            _ => false,
        };
        self.failures.remove(&read);
        if self.failures.is_empty() {
            self.error = None;
        }
        is_news
    }

    fn relist(&mut self, classic: bool, listed: &[GroupSummary]) {
        if let Some(end) =
            listed.iter().filter(|_| !classic).find_map(|first| Some(&first.group.0[..=first.group.0.find('/')?]))
        {
            self.prefix = end.to_owned();
        }
        let (before, others): (Vec<Row>, Vec<Row>) =
            std::mem::take(&mut self.rows).into_iter().partition(|row| row.group.contains('/') != classic);
        let mut before: BTreeMap<String, Row> = before.into_iter().map(|row| (row.group.clone(), row)).collect();
        let rows = listed.iter().filter(|listed| self.scope.covers(listed)).map(|listed| {
            let group = self.row_name(&listed.group).to_owned();
            Row { network: listed.network, ..before.remove(&group).unwrap_or(Row { group, ..Row::default() }) }
        });
        self.rows = rows.chain(others).collect();
        self.listed[usize::from(classic)] = self.count;
        let groups: BTreeSet<&TargetGroup> = listed.iter().map(|listed| &listed.group).collect();
        self.failures.retain(
            |read, _| !matches!(read, Read::Targets(group) if group.is_classic() == classic && !groups.contains(group)),
        );
    }

    fn record_targets(
        &mut self,
        index: usize,
        members: &[TargetHealth],
        cluster: &BTreeSet<String>,
        now: Time,
    ) -> bool {
        let row = &mut self.rows[index];
        let before = row.targets.len();
        row.read = self.count;
        row.known =
            row.known && !members.is_empty() || members.iter().any(|member| cluster.contains(&member.target.id));
        for (instance, client) in &self.clients {
            let mut deregister_at = None;
            for member in members
                .iter()
                .filter(|member| member.target.id == *instance || client.request.addresses.contains(&member.target.id))
            {
                row.known = true;
                if !client.request.is_first && !row.targets.iter().any(|target| target.1 == member.target) {
                    let is_registered = member.health != Health::Draining;
                    let deregister_at = is_registered.then(|| {
                        *deregister_at
                            .get_or_insert_with(|| DEREGISTRATIONS.book(&mut self.deregistrations_booked, now))
                    });
                    row.targets.push(ClientTarget(instance.clone(), member.target.clone(), deregister_at));
                }
            }
        }
        row.targets.len() > before
    }

    /// `None` until the instance has been admitted with the request that it posted then.
    pub fn findings(&self, instance: &str, posted: Time) -> Option<Discovered> {
        let joined = self.clients.get(instance).filter(|client| client.posted == posted)?.joined;
        let unread = self
            .rows
            .iter()
            .filter(|row| row.read <= joined || self.lacking_delay(row).any(|(client, _)| client == instance))
            .count();
        let is_listed = self.listed.iter().all(|listed| *listed > joined);
        let targets = self.rows.iter().flat_map(|row| {
            row.targets.iter().filter(|target| target.0 == instance).map(
                move |ClientTarget(_, target, deregister_at)| DiscoveredTarget {
                    group: self.group(row),
                    target: target.clone(),
                    deregister_at: *deregister_at,
                    delay: row.delay_seconds.map(seconds),
                    network: row.network,
                },
            )
        });
        let (targets, draining_nodes) = (targets.collect(), self.joined_lately.len() as u32);
        Some(Discovered { targets, unread: is_listed.then_some(unread), draining_nodes, error: self.error.clone() })
    }

    /// The clients that have all their answers.
    pub fn served(&self) -> BTreeSet<String> {
        let lacking: BTreeSet<&str> =
            self.rows.iter().flat_map(|row| self.lacking_delay(row)).map(|(client, _)| client).collect();
        let stalest = self.rows.iter().map(|row| row.read).chain(self.listed).min().unwrap_or_default();
        let served = self
            .clients
            .iter()
            .filter(|(instance, client)| client.joined < stalest && !lacking.contains(instance.as_str()));
        served.map(|(instance, _)| instance.clone()).collect()
    }

    /// For an agent that could not share: it cannot know how many others read too, so it takes no burst.
    pub fn forgo_burst(&mut self, now: Time) {
        self.reads_booked = self.reads_booked.max(now - READS.spacing * 5);
    }
}

#[cfg(test)]
mod tests;
