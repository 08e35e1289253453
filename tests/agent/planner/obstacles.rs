//! What keeps a replacement from coming, and the pods of other controllers.

use super::facts::*;

/// Each zone's nodes. [`NODE`] is cordoned, in the first.
fn zones(facts: &mut Facts, zones: &[&[&str]]) {
    let group = |zone: usize, names: &[&str], is_schedulable: bool| NodeGroup {
        labels: [(names::ZONE_LABEL.into(), zone.to_string())].into(),
        names: names.iter().map(|name| name.to_string()).collect(),
        is_schedulable,
        ..NodeGroup::default()
    };
    let open = zones.iter().enumerate().map(|(zone, names)| group(zone, names, true));
    facts.node_groups = open.chain([group(0, &[NODE], false)]).collect();
}

/// A Deployment with a pod on each of `nodes`, among the zones `[a]` and `[b]`.
fn placed(facts: &mut Facts, nodes: &[&str], spread: Option<Spread>) {
    facts.workload(WorkloadKind::Deployment, nodes);
    let rule = TopologyRule { key: names::ZONE_LABEL.into(), selector: selector(), spread };
    facts.pods.iter_mut().for_each(|pod| pod.placement.rules = vec![rule.clone()]);
    zones(facts, &[&["a"], &["b"]]);
}

fn listing_fails(facts: &mut Facts, times: usize) {
    placed(facts, &[NODE, "b"], None);
    facts.failing.push("list_nodes");
    facts.answered = vec![(Action::ListNodes([names::ZONE_LABEL.into()].into()), Err("denied".into())); times - 1];
}

fn skew(max_skew: Option<u32>) -> Option<Spread> {
    Some(Spread { max_skew, ..Spread::default() })
}

fn method(plan: &Plan) -> String {
    variant(&plan.forecasts.iter().find(|forecast| forecast.pod.name == POD).unwrap().method)
}

#[test]
#[rustfmt::skip]
fn a_pod_is_evicted_first_only_where_its_rule_would_block_or_misplace_its_replacement() {
    check(Facts::draining, method, &[
        ("one a zone", |f| placed(f, &[NODE, "b"], None), "Evict"),
        ("and its zone has no other node", |f| { placed(f, &[NODE, "b"], None); zones(f, &[&[], &["b"]]); }, "Evict"),
        ("a third zone is free", |f| { placed(f, &[NODE, "b"], None); zones(f, &[&["a"], &["b"], &["c"]]); }, "Evacuate"),
        ("another node's detached pod has its replacement there", |f| { placed(f, &[NODE, "b", "c"], None); zones(f, &[&["a"], &["b"], &["c"]]); f.workloads[0].replicas = 2; f.detach_pod(1); }, "Evacuate"),
        ("every zone is taken, and cordoned", |f| { placed(f, &[NODE, "b"], None); f.node_groups.iter_mut().for_each(|it| it.is_schedulable = false); }, "Evict"),
        ("no node at all has room", |f| { placed(f, &[NODE], None); zones(f, &[]); }, "Evacuate"),
        ("the Nodes cannot be read", |f| listing_fails(f, 4), "Evacuate"),
        ("one listing of them has failed", |f| listing_fails(f, 1), "Unknown"),
        ("spread 1 and 1", |f| placed(f, &[NODE, "b"], skew(Some(1))), "Evict"),
        ("as a preference", |f| placed(f, &[NODE, "b"], skew(None)), "Evict"),
        ("with a skew of 2", |f| placed(f, &[NODE, "b"], skew(Some(2))), "Evacuate"),
        ("spread 2 and 1", |f| placed(f, &[NODE, "a", "b"], skew(Some(1))), "Evacuate"),
        ("spread 1 and 2", |f| placed(f, &[NODE, "b", "b"], skew(Some(1))), "Evacuate"),
        ("the only pod", |f| placed(f, &[NODE], skew(Some(1))), "Evacuate"),
        ("its zone has no other node", |f| { placed(f, &[NODE, "b"], skew(Some(1))); zones(f, &[&[], &["b"]]); }, "Evacuate"),
        ("a budget pins it", |f| { placed(f, &[NODE, "b"], skew(Some(1))); f.budget(0); f.budgets[0].is_pinned = true; }, "Evacuate"),
    ]);
}

