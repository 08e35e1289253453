//! Takes each pod through the steps: to move it on, or to forecast its move.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use super::allowances::allowances;
use super::counts::Counts;
use super::facts::PodFacts;
use super::force;
use super::forecast::{Method, PodForecast};
use super::leaving_pod::{LeavingPod, Phase};
use super::method::MoveBy;
use super::replicas::Replicas;
use super::step::{Context, Halt, Step, Subject};
use super::steps::{STEPS, denial, refusal_by};
use crate::model::time::seconds;
use crate::model::{Action, Drain, PodChange};
use crate::plan::planner::Planner;
use crate::plan::routes::Traffic;
use crate::plan::wait::{Wait, WaitKind};

/// How long a withdrawn drain waits for a ready replacement to become available, or for a budget to open.
const WIND_DOWN: Duration = seconds(60);

fn steps_of(subject: &Subject<'_, '_>) -> impl Iterator<Item = &'static dyn Step> {
    STEPS.iter().copied().filter(|step| step.applies(subject))
}

/// Tells the pods that share their counts from those of other workloads.
fn workload_of<'a>(leaving: &LeavingPod<'a>) -> Option<*const Replicas<'a>> {
    leaving.workload.as_ref().map(Rc::as_ptr)
}

/// Asks for each pod's next call, and returns one wait for each pod.
pub fn advance<'a>(
    planner: &mut Planner<'a>,
    all: &PodFacts<'a>,
    traffic: &mut Traffic,
    drain: &mut Drain,
) -> Vec<Wait> {
    let (inputs, response) = (planner.inputs, planner.response);
    // A pod that takes the steps is cleared only if it passes them again. One whose hold starts over keeps its time.
    let keeps = |it: &LeavingPod<'_>| it.phase == Phase::Changing || inputs.is_in_endpoint_hold(it.pod);
    drain.cleared.retain(|uid, _| all.awaited().any(|it| it.pod.id.uid == *uid && keeps(it)));
    let (allowances, mut counts) = (&mut allowances(inputs, all), BTreeMap::new());
    // What refused one pod to the end is likely to refuse the next, which then need not wait as long again.
    let mut is_failing =
        inputs.picture.history.values().any(|it| it.patch_failed && it.stopped.is_some() && it.forced.is_none());
    let advance = |leaving: &LeavingPod<'a>| {
        let new = || {
            leaving
                .workload
                .as_ref()
                .map(|replicas| Counts::new(inputs, replicas, leaving.pod, drain.deadline))
                .unwrap_or_default()
        };
        let counts = counts.entry(workload_of(leaving)).or_insert_with(new);
        let mut context = Context { planner, drain, traffic, allowances, counts };
        let (wait, is_writing) = advance_pod(&Subject { inputs, response, leaving, all }, &mut context);
        is_failing |= leaving.keeps_failing(is_writing);
        wait.about(&leaving.pod.id)
    };
    let waits = all.awaited().map(advance).collect();
    drain.failing_since = (all.is_current && is_failing).then(|| drain.failing_since.unwrap_or(inputs.now));
    waits
}

/// Also returns whether a write is what the pod waits for.
fn advance_pod<'a>(subject: &Subject<'_, 'a>, context: &mut Context<'_, 'a>) -> (Wait, bool) {
    let (leaving, pod, stopping) = (subject.leaving, subject.leaving.pod, Wait::new(WaitKind::Stopping, "stopping"));
    if let (Some(last), Phase::Changing | Phase::InTraffic | Phase::OutOfTraffic) = (leaving.last_moment, leaving.phase)
    {
        context.traffic.leave_if_late(context.planner, context.drain, &leaving.backend, last);
    }
    let halt = match leaving.phase {
        Phase::Stopping | Phase::Stuck => {
            let error = force::end_grace_when_due(context.planner, leaving);
            return (stopping.unless_failed("cut its grace period", error), true);
        }
        Phase::Overdue => {
            context.traffic.keep_out(pod);
            return (stopping.unless_failed("delete it", force::delete(context.planner, leaving)), true);
        }
        Phase::Changing => Halt::Busy,
        Phase::InTraffic | Phase::OutOfTraffic => steps_of(subject)
            .find_map(|step| step.take(subject, context).err())
            .unwrap_or_else(|| Halt::Change(leaving.eviction(subject.inputs.now))),
    };
    let is_writing = matches!(halt, Halt::Change(_) | Halt::Busy);
    let (change, wait) = resolve(subject, context, halt);
    let error = change.and_then(|change| context.planner.call(Action::ChangePod(pod.id.clone(), change)));
    (wait.unless_failed("move it", error), is_writing)
}

/// The write that follows from a halt, and what the pod is shown to wait for.
fn resolve(subject: &Subject<'_, '_>, context: &mut Context<'_, '_>, halt: Halt) -> (Option<PodChange>, Wait) {
    let (inputs, pod) = (subject.inputs, subject.leaving.pod);
    // Trying a closed budget again does not make the pod any less blocked.
    let under_way = || match (inputs.refusal(pod), inputs.history(pod).and_then(|history| history.denied.as_ref())) {
        (_, Some((_, why))) => denial(why),
        (Some(_), _) => Wait::new(WaitKind::Budget, refusal_by(&subject.leaving.budgets)),
        (None, None) => Wait::new(WaitKind::Turn, "being moved"),
    };
    match halt {
        Halt::Change(change) => (Some(change), under_way()),
        Halt::Busy => (None, under_way()),
        Halt::Wait(wait) | Halt::Hold(wait)
            if wait.kind <= WaitKind::Replacement
                && context.drain.withdrawn.is_some_and(|at| inputs.reached(at + WIND_DOWN)) =>
        {
            (pod.detachment.clone().map(PodChange::Reattach), wait)
        }
        Halt::Wait(wait) => {
            context.traffic.put_back(pod);
            (pod.mark.map(|_| PodChange::Unmark), wait)
        }
        Halt::Hold(wait) => (None, wait),
    }
}

pub fn forecast<'a>(planner: &Planner<'a>, all: &PodFacts<'a>) -> Vec<PodForecast> {
    let mut queues: BTreeMap<_, u32> = BTreeMap::new();
    let forecast = |leaving: &LeavingPod<'a>| {
        let (pod, subject) =
            (leaving.pod, Subject { inputs: planner.inputs, response: planner.response, leaving, all });
        let why = if let Ok(MoveBy::Eviction(why) | MoveBy::InTheWay(why)) = &leaving.move_by { why } else { "" };
        let mut forecast = PodForecast::new(pod, Method::Evict, why);
        (forecast.last_moment, forecast.has_budget) = (leaving.last_moment, !leaving.budgets.is_empty());
        if let Some(Replicas { workload, .. }) = leaving.workload.as_deref() {
            forecast.app = workload.to_string();
            forecast.serving_replicas = forecast.serving_replicas.and(Some(workload.replicas));
        }
        if !pod.is_running() {
            forecast.settle(Method::Evict, why.to_owned(), Some(Duration::ZERO));
        }
        let queue = workload_of(leaving).map(|uid| queues.entry(uid).or_default());
        let ahead = queue.as_deref().copied().unwrap_or_default();
        steps_of(&subject).for_each(|step| step.forecast(&subject, ahead, &mut forecast));
        queue.into_iter().for_each(|queue| *queue += u32::from(!forecast.is_settled()));
        forecast
    };
    let staying = all.staying.iter().map(|(pod, why)| PodForecast::new(pod, Method::Stay, why));
    staying.chain(all.awaited().map(forecast)).collect()
}
