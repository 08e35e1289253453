//! Which notices are in force, what they ask for together, and by when.

mod advice;
mod expiry;
mod hints;
mod sources;

use super::planner::Planner;
use super::response::{Deadline, Response};
use crate::model::notice::{Cause, Notice, Source};
use crate::model::time::Time;
use crate::model::{Event, Heard, Node, OnRebalance, Policy, Reason};

/// Brings the saved notices up to date with their sources, and sets the planner's response to them.
pub fn record(planner: &mut Planner<'_>, node: Option<&Node>) {
    let inputs = planner.inputs;
    let offered = sources::offered(inputs, &planner.saved, node);
    expiry::record_returns(planner, node, &offered);
    let mut kept = std::mem::take(&mut planner.saved.notices);
    kept.retain(|key, heard| offered.contains_key(key) || !sources::can_withdraw(inputs, node, &heard.notice));
    for (key, notice) in &offered {
        if let Some(heard) = kept.get_mut(key) {
            update(heard, notice, inputs.now);
            heard.unconfirmed = false;
        } else if !expiry::is_void(planner, notice, &offered) && expiry::confirm(&mut planner.reader, notice) {
            kept.insert(
                key.clone(),
                Heard { notice: notice.clone(), heard: inputs.now, boot: None, unconfirmed: false },
            );
        }
    }
    if let Some(node) = node {
        planner.spent_relays = hints::record(planner, node, &offered, &mut kept);
    }
    kept.retain(|_, heard| !expiry::is_void(planner, &heard.notice, &offered));

    for (key, heard) in &kept {
        announce(planner, key, heard);
        let needs_place = heard.notice.cause == Cause::Rebalance && inputs.policy.on_rebalance == OnRebalance::Drain;
        if due_from(inputs.policy, &heard.notice).is_some_and(|from| inputs.reached(from))
            && (!needs_place || advice::hold_place(planner))
        {
            respond(inputs.policy, &mut planner.response, heard.notice.cause, node);
        }
    }
    planner.saved.notices = kept;
}

/// A source that repeats a notice can move a request's deadline or maintenance, but can only bring others forward.
fn update(heard: &mut Heard, repeated: &Notice, now: Time) {
    let known = &mut heard.notice;
    match known.cause {
        Cause::Maintenance => (known.deadline, known.maintenance) = (repeated.deadline, repeated.maintenance.clone()),
        Cause::Requested if known.deadline != repeated.deadline => {
            (known.deadline, heard.heard) = (repeated.deadline, now)
        }
        _ => known.deadline = known.deadline.min(repeated.deadline),
    }
}

/// When a notice starts to ask for something, if it ever does.
fn due_from(policy: &Policy, notice: &Notice) -> Option<Time> {
    match &notice.maintenance {
        Some(event) if event.called_off => None,
        Some(_) => notice.deadline.map(|start| start - policy.maintenance_lead),
        None if notice.cause == Cause::Rebalance && policy.on_rebalance == OnRebalance::Ignore => None,
        None => Some(Time::default()),
    }
}

/// The notices that ask for something now.
pub fn in_force<'p>(planner: &'p Planner<'_>) -> impl Iterator<Item = &'p Heard> {
    let (policy, now) = (planner.inputs.policy, planner.inputs.now);
    let heeded = planner
        .saved
        .notices
        .values()
        .filter(|heard| heard.notice.cause != Cause::Rebalance || planner.response.on_advice);
    heeded.filter(move |heard| due_from(policy, &heard.notice).is_some_and(|from| from <= now))
}

/// Whether this node would drain on a rebalance recommendation, but for the cap on such drains.
pub fn awaits_place(planner: &Planner<'_>) -> bool {
    let is_advised = planner.saved.notices.values().any(|heard| heard.notice.cause == Cause::Rebalance);
    is_advised && planner.inputs.policy.on_rebalance == OnRebalance::Drain && !planner.response.on_advice
}

fn respond(policy: &Policy, response: &mut Response, cause: Cause, node: Option<&Node>) {
    response.on_advice |= cause == Cause::Rebalance;
    match cause {
        Cause::Rebalance if policy.on_rebalance == OnRebalance::Cordon => response.cordon = true,
        Cause::Autoscaler => (response.evacuate, response.leave_load_balancers) = (true, true),
        Cause::OtherDrainer => {
            response.evacuate = true;
            response.leave_load_balancers |= node.is_some_and(|node| node.excluded && !node.has_our_exclusion());
        }
        _ => {
            let urgent = response.urgent || cause.is_interruption();
            *response =
                Response { cordon: true, evacuate: true, evict: true, leave_load_balancers: true, urgent, ..*response };
        }
    }
}

fn announce(planner: &mut Planner<'_>, key: &str, heard: &Heard) {
    let notice = &heard.notice;
    let source = match notice.source {
        _ if notice.maintenance.as_ref().is_some_and(|event| event.called_off) => return,
        Source::Node => return,
        Source::Imds => "IMDS",
        Source::Queue if heard.unconfirmed => "the queue, which AWS could not confirm",
        Source::Queue => "the queue",
        Source::Host => "the host",
    };
    let due = notice.deadline.map(|deadline| format!(", due at {deadline}")).unwrap_or_default();
    let message = format!("{} notice from {source}{due}", notice.cause.name());
    let topic = format!("{key} {}", notice.deadline.unwrap_or(heard.heard));
    planner.report(None, Event::new(Reason::NoticeReceived, message).on(topic));
}

/// The earliest deadline in force.
pub fn deadline(planner: &Planner<'_>, of_hook: Option<Deadline>) -> Option<Deadline> {
    let given = in_force(planner).filter_map(|heard| {
        let from = heard.heard.max(due_from(planner.inputs.policy, &heard.notice)?);
        Some(Deadline { at: heard.deadline()?, from })
    });
    given.chain(of_hook).min_by_key(|deadline| deadline.at)
}
