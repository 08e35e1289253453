//! The lifecycle hooks: which are ours, the deadline that they set, keeping them alive, and completing them.

mod deadlines;

use std::collections::BTreeMap;
use std::time::Duration;

use super::finish::Finished;
use super::planner::Planner;
use super::response::Deadline;
use super::{auto_scaling, notices};
use crate::model::notice::{Cause, HookName};
use crate::model::time::{Time, millis, seconds};
use crate::model::{Action, Drain, Event, Heard, Hook, Policy, Reason};

/// Auto Scaling's least, assumed for a hook whose settings cannot be read.
const SHORTEST_HEARTBEAT: Duration = seconds(30);
/// How long a pause waits to learn of a deadline. Nodes that drain together spread their first reads over 15 s.
const READ_WAIT: Duration = seconds(3);
const UNREAD_WAIT: Duration = seconds(20);
const SLOW_POLL: Duration = seconds(10);
const QUICK_POLL: Duration = millis(500);
/// What each node that is draining adds to the time between one node's polls.
const POLL_SPACING: Duration = millis(200);

#[derive(Default)]
pub struct Hooks {
    /// Those of ours that hold the instance now, each with its heartbeat timeout.
    holding: Vec<(HookName, Duration)>,
    /// One of ours has yet to begin.
    upcoming: bool,
    /// The Auto Scaling group's hooks have not been read, so one of ours may yet hold the instance.
    unread: bool,
    pub deadline: Option<Deadline>,
    /// In place of a deadline, where the Auto Scaling group has asked to keep an instance whose drain fails.
    pub gives_up: Option<Time>,
}

impl Hooks {
    /// When the drain has to be over, as far as AWS goes. That is now for an instance that nothing is known to hold.
    pub fn end(&self, planner: &Planner<'_>, drain: &Drain) -> Option<Time> {
        let is_terminating =
            notices::in_force(planner).any(|heard| heard.notice.cause.runs_hooks() && !heard.unconfirmed);
        let wait = if self.unread { UNREAD_WAIT } else { READ_WAIT };
        let unheld = drain
            .hook_heard
            .filter(|_| is_terminating && !self.upcoming && self.deadline.is_none() && self.gives_up.is_none());
        let unheld =
            unheld.map(|heard| heard.max(planner.inputs.picture.since) + wait).filter(|at| planner.inputs.reached(*at));
        [drain.deadline, self.gives_up, unheld].into_iter().flatten().min()
    }
}

/// Records when the hooks were heard of and when they began, and returns where they stand.
pub fn record(planner: &mut Planner<'_>, drain: &mut Drain) -> Hooks {
    let (policy, now) = (planner.inputs.policy, planner.inputs.now);
    let notices = hook_notices(planner);
    let heard = notices.iter().map(|heard| heard.heard).min();
    if std::mem::replace(&mut drain.hook_heard, heard) != heard {
        (drain.hook_began, drain.hooks_completed, drain.abandoned) = Default::default();
    }
    let (Some(heard), Some(cause)) = (heard, notices.first().map(|first| first.notice.cause)) else {
        return Hooks::default();
    };
    let membership = auto_scaling::membership(&mut planner.reader, heard).ok();
    // A hook's message is sent as the hook begins. One that is unconfirmed counts only while nothing else is known.
    let messages =
        notices.iter().filter(|heard| heard.notice.hook.is_some() && (!heard.unconfirmed || membership.is_none()));
    let announced: Vec<&HookName> = messages.clone().filter_map(|heard| heard.notice.hook.as_ref()).collect();
    let member = membership.flatten();
    let seen_waiting = member.is_some_and(|member| member.is_waiting_for(cause)).then(|| heard.max(now - SLOW_POLL));
    drain.hook_began = messages
        .filter(|heard| !heard.unconfirmed)
        .map(|heard| heard.notice.issued)
        .min()
        .or(drain.hook_began)
        .or(seen_waiting);
    let is_over = membership.is_some() && member.is_none_or(|member| member.is_past_hooks_of(cause));

    let group = member.map(|member| &member.group).or(announced.first().map(|hook| &hook.group));
    let listed =
        group.and_then(|group| Some((group, auto_scaling::termination_hooks(&mut planner.reader, group, heard)?)));
    let mut ours = our_hooks(policy, &announced, listed);
    let confirmed = notices.iter().filter(|heard| !heard.unconfirmed).map(|heard| heard.heard).min();
    // Only Auto Scaling or a confirmed message can say which group's hooks these are.
    let is_group_known = member.is_some() || drain.hook_began.is_some();
    let (deadline, gives_up) = match (confirmed.filter(|_| is_group_known), group, listed) {
        // With no hook, the instance is terminated as soon as the attached load balancers have drained.
        (Some(from), _, Some((group, []))) => (
            auto_scaling::longest_delay(&mut planner.reader, group)
                .ok()
                .map(|delay| Deadline { at: from + delay, from }),
            None,
        ),
        (Some(from), Some(group), _) if !ours.is_empty() => {
            // A deadline that someone has asked for takes the place of the setting.
            let is_steered = notices::in_force(planner)
                .any(|heard| heard.notice.cause == Cause::Requested && heard.deadline().is_some());
            deadlines::of_hooks(
                &mut planner.reader,
                drain,
                group,
                &ours,
                from,
                policy.drain_timeout.filter(|_| !is_steered),
            )
        }
        _ => (None, None),
    };

    ours.retain(|hook, _| !is_over && !drain.hooks_completed.contains(&hook.name));
    let upcoming = drain.hook_began.is_none() && announced.is_empty() && !ours.is_empty();
    let holding = ours.into_iter().filter(|_| !upcoming);
    Hooks {
        holding: holding.map(|(name, hook)| (name, hook.map_or(SHORTEST_HEARTBEAT, |hook| hook.heartbeat))).collect(),
        upcoming,
        unread: listed.is_none() && !is_over && drain.hooks_completed.is_empty(),
        deadline,
        gives_up,
    }
}

