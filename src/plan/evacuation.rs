//! Make before break: detach a Deployment's pod from its ReplicaSet, and let it serve until replaced.

use std::time::Duration;

use super::app::App;
use super::steps::Step;
use super::subject::{Order, Subject};
use super::{Planner, Seen, Wait, WaitKind};
use crate::model::names;
use crate::model::time::{seconds, spell};
use crate::model::{
    Action, Amount, CallKey, Detachment, Drain, Event, Pod, PodChange, Reason, Service, Workload, WorkloadKind,
};

/// A ReplicaSet that has not adopted a restored pod by then no longer exists.
const ADOPTION_WAIT: Duration = seconds(10);

pub fn is_of_deployment(pod: &Pod) -> bool {
    matches!(pod.workload(), Some((WorkloadKind::Deployment, _)))
}

/// Why a pod is not evacuated, if it is not.
pub fn obstacle(
    pod: &Pod,
    workload: Option<&Workload>,
    services: &[&Service],
    exclusive: bool,
    order: Order,
    drain: &Drain,
) -> Option<String> {
    let Some(workload) = workload.filter(|workload| workload.kind == WorkloadKind::Deployment) else {
        return Some(match (workload, &pod.controller) {
            (Some(workload), _) => workload.to_string(),
            (None, Some(owner)) => format!("{} {}", owner.kind, owner.name),
            (None, None) => "no controller, so nothing replaces it".to_owned(),
        });
    };
    let by_hash = services.iter().any(|service| service.selector.as_ref().is_some_and(|by| by.uses(names::HASH_LABEL)));
    let always = [
        (drain.fallen_back.contains(&workload.uid), "no replacement came in time"),
        (workload.deleting || workload.replicas == 0, "its Deployment is being removed"),
    ];
    let before_release = [
        (pod.annotations.surge == Some(false), "lastcall/surge is false"),
        (workload.max_surge.is_none(), "its strategy is Recreate"),
        (cap(pod, workload) == 0, "its maxSurge is 0"),
        (exclusive, "its volume cannot attach twice"),
        (order == Order::Tolerating, "it tolerates the cordon"),
        (by_hash, "a Service selects it by its hash"),
        (pod.ready_since.is_none(), "it is not ready"),
    ];
    let before_release = before_release.into_iter().filter(|_| !pod.detached);
    always.into_iter().chain(before_release).find_map(|(applies, why)| applies.then(|| why.to_owned()))
}

pub fn cap(pod: &Pod, workload: &Workload) -> u32 {
    pod.annotations.max_surge.or(workload.max_surge).unwrap_or(Amount::Count(0)).of(workload.replicas)
}

/// How long a replacement is likely to take, going by how long this pod took.
pub fn start_up(planner: &Planner<'_>, pod: &Pod, workload: &Workload) -> Duration {
    let took = pod.ready_since.map_or(Duration::ZERO, |ready| ready.since(pod.created));
    took.max(seconds(1)).min(planner.policy.surge_timeout) + workload.min_ready
}

/// Whether `maxSurge` gives way, because the pods would not all move in time under it.
pub fn is_cap_lifted(planner: &mut Planner<'_>, subject: &Subject<'_>, app: &App<'_>) -> bool {
    let pod = subject.pod;
    let unreleased = app.pods().filter(|sibling| sibling.node == pod.node && !sibling.detached).count() as u32;
    let waves = (unreleased + app.surging).div_ceil(cap(pod, app.workload).max(1));
    // Timestamps are whole seconds, and each step needs a few calls.
    let chain = (start_up(planner, pod, app.workload) + seconds(2)).saturating_mul(waves);
    planner.plan.response.urgent || subject.last_moment.is_some_and(|last| planner.reached(last - chain))
}

