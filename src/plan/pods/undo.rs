//! Gives detached pods back to their ReplicaSets and takes our marks off, once there is no drain.

use std::time::Duration;

use crate::model::time::seconds;
use crate::model::{Action, CallKey, Pod, PodChange};
use crate::plan::node::NodeFacts;
use crate::plan::planner::Planner;
use crate::plan::wait::{Wait, WaitKind};

/// A ReplicaSet that has not adopted a reattached pod by then no longer exists.
const ADOPTION_WAIT: Duration = seconds(10);

pub fn undo(planner: &mut Planner<'_>, node: &NodeFacts<'_>) -> Vec<Wait> {
    let changed = node.pods.iter().filter(|pod| pod.is_running() && (pod.detachment.is_some() || pod.mark.is_some()));
    let undo = |pod: &Pod| {
        if let Some(change) = next_change(planner, pod) {
            planner.call(Action::ChangePod(pod.id.clone(), change));
        }
        Wait::new(WaitKind::Turn, "going back to its ReplicaSet").about(&pod.id)
    };
    changed.map(undo).collect()
}

fn next_change(planner: &Planner<'_>, pod: &Pod) -> Option<PodChange> {
    let inputs = planner.inputs;
    if inputs.is_changing(pod) || inputs.is_stopping(pod) {
        return None;
    }
    let last_write = inputs.call(&CallKey::change_pod(&pod.id)).and_then(|call| Some(call.answer.as_ref()?.asked));
    let reattached = last_write.max(planner.saved.called_off).unwrap_or_default().max(inputs.picture.since);
    match pod.detachment.clone() {
        None => Some(PodChange::Unmark),
        Some(_) if inputs.refusal(pod).is_some_and(|(at, _)| !inputs.reached(at + ADOPTION_WAIT)) => None,
        Some(detachment) if pod.detached => Some(PodChange::Reattach(detachment)),
        Some(detachment) if pod.controller.is_some() => Some(PodChange::ClearDetachment(detachment)),
        // A rollout has replaced its ReplicaSet, so the Deployment is whole without it.
        Some(_) => inputs.reached(reattached + ADOPTION_WAIT).then_some(PodChange::Evict {
            evacuated: true,
            budget: None,
            grace: None,
            version: None,
        }),
    }
}
