//! One surveyor's time with the Lease: which wants it drops, when it publishes, and when it hands over.

use std::collections::BTreeMap;
use std::time::Duration;

use super::state::{Sheet, Want};
use crate::model::time::{Time, millis, seconds};

const NEWS_INTERVAL: Duration = millis(250);
/// Well within the Lease, so that followers can tell that the surveyor is alive.
pub const QUIET_INTERVAL: Duration = seconds(3);
/// A served want that is still posted after this long is a dead agent's.
const COLLECTION_WAIT: Duration = seconds(30);
/// Longer than a pass over the quota of 3,000 groups.
const WANT_LIFETIME: Duration = seconds(3600);

pub struct Shift<'a> {
    surveyor: &'a str,
    served_since: BTreeMap<String, Time>,
    has_news: bool,
    has_dropped_wants: bool,
}

impl<'a> Shift<'a> {
    pub fn new(surveyor: &'a str) -> Self {
        Self { surveyor, served_since: BTreeMap::new(), has_news: true, has_dropped_wants: false }
    }

    /// Makes `wants` the sheet's clients, less those of dead agents, whose instances it returns.
    pub fn admit(&mut self, sheet: &mut Sheet, wants: &mut BTreeMap<String, Want>, now: Time) -> Vec<String> {
        let is_abandoned = |instance: &String, want: &mut Want| {
            let is_uncollected = self.served_since.get(instance).is_some_and(|since| now > *since + COLLECTION_WAIT);
            instance != self.surveyor && (now > want.posted + WANT_LIFETIME || is_uncollected)
        };
        let abandoned: Vec<String> = wants.extract_if(.., is_abandoned).map(|(instance, _)| instance).collect();
        self.has_dropped_wants = !abandoned.is_empty();
        self.has_news |= sheet.admit(wants, now);
        abandoned
    }

    /// Takes stock after a round of reads, and returns whether the sheet is to be published now.
    pub fn conclude_round(&mut self, sheet: &mut Sheet, has_news: bool, now: Time) -> bool {
        let served = sheet.served();
        self.has_news |= has_news || served.iter().any(|instance| !self.served_since.contains_key(instance));
        self.served_since.retain(|instance, _| served.contains(instance));
        for instance in served {
            self.served_since.entry(instance).or_insert(now);
        }
        if self.is_over() {
            (sheet.whole, sheet.surveyor) = (true, None);
        }
        let interval = if self.has_news { NEWS_INTERVAL } else { QUIET_INTERVAL };
        let is_due = self.is_over() || self.has_dropped_wants || now >= sheet.published + interval;
        if is_due {
            (sheet.published, self.has_news) = (now, false);
        }
        is_due
    }

    /// The surveyor's own node is going, so it hands over once it is served.
    pub fn is_over(&self) -> bool {
        self.served_since.contains_key(self.surveyor)
    }
}
