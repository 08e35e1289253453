//! The wait between setting a pod not ready and evicting it.

use std::time::Duration;

use super::time::{Time, seconds};
use super::{Outcome, PodChange};

/// How often a kubelet writes its own view of a pod's conditions over anyone else's.
pub const KUBELET_SYNC: Duration = seconds(10);
/// A pod that is put back more often than this is going round in a circle.
const FREE_RETURNS: u32 = 3;

/// What has come of one pod's hold in this drain.
#[derive(Clone, Debug, Default)]
pub struct EndpointHold {
    /// When a dry run of its eviction was answered, and whether every webhook allowed it.
    pub dry_run: Option<(Time, bool)>,
    /// When we last set it not ready, unless we have put it back since.
    pub began: Option<Time>,
    /// When an EndpointSlice last changed to show it as not ready.
    pub left_endpoints: Time,
    /// Those that we did not call off ourselves.
    pub attempts: u32,
    returns: u32,
    /// Why Kubernetes does not let us set it not ready.
    pub denied: Option<String>,
}

impl EndpointHold {
    /// `outcome` is `None` for a call that failed.
    pub(super) fn record(&mut self, change: &PodChange, outcome: Option<&Outcome>, now: Time) {
        match (change, outcome) {
            (PodChange::TryEviction { .. }, Some(Outcome::Refused) | None) => self.dry_run = None,
            (PodChange::TryEviction { .. }, Some(outcome)) => self.dry_run = Some((now, *outcome == Outcome::Done)),
            (PodChange::SetNotReady { .. }, Some(Outcome::Written(_))) => {
                (self.began, self.attempts) = (Some(now), self.attempts + 1);
            }
            (PodChange::SetNotReady { .. }, Some(Outcome::Denied(why))) => self.denied = Some(why.clone()),
            (PodChange::SetNotReady { .. }, None) => self.attempts += 1,
            (PodChange::SetReady { .. }, Some(Outcome::Written(_))) => {
                let attempts = self.attempts.saturating_sub((self.returns < FREE_RETURNS).into());
                *self = Self { attempts, returns: self.returns + 1, ..Self::default() };
            }
            // The pod will be put back, and must not go out again and again for an eviction that only seems possible.
            (PodChange::Evict { .. }, Some(Outcome::Denied(_))) if self.began.is_some() => self.attempts += 2,
            (PodChange::Evict { .. }, Some(Outcome::Refused)) if self.began.is_some() => self.attempts += 1,
            _ => {}
        }
    }
}
