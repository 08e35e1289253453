//! Pods that are load balancer targets themselves, in `ip` groups.

use std::collections::BTreeMap;
use std::time::Duration;

use super::subject::{Subject, registered_by};
use super::{Planner, Seen, Wait, WaitKind, balancers};
use crate::model::time::{Time, millis, seconds};
use crate::model::{
    Action, CallKey, Deregistration, Health, Outcome, Pod, Target, TargetGroup, TargetHealth, TargetState,
};

/// How long an application load balancer may still send new requests to a deregistered target.
pub const LEAD: Duration = seconds(15);
const POLL: Duration = seconds(1);
/// With many groups, one node reads no more than this often in all.
const READ_SPACING: Duration = millis(400);
/// A reading older than this does not show that a target is still out.
const READING_LIFETIME: Duration = seconds(2);

fn poll(planner: &mut Planner<'_>, group: &TargetGroup) {
    let polled = planner.picture.calls.keys().filter(|key| key.is_targets_read()).count() as u32;
    planner.every(POLL.max(READ_SPACING * polled), Action::ReadTargets(group.clone()));
}

fn rejoined(planner: &Planner<'_>, pod: &Pod) -> Time {
    planner.picture.history.get(&pod.id.uid).map(|history| history.rejoined).unwrap_or_default()
}

fn last_reading<'a>(planner: &Planner<'a>, group: &TargetGroup, since: Time) -> Option<&'a [TargetHealth]> {
    planner.answer(&Action::ReadTargets(group.clone())).filter(|answer| answer.asked >= since).map(balancers::members)
}

fn is_at(pod: &Pod, member: &TargetHealth) -> bool {
    pod.addresses.contains(&member.target.id)
}

pub fn is_taken_out(planner: &Planner<'_>, pod: &Pod) -> bool {
    planner.plan.saved.deregistrations.iter().any(|deregistration| deregistration.pod.as_ref() == Some(&pod.id.uid))
}

/// Waits for a first reading of each group.
pub fn read_health(planner: &mut Planner<'_>, groups: &[&TargetGroup]) -> Result<(), Wait> {
    let read = |group: &&TargetGroup| {
        planner.read(Action::ReadTargets((*group).clone()), Time::default(), &group.to_string()).map(drop)
    };
    groups.iter().map(read).collect::<Vec<_>>().into_iter().collect()
}

/// Whether the pod is healthy in each of the groups. They are read until it is.
pub fn is_healthy(planner: &mut Planner<'_>, pod: &Pod, groups: &[&TargetGroup]) -> bool {
    // A group that has been deleted or was never used has nothing to be healthy in.
    let serves = |members: &[TargetHealth]| {
        members.is_empty() || members.iter().any(|member| is_at(pod, member) && member.health == Health::Serving)
    };
    let mut unhealthy = 0;
    for group in groups {
        if !last_reading(planner, group, rejoined(planner, pod)).is_some_and(serves) {
            unhealthy += 1;
            poll(planner, group);
        }
    }
    unhealthy == 0
}

/// The pods that this plan takes out of their groups, so that each group gets one call.
#[derive(Default)]
pub struct Leaving {
    targets: BTreeMap<TargetGroup, Vec<Target>>,
    /// Whether each pod, by UID, is to be out of its groups. One that is not named stays as it is.
    verdicts: BTreeMap<String, bool>,
}

impl Leaving {
    /// Takes the pod out of its groups whatever else it waits for, if its last moment is that near.
    pub fn add_if_late(&mut self, planner: &mut Planner<'_>, subject: &Subject<'_>) {
        let (Some(last), Ok(context), false) = (subject.last_moment, &subject.context, subject.pod.has_pre_stop) else {
            return;
        };
        // `LEAD` for a network load balancer too: its hold is longer than a spot notice, and a replacement is worth more.
        if !context.groups.is_empty() && planner.reached(last - LEAD) {
            context.groups.iter().for_each(|group| drop(self.await_group(planner, subject.pod, group)));
        }
    }

    /// A pod that was taken out and then has to wait goes back in, since its budget counts it as serving.
    pub fn stays_for_now(&mut self, pod: &Pod) {
        self.verdicts.entry(pod.id.uid.clone()).or_insert(false);
    }

    /// Waits until no load balancer sends the pod new requests. A `preStop` hook covers that by itself.
    pub fn await_drained(&mut self, planner: &mut Planner<'_>, pod: &Pod, groups: &[&TargetGroup]) -> Result<(), Wait> {
        let groups = groups.iter().filter(|_| !pod.has_pre_stop);
        groups.map(|group| self.await_group(planner, pod, group)).collect::<Vec<_>>().into_iter().collect()
    }

