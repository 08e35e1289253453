//! Whether a drain has finished, and what people are told about that.

use std::time::Duration;

use super::estimate::time_to_leave;
use super::history;
use super::load_balancers::LoadBalancersDone;
use super::node::Unschedulable;
use super::planner::Planner;
use super::pods::{self, PodFacts};
use super::routes::RoutesDone;
use super::volumes::VolumesDetached;
use super::wait::{Progress, Wait, WaitKind, Waits, summary};
use crate::model::time::{Time, millis, seconds, spell};
use crate::model::{
    Deregistration, Drain, DrainResult, Event, Harm, NodeIdentity, Reason, Report, counted, harm_summary,
};

/// Until a drain and its agent are this old, its blockers are its ordinary course.
const BLOCKED_AFTER: Duration = seconds(10);
const OVERDUE_AFTER: Duration = seconds(15 * 60);
const PROMPTLY: Duration = seconds(15);
/// The longest that the closing report holds up the hook.
const REPORT_WAIT: Duration = millis(1900);

/// Nothing needs the node. Only a stage can make its own proof, so none can be left out of this.
pub struct Drained(());

impl Drained {
    /// Also returns what the stages wait for, the weightiest first. Volumes detach only once the pods have gone.
    pub fn of(
        cordon: Progress<Unschedulable>,
        load_balancers: Progress<LoadBalancersDone>,
        routes: Progress<RoutesDone>,
        volumes: Progress<VolumesDetached>,
    ) -> (Option<Self>, Vec<Wait>) {
        match Waits::both(Waits::both(cordon, load_balancers), Waits::both(volumes, routes)) {
            Ok(_) => (Some(Self(())), Vec::new()),
            Err(waits) => {
                let mut waits = Vec::from_iter(waits);
                waits.sort_by_key(|wait| wait.kind);
                waits.dedup();
                (None, waits)
            }
        }
    }
}

/// The drain is drained or out of time, and its report has gone out. The hook cannot be completed without this.
pub struct Finished(());

/// Where the stages have got to.
pub struct Standing<'s, 'a> {
    pub drained: Option<Drained>,
    pub waits: &'s [Wait],
    pub facts: &'s PodFacts<'a>,
    pub are_pods_known: bool,
    pub gives_up: Option<Time>,
}

pub fn conclude<'a>(planner: &mut Planner<'a>, drain: &mut Drain, standing: Standing<'_, 'a>) -> Option<Finished> {
    let Standing { drained, waits, facts, are_pods_known, gives_up } = standing;
    let inputs = planner.inputs;
    if drained.is_none() {
        report_blockers(planner, drain, waits);
        let end = drain.deadline.into_iter().chain(gives_up).min();
        // A finished drain opens again for new work, but not for a watch that is reconnecting.
        let has_work = waits.iter().any(|wait| wait.pod.is_some() || wait.kind == WaitKind::LoadBalancer);
        let Some(end) = end.filter(|end| inputs.reached(*end)) else {
            drain.finished.take_if(|_| has_work);
            let is_lost = drain.deadline.is_some_and(|deadline| inputs.reached(deadline - history::BEFORE_DEADLINE));
            if drain.finished.is_none() && (is_lost || history::is_interim_due(inputs, drain)) {
                let hurt = harm(planner, drain, facts, inputs.now, is_lost);
                history::record(planner, drain, DrainResult::Unfinished, inputs.now, hurt);
            }
            return None;
        };
        if !has_work && drain.finished.is_some_and(|finished| finished < end) {
            return Some(Finished(()));
        }
    }
    let finished = *drain.finished.get_or_insert(inputs.now);
    let is_lost = drained.is_none() && drain.deadline.is_some_and(|deadline| inputs.now >= deadline);
    let hurt = harm(planner, drain, facts, finished, is_lost);
    let lead = if are_pods_known || !hurt.is_empty() {
        harm_summary(&hurt)
    } else {
        "the node's pods are not known".to_owned()
    };
    let report = closing_report(planner, drain, finished, drained.is_some(), hurt);
    let (took, targets) = (spell(finished.since(drain.started)), counted(report.targets, "load balancer target"));
    let done = format!("{took} ({}): {}; out of {targets}", drain.cause_names(), report.pods);
    let (reason, result, rest) = match drained {
        Some(_) => (Reason::Drained, DrainResult::Drained, format!("drained in {done}")),
        None if is_only_cut_short(planner, drain, waits) => (
            Reason::Drained,
            DrainResult::Drained,
            format!("drained in {done}; the notice is too short for {}", summary(waits)),
        ),
        None => (
            Reason::DeadlineReached,
            DrainResult::DeadlineReached,
            format!("deadline reached after {done}; still waiting for {}", summary(waits)),
        ),
    };
    history::record(planner, drain, result, finished, report.hurt.clone());
    let event = Event::new(reason, format!("{lead}; {rest}"));
    let is_reported = planner.report(Some(drain), Event { report: Some(report.into()), ..event });
    (is_reported || inputs.reached(finished + REPORT_WAIT)).then_some(Finished(()))
}

