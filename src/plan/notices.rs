//! Which notices are in force, what they ask for together, and by when.

use std::collections::BTreeMap;
use std::time::Duration;

use super::Planner;
use crate::model::OnRebalance;
use crate::model::notice::metadata::Topic;
use crate::model::notice::{Cause, Notice, Source};
use crate::model::time::{Time, seconds};
use crate::model::{Action, Event, Heard, Node, Outcome, Reason};

/// Advice that no interruption has followed by then is not worth an idle node.
const ADVICE_LIFETIME: Duration = seconds(30 * 60);
/// How long the Auto Scaling API may still say `InService` after it has sent a hook's message.
const LIFECYCLE_LAG: Duration = seconds(5);
/// No instance is still running this long after EC2 was to stop it.
const OUTLIVED_AFTER: Duration = seconds(5 * 60);
const WARM_POOL_POLL: Duration = seconds(30);
/// The Node's watch and the pods' watch may report one drainer's cordon and eviction in either order.
const WATCH_LAG: Duration = seconds(2);

/// What the notices in force ask for, taken together.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Response {
    pub cordon: bool,
    pub evacuate: bool,
    /// Without it, pods that cannot be evacuated are left to another drainer.
    pub evict: bool,
    pub leave_balancers: bool,
    /// EC2 takes the instance within two minutes.
    pub urgent: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Deadline {
    pub at: Time,
    /// When the warning began.
    pub from: Time,
}

pub fn settle(planner: &mut Planner<'_>, node: Option<&Node>) -> Response {
    let offered = offered(planner, node);
    notice_returns(planner, node, &offered);
    let mut kept = std::mem::take(&mut planner.plan.saved.notices);
    kept.retain(|key, heard| !is_withdrawn(planner, node, &heard.notice, offered.contains_key(key)));
    for (key, notice) in &offered {
        if let Some(heard) = kept.get_mut(key) {
            update(&mut heard.notice, notice);
        } else if !is_void(planner, notice, &offered) && is_confirmed(planner, notice) {
            kept.insert(key.clone(), Heard { notice: notice.clone(), heard: planner.now, boot: None });
        }
    }
    kept.retain(|_, heard| !is_void(planner, &heard.notice, &offered));

    let mut response = Response::default();
    for (key, heard) in &kept {
        announce(planner, key, heard);
        if is_due(planner, &heard.notice) {
            respond(planner, &mut response, heard.notice.cause, node);
        }
    }
    planner.plan.saved.notices = kept;
    response
}

/// Every notice that some source shows now.
pub fn offered(planner: &Planner<'_>, node: Option<&Node>) -> BTreeMap<String, Notice> {
    let picture = planner.picture;
    let relayed = node.iter().flat_map(|node| node.relayed.values().flatten());
    let relayed = relayed.filter(|to| to.instance == picture.instance.id).map(|to| &to.notice);
    let direct = picture.metadata.values().flatten().chain(picture.heard.values()).chain(relayed).cloned();
    let on_node = node.into_iter().flat_map(|node| causes_on_node(planner, node));
    let all = direct.chain(on_node.map(|cause| Notice::new(cause, Source::Node, planner.now)));
    all.map(|notice| (notice.key(), notice)).collect()
}

fn causes_on_node(planner: &Planner<'_>, node: &Node) -> impl Iterator<Item = Cause> + use<> {
    let (picture, saved) = (planner.picture, &planner.picture.saved);
    let evicted_by_another =
        picture.cordoned_since.zip(picture.foreign_eviction).is_some_and(|(cordoned, (seen, happened))| {
            seen + WATCH_LAG >= cordoned && saved.called_off.is_none_or(|ended| happened > ended)
        });
    let cordoned_by_another = node.cordoned && !node.saved.as_ref().is_some_and(|stored| stored.cordoned);
    let assisting = saved.notices.contains_key(Cause::OtherDrainer.name());
    let other_drainer = cordoned_by_another && (assisting || evicted_by_another && saved.drain.is_none());
    [
        (Cause::Requested, node.drain_requested && !super::node::has_inherited_request(planner, node)),
        (Cause::Autoscaler, planner.policy.assist && node.autoscaler_taint.is_some()),
        (Cause::OtherDrainer, planner.policy.assist && other_drainer),
    ]
    .into_iter()
    .filter_map(|(cause, present)| present.then_some(cause))
}

