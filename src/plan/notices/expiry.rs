//! When a notice is stale, replaced or over, although its source still shows it.

use std::time::Duration;

use super::sources::Offered;
use crate::model::notice::metadata::Topic;
use crate::model::notice::{Cause, Notice, Source};
use crate::model::time::{Time, seconds};
use crate::model::{Action, Node, Outcome};
use crate::plan::auto_scaling;
use crate::plan::planner::{Planner, Reader};

/// Advice that no interruption has followed by then is not worth an idle node.
const ADVICE_LIFETIME: Duration = seconds(30 * 60);
/// How long AWS's state may lag behind its messages.
pub const STATE_LAG: Duration = seconds(60);
/// No instance is still running this long after EC2 was to stop it.
const OUTLIVED_AFTER: Duration = seconds(5 * 60);
const RETURN_POLL: Duration = seconds(15);

/// Records a reboot for maintenance, and a return from a warm pool or from the replacement of the root volume.
pub fn record_returns(planner: &mut Planner<'_>, node: Option<&Node>, offered: &Offered) {
    let (now, saved) = (planner.inputs.now, &mut planner.saved);
    let reboots = saved.notices.values_mut();
    for heard in reboots.filter(|heard| heard.notice.maintenance.as_ref().is_some_and(|event| event.reboots)) {
        let (Some(node), Some(start)) = (node, heard.notice.deadline) else { continue };
        if now < start || heard.boot.is_none() {
            heard.boot = Some(node.boot.clone());
        } else if heard.boot.as_ref() != Some(&node.boot) {
            saved.rebooted_for = saved.rebooted_for.max(Some(start));
        }
    }

    let key = Cause::WarmPool.name();
    let imds_says_warm = offered.contains_key(key);
    let has_imds_answered = planner.inputs.picture.metadata.contains_key(&Topic::Lifecycle);
    if saved.notices.contains_key(key) && !imds_says_warm && has_imds_answered {
        saved.left_warm_pool = Some(now);
    }
    let (left, returned) = (saved.left_warm_pool, saved.returned);
    planner.saved.left_warm_pool = read_return(planner, offered, Cause::WarmPool, left).or(left);
    planner.saved.returned = read_return(planner, offered, Cause::Termination, returned).or(returned);
}

/// Where IMDS does not show the move, asks Auto Scaling whether the instance is back. Returns which notices that ends.
fn read_return(planner: &mut Planner<'_>, offered: &Offered, cause: Cause, known: Option<Time>) -> Option<Time> {
    let saved = planner.saved.notices.values().filter(|heard| !heard.unconfirmed).map(|heard| &heard.notice);
    let issued = offered.values().chain(saved).filter(|notice| notice.cause == cause).map(|notice| notice.issued);
    let latest = issued.max().filter(|latest| Some(*latest) > known && !offered.contains_key(cause.name()))?;
    let answer = planner.reader.poll(RETURN_POLL, Action::ReadMembership)?;
    let seen_leaving =
        planner.inputs.picture.seen_leaving.filter(|(_, is_ending)| *is_ending || cause == Cause::WarmPool);
    let over_until = seen_leaving.map(|(seen, _)| seen).unwrap_or_default().max(answer.asked - STATE_LAG);
    let is_back = matches!(&answer.outcome, Outcome::Membership(Some(member)) if member.is_in_service());
    (is_back && over_until >= latest).then_some(over_until)
}

/// Returns whether the notice may be acted on yet. An old hook's message may be from a move that the instance has
/// since come back from, so the lifecycle state is read first.
pub fn confirm(reader: &mut Reader<'_>, notice: &Notice) -> bool {
    let settled = notice.issued + STATE_LAG;
    let is_doubtful = notice.cause.runs_hooks() && notice.source == Source::Queue && reader.inputs.now >= settled;
    !is_doubtful || !auto_scaling::membership(reader, settled).is_err_and(|unknown| unknown.is_pending())
}

pub fn is_void(planner: &Planner<'_>, notice: &Notice, offered: &Offered) -> bool {
    let (inputs, saved, started) = (planner.inputs, &planner.saved, planner.inputs.picture.instance.started);
    if notice.source != Source::Node && started.is_some_and(|started| notice.issued < started) {
        return true;
    }
    match (notice.cause, &notice.maintenance) {
        (Cause::WarmPool, _) => saved.left_warm_pool.is_some_and(|left| notice.issued <= left),
        (Cause::Termination, _) => saved.returned.is_some_and(|returned| notice.issued <= returned),
        // Without IMDS the instance's latest start is not known, but an instance that was stopped has come back.
        (Cause::Spot | Cause::CapacityReservation | Cause::Stopping, _) => {
            let is_undated = notice.source == Source::Queue && started.is_none();
            is_undated && notice.deadline.is_some_and(|deadline| inputs.reached(deadline + OUTLIVED_AFTER))
        }
        (Cause::Rebalance, _) => {
            let unfinished = saved.drain.as_ref().filter(|drain| drain.finished.is_none());
            let is_draining = unfinished.is_some_and(|drain| drain.causes.contains(&Cause::Rebalance));
            !is_draining && inputs.reached(notice.issued + ADVICE_LIFETIME)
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
            is_replaced || has_rebooted || event.ends.is_some_and(|ends| inputs.reached(ends))
        }
        _ => false,
    }
}
