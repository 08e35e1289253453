//! The route to a pod that is itself a load balancer's target, in an `ip` target group.

use std::time::Duration;

use super::backend::{Backend, LOAD_BALANCER_LAG, have_long_been_out, registered_by};
use super::route::{Changes, Presence, Route, Scope, Wanted};
use crate::model::time::{Time, millis, seconds};
use crate::model::{
    Action, CallKey, Deregistration, Drain, Health, Outcome, Pod, Saved, TargetGroup, TargetHealth, TargetState,
};
use crate::plan::fact::{Fact, Watched};
use crate::plan::inputs::Inputs;
use crate::plan::load_balancers::LABEL_WAIT;
use crate::plan::node::NodeFacts;
use crate::plan::planner::{Planner, Reader};
use crate::plan::targets;
use crate::plan::wait::{Progress, Wait, WaitKind, Waits};

const POLL: Duration = seconds(1);
/// With many target groups, one node reads no more than this often in all.
const READ_SPACING: Duration = millis(400);
/// A reading that came longer ago than this does not show that a target is still out.
const READING_LIFETIME: Duration = seconds(2);
/// The controller registers a ready pod again at each change to its Service's endpoints, which may never end.
const MOST_RESTARTS: u32 = 5;

pub struct IpTargets;

impl Route for IpTargets {
    fn scope(&self) -> Scope {
        Scope::Pod
    }

    fn serves(&self, _: Inputs<'_>, backend: &Backend<'_>) -> Fact<bool> {
        Ok(!backend.target_groups.is_empty())
    }

    /// A target group is read again for as long as one of them is not healthy in it.
    fn read_healthy<'a>(
        &self,
        reader: &mut Reader<'a>,
        backend: &Backend<'a>,
        mut replicas: Vec<&'a Pod>,
    ) -> Fact<Vec<&'a Pod>> {
        let groups = backend.target_groups.iter();
        let first_readings = groups.clone().map(|(group, _)| reader.read(read(group), Time::default(), group));
        let readings = first_readings.collect::<Vec<_>>().into_iter().collect::<Fact<Vec<_>>>()?;
        let (inputs, ready) = (reader.inputs, replicas.clone());
        for ((group, services), reading) in groups.zip(readings) {
            let listed = targets::listed(reading);
            // A target group that has been deleted or was never used has nothing to be healthy in.
            let is_healthy = |pod: &&Pod| {
                // A leader's Service selects only one of them.
                !services.iter().any(|service| service.selects(pod))
                    || reading.asked >= rejoined(inputs, pod)
                        && (listed.is_empty() || listed.iter().any(|at| is_at(pod, at) && at.health == Health::Serving))
            };
            if !ready.iter().all(is_healthy) {
                poll(reader, group);
                replicas.retain(is_healthy);
            }
        }
        Ok(replicas)
    }

    fn presence(&self, _: Inputs<'_>, saved: &Saved, pod: &Pod) -> Presence {
        if saved.deregistrations.iter().any(|known| known.is_of(pod)) { Presence::Out } else { Presence::In }
    }

    /// The same for a network load balancer: its hold is longer than a spot notice, and a replacement is worth more.
    fn lead(&self, _: Inputs<'_>, backend: &Backend<'_>) -> Option<Duration> {
        (!backend.groups_to_leave.is_empty()).then_some(LOAD_BALANCER_LAG)
    }

    fn await_quiet(&self, planner: &mut Planner<'_>, _: &Drain, backend: &Backend<'_>) -> Result<(), Wait> {
        let groups = backend.groups_to_leave.iter();
        groups.map(|group| await_quiet_in(planner, backend.pod, group)).collect::<Vec<_>>().into_iter().collect()
    }

    fn is_nearly_quiet(&self, planner: &Planner<'_>, pod: &Pod) -> bool {
        have_long_been_out(planner.saved.deregistrations.iter().filter(|known| known.is_of(pod)), planner.inputs.now)
    }

    fn apply(
        &self,
        planner: &mut Planner<'_>,
        node: &NodeFacts<'_>,
        drain: &Drain,
        changes: Changes,
        _: bool,
    ) -> Progress<()> {
        let wanted = |known: &Deregistration| changes.get(known.pod.as_ref()?).copied();
        let inputs = planner.inputs;
        // The record lets a restarted agent put the pod back. Under a deadline the pod goes in any case.
        let is_due = |known: &Deregistration| {
            node.own().is_some_and(|own| own.has_recorded(known))
                || drain.deadline.is_some() && inputs.reached(known.since + LABEL_WAIT)
        };
        targets::deregister(planner, |known| {
            wanted(known) == Some(Wanted::Out) && known.is_registered() && is_due(known)
        });
        forget_stopped(&mut planner.saved, node);
        Waits::until_none(targets::register(planner, |known| known.ours && wanted(known) == Some(Wanted::In)))
    }

    fn undo(&self, planner: &mut Planner<'_>, node: &NodeFacts<'_>) -> Vec<Wait> {
        forget_stopped(&mut planner.saved, node);
        if !matches!(node.pods, Watched::Current(_)) {
            return Vec::new();
        }
        planner.saved.deregistrations.retain(|known| known.ours);
        targets::register(planner, |known| known.pod.is_some())
    }

    fn describe(&self, inputs: Inputs<'_>, backend: &Backend<'_>) -> Option<String> {
        self.lead(inputs, backend).map(|_| "deregistered first".to_owned())
    }
}

