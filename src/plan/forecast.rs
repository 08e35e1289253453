//! What a drain is expected to do and how long it should take. Nothing is decided from this.

use std::time::Duration;

use super::app::App;
use super::subject::{Method, Order, PodForecast, Subject};
use super::{Plan, Planner, budgets, evacuation, pod_targets, steps};
use crate::model::Policy;
use crate::model::time::{Time, seconds};
use crate::model::{Deregistration, Drain};

/// How long a pod takes to stop is not known, and most are far quicker than their grace period.
const TYPICAL_STOP: Duration = seconds(2);

pub(super) fn fate(
    planner: &mut Planner<'_>,
    subject: &Subject<'_>,
    app: Option<&mut App<'_>>,
    drain: &Drain,
) -> PodForecast {
    let pod = subject.pod;
    let mut fate = match (&subject.context, steps::wait_policy(planner, pod, drain)) {
        _ if !pod.is_running() => PodForecast::new(pod, Method::Evict, "already stopping"),
        (_, Some((annotation, until))) => {
            let expected = until.map(|until| until.since(planner.now));
            PodForecast { expected, ..PodForecast::new(pod, Method::Wait, format!("{annotation} lets it finish")) }
        }
        (Err(unknown), _) => PodForecast { expected: None, ..PodForecast::new(pod, Method::Unknown, &unknown.why) },
        (Ok(context), None) => {
            let mut fate = moved(planner, subject, app, context.obstacle.as_deref());
            if !context.groups.is_empty() && !pod.has_pre_stop {
                fate.why.push_str("; deregistered first");
                fate.expected = fate.expected.map(|expected| expected + pod_targets::LEAD);
            }
            let instances = super::catalog::entries_of(planner, pod).count();
            if let (1.., Some(buffer)) = (instances, planner.policy.consul_buffer) {
                fate.why.push_str(&format!("; {} critical first", crate::model::counted(instances, "Consul instance")));
                fate.expected = fate.expected.map(|expected| expected + buffer);
            }
            fate
        }
    };
    fate.held_for_traffic = subject.takes_traffic();
    fate.last_moment = subject.last_moment;
    fate.races_proxies =
        subject.context.as_ref().is_ok_and(|context| !context.services.is_empty() && !pod.has_pre_stop);
    fate.has_budget = !subject.budgets.is_empty();
    if fate.held_for_traffic {
        fate.why.push_str("; held until the load balancers drain");
    }
    if subject.order != Order::Ordinary {
        fate.why.push_str("; goes last");
    }
    fate
}

fn moved(
    planner: &mut Planner<'_>,
    subject: &Subject<'_>,
    app: Option<&mut App<'_>>,
    obstacle: Option<&str>,
) -> PodForecast {
    let pod = subject.pod;
    let (ahead, start_up) =
        app.as_ref().map_or((0, Duration::ZERO), |app| (app.queued, evacuation::start_up(planner, pod, app.workload)));
    let chain = |method: Method, why: String, waves: u32| PodForecast {
        expected: Some(start_up.saturating_mul(waves)),
        ..PodForecast::new(pod, method, why)
    };
    let app = app.map(|app| {
        app.queued += 1;
        &*app
    });
    let is_closed = matches!(subject.budgets[..], [budget] if budget.allowed == 0 && pod.ready_since.is_some());
    match (obstacle, app, subject.budgets.as_slice()) {
        (_, _, [_, _, ..]) => PodForecast {
            expected: None,
            ..PodForecast::new(pod, Method::Blocked, budgets::describe(&subject.budgets))
        },
        (None, Some(app), _) => {
            let at_once = subject.takes_traffic() || evacuation::is_cap_lifted(planner, subject, app);
            let waves = if at_once { 1 } else { ahead / evacuation::cap(pod, app.workload).max(1) + 1 };
            chain(Method::Evacuate, format!("{} replaces it first", app.workload), waves)
        }
        (Some(why), _, _) if is_closed => PodForecast {
            expected: None,
            ..PodForecast::new(pod, Method::Blocked, format!("{why}; {}", budgets::describe(&subject.budgets)))
        },
        (Some(why), _, [budget]) => {
            chain(Method::Evict, format!("{why}; within budget {}", budget.name), ahead / budget.allowed.max(1))
        }
        (Some(why), Some(app), []) if app.floor(planner, pod) > 0 && pod.ready_since.is_some() => {
            let floor = app.floor(planner, pod);
            let spare = (app.available.len() as u32).saturating_sub(floor).max(1);
            chain(Method::Evict, format!("{why}; {floor} of {} stay ready", app.workload.replicas), ahead / spare)
        }
        (why, _, _) => PodForecast::new(pod, Method::Evict, why.unwrap_or_default()),
    }
}

pub struct Forecast {
    /// `None` if something may block the drain for ever.
    pub total: Option<Duration>,
    /// What the deadline would not leave time for.
    pub cut_short: Vec<String>,
}

/// How long the node stays in a load balancer once it has asked to leave.
pub fn time_to_leave(policy: &Policy, deregistration: &Deregistration) -> Duration {
    deregistration.delay().unwrap_or_default().max(if deregistration.network {
        policy.nlb_hold
    } else {
        Duration::ZERO
    })
}

pub fn forecast(policy: &Policy, plan: &Plan, now: Time) -> Forecast {
    let left = plan.saved.drain.as_ref().and_then(|drain| drain.deadline).map(|deadline| deadline.since(now));
    let mut cut_short = Vec::new();
    let mut balancers = Duration::ZERO;
    for deregistration in plan.saved.deregistrations.iter().filter(|deregistration| deregistration.pod.is_none()) {
        let needs = time_to_leave(policy, deregistration);
        balancers = balancers.max(needs);
        if left.is_some_and(|left| needs > left) {
            cut_short.push(format!("{} needs {} to drain", deregistration.group, crate::model::time::spell(needs)));
        }
    }
    let mut total = Some(balancers.max(TYPICAL_STOP));
    for fate in plan.forecasts.iter().filter(|fate| fate.method != Method::Stay) {
        let wanted =
            fate.expected.map(|expected| if fate.held_for_traffic { expected.max(balancers) } else { expected });
        let last = fate.last_moment.map(|last| last.since(now));
        let stopped = wanted.into_iter().chain(last).min();
        if last.is_some_and(|last| wanted.is_none_or(|wanted| wanted > last)) {
            cut_short.push(format!("pod {} is deleted at its last moment", fate.pod));
        } else if left.zip(stopped).is_some_and(|(left, stopped)| stopped + fate.grace > left) {
            cut_short.push(format!(
                "pod {} may not get all of its {} of grace",
                fate.pod,
                crate::model::time::spell(fate.grace)
            ));
        }
        total = total.zip(stopped).map(|(total, stopped)| total.max(stopped + fate.grace.min(TYPICAL_STOP)));
    }
    cut_short.dedup();
    Forecast { total: total.into_iter().chain(left).min(), cut_short }
}
