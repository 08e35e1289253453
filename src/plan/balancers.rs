//! The node's way out of its load balancers, and back in.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::crowd::{self, Pace};
use super::node::Standing;
use super::{Planner, SurveyRequest, Wait, WaitKind, hook};
use crate::model::notice::Source;
use crate::model::time::{Time, seconds};
use crate::model::{
    Action, Answer, CallKey, Departure, Drain, Findings, Group, Health, Member, Outcome, Stage, Target, counted,
};

/// How long deregistration waits for Kubernetes to take the exclusion label.
pub const LABEL_WAIT: Duration = seconds(2);
/// How long the survey waits to learn which groups to read first.
const ATTACHED_WAIT: Duration = seconds(1);
/// A drain that finished longer ago than this looks again when a hook comes.
const SURVEY_LIFETIME: Duration = seconds(600);
/// A controller could have registered the node again since a confirmation this old.
const CONFIRMATION_LIFETIME: Duration = seconds(10);

/// Takes the node out of every balancer, and returns whether it is out and has drained.
pub fn leave(planner: &mut Planner<'_>, standing: &Standing<'_>, drain: &mut Drain) -> bool {
    let waits = planner.plan.waits.len();
    survey(planner, drain);
    let mut departures = std::mem::take(&mut planner.plan.saved.departures);
    take_in_findings(planner, &mut departures, drain);
    let groups = departures.iter().filter(|departure| departure.pod.is_none()).map(|departure| departure.group.clone());
    let groups: BTreeSet<Group> = groups.collect();
    for group in &groups {
        take_in_members(planner, group, &mut departures);
    }

    let pace = crowd::pace(planner, groups.len());
    let mut due: BTreeMap<Group, Vec<Target>> = BTreeMap::new();
    for departure in departures.iter_mut().filter(|departure| departure.pod.is_none()) {
        let wait = match departure.stage {
            Stage::Registered => Some(await_turn(planner, departure, standing, drain, &mut due)),
            _ => await_drained(planner, departure, drain, &pace),
        };
        planner.plan.waits.extend(wait);
    }
    for (group, targets) in due {
        planner.call(Action::Deregister(group, targets));
    }
    planner.plan.saved.departures = departures;

    let has_left = drain.leaving.is_some() && planner.plan.waits.len() == waits;
    drain.balancers_left = has_left.then(|| drain.balancers_left.unwrap_or(planner.now));
    if let Some(end) = drain.balancers_left.zip(drain.pods_gone).map(|(balancers, pods)| balancers.max(pods)) {
        confirm_again(planner, &groups, drain.hook_heard.map(|heard| heard.max(end)), pace.spread);
    }
    has_left
}

fn findings<'a>(planner: &Planner<'a>) -> Option<&'a Findings> {
    planner.picture.survey.as_ref().map(|(_, findings)| findings)
}

fn survey(planner: &mut Planner<'_>, drain: &mut Drain) {
    let asked = drain.hook_heard.filter(|heard| *heard > drain.started + SURVEY_LIFETIME).unwrap_or(drain.started);
    let findings = planner.picture.survey.as_ref().filter(|(of, _)| *of == asked).map(|(_, findings)| findings);
    if findings.is_some_and(Findings::is_complete) {
        drain.surveyed = Some(asked);
    }
    if drain.surveyed == Some(asked) {
        return;
    }
    let attached = hook::attached(planner, drain.started);
    if !attached.as_ref().is_err_and(|wait| !wait.kind.is_blocker()) || planner.reached(drain.started + ATTACHED_WAIT) {
        planner.plan.survey = Some(SurveyRequest { asked, attached: attached.unwrap_or_default().to_vec() });
    }
    planner.wait(match findings {
        Some(Findings { error: None, unread: Some(unread), .. }) => {
            Wait::new(WaitKind::Balancer, format!("searching {} for this node", counted(*unread, "more balancer")))
        }
        _ => Wait::unknown("the load balancers", findings.and_then(|findings| findings.error.as_ref())),
    });
}

fn take_in_findings(planner: &Planner<'_>, departures: &mut Vec<Departure>, drain: &Drain) {
    let of_this_drain = planner.picture.survey.iter().filter(|(asked, _)| *asked >= drain.started);
    for found in of_this_drain.flat_map(|(_, findings)| &findings.targets) {
        let delay_seconds = found.delay.map(|delay| delay.as_secs());
        match departures.iter_mut().find(|known| known.target == found.target && known.group == found.group) {
            Some(known) => known.delay_seconds = delay_seconds.or(known.delay_seconds),
            None => departures.push(Departure {
                group: found.group.clone(),
                target: found.target.clone(),
                pod: None,
                ours: false,
                network: found.network,
                delay_seconds,
                stage: if found.turn.is_some() { Stage::Registered } else { Stage::FoundDraining },
                since: planner.now,
            }),
        }
    }
}

