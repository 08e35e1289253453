//! Caps how many nodes drain on a rebalance recommendation at once, since a whole pool often gets one together.
//!
//! Each such node holds a place in the shared ConfigMap for as long as its drain lasts. A place is taken by a write that
//! fails if the ConfigMap has changed, so two nodes cannot take the last one.

use std::time::Duration;

use crate::model::notice::Cause;
use crate::model::time::{Time, seconds};
use crate::model::{Action, AdviceClaim, Amount, Outcome};
use crate::plan::planner::Planner;

/// The place of an instance that has gone, or whose drain is over, is free after this long.
const LIFETIME: Duration = seconds(90);
const POLL: Duration = seconds(15);

/// Takes or keeps this node's place, and returns whether it has one.
pub fn hold_place(planner: &mut Planner<'_>) -> bool {
    let (inputs, instance) = (planner.inputs, &planner.inputs.picture.instance.id);
    let Some(most) = inputs.policy.max_rebalancing.filter(|most| *most != Amount::Percent(100)) else { return true };
    let claim = |version: Option<u64>, expired: Vec<String>| {
        Action::ClaimAdvicePlace(AdviceClaim { until: inputs.now + LIFETIME, version, expired })
    };
    let renewal = claim(None, Vec::new());
    let last = inputs.answer(&renewal);
    let has_claimed = last.is_some_and(|last| last.outcome == Outcome::Done && inputs.now < last.asked + LIFETIME);
    if has_claimed || planner.saved.drain.as_ref().is_some_and(|drain| drain.causes.contains(&Cause::Rebalance)) {
        planner.call_every(LIFETIME / 3, renewal);
        return true;
    }
    // After a conflict, the nodes read again one after another.
    let since = last.map_or(Time::default(), |last| last.asked + seconds(2).mul_f64(inputs.picture.chance));
    let reading = planner.reader.read(Action::ReadAdvicePlaces, since, "the nodes that drain on advice");
    if let Ok(Outcome::AdvicePlaces(places)) = reading.map(|answer| &answer.outcome) {
        let others = places.holders.iter().filter(|(holder, _)| *holder != instance);
        let (held, expired): (Vec<_>, Vec<_>) = others.partition(|(_, until)| **until > inputs.now);
        if (held.len() as u32) < most.of_rounded_down(places.nodes).max(1) {
            planner.call(claim(Some(places.version), expired.into_iter().map(|(holder, _)| holder.clone()).collect()));
        } else {
            planner.reader.poll(POLL, Action::ReadAdvicePlaces);
        }
    }
    false
}