/// An instance in a warm pool is held by the same hooks again when it is terminated, so then only that counts.
fn hook_notices(planner: &Planner<'_>) -> Vec<Heard> {
    let weight = |heard: &&Heard| (!heard.unconfirmed, heard.notice.cause == Cause::Termination);
    let weightiest = notices::in_force(planner).filter(|heard| heard.notice.cause.runs_hooks()).max_by_key(weight);
    let cause = weightiest.map_or(Cause::Termination, |heard| heard.notice.cause);
    notices::in_force(planner).filter(|heard| heard.notice.cause == cause).cloned().collect()
}

/// Each with its settings, unless only a message has named it.
fn our_hooks<'a>(
    policy: &Policy,
    announced: &[&HookName],
    listed: Option<(&String, &'a [Hook])>,
) -> BTreeMap<HookName, Option<&'a Hook>> {
    let announced = announced.iter().filter(|hook| policy.hook_pattern.matches(&hook.name));
    let listed = listed.into_iter().flat_map(|(group, hooks)| {
        let ours = hooks.iter().filter(|hook| policy.owns(hook));
        ours.map(|hook| (HookName { group: group.clone(), name: hook.name.clone() }, Some(hook)))
    });
    announced.map(|hook| ((*hook).clone(), None)).chain(listed).collect()
}

pub fn keep_alive(planner: &mut Planner<'_>, hooks: &Hooks, drain: &Drain) {
    let result = if drain.abandoned { " with ABANDON, so Auto Scaling keeps the instance" } else { "" };
    for name in &drain.hooks_completed {
        let event = Event::new(Reason::HookCompleted, format!("lifecycle hook {name} completed{result}"));
        planner.report(Some(drain), event.on(name));
    }
    for (name, timeout) in &hooks.holding {
        planner.call_every(*timeout / 3, Action::Heartbeat(name.clone()));
    }
    if hooks.upcoming {
        poll_for_start(planner, drain);
    }
}

/// Quick once only the hook's start is awaited, and slower as that lasts: a fleet shares this API.
fn poll_for_start(planner: &mut Planner<'_>, drain: &Drain) {
    let (now, nodes) = (planner.inputs.now, planner.inputs.picture.draining_nodes);
    let interval = drain.finished.map_or(SLOW_POLL, |finished| {
        let awaited = finished.max(drain.hook_heard.unwrap_or_default());
        (now.since(awaited) / 30).max(POLL_SPACING * nodes).clamp(QUICK_POLL, SLOW_POLL)
    });
    planner.reader.poll(interval, Action::ReadMembership);
}

/// Completes our hooks, and returns whether none is left. `is_empty` is whether the pods and their volumes have gone.
///
/// A hook is completed only once it is known to have begun, so "no active lifecycle action" means "done".
pub fn complete(planner: &mut Planner<'_>, hooks: &Hooks, drain: &mut Drain, _: Finished, is_empty: bool) -> bool {
    for (hook, _) in &hooks.holding {
        let goes_anyway = drain.deadline.is_some_and(|deadline| planner.inputs.now >= deadline);
        drain.abandoned = hooks.gives_up.is_some() && !is_empty && !goes_anyway;
        planner.call(if drain.abandoned { Action::Abandon(hook.clone()) } else { Action::Complete(hook.clone()) });
    }
    let is_expected = hooks.upcoming || hooks.unread;
    if is_expected && drain.hook_began.is_none() {
        poll_for_start(planner, drain);
    }
    hooks.holding.is_empty() && !is_expected
}

/// Why a finished drain has not been able to complete its hook.
pub fn trouble<'a>(planner: &Planner<'a>) -> Option<&'a String> {
    let is_held = notices::in_force(planner).any(|heard| heard.notice.cause.runs_hooks());
    let mut calls = planner.inputs.picture.calls.iter().filter(|(key, _)| is_held && key.is_needed_to_complete_hook());
    calls.find_map(|(_, call)| call.error.as_ref())
}
