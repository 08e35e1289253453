//! Whether a drain has finished, and what people are told about that.

use std::time::Duration;

use super::estimate::time_to_leave;
use super::load_balancers::LoadBalancersDone;
use super::node::Unschedulable;
use super::planner::Planner;
use super::routes::RoutesDone;
use super::volumes::VolumesDetached;
use super::wait::{Progress, Wait, WaitKind, Waits, summary};
use crate::model::time::{Time, millis, seconds, spell};
use crate::model::{Deregistration, Drain, Event, Reason, Report, counted};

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

pub fn conclude(
    planner: &mut Planner<'_>,
    drain: &mut Drain,
    drained: Option<Drained>,
    waits: &[Wait],
    gives_up: Option<Time>,
) -> Option<Finished> {
    let inputs = planner.inputs;
    if drained.is_none() {
        report_blockers(planner, drain, waits);
        if !drain.deadline.into_iter().chain(gives_up).any(|end| inputs.reached(end)) {
            // A finished drain opens again for new work, but not for a watch that is reconnecting.
            if waits.iter().any(|wait| wait.pod.is_some() || wait.kind == WaitKind::LoadBalancer) {
                drain.finished = None;
            }
            return None;
        }
    }
    let finished = *drain.finished.get_or_insert(inputs.now);
    let report = closing_report(planner, drain, finished, drained.is_some());
    let (took, targets) = (spell(finished.since(drain.started)), counted(report.targets, "load balancer target"));
    let done = format!("{took} ({}): {}; out of {targets}", drain.cause_names(), report.pods);
    let event = match drained {
        Some(_) => Event::new(Reason::Drained, format!("drained in {done}")),
        None if is_only_cut_short(planner, drain, waits) => {
            Event::new(Reason::Drained, format!("drained in {done}; the notice is too short for {}", summary(waits)))
        }
        None => {
            let message = format!("deadline reached after {done}; still waiting for {}", summary(waits));
            Event::new(Reason::DeadlineReached, message)
        }
    };
    let is_reported = planner.report(Some(drain), Event { report: Some(report), ..event });
    (is_reported || inputs.reached(finished + REPORT_WAIT)).then_some(Finished(()))
}

/// Whether all that is left of an interruption's drain is a load balancer's wait, which began promptly and could never
/// have fitted. AWS's default delay is longer than a spot notice, so that is no cause for alarm. Nor is consul-k8s's turn.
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

fn closing_report(planner: &Planner<'_>, drain: &Drain, finished: Time, complete: bool) -> Report {
    let after = |moment: Time| moment.since(drain.started).as_millis() as f64 / 1000.0;
    Report {
        causes: drain.causes.clone(),
        complete,
        seconds: after(finished),
        cordon_seconds: drain.closed.map(after),
        pods_seconds: drain.pods_gone.map(after),
        balancers_seconds: drain.load_balancers_left.map(after),
        pods: drain.tally,
        targets: planner.saved.node_targets().count(),
    }
}

fn report_blockers(planner: &mut Planner<'_>, drain: &Drain, waits: &[Wait]) {
    let inputs = planner.inputs;
    if !inputs.reached(drain.started.max(inputs.picture.since) + BLOCKED_AFTER) || drain.finished.is_some() {
        return;
    }
    for blocker in waits.iter().filter(|wait| wait.kind.is_blocker()) {
        // What follows a colon is an error's own text, which may differ each time.
        let subject = if blocker.pod.is_some() { "" } else { blocker.why.split(':').next().unwrap_or_default() };
        let event = Event { pod: blocker.pod.clone(), ..Event::new(Reason::Blocked, &blocker.why) };
        planner.report(Some(drain), event.on(format!("{} {subject}", blocker.kind.label())));
    }
    if inputs.reached(drain.started + OVERDUE_AFTER) {
        let message = format!("not drained after {}; waiting for {}", spell(OVERDUE_AFTER), summary(waits));
        planner.report(Some(drain), Event::new(Reason::DrainOverdue, message));
    }
}
