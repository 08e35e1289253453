//! The node's way out of its load balancers, and back in.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::crowd::{self, Pace};
use super::node::Standing;
use super::{DiscoveryRequest, Planner, Wait, WaitKind, hook};
use crate::model::notice::Source;
use crate::model::time::{Time, seconds};
use crate::model::{
    Action, Answer, CallKey, Deregistration, Discovered, Drain, Health, Outcome, Target, TargetGroup, TargetHealth,
    TargetState, counted,
};

/// How long deregistration waits for Kubernetes to take the exclusion label.
pub const LABEL_WAIT: Duration = seconds(2);
/// How long the discovery waits to learn which groups to read first.
const ATTACHED_WAIT: Duration = seconds(1);
/// A drain that finished longer ago than this looks again when a hook comes.
const DISCOVERY_LIFETIME: Duration = seconds(600);
/// A controller could have registered the node again since a confirmation this old.
const CONFIRMATION_LIFETIME: Duration = seconds(10);

/// Takes the node out of every load balancer, and returns whether it is out and has drained.
pub fn leave(planner: &mut Planner<'_>, standing: &Standing<'_>, drain: &mut Drain) -> bool {
    let waits = planner.plan.waits.len();
    discovery(planner, drain);
    let mut deregistrations = std::mem::take(&mut planner.plan.saved.deregistrations);
    take_in_findings(planner, &mut deregistrations, drain);
    let groups = deregistrations
        .iter()
        .filter(|deregistration| deregistration.pod.is_none())
        .map(|deregistration| deregistration.group.clone());
    let groups: BTreeSet<TargetGroup> = groups.collect();
    for group in &groups {
        take_in_members(planner, group, &mut deregistrations);
    }

    let pace = crowd::pace(planner, groups.len());
    let mut due: BTreeMap<TargetGroup, Vec<Target>> = BTreeMap::new();
    for deregistration in deregistrations.iter_mut().filter(|deregistration| deregistration.pod.is_none()) {
        let wait = match deregistration.stage {
            TargetState::Registered => Some(await_turn(planner, deregistration, standing, drain, &mut due)),
            _ => await_drained(planner, deregistration, drain, &pace),
        };
        planner.plan.waits.extend(wait);
    }
    for (group, targets) in due {
        planner.call(Action::Deregister(group, targets));
    }
    planner.plan.saved.deregistrations = deregistrations;

    let has_left = drain.leaving.is_some() && planner.plan.waits.len() == waits;
    drain.load_balancers_left = has_left.then(|| drain.load_balancers_left.unwrap_or(planner.now));
    if let Some(end) = drain.load_balancers_left.zip(drain.pods_gone).map(|(balancers, pods)| balancers.max(pods)) {
        confirm_again(planner, &groups, drain.hook_heard.map(|heard| heard.max(end)), pace.spread);
    }
    has_left
}

fn findings<'a>(planner: &Planner<'a>) -> Option<&'a Discovered> {
    planner.picture.discovery.as_ref().map(|(_, findings)| findings)
}

fn discovery(planner: &mut Planner<'_>, drain: &mut Drain) {
    let asked = drain.hook_heard.filter(|heard| *heard > drain.started + DISCOVERY_LIFETIME).unwrap_or(drain.started);
    let findings = planner.picture.discovery.as_ref().filter(|(of, _)| *of == asked).map(|(_, findings)| findings);
    if findings.is_some_and(Discovered::is_complete) {
        drain.discovered = Some(asked);
    }
    if drain.discovered == Some(asked) {
        return;
    }
    let attached = hook::attached(planner, drain.started);
    if !attached.as_ref().is_err_and(|wait| !wait.kind.is_blocker()) || planner.reached(drain.started + ATTACHED_WAIT) {
        planner.plan.discovery = Some(DiscoveryRequest { asked, attached: attached.unwrap_or_default().to_vec() });
    }
    planner.wait(match findings {
        Some(Discovered { error: None, unread: Some(unread), .. }) => {
            Wait::new(WaitKind::Balancer, format!("searching {} for this node", counted(*unread, "more load balancer")))
        }
        _ => Wait::unknown("the load balancers", findings.and_then(|findings| findings.error.as_ref())),
    });
}

fn take_in_findings(planner: &Planner<'_>, deregistrations: &mut Vec<Deregistration>, drain: &Drain) {
    let of_this_drain = planner.picture.discovery.iter().filter(|(asked, _)| *asked >= drain.started);
    for found in of_this_drain.flat_map(|(_, findings)| &findings.targets) {
        let delay_seconds = found.delay.map(|delay| delay.as_secs());
        match deregistrations.iter_mut().find(|known| known.target == found.target && known.group == found.group) {
            Some(known) => known.delay_seconds = delay_seconds.or(known.delay_seconds),
            None => deregistrations.push(Deregistration {
                group: found.group.clone(),
                target: found.target.clone(),
                pod: None,
                ours: false,
                network: found.network,
                delay_seconds,
                stage: if found.deregister_at.is_some() { TargetState::Registered } else { TargetState::FoundDraining },
                since: planner.now,
            }),
        }
    }
}

