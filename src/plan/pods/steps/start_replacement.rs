//! Detaches a Deployment's or a Rollout's pod from its ReplicaSet, which then starts a replacement while the pod goes on serving.

use super::{fall_back, mark};
use crate::model::time::seconds;
use crate::model::{Detachment, Event, Pod, PodChange, Reason, WorkloadKind};
use crate::plan::pods::forecast::{Method, PodForecast};
use crate::plan::pods::method::max_surge;
use crate::plan::pods::replicas::Replicas;
use crate::plan::pods::step::{Context, Halt, Step, Subject};
use crate::plan::wait::WaitKind;

pub struct StartReplacement;

impl Step for StartReplacement {
    fn take<'a>(&self, subject: &Subject<'_, 'a>, context: &mut Context<'_, 'a>) -> Result<(), Halt> {
        let (Some(replicas), pod) = (subject.leaving.evacuated_from(), subject.leaving.latest()) else { return Ok(()) };
        let workload = &replicas.workload;
        if let Some(detachment) = pod.detachment.as_ref().filter(|_| pod.detached) {
            let message = format!("detached from its ReplicaSet; it serves until a new pod of {workload} is available");
            context.planner.report(Some(context.drain), Event::new(Reason::Evacuating, message).about(&pod.id));
            // Other nodes let the earliest deadline go first.
            let deadline = context.drain.deadline;
            let is_outdated = detachment.deadline != deadline && pod.mark.is_none() && replicas.is_on_other_nodes(pod);
            return if is_outdated {
                Err(Halt::Change(PodChange::Detach(Box::new(Detachment { deadline, ..*detachment.clone() }))))
            } else {
                Ok(())
            };
        }
        if is_capped(subject, replicas, context.counts.surging) {
            take_place(subject, replicas, context)?;
        }
        // A detached pod's replacement is no extra replica. But the workload may have grown since that pod was detached.
        let earlier = replicas.pods().filter(|replica| replica.detached).flat_map(|replica| &replica.detachment);
        let attached = replicas.available().filter(|replica| !replica.detached).count() as u32;
        let available = earlier.map(|detachment| detachment.available_before).fold(attached, u32::max);
        let mut detachment = Detachment {
            deployment: workload.name.clone(),
            deployment_uid: workload.uid.clone(),
            from_rollout: workload.kind == WorkloadKind::Rollout,
            at: subject.inputs.now,
            available_before: available.clamp(1, workload.replicas.max(1)),
            held: subject.leaving.backend.is_reached_through_node(),
            added_safe_to_evict: !pod.has_safe_to_evict
                || pod.detachment.as_ref().is_some_and(|earlier| earlier.added_safe_to_evict),
            deadline: context.drain.deadline,
            ..Detachment::default()
        };
        detachment.hash = pod.labels.get(detachment.hash_label()).cloned().unwrap_or_default();
        Err(Halt::Change(PodChange::Detach(Box::new(detachment))))
    }

    fn forecast(&self, subject: &Subject<'_, '_>, ahead: u32, forecast: &mut PodForecast) {
        let (Some(replicas), pod) = (subject.leaving.evacuated_from(), subject.leaving.pod) else { return };
        let at_a_time = places(pod, replicas);
        let waves = if is_capped(subject, replicas, replicas.surging) { ahead / at_a_time + 1 } else { 1 };
        let takes = replicas
            .start_up(subject.inputs, pod)
            .saturating_add(subject.leaving.turn(subject.inputs).saturating_mul(waves - 1));
        forecast.add(&format!("{} replaces it first", replicas.workload), takes);
        if !forecast.is_settled() {
            forecast.method = Method::Evacuate;
        }
    }
}

/// A spread rule counts each detached pod, so the place of one more replacement is known only with no other under way.
fn places(pod: &Pod, replicas: &Replicas<'_>) -> u32 {
    if pod.placement.has_spread() { 1 } else { max_surge(pod, &replicas.workload).max(1) }
}

/// `maxSurge` does not count a pod that is held for its traffic or its work, and gives way if the pods would not all move in time.
fn is_capped(subject: &Subject<'_, '_>, replicas: &Replicas<'_>, surging: u32) -> bool {
    let (inputs, leaving, pod) = (subject.inputs, subject.leaving, subject.leaving.pod);
    let is_late = || {
        let attached = replicas.pods().filter(|replica| replica.node == pod.node && !replica.detached).count() as u32;
        let waves = (attached + surging).div_ceil(places(pod, replicas));
        // Timestamps are whole seconds, and each step needs a few calls.
        let chain = (leaving.turn(inputs) + seconds(2)).saturating_mul(waves);
        leaving.last_moment.into_iter().chain(subject.all.held_until).any(|last| inputs.reached(last - chain))
    };
    let is_held =
        leaving.may_finish.is_some() || leaving.backend.is_reached_through_node() && !pod.placement.has_spread();
    !is_held && !subject.response.urgent && !is_late()
}

/// Takes one of the places under `maxSurge`, which all nodes share.
fn take_place(subject: &Subject<'_, '_>, replicas: &Replicas<'_>, context: &mut Context<'_, '_>) -> Result<(), Halt> {
    let (pod, counts) = (subject.leaving.latest(), &mut *context.counts);
    let (places, has_place) = (places(pod, replicas), pod.live_mark(subject.inputs.now).is_some());
    if counts.surging + u32::from(!has_place) > places {
        counts.surging -= u32::from(has_place);
        let ours_is_ahead = counts.has_placed
            || replicas.has_unseen_write
            || replicas.pods().any(|replica| replica.node == pod.node && replica.detached);
        if !ours_is_ahead {
            fall_back::when_due(subject, replicas, context, "other nodes hold all of its maxSurge");
        }
        return Halt::wait(WaitKind::Turn, format!("waiting for a place under a maxSurge of {places}"));
    }
    if replicas.has_unseen_write && !has_place {
        return Err(Halt::Busy);
    }
    counts.surging += u32::from(!has_place);
    counts.has_placed = true;
    let is_contended =
        places < replicas.pods().count() as u32 && replicas.pods().any(|replica| replica.node != pod.node);
    if is_contended { mark::hold(subject.inputs, pod, replicas.has_unseen_write) } else { Ok(()) }
}
