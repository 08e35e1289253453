//! The lifecycle hooks: which are ours, keeping them alive, and completing them.

use std::collections::BTreeMap;
use std::time::Duration;

use super::notices::{self, Deadline};
use super::{Planner, Wait, crowd};
use crate::model::notice::{Cause, HookName};
use crate::model::time::{Time, millis, seconds};
use crate::model::{Action, Drain, Event, Heard, Hook, Membership, Outcome, Reason, TargetGroup};

/// Auto Scaling's least, assumed for a hook whose settings cannot be read.
const SHORTEST_HEARTBEAT: Duration = seconds(30);
/// The hook is completed this long before its global timeout would apply its default result.
const TIMEOUT_MARGIN: Duration = seconds(2);
const SLOW_POLL: Duration = seconds(10);
const QUICK_POLL: Duration = millis(500);
const CROWD_SPACING: Duration = millis(200);

#[derive(Default)]
pub struct Hooks {
    /// Those of ours that hold the instance now.
    holding: Vec<HookName>,
    /// Another of ours may yet hold it.
    expected: bool,
    pub deadline: Option<Deadline>,
}

pub fn keep_alive(planner: &mut Planner<'_>, drain: &mut Drain) -> Hooks {
    let notices: Vec<_> = notices::in_force(planner).filter(|heard| heard.notice.cause.runs_hooks()).cloned().collect();
    // An instance in a warm pool is held by the same hooks again when it is terminated.
    let is_terminating = |heard: &&Heard| heard.notice.cause == Cause::Termination;
    let of_this_move: Vec<&Heard> = notices
        .iter()
        .filter(|heard| is_terminating(heard) || !notices.iter().any(|other| is_terminating(&other)))
        .collect();
    let heard = of_this_move.iter().map(|heard| heard.heard).min();
    if std::mem::replace(&mut drain.hook_heard, heard) != heard {
        (drain.hook_began, drain.hooks_completed) = Default::default();
    }
    let Some(heard) = heard else { return Hooks::default() };
    // A hook's message is sent as the hook begins.
    let announced: Vec<(&HookName, Time)> =
        of_this_move.iter().filter_map(|heard| Some((heard.notice.hook.as_ref()?, heard.notice.issued))).collect();
    let membership = membership(planner, heard).ok();
    let member = membership.flatten();
    let seen_waiting = member.is_some_and(Membership::is_waiting).then(|| heard.max(planner.now - SLOW_POLL));
    drain.hook_began = announced.iter().map(|(_, sent)| *sent).min().or(drain.hook_began).or(seen_waiting);
    let is_over = membership.is_some() && member.is_none_or(Membership::is_past_hooks);

    let group = member.map(|member| &member.group).or(announced.first().map(|(hook, _)| &hook.group));
    let listed = group.and_then(|group| hooks_of(planner, group, heard));
    let mut ours = our_hooks(planner, &announced, group.zip(listed));

    let deadline = match listed {
        Some([]) => end_of_own_deregistration(planner, group, heard),
        _ if ours.is_empty() => None,
        _ => {
            let timeout = ours.values().flatten().map(|hook| hook.global_timeout).min();
            let global = drain.hook_began.zip(timeout).map(|(began, timeout)| began + timeout - TIMEOUT_MARGIN);
            global.into_iter().chain(planner.policy.drain_timeout.map(|timeout| heard + timeout)).min()
        }
    };

    for name in &drain.hooks_completed {
        planner.report(
            Some(drain),
            Event::new(Reason::HookCompleted, format!("lifecycle hook {name} completed")).on(name),
        );
    }
    ours.retain(|hook, _| !is_over && !drain.hooks_completed.contains(&hook.name));
    let is_unknown = listed.is_none() && !is_over && drain.hooks_completed.is_empty();
    let mut hooks =
        Hooks { expected: is_unknown, deadline: deadline.map(|at| Deadline { at, from: heard }), ..Hooks::default() };
    if drain.hook_began.is_none() && !ours.is_empty() {
        hooks.expected = true;
        planner.every(poll_interval(planner, drain), Action::ReadMembership);
    } else {
        for (name, hook) in ours {
            planner.every(hook.map_or(SHORTEST_HEARTBEAT, |hook| hook.heartbeat) / 3, Action::Heartbeat(name.clone()));
            hooks.holding.push(name);
        }
    }
    hooks
}

