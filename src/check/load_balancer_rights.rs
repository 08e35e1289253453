//! Whether the agent may deregister from each load balancer that a drain of this cluster could meet.

use std::collections::BTreeSet;
use std::time::Duration;

use crate::aws::Aws;
use crate::fleet::load_balancers::Candidates;
use crate::model::time::millis;
use crate::model::{Target, TargetGroup};
use crate::services::Services;

/// No instance has this id, so a call that names it changes nothing.
pub const NO_INSTANCE: &str = "i-00000000000000000";
/// After the first few, tries leave most of the account's 4 deregistrations a second to drains.
const SPACING: Duration = millis(500);
const BURST: usize = 5;

/// Those that hold a node, and those that a TargetGroupBinding names.
pub async fn of_cluster(services: &Services, known: &Candidates) -> BTreeSet<TargetGroup> {
    known.holding_nodes().chain(services.kubernetes.bound_groups().await.unwrap_or_default()).collect()
}

pub fn no_target() -> [Target; 1] {
    [Target { id: NO_INSTANCE.into(), ..Target::default() }]
}

pub async fn denied(aws: &Aws, groups: BTreeSet<TargetGroup>) -> Vec<TargetGroup> {
    let mut denied = Vec::new();
    for (index, group) in groups.into_iter().enumerate() {
        if index >= BURST {
            tokio::time::sleep(SPACING).await;
        }
        if Box::pin(aws.deregister(&group, &no_target())).await.is_err_and(|failure| failure.is_denied()) {
            denied.push(group);
        }
    }
    denied
}