pub fn members(answer: &Answer) -> &[TargetHealth] {
    if let Outcome::Targets(members) = &answer.outcome { members } else { &[] }
}

/// Moves the node's departures on by what the group was last seen to hold.
fn take_in_members(planner: &Planner<'_>, group: &TargetGroup, deregistrations: &mut Vec<Deregistration>) {
    let Some(answer) = planner.answer(&Action::ReadTargets(group.clone())) else { return };
    let is_here = |deregistration: &Deregistration| deregistration.group == *group && deregistration.pod.is_none();
    let Some(model) = deregistrations.iter().find(|deregistration| is_here(deregistration)).cloned() else { return };
    for member in members(answer).iter().filter(|member| member.target.id == model.target.id) {
        if !deregistrations.iter().any(|known| is_here(known) && known.target == member.target) {
            let on_new_port = Deregistration {
                target: member.target.clone(),
                ours: false,
                stage: TargetState::Gone,
                since: Time::default(),
                ..model.clone()
            };
            deregistrations.push(on_new_port);
        }
    }
    for deregistration in deregistrations.iter_mut().filter(|deregistration| is_here(deregistration)) {
        follow(planner, deregistration, answer);
    }
}

/// Moves a departure on by a reading of its group, if that is newer than what is known.
pub fn follow(planner: &Planner<'_>, deregistration: &mut Deregistration, answer: &Answer) {
    let change = planner.call_of(&CallKey::change_targets(&deregistration.group));
    if answer.asked < deregistration.since
        || change.is_some_and(|call| call.in_flight || answer.asked < call.started && call.error.is_none())
    {
        return;
    }
    let health =
        members(answer).iter().find(|member| member.target == deregistration.target).map(|member| member.health);
    match (health, deregistration.stage) {
        (Some(Health::Draining), TargetState::Registered | TargetState::Gone) => {
            deregistration.enter(TargetState::FoundDraining, answer.asked)
        }
        (None, TargetState::Registered) => deregistration.enter(TargetState::Gone, answer.asked),
        (None, _) => deregistration.stage = TargetState::Gone,
        (Some(Health::Draining), _) | (Some(_), TargetState::Registered) => {}
        // A readiness gate's controller registers it again every 15 s, so a wait that began anew would never end.
        (Some(Health::Unready), _) if deregistration.pod.is_some() => deregistration.stage = TargetState::Returned,
        (Some(_), _) => deregistration.enter(TargetState::Registered, planner.now),
    }
}

fn name(deregistration: &Deregistration) -> String {
    match deregistration.target.port {
        Some(port) => format!("{} (port {port})", deregistration.group),
        None => deregistration.group.to_string(),
    }
}

/// The wait for a deregistration from `group`, which people know as `what`.
pub fn leaving(planner: &Planner<'_>, group: &TargetGroup, what: &str) -> Wait {
    match planner.error_of(&CallKey::change_targets(group)) {
        Some(error) => Wait::new(WaitKind::Fault, format!("cannot leave {what}: {error}")),
        None => Wait::new(WaitKind::Balancer, format!("leaving {what}")),
    }
}

fn await_turn(
    planner: &mut Planner<'_>,
    deregistration: &mut Deregistration,
    standing: &Standing<'_>,
    drain: &Drain,
    due: &mut BTreeMap<TargetGroup, Vec<Target>>,
) -> Wait {
    let wait = leaving(planner, &deregistration.group, &name(deregistration));
    let Some(leaving) = drain.leaving else { return wait };
    // The label keeps controllers from registering it again, and the saved copy lets a restarted agent undo it.
    let is_recorded = match standing {
        Standing::Ours(node) => {
            let mut stored = node.saved.iter().flat_map(|stored| &stored.deregistrations);
            node.excluded
                && stored.any(|known| {
                    known.ours && known.target == deregistration.target && known.group == deregistration.group
                })
        }
        Standing::Absent => true,
        Standing::Unknown(_) => false,
    };
    let found = findings(planner).into_iter().flat_map(|findings| &findings.targets);
    let deregister_at = found
        .filter(|found| found.target == deregistration.target && found.group == deregistration.group)
        .find_map(|found| found.deregister_at);
    // After a restart, or a long hold, it may be draining already, and a second call might restart the delay.
    let fresh_from = planner.picture.since.max(leaving - LABEL_WAIT);
    let is_current = deregistration.since >= fresh_from
        || !planner
            .read(Action::ReadTargets(deregistration.group.clone()), fresh_from, "")
            .is_err_and(|wait| !wait.kind.is_blocker());
    // Only AWS's notices cannot wait for Kubernetes. Any other drain may be withdrawn, and must be able to undo this.
    let is_from_aws = super::notices::in_force(planner).any(|heard| heard.notice.source != Source::Node);
    let has_waited = leaving >= drain.started + LABEL_WAIT && standing.node().is_none();
    let may_skip_record =
        is_from_aws && (has_waited || planner.reached(deregistration.since.max(leaving) + LABEL_WAIT));
    deregistration.ours |= is_current;
    if is_current
        && (is_recorded || may_skip_record)
        && deregister_at.is_none_or(|deregister_at| planner.reached(deregister_at))
    {
        due.entry(deregistration.group.clone()).or_default().push(deregistration.target.clone());
    }
    wait
}

