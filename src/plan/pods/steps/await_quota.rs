//! Where a ResourceQuota has room for only some of the node's replacements at once, the others wait for it.

use super::fall_back;
use crate::plan::pods::leaving_pod::LeavingPod;
use crate::plan::pods::step::{Context, Halt, Step, Subject};
use crate::plan::wait::WaitKind;

pub struct AwaitQuota;

impl Step for AwaitQuota {
    fn applies(&self, subject: &Subject<'_, '_>) -> bool {
        !subject.leaving.quotas.is_empty() && !subject.leaving.latest().detached
    }

    fn take<'a>(&self, subject: &Subject<'_, 'a>, context: &mut Context<'_, 'a>) -> Result<(), Halt> {
        let (inputs, leaving, pod) = (subject.inputs, subject.leaving, subject.leaving.pod);
        let Some(replicas) = leaving.evacuated_from() else { return Ok(()) };
        // A pod is charged until it has gone.
        let is_charged = |other: &&LeavingPod<'_>| {
            let is_detaching = inputs.is_changing(other.pod) || context.planner.is_changing(other.pod);
            other.pod.id.namespace == pod.id.namespace
                && other.pod.id != pod.id
                && (other.pod.detached || other.latest().detached || is_detaching && other.is_for_evacuation())
        };
        let charged: Vec<_> = subject.all.awaited().filter(is_charged).map(|other| other.pod).collect();
        let Some(quota) = leaving.quotas.full_for(pod, charged.into_iter()) else { return Ok(()) };
        let why = format!("ResourceQuota {} has no room until other pods have moved", quota.name);
        let has_queue_stalled =
            inputs.last_stop_in(&pod.id.namespace).is_none_or(|at| inputs.reached(at + inputs.policy.surge_timeout));
        if leaving.evict_from.is_some_and(|from| inputs.reached(from))
            || has_queue_stalled && fall_back::is_stalled(subject, replicas, context)
        {
            fall_back::now(subject, replicas, context, &format!("has no time to start a replacement first: {why}"));
        }
        Halt::wait(WaitKind::Turn, why)
    }
}
