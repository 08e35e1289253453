//! When an evacuation gives way to plain eviction. Not a step, but shared by those of an evacuation.

use crate::model::time::spell;
use crate::model::{Event, Reason};
use crate::plan::pods::replicas::Replicas;
use crate::plan::pods::step::{Context, Subject};

/// Whether the workload has made no progress for `--surge-timeout`.
pub fn is_stalled(subject: &Subject<'_, '_>, replicas: &Replicas<'_>, context: &Context<'_, '_>) -> bool {
    let inputs = subject.inputs;
    inputs.reached(replicas.last_progress(inputs, subject.leaving.pod, context.drain) + inputs.policy.surge_timeout)
}

/// In a drain with a deadline, gives up on a stalled evacuation.
pub fn when_due(subject: &Subject<'_, '_>, replicas: &Replicas<'_>, context: &mut Context<'_, '_>, why: &str) {
    if context.drain.deadline.is_some() && is_stalled(subject, replicas, context) {
        let timeout = spell(subject.inputs.policy.surge_timeout);
        now(subject, replicas, context, &format!("got no replacement in {timeout}, so its pods are evicted: {why}"));
    }
}

/// The workload's pods are evicted for the rest of this drain. `what` follows its name in the Event.
pub fn now(subject: &Subject<'_, '_>, replicas: &Replicas<'_>, context: &mut Context<'_, '_>, what: &str) {
    if context.drain.fallen_back.insert(replicas.workload.uid.clone()) {
        let event = Event::new(Reason::EvacuationFailed, format!("{} {what}", replicas.workload));
        context.planner.report(Some(context.drain), event.about(&subject.leaving.pod.id));
        subject.inputs.wake_at(subject.inputs.now);
    }
}