#[test]
#[rustfmt::skip]
fn an_unschedulable_replacement_ends_an_evacuation_only_if_the_eviction_would_help() {
    fn refused(facts: &mut Facts, why: &str) {
        facts.detach();
        let replacement = facts.add_pod("none");
        (replacement.node, replacement.ready_since, replacement.trouble) = (None, None, Some(why.into()));
    }
    check(Facts::draining, next, &[
        ("by anti-affinity", |f| { placed(f, &[NODE, "b"], None); refused(f, "anti-affinity"); }, "Reattach"),
        ("for room", |f| { placed(f, &[NODE, "b"], None); refused(f, "Insufficient cpu"); }, "wait: NoReplacement"),
        ("by a spread that closes its own zone", |f| { placed(f, &[NODE, "a", "b"], skew(Some(1))); refused(f, "topology spread"); }, "Reattach"),
        ("its own zone is allowed, and full", |f| { placed(f, &[NODE, "b", "b"], skew(Some(1))); refused(f, "topology spread"); }, "wait: NoReplacement"),
        ("it is the only pod", |f| { placed(f, &[NODE], skew(Some(1))); refused(f, "topology spread"); }, "wait: NoReplacement"),
    ]);
}

fn quota(facts: &mut Facts, free_pods: i64) {
    facts.pods.iter_mut().for_each(|pod| pod.usage.resources = vec![("pods".into(), 1000)]);
    facts.quotas = vec![Quota { free: vec![("pods".into(), free_pods * 1000)], ..Quota::default() }];
}

fn quota_listing_fails(facts: &mut Facts, times: usize) {
    let list = Action::ListQuotas("apps".into());
    facts.failing.push(list.key().operation);
    facts.answered = vec![(list, Err("denied".into())); times - 1];
}

fn refused(facts: &mut Facts, why: &str) {
    facts.detach();
    facts.workloads[0].failure = Some(why.into());
}

#[test]
#[rustfmt::skip]
fn a_full_quota_means_eviction_and_a_pod_gets_its_label_back_first() {
    check(Facts::deployment, next, &[
        ("room for one", |f| quota(f, 1), "Detach"),
        ("full", |f| quota(f, 0), "Evict"),
        ("full, and it is a load balancer's only endpoint", |f| { quota(f, 0); f.pod().host_ports = vec![80]; f.target("nodes", INSTANCE, Health::Serving); }, "Evict"),
        ("full for another priority class", |f| { quota(f, 0); f.quotas[0].scopes = Selector::equal([("PriorityClass".into(), "high".into())]); }, "Detach"),
        ("one listing of the quotas has failed", |f| quota_listing_fails(f, 1), "wait: Reading"),
        ("they cannot be read", |f| quota_listing_fails(f, 4), "Detach"),
        ("just refused", |f| refused(f, "exceeded quota"), "wait: NoReplacement"),
        ("still refused", |f| { refused(f, "exceeded quota"); f.elapsed = 3; }, "Reattach"),
        ("refused by a policy", |f| { refused(f, "denied"); f.spot(); f.elapsed = 84; }, "wait: NoReplacement"),
        ("until its last moment", |f| { refused(f, "denied"); f.spot(); f.elapsed = 85; }, "Reattach"),
        ("its replacement is starting then", |f| { f.detach(); f.add_pod("other").ready_since = None; f.spot(); f.elapsed = 85; }, "Delete"),
    ]);
    check(Facts::draining, |plan| next_for(plan, "web-1"), &[
        ("room for both", |f| { f.workload(WorkloadKind::Deployment, &[NODE; 2]); f.spot(); quota(f, 2); }, "Detach"),
        ("full of the other's replacement", |f| { f.workload(WorkloadKind::Deployment, &[NODE; 2]); f.detach(); f.pod().detachment.as_mut().unwrap().at = at(-9); f.add_pod("other").ready_since = None; quota(f, 0); }, "wait: Turn"),
        ("room for the other only", |f| { f.workload(WorkloadKind::Deployment, &[NODE; 2]); f.spot(); quota(f, 1); }, "wait: Turn"),
    ]);
}

#[test]
#[rustfmt::skip]
fn a_replacement_that_never_gets_ready_gives_way_to_max_unavailable() {
    let base = || {
        let mut facts = Facts::deployment();
        facts.detach();
        let replacement = facts.add_pod("other");
        (replacement.created, replacement.ready_since) = (at(0), None);
        (facts.workloads[0].max_unavailable, facts.elapsed) = (Some(Amount::Count(1)), 300);
        facts
    };
    check(base, next, &[
        ("after the surge timeout", |_| {}, "Reattach"),
        ("before it", |f| f.elapsed = 20, "wait: Replacement"),
        ("25% of one pod is none", |f| f.workloads[0].max_unavailable = Some(Amount::Percent(25)), "wait: NoReplacement"),
        ("it has no node, so evicting would not help", |f| f.pods[1].node = None, "wait: Replacement"),
        ("it waited for room for most of that time", |f| f.pods[1].scheduled = Some(at(290)), "wait: Replacement"),
        ("it is not ready because it is leaving too", |f| f.detach_pod(1), "wait: Replacement"),
    ]);
}

