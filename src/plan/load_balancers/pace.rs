//! How a node paces the reads of its target groups, when many nodes drain together and share the account's limit.

use std::time::Duration;

use crate::model::time::{millis, seconds};
use crate::plan::planner::Planner;

const QUICKEST_POLL: Duration = millis(750);
const SLOWEST_POLL: Duration = seconds(300);
/// With discovery's 5 calls a second, this keeps all nodes' polls under the account's 10.
const POLL_SPACING: Duration = millis(400);
const SPREAD_SPACING: Duration = millis(200);
/// Reads that the account's burst allowance takes without spacing.
const FREE_READS: u32 = 20;

pub struct Pace {
    pub poll: Duration,
    /// How long this node holds back a read that falls due for all of the nodes at once.
    pub spread: Duration,
    /// Many nodes read only after discovery. Beside it, the reads would overrun the limit and be stale at its end.
    pub may_read: bool,
}

impl Pace {
    /// For a node that is leaving that many target groups.
    pub fn of(planner: &Planner<'_>, groups: usize) -> Self {
        let picture = planner.inputs.picture;
        let reads = picture.draining_nodes().saturating_mul(groups as u32);
        let spread = (SPREAD_SPACING * reads.saturating_sub(FREE_READS)).mul_f64(picture.chance);
        let may_read = reads <= FREE_READS
            || match picture.discovery_halted {
                Some(halted) => planner.inputs.reached(halted + spread),
                None => planner.discovery.is_none(),
            };
        Self { poll: (POLL_SPACING * reads).clamp(QUICKEST_POLL, SLOWEST_POLL), spread, may_read }
    }
}
