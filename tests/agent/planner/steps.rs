//! Each step of a pod's move, and the forecast that the same steps give.

use super::facts::*;

/// [`POD`] is detached, and its replacement is ready.
fn replaced() -> Facts {
    let mut facts = Facts::deployment();
    facts.detach();
    facts.add_pod("other");
    facts
}

fn evict() -> PodChange {
    PodChange::Evict { evacuated: false, budget: Some(1), grace: None, version: None }
}

#[test]
#[rustfmt::skip]
fn a_pods_phase_decides_whether_it_takes_the_steps() {
    check(Facts::bare_pod, next, &[
        ("free to go", |_| {}, "Evict"),
        ("terminating", |f| f.pod().terminating = Some(at(30)), "wait: Stopping"),
        ("evicted, which the watch has not shown", |f| f.answer_for_pod(evict(), Ok(Outcome::Done)), "wait: Stopping"),
        ("a write has not shown", |f| f.answer_for_pod(PodChange::Unmark, Ok(Outcome::Written(9))), "wait: Turn"),
        ("stuck", |f| (f.pod().terminating, f.elapsed) = (Some(at(30)), 90), "nothing"),
        ("a second before its last moment", |f| { f.budget(0); f.spot(); f.elapsed = 84; }, "Evict"),
        ("at its last moment", |f| { f.spot(); f.elapsed = 85; }, "Delete"),
        ("a volume brings that forward", |f| { f.spot(); f.pod().has_inline_disk = true; f.elapsed = 55; }, "Delete"),
        ("long grace takes half of the notice", |f| { f.spot(); f.pod().grace = seconds(3600); f.elapsed = 54; }, "Evict"),
    ]);
}

#[test]
#[rustfmt::skip]
fn a_replica_that_is_not_ready_is_evicted_only_if_it_still_is_not() {
    let version = |plan: &Plan| plan.actions.iter().find_map(|action| match action {
        Action::ChangePod(_, PodChange::Evict { version, .. }) => Some(*version),
        _ => None,
    });
    check(Facts::stateful_set, version, &[
        ("not ready", |f| (f.pod().ready_since, f.pod().version) = (None, 7), Some(Some(7))),
        ("it had changed", |f| { f.pod().ready_since = None; f.answer_for_pod(evict(), Ok(Outcome::Conflict)); f.elapsed = 1; }, Some(Some(0))),
        ("ready", |f| f.mark(), Some(None)),
    ]);
}

#[test]
#[rustfmt::skip]
fn some_pods_stay() {
    fn owned_by(facts: &mut Facts, kind: &str) {
        facts.pod().controller = Some(Owner { kind: kind.into(), name: "owner".into(), uid: "owner".into() });
    }
    check(Facts::bare_pod, next, &[
        ("of a DaemonSet", |f| owned_by(f, "DaemonSet"), "nothing"),
        ("static", |f| f.pod().is_static = true, "nothing"),
        ("finished", |f| f.pod().finished = true, "nothing"),
        ("of a Job", |f| { owned_by(f, "Job"); f.pod().runs_to_completion = true; }, "Evict"),
        ("put here after the cordon", |f| { owned_by(f, "Job"); f.pod().created = at(6); }, "nothing"),
    ]);
}

#[test]
#[rustfmt::skip]
fn no_pod_moves_before_the_cordon_or_its_facts() {
    let deployments = Kind::Workload(WorkloadKind::Deployment);
    assert_eq!(next(&Facts { silent: vec![deployments], ..Facts::deployment() }.plan()), "wait: Reading");
    check(Facts::deployment, next, &[
        ("not cordoned", |f| f.node.cordoned = false, "wait: Turn"),
        ("budgets are pending", |f| f.silent.push(Kind::Budget), "wait: Reading"),
        ("budgets are denied, and left to the Eviction API", |f| f.denied.push(Kind::Budget), "Detach"),
        ("Services are denied", |f| f.denied.push(Kind::Service), "wait: Fault"),
        ("for less than the surge timeout", |f| { f.denied.push(Kind::Service); f.elapsed = 299; }, "wait: Fault"),
        ("for long, with no deadline", |f| { f.denied.push(Kind::Service); f.elapsed = 300; }, "Evict"),
        ("while a spot notice leaves time", |f| { f.denied.push(Kind::Service); f.spot(); f.elapsed = 68; }, "wait: Fault"),
        ("until it does not", |f| { f.denied.push(Kind::Service); f.spot(); f.elapsed = 69; }, "Evict"),
        ("for long, with a deadline", |f| { f.denied.push(Kind::Service); f.deadline(3600); f.elapsed = 300; }, "Evict"),
    ]);
}

