//! Whether a drain has finished, and what people are told about it.

use std::time::Duration;

use super::{Planner, Wait, hook};
use crate::model::time::{Time, seconds, spell};
use crate::model::{Condition, Drain, Event, Node, Reason, Report, Saved, counted};

/// Until a drain and its agent are this old, its blockers are its ordinary course.
const BLOCKED_AFTER: Duration = seconds(10);
const OVERDUE_AFTER: Duration = seconds(15 * 60);
/// The longest that the closing report holds up the hook.
const REPORT_WAIT: Duration = Duration::from_millis(1900);
const WAITS_NAMED: usize = 3;

pub fn causes(drain: &Drain) -> String {
    drain.causes.iter().map(|cause| cause.name()).collect::<Vec<_>>().join(", ")
}

/// Reports on the waits, and returns whether the hook may be completed.
pub fn conclude(planner: &mut Planner<'_>, drain: &mut Drain) -> bool {
    planner.plan.waits.sort_by_key(|wait| wait.kind);
    let is_drained = planner.plan.waits.is_empty();
    if !is_drained {
        name_blockers(planner, drain);
    }
    if !is_drained && !drain.deadline.is_some_and(|deadline| planner.reached(deadline)) {
        // A finished drain opens again for new work, but not for a watch that is reconnecting.
        if planner.plan.waits.iter().any(|wait| wait.pod.is_some() || wait.kind == super::WaitKind::Balancer) {
            drain.finished = None;
        }
        return false;
    }
    let finished = *drain.finished.get_or_insert(planner.now);
    let report = report(planner, drain, finished, is_drained);
    let done = format!("{}; out of {}", report.pods, counted(report.targets, "balancer target"));
    let took = spell(finished.since(drain.started));
    let event = if is_drained {
        Event::new(Reason::Drained, format!("drained in {took} ({}): {done}", causes(drain)))
    } else {
        let waits = summary(&planner.plan.waits);
        Event::new(
            Reason::DeadlineReached,
            format!("deadline reached after {took} ({}): {done}; still waiting for {waits}", causes(drain)),
        )
    };
    planner.report(Some(drain), Event { report: Some(report), ..event }) || planner.reached(finished + REPORT_WAIT)
}

fn report(planner: &Planner<'_>, drain: &Drain, finished: Time, complete: bool) -> Report {
    let after = |moment: Time| moment.since(drain.started).as_millis() as f64 / 1000.0;
    Report {
        causes: drain.causes.clone(),
        complete,
        seconds: after(finished),
        cordon_seconds: drain.closed.map(after),
        pods_seconds: drain.pods_gone.map(after),
        balancers_seconds: drain.load_balancers_left.map(after),
        pods: drain.tally,
        targets: planner
            .plan
            .saved
            .deregistrations
            .iter()
            .filter(|deregistration| deregistration.pod.is_none())
            .count(),
    }
}

fn name_blockers(planner: &mut Planner<'_>, drain: &Drain) {
    if !planner.reached(drain.started.max(planner.picture.since) + BLOCKED_AFTER) || drain.finished.is_some() {
        return;
    }
    let blockers: Vec<Wait> = planner.plan.waits.iter().filter(|wait| wait.kind.is_blocker()).cloned().collect();
    for blocker in &blockers {
        // What follows a colon is an error's own text, which may differ each time.
        let topic = format!(
            "{:?} {}",
            blocker.kind,
            if blocker.pod.is_some() { "" } else { blocker.why.split(':').next().unwrap_or_default() }
        );
        let event = Event { pod: blocker.pod.clone(), ..Event::new(Reason::Blocked, &blocker.why) };
        planner.report(Some(drain), event.on(topic));
    }
    if planner.reached(drain.started + OVERDUE_AFTER) {
        let message =
            format!("not drained after {}; waiting for {}", spell(OVERDUE_AFTER), summary(&planner.plan.waits));
        planner.report(Some(drain), Event::new(Reason::DrainOverdue, message));
    }
}

pub fn summary(waits: &[Wait]) -> String {
    let mut named: Vec<String> = waits.iter().take(WAITS_NAMED).map(Wait::to_string).collect();
    if waits.len() > WAITS_NAMED {
        named.push(format!("and {} more", waits.len() - WAITS_NAMED));
    }
    named.join("; ")
}

pub fn condition(planner: &Planner<'_>, node: &Node) -> Condition {
    let plan = &planner.plan;
    let is_undoing = !plan.waits.is_empty() || node.saved.as_ref().is_some_and(Saved::has_changes);
    let (reason, message) = match &plan.saved.drain {
        Some(drain) if drain.withdrawn.is_some() => {
            (Condition::RETURNING, format!("undoing a drain; {}", summary(&plan.waits)))
        }
        Some(drain) if plan.waits.is_empty() && !plan.response.leave_balancers => {
            ("Assisting", format!("{}: the pods have gone, but the node is still in its balancers", causes(drain)))
        }
        Some(drain) if plan.waits.is_empty() => {
            let hook = hook::trouble(planner).map(|error| format!("; cannot complete the hook: {error}"));
            (Condition::DRAINED, format!("{}: nothing needs this node{}", causes(drain), hook.unwrap_or_default()))
        }
        Some(drain) => {
            let is_blocked = plan.waits.iter().any(|wait| wait.kind.is_blocker());
            let reason = if is_blocked {
                Condition::BLOCKED
            } else if plan.response.evict {
                "Draining"
            } else {
                "Assisting"
            };
            (reason, format!("{}: {}", causes(drain), summary(&plan.waits)))
        }
        None if plan.response.cordon => ("Cordoned", "cordoned on a rebalance recommendation".to_owned()),
        None if is_undoing => (Condition::RETURNING, format!("undoing a drain; {}", summary(&plan.waits))),
        None => (Condition::WATCHING, "no drain under way".to_owned()),
    };
    Condition {
        drained: reason == Condition::DRAINED,
        reason: reason.to_owned(),
        message: message.trim_end_matches("; ").to_owned(),
    }
}
