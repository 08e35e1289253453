//! When a drain is added to the history. Nothing waits for that.

use std::time::Duration;

use super::inputs::Inputs;
use super::planner::Planner;
use crate::model::time::{Time, seconds};
use crate::model::{Action, Call, Drain, DrainResult, Harm, NodeIdentity, PastDrain};

/// The instance may be gone at its deadline, so the drain is recorded this long before too.
pub const BEFORE_DEADLINE: Duration = seconds(4);
/// An instance can also go with no deadline, so a drain that has hurt an app is recorded this often at most meanwhile.
const INTERIM_INTERVAL: Duration = seconds(10);

pub fn is_interim_due(inputs: Inputs<'_>, drain: &Drain) -> bool {
    !drain.hurt.is_empty()
        && inputs.reached(calls(inputs).map(|call| call.started).fold(drain.started, Time::max) + INTERIM_INTERVAL)
}

fn calls<'a>(inputs: Inputs<'a>) -> impl Iterator<Item = &'a Call> {
    inputs.picture.calls.iter().filter(|(key, _)| key.is_for_history()).map(|(_, call)| call)
}

/// `hurt` is as it stands at `end`.
pub fn record(planner: &mut Planner<'_>, drain: &Drain, result: DrainResult, end: Time, hurt: Vec<Harm>) {
    let inputs = planner.inputs;
    let action = Action::RecordHistory(PastDrain {
        node: if let NodeIdentity::Named(name) = &inputs.picture.node { name.clone() } else { String::new() },
        instance: inputs.picture.instance.id.clone(),
        started: drain.started,
        seconds: drain.seconds_until(end),
        causes: drain.causes.clone(),
        result,
        pods: drain.tally,
        hurt,
    });
    // An earlier record that came later would replace this one.
    let is_writing = calls(inputs).any(|call| call.in_flight);
    if inputs.answer(&action).is_none() && !is_writing && !inputs.policy.in_place_of_agent {
        planner.call(action);
    }
}
