//! Shares among agents the checks that cost AWS calls or cluster-wide listings.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::election::{Election, Standing};
use super::{Clock, Machine, Step};
use crate::model::names::fingerprint;
use crate::model::time::{Time, seconds};
use crate::model::{LeaseCall, LeaseOutcome, Office};

const PREFIX: &str = "checks.";
/// However many agents of one node pool start, the account sees one round of checks in this long.
const SHARED_FOR: Duration = seconds(30);
/// An API server that is too busy to answer would only get more listings from an agent that checks alone.
const MOST_FAILURES: u32 = 3;
/// After this an agent checks alone, whoever holds the Lease.
const LONGEST_WAIT: Duration = seconds(90);

/// Long enough to see a dead holder's Lease lapse. An agent that has waited this long for a recheck shows the last one.
const LONGEST_RECHECK_WAIT: Duration = seconds(20);
const RECHECK_ENTRY: &str = "recheck";

pub enum Topic {
    /// In that node pool.
    StartUp(String),
    /// Once in that long, in the whole cluster.
    Recheck(Duration),
}

impl Topic {
    fn office(&self) -> Office {
        if let Self::StartUp(_) = self { Office::CHECKS } else { Office::RECHECK }
    }

    fn entry(&self) -> String {
        if let Self::StartUp(pool) = self { format!("{PREFIX}{}", fingerprint(pool)) } else { RECHECK_ENTRY.to_owned() }
    }
}

#[derive(Debug, Default)]
pub struct Outcome {
    /// The agent that checked, if it was another.
    pub by: Option<String>,
    /// `null` if none has.
    pub findings: Value,
}

/// The latest round of a topic.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Round {
    pub at: Time,
    pub by: String,
    pub findings: Option<Value>,
}

/// Those of the node pools, among the shared ConfigMap's entries.
pub fn start_up_rounds(entries: &BTreeMap<String, String>) -> impl Iterator<Item = Round> {
    entries.iter().filter(|(key, _)| key.starts_with(PREFIX)).filter_map(|(_, text)| serde_json::from_str(text).ok())
}

pub enum Event {
    Lease(LeaseOutcome),
    /// The shared ConfigMap's entries, or whether the failure to read them was a refusal.
    Read(Result<BTreeMap<String, String>, bool>),
    /// With the findings that the others should repeat.
    Checked(Value),
    Published,
}

#[derive(Debug)]
pub enum Call {
    Lease(LeaseCall),
    Read,
    Check,
    /// Sets entries, and removes those that are `null`.
    Publish(Value),
    Finish(Outcome),
}

enum Stage {
    Pausing(Time),
    Reading {
        is_leading: bool,
    },
    Read {
        is_leading: bool,
        entries: BTreeMap<String, String>,
    },
    /// With the entries that are out of date.
    Checking(Vec<String>),
    Checked(Vec<String>, Value),
    Publishing(Value),
    Finishing(Outcome),
    Finished,
}

pub struct SharedChecks {
    identity: String,
    topic: Topic,
    may_write: bool,
    election: Election,
    random: fastrand::Rng,
    stage: Stage,
    began: Option<Time>,
    is_standing: bool,
    failures: u32,
}

impl SharedChecks {
    pub fn new(identity: &str, topic: Topic, may_write: bool, seed: u64) -> Self {
        Self {
            identity: identity.to_owned(),

            may_write,
            election: Election::new(topic.office(), identity),
            topic,
            random: fastrand::Rng::with_seed(seed),
            stage: Stage::Pausing(Time::default()),
            began: None,
            is_standing: false,
            failures: 0,
        }
    }

    pub fn office(&self) -> Office {
        self.topic.office()
    }

    fn pause(&mut self) -> Duration {
        seconds(1) + seconds(2).mul_f64(self.random.f64())
    }