#[test]
#[rustfmt::skip]
fn a_pod_that_asks_to_finish_is_left_to() {
    const MINUTE: Option<WaitPolicy> = Some(WaitPolicy::For(seconds(60)));
    check(Facts::bare_pod, next, &[
        ("for good", |f| f.pod().annotations.wait = Some(WaitPolicy::UntilFinished), "wait: Annotation"),
        ("for a minute", |f| (f.pod().annotations.wait, f.elapsed) = (MINUTE, 59), "wait: Annotation"),
        ("which is over", |f| (f.pod().annotations.wait, f.elapsed) = (MINUTE, 60), "Evict"),
        ("Karpenter's minute counts from its creation", |f| f.pod().annotations.do_not_disrupt = MINUTE, "Evict"),
        ("its init container is at work", |f| (f.pod().annotations.wait, f.pod().pending, f.pod().has_begun_init) = (MINUTE, true, true), "wait: Annotation"),
        ("not safe to evict", |f| (f.pod().annotations.safe_to_evict, f.pod().runs_to_completion) = (Some(false), true), "wait: Annotation"),
        ("but it never ends", |f| f.pod().annotations.safe_to_evict = Some(false), "Evict"),
        ("it has not started", |f| (f.pod().annotations.wait, f.pod().pending) = (MINUTE, true), "Evict"),
    ]);
}

#[test]
#[rustfmt::skip]
fn a_replacement_starts_first_unless_two_copies_must_not_run() {
    fn claim(facts: &mut Facts, name: &str) {
        facts.pod().claims.push(VolumeClaim { name: name.into(), shared: true });
    }
    check(Facts::deployment, next, &[
        ("an ordinary Deployment", |_| {}, "Detach"),
        ("under a closed budget", |f| f.budget(0), "Detach"),
        ("with a shared volume", |f| claim(f, "shared"), "Detach"),
        ("with a volume that attaches once", |f| claim(f, "exclusive"), "Evict"),
        ("Recreate", |f| f.workloads[0].max_surge = None, "Evict"),
        ("maxSurge 0", |f| f.workloads[0].max_surge = Some(Amount::Count(0)), "Evict"),
        ("opted out", |f| f.pod().annotations.surge = Some(false), "Evict"),
        ("not ready", |f| f.pod().ready_since = None, "Evict"),
        ("tolerates the cordon", |f| f.pod().tolerates.push(names::CORDON_TAINT), "Evict"),
        ("being deleted", |f| f.workloads[0].deleting = true, "Evict"),
        ("selected by its hash", |f| f.service().selector = Some(Selector::equal((*f.pods[0].labels).clone())), "Evict"),
    ]);
}

#[test]
#[rustfmt::skip]
fn max_surge_is_shared_by_all_nodes_and_gives_way_to_a_deadline() {
    let base = || {
        let mut facts = Facts::draining();
        facts.workload(WorkloadKind::Deployment, &[NODE, NODE]);
        facts
    };
    fn spread(facts: &mut Facts) {
        facts.pods[1].node = Some("other".into());
    }
    check(base, |plan| format!("{}, {}", next(plan), next_for(plan, "web-1")), &[
        ("one place", |_| {}, "Detach, wait: Turn"),
        ("two places", |f| f.workloads[0].max_surge = Some(Amount::Percent(100)), "Detach, Detach"),
        ("a spot notice", |f| f.spot(), "Detach, Detach"),
        ("a distant deadline", |f| f.deadline(3600), "Detach, wait: Turn"),
        ("a near deadline", |f| f.deadline(30), "Detach, Detach"),
        ("another node may want the place", spread, "Mark, nothing"),
        ("the mark has won it", |f| { spread(f); f.mark(); }, "Detach, nothing"),
        ("another node has it", |f| { spread(f); f.detach_pod(1); }, "wait: Turn, nothing"),
        ("but has not renewed it", |f| { spread(f); f.detach_pod(1); f.elapsed = 45; }, "Mark, nothing"),
        ("or has no deadline, and we have one", |f| { spread(f); f.detach_pod(1); f.deadline(3600); }, "Mark, nothing"),
    ]);
}