#[test]
#[rustfmt::skip]
fn another_controllers_pods_keep_the_minimum_and_get_their_attempt() {
    let base = || {
        let mut facts = Facts::draining();
        for _ in 0..3 {
            facts.add_pod(NODE).controller = Some(Owner { kind: "Cluster".into(), name: "db".into(), uid: "db".into() });
        }
        facts
    };
    fn routed(facts: &mut Facts) {
        facts.service();
        facts.bindings.push(Binding { service: "web".into(), group: Some(group("pods")) });
        facts.target("pods", POD, Health::Serving);
    }
    fn deny(facts: &mut Facts) {
        facts.answer_for_pod(PodChange::Evict { evacuated: false, budget: Some(1), grace: None, version: None }, Ok(Outcome::Denied("no".into())));
    }
    check(base, |plan| format!("{}, {}; {}", next(plan), next_for(plan, "web-1"), calls(plan)), &[
        ("no budget", |_| {}, "Mark, wait: MinAvailable; "),
        ("they run to completion", |f| f.pods.iter_mut().for_each(|pod| pod.runs_to_completion = true), "Evict, Evict; "),
        ("a closed budget", |f| f.budget(0), "Evict, Evict; "),
        ("and an ip target group", |f| { f.budget(0); routed(f); }, "Evict, Evict; "),
        ("two budgets", |f| { f.budget(1); f.budget(1); }, "Evict, Evict; "),
        ("one disruption, and the first is refused by a webhook", |f| { f.budget(1); deny(f); }, "wait: Budget, Evict; "),
    ]);
}

#[test]
#[rustfmt::skip]
fn a_grace_period_is_cut_only_for_a_volume_that_would_not_detach_in_time() {
    let grace = |plan: &Plan| plan.actions.iter().find_map(|action| match action {
        Action::ChangePod(_, PodChange::Evict { grace, .. }) => grace.map(|grace| grace.as_secs()),
        Action::ChangePod(_, PodChange::Delete { grace }) => Some(grace.as_secs()),
        Action::ChangePod(_, PodChange::EndGrace) => Some(1),
        _ => None,
    });
    let base = || {
        let mut facts = Facts::bare_pod();
        (facts.pod().has_inline_disk, facts.pod().grace) = (true, seconds(3600));
        facts
    };
    check(base, grace, &[
        ("no deadline", |_| {}, None),
        ("evicted under a spot notice", |f| f.spot(), Some(85)),
        ("deleted at its last moment", |f| { f.spot(); f.elapsed = 25; }, Some(60)),
        ("its grace fits", |f| { f.spot(); f.pod().grace = seconds(60); }, None),
        ("it has no volume", |f| { f.spot(); f.pod().has_inline_disk = false; }, None),
        ("there is no time in any case", |f| f.deadline(0), Some(3600)),
        ("it was stopping already", |f| { f.spot(); (f.pod().terminating, f.elapsed) = (Some(at(3000)), 84); }, None),
        ("and its time is up", |f| { f.spot(); (f.pod().terminating, f.elapsed) = (Some(at(3000)), 85); }, Some(1)),
    ]);
}

#[test]
#[rustfmt::skip]
fn a_pod_waits_for_as_many_others_as_its_workload_has_now() {
    let base = || {
        let mut facts = Facts::draining();
        facts.workload(WorkloadKind::Deployment, &[NODE, "other"]);
        facts.detach_pod(1);
        facts.spot();
        facts
    };
    fn grow(facts: &mut Facts, replicas: u32, new_pods: usize) {
        facts.workloads[0].replicas = replicas;
        (0..new_pods).for_each(|_| _ = facts.add_pod("third"));
    }
    let needed = |plan: &Plan| plan.actions.iter().find_map(|action| match action {
        Action::ChangePod(_, PodChange::Detach(detachment)) => Some(detachment.available_before),
        _ => None,
    });
    check(base, needed, &[
        ("the other is not replaced yet", |_| {}, Some(2)),
        ("it is, which makes no extra replica", |f| grow(f, 3, 1), Some(2)),
        ("the workload has grown", |f| grow(f, 8, 7), Some(8)),
        ("it has shrunk", |f| grow(f, 1, 0), Some(1)),
    ]);
}

