//! Things that happen to a Deployment while it is being evacuated.

use super::facts::*;

/// Both of a Deployment's pods are here, and [`POD`] is detached.
fn evacuating() -> Facts {
    let mut facts = Facts::draining();
    facts.workload(WorkloadKind::Deployment, &[NODE; 2]);
    facts.detach();
    facts
}

#[test]
#[rustfmt::skip]
fn a_detached_pod_goes_once_as_many_others_stay_as_it_had_or_as_are_now_wanted() {
    fn replacement_is_detached(facts: &mut Facts) {
        facts.add_pod("other");
        facts.detach_pod(2);
    }
    const WAITS: &str = "wait: Replacement, wait: Turn";
    const GOES: &str = "Mark, wait: Turn";
    check(evacuating, |plan| format!("{}, {}", next(plan), next_for(plan, "web-1")), &[
        ("no replacement", |_| {}, WAITS),
        ("one", |f| _ = f.add_pod("other"), GOES),
        ("the replica count goes up", |f| f.workloads[0].replicas = 5, WAITS),
        ("and one new pod is ready", |f| { f.workloads[0].replicas = 5; f.add_pod("other"); }, GOES),
        ("the replica count goes down", |f| f.workloads[0].replicas = 1, GOES),
        ("and the other pod is stopping", |f| (f.workloads[0].replicas, f.pods[1].terminating) = (1, Some(at(30))), "wait: Replacement, wait: Stopping"),
        ("the replacement's node drains, and it still serves", replacement_is_detached, GOES),
        ("it is about to go", |f| { replacement_is_detached(f); f.pods[2].mark = Some(at(45)); }, WAITS),
        ("it is stopping", |f| f.add_pod("other").terminating = Some(at(30)), WAITS),
        ("and has a replacement of its own", |f| { f.add_pod("other").terminating = Some(at(30)); f.add_pod("third"); }, GOES),
    ]);
}

#[test]
#[rustfmt::skip]
fn a_sibling_that_is_crash_looping_is_not_waited_for() {
    fn base() -> Facts {
        let mut facts = Facts::draining();
        facts.workload(WorkloadKind::Deployment, &[NODE, NODE, "other", "other"]);
        let sibling = &mut facts.pods[3];
        (sibling.ready_since, sibling.trouble) = (None, Some("CrashLoopBackOff".into()));
        facts
    }
    fn detach(facts: &mut Facts) {
        facts.detach();
        facts.pod().detachment.as_mut().unwrap().available_before = 3;
    }
    let needed = |plan: &Plan| plan.actions.iter().find_map(|action| match action {
        Action::ChangePod(_, PodChange::Detach(detachment)) => Some(detachment.available_before),
        _ => None,
    });
    check(base, needed, &[("it is left out of the count", |f| f.mark(), Some(3))]);
    check(base, next, &[
        ("no replacement", detach, "wait: NoReplacement"),
        ("one", |f| { detach(f); f.add_pod("other"); }, "Mark"),
    ]);
}

#[test]
#[rustfmt::skip]
fn after_a_restart_the_surge_timeout_counts_from_the_detachment_and_not_from_the_drains_start() {
    let base = || {
        let mut facts = evacuating();
        facts.deadline(3600);
        facts.stored().drain = Some(Drain { started: at(-400), closed: Some(at(-400)), ..Drain::default() });
        facts
    };
    check(base, next, &[
        ("not detached yet", |f| f.workload(WorkloadKind::Deployment, &[NODE; 2]), "Detach"),
        ("detached within it", |f| f.pod().detachment.as_mut().unwrap().at = at(-299), "wait: Replacement"),
        ("detached that long ago", |f| f.pod().detachment.as_mut().unwrap().at = at(-300), "Reattach"),
    ]);
}

#[test]
#[rustfmt::skip]
fn pods_that_may_not_be_patched_are_evicted_in_turn_in_time_for_a_spot_deadline() {
    let base = || {
        let mut facts = Facts::draining();
        facts.workload(WorkloadKind::Deployment, &[NODE; 4]);
        facts.spot();
        let detach = |pod: &Pod| Action::ChangePod(pod.id.clone(), PodChange::Detach(Box::default()));
        facts.answered = facts.pods.iter().map(|pod| (detach(pod), Err("denied".into()))).collect();
        facts
    };
    fn only_one_is_left(facts: &mut Facts, elapsed: i64) {
        facts.pods[1..].iter_mut().for_each(|pod| pod.node = Some("other".into()));
        facts.answered.truncate(1);
        facts.elapsed = elapsed;
    }
    let evictions = |plan: &Plan| {
        plan.actions.iter().filter(|action| matches!(action, Action::ChangePod(_, PodChange::Evict { .. }))).count()
    };
    check(base, evictions, &[
        ("while there is time", |f| f.elapsed = 20, 0),
        ("down to the minimum", |f| f.elapsed = 21, 2),
        ("within a budget", |f| { f.budget(1); f.elapsed = 21; }, 1),
        ("not while their successors start", |f| { f.pods[2..].iter_mut().for_each(|pod| (pod.node, pod.ready_since) = (Some("other".into()), None)); f.answered.truncate(2); f.elapsed = 60; }, 0),
        ("the last one has more time", |f| only_one_is_left(f, 68), 0),
        ("and goes before its last moment", |f| only_one_is_left(f, 69), 1),
    ]);
}
