//! When a drain begins, and when it ends because its reason has gone.

use super::fact::Unknown;
use super::node::NodeFacts;
use super::planner::Planner;
use super::{history, notices};
use crate::model::{Detachment, Drain, DrainResult, Event, Reason};

/// Takes the drain out of the saved state to be worked on, if there is to be one.
pub fn begin_or_end(planner: &mut Planner<'_>, node: &NodeFacts<'_>) -> Option<Drain> {
    let current = planner.saved.drain.take();
    if !planner.response.evacuate {
        return wind_down(planner, node, current?);
    }
    let mut drain = current.unwrap_or_else(|| Drain { started: planner.inputs.now, ..Drain::default() });
    if drain.withdrawn.take().is_some() {
        // Pods may have come to the node meanwhile.
        (drain.closed, drain.tolerating, drain.pods_gone, drain.finished, drain.requests) = Default::default();
    }
    drain.causes = notices::in_force(planner).map(|heard| heard.notice.cause).collect();
    let verb = if planner.response.evict { "draining" } else { "assisting another drainer" };
    planner.report(Some(&drain), Event::new(Reason::DrainStarted, format!("{verb}: {}", drain.cause_names())));
    Some(drain)
}

/// A ReplicaSet that got back a replaced pod would delete the replacement, in the midst of its traffic.
/// So a withdrawn drain lasts until each detached pod has been reattached or has gone in the ordinary way.
fn wind_down(planner: &mut Planner<'_>, node: &NodeFacts<'_>, mut drain: Drain) -> Option<Drain> {
    let now = planner.inputs.now;
    let message = "the reason for the drain is gone, so its changes are undone";
    planner.report(Some(&drain), Event::new(Reason::DrainCalledOff, message));
    if drain.finished.is_none() && drain.withdrawn.is_none() {
        let hurt = drain.hurt.iter().map(|harm| harm.clone().until(now)).collect();
        history::record(planner, &drain, DrainResult::CalledOff, now, hurt);
    }
    let detached: Vec<&Detachment> = node
        .pods
        .iter()
        .filter(|pod| pod.detached && pod.is_running())
        .flat_map(|pod| pod.detachment.as_deref())
        .collect();
    if detached.is_empty() && !node.pods.unknown().is_some_and(Unknown::is_pending) {
        planner.saved.called_off = Some(now);
        return None;
    }
    drain.withdrawn.get_or_insert(now);
    // A crash may have come before this was saved, but no pod is detached until the node is cordoned.
    drain.closed.get_or_insert(now);
    drain.causes.clear();
    let response = &mut planner.response;
    response.evacuate = true;
    response.cordon |= planner.saved.cordoned;
    response.leave_load_balancers = drain.leaving.is_some() || detached.iter().any(|detachment| detachment.held);
    Some(drain)
}