fn annotate(facts: &mut Facts, name: &str, value: &str) {
    let annotations = PodAnnotations::read(&[(name.to_owned(), value.to_owned())].into());
    facts.pods.iter_mut().for_each(|pod| pod.annotations = annotations.clone());
}

/// What is next for each of the node's pods.
fn next_for_each(facts: &Facts) -> String {
    let (plan, here) = (facts.plan(), facts.pods.iter().filter(|pod| pod.node.as_deref() == Some(NODE)));
    here.map(|pod| next_for(&plan, &pod.id.name)).collect::<Vec<_>>().join(", ")
}

#[test]
#[rustfmt::skip]
fn with_no_room_the_old_pod_serves_for_as_long_as_it_can() {
    let base = || {
        let mut facts = Facts::deployment();
        facts.detach();
        let replacement = facts.add_pod("none");
        (replacement.node, replacement.ready_since, replacement.trouble) = (None, None, Some("Unschedulable".into()));
        facts
    };
    check(base, next, &[
        ("within the surge timeout", |f| { f.deadline(3600); f.elapsed = 299; }, "wait: NoReplacement"),
        ("under a spot notice", |f| { f.spot(); f.elapsed = 84; }, "wait: NoReplacement"),
        ("until its last moment", |f| { f.spot(); f.elapsed = 85; }, "Delete"),
        ("a new node has taken it", |f| { f.pods.pop(); f.add_pod("new"); }, "Mark"),
    ]);
}

#[test]
#[rustfmt::skip]
fn a_spot_notice_or_an_annotation_lifts_the_surge_cap() {
    let base = || {
        let mut facts = Facts::draining();
        facts.workload(WorkloadKind::Deployment, &[NODE; 4]);
        facts
    };
    check_facts(base, next_for_each, &[
        ("neither", |_| {}, "Detach, wait: Turn, wait: Turn, wait: Turn"),
        ("an annotation", |f| annotate(f, "lastcall/max-surge", "50%"), "Detach, Detach, wait: Turn, wait: Turn"),
        ("a spot notice", |f| f.spot(), "Detach, Detach, Detach, Detach"),
        ("one replacement still lets one pod go", |f| { f.spot(); (0..4).for_each(|index| { f.detach_pod(index); f.pods[index].detachment.as_mut().unwrap().deadline = Some(at(120)); }); f.add_pod("other"); }, "Mark, wait: Replacement, wait: Replacement, wait: Replacement"),
    ]);
}

#[test]
#[rustfmt::skip]
fn a_dead_agents_detached_pod_does_not_keep_its_place_under_max_surge() {
    let base = || {
        let mut facts = Facts { elapsed: 45, ..Facts::draining() };
        facts.workload(WorkloadKind::Deployment, &[NODE, "other"]);
        facts.detach_pod(1);
        facts
    };
    check(base, next, &[
        ("its place has yet to lapse", |f| f.elapsed = 44, "wait: Turn"),
        ("it has, and our mark has won it", |f| f.mark(), "Detach"),
        ("a replacement is ready", |f| { f.detach(); f.add_pod("third"); }, "Mark"),
    ]);
}

#[test]
#[rustfmt::skip]
fn the_minimum_comes_from_the_flag_or_the_annotation_and_always_lets_a_pod_go() {
    fn set(facts: &mut Facts, replicas: usize, annotation: Option<&str>) {
        facts.workload(WorkloadKind::StatefulSet, &[NODE; 4][..replicas]);
        annotation.into_iter().for_each(|value| annotate(facts, "lastcall/min-available", value));
        facts.policy.min_available = Amount::Percent(75);
    }
    check_facts(Facts::draining, next_for_each, &[
        ("the flag's 75%", |f| set(f, 4, None), "Mark, wait: MinAvailable, wait: MinAvailable, wait: MinAvailable"),
        ("one", |f| set(f, 4, Some("1")), "Mark, Mark, Mark, wait: MinAvailable"),
        ("all", |f| set(f, 2, Some("100%")), "Mark, wait: MinAvailable"),
        ("none", |f| set(f, 3, Some("0")), "Evict, Evict, Evict"),
        ("a single replica", |f| set(f, 1, None), "Evict"),
    ]);
}

#[test]
#[rustfmt::skip]
fn another_workloads_pods_do_not_count_although_the_selector_matches_them() {
    fn give_to(pod: &mut Pod, owner: &str) {
        pod.controller = Some(Owner { kind: "ReplicaSet".into(), name: owner.into(), uid: owner.into() });
    }
    check(Facts::deployment, next, &[
        ("as a replacement", |f| { f.detach(); give_to(f.add_pod("other"), "worker-hash"); }, "wait: Replacement"),
        ("towards the minimum", |f| { *f = Facts::stateful_set(); give_to(&mut f.pods[1], "worker-hash"); }, "wait: MinAvailable"),
    ]);
}

