//! Karpenter and kops terminate the instance once its pods have gone, with no hook to hold it. So one of the pods that
//! they have asked for stays until the node's load balancers have drained.

use std::time::Duration;

use crate::model::time::seconds;
use crate::plan::pods::leaving_pod::{LeavingPod, Phase};
use crate::plan::pods::step::{Context, Halt, Step, Subject};
use crate::plan::wait::{Wait, WaitKind};

/// Enough to go through the remaining steps, so that the pod is evicted and not deleted.
const BEFORE_LAST_MOMENT: Duration = seconds(20);

pub struct KeepLastPod;

impl Step for KeepLastPod {
    fn applies(&self, subject: &Subject<'_, '_>) -> bool {
        let leaving = subject.leaving;
        leaving.request.is_some()
            && subject.all.node_ends_with_its_pods
            && !(leaving.backend.is_reached_through_node() && leaving.is_only_pod_in_the_way())
    }

    fn take<'a>(&self, subject: &Subject<'_, 'a>, context: &mut Context<'_, 'a>) -> Result<(), Halt> {
        let (leaving, drain) = (subject.leaving, &*context.drain);
        let is_late = leaving.last_moment.is_some_and(|last| subject.inputs.reached(last - BEFORE_LAST_MOMENT));
        let stays_longer = |other: &LeavingPod<'_>| {
            // The node may be staying in its load balancers for a pod that is asked for only after this one.
            let counts = other.request.is_some() || drain.leaving.is_none();
            // Such a pod has yet to come to this step: its mark or write only starts its replacement.
            let awaits_detachment = other.evacuated_from().is_some()
                && !other.pod.detached
                && matches!(other.phase, Phase::InTraffic | Phase::Changing);
            let is_going = other.phase != Phase::InTraffic
                || other.pod.mark.is_some()
                || context.planner.is_changing(other.pod)
                || other.cleared_since.is_some()
                || drain.cleared.contains_key(&other.pod.id.uid);
            other.pod.id != leaving.pod.id && counts && (awaits_detachment || !is_going)
        };
        if drain.load_balancers_left.is_some() || is_late || subject.all.awaited().any(stays_longer) {
            return Ok(());
        }
        let why = "keeps the drainer from ending the node until its load balancers have drained";
        let wait = Wait::new(WaitKind::LoadBalancer, why);
        Err(if leaving.phase == Phase::OutOfTraffic { Halt::Hold(wait) } else { Halt::Wait(wait) })
    }
}
