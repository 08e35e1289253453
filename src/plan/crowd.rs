//! How a node paces the reads of its groups, when many that drain together share the account's limit.

use std::time::Duration;

use super::Planner;
use crate::model::time::{millis, seconds};

const QUICKEST_POLL: Duration = millis(750);
const SLOWEST_POLL: Duration = seconds(300);
/// With the discovery's 5 calls a second, this keeps a crowd's polls under the account's 10.
const POLL_SPACING: Duration = millis(400);
const SPREAD_SPACING: Duration = millis(200);
/// Reads that the account's burst allowance takes without spacing.
const FREE_READS: u32 = 20;

pub struct Pace {
    pub poll: Duration,
    /// How long this node holds back a read that falls due for the whole crowd at once.
    pub spread: Duration,
    /// A crowd reads after its discovery. Beside it, the reads would overrun the limit and be stale at its end.
    pub may_read: bool,
}

/// The pace for a node that is leaving that many groups.
pub fn pace(planner: &mut Planner<'_>, groups: usize) -> Pace {
    let reads = size(planner).saturating_mul(groups as u32);
    let spread = (SPREAD_SPACING * reads.saturating_sub(FREE_READS)).mul_f64(planner.picture.chance);
    let may_read = reads <= FREE_READS
        || match planner.picture.discovery_halted {
            Some(halted) => planner.reached(halted + spread),
            None => planner.plan.discovery.is_none(),
        };
    Pace { poll: (POLL_SPACING * reads).clamp(QUICKEST_POLL, SLOWEST_POLL), spread, may_read }
}

/// How many nodes have begun to drain lately, with this one.
pub fn size(planner: &Planner<'_>) -> u32 {
    planner.picture.discovery.as_ref().map_or(1, |(_, findings)| findings.draining_nodes.max(1))
}
