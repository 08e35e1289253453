//! A notice that another agent has relayed is a hint, since any node could have written it. AWS is asked to bear it out.

use std::collections::BTreeMap;
use std::time::Duration;

use super::expiry::{self, STATE_LAG};
use super::sources::Offered;
use crate::model::notice::metadata::Topic;
use crate::model::notice::{Cause, INTERRUPTION_WARNING, Maintenance, Notice, Source};
use crate::model::time::{Time, seconds};
use crate::model::{Action, Event, Heard, Node, Outcome, Policy, Reason};
use crate::plan::planner::{Planner, Reader};

const POLL: Duration = seconds(1);
/// Once its source has been down for longer than a state lags.
const SLOW_POLL: Duration = seconds(10);
/// How long a hint that cannot be checked lasts past its deadline.
const LAPSE: Duration = seconds(5 * 60);
/// Stands in for the deadline of a hook or of advice.
const LONGEST_DRAIN: Duration = seconds(25 * 60);

/// That one node keeps at once, so that they cannot fill its saved state.
const MOST_UNCHECKED: usize = 32;

enum Verdict {
    /// With only what AWS has confirmed.
    BorneOut(Notice),
    /// AWS's own notice is there to act on, or this one is over.
    Needless,
    Awaited,
    Unchecked,
    Refuted,
}

/// Brings `kept` up to date with the hints on the Node, and returns the annotations that have served their purpose.
pub fn record(
    planner: &mut Planner<'_>,
    node: &Node,
    offered: &Offered,
    kept: &mut BTreeMap<String, Heard>,
) -> Vec<String> {
    let (inputs, mut spent) = (planner.inputs, Vec::new());
    let mut unchecked: BTreeMap<String, Heard> = kept.extract_if(.., |_, heard| heard.unconfirmed).collect();
    let hint = |name: &String| {
        let to = node.relayed.get(name)?.as_ref()?;
        (to.instance == inputs.picture.instance.id && to.notice.source == Source::Queue).then_some(&to.notice)
    };
    let all: Offered =
        node.relayed.keys().filter_map(hint).map(|hint| (hint.key(), hint.clone())).chain(offered.clone()).collect();
    for name in node.relayed.keys() {
        let Some((key, hint)) = hint(name).map(|hint| (hint.key(), hint)) else {
            spent.push(name.clone());
            continue;
        };
        if offered.contains_key(&key) {
            spent.extend(expiry::is_void(planner, hint, offered).then(|| name.clone()));
            continue;
        }
        let seen = inputs.picture.hints_seen.get(&key).copied().unwrap_or(inputs.now);
        let is_over = expiry::is_void(planner, hint, &all) || inputs.reached(lapses(inputs.policy, hint, seen));
        let heard = |notice: Notice, unconfirmed: bool| Heard { notice, heard: inputs.now, boot: None, unconfirmed };
        match if is_over { Verdict::Needless } else { judge(&mut planner.reader, hint, offered, seen) } {
            Verdict::BorneOut(notice) => {
                let heard = Heard {
                    heard: unchecked.get(&key).map_or(inputs.now, |before| before.heard),
                    ..heard(notice, false)
                };
                kept.insert(key, heard);
            }
            Verdict::Awaited => kept.extend(unchecked.remove_entry(&key)),
            Verdict::Unchecked if kept.values().filter(|heard| heard.unconfirmed).count() >= MOST_UNCHECKED => {}
            Verdict::Unchecked => {
                let heard = unchecked.remove(&key).unwrap_or_else(|| heard(dated(hint, seen), true));
                kept.insert(key, heard);
            }
            Verdict::Refuted if !offered.values().any(|notice| notice.cause == hint.cause) => {
                let message =
                    format!("{name}: AWS does not bear out this {} notice, so it is dropped", hint.cause.name());
                planner.report(None, Event::new(Reason::BadAnnotation, message).on(key));
                spent.push(name.clone());
            }
            Verdict::Refuted | Verdict::Needless => spent.push(name.clone()),
        }
    }
    spent
}

