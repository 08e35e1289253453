//! Adds the pods' forecasts and the load balancers' delays up to a drain's duration. Nothing is decided from this.

use std::time::Duration;

use super::pods::{Method, PodForecast};
use crate::model::time::{Time, seconds, spell};
use crate::model::{Deregistration, Policy, Saved};

/// How long a pod takes to stop is not known, and most are far quicker than their grace period.
const TYPICAL_STOP: Duration = seconds(2);

pub struct Estimate {
    /// `None` if something may block the drain for ever.
    pub total: Option<Duration>,
    /// What the deadline would not leave time for.
    pub cut_short: Vec<String>,
}

/// How long the node stays in a load balancer once it has asked to leave.
pub fn time_to_leave(policy: &Policy, target: &Deregistration) -> Duration {
    target.delay().unwrap_or_default().max(target.nlb_hold(policy).unwrap_or_default())
}

pub fn estimate(policy: &Policy, saved: &Saved, forecasts: &[PodForecast], now: Time) -> Estimate {
    let left = saved.drain.as_ref().and_then(|drain| drain.deadline).map(|deadline| deadline.since(now));
    let (mut cut_short, mut load_balancers) = (Vec::new(), Duration::ZERO);
    for target in saved.node_targets() {
        let needs = time_to_leave(policy, target);
        load_balancers = load_balancers.max(needs);
        if left.is_some_and(|left| needs > left) {
            cut_short.push(format!("{} needs {} to drain", target.group, spell(needs)));
        }
    }
    let mut total = Some(load_balancers.max(TYPICAL_STOP));
    for forecast in forecasts.iter().filter(|forecast| forecast.method != Method::Stay) {
        let PodForecast { pod, grace, held_for_traffic, .. } = forecast;
        let needed =
            forecast.expected.map(|needed| if *held_for_traffic { needed.max(load_balancers) } else { needed });
        let last = forecast.last_moment.map(|last| last.since(now));
        let stopped = needed.into_iter().chain(last).min();
        if last.is_some_and(|last| needed.is_none_or(|needed| needed > last)) {
            cut_short.push(format!("pod {pod} is deleted at its last moment"));
        } else if left.zip(stopped).is_some_and(|(left, stopped)| stopped + *grace > left) {
            cut_short.push(format!("pod {pod} may not get all of its {} of grace", spell(*grace)));
        }
        total = total.zip(stopped).map(|(total, stopped)| total.max(stopped + TYPICAL_STOP.min(*grace)));
    }
    cut_short.dedup();
    Estimate { total: total.into_iter().chain(left).min(), cut_short }
}