/// A source that repeats a notice can reschedule maintenance, but can only bring other deadlines forward.
fn update(known: &mut Notice, repeated: &Notice) {
    if known.cause == Cause::Maintenance {
        (known.deadline, known.maintenance) = (repeated.deadline, repeated.maintenance.clone());
    } else {
        known.deadline = known.deadline.min(repeated.deadline);
    }
}

/// Whether its source is known to have taken it back. A termination cannot be.
fn is_withdrawn(planner: &Planner<'_>, node: Option<&Node>, notice: &Notice, still_offered: bool) -> bool {
    let source_is_known = match (notice.source, notice.cause) {
        (Source::Node, _) => node.is_some(),
        (Source::Host, _) => true,
        (Source::Imds, Cause::Maintenance) => planner.picture.metadata.contains_key(&Topic::Maintenance),
        (Source::Imds, Cause::WarmPool) => planner.picture.metadata.contains_key(&Topic::Lifecycle),
        _ => false,
    };
    source_is_known && !still_offered
}

/// Records the returns that leave a notice on show although it is over.
fn notice_returns(planner: &mut Planner<'_>, node: Option<&Node>, offered: &BTreeMap<String, Notice>) {
    let now = planner.now;
    let saved = &mut planner.plan.saved;
    for heard in
        saved.notices.values_mut().filter(|heard| heard.notice.maintenance.as_ref().is_some_and(|event| event.reboots))
    {
        let (Some(node), Some(start)) = (node, heard.notice.deadline) else { continue };
        if now < start || heard.boot.is_none() {
            heard.boot = Some(node.boot.clone());
        } else if heard.boot.as_ref() != Some(&node.boot) {
            saved.rebooted_for = saved.rebooted_for.max(Some(start));
        }
    }

    let key = Cause::WarmPool.name();
    let imds_says_warm = offered.contains_key(key);
    if saved.notices.contains_key(key) && !imds_says_warm && planner.picture.metadata.contains_key(&Topic::Lifecycle) {
        saved.left_warm_pool = Some(now);
    }
    let left = saved.left_warm_pool;
    let warm = offered
        .values()
        .filter(|notice| notice.cause == Cause::WarmPool && left.is_none_or(|left| notice.issued > left));
    let Some(latest) = warm.map(|notice| notice.issued).max().filter(|_| !imds_says_warm) else { return };
    if let Some(answer) = planner.every(WARM_POOL_POLL, Action::ReadMembership)
        && matches!(&answer.outcome, Outcome::Membership(Some(member)) if member.is_in_service())
        && answer.asked > latest + LIFECYCLE_LAG
    {
        planner.plan.saved.left_warm_pool = Some(answer.asked - LIFECYCLE_LAG);
    }
}

/// An old warm pool message may be from a move that the instance has since come back from.
fn is_confirmed(planner: &mut Planner<'_>, notice: &Notice) -> bool {
    let settled = notice.issued + LIFECYCLE_LAG;
    let is_doubtful = notice.cause == Cause::WarmPool && notice.source == Source::Queue && planner.now > settled;
    !is_doubtful
        || !planner
            .read(Action::ReadMembership, settled, "the lifecycle state")
            .is_err_and(|wait| !wait.kind.is_blocker())
}

