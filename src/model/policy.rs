//! The settings that decisions depend on.

use std::time::Duration;

use wildmatch::WildMatch;

use super::names::SETUP_HOOK_PREFIX;
use super::{Amount, Hook};

#[derive(Clone, Debug)]
pub struct Policy {
    pub hook_pattern: WildMatch,
    pub launch_hook_pattern: WildMatch,
    pub queue_url: Option<String>,
    pub drain_timeout: Option<Duration>,
    pub surge_timeout: Duration,
    pub min_available: Amount,
    pub endpoint_hold: Duration,
    pub nlb_hold: Duration,
    pub maintenance_lead: Duration,
    pub on_rebalance: OnRebalance,
    /// How many nodes may drain on a rebalance recommendation at once. `None` for no limit.
    pub max_rebalancing: Option<Amount>,
    pub assist: bool,
    /// `None` where Consul is not in use.
    pub consul_buffer: Option<Duration>,
    /// Names or ARNs. Empty means every group in the VPC.
    pub target_groups: Vec<String>,
    /// A command is undoing a drain for an agent that has gone, and does not know that agent's settings.
    pub in_place_of_agent: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OnRebalance {
    Ignore,
    Cordon,
    Drain,
}

impl Policy {
    pub fn owns(&self, hook: &Hook) -> bool {
        self.hook_pattern.matches(&hook.name)
            || hook.name.starts_with(SETUP_HOOK_PREFIX)
            || self.is_sent_to_our_queue(hook)
    }

    pub fn own_hook<'a>(&self, hooks: &'a [Hook]) -> Option<&'a Hook> {
        hooks.iter().find(|hook| self.owns(hook))
    }

    /// A queue's URL ends in `/<account>/<name>`, and its ARN in `:<account>:<name>`.
    pub fn is_sent_to_our_queue(&self, hook: &Hook) -> bool {
        self.queue_url.as_ref().zip(hook.target_arn.as_ref()).is_some_and(|(url, arn)| {
            arn.split(':').nth(2) == Some("sqs") && url.rsplit('/').take(2).eq(arn.rsplit(':').take(2))
        })
    }
}
