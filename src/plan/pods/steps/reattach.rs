//! A detached pod that is no longer to be evacuated goes back to its ReplicaSet before it is evicted. A
//! PodDisruptionBudget that matches only detached pods allows nothing, and a ReplicaSet in back-off wakes only for a pod
//! that it owns.

use std::time::Duration;

use super::fall_back;
use crate::model::PodChange;
use crate::model::time::seconds;
use crate::plan::pods::method::MoveBy;
use crate::plan::pods::step::{Context, Halt, Step, Subject};

const ADOPTION_WAIT: Duration = seconds(3);

pub struct Reattach;

impl Step for Reattach {
    fn applies(&self, subject: &Subject<'_, '_>) -> bool {
        let leaving = subject.leaving;
        leaving.evacuated_from().is_none() && !(leaving.has_given_up_on_calls && leaving.has_failed_patch)
    }

    fn take<'a>(&self, subject: &Subject<'_, 'a>, context: &mut Context<'_, 'a>) -> Result<(), Halt> {
        let (inputs, pod) = (subject.inputs, subject.leaving.latest());
        let Some(detachment) = pod.detachment.as_ref().filter(|_| pod.controller.is_none()) else { return Ok(()) };
        if !pod.detached {
            let reattached = inputs.history(pod).and_then(|history| history.reattached);
            return if reattached.is_none_or(|at| inputs.reached(at + ADOPTION_WAIT)) {
                Ok(())
            } else {
                Err(Halt::Busy)
            };
        }
        // What showed that it is in the way goes with its replacement, so the pod would be detached again.
        if let (Ok(MoveBy::InTheWay(why)), Some(replicas)) = (&subject.leaving.move_by, subject.leaving.replicas()) {
            fall_back::now(
                subject,
                replicas,
                context,
                &format!("cannot start a replacement beside this pod, so its pods are evicted: {why}"),
            );
        }
        Err(Halt::Change(PodChange::Reattach(detachment.clone())))
    }
}
