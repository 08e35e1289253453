//! The node's pods as a whole: moving each on, and telling when they have all gone.

mod allowances;
mod counts;
mod covered;
mod facts;
mod force;
mod forecast;
mod harm;
mod in_the_way;
mod last_moment;
mod leaving_pod;
mod method;
mod nodes;
mod only_endpoint;
mod quota;
mod replicas;
mod staying;
mod step;
mod steps;
mod topology;
mod undo;
mod walk;
mod workload;

use std::time::Duration;

use super::fact::Unknown;
use super::node::{Lookup, NodeFacts};
use super::planner::Planner;
use super::routes::Traffic;
use super::wait::{Progress, Wait, WaitKind, Waits};
use crate::model::time::{Time, seconds, spell};
use crate::model::{Action, Drain, Event, NodeIdentity, Outcome, Reason, WorkloadKind};
use facts::{STUCK_AFTER, is_stuck};
use method::MoveBy;

pub use facts::{PodFacts, Situation, derive};
pub use forecast::{Method, PodForecast};
pub use harm::{harm_at_deadline, record_harm};
pub use method::read_claim;
pub use only_endpoint::await_other_endpoints;
pub use staying::{reason_to_stay, record_tolerating};
pub use undo::undo;
pub use walk::forecast;

/// The scheduler may still bind a pod this long after the cordon.
const LATE_BINDING: Duration = seconds(2);
const RECOUNT_INTERVAL: Duration = seconds(1);

/// No pod that has to leave is on the node, as a fresh listing has confirmed.
pub struct PodsGone {
    since: Time,
}

impl PodsGone {
    pub fn since(&self) -> Time {
        self.since
    }
}

pub fn move_off<'a>(
    planner: &mut Planner<'a>,
    node: &NodeFacts<'a>,
    facts: &PodFacts<'a>,
    traffic: &mut Traffic,
    drain: &mut Drain,
) -> Progress<PodsGone> {
    let now = planner.inputs.now;
    drain.tally.stuck = drain.tally.stuck.max(facts.stuck().count() as u32);
    let others = facts.leaving.iter().flat_map(|leaving| &leaving.workload).map(|replicas| &replicas.workload);
    drain.owners.extend(
        others.filter(|owner| owner.kind == WorkloadKind::Other).map(|owner| (owner.uid.clone(), owner.replicas)),
    );
    let waits = walk::advance(planner, facts, traffic, drain);
    report(planner, facts, drain);

    let is_empty = waits.is_empty() && node.pods.is_listed();
    drain.pods_gone = is_empty.then(|| drain.pods_gone.unwrap_or(now));
    let unknown = match &node.lookup {
        Lookup::Unknown(wait) => Some(wait.clone()),
        _ => node.pods.unknown().cloned().map(Wait::from),
    };
    Waits::until_none(waits.into_iter().chain(unknown))?;
    let since = drain.pods_gone.ok_or_else(|| Wait::from(Unknown::pending("the node's pods")))?;
    confirm_empty(planner, node, drain, since)?;
    Ok(PodsGone { since })
}

fn report(planner: &mut Planner<'_>, facts: &PodFacts<'_>, drain: &Drain) {
    for pod in facts.leaving.iter().map(|leaving| leaving.pod) {
        for mistake in &pod.annotations.mistakes {
            planner.report(Some(drain), Event::new(Reason::BadAnnotation, mistake).about(&pod.id).on(mistake));
        }
    }
    for leaving in
        facts.leaving.iter().filter(|leaving| leaving.pod.detachment.is_none() && leaving.may_finish.is_none())
    {
        if let (Ok(MoveBy::InTheWay(why)), Some(replicas), true) =
            (&leaving.move_by, &leaving.workload, leaving.may_be_evicted(planner.response))
        {
            let message =
                format!("{} cannot start a replacement first, so this pod is evicted: {why}", replicas.workload);
            planner.report(Some(drain), Event::new(Reason::EvacuationFailed, message).about(&leaving.pod.id));
        }
    }
    for pod in facts.stuck() {
        let message = match pod.terminating.is_some_and(|grace_ends| planner.inputs.now < grace_ends + STUCK_AFTER) {
            true => "its node has long not been ready, so it is no longer waited for".to_owned(),
            false => format!("still there {} after its grace period, and no longer waited for", spell(STUCK_AFTER)),
        };
        planner.report(Some(drain), Event::new(Reason::PodStuck, message).about(&pod.id));
    }
    // From the history, since such a pod may have gone before its deletion was answered.
    for (pod, grace) in planner.inputs.picture.history.values().filter_map(|history| history.forced.as_ref()) {
        let message =
            format!("deleted at its last moment before the deadline, with a grace period of {}", spell(*grace));
        planner.report(Some(drain), Event::new(Reason::ForcedDeletion, message).about(pod));
    }
}

/// A watch can fall behind without a sign, so an empty node is confirmed by a fresh listing.
fn confirm_empty(planner: &mut Planner<'_>, node: &NodeFacts<'_>, drain: &Drain, since: Time) -> Result<(), Wait> {
    let inputs = planner.inputs;
    let (NodeIdentity::Named(name), Some(closed)) = (&inputs.picture.node, drain.closed) else { return Ok(()) };
    let list = Action::CountPods(name.clone());
    let answer = planner.reader.read(list.clone(), since.max(closed + LATE_BINDING), "the node's pods once more")?;
    let Outcome::Pods(listed) = &answer.outcome else { return Ok(()) };
    let unseen = listed.iter().find(|pod| {
        !node.pods.iter().any(|seen| seen.id == pod.id && seen.version >= pod.version)
            && reason_to_stay(inputs, planner.response, drain, pod).is_none()
            && !is_stuck(inputs, node, pod)
    });
    let Some(pod) = unseen else { return Ok(()) };
    planner.reader.poll(RECOUNT_INTERVAL, list);
    Err(Wait::new(WaitKind::Reading, "on the node, but not yet seen by the watch").about(&pod.id))
}