fn lapses(policy: &Policy, hint: &Notice, seen: Time) -> Time {
    let deadline = match (hint.cause, hint.deadline) {
        (Cause::Maintenance, Some(start)) => start,
        (cause, _) if cause.runs_hooks() => seen + policy.drain_timeout.unwrap_or(LONGEST_DRAIN),
        (Cause::Rebalance, _) => seen + LONGEST_DRAIN,
        (_, deadline) => deadline.unwrap_or(seen).min(seen + INTERRUPTION_WARNING),
    };
    deadline + LAPSE
}

/// A hook's deadline counts from when its message was sent, so a hint is not believed to be much older than it looks.
fn dated(hint: &Notice, seen: Time) -> Notice {
    let earliest = if hint.cause.runs_hooks() { seen - STATE_LAG } else { Time::default() };
    Notice { issued: hint.issued.clamp(earliest, seen.max(earliest)), ..hint.clone() }
}

fn judge(reader: &mut Reader<'_>, hint: &Notice, offered: &Offered, seen: Time) -> Verdict {
    let (inputs, settled) = (reader.inputs, seen + STATE_LAG);
    let read = match hint.cause {
        Cause::Spot => Action::ReadMetadata(Topic::Spot),
        Cause::Rebalance => Action::ReadMetadata(Topic::Rebalance),
        Cause::Maintenance if hint.maintenance.is_some() => Action::ReadMetadata(Topic::Maintenance),
        Cause::Termination | Cause::WarmPool => Action::ReadMembership,
        Cause::Stopping => Action::ReadInstanceState,
        Cause::CapacityReservation => return Verdict::Unchecked,
        _ => return Verdict::Refuted,
    };
    let answer = reader.read(read.clone(), seen, "a relayed notice").ok();
    if let Some(verdict) = answer.and_then(|answer| bear_out(hint, &answer.outcome, offered, seen)) {
        return verdict;
    }
    if answer.is_some_and(|answer| answer.asked >= settled) {
        return Verdict::Refuted;
    }
    let is_settled = inputs.reached(settled);
    let is_down = inputs.error(&read.key()).is_some() && (answer.is_none() || is_settled);
    reader.poll(if is_down && is_settled { SLOW_POLL } else { POLL }, read);
    if is_down { Verdict::Unchecked } else { Verdict::Awaited }
}

/// `None` if AWS says otherwise, so far.
fn bear_out(hint: &Notice, outcome: &Outcome, offered: &Offered, seen: Time) -> Option<Verdict> {
    let bare = Notice::new(hint.cause, Source::Queue, dated(hint, seen).issued);
    Some(Verdict::BorneOut(match (outcome, &hint.maintenance) {
        (Outcome::Notices(shown), Some(event)) if hint.cause == Cause::Maintenance => {
            let is_scheduled = |start: Option<Time>| {
                shown.iter().any(|shown| {
                    shown.deadline == start && shown.maintenance.as_ref().is_some_and(|event| !event.called_off)
                })
            };
            // IMDS's own notice starts the drain. The hint can only end what the queue said earlier of this event.
            let is_borne_out = is_scheduled(hint.deadline) != event.called_off;
            let mut earlier =
                offered.values().filter(|known| known.source == Source::Queue && !is_scheduled(known.deadline));
            match earlier.find_map(|known| cancellation(known, &event.id)) {
                _ if !is_borne_out => return None,
                Some(cancellation) => cancellation,
                None => return Some(Verdict::Needless),
            }
        }
        (Outcome::Notices(_), _) if offered.values().any(|known| known.cause == hint.cause) => {
            return Some(Verdict::Needless);
        }
        (Outcome::Notices(shown), _) => Notice { source: Source::Queue, ..shown.first()?.clone() },
        (Outcome::Membership(Some(member)), _) if member.is_leaving_for(hint.cause) => {
            let has_begun = member.is_waiting_for(hint.cause);
            Notice { hook: hint.hook.clone().filter(|hook| has_begun && hook.group == member.group), ..bare }
        }
        (Outcome::InstanceState(state), _) if !matches!(state.as_str(), "running" | "pending") => bare.due(seen),
        _ => return None,
    }))
}

/// With no start of its own, so that it ends nothing but that notice.
fn cancellation(known: &Notice, id: &str) -> Option<Notice> {
    let event = known.maintenance.as_ref().filter(|event| event.id == id && !event.called_off)?;
    let maintenance = Some(Maintenance { called_off: true, reboots: false, ..event.clone() });
    Some(Notice { deadline: None, maintenance, ..known.clone() })
}
