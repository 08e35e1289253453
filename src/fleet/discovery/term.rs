//! One leader's time with the Lease: which requests it drops, when it publishes, and when it hands over.

use std::collections::BTreeMap;
use std::time::Duration;

use super::state::{DiscoveryState, Request};
use crate::model::time::{Time, millis, seconds};

const NEWS_INTERVAL: Duration = millis(250);
/// Well within the Lease, so that followers can tell that the leader is alive.
pub const QUIET_INTERVAL: Duration = seconds(3);
/// A served request that is still posted after this long is a dead agent's.
const COLLECTION_WAIT: Duration = seconds(30);
/// Longer than a pass over the quota of 3,000 groups.
const REQUEST_LIFETIME: Duration = seconds(3600);

pub struct Term<'a> {
    leader: &'a str,
    served_since: BTreeMap<String, Time>,
    has_news: bool,
    has_dropped_requests: bool,
}

impl<'a> Term<'a> {
    pub fn new(leader: &'a str) -> Self {
        Self { leader, served_since: BTreeMap::new(), has_news: true, has_dropped_requests: false }
    }

    /// Makes `requests` the state's clients, less those of dead agents, whose instances it returns.
    pub fn admit(
        &mut self,
        state: &mut DiscoveryState,
        requests: &mut BTreeMap<String, Request>,
        now: Time,
    ) -> Vec<String> {
        let is_abandoned = |instance: &String, request: &mut Request| {
            let is_uncollected = self.served_since.get(instance).is_some_and(|since| now > *since + COLLECTION_WAIT);
            instance != self.leader && (now > request.posted + REQUEST_LIFETIME || is_uncollected)
        };
        let abandoned: Vec<String> = requests.extract_if(.., is_abandoned).map(|(instance, _)| instance).collect();
        self.has_dropped_requests = !abandoned.is_empty();
        self.has_news |= state.admit(requests, now);
        abandoned
    }

    /// Takes stock after a round of reads, and returns whether the state is to be published now.
    pub fn conclude_round(&mut self, state: &mut DiscoveryState, has_news: bool, now: Time) -> bool {
        let served = state.served();
        self.has_news |= has_news || served.iter().any(|instance| !self.served_since.contains_key(instance));
        self.served_since.retain(|instance, _| served.contains(instance));
        for instance in served {
            self.served_since.entry(instance).or_insert(now);
        }
        if self.is_over() {
            (state.whole, state.leader) = (true, None);
        }
        let interval = if self.has_news { NEWS_INTERVAL } else { QUIET_INTERVAL };
        let is_due = self.is_over() || self.has_dropped_requests || now >= state.published + interval;
        if is_due {
            (state.published, self.has_news) = (now, false);
        }
        is_due
    }

    /// The leader's own node is going, so it hands over once it is served.
    pub fn is_over(&self) -> bool {
        self.served_since.contains_key(self.leader)
    }
}