fn await_drained(
    planner: &mut Planner<'_>,
    deregistration: &Deregistration,
    drain: &Drain,
    pace: &Pace,
) -> Option<Wait> {
    if deregistration.stage == TargetState::Gone {
        let until =
            deregistration.since + if deregistration.network { planner.policy.nlb_hold } else { Duration::ZERO };
        let why = || format!("{} is behind a network load balancer, held until {until}", name(deregistration));
        return (!planner.reached(until)).then(|| Wait::new(WaitKind::Balancer, why()));
    }
    let read = Action::ReadTargets(deregistration.group.clone());
    let ends = deregistration.delay().map(|delay| deregistration.since + delay);
    // A target group drains for its whole delay, but a classic load balancer may finish early.
    let is_timed = deregistration.stage == TargetState::Draining
        && !deregistration.group.is_classic()
        && (ends.is_some() || drain.discovered.is_none());
    if pace.may_read {
        // Turns space out our own deregistrations, but Auto Scaling makes a whole crowd's at once.
        let spread = if deregistration.stage == TargetState::FoundDraining { pace.spread } else { Duration::ZERO };
        let is_overdue = ends.is_some_and(|ends| planner.read(read.clone(), ends + spread, "").is_ok());
        if is_overdue || !is_timed && planner.reached(deregistration.since + pace.poll + spread) {
            planner.every(pace.poll, read.clone());
        }
        if let Some(began) = drain.hook_began.filter(|began| !is_timed && *began > deregistration.since) {
            // The hook begins when the group's own load balancers have drained. Where a poll told of it, `began` is backdated.
            let learned = planner.answer(&Action::ReadMembership).map_or(began, |answer| answer.asked.max(began));
            let _ = planner.read(read.clone(), learned + spread, "");
        }
    }
    Some(match (planner.error_of(&read.key()), ends) {
        (Some(error), _) => Wait::unknown(&deregistration.group.to_string(), Some(error)),
        (None, Some(ends)) if is_timed => {
            Wait::new(WaitKind::Balancer, format!("{} drains until {ends}", name(deregistration)))
        }
        (None, _) => Wait::new(WaitKind::Balancer, format!("{} is draining", name(deregistration))),
    })
}

/// Before a hook is completed at `end`, reads again the groups that were last seen long before.
fn confirm_again(planner: &mut Planner<'_>, groups: &BTreeSet<TargetGroup>, end: Option<Time>, spread: Duration) {
    let Some(end) = end else { return };
    for group in groups {
        let read = Action::ReadTargets(group.clone());
        if planner.answer(&read).is_none_or(|answer| answer.asked + CONFIRMATION_LIFETIME < end) {
            let wait = planner.read(read, end + spread, &group.to_string()).err();
            planner.plan.waits.extend(wait);
        }
    }
}

/// Registers the node again wherever we took it out.
pub fn come_back(planner: &mut Planner<'_>, standing: &Standing<'_>, drain: Option<&mut Drain>) {
    if let Some(drain) = drain {
        (drain.leaving, drain.discovered, drain.load_balancers_left) = (None, None, None);
    }
    planner.plan.saved.deregistrations.retain(|deregistration| deregistration.ours || deregistration.pod.is_some());
    // While our label is on, a controller would take the node out again.
    let is_labelled =
        standing.node().is_some_and(|node| node.excluded && node.saved.as_ref().is_some_and(|stored| stored.labelled));
    if !is_labelled {
        register(planner, |deregistration| deregistration.pod.is_none());
    }
}

pub fn register(planner: &mut Planner<'_>, wanted: impl Fn(&Deregistration) -> bool) {
    let mut by_group: BTreeMap<TargetGroup, Vec<Target>> = BTreeMap::new();
    for deregistration in planner.plan.saved.deregistrations.iter().filter(|deregistration| wanted(deregistration)) {
        by_group.entry(deregistration.group.clone()).or_default().push(deregistration.target.clone());
    }
    for (group, targets) in by_group {
        let wait = match planner.call(Action::Register(group.clone(), targets)) {
            Some(error) => Wait::new(WaitKind::Fault, format!("cannot rejoin {group}: {error}")),
            None => Wait::new(WaitKind::Balancer, format!("rejoining {group}")),
        };
        planner.wait(wait);
    }
}
