//! One pod's next step: what still protects it, or the call that moves it.

use std::time::Duration;

use super::app::{App, is_stopped};
use super::budgets::{self, Allowances};
use super::subject::{Context, Order, Subject};
use super::{Planner, Wait, WaitKind, catalog, evacuation, pod_targets};
use crate::model::names;
use crate::model::time::{Time, seconds, spell};
use crate::model::{Action, CallKey, Drain, Event, Pod, PodChange, Reason, WaitPolicy};

/// How long a withdrawn drain waits for a ready replacement to become available, or for a budget to open.
const WIND_DOWN: Duration = seconds(60);

/// Why a pod is not being evicted in this plan.
pub enum Step {
    Change(PodChange),
    /// It has to wait, and gives up any mark.
    Wait(Wait),
    /// It has to wait, and keeps its mark.
    Hold(Wait),
    /// A call for it or for a sibling is under way.
    Busy,
}

/// What a pod's step depends on beyond the pod and its workload.
pub struct Scene<'a> {
    /// The earliest order that still has pods here.
    pub order: Option<Order>,
    pub load_balancers_left: bool,
    /// The watch of the node's pods is working.
    pub is_current: bool,
    pub allowances: Allowances<'a>,
    pub leaving_groups: pod_targets::Leaving,
    pub health: catalog::WantedHealth,
}

/// Asks for the pod's next call, if any, and returns what it waits for.
pub fn advance<'a>(
    planner: &mut Planner<'a>,
    subject: &Subject<'a>,
    app: Option<&mut App<'a>>,
    scene: &mut Scene<'a>,
    drain: &mut Drain,
) -> Wait {
    let pod = subject.pod;
    let stopping = Wait::new(WaitKind::Stopping, "stopping");
    let delete = Action::ChangePod(pod.id.clone(), PodChange::Delete { grace: pod.grace.max(seconds(1)) });
    if !pod.is_running() || is_stopped(planner, pod) {
        return stopping;
    }
    scene.health.stop_if_late(planner, subject);
    if subject.last_moment.is_some_and(|last| planner.reached(last)) {
        return planner
            .call(delete)
            .map_or(stopping, |error| Wait::new(WaitKind::Fault, format!("cannot delete it: {error}")));
    }
    scene.leaving_groups.add_if_late(planner, subject);

    let key = CallKey::change_pod(&pod.id);
    // A probe of a closed budget does not make the pod any less blocked.
    let under_way = match planner.refusal(pod) {
        Some(_) => Wait::new(WaitKind::Budget, budgets::describe(&subject.budgets)),
        None => Wait::new(WaitKind::Turn, "being moved"),
    };
    let cleared = if planner.is_writing(&key, pod.version) {
        Err(Step::Busy)
    } else {
        clear_to_evict(planner, subject, app, scene, drain)
    };
    let step =
        cleared.map_or_else(|step| step, |budget| Step::Change(PodChange::Evict { evacuated: pod.detached, budget }));
    let (change, wait) = match step {
        Step::Change(change) => (Some(change), under_way),
        Step::Wait(wait) | Step::Hold(wait)
            if wait.kind <= WaitKind::Replacement
                && drain.withdrawn.is_some_and(|at| planner.reached(at + WIND_DOWN)) =>
        {
            (pod.detachment.clone().map(PodChange::Reattach), wait)
        }
        Step::Wait(wait) => {
            scene.health.stays_for_now(pod);
            scene.leaving_groups.stays_for_now(pod);
            (pod.mark.map(|_| PodChange::Unmark), wait)
        }
        Step::Hold(wait) => (None, wait),
        Step::Busy => (None, under_way),
    };
    let error = change.and_then(|change| planner.call(Action::ChangePod(pod.id.clone(), change)));
    error.map_or(wait, |error| Wait::new(WaitKind::Fault, format!("cannot move it: {error}")))
}