pub fn members(answer: &Answer) -> &[Member] {
    if let Outcome::Members(members) = &answer.outcome { members } else { &[] }
}

/// Moves the node's departures on by what the group was last seen to hold.
fn take_in_members(planner: &Planner<'_>, group: &Group, departures: &mut Vec<Departure>) {
    let Some(answer) = planner.answer(&Action::ReadMembers(group.clone())) else { return };
    let is_here = |departure: &Departure| departure.group == *group && departure.pod.is_none();
    let Some(model) = departures.iter().find(|departure| is_here(departure)).cloned() else { return };
    for member in members(answer).iter().filter(|member| member.target.id == model.target.id) {
        if !departures.iter().any(|known| is_here(known) && known.target == member.target) {
            let on_new_port = Departure {
                target: member.target.clone(),
                ours: false,
                stage: Stage::Gone,
                since: Time::default(),
                ..model.clone()
            };
            departures.push(on_new_port);
        }
    }
    for departure in departures.iter_mut().filter(|departure| is_here(departure)) {
        follow(planner, departure, answer);
    }
}

/// Moves a departure on by a reading of its group, if that is newer than what is known.
pub fn follow(planner: &Planner<'_>, departure: &mut Departure, answer: &Answer) {
    let change = planner.call_of(&CallKey::change_targets(&departure.group));
    if answer.asked < departure.since
        || change.is_some_and(|call| call.in_flight || answer.asked < call.started && call.error.is_none())
    {
        return;
    }
    let health = members(answer).iter().find(|member| member.target == departure.target).map(|member| member.health);
    match (health, departure.stage) {
        (Some(Health::Draining), Stage::Registered | Stage::Gone) => {
            departure.enter(Stage::FoundDraining, answer.asked)
        }
        (None, Stage::Registered) => departure.enter(Stage::Gone, answer.asked),
        (None, _) => departure.stage = Stage::Gone,
        (Some(Health::Draining), _) | (Some(_), Stage::Registered) => {}
        // A readiness gate's controller registers it again every 15 s, so a wait that began anew would never end.
        (Some(Health::Unready), _) if departure.pod.is_some() => departure.stage = Stage::Returned,
        (Some(_), _) => departure.enter(Stage::Registered, planner.now),
    }
}

fn name(departure: &Departure) -> String {
    match departure.target.port {
        Some(port) => format!("{} (port {port})", departure.group),
        None => departure.group.to_string(),
    }
}

/// The wait for a deregistration from `group`, which people know as `what`.
pub fn leaving(planner: &Planner<'_>, group: &Group, what: &str) -> Wait {
    match planner.error_of(&CallKey::change_targets(group)) {
        Some(error) => Wait::new(WaitKind::Fault, format!("cannot leave {what}: {error}")),
        None => Wait::new(WaitKind::Balancer, format!("leaving {what}")),
    }
}

fn await_turn(
    planner: &mut Planner<'_>,
    departure: &mut Departure,
    standing: &Standing<'_>,
    drain: &Drain,
    due: &mut BTreeMap<Group, Vec<Target>>,
) -> Wait {
    let wait = leaving(planner, &departure.group, &name(departure));
    let Some(leaving) = drain.leaving else { return wait };
    // The label keeps controllers from registering it again, and the saved copy lets a restarted agent undo it.
    let is_recorded = match standing {
        Standing::Ours(node) => {
            let mut stored = node.saved.iter().flat_map(|stored| &stored.departures);
            node.excluded
                && stored.any(|known| known.ours && known.target == departure.target && known.group == departure.group)
        }
        Standing::Absent => true,
        Standing::Unknown(_) => false,
    };
    let found = findings(planner).into_iter().flat_map(|findings| &findings.targets);
    let turn = found
        .filter(|found| found.target == departure.target && found.group == departure.group)
        .find_map(|found| found.turn);
    // After a restart, or a long hold, it may be draining already, and a second call might restart the delay.
    let fresh_from = planner.picture.since.max(leaving - LABEL_WAIT);
    let is_current = departure.since >= fresh_from
        || !planner
            .read(Action::ReadMembers(departure.group.clone()), fresh_from, "")
            .is_err_and(|wait| !wait.kind.is_blocker());
    // Only AWS's notices cannot wait for Kubernetes. Any other drain may be withdrawn, and must be able to undo this.
    let is_from_aws = super::notices::in_force(planner).any(|heard| heard.notice.source != Source::Node);
    let has_waited = leaving >= drain.started + LABEL_WAIT && standing.node().is_none();
    let may_skip_record = is_from_aws && (has_waited || planner.reached(departure.since.max(leaving) + LABEL_WAIT));
    departure.ours |= is_current;
    if is_current && (is_recorded || may_skip_record) && turn.is_none_or(|turn| planner.reached(turn)) {
        due.entry(departure.group.clone()).or_default().push(departure.target.clone());
    }
    wait
}