/// Whether it is stale, replaced or over.
pub fn is_void(planner: &mut Planner<'_>, notice: &Notice, offered: &BTreeMap<String, Notice>) -> bool {
    let saved = &planner.plan.saved;
    if notice.source != Source::Node && planner.picture.instance.started.is_some_and(|started| notice.issued < started)
    {
        return true;
    }
    match (notice.cause, &notice.maintenance) {
        (Cause::WarmPool, _) => saved.left_warm_pool.is_some_and(|left| notice.issued <= left),
        // Without IMDS the instance's latest start is not known, but an instance that was stopped has come back.
        (Cause::Spot | Cause::CapacityReservation | Cause::Stopping, _) => {
            let is_undated = notice.source == Source::Queue && planner.picture.instance.started.is_none();
            is_undated && notice.deadline.is_some_and(|deadline| planner.reached(deadline + OUTLIVED_AFTER))
        }
        (Cause::Rebalance, _) => {
            let is_draining = saved
                .drain
                .as_ref()
                .is_some_and(|drain| drain.finished.is_none() && drain.causes.contains(&Cause::Rebalance));
            !is_draining && planner.reached(notice.issued + ADVICE_LIFETIME)
        }
        (_, Some(event)) => {
            let is_replaced = offered.values().any(|other| {
                other.maintenance.as_ref().is_some_and(|news| {
                    let is_update =
                        news.id == event.id && (other.issued, news.called_off) > (notice.issued, event.called_off);
                    let is_twin = other.source != notice.source && other.deadline == notice.deadline;
                    is_update && notice.source == Source::Queue || is_twin && news.called_off && !event.called_off
                })
            });
            let has_rebooted = event.reboots && notice.deadline <= saved.rebooted_for;
            is_replaced || has_rebooted || event.ends.is_some_and(|ends| planner.reached(ends))
        }
        _ => false,
    }
}

/// When a notice starts to ask for something, if it ever does.
fn due_from(planner: &Planner<'_>, notice: &Notice) -> Option<Time> {
    match &notice.maintenance {
        Some(event) if event.called_off => None,
        Some(_) => notice.deadline.map(|start| start - planner.policy.maintenance_lead),
        None if notice.cause == Cause::Rebalance && planner.policy.on_rebalance == OnRebalance::Ignore => None,
        None => Some(Time::default()),
    }
}

fn is_due(planner: &mut Planner<'_>, notice: &Notice) -> bool {
    due_from(planner, notice).is_some_and(|from| planner.reached(from))
}

/// The notices that ask for something now.
pub fn in_force<'p>(planner: &'p Planner<'_>) -> impl Iterator<Item = &'p Heard> {
    planner
        .plan
        .saved
        .notices
        .values()
        .filter(|heard| due_from(planner, &heard.notice).is_some_and(|from| from <= planner.now))
}

fn respond(planner: &Planner<'_>, response: &mut Response, cause: Cause, node: Option<&Node>) {
    match cause {
        Cause::Rebalance if planner.policy.on_rebalance == OnRebalance::Cordon => response.cordon = true,
        Cause::Autoscaler => (response.evacuate, response.leave_balancers) = (true, true),
        Cause::OtherDrainer => {
            response.evacuate = true;
            response.leave_balancers |=
                node.is_some_and(|node| node.excluded && !node.saved.as_ref().is_some_and(|stored| stored.labelled));
        }
        _ => {
            let urgent = response.urgent || cause.is_interruption();
            *response = Response { cordon: true, evacuate: true, evict: true, leave_balancers: true, urgent };
        }
    }
}

fn announce(planner: &mut Planner<'_>, key: &str, heard: &Heard) {
    let notice = &heard.notice;
    if notice.source == Source::Node || notice.maintenance.as_ref().is_some_and(|event| event.called_off) {
        return;
    }
    let source = match notice.source {
        Source::Imds => "IMDS",
        Source::Queue => "the queue",
        Source::Node | Source::Host => "the host",
    };
    let due = notice.deadline.map(|deadline| format!(", due at {deadline}")).unwrap_or_default();
    let message = format!("{} notice from {source}{due}", notice.cause.name());
    let topic = format!("{key} {}", notice.deadline.unwrap_or(heard.heard));
    planner.report(None, Event::new(Reason::NoticeReceived, message).on(topic));
}

/// The earliest deadline in force.
pub fn deadline(planner: &Planner<'_>, of_hook: Option<Deadline>) -> Option<Deadline> {
    let given = in_force(planner).filter_map(|heard| {
        let from = heard.heard.max(due_from(planner, &heard.notice)?);
        Some(Deadline { at: heard.notice.deadline?, from })
    });
    given.chain(of_hook).min_by_key(|deadline| deadline.at)
}
