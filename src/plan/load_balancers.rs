//! The node's way out of its load balancers, and back in.

mod discovery;

use std::collections::BTreeSet;
use std::time::Duration;

use super::fact::Unknown;
use super::node::{Lookup, NodeFacts};
use super::planner::{Planner, Reader};
use super::response::Pause;
use super::wait::{Progress, Wait, WaitKind, Waits};
use super::{notices, targets};
use crate::model::notice::Source;
use crate::model::time::{Time, millis, seconds};
use crate::model::{Action, Deregistration, Drain, Node, TargetGroup, TargetState};

/// How long deregistration waits for Kubernetes to take the exclusion label.
pub const LABEL_WAIT: Duration = seconds(2);
const POLL: Duration = millis(750);
/// With many target groups, one node reads no more than this often in all.
const POLL_SPACING: Duration = millis(400);
/// A controller could have registered the node again since a confirmation this old.
const CONFIRMATION_LIFETIME: Duration = seconds(10);

/// The node has drained from every load balancer that this drain has to take it out of.
pub struct LoadBalancersDone(());

/// Takes the node out of every load balancer. `cleared` is whether its pods can do without them yet.
pub fn leave(
    planner: &mut Planner<'_>,
    node: &NodeFacts<'_>,
    drain: &mut Drain,
    cleared: Result<(), Wait>,
) -> Progress<LoadBalancersDone> {
    let discovered = discovery::await_complete(planner, drain);
    let groups = discovery::record_targets(planner, drain);
    let poll = POLL.max(POLL_SPACING * groups.len() as u32);

    let (mut known, mut due) = (std::mem::take(&mut planner.saved.deregistrations), BTreeSet::new());
    let each = known.iter_mut().filter(|target| target.pod.is_none()).map(|target| match target.stage {
        TargetState::Registered => {
            if prepare_deregistration(planner, node, drain, target) {
                due.insert((target.group.clone(), target.target.clone()));
            }
            Err(planner
                .response
                .pause
                .map_or_else(|| targets::leaving(planner.inputs, &target.group, &*target), Pause::wait))
        }
        _ => await_drained(&mut planner.reader, target, drain, poll),
    });
    let left = Waits::until_none([cleared, discovered].into_iter().chain(each).filter_map(Result::err));
    planner.saved.deregistrations = known;
    targets::deregister(planner, |known| {
        known.pod.is_none() && due.contains(&(known.group.clone(), known.target.clone()))
    });

    drain.load_balancers_left = left.is_ok().then(|| drain.load_balancers_left.unwrap_or(planner.inputs.now));
    left?;
    confirm_again(&mut planner.reader, &groups, drain).map(LoadBalancersDone)
}

/// Claims a registered target as ours once it is known to be registered, and returns whether to deregister it now.
fn prepare_deregistration(
    planner: &mut Planner<'_>,
    node: &NodeFacts<'_>,
    drain: &Drain,
    target: &mut Deregistration,
) -> bool {
    let (inputs, Some(leaving), None) = (planner.inputs, drain.leaving, planner.response.pause) else { return false };
    // The label keeps controllers from registering it again, and the saved copy lets a restarted agent undo it.
    let is_recorded = match node.lookup {
        Lookup::Ours(node) => node.excluded && node.has_recorded(target),
        Lookup::Absent => true,
        Lookup::Unknown(_) => false,
    };
    // After a restart, or a long hold, it may be draining already, and a second call might restart the delay.
    let (fresh_from, read) =
        (inputs.picture.since.max(leaving - LABEL_WAIT), Action::ReadTargets(target.group.clone()));
    let is_current = target.since >= fresh_from
        || !planner.reader.read(read, fresh_from, &target.group).is_err_and(|unknown| unknown.is_pending());
    // Only AWS's notices cannot wait for Kubernetes. Any other drain may be withdrawn, and must be able to undo this.
    let is_from_aws = notices::in_force(planner).any(|heard| heard.notice.source != Source::Node);
    let has_waited = leaving >= drain.started + LABEL_WAIT && node.own().is_none();
    let may_skip_record = is_from_aws && (has_waited || inputs.reached(target.since.max(leaving) + LABEL_WAIT));
    target.ours |= is_current;
    is_current && (is_recorded || may_skip_record)
}