#[test]
#[rustfmt::skip]
fn a_detached_pod_waits_for_its_replacement() {
    fn unschedulable(facts: &mut Facts) {
        let replacement = &mut facts.pods[1];
        (replacement.node, replacement.ready_since, replacement.trouble) = (None, None, Some("Unschedulable".into()));
    }
    fn rival(facts: &mut Facts, deadline: Option<i64>) {
        facts.workloads[0].replicas = 2;
        facts.add_pod("third");
        [0, 2].into_iter().for_each(|index| facts.detach_pod(index));
        facts.pods[2].detachment.as_mut().unwrap().deadline = deadline.map(at);
    }
    fn withdraw(facts: &mut Facts) {
        facts.node.drain_requested = false;
        facts.stored().drain = Some(Drain { started: at(-10), ..Drain::default() });
    }
    check(replaced, next, &[
        ("it is available", |_| {}, "Mark"),
        ("and the mark shows", |f| f.mark(), "Evict"),
        ("it is starting", |f| f.pods[1].ready_since = None, "wait: Replacement"),
        ("minReadySeconds", |f| f.workloads[0].min_ready = seconds(1000), "wait: Replacement"),
        ("it is marked by its own node", |f| f.pods[1].mark = Some(at(45)), "wait: Replacement"),
        ("that mark has expired", |f| f.pods[1].mark = Some(at(0)), "Mark"),
        ("it is another workload's", |f| f.pods[1].controller = None, "wait: Replacement"),
        ("another node's pod has the same claim to it", |f| rival(f, None), "Mark"),
        ("that pod has a deadline, and ours has none", |f| rival(f, Some(120)), "wait: Replacement"),
        ("and ours is out of traffic already", |f| {rival(f, Some(120)); f.service(); f.mark(); f.pod().is_set_not_ready = true; }, "Unmark"),
        ("that pod was detached before the workload grew", |f| { rival(f, None); f.pods[2].detachment.as_mut().unwrap().available_before = 1; }, "wait: Replacement"),
        ("no room", unschedulable, "wait: NoReplacement"),
        ("for long, with no deadline", |f| { unschedulable(f); f.elapsed = 900; }, "wait: NoReplacement"),
        ("for long, after one write has failed", |f| { unschedulable(f); f.answer_for_pod(PodChange::Mark(at(45)), Err("reset".into())); f.elapsed = 900; }, "wait: NoReplacement"),
        ("for long, with a deadline", |f| { unschedulable(f); f.deadline(3600); f.elapsed = 300; }, "Reattach"),
        ("withdrawn before it is ready", |f| { unschedulable(f); withdraw(f); }, "Reattach"),
        ("withdrawn after it is ready", |f| { f.mark(); withdraw(f); }, "Evict"),
    ]);
}

#[test]
#[rustfmt::skip]
fn another_drainer_keeps_the_pods_that_are_not_replaced_first() {
    check(Facts::deployment, next, &[
        ("evacuated", |f| f.assist(), "Detach"),
        ("not evacuated", |f| { f.assist(); f.workloads[0].max_surge = None; }, "wait: Turn"),
    ]);
}

#[test]
#[rustfmt::skip]
fn critical_and_tolerating_pods_go_after_the_others() {
    const CRITICAL: i32 = 2_000_000_000;
    check(Facts::bare_pod, next, &[
        ("critical and alone", |f| f.pod().priority = CRITICAL, "Evict"),
        ("critical", |f| { f.pod().priority = CRITICAL; f.add_pod(NODE); }, "wait: Turn"),
        ("the other is stopping", |f| (f.pod().priority, f.add_pod(NODE).terminating) = (CRITICAL, Some(at(9))), "wait: Turn"),
        ("tolerating", |f| (f.pod().tolerates, f.add_pod(NODE).priority) = (vec![names::CORDON_TAINT], CRITICAL), "wait: Turn"),
        ("it serves volumes", |f| (f.pod().priority, f.add_pod(NODE).priority) = (1_000_000_000, CRITICAL), "wait: Turn"),
    ]);
}

#[test]
#[rustfmt::skip]
fn a_budget_is_tried_when_it_is_likely_to_allow_the_eviction() {
    fn refused(facts: &mut Facts) {
        facts.budget(0);
        facts.answer_for_pod(evict(), Ok(Outcome::Refused));
    }
    check(Facts::bare_pod, next, &[
        ("open", |f| f.budget(1), "Evict"),
        ("closed, and not tried yet", |f| f.budget(0), "Evict"),
        ("just refused", refused, "wait: Budget"),
        ("refused 10 s ago", |f| { refused(f); f.elapsed = 10; }, "Evict"),
        ("changed since", |f| { refused(f); f.budgets[0].version = 2; f.budgets[0].allowed = 1; }, "Evict"),
        ("two budgets", |f| { f.budget(1); f.budget(1); }, "wait: Budget"),
        ("which a pending pod skips", |f| { f.budget(1); f.budget(1); f.pod().pending = true; }, "Evict"),
    ]);
    check(Facts::bare_pod, |plan| next_for(plan, "web-1"), &[
        ("one disruption for two pods", |f| { f.budget(1); f.add_pod(NODE); }, "wait: Budget"),
        ("two disruptions", |f| { f.budget(2); f.add_pod(NODE); }, "Evict"),
    ]);
}

