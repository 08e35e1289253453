//! The node's pods as a whole: moving each on, and telling when they have all gone.

use std::time::Duration;

use super::budgets::Allowances;
use super::node::Standing;
use super::steps::{Scene, advance, has_failing_call};
use super::subject::{Cast, Subject, reason_to_stay};
use super::{Planner, Seen, Wait, WaitKind, catalog, forecast};
use crate::model::time::{seconds, spell};
use crate::model::{Action, Drain, Event, NodeIdentity, Outcome, Pod, Query, Reason};

/// The scheduler may still bind a pod this long after the cordon.
const LATE_BINDING: Duration = seconds(2);
const STUCK_AFTER: Duration = seconds(60);
const RECOUNT_INTERVAL: Duration = seconds(1);

pub fn observe<'a>(planner: &mut Planner<'a>, standing: &Standing<'a>) -> Seen<'a, Pod> {
    let seen = match standing {
        Standing::Ours(node) => planner.look(Query::pods_on(&node.name), "the node's pods"),
        Standing::Absent => Seen { objects: Some(Vec::new()), doubt: None },
        Standing::Unknown(_) => Seen { objects: None, doubt: None },
    };
    planner.plan.ready &= seen.doubt.is_none();
    seen
}

/// Moves the pods on, and returns whether they have all gone, and what their health in Consul should be.
pub fn drain<'a>(
    planner: &mut Planner<'a>,
    own_pods: &Seen<'a, Pod>,
    cast: &mut Cast<'a>,
    drain: &mut Drain,
    load_balancers_left: bool,
) -> (bool, catalog::WantedHealth) {
    let Cast { subjects, apps } = cast;
    let all = subjects.len();
    subjects.retain(|subject| !give_up_if_stuck(planner, subject.pod, drain));
    drain.tally.stuck = drain.tally.stuck.max((all - subjects.len()) as u32);

    let is_any_call_failing = subjects
        .iter()
        .any(|subject| has_failing_call(planner, subject, subject.workload_uid().and_then(|uid| apps.get(uid))));
    drain.failing_since =
        (is_any_call_failing && own_pods.doubt.is_none()).then(|| drain.failing_since.unwrap_or(planner.now));

    let counts = |subject: &&Subject<'_>| planner.plan.response.evict || subject.is_evacuated();
    let order = subjects.iter().filter(counts).map(|subject| subject.order).min();
    let allowances = Allowances::new(planner, subjects);
    let mut scene = Scene {
        order,
        load_balancers_left,
        is_current: own_pods.doubt.is_none(),
        allowances,
        leaving_groups: Default::default(),
        health: Default::default(),
    };
    for subject in subjects.iter() {
        let mut app = subject.workload_uid().and_then(|uid| apps.get_mut(uid));
        let fate = forecast::fate(planner, subject, app.as_deref_mut(), drain);
        planner.plan.forecasts.push(fate);
        let wait = advance(planner, subject, app, &mut scene, drain);
        planner.wait(Wait { pod: Some(subject.pod.id.clone()), ..wait });
    }
    scene.leaving_groups.deregister(planner, own_pods);
    // From the record, since such a pod may have gone before its deletion was answered.
    for (pod, grace) in planner.picture.history.values().filter_map(|history| history.forced.as_ref()) {
        let message = format!("deleted at its last moment before the deadline, with its grace of {}", spell(*grace));
        planner.report(Some(drain), Event::new(Reason::ForcedDeletion, message).about(pod));
    }

    let is_empty = subjects.is_empty() && own_pods.objects.is_some();
    let doubt = own_pods.doubt.clone().or_else(|| is_empty.then(|| recount(planner, own_pods, drain).err()).flatten());
    let has_gone = is_empty && doubt.is_none();
    planner.plan.waits.extend(doubt);
    drain.pods_gone = is_empty.then(|| drain.pods_gone.unwrap_or(planner.now));
    (has_gone, scene.health)
}

fn is_stuck(planner: &mut Planner<'_>, pod: &Pod) -> bool {
    pod.terminating.is_some_and(|grace_ends| planner.reached(grace_ends + STUCK_AFTER))
}

fn give_up_if_stuck(planner: &mut Planner<'_>, pod: &Pod, drain: &Drain) -> bool {
    let is_stuck = is_stuck(planner, pod);
    if is_stuck {
        let message = format!("still there {} after its grace period, and no longer waited for", spell(STUCK_AFTER));
        planner.report(Some(drain), Event::new(Reason::PodStuck, message).about(&pod.id));
    }
    is_stuck
}

/// A watch can fall behind without a sign, so an empty node is confirmed by a fresh listing.
fn recount(planner: &mut Planner<'_>, own_pods: &Seen<'_, Pod>, drain: &Drain) -> Result<(), Wait> {
    let (NodeIdentity::Named(node), Some(closed)) = (&planner.picture.node, drain.closed) else {
        return Ok(());
    };
    let action = Action::CountPods(node.clone());
    let since = drain.pods_gone.unwrap_or(planner.now).max(closed + LATE_BINDING);
    let answer = planner.read(action.clone(), since, "the node's pods once more")?;
    let Outcome::Pods(listed) = &answer.outcome else { return Ok(()) };
    let unseen =
        listed.iter().filter(|pod| !own_pods.iter().any(|seen| seen.id == pod.id && seen.version >= pod.version));
    let Some(pod) =
        unseen.into_iter().find(|pod| reason_to_stay(planner, pod, drain).is_none() && !is_stuck(planner, pod))
    else {
        return Ok(());
    };
    planner.every(RECOUNT_INTERVAL, action);
    Err(Wait {
        pod: Some(pod.id.clone()),
        ..Wait::new(WaitKind::Reading, "on the node, but not yet seen by the watch")
    })
}
