//! Asks the fleet which load balancers hold the node, and records what it finds.

use std::collections::BTreeSet;
use std::time::Duration;

use crate::model::time::{Time, seconds};
use crate::model::{Action, Deregistration, Discovered, Drain, TargetGroup, TargetState, counted};
use crate::plan::fact::Unknown;
use crate::plan::inputs::Inputs;
use crate::plan::planner::{DiscoveryRequest, Planner};
use crate::plan::wait::{Wait, WaitKind};
use crate::plan::{auto_scaling, targets};

/// A drain that began longer ago than this looks again when a hook comes.
const DISCOVERY_LIFETIME: Duration = seconds(600);

pub fn await_complete(planner: &mut Planner<'_>, drain: &mut Drain) -> Result<(), Wait> {
    let inputs = planner.inputs;
    let asked = drain.hook_heard.filter(|heard| *heard > drain.started + DISCOVERY_LIFETIME).unwrap_or(drain.started);
    // The node may have joined another load balancer during a pause.
    let asked = asked.max(drain.resumed.unwrap_or_default());
    let so_far = inputs.picture.discovery.as_ref().filter(|(of, _)| *of == asked).map(|(_, discovered)| discovered);
    if so_far.is_some_and(Discovered::is_complete) {
        drain.discovered = Some(asked);
    }
    if drain.discovered == Some(asked) {
        return Ok(());
    }
    let attached = auto_scaling::attached(&mut planner.reader, drain.started).unwrap_or_default().to_vec();
    planner.discovery = Some(DiscoveryRequest { asked, attached });
    Err(match so_far {
        Some(Discovered { error: None, unread: Some(unread), .. }) => {
            let unread = counted(*unread, "more load balancer");
            Wait::new(WaitKind::LoadBalancer, format!("searching {unread} for this node"))
        }
        _ => Unknown::new("the load balancers", so_far.and_then(|so_far| so_far.error.as_ref())).into(),
    })
}

/// Brings the node's targets up to date with discovery and with the last readings, and returns their target groups.
pub fn record_targets(planner: &mut Planner<'_>, drain: &Drain) -> BTreeSet<TargetGroup> {
    let inputs = planner.inputs;
    record_discovered(inputs, &mut planner.saved.deregistrations, drain);
    let groups: BTreeSet<TargetGroup> = planner.saved.node_targets().map(|known| known.group.clone()).collect();
    let known = &mut planner.saved.deregistrations;
    groups.iter().for_each(|group| record_new_ports(inputs, known, group));
    known.iter_mut().filter(|known| known.pod.is_none()).for_each(|known| targets::follow(inputs, known));
    groups
}

fn record_discovered(inputs: Inputs<'_>, known: &mut Vec<Deregistration>, drain: &Drain) {
    let of_this_drain = inputs.picture.discovery.iter().filter(|(asked, _)| *asked >= drain.started);
    for found in of_this_drain.flat_map(|(_, discovered)| &discovered.targets) {
        let delay_seconds = found.delay.map(|delay| delay.as_secs());
        match known.iter_mut().find(|known| known.is(&found.group, &found.target)) {
            Some(known) => known.delay_seconds = delay_seconds.or(known.delay_seconds),
            None => known.push(Deregistration {
                group: found.group.clone(),
                target: found.target.clone(),
                pod: None,
                ours: false,
                network: found.network,
                delay_seconds,
                stage: if found.is_draining { TargetState::FoundDraining } else { TargetState::Registered },
                since: inputs.now,
                restarts: 0,
            }),
        }
    }
}

fn record_new_ports(inputs: Inputs<'_>, known: &mut Vec<Deregistration>, group: &TargetGroup) {
    let Some(answer) = inputs.answer(&Action::ReadTargets(group.clone())) else { return };
    let Some(first) = known.iter().find(|known| known.group == *group && known.pod.is_none()).cloned() else { return };
    for listed in targets::listed(answer).iter().filter(|listed| listed.target.id == first.target.id) {
        if !known.iter().any(|known| known.pod.is_none() && known.is(group, &listed.target)) {
            let (target, stage) = (listed.target.clone(), TargetState::Gone);
            known.push(Deregistration { target, ours: false, stage, since: Time::default(), ..first.clone() });
        }
    }
}
