//! Deletes a pod at its last moment, and cuts short one that would keep its volume too long.

use std::time::Duration;

use super::last_moment::{cut_grace, overruns};
use super::leaving_pod::LeavingPod;
use super::replicas::Replicas;
use crate::model::time::seconds;
use crate::model::{Action, CallKey, PodChange};
use crate::plan::planner::Planner;

/// The longest that each write before the deletion may delay it.
const WRITE_WAIT: Duration = seconds(1);

/// Asks for the next call towards the pod's deletion. Returns why the deletion last failed, if it did.
pub fn delete<'a>(planner: &mut Planner<'a>, leaving: &LeavingPod<'_>) -> Option<&'a String> {
    let (inputs, pod) = (planner.inputs, leaving.pod);
    let change = |change: PodChange| Action::ChangePod(pod.id.clone(), change);
    // A ReplicaSet whose creates were refused is in back-off, and only the loss of a pod that it owns wakes it.
    // One that did create a replacement would delete that if it got the pod back.
    let is_unowned = pod.controller.is_none() && leaving.workload.as_deref().is_some_and(Replicas::lacks_pods);
    if let Some(detachment) = pod.detachment.as_ref().filter(|_| is_unowned && !leaving.has_failed_patch) {
        let reattached = inputs.history(pod).and_then(|history| history.reattached).filter(|at| *at >= detachment.at);
        let is_waiting = match reattached {
            Some(at) => !inputs.reached(at + WRITE_WAIT),
            None if inputs.is_in_flight(&CallKey::change_pod(&pod.id)) => false,
            None => planner.call(change(PodChange::Reattach(detachment.clone()))).is_none(),
        };
        if is_waiting {
            return None;
        }
    }
    // An eviction sets this condition. Without it, a Job's `podFailurePolicy` takes the loss for the Job's own failure.
    let condition = change(PodChange::SetDisruptionTarget);
    match inputs.call(&condition.key()) {
        None => planner.call(condition),
        Some(call) if call.in_flight && !inputs.reached(call.started + WRITE_WAIT) => None,
        Some(_) => {
            let grace = cut_grace(pod, leaving.stop_by, inputs.now).unwrap_or(pod.grace).max(seconds(1));
            planner.call(change(PodChange::Delete { grace }))
        }
    }
}

/// For a pod that began to stop before the deadline was known, or that someone else stopped.
pub fn end_grace_when_due<'a>(planner: &mut Planner<'a>, leaving: &LeavingPod<'_>) -> Option<&'a String> {
    let (inputs, pod, stop_by) = (planner.inputs, leaving.pod, leaving.stop_by?);
    let end = Action::ChangePod(pod.id.clone(), PodChange::EndGrace);
    let is_ours = inputs.history(pod).is_some_and(|history| history.stopped.is_some_and(|at| at >= stop_by));
    let is_due =
        overruns(pod.terminating?, stop_by) && !is_ours && inputs.answer(&end).is_none() && inputs.reached(stop_by);
    is_due.then(|| planner.call(end)).flatten()
}