#[test]
#[rustfmt::skip]
fn the_minimum_available_holds_across_nodes() {
    check(Facts::stateful_set, next, &[
        ("one to spare", |_| {}, "Mark"),
        ("and the mark shows", |f| f.mark(), "Evict"),
        ("the mark is about to expire", |f| f.pod().mark = Some(at(10)), "Mark"),
        ("the other is not ready", |f| f.pods[1].ready_since = None, "wait: MinAvailable"),
        ("both are marked", |f| { f.mark(); f.pods[1].mark = Some(at(45)); }, "Unmark"),
        ("this one is not ready", |f| (f.pods[0].ready_since, f.pods[1].ready_since) = (None, None), "Evict"),
        ("a budget replaces it", |f| { f.budget(1); f.pods[1].ready_since = None; }, "Evict"),
        ("an annotation lifts it", |f| f.pod().annotations.min_available = Some(Amount::Count(0)), "Evict"),
        ("no progress, no deadline", |f| (f.pods[1].ready_since, f.elapsed) = (None, 900), "wait: MinAvailable"),
        ("no progress, a deadline", |f| { f.deadline(3600); f.pods[1].ready_since = None; f.elapsed = 300; }, "Evict"),
    ]);
}

#[test]
#[rustfmt::skip]
fn with_no_drain_each_change_to_a_pod_is_undone() {
    let base = || Facts { node: Facts::idle().node, ..Facts::deployment() };
    fn reattached(facts: &mut Facts, controller: Option<Owner>) {
        facts.detach();
        (facts.pod().detached, facts.pod().controller) = (false, controller);
    }
    check(base, next, &[
        ("untouched", |_| {}, "nothing"),
        ("marked", |f| f.mark(), "Unmark"),
        ("detached", |f| f.detach(), "Reattach"),
        ("adopted again", |f| reattached(f, f.pods[0].controller.clone()), "ClearDetachment"),
        ("not adopted yet", |f| reattached(f, None), "wait: Turn"),
        ("its ReplicaSet has gone", |f| { reattached(f, None); f.elapsed = 10; }, "Evict"),
    ]);
}

pub fn forecast(plan: &Plan) -> String {
    let forecast = plan.forecasts.iter().max_by_key(|forecast| &forecast.pod).unwrap();
    let expected = forecast.expected.map_or("no end".into(), |expected| format!("{}s", expected.as_secs()));
    format!("{:?} in {expected}: {}", forecast.method, forecast.why)
}

#[test]
#[rustfmt::skip]
fn the_forecast_follows_the_steps() {
    fn three(facts: &mut Facts, kind: WorkloadKind) {
        facts.workload(kind, &[NODE; 3]);
    }
    use WorkloadKind::{Deployment, StatefulSet};
    check(Facts::bare_pod, forecast, &[
        ("no controller", |_| {}, "Evict in 0s: no controller, so nothing replaces it"),
        ("stays", |f| f.pod().is_static = true, "Stay in 0s: static pod"),
        ("stopping", |f| f.pod().terminating = Some(at(9)), "Evict in 0s: already stopping"),
        ("finishing", |f| f.pod().annotations.wait = Some(WaitPolicy::UntilFinished), "Wait in no end: lastcall/wait lets it finish"),
        ("unknown", |f| f.denied.push(Kind::Service), "Unknown in no end: cannot read Services: denied"),
        ("three waves", |f| three(f, Deployment), "Evacuate in 9s: Deployment web replaces it first"),
        ("one wave", |f| { three(f, Deployment); f.spot(); }, "Evacuate in 3s: Deployment web replaces it first"),
        ("minimum", |f| three(f, StatefulSet), "Evict in 6s: StatefulSet web; 2 of 3 stay ready"),
        ("budget", |f| { three(f, StatefulSet); f.budget(2); }, "Evict in 3s: StatefulSet web; within PodDisruptionBudget budget-0"),
        (
            "closed budget",
            |f| { three(f, StatefulSet); f.budget(0); },
            "Blocked in no end: StatefulSet web; PodDisruptionBudget budget-0 allows no disruption",
        ),
    ]);
}