    fn await_group(&mut self, planner: &mut Planner<'_>, pod: &Pod, group: &TargetGroup) -> Result<(), Wait> {
        self.verdicts.insert(pod.id.uid.clone(), true);
        let (what, read) = (group.to_string(), Action::ReadTargets(group.clone()));
        let listed = planner.read(Action::ReadGroup(group.clone()), Time::default(), &what);
        let is_known = |deregistration: &Deregistration| {
            deregistration.group == *group && deregistration.pod.as_ref() == Some(&pod.id.uid)
        };
        if !planner.plan.saved.deregistrations.iter().any(is_known) {
            let since = (planner.now - READING_LIFETIME).max(rejoined(planner, pod)).max(registered_by(planner, pod));
            let members = balancers::members(planner.read(read.clone(), since, &what)?);
            let network = matches!(&listed?.outcome, Outcome::GroupSummary(Some(listed)) if listed.network);
            let deregistrations = members.iter().filter(|member| is_at(pod, member)).map(|member| Deregistration {
                group: group.clone(),
                target: member.target.clone(),
                pod: Some(pod.id.uid.clone()),
                ours: member.health != Health::Draining,
                network,
                delay_seconds: None,
                stage: if member.health == Health::Draining {
                    TargetState::FoundDraining
                } else {
                    TargetState::Registered
                },
                since: planner.now,
            });
            planner.plan.saved.deregistrations.extend(deregistrations);
        }

        let mut deregistrations = std::mem::take(&mut planner.plan.saved.deregistrations);
        let (mut quiet_from, mut is_registered) = (None, false);
        for deregistration in deregistrations.iter_mut().filter(|deregistration| is_known(deregistration)) {
            planner.answer(&read).into_iter().for_each(|answer| balancers::follow(planner, deregistration, answer));
            if matches!(deregistration.stage, TargetState::Registered | TargetState::Returned) {
                is_registered = true;
                self.targets.entry(group.clone()).or_default().push(deregistration.target.clone());
            }
            let lead = if deregistration.network { planner.policy.nlb_hold } else { LEAD };
            quiet_from = quiet_from.max(Some(deregistration.since + lead));
        }
        planner.plan.saved.deregistrations = deregistrations;
        let is_changing = planner.is_in_flight(&CallKey::change_targets(group));
        match quiet_from {
            None => Ok(()),
            Some(_) if is_registered => Err(balancers::leaving(planner, group, &what)),
            Some(quiet) if !planner.reached(quiet) => {
                // Its controller may register it again, and the sooner that is seen the less of the wait is lost.
                poll(planner, group);
                Err(Wait::new(WaitKind::Balancer, format!("{group} may send it requests until {quiet}")))
            }
            // The call under way may be one that puts this very pod back.
            Some(_) if is_changing => Err(balancers::leaving(planner, group, &what)),
            Some(quiet) => planner.read(read, quiet.max(planner.now - READING_LIFETIME), &what).map(drop),
        }
    }

    pub fn deregister(self, planner: &mut Planner<'_>, own_pods: &Seen<'_, Pod>) {
        for (group, mut targets) in self.targets {
            targets.sort();
            targets.dedup();
            planner.call(Action::Deregister(group, targets));
        }
        forget_stopped(planner, own_pods);
        balancers::register(planner, |deregistration| {
            deregistration.ours && deregistration.pod.as_ref().is_some_and(|uid| self.verdicts.get(uid) == Some(&false))
        });
    }
}

fn forget_stopped(planner: &mut Planner<'_>, own_pods: &Seen<'_, Pod>) {
    let is_running =
        |uid: &String| own_pods.objects.is_none() || own_pods.iter().any(|pod| pod.id.uid == *uid && pod.is_running());
    planner.plan.saved.deregistrations.retain(|deregistration| deregistration.pod.as_ref().is_none_or(is_running));
}

/// Registers again the pods that we took out and did not stop.
pub fn put_back(planner: &mut Planner<'_>, own_pods: &Seen<'_, Pod>) {
    forget_stopped(planner, own_pods);
    if own_pods.objects.is_some() && own_pods.doubt.is_none() {
        planner.plan.saved.deregistrations.retain(|deregistration| deregistration.ours);

        balancers::register(planner, |deregistration| deregistration.pod.is_some());
    }
}