    fn judge(&mut self, entries: &BTreeMap<String, String>, is_leading: bool, clock: &Clock) -> Stage {
        let read = |text: &String| serde_json::from_str::<Round>(text).unwrap_or_default();
        // The time is another machine's. If either clock is far out, the cost is one more round.
        let is_fresh = |round: &Round, lasts: Duration| clock.wall < round.at + lasts && round.at < clock.wall + lasts;
        let (lasts, longest_wait) = match self.topic {
            Topic::StartUp(_) => (SHARED_FOR, LONGEST_WAIT),
            Topic::Recheck(interval) => (interval, LONGEST_RECHECK_WAIT),
        };
        let last = entries.get(&self.topic.entry()).map(read).unwrap_or_default();
        let is_alone = !self.may_write
            || self.failures > MOST_FAILURES
            || matches!(self.election.standing, Standing::Unavailable(_))
            || clock.now >= *self.began.get_or_insert(clock.now) + longest_wait;
        let will_do = is_fresh(&last, lasts) && last.findings.is_some() && last.by != self.identity;
        if will_do || is_alone && !is_leading && matches!(self.topic, Topic::Recheck(_)) {
            return Stage::Finishing(Outcome { by: Some(last.by), findings: last.findings.unwrap_or_default() });
        }
        if is_leading || is_alone {
            let outdated =
                entries.iter().filter(|(key, text)| key.starts_with(PREFIX) && !is_fresh(&read(text), SHARED_FOR));
            return Stage::Checking(outdated.map(|(key, _)| key.clone()).collect());
        }
        self.is_standing = true;
        Stage::Pausing(clock.now + self.pause())
    }
}

impl Machine for SharedChecks {
    type Event = Event;
    type Call = Call;
    type Watch = ();

    fn observe(&mut self, event: Event, now: Time) {
        self.stage = match (event, std::mem::replace(&mut self.stage, Stage::Finished)) {
            (Event::Lease(outcome), stage) => {
                self.election.record(outcome, now);
                stage
            }
            (Event::Read(read), Stage::Reading { is_leading }) => {
                self.failures +=
                    read.as_ref().map_or_else(|is_refused| if *is_refused { MOST_FAILURES + 1 } else { 1 }, |_| 0);
                Stage::Read { is_leading, entries: read.unwrap_or_default() }
            }
            (Event::Checked(findings), Stage::Checking(outdated)) if self.may_write => {
                Stage::Checked(outdated, findings)
            }
            (Event::Checked(findings), _) | (Event::Published, Stage::Publishing(findings)) => {
                Stage::Finishing(Outcome { by: None, findings })
            }
            (Event::Read(_) | Event::Published, stage) => stage,
        }
    }

    fn advance(&mut self, clock: &Clock) -> Step<Self> {
        let (is_leading, mut calls) = (self.election.is_leading(clock), Vec::new());
        self.stage = match std::mem::replace(&mut self.stage, Stage::Finished) {
            // A new leader reads once more, since its predecessor may have just published.
            Stage::Pausing(until) if is_leading || clock.reached(until) => {
                calls.push(Call::Read);
                Stage::Reading { is_leading }
            }
            Stage::Read { is_leading, entries } => {
                let stage = self.judge(&entries, is_leading, clock);
                calls.extend(matches!(stage, Stage::Checking(_)).then_some(Call::Check));
                stage
            }
            Stage::Checked(outdated, findings) => {
                let mut entries: Value = outdated.into_iter().map(|key| (key, Value::Null)).collect();
                let round = Round { at: clock.wall, by: self.identity.clone(), findings: Some(findings.clone()) };
                entries[self.topic.entry()] = json!(json!(round).to_string());
                calls.push(Call::Publish(entries));
                Stage::Publishing(findings)
            }
            stage => stage,
        };
        let (is_wanted, pause) =
            (self.is_standing && !matches!(self.stage, Stage::Finishing(_) | Stage::Finished), self.pause());
        calls.extend(self.election.advance(clock, is_wanted, pause).map(Call::Lease));
        match &mut self.stage {
            Stage::Finishing(outcome) if self.election.is_idle() => {
                calls.push(Call::Finish(std::mem::take(outcome)));
                self.stage = Stage::Finished;
            }
            Stage::Pausing(until) => _ = clock.reached(*until),
            _ => {}
        }
        Step { calls, watches: Vec::new() }
    }
}
