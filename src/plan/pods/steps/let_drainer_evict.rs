//! kubectl and the cluster autoscaler try a pod again by its name, which a StatefulSet's next pod has too. If the agent
//! evicted such a pod, their next try would evict its successor. So the gate lets that try through instead.

use std::time::Duration;

use crate::model::Clearance;
use crate::model::time::seconds;
use crate::plan::pods::step::{Context, Halt, Step, Subject};
use crate::plan::wait::{Wait, WaitKind};

/// A drainer that has not tried again by then has stopped.
const NEXT_TRY_WAIT: Duration = seconds(15);

pub struct LetDrainerEvict;

impl Step for LetDrainerEvict {
    fn applies(&self, subject: &Subject<'_, '_>) -> bool {
        let (leaving, pod) = (subject.leaving, subject.leaving.pod);
        let makes_up_names = |kind: &str| matches!(kind, "ReplicaSet" | "ReplicationController" | "Job");
        leaving.request.is_some_and(|request| request.by_name)
            && pod.controller.as_ref().is_some_and(|owner| !makes_up_names(&owner.kind))
            && !leaving.is_at_last_chance(subject.inputs)
    }

    fn take<'a>(&self, subject: &Subject<'_, 'a>, context: &mut Context<'_, 'a>) -> Result<(), Halt> {
        let since = subject.leaving.cleared_since.unwrap_or(subject.inputs.now);
        context
            .drain
            .cleared
            .insert(subject.leaving.pod.id.uid.clone(), Clearance { since, version: subject.leaving.latest().version });
        if subject.inputs.reached(since + NEXT_TRY_WAIT) {
            return Ok(());
        }
        Err(Halt::Hold(Wait::new(WaitKind::Turn, "ready for the other drainer's next try")))
    }
}