fn await_drained(planner: &mut Planner<'_>, departure: &Departure, drain: &Drain, pace: &Pace) -> Option<Wait> {
    if departure.stage == Stage::Gone {
        let until = departure.since + if departure.network { planner.policy.nlb_hold } else { Duration::ZERO };
        let why = || format!("{} is behind a network balancer, held until {until}", name(departure));
        return (!planner.reached(until)).then(|| Wait::new(WaitKind::Balancer, why()));
    }
    let read = Action::ReadMembers(departure.group.clone());
    let ends = departure.delay().map(|delay| departure.since + delay);
    // A target group drains for its whole delay, but a classic balancer may finish early.
    let is_timed = departure.stage == Stage::Draining
        && !departure.group.is_classic()
        && (ends.is_some() || drain.surveyed.is_none());
    if pace.may_read {
        // Turns space out our own deregistrations, but Auto Scaling makes a whole crowd's at once.
        let spread = if departure.stage == Stage::FoundDraining { pace.spread } else { Duration::ZERO };
        let is_overdue = ends.is_some_and(|ends| planner.read(read.clone(), ends + spread, "").is_ok());
        if is_overdue || !is_timed && planner.reached(departure.since + pace.poll + spread) {
            planner.every(pace.poll, read.clone());
        }
        if let Some(began) = drain.hook_began.filter(|began| !is_timed && *began > departure.since) {
            // The hook begins when the group's own balancers have drained. Where a poll told of it, `began` is backdated.
            let learned = planner.answer(&Action::ReadMembership).map_or(began, |answer| answer.asked.max(began));
            let _ = planner.read(read.clone(), learned + spread, "");
        }
    }
    Some(match (planner.error_of(&read.key()), ends) {
        (Some(error), _) => Wait::unknown(&departure.group.to_string(), Some(error)),
        (None, Some(ends)) if is_timed => {
            Wait::new(WaitKind::Balancer, format!("{} drains until {ends}", name(departure)))
        }
        (None, _) => Wait::new(WaitKind::Balancer, format!("{} is draining", name(departure))),
    })
}

/// Before a hook is completed at `end`, reads again the groups that were last seen long before.
fn confirm_again(planner: &mut Planner<'_>, groups: &BTreeSet<Group>, end: Option<Time>, spread: Duration) {
    let Some(end) = end else { return };
    for group in groups {
        let read = Action::ReadMembers(group.clone());
        if planner.answer(&read).is_none_or(|answer| answer.asked + CONFIRMATION_LIFETIME < end) {
            let wait = planner.read(read, end + spread, &group.to_string()).err();
            planner.plan.waits.extend(wait);
        }
    }
}

/// Registers the node again wherever we took it out.
pub fn come_back(planner: &mut Planner<'_>, standing: &Standing<'_>, drain: Option<&mut Drain>) {
    if let Some(drain) = drain {
        (drain.leaving, drain.surveyed, drain.balancers_left) = (None, None, None);
    }
    planner.plan.saved.departures.retain(|departure| departure.ours || departure.pod.is_some());
    // While our label is on, a controller would take the node out again.
    let is_labelled =
        standing.node().is_some_and(|node| node.excluded && node.saved.as_ref().is_some_and(|stored| stored.labelled));
    if !is_labelled {
        register(planner, |departure| departure.pod.is_none());
    }
}

pub fn register(planner: &mut Planner<'_>, wanted: impl Fn(&Departure) -> bool) {
    let mut by_group: BTreeMap<Group, Vec<Target>> = BTreeMap::new();
    for departure in planner.plan.saved.departures.iter().filter(|departure| wanted(departure)) {
        by_group.entry(departure.group.clone()).or_default().push(departure.target.clone());
    }
    for (group, targets) in by_group {
        let wait = match planner.call(Action::Register(group.clone(), targets)) {
            Some(error) => Wait::new(WaitKind::Fault, format!("cannot rejoin {group}: {error}")),
            None => Wait::new(WaitKind::Balancer, format!("rejoining {group}")),
        };
        planner.wait(wait);
    }
}