#[test]
#[rustfmt::skip]
fn pods_whose_deployment_may_not_be_read_are_evicted_after_the_timeout_within_their_budget() {
    let base = || {
        let mut facts = Facts::draining();
        facts.workload(WorkloadKind::Deployment, &[NODE; 2]);
        facts.denied.push(Kind::Workload(WorkloadKind::Deployment));
        facts.budget(1);
        facts.deadline(3600);
        facts
    };
    check_facts(base, next_for_each, &[
        ("before it", |f| f.elapsed = 299, "wait: Fault, wait: Fault"),
        ("after it", |f| f.elapsed = 300, "Evict, wait: Budget"),
    ]);
}

#[test]
#[rustfmt::skip]
fn advice_does_not_stop_an_only_pod_until_another_node_could_take_it() {
    let base = || {
        let mut facts = Facts::draining();
        facts.workload(WorkloadKind::StatefulSet, &[NODE]);
        (facts.node.drain_requested, facts.policy.on_rebalance) = (false, OnRebalance::Drain);
        facts.hear(Notice::new(Cause::Rebalance, Source::Imds, at(0)));
        facts
    };
    check(base, |plan| (next(plan), plan.waits.iter().any(|wait| wait.why.contains("no other node could take it"))), &[
        ("there is none", |_| {}, ("wait: NoReplacement".to_owned(), true)),
        ("one has come", |f| zones(f, &[&["new"]]), ("Evict".to_owned(), false)),
    ]);
}

#[test]
#[rustfmt::skip]
fn the_minimum_gives_way_one_pod_at_a_time_and_only_under_a_deadline() {
    let base = || {
        let mut facts = Facts::draining();
        facts.workload(WorkloadKind::StatefulSet, &[NODE, NODE, "other", "other"]);
        facts.pods[2..].iter_mut().for_each(|successor| successor.ready_since = None);
        facts
    };
    fn one_went(facts: &mut Facts, elapsed: i64) {
        facts.deadline(3600);
        facts.stored().drain = Some(Drain { started: at(-400), closed: Some(at(-400)), ..Drain::default() });
        facts.answer_for_pod(PodChange::EVICT, Ok(Outcome::Done));
        (facts.pod().terminating, facts.elapsed) = (Some(at(600)), elapsed);
    }
    check_facts(base, next_for_each, &[
        ("no deadline", |f| f.elapsed = 900, "wait: MinAvailable, wait: MinAvailable"),
        ("within the surge timeout", |f| { f.deadline(3600); f.elapsed = 299; }, "wait: MinAvailable, wait: MinAvailable"),
        ("after it", |f| { f.deadline(3600); f.elapsed = 300; }, "Evict, wait: MinAvailable"),
        ("which then starts over", |f| one_went(f, 299), "wait: Stopping, wait: MinAvailable"),
        ("and runs out again", |f| one_went(f, 300), "wait: Stopping, Evict"),
    ]);
    let blocked = Facts { elapsed: 10, ..base() }.events().into_iter().find(|event| event.reason == Reason::Blocked);
    assert!(blocked.unwrap().message.contains("StatefulSet web keeps 2 of its 4 replicas ready"));
}

#[test]
#[rustfmt::skip]
fn a_pod_that_asks_for_it_may_finish_while_there_is_time() {
    let base = || {
        let mut facts = Facts::bare_pod();
        facts.spot();
        facts
    };
    check(base, next, &[
        ("by our annotation", |f| { annotate(f, "lastcall/wait", "True"); f.elapsed = 84; }, "wait: Annotation"),
        ("by Karpenter's", |f| { annotate(f, "karpenter.sh/do-not-disrupt", "true"); f.elapsed = 84; }, "wait: Annotation"),
        ("it has finished", |f| { annotate(f, "lastcall/wait", "true"); (f.pod().finished, f.elapsed) = (true, 85); }, "nothing"),
        ("it has not, at its last moment", |f| { annotate(f, "lastcall/wait", "true"); f.elapsed = 85; }, "Delete"),
        ("for a time", |f| { annotate(f, "lastcall/wait", "4s"); f.elapsed = 3; }, "wait: Annotation"),
        ("which is over", |f| { annotate(f, "lastcall/wait", "4s"); f.elapsed = 4; }, "Evict"),
    ]);
}