/// Takes a pod through everything that protects it. Returns the version of its budget.
fn clear_to_evict<'a>(
    planner: &mut Planner<'a>,
    subject: &Subject<'a>,
    mut app: Option<&mut App<'a>>,
    scene: &mut Scene<'a>,
    drain: &mut Drain,
) -> Result<Option<u64>, Step> {
    if drain.closed.is_none() {
        return Err(Step::Wait(Wait::new(WaitKind::Turn, "waiting for the cordon")));
    }
    if !scene.is_current {
        return Err(Step::Hold(Wait::new(WaitKind::Reading, "waiting for news of it")));
    }
    if let Some((annotation, until)) = wait_policy(planner, subject.pod, drain) {
        let until = until.map(|until| format!(" until {until}")).unwrap_or_default();
        return Err(Step::Wait(Wait::new(WaitKind::Annotation, format!("{annotation} lets it finish{until}"))));
    }
    let (unknown, blind) = (unknown(subject, app.as_deref()).cloned(), Context::default());
    // With a deadline, a call that keeps being refused is like a replacement that never comes.
    let timeout = planner.policy.surge_timeout;
    if has_failing_call(planner, subject, app.as_deref())
        && drain.deadline.and(drain.failing_since).is_some_and(|since| planner.reached(since + timeout))
    {
        app = None;
    } else if let Some(wait) = unknown {
        return Err(Step::Hold(wait));
    }
    let context = subject.context.as_ref().unwrap_or(&blind);
    let pod = app.as_ref().map_or(Ok(subject.pod), |app| app.own_view(planner, subject.pod))?;
    let is_given_up = if app.is_some() { !subject.is_evacuated() } else { !has_failed_patch(planner, pod) };
    if let Some(detachment) = pod.detachment.as_ref().filter(|_| pod.detached && is_given_up) {
        // A budget that matches only detached pods allows nothing.
        return Err(Step::Change(PodChange::Reattach(detachment.clone())));
    }

    let is_serving = pod.ready_since.is_some();
    let mut guard = None;
    match app.as_deref_mut() {
        Some(app) if subject.is_evacuated() => {
            let detachment = evacuation::detachment(planner, subject, pod, app, drain)?;
            if is_serving {
                let need = evacuation::await_replacement(planner, pod, detachment, app, drain)?;
                catalog::await_passing(planner, pod, app, need)?;
                guard = Some((need, evacuation::replacement_wait()));
            }
        }
        _ if !planner.plan.response.evict => {
            return Err(Step::Wait(Wait::new(WaitKind::Turn, "left to the other drainer")));
        }
        Some(app) if is_serving => {
            let floor = if subject.budgets.is_empty() { app.floor(planner, pod) } else { 0 };
            // A budget does not know whether the others are healthy in their target group.
            let need = floor.max(u32::from(!context.groups.is_empty() && app.workload.replicas > 1));
            if (1..=app.others_staying(pod)).contains(&need) {
                catalog::await_passing(planner, pod, app, need)?;
            }
            guard = (need > 0).then(|| (need, app.floor_wait(need)));
        }
        _ => {}
    }

    if subject.takes_traffic() && !scene.load_balancers_left {
        return Err(Step::Wait(Wait::new(
            WaitKind::Turn,
            "takes a load balancer's traffic here until that has drained",
        )));
    }
    if scene.order.is_some_and(|order| order < subject.order) {
        return Err(Step::Wait(Wait::new(WaitKind::Turn, "goes after the other pods")));
    }
    catalog::await_listing(planner).map_err(Step::Hold)?;
    // A pod is not taken out of traffic for an eviction that is likely to be refused.
    let is_routed = !context.groups.is_empty() || catalog::entries_of(planner, pod).next().is_some();
    let budget = scene.allowances.take(planner, subject, guard.is_none() && !is_routed)?;

    if let (Some(app), Some((need, short))) = (app, guard)
        && (subject.is_evacuated() || !floor_gives_way(planner, pod, app, need, drain))
    {
        app.clear(planner, pod, need, short)?;
    }
    let quiet = scene.health.await_quiet(planner, pod);
    scene.leaving_groups.await_drained(planner, pod, &context.groups).and(quiet).map_err(Step::Hold)?;
    Ok(budget)
}

fn unknown<'s>(subject: &'s Subject<'_>, app: Option<&'s App<'_>>) -> Option<&'s Wait> {
    subject.context.as_ref().err().or_else(|| app?.siblings.as_ref().err())
}

fn has_failed_patch(planner: &Planner<'_>, pod: &Pod) -> bool {
    planner.picture.history.get(&pod.id.uid).is_some_and(|history| history.patch_failed)
}

pub fn has_failing_call(planner: &Planner<'_>, subject: &Subject<'_>, app: Option<&App<'_>>) -> bool {
    unknown(subject, app).is_some_and(|wait| wait.kind == WaitKind::Fault) || has_failed_patch(planner, subject.pod)
}

/// The annotation that lets a pod finish, and until when, while it still does.
pub fn wait_policy(planner: &mut Planner<'_>, pod: &Pod, drain: &Drain) -> Option<(&'static str, Option<Time>)> {
    // Karpenter counts its duration from the pod's start.
    let annotations = [
        (names::WAIT, pod.annotations.wait, drain.started),
        (names::DO_NOT_DISRUPT, pod.annotations.do_not_disrupt, pod.created),
    ];
    annotations.into_iter().filter(|_| !pod.pending).find_map(|(annotation, wait_policy, from)| match wait_policy? {
        WaitPolicy::UntilFinished => Some((annotation, None)),
        WaitPolicy::For(duration) => (!planner.reached(from + duration)).then_some((annotation, Some(from + duration))),
    })
}

fn floor_gives_way(planner: &mut Planner<'_>, pod: &Pod, app: &mut App<'_>, need: u32, drain: &Drain) -> bool {
    if drain.deadline.is_none() || app.gave_way || app.unsettled || app.others_staying(pod) >= need {
        return false;
    }
    let timeout = planner.policy.surge_timeout;
    app.gave_way = planner.reached(app.last_progress(planner, pod, drain) + timeout);
    if app.gave_way {
        let message =
            format!("{} made no progress in {}, so this pod is evicted below its floor", app.workload, spell(timeout));
        planner.report(Some(drain), Event::new(Reason::FloorGaveWay, message).about(&pod.id));
    }
    app.gave_way
}
