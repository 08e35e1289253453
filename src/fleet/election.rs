//! Elects one agent through a Lease.
//!
//! A Lease is judged by how long it has been seen unchanged. The times in it are another machine's, and are never read.

use std::time::Duration;

use super::Clock;
use crate::model::time::{Time, seconds};
use crate::model::{LeaseCall, LeaseOutcome, Office};

const RENEWAL_RETRY: Duration = seconds(1);

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Standing {
    #[default]
    Unknown,
    /// Another agent holds the Lease.
    Following,
    /// The Lease cannot be read or written, for this reason.
    Unavailable(String),
}

pub struct Election {
    office: Office,
    identity: String,
    /// What the Lease last said, while it is not ours.
    pub standing: Standing,
    /// Our version of it, and when the write that made it was sent.
    held: Option<(u64, Time)>,
    /// Another's version, and since when it has been seen.
    seen: Option<(u64, Time)>,
    /// It is free to take, at this version if it exists.
    free: Option<Option<u64>>,
    in_flight: Option<(LeaseCall, Time)>,
    next_call: Time,
}

impl Election {
    pub fn new(office: Office, identity: &str) -> Self {
        Self {
            office,
            identity: identity.to_owned(),
            standing: Standing::Unknown,
            held: None,
            seen: None,
            free: None,
            in_flight: None,
            next_call: Time::default(),
        }
    }

    /// No other agent takes the Lease before this ends.
    pub fn is_leading(&self, clock: &Clock) -> bool {
        self.held.is_some_and(|(_, renewed)| !clock.reached(renewed + self.office.duration))
    }

    /// Whether a renewal has been missed, as after a pause of the process, so that watches may be behind too.
    pub fn is_overdue(&self, now: Time) -> bool {
        self.held.is_none_or(|(_, renewed)| now > renewed + self.office.duration * 2 / 3)
    }

    /// Whether it is not leading only because it has not managed to renew.
    pub fn has_lapsed(&self) -> bool {
        self.held.is_some()
    }

    /// Whether it holds nothing and has no call under way.
    pub fn is_idle(&self) -> bool {
        self.held.is_none() && self.in_flight.is_none()
    }

    pub fn look_by(&mut self, moment: Time) {
        if self.held.is_none() {
            self.next_call = self.next_call.min(moment);
        }
    }

    /// Seeks or keeps the Lease while it is wanted, and frees it once it is not. `pause` is the time to the next look.
    pub fn advance(&mut self, clock: &Clock, is_wanted: bool, pause: Duration) -> Option<LeaseCall> {
        if self.in_flight.is_some() {
            return None;
        }
        let (free, holder) = (self.free.take(), Some(self.identity.clone()));
        let (call, pause) = match (self.held, free) {
            (Some((version, _)), _) if !is_wanted => {
                (self.held, self.standing) = (None, Standing::Unknown);
                (LeaseCall::Write { version: Some(version), holder: None }, Duration::ZERO)
            }
            _ if !is_wanted => return None,
            (None, Some(version)) => (LeaseCall::Write { version, holder }, pause),
            _ if !clock.reached(self.next_call) => return None,
            (Some((version, _)), _) => (LeaseCall::Write { version: Some(version), holder }, RENEWAL_RETRY),
            (None, None) => (LeaseCall::Read, pause),
        };
        (self.in_flight, self.next_call) = (Some((call.clone(), clock.now)), clock.now + pause);
        Some(call)
    }

    pub fn record(&mut self, outcome: LeaseOutcome, now: Time) {
        let Some((call, sent)) = self.in_flight.take() else { return };
        match outcome {
            _ if matches!(call, LeaseCall::Write { holder: None, .. }) => {}
            LeaseOutcome::Absent => self.free = Some(None),
            LeaseOutcome::Read { version, holder } => {
                let since = self.seen.filter(|(seen, _)| *seen == version).map_or(now, |(_, since)| since);
                self.seen = Some((version, since));
                match holder.is_none_or(|holder| holder == self.identity) || sent >= since + self.office.duration {
                    true => self.free = Some(Some(version)),
                    false => self.standing = Standing::Following,
                }
            }
            LeaseOutcome::Written(version) => {
                (self.held, self.standing) = (Some((version, sent)), Standing::Unknown);
                self.next_call = sent + self.office.duration / 3;
            }
            LeaseOutcome::Conflict => (self.held, self.standing) = (None, Standing::Following),
            LeaseOutcome::Failed(error) => self.standing = Standing::Unavailable(error),
        }
    }
}