fn await_drained(reader: &mut Reader<'_>, target: &Deregistration, drain: &Drain, poll: Duration) -> Result<(), Wait> {
    let (inputs, waiting) = (reader.inputs, |why: String| Wait::new(WaitKind::LoadBalancer, why));
    if target.stage == TargetState::Gone {
        let until = target.since + target.nlb_hold(inputs.policy).unwrap_or_default();
        return match inputs.reached(until) {
            true => Ok(()),
            false => {
                Err(waiting(format!("{target} is behind a network load balancer, held until {until}")).until(until))
            }
        };
    }
    let read = Action::ReadTargets(target.group.clone());
    let ends = target.delay().map(|delay| target.since + delay);
    // A target group drains for its whole delay, but a classic load balancer may finish early.
    let is_timed = target.stage == TargetState::Draining
        && !target.group.is_classic()
        && (ends.is_some() || drain.discovered.is_none());
    let is_overdue = ends.is_some_and(|ends| reader.read(read.clone(), ends, &target.group).is_ok());
    if is_overdue || !is_timed && inputs.reached(target.since + poll) {
        reader.poll(poll, read.clone());
    }
    if let Some(began) = drain.hook_began.filter(|began| !is_timed && *began > target.since) {
        // The hook begins when the attached load balancers have drained. Where a poll showed it, `began` is backdated.
        let learned = inputs.answer(&Action::ReadMembership).map_or(began, |answer| answer.asked.max(began));
        let _ = reader.read(read.clone(), learned, &target.group);
    }
    match (inputs.error(&read.key()), ends) {
        (error @ Some(_), _) => Err(Unknown::new(&target.group, error).into()),
        (None, Some(ends)) if is_timed => Err(waiting(format!("{target} drains until {ends}")).until(ends)),
        (None, _) => Err(Wait { until: ends, ..waiting(format!("{target} is draining")) }),
    }
}

/// Before a hook is completed, reads again the target groups that were last seen long before.
fn confirm_again(reader: &mut Reader<'_>, groups: &BTreeSet<TargetGroup>, drain: &Drain) -> Progress<()> {
    let moments = [drain.load_balancers_left, drain.pods_gone, drain.hook_heard];
    let Some(end) = moments.into_iter().try_fold(Time::default(), |end, moment| Some(end.max(moment?))) else {
        return Ok(());
    };
    Waits::until_none(groups.iter().filter_map(|group| {
        let read = Action::ReadTargets(group.clone());
        let is_old = reader.inputs.answer(&read).is_none_or(|answer| answer.asked + CONFIRMATION_LIFETIME < end);
        is_old.then(|| reader.read(read, end, group).err().map(Wait::from)).flatten()
    }))
}

/// For a drain that leaves the node in its load balancers.
pub fn stay(planner: &mut Planner<'_>, node: &NodeFacts<'_>, drain: &mut Drain) -> Progress<LoadBalancersDone> {
    (drain.leaving, drain.discovered, drain.load_balancers_left) = (None, None, None);
    Waits::until_none(rejoin(planner, node)).map(LoadBalancersDone)
}

/// Registers the node again wherever we took it out.
pub fn rejoin(planner: &mut Planner<'_>, node: &NodeFacts<'_>) -> Vec<Wait> {
    planner.saved.deregistrations.retain(|known| known.ours || known.pod.is_some());
    // While our label is on, a controller would take the node out again.
    let is_labelled = node.own().is_some_and(Node::has_our_exclusion);
    targets::register(planner, |known| known.pod.is_none() && !is_labelled)
}
