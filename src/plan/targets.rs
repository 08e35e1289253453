//! A target's way out of a target group and back in, whether the target is the node or a pod.

use std::collections::BTreeMap;
use std::fmt::Display;

use super::inputs::Inputs;
use super::planner::Planner;
use super::wait::{Wait, WaitKind};
use crate::model::{
    Action, Answer, CallKey, Deregistration, Health, Outcome, Target, TargetGroup, TargetHealth, TargetState,
};

/// The targets in an answer to [`Action::ReadTargets`].
pub fn listed(answer: &Answer) -> &[TargetHealth] {
    if let Outcome::Targets(targets) = &answer.outcome { targets } else { &[] }
}

/// Moves a deregistration on by the last reading of its target group, if that is newer than what is known.
pub fn follow(inputs: Inputs<'_>, known: &mut Deregistration) {
    let Some(answer) = inputs.answer(&Action::ReadTargets(known.group.clone())) else { return };
    let change = inputs.call(&CallKey::change_targets(&known.group));
    if answer.asked < known.since
        || change.is_some_and(|call| call.in_flight || answer.asked < call.started && call.error.is_none())
    {
        return;
    }
    let health = listed(answer).iter().find(|listed| listed.target == known.target).map(|listed| listed.health);
    match (health, known.stage) {
        (Some(Health::Draining), TargetState::Registered | TargetState::Gone) => {
            known.enter(TargetState::FoundDraining, answer.asked)
        }
        (None, TargetState::Registered) => known.enter(TargetState::Gone, answer.asked),
        (None, _) => known.stage = TargetState::Gone,
        (Some(Health::Draining), _) | (Some(_), TargetState::Registered) => {}
        // A readiness gate's controller registers it again every 15 s, so a wait that began anew would never end.
        (Some(Health::Unready), _) if known.pod.is_some() => (known.stage, known.ours) = (TargetState::Returned, true),
        (Some(_), _) => {
            known.restarts = known.restarts.saturating_add(1);
            known.enter(TargetState::Registered, inputs.now)
        }
    }
}

/// The wait for a deregistration from `group`, which people know as `what`.
pub fn leaving(inputs: Inputs<'_>, group: &TargetGroup, what: impl Display) -> Wait {
    let error = inputs.error(&CallKey::change_targets(group));
    Wait::new(WaitKind::LoadBalancer, format!("leaving {what}")).unless_failed(format_args!("leave {what}"), error)
}

fn by_group(planner: &Planner<'_>, is_chosen: impl Fn(&Deregistration) -> bool) -> BTreeMap<TargetGroup, Vec<Target>> {
    let mut groups: BTreeMap<TargetGroup, Vec<Target>> = BTreeMap::new();
    for known in planner.saved.deregistrations.iter().filter(|known| is_chosen(known)) {
        let targets = groups.entry(known.group.clone()).or_default();
        // Pods on the host network share an address.
        if !targets.contains(&known.target) {
            targets.push(known.target.clone());
        }
    }
    groups
}

/// Deregisters the chosen targets, with one call for each target group.
pub fn deregister(planner: &mut Planner<'_>, is_chosen: impl Fn(&Deregistration) -> bool) {
    for (group, targets) in by_group(planner, is_chosen) {
        planner.call(Action::Deregister(group, targets));
    }
}

/// Registers the chosen targets again, and returns a wait for each target group.
pub fn register(planner: &mut Planner<'_>, is_chosen: impl Fn(&Deregistration) -> bool) -> Vec<Wait> {
    let groups = by_group(planner, is_chosen).into_iter();
    let rejoin = |(group, targets): (TargetGroup, Vec<Target>)| {
        let error = planner.call(Action::Register(group.clone(), targets));
        Wait::new(WaitKind::LoadBalancer, format!("rejoining {group}"))
            .unless_failed(format_args!("rejoin {group}"), error)
    };
    groups.map(rejoin).collect()
}
