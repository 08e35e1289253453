//! When an evacuation gives way to plain eviction.

use crate::model::time::spell;
use crate::model::{Event, Reason};
use crate::plan::pods::replicas::Replicas;
use crate::plan::pods::step::{Context, Subject};

/// In a drain with a deadline, gives up on the Deployment's evacuation after `--surge-timeout` without progress.
pub fn when_due(subject: &Subject<'_, '_>, replicas: &Replicas<'_>, context: &mut Context<'_, '_>, why: &str) {
    let (inputs, pod, workload) = (subject.inputs, subject.leaving.pod, replicas.workload);
    let (timeout, drain) = (inputs.policy.surge_timeout, &mut *context.drain);
    let due = replicas.last_progress(inputs, pod, drain) + timeout;
    if drain.deadline.is_some() && inputs.reached(due) && drain.fallen_back.insert(workload.uid.clone()) {
        let message = format!("{workload} got no replacement in {}, so its pods are evicted: {why}", spell(timeout));
        context.planner.report(Some(drain), Event::new(Reason::EvacuationFailed, message).about(&pod.id));
        inputs.wake_at(inputs.now);
    }
}
