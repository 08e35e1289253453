//! Setting a pod not ready before its eviction, within its PodDisruptionBudget.

use super::facts::*;
use super::steps::forecast;

const TRY: PodChange = PodChange::TryEviction { budget: None };
const SET: PodChange = PodChange::SetNotReady { version: 0 };

/// [`POD`] is one of a Service's two pods, and is marked.
fn marked() -> Facts {
    let mut facts = Facts::stateful_set();
    facts.mark();
    facts.service();
    facts
}

fn tried(facts: &mut Facts) {
    facts.answer_for_pod(TRY, Ok(Outcome::Done));
}

fn set_not_ready(facts: &mut Facts, seconds_ago: i64) {
    facts.answer_for_pod(SET, Ok(Outcome::Written(0)));
    (facts.pod().is_set_not_ready, facts.elapsed) = (true, seconds_ago);
}

fn undone_by_kubelet(facts: &mut Facts, times: usize) {
    (0..times).for_each(|_| facts.answer_for_pod(SET, Ok(Outcome::Written(0))));
}

fn mark_fails(facts: &mut Facts, times: usize) {
    (0..times).for_each(|_| facts.answer_for_pod(PodChange::Mark(at(45)), Err("denied".into())));
    (facts.pod().mark, facts.elapsed) = (None, 5);
}

fn budget(facts: &mut Facts, allowed: u32, desired_healthy: u32) {
    facts.budget(allowed);
    facts.budgets[0].desired_healthy = desired_healthy;
}

#[test]
#[rustfmt::skip]
fn a_pod_is_not_ready_for_the_hold() {
    check(marked, next, &[
        ("first a dry run", |_| {}, "TryEviction"),
        ("which succeeded", tried, "SetNotReady"),
        ("which another webhook refused", |f| f.answer_for_pod(TRY, Ok(Outcome::Denied("no".into()))), "Evict"),
        ("which a budget refused", |f| f.answer_for_pod(TRY, Ok(Outcome::Refused)), "Unmark"),
        ("not ready for 2 s", |f| set_not_ready(f, 2), "wait: Endpoints"),
        ("for 3 s", |f| set_not_ready(f, 3), "Evict"),
        ("but still in its EndpointSlice", |f| { set_not_ready(f, 9); f.stale_endpoints = true; }, "wait: Endpoints"),
        ("which is not waited for for ever", |f| { set_not_ready(f, 10); f.stale_endpoints = true; }, "Evict"),
        ("its kubelet has undone it twice", |f| undone_by_kubelet(f, 2), "SetNotReady"),
        ("three times", |f| undone_by_kubelet(f, 3), "Evict"),
        ("the write's answer was lost", |f| { f.answer_for_pod(SET, Err("reset".into())); (f.pod().is_set_not_ready, f.elapsed) = (true, 2); }, "wait: Endpoints"),
        ("the write is refused", |f| f.answer_for_pod(SET, Ok(Outcome::Denied("no".into()))), "Evict"),
        ("there is no other ready endpoint", |f| { f.not_in_endpoints.push("web-1"); f.policy.min_available = Amount::Count(0); }, "Evict"),
        ("its preStop sleep is as long", |f| f.pod().pre_stop_sleep = seconds(3), "Evict"),
        ("the other has stopped being ready", |f| { set_not_ready(f, 1); (f.pods[1].ready_since, f.pod().mark) = (None, None); }, "SetReady"),
        ("the drain is over", |f| { set_not_ready(f, 1); f.node.drain_requested = false; }, "SetReady"),
    ]);
    assert_eq!(forecast(&marked().plan()), "Evict in 3s: StatefulSet web; 1 of 2 stay ready; not ready for 3s first");
}

#[test]
#[rustfmt::skip]
fn the_hold_never_costs_a_pod_its_grace_period() {
    fn blocked_until(facts: &mut Facts, second: i64) {
        facts.spot();
        budget(facts, 0, 2);
        (facts.pod().mark, facts.elapsed) = (None, second);
    }
    check(marked, next, &[
        ("its budget holds it", |f| blocked_until(f, 79), "wait: Budget"),
        ("until just before its last moment", |f| blocked_until(f, 80), "SetNotReady"),
        ("unless the other goes with it", |f| { blocked_until(f, 80); f.pods[1].node = Some(NODE.into()); }, "wait: Budget"),
        ("a hold that began too late is cut short", |f| { f.deadline(12); set_not_ready(f, 0); }, "Evict"),
    ]);
}

#[test]
#[rustfmt::skip]
fn a_budgets_disruption_goes_to_one_pod() {
    let base = || {
        let mut facts = marked();
        budget(&mut facts, 1, 1);
        facts
    };
    check(base, next, &[
        ("it is free", |_| {}, "TryEviction"),
        ("the pod is marked first", |f| f.pod().mark = None, "Mark"),
        ("another node's pod is marked", |f| f.pods[1].mark = Some(at(30)), "Unmark"),
        ("another node's pod is not ready, which the budget has yet to see", |f| f.pods[1].is_set_not_ready = true, "Unmark"),
        ("the pod has used it itself", |f| { set_not_ready(f, 3); f.budgets[0].allowed = 0; }, "Evict"),
        ("it wants no pod, and the other is not ready", |f| { f.budgets[0].desired_healthy = 0; f.pods[1].is_set_not_ready = true; f.stale_endpoints = true; }, "Evict"),
        ("its mark has failed once", |f| mark_fails(f, 1), "Mark"),
        ("again and again", |f| mark_fails(f, 7), "Evict"),
        ("it has no hold", |f| { f.services.clear(); f.pod().mark = None; }, "Evict"),
        ("but its budget covers another workload too", |f| { f.services.clear(); f.pod().mark = None; f.pods[1].controller.as_mut().unwrap().name = "other".into(); }, "Mark"),
    ]);
}

#[test]
#[rustfmt::skip]
fn a_pod_in_traffic_is_no_signal_until_its_budget_has_stayed_pinned() {
    fn pinned() -> Facts {
        let mut facts = Facts::stateful_set();
        facts.service();
        facts.budget(0);
        facts.budgets[0].is_pinned = true;
        facts
    }
    let is_evicted = |plan: &Plan| next(plan) == "Evict";
    check(pinned, is_evicted, &[("for a moment", |f| f.elapsed = 4, false), ("for 5 s", |f| f.elapsed = 5, true)]);
}
