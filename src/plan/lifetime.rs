//! When a drain begins, and when it ends because its reason has gone.

use super::progress::causes;
use super::{Planner, Seen, notices};
use crate::model::{Detachment, Drain, Event, Pod, Reason};

/// Takes the drain out of the saved state to be worked on, if there is to be one.
pub fn begin_or_end(planner: &mut Planner<'_>, own_pods: &Seen<'_, Pod>) -> Option<Drain> {
    let current = planner.plan.saved.drain.take();
    if !planner.plan.response.evacuate {
        return wind_down(planner, own_pods, current?);
    }
    let mut drain = current.unwrap_or_else(|| Drain { started: planner.now, ..Drain::default() });
    if drain.withdrawn.take().is_some() {
        // Pods may have come to the node meanwhile.
        (drain.closed, drain.tolerating, drain.pods_gone, drain.finished) = Default::default();
    }
    drain.causes = notices::in_force(planner).map(|heard| heard.notice.cause).collect();
    let verb = if planner.plan.response.evict { "draining" } else { "assisting another drainer" };
    planner.report(Some(&drain), Event::new(Reason::DrainStarted, format!("{verb}: {}", causes(&drain))));
    Some(drain)
}

/// A ReplicaSet that got back a replaced pod would delete the replacement, in the midst of its traffic.
/// So a withdrawn drain lasts until each detached pod has been restored or has gone in the ordinary way.
fn wind_down(planner: &mut Planner<'_>, own_pods: &Seen<'_, Pod>, mut drain: Drain) -> Option<Drain> {
    let message = "the reason for the drain is gone, so its changes are undone";
    planner.report(Some(&drain), Event::new(Reason::DrainCalledOff, message));
    let may_terminate: Vec<&Detachment> =
        own_pods.iter().filter(|pod| pod.detached && pod.is_running()).flat_map(|pod| &pod.detachment).collect();
    if may_terminate.is_empty() && own_pods.doubt.as_ref().is_none_or(|doubt| doubt.kind.is_blocker()) {
        planner.plan.saved.called_off = Some(planner.now);
        return None;
    }
    drain.withdrawn.get_or_insert(planner.now);
    // A crash may have come before this was saved, but no pod is detached until the node is closed.
    drain.closed.get_or_insert(planner.now);
    drain.causes.clear();
    let response = &mut planner.plan.response;
    response.evacuate = true;
    response.cordon |= planner.plan.saved.cordoned;
    response.leave_balancers = drain.leaving.is_some() || may_terminate.iter().any(|detachment| detachment.held);
    Some(drain)
}
