//! Keeps calls under the account's rate limits, and gathers the nodes' questions so that one call answers many.

use std::time::Duration;

use crate::fleet::Clock;
use crate::model::time::{Time, backoff, millis, seconds};

/// Questions are answered once no more have come for this long, or the first has waited the longest.
const QUIET: Duration = millis(250);
const LONGEST_GATHERING: Duration = millis(1000);

pub struct Pace {
    spacing: Duration,
    burst: u32,
    booked_until: Time,
    throttles: u32,
}

impl Pace {
    /// Together these stay under the account's 10 calls a second, and its burst of 40.
    pub const READS: Self = Self::new(millis(167), 24);
    /// Under the account's 4 a second, and its burst of 20.
    pub const DEREGISTRATIONS: Self = Self::new(millis(270), 15);

    const fn new(spacing: Duration, burst: u32) -> Self {
        Self { spacing, burst, booked_until: Time::EPOCH, throttles: 0 }
    }

    pub fn allows(&self, clock: &Clock) -> bool {
        clock.reached(self.booked_until + self.spacing)
    }

    pub fn book(&mut self, calls: u32, now: Time) {
        self.booked_until = self.booked_until.max(now - self.spacing * self.burst) + self.spacing * calls;
    }

    /// For where others may have used the burst.
    pub fn forgo_burst(&mut self, now: Time) {
        self.booked_until = self.booked_until.max(now - self.spacing * 5);
    }

    pub fn record(&mut self, is_throttled: bool, now: Time, chance: f64) {
        self.throttles = if is_throttled { self.throttles + 1 } else { 0 };
        if is_throttled {
            self.booked_until = self.booked_until.max(now + backoff(self.throttles + 2, seconds(5), chance));
        }
    }
}

/// How long it takes to read that many groups.
pub fn pass_time(candidates: usize) -> Duration {
    Pace::READS.spacing * candidates as u32
}

/// When the first and the last of the waiting questions came.
#[derive(Default)]
pub struct Gathering(Option<(Time, Time)>);

impl Gathering {
    pub fn add(&mut self, now: Time) {
        self.0 = Some((self.0.map_or(now, |(first, _)| first), now));
    }

    /// Returns whether the questions that have gathered fall due now. A node alone does not wait.
    pub fn release(&mut self, clock: &Clock, is_shared: bool) -> bool {
        let is_due = |(first, last): &mut (Time, Time)| {
            !is_shared || clock.reached((*last + QUIET).min(*first + LONGEST_GATHERING))
        };
        self.0.take_if(is_due).is_some()
    }
}