fn hooks_of<'a>(planner: &mut Planner<'a>, group: &str, since: Time) -> Option<&'a [Hook]> {
    let answer = planner.read(Action::ReadHooks(group.to_owned()), since, "the hooks").ok()?;
    if let Outcome::Hooks(hooks) = &answer.outcome { Some(hooks) } else { None }
}

/// Each with its settings, unless only a message has named it.
fn our_hooks<'a>(
    planner: &Planner<'_>,
    announced: &[(&HookName, Time)],
    listed: Option<(&String, &'a [Hook])>,
) -> BTreeMap<HookName, Option<&'a Hook>> {
    let announced = announced.iter().filter(|(hook, _)| planner.policy.hook_pattern.matches(&hook.name));
    let listed = listed.into_iter().flat_map(|(group, hooks)| {
        let ours = hooks.iter().filter(|hook| planner.policy.owns(hook));
        ours.map(|hook| (HookName { group: group.clone(), name: hook.name.clone() }, Some(hook)))
    });
    announced.map(|(hook, _)| ((*hook).clone(), None)).chain(listed).collect()
}

/// Quick once only the hook's start is awaited, and slower as that lasts: a fleet shares this API.
fn poll_interval(planner: &Planner<'_>, drain: &Drain) -> Duration {
    let crowd = crowd::size(planner);
    let interval =
        |awaited: Time| (planner.now.since(awaited) / 30).max(CROWD_SPACING * crowd).clamp(QUICK_POLL, SLOW_POLL);
    drain.finished.map(|finished| finished.max(drain.hook_heard.unwrap_or_default())).map_or(SLOW_POLL, interval)
}

fn membership<'a>(planner: &mut Planner<'a>, since: Time) -> Result<Option<&'a Membership>, Wait> {
    let answer = planner.read(Action::ReadMembership, since, "the lifecycle state")?;
    Ok(if let Outcome::Membership(member) = &answer.outcome { member.as_ref() } else { None })
}

/// The load balancers attached to the instance's Auto Scaling group.
pub fn attached<'a>(planner: &mut Planner<'a>, since: Time) -> Result<&'a [TargetGroup], Wait> {
    match membership(planner, since)? {
        Some(member) => attached_to(planner, &member.group),
        None => Ok(&[]),
    }
}

fn attached_to<'a>(planner: &mut Planner<'a>, group: &str) -> Result<&'a [TargetGroup], Wait> {
    let answer =
        planner.read(Action::ReadAttached(group.to_owned()), Time::default(), "the attached load balancers")?;
    Ok(if let Outcome::Attached(groups) = &answer.outcome { groups } else { &[] })
}

/// With no hook, the group terminates the instance as soon as its own load balancers have drained.
fn end_of_own_deregistration(planner: &mut Planner<'_>, group: Option<&String>, heard: Time) -> Option<Time> {
    let mut longest = Some(Duration::ZERO);
    for balancer in attached_to(planner, group?).ok()? {
        let answer = planner.read(Action::ReadDelay(balancer.clone()), Time::default(), "a delay").ok();
        let delay =
            answer.map(|answer| if let Outcome::Delay(delay) = answer.outcome { delay } else { Duration::ZERO });
        longest = longest.zip(delay).map(|(longest, delay)| longest.max(delay));
    }
    longest.map(|delay| heard + delay)
}

/// Completes our hooks, and returns whether none is left.
///
/// A hook is completed only once it is known to have begun, so "no active lifecycle action" means "done".
pub fn complete(planner: &mut Planner<'_>, hooks: &Hooks, drain: &Drain) -> bool {
    for hook in &hooks.holding {
        planner.call(Action::Complete(hook.clone()));
    }
    if hooks.expected && drain.hook_began.is_none() {
        planner.every(poll_interval(planner, drain), Action::ReadMembership);
    }
    hooks.holding.is_empty() && !hooks.expected
}

/// The wait for a hook that a finished drain has not been able to complete.
pub fn trouble(planner: &Planner<'_>) -> Option<String> {
    let is_held = notices::in_force(planner).any(|heard| heard.notice.cause.runs_hooks());
    let calls = planner.picture.calls.iter().filter(|(key, _)| is_held && key.is_needed_to_complete_hook());
    calls.filter_map(|(_, call)| call.error.clone()).next()
}