/// The apps that were hurt up to `end`. With `is_lost`, the pods that still run go with the instance.
fn harm<'a>(planner: &mut Planner<'a>, drain: &Drain, facts: &PodFacts<'a>, end: Time, is_lost: bool) -> Vec<Harm> {
    let left = facts.leaving.iter().map(|leaving| leaving.pod).filter(|_| is_lost);
    pods::harm_at_deadline(planner, drain, left).into_iter().map(|harm| harm.until(end)).collect()
}

/// Whether all that is left of an interruption's drain is a load balancer's wait, which began promptly and could never
/// have fitted. AWS's default delay is longer than a spot notice, so that is no cause for alarm. Nor is a wait for consul-k8s.
fn is_only_cut_short(planner: &Planner<'_>, drain: &Drain, waits: &[Wait]) -> bool {
    let (Some(deadline), Some(leaving), Some(_)) = (drain.deadline, drain.leaving, drain.discovered) else {
        return false;
    };
    let has_done_its_best = |target: &Deregistration| {
        let needs = time_to_leave(planner.inputs.policy, target);
        let could_not_fit = target.since <= leaving + PROMPTLY && drain.started + PROMPTLY + needs > deadline;
        !target.is_registered() && (target.since + needs <= deadline || could_not_fit)
    };
    planner.response.urgent
        && waits.iter().all(|wait| matches!(wait.kind, WaitKind::LoadBalancer | WaitKind::Consul) && wait.pod.is_none())
        && planner.saved.node_targets().all(has_done_its_best)
}

fn closing_report(planner: &Planner<'_>, drain: &Drain, finished: Time, complete: bool, hurt: Vec<Harm>) -> Report {
    let after = |moment: Time| drain.seconds_until(moment);
    Report {
        causes: drain.causes.clone(),
        complete,
        seconds: after(finished),
        cordon_seconds: drain.closed.map(after),
        pods_seconds: drain.pods_gone.map(after),
        balancers_seconds: drain.load_balancers_left.map(after),
        pods: drain.tally,
        targets: planner.saved.node_targets().count(),
        hurt,
    }
}

fn report_blockers(planner: &mut Planner<'_>, drain: &Drain, waits: &[Wait]) {
    let inputs = planner.inputs;
    if !inputs.reached(drain.started.max(inputs.picture.since) + BLOCKED_AFTER) || drain.finished.is_some() {
        return;
    }
    let node = if let NodeIdentity::Named(name) = &inputs.picture.node { name } else { "NODE" };
    for blocker in waits.iter().filter(|wait| wait.kind.is_blocker()) {
        // What follows a colon is an error's own text, which may differ each time.
        let subject = if blocker.pod.is_some() { "" } else { blocker.why.split(':').next().unwrap_or_default() };
        let remedy = blocker.kind.remedy(node, blocker.pod.as_ref().map(ToString::to_string).as_deref(), &blocker.why);
        let message = format!("{}. What to do: {remedy}", blocker.why);
        let event = Event { pod: blocker.pod.clone(), ..Event::new(Reason::Blocked, message) };
        planner.report(Some(drain), event.on(format!("{} {subject}", blocker.kind.label())));
    }
    if inputs.reached(drain.started + OVERDUE_AFTER) {
        let message = format!("not drained after {}; waiting for {}", spell(OVERDUE_AFTER), summary(waits));
        planner.report(Some(drain), Event::new(Reason::DrainOverdue, message));
    }
}