/// Gets the pod detached, and returns its detach.
pub fn detachment<'a>(
    planner: &mut Planner<'_>,
    subject: &Subject<'_>,
    pod: &'a Pod,
    app: &mut App<'_>,
    drain: &mut Drain,
) -> Result<&'a Detachment, Step> {
    if let Some(detachment) = pod.detachment.as_ref().filter(|_| pod.detached) {
        let message =
            format!("released from its ReplicaSet; it serves until a new pod of {} is available", app.workload);
        planner.report(Some(drain), Event::new(Reason::Evacuating, message).about(&pod.id));
        return Ok(detachment);
    }
    let (held, cap) = (subject.takes_traffic(), cap(pod, app.workload));
    if !held && !is_cap_lifted(planner, subject, app) {
        let has_place = pod.live_mark(planner.now).is_some();
        if app.surging + u32::from(!has_place) > cap {
            app.surging -= u32::from(has_place);
            let ours_is_ahead =
                app.placed || app.unsettled || app.pods().any(|sibling| sibling.node == pod.node && sibling.detached);
            if !ours_is_ahead {
                fall_back_when_due(planner, pod, app, drain, "other nodes hold all of its maxSurge");
            }
            return Err(Step::Wait(Wait::new(WaitKind::Turn, format!("waiting its turn under a maxSurge of {cap}"))));
        }
        if app.unsettled && !has_place {
            return Err(Step::Busy);
        }
        app.surging += u32::from(!has_place);
        app.placed = true;
        let is_contended = cap < app.pods().count() as u32 && app.pods().any(|sibling| sibling.node != pod.node);
        if is_contended {
            app.hold_mark(planner, pod)?;
        }
    }
    // While other evacuations add pods, the first one's count is the one that the Deployment really had.
    let earlier = app
        .pods()
        .filter(|sibling| sibling.detached)
        .filter_map(|sibling| Some(sibling.detachment.as_ref()?.available_before))
        .min();
    Err(Step::Change(PodChange::Detach(Detachment {
        hash: pod.labels.get(names::HASH_LABEL).cloned().unwrap_or_default(),
        deployment: app.workload.name.clone(),
        deployment_uid: app.workload.uid.clone(),
        at: planner.now,
        available_before: earlier.unwrap_or(app.available.len() as u32).clamp(1, app.workload.replicas.max(1)),
        held,
        added_safe_to_evict: !pod.has_safe_to_evict
            || pod.detachment.as_ref().is_some_and(|earlier| earlier.added_safe_to_evict),
    })))
}

/// How many others must be available before a detached pod goes, and the wait if they are not.
pub fn await_replacement(
    planner: &mut Planner<'_>,
    pod: &Pod,
    detachment: &Detachment,
    app: &App<'_>,
    drain: &mut Drain,
) -> Result<u32, Step> {
    let need = detachment.available_before.min(app.workload.replicas);
    if drain.withdrawn.is_some()
        && app.pods().filter(|other| other.id != pod.id && other.ready_since.is_some()).count() < need as usize
    {
        return Err(Step::Change(PodChange::Reattach(detachment.clone())));
    }
    if app.others_staying(pod) >= need {
        return Ok(need);
    }
    let trouble = app.trouble();
    fall_back_when_due(planner, pod, app, drain, trouble.as_deref().unwrap_or("no new pod became available"));
    let wait = match trouble {
        Some(why) => Wait::new(WaitKind::NoReplacement, format!("no replacement yet: {why}")),
        None => replacement_wait(),
    };
    Err(app.shortfall(planner, pod, need, wait))
}

pub fn replacement_wait() -> Wait {
    Wait::new(WaitKind::Replacement, "waiting for its replacement")
}

fn fall_back_when_due(planner: &mut Planner<'_>, pod: &Pod, app: &App<'_>, drain: &mut Drain, why: &str) {
    let timeout = planner.policy.surge_timeout;
    let due = app.last_progress(planner, pod, drain) + timeout;
    if drain.deadline.is_some() && planner.reached(due) && drain.fallen_back.insert(app.workload.uid.clone()) {
        let message =
            format!("{} got no replacement in {}, so its pods are evicted: {why}", app.workload, spell(timeout));
        planner.report(Some(drain), Event::new(Reason::EvacuationFailed, message).about(&pod.id));
        planner.plan.wake = Some(planner.now);
    }
}

/// Gives detached pods back to their ReplicaSets, and takes our marks off.
pub fn undo(planner: &mut Planner<'_>, own_pods: &Seen<'_, Pod>) {
    for pod in own_pods.iter().filter(|pod| pod.is_running() && (pod.detachment.is_some() || pod.mark.is_some())) {
        planner.wait(Wait { pod: Some(pod.id.clone()), ..Wait::new(WaitKind::Turn, "going back to its ReplicaSet") });
        let key = CallKey::change_pod(&pod.id);
        if planner.is_writing(&key, pod.version) || super::app::is_stopped(planner, pod) {
            continue;
        }
        let restored = planner.call_of(&key).and_then(|call| call.answer.as_ref()).map(|answer| answer.asked);
        let restored = restored.max(planner.plan.saved.called_off).unwrap_or_default().max(planner.picture.since);
        let refused = planner.refusal(pod);

        let change = match pod.detachment.clone() {
            None => PodChange::Unmark,
            Some(_) if refused.is_some_and(|(at, _)| !planner.reached(at + ADOPTION_WAIT)) => continue,
            Some(detachment) if pod.detached => PodChange::Reattach(detachment),
            Some(detachment) if pod.controller.is_some() => PodChange::ClearDetachment(detachment),
            // A rollout has replaced its ReplicaSet, so the Deployment is whole without it.
            Some(_) if planner.reached(restored + ADOPTION_WAIT) => PodChange::Evict { evacuated: true, budget: None },
            Some(_) => continue,
        };
        planner.call(Action::ChangePod(pod.id.clone(), change));
    }
}
