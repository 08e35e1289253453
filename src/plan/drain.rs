//! The stages of a drain, which run side by side, and their undoing.

use super::finish::{self, Drained, Standing};
use super::node::{self, NodeFacts};
use super::planner::Planner;
use super::pods::{self, PodForecast};
use super::routes::{self, Traffic};
use super::wait::{Wait, Waits};
use super::{hook, load_balancers, notices, pause, requests, stored_waits, volumes};
use crate::model::Drain;

#[derive(Default)]
pub struct Status {
    pub waits: Vec<Wait>,
    pub forecasts: Vec<PodForecast>,
    pub consul_trouble: Option<String>,
    pub may_terminate: bool,
}

pub fn advance<'a>(planner: &mut Planner<'a>, node: &NodeFacts<'a>, drain: &mut Drain) -> Status {
    // Record
    let hooks = hook::record(planner, drain);
    let deadline = notices::deadline(planner, hooks.deadline);
    drain.deadline = deadline.map(|deadline| deadline.at);
    let cordon = node::await_cordon(planner, node, drain);
    pods::record_tolerating(node, drain);
    volumes::record(node, drain);
    requests::record(planner, node, drain);
    let is_harm_counted = pods::record_harm(planner, drain);

    // Derive
    let situation = pods::Situation { saved: &planner.saved, drain, response: planner.response, deadline };
    let facts = pods::derive(&mut planner.reader, node, situation);

    // Decide
    hook::keep_alive(planner, &hooks, drain);
    if planner.response.pause.is_some() || drain.paused.is_some() {
        let end = hooks.end(planner, drain);
        pause::apply(planner, &facts, drain, end);
    }
    let cordon = cordon.map_err(|waits| planner.response.pause.map_or(waits, |pause| pause.wait().into()));
    // `kubectl drain` leaves the node in its load balancers, which would go on sending to a pod that has gone.
    planner.response.leave_load_balancers |=
        facts.has_request_for_pod_behind_node() || drain.requests.is_some() && planner.saved.labelled;
    let load_balancers = if planner.response.leave_load_balancers {
        let hold = pods::await_other_endpoints(planner, node, &facts, drain);
        load_balancers::leave(planner, node, drain, hold)
    } else {
        load_balancers::stay(planner, node, drain)
    };
    let cannot_leave_load_balancers = load_balancers.as_ref().is_err_and(Waits::has_fault);
    let mut traffic = Traffic::default();
    let pods = pods::move_off(planner, node, &facts, &mut traffic, drain);
    let routes = traffic.apply(planner, node, drain, pods.is_ok());
    let volumes = pods.and_then(|gone| volumes::await_detach(planner, node, drain, gone));
    let is_empty = volumes.as_ref().is_ok_and(|volumes| !volumes.has_given_up()) && facts.stuck().next().is_none();
    let (drained, waits) = Drained::of(cordon, load_balancers, routes, volumes);
    requests::send_heartbeat(planner, node, drain, &waits, cannot_leave_load_balancers);
    requests::clear_ended(planner, node);

    stored_waits::record(planner.inputs, drain, &facts, &waits);

    let standing = Standing {
        drained: drained.filter(|_| is_harm_counted),
        waits: &waits,
        facts: &facts,
        are_pods_known: node.pods.is_listed(),
        gives_up: hooks.gives_up,
    };
    let finished = drain.withdrawn.is_none().then(|| finish::conclude(planner, drain, standing)).flatten();
    Status {
        may_terminate: finished.is_some_and(|finished| hook::complete(planner, &hooks, drain, finished, is_empty)),
        forecasts: pods::forecast(planner, &facts),
        consul_trouble: node.own().and_then(|_| routes::consul_trouble(planner.inputs)),
        waits,
    }
}

/// With no drain, takes back whatever an earlier one has left.
pub fn undo(planner: &mut Planner<'_>, node: &NodeFacts<'_>) -> Status {
    let mut waits = routes::undo(planner, node);
    waits.extend(pods::undo(planner, node));
    waits.extend(requests::clear_ended(planner, node));
    Status { waits, ..Status::default() }
}
