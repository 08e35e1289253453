//! Shares the start-up checks that cost AWS calls or cluster-wide listings among the agents of a node pool.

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

/// A node pool's latest round.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Round {
    at: Time,
    by: String,
    findings: Option<Value>,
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
    /// With the agent whose findings to repeat, unless this one has checked.
    Finish(Option<(String, Value)>),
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
    Publishing,
    Finishing(Option<(String, Value)>),
    Finished,
}

pub struct SharedChecks {
    identity: String,
    entry: String,
    may_write: bool,
    election: Election,
    random: fastrand::Rng,
    stage: Stage,
    began: Option<Time>,
    is_standing: bool,
    failures: u32,
}

impl SharedChecks {
    pub fn new(identity: &str, pool: &str, may_write: bool, seed: u64) -> Self {
        Self {
            identity: identity.to_owned(),
            entry: format!("{PREFIX}{}", fingerprint(pool)),
            may_write,
            election: Election::new(Office::CHECKS, identity),
            random: fastrand::Rng::with_seed(seed),
            stage: Stage::Pausing(Time::default()),
            began: None,
            is_standing: false,
            failures: 0,
        }
    }

    fn pause(&mut self) -> Duration {
        seconds(1) + seconds(2).mul_f64(self.random.f64())
    }

    fn judge(&mut self, entries: &BTreeMap<String, String>, is_leading: bool, clock: &Clock) -> Stage {
        // The time is another machine's. If either clock is far out, the cost is one more round.
        let fresh = |text: &String| {
            let round = serde_json::from_str::<Round>(text).ok()?;
            (clock.wall < round.at + SHARED_FOR && round.at < clock.wall + SHARED_FOR).then_some(round)
        };
        if let Some(Round { by, findings: Some(findings), .. }) = entries.get(&self.entry).and_then(fresh)
            && by != self.identity
        {
            return Stage::Finishing(Some((by, findings)));
        }
        let is_alone = !self.may_write
            || self.failures > MOST_FAILURES
            || matches!(self.election.standing, Standing::Unavailable(_))
            || clock.now >= *self.began.get_or_insert(clock.now) + LONGEST_WAIT;
        if is_leading || is_alone {
            let outdated = entries.iter().filter(|(key, text)| key.starts_with(PREFIX) && fresh(text).is_none());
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
            (Event::Checked(_) | Event::Published, _) => Stage::Finishing(None),
            (Event::Read(_), stage) => stage,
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
                let round = Round { at: clock.wall, by: self.identity.clone(), findings: Some(findings) };
                entries[&self.entry] = json!(json!(round).to_string());
                calls.push(Call::Publish(entries));
                Stage::Publishing
            }
            stage => stage,
        };
        let (is_wanted, pause) =
            (self.is_standing && !matches!(self.stage, Stage::Finishing(_) | Stage::Finished), self.pause());
        calls.extend(self.election.advance(clock, is_wanted, pause).map(Call::Lease));
        match &mut self.stage {
            Stage::Finishing(theirs) if self.election.is_idle() => {
                calls.push(Call::Finish(theirs.take()));
                self.stage = Stage::Finished;
            }
            Stage::Pausing(until) => _ = clock.reached(*until),
            _ => {}
        }
        Step { calls, watches: Vec::new() }
    }
}