fn read(group: &TargetGroup) -> Action {
    Action::ReadTargets(group.clone())
}

fn poll(reader: &mut Reader<'_>, group: &TargetGroup) {
    let polled = reader.inputs.picture.calls.keys().filter(|key| key.is_targets_read()).count() as u32;
    reader.poll(POLL.max(READ_SPACING * polled), read(group));
}

/// When many nodes drain, an answer can take longer than it lasts, so its age counts from when it came.
fn fresh_from(inputs: Inputs<'_>, group: &TargetGroup) -> Time {
    inputs.now - READING_LIFETIME - inputs.answer(&read(group)).map_or(Duration::ZERO, |answer| answer.took)
}

fn rejoined(inputs: Inputs<'_>, pod: &Pod) -> Time {
    inputs.history(pod).map(|history| history.rejoined).unwrap_or_default()
}

fn is_at(pod: &Pod, listed: &TargetHealth) -> bool {
    pod.addresses.contains(&listed.target.id)
}

fn await_quiet_in(planner: &mut Planner<'_>, pod: &Pod, group: &TargetGroup) -> Result<(), Wait> {
    let inputs = planner.inputs;
    record_targets(planner, pod, group)?;
    let own = || planner.saved.deregistrations.iter().filter(|known| known.group == *group && known.is_of(pod));
    let Some(quiet) = own().map(|known| known.since + known.nlb_hold(inputs.policy).unwrap_or(LOAD_BALANCER_LAG)).max()
    else {
        return Ok(());
    };
    if own().any(|known| known.restarts >= MOST_RESTARTS) {
        Ok(())
    } else if own().any(Deregistration::is_registered) {
        Err(targets::leaving(inputs, group, group))
    } else if !inputs.reached(quiet) {
        // Its controller may register it again, and the sooner that is seen the less of the wait is lost.
        poll(&mut planner.reader, group);
        Err(Wait::new(WaitKind::LoadBalancer, format!("{group} may send it requests until {quiet}")).until(quiet))
    } else if inputs.is_in_flight(&CallKey::change_targets(group)) {
        // The call under way may be one that puts this very pod back.
        Err(targets::leaving(inputs, group, group))
    } else {
        Ok(planner.reader.read(read(group), quiet.max(fresh_from(inputs, group)), group).map(drop)?)
    }
}

/// Adds the pod's targets to the saved state, and keeps them up to date.
fn record_targets(planner: &mut Planner<'_>, pod: &Pod, group: &TargetGroup) -> Fact<()> {
    let (inputs, known) = (planner.inputs, &mut planner.saved.deregistrations);
    let summary = planner.reader.read(Action::ReadGroup(group.clone()), Time::default(), group);
    let is_own = |known: &Deregistration| known.group == *group && known.is_of(pod);
    if !known.iter().any(is_own) {
        // Until this pod was marked, another node could take one of the others out and put it back unseen.
        let marked = pod.mark.and(inputs.call(&CallKey::change_pod(&pod.id))).map(|call| call.started);
        let since = marked
            .unwrap_or_default()
            .max(fresh_from(inputs, group))
            .max(rejoined(inputs, pod))
            .max(registered_by(pod, inputs.now));
        let listed = targets::listed(planner.reader.read(read(group), since, group)?);
        let network = matches!(&summary?.outcome, Outcome::GroupSummary(Some(summary)) if summary.network);
        known.extend(listed.iter().filter(|listed| is_at(pod, listed)).map(|listed| Deregistration {
            group: group.clone(),
            target: listed.target.clone(),
            pod: Some(pod.id.uid.clone()),
            ours: listed.health != Health::Draining,
            network,
            delay_seconds: None,
            stage: if listed.health == Health::Draining { TargetState::FoundDraining } else { TargetState::Registered },
            since: inputs.now,
            restarts: 0,
        }));
    }
    known.iter_mut().filter(|known| is_own(known)).for_each(|known| targets::follow(inputs, known));
    Ok(())
}

fn forget_stopped(saved: &mut Saved, node: &NodeFacts<'_>) {
    let is_running = |known: &Deregistration| node.pods.iter().any(|pod| known.is_of(pod) && pod.is_running());
    saved.deregistrations.retain(|known| known.pod.is_none() || !node.pods.is_listed() || is_running(known));
}
