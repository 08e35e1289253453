//! Facts about the instance's Auto Scaling group.

use std::time::Duration;

use super::fact::Fact;
use super::planner::Reader;
use crate::model::time::Time;
use crate::model::{Action, Hook, Membership, Outcome, TargetGroup};

/// As read at `since` or later. `None` for an instance that is in no Auto Scaling group.
pub fn membership<'a>(reader: &mut Reader<'a>, since: Time) -> Fact<Option<&'a Membership>> {
    let answer = reader.read(Action::ReadMembership, since, "the lifecycle state")?;
    Ok(if let Outcome::Membership(member) = &answer.outcome { member.as_ref() } else { None })
}

pub fn termination_hooks<'a>(reader: &mut Reader<'a>, group: &str, since: Time) -> Option<&'a [Hook]> {
    let answer = reader.read(Action::ReadHooks(group.to_owned()), since, "the hooks").ok()?;
    if let Outcome::Hooks(hooks) = &answer.outcome { Some(hooks) } else { None }
}

/// The load balancers that are attached to the instance's Auto Scaling group.
pub fn attached<'a>(reader: &mut Reader<'a>, since: Time) -> Fact<&'a [TargetGroup]> {
    match membership(reader, since)? {
        Some(member) => attached_to(reader, &member.group),
        None => Ok(&[]),
    }
}

fn attached_to<'a>(reader: &mut Reader<'a>, group: &str) -> Fact<&'a [TargetGroup]> {
    let answer = reader.read(Action::ReadAttached(group.to_owned()), Time::default(), "the attached load balancers")?;
    Ok(if let Outcome::Attached(groups) = &answer.outcome { groups } else { &[] })
}

/// The longest deregistration delay among the load balancers that are attached to the Auto Scaling group.
pub fn longest_delay(reader: &mut Reader<'_>, group: &str) -> Fact<Duration> {
    let attached = attached_to(reader, group)?.iter();
    let answers: Vec<_> =
        attached.map(|group| reader.read(Action::ReadDelay(group.clone()), Time::default(), "a delay")).collect();
    answers.into_iter().try_fold(Duration::ZERO, |longest, answer| {
        Ok(if let Outcome::Delay(delay) = answer?.outcome { longest.max(delay) } else { longest })
    })
}
