//! `lastcall pause`: whether a pause is set, and whether this drain can afford to wait for its end.

use std::time::Duration;

use super::estimate::estimate;
use super::node::NodeFacts;
use super::planner::Planner;
use super::pods::{self, PodFacts};
use super::response::Pause;
use crate::model::time::{Time, seconds};
use crate::model::{ClusterPause, Drain, Event, Filter, Kind, NodeIdentity, Query, Reason, names};

/// How long after its start an agent waits to learn whether the cluster is paused.
const READ_WAIT: Duration = seconds(2);
/// The same where it was paused before a restart.
const READ_WAIT_IF_PAUSED: Duration = seconds(120);
/// Load balancer discovery that has taken this long is not waited for, and AWS's default delay is assumed.
const DISCOVERY_WAIT: Duration = seconds(10);
const DEFAULT_DELAY: Duration = seconds(300);

/// The pause that is set. One that cannot be read does not stop a drain.
pub fn read(planner: &mut Planner<'_>, node: &NodeFacts<'_>) -> Option<Pause> {
    let inputs = planner.inputs;
    if inputs.policy.in_place_of_agent || inputs.picture.node == NodeIdentity::None {
        return None;
    }
    let was_paused = planner
        .saved
        .drain
        .as_ref()
        .is_some_and(|drain| drain.paused.is_some_and(|since| since < inputs.picture.since));
    let query = Query::new(Kind::Pause, "", Filter::Named(names::PAUSE.to_owned()));
    match planner.reader.watch::<ClusterPause>(query, "the pause").listed() {
        Ok(pauses) if !pauses.is_empty() => Some(Pause::Cluster),
        _ if node.own().is_some_and(|own| own.paused) => Some(Pause::Node),
        Err(_) if was_paused && !inputs.reached(inputs.picture.since + READ_WAIT_IF_PAUSED) => Some(Pause::NotRead),
        Err(unknown) if unknown.is_pending() && !inputs.reached(inputs.picture.since + READ_WAIT) => {
            Some(Pause::NotRead)
        }
        _ => None,
    }
}

/// Holds the drain, unless it would then not finish in order by `end`.
pub fn apply<'a>(planner: &mut Planner<'a>, facts: &PodFacts<'a>, drain: &mut Drain, end: Option<Time>) {
    let pause = planner.response.pause.filter(|_| drain.withdrawn.is_none() && drain.finished.is_none());
    let is_set = pause.is_some_and(|pause| pause != Pause::NotRead);
    // Once it has gone on, it goes on: its estimate shrinks as it does.
    let has_gone_on = end.is_some_and(|end| drain.ignores_pause_for.is_some_and(|earlier| end <= earlier));
    let must_go_on = pause.is_some()
        && (planner.response.urgent || has_gone_on || end.is_some_and(|end| is_late(planner, facts, drain, end)));
    if must_go_on && is_set {
        drain.ignores_pause_for = drain.ignores_pause_for.max(end);
        let message =
            "lastcall is paused, but this drain cannot wait: its deadline is near, or no hook holds the instance";
        planner.report(Some(drain), Event::new(Reason::PauseIgnored, message));
    }
    planner.response.pause = pause.filter(|_| !must_go_on);
    match planner.response.pause.filter(|_| is_set) {
        Some(pause) => {
            let since = *drain.paused.get_or_insert(planner.inputs.now);
            planner.report(Some(drain), Event::new(Reason::Paused, pause.wait().why).on(since.to_string()));
            drain.cleared.clear();
            // Pods still come to a node that is not cordoned.
            drain.tolerating.take_if(|_| drain.closed.is_none());
        }
        None if planner.response.pause.is_none() && drain.paused.take().is_some() => {
            drain.resumed = Some(planner.inputs.now)
        }
        None => {}
    }
}

/// Whether what is left is no more than `--surge-timeout` and twice the drain's expected time.
fn is_late<'a>(planner: &Planner<'a>, facts: &PodFacts<'a>, drain: &Drain, end: Time) -> bool {
    let (inputs, mut forecasts) = (planner.inputs, pods::forecast(planner, facts));
    let end = forecasts.iter().filter_map(|forecast| forecast.last_moment).fold(end, Time::min);
    // More time would not help a pod that is blocked.
    forecasts.retain(|forecast| forecast.expected.is_some());
    let expected = estimate(inputs.policy, &planner.saved, &forecasts, inputs.now).total.unwrap_or_default();
    let is_delay_unknown = planner.response.leave_load_balancers
        && drain.discovered.is_none()
        && inputs.reached(drain.started.max(inputs.picture.since) + DISCOVERY_WAIT);
    let expected = if is_delay_unknown { expected.max(DEFAULT_DELAY) } else { expected };
    inputs.reached(end - inputs.policy.surge_timeout - expected.saturating_mul(2))
}
