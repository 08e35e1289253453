//! Detaches a Deployment's pod from its ReplicaSet, which then starts a replacement while the pod goes on serving.

use super::{fall_back, mark};
use crate::model::time::seconds;
use crate::model::{Detachment, Event, PodChange, Reason, names};
use crate::plan::pods::forecast::{Method, PodForecast};
use crate::plan::pods::method::max_surge;
use crate::plan::pods::replicas::Replicas;
use crate::plan::pods::step::{Context, Halt, Step, Subject};
use crate::plan::wait::WaitKind;

pub struct StartReplacement;

impl Step for StartReplacement {
    fn take<'a>(&self, subject: &Subject<'_, 'a>, context: &mut Context<'_, 'a>) -> Result<(), Halt> {
        let (Some(replicas), pod) = (subject.leaving.evacuated_from(), subject.leaving.latest()) else { return Ok(()) };
        let workload = replicas.workload;
        if pod.detached {
            let message = format!("detached from its ReplicaSet; it serves until a new pod of {workload} is available");
            context.planner.report(Some(context.drain), Event::new(Reason::Evacuating, message).about(&pod.id));
            return Ok(());
        }
        if is_capped(subject, replicas, context.counts.surging) {
            take_place(subject, replicas, context)?;
        }
        // While other evacuations add pods, the first one's count is the one that the Deployment really had.
        let detached = replicas.pods().filter(|replica| replica.detached).flat_map(|replica| &replica.detachment);
        let earlier = detached.map(|detachment| detachment.available_before).min();
        Err(Halt::Change(PodChange::Detach(Detachment {
            hash: pod.labels.get(names::HASH_LABEL).cloned().unwrap_or_default(),
            deployment: workload.name.clone(),
            deployment_uid: workload.uid.clone(),
            at: subject.inputs.now,
            available_before: earlier.unwrap_or(replicas.available_count()).clamp(1, workload.replicas.max(1)),
            held: subject.leaving.backend.is_reached_through_node(),
            added_safe_to_evict: !pod.has_safe_to_evict
                || pod.detachment.as_ref().is_some_and(|earlier| earlier.added_safe_to_evict),
        })))
    }

    fn forecast(&self, subject: &Subject<'_, '_>, ahead: u32, forecast: &mut PodForecast) {
        let (Some(replicas), pod) = (subject.leaving.evacuated_from(), subject.leaving.pod) else { return };
        let at_a_time = max_surge(pod, replicas.workload).max(1);
        let waves = if is_capped(subject, replicas, replicas.surging) { ahead / at_a_time + 1 } else { 1 };
        let takes = replicas.start_up(subject.inputs, pod).saturating_mul(waves);
        forecast.add(&format!("{} replaces it first", replicas.workload), takes);
        if !forecast.is_settled() {
            forecast.method = Method::Evacuate;
        }
    }
}

/// `maxSurge` does not count a pod that is held for its traffic, and gives way if the pods would not all move in time.
fn is_capped(subject: &Subject<'_, '_>, replicas: &Replicas<'_>, surging: u32) -> bool {
    let (inputs, leaving, pod) = (subject.inputs, subject.leaving, subject.leaving.pod);
    let is_late = || {
        let attached = replicas.pods().filter(|replica| replica.node == pod.node && !replica.detached).count() as u32;
        let waves = (attached + surging).div_ceil(max_surge(pod, replicas.workload).max(1));
        // Timestamps are whole seconds, and each step needs a few calls.
        let chain = (replicas.start_up(inputs, pod) + seconds(2)).saturating_mul(waves);
        leaving.last_moment.is_some_and(|last| inputs.reached(last - chain))
    };
    !leaving.backend.is_reached_through_node() && !subject.response.urgent && !is_late()
}

/// Takes one of the places under `maxSurge`, which all nodes share.
fn take_place(subject: &Subject<'_, '_>, replicas: &Replicas<'_>, context: &mut Context<'_, '_>) -> Result<(), Halt> {
    let (pod, counts) = (subject.leaving.latest(), &mut *context.counts);
    let (places, has_place) = (max_surge(pod, replicas.workload), pod.live_mark(subject.inputs.now).is_some());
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
    if is_contended { mark::hold(subject, replicas) } else { Ok(()) }
}
