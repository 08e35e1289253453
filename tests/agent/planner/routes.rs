//! Each route: who counts as healthy on it, and how a pod is taken out, is waited for, and is put back.

use super::facts::*;
use super::steps::forecast;

fn next_and_calls(plan: &Plan) -> String {
    format!("{}; {}", next(plan), calls(plan)).trim_end_matches("; ").to_owned()
}

fn deregistration(name: &str, id: &str, stage: TargetState, since: i64) -> Deregistration {
    Deregistration {
        restarts: 0,
        group: group(name),
        target: target(id),
        pod: (id != INSTANCE).then(|| id.to_owned()),
        ours: true,
        network: name == "network",
        delay_seconds: Some(20),
        stage,
        since: at(since),
    }
}

#[test]
#[rustfmt::skip]
fn a_replacement_counts_once_it_is_in_its_services_endpoints() {
    let base = || {
        let mut facts = Facts::deployment();
        facts.detach(); facts.mark(); facts.add_pod("other");
        facts.service();
        facts.policy.endpoint_hold = seconds(0);
        facts
    };
    check(base, next, &[
        ("it is", |_| {}, "Evict"),
        ("it is not", |f| f.not_in_endpoints.push("web-1"), "Unmark"),
        ("they are pending", |f| f.silent.push(Kind::Endpoints), "wait: Reading"),
    ]);
}

/// Both pods of a StatefulSet are targets, and [`POD`] is marked.
fn ip_targets() -> Facts {
    let mut facts = Facts::stateful_set();
    facts.mark();
    facts.service();
    facts.policy.endpoint_hold = seconds(0);
    facts.bindings.push(Binding { service: "web".into(), group: Some(group("pods")) });
    [POD, "web-1"].into_iter().for_each(|pod| facts.target("pods", pod, Health::Serving));
    facts
}

fn set_health(facts: &mut Facts, index: usize, health: Health) {
    facts.targets.values_mut().for_each(|targets| targets[index].health = health);
}

fn recorded(facts: &mut Facts) {
    facts.stored().deregistrations.push(deregistration("pods", POD, TargetState::Registered, 0));
}

fn is_leader(facts: &mut Facts) {
    let role = ("role".to_owned(), "leader".to_owned());
    std::sync::Arc::make_mut(&mut facts.pod().labels).extend([role.clone()]);
    facts.services[0].selector = Some(Selector::equal([role]));
    facts.targets.values_mut().for_each(|targets| targets.truncate(1));
}

fn held_by_network(facts: &mut Facts) {
    deregistered(facts, 0);
    facts.spot();
    (facts.stored().deregistrations[0].network, facts.pod().mark) = (true, Some(at(200)));
}

fn deregistered(facts: &mut Facts, seconds_ago: i64) {
    set_health(facts, 0, Health::Draining);
    facts.stored().deregistrations.push(deregistration("pods", POD, TargetState::Draining, -seconds_ago));
}

#[test]
#[rustfmt::skip]
fn a_pod_leaves_its_ip_target_group_before_it_stops() {
    check(ip_targets, next_and_calls, &[
        ("registered, which is not on record yet", |_| {}, "wait: LoadBalancer"),
        ("on record", recorded, "wait: LoadBalancer; Deregister web-0"),
        ("a deadline waits 2 s for the record", |f| { f.spot(); f.elapsed = 2; }, "wait: LoadBalancer; Deregister web-0"),
        ("deregistered 14 s ago", |f| deregistered(f, 14), "wait: LoadBalancer"),
        ("deregistered 15 s ago", |f| deregistered(f, 15), "Evict"),
        ("for the fifth time", |f| { deregistered(f, 5); f.stored().deregistrations[0].restarts = 4; set_health(f, 0, Health::Serving); }, "Evict; Deregister web-0"),
        ("registered again", |f| { deregistered(f, 15); set_health(f, 0, Health::Serving); }, "wait: LoadBalancer; Deregister web-0"),
        ("its preStop sleep outlasts the requests", |f| f.pod().pre_stop_sleep = seconds(15), "Evict"),
        ("its preStop sleep does not", |f| { recorded(f); f.pod().pre_stop_sleep = seconds(14); }, "wait: LoadBalancer; Deregister web-0"),
        ("its Service selects no other pod", is_leader, "Evict"),
        ("a network load balancer's hold", |f| { held_by_network(f); f.elapsed = 83; }, "wait: LoadBalancer"),
        ("gives way to an eviction in time", |f| { held_by_network(f); f.elapsed = 84; }, "Evict"),
        ("the other is unhealthy", |f| set_health(f, 1, Health::Unready), "Unmark"),
        ("even under a budget", |f| { f.budget(1); set_health(f, 1, Health::Unready); }, "Unmark"),
        ("the target group cannot be read", |f| f.failing.push("read_members"), "wait: Fault"),
        ("its budget has closed", |f| { deregistered(f, 5); f.budget(0); }, "Unmark; Register web-0"),
        ("its last moment is near", |f| { recorded(f); f.budget(0); f.spot(); f.elapsed = 70; }, "Unmark; Deregister web-0"),
        ("the drain is over", |f| { deregistered(f, 5); f.node.drain_requested = false; }, "Unmark; Register web-0"),
        ("the node is paused", |f| { deregistered(f, 5); f.node.paused = true; }, "Unmark; Register web-0"),
    ]);
    let mut returned = ip_targets();
    returned.stored().deregistrations = vec![Deregistration { ours: false, ..deregistration("pods", POD, TargetState::FoundDraining, 0) }];
    set_health(&mut returned, 0, Health::Unready);
    assert!(returned.plan().saved.deregistrations[0].ours, "it could never be recorded, and so never deregistered");
    assert_eq!(forecast(&ip_targets().plan()), "Evict in 15s: StatefulSet web; 1 of 2 stay ready; deregistered first");
}

fn in_consul() -> Facts {
    let mut facts = Facts::stateful_set();
    facts.mark();
    (facts.policy.consul_buffer, facts.passing) = (Some(seconds(5)), vec!["web-1-web"]);
    facts.consul.entries.push(ServiceInstance {
        id: ServiceInstanceId { id: format!("{POD}-web"), ..ServiceInstanceId::default() },
        service: "web".into(),
        pod_name: POD.into(),
        pod_uid: Some(POD.into()),
        ..ServiceInstance::default()
    });
    facts
}

fn critical(facts: &mut Facts) {
    facts.consul.critical = Some([facts.consul.entries[0].id.clone()].into());
    facts.stored().in_consul = true;
}

#[test]
#[rustfmt::skip]
fn a_pod_turns_critical_in_consul_before_it_stops() {
    fn other_is_new(facts: &mut Facts) {
        facts.pods[1].ready_since = Some(at(-5));
    }
    fn synced(facts: &mut Facts, address: &str) {
        (facts.consul.entries[0].synced, facts.consul.entries[0].address) = (true, address.into());
    }
    check(in_consul, next_and_calls, &[
        ("passing", |_| {}, "wait: Consul; Fail"),
        ("critical for 4 s", |f| { critical(f); f.elapsed = 4; }, "wait: Consul"),
        ("critical for 5 s", |f| { critical(f); f.elapsed = 5; }, "Evict"),
        ("the other is new, and passes", other_is_new, "wait: Consul; Fail"),
        ("the other is new, and does not", |f| { other_is_new(f); f.passing.clear(); }, "Unmark"),
        ("the other has had time to pass", |f| f.passing.clear(), "wait: Consul; Fail"),
        ("Consul has failed once", |f| f.failing.push("consul_catalog"), "wait: Reading"),
        ("Consul is down", |f| { f.failing.push("consul_catalog"); f.answered = vec![(Action::Consul(ConsulCall::Read { node: NODE.into(), checks: true }), Err("down".into())); 5]; }, "Evict"),
        ("its budget has closed", |f| { critical(f); f.budget(0); }, "Unmark; Unfail"),
        ("its last moment is near", |f| { f.budget(0); f.spot(); f.elapsed = 80; }, "Unmark; Fail"),
        ("it has gone", |f| { critical(f); f.pods.remove(0); f.elapsed = 39; }, "nothing"),
        ("and consul-k8s has had its time", |f| { critical(f); f.pods.remove(0); f.elapsed = 40; }, "nothing; Remove"),
        ("catalog sync's instance of it", |f| synced(f, POD), "wait: Consul; Fail"),
        ("an Ingress's instance that names it", |f| synced(f, "192.0.2.1"), "Evict"),
        ("the drain is over", |f| { critical(f); f.node.drain_requested = false; }, "Unmark; Unfail"),
    ]);
    let expected = "Evict in 5s: StatefulSet web; 1 of 2 stay ready; 1 Consul instance critical first";
    assert_eq!(forecast(&in_consul().plan()), expected);
}

/// [`POD`] has a host port, and the node has recorded that it is leaving one target group.
fn through_node() -> Facts {
    let mut facts = Facts::bare_pod();
    (facts.pod().host_ports, facts.node.excluded) = (vec![80], true);
    facts.target("nodes", INSTANCE, Health::Serving);
    facts.stored().deregistrations.push(deregistration("nodes", INSTANCE, TargetState::Registered, 0));
    facts
}

fn drained_from(facts: &mut Facts, name: &str, seconds_ago: i64) {
    facts.targets = [(group(name), Vec::new())].into();
    facts.stored().deregistrations = vec![deregistration(name, INSTANCE, TargetState::Draining, -seconds_ago)];
}

#[test]
#[rustfmt::skip]
fn a_pod_that_is_reached_through_the_node_outlives_its_traffic() {
    fn only_replica(facts: &mut Facts) {
        facts.workload(WorkloadKind::StatefulSet, &[NODE]);
        facts.service().local_ports = vec![80];
    }
    check(through_node, next_and_calls, &[
        ("the node is registered", |_| {}, "wait: LoadBalancer; Deregister i-0"),
        ("the label is not on yet", |f| f.node.excluded = false, "wait: LoadBalancer"),
        ("which a spot notice waits 2 s for", |f| { f.spot(); f.node.excluded = false; f.elapsed = 2; }, "wait: LoadBalancer; Deregister i-0"),
        ("the pod has no host port", |f| f.pod().host_ports.clear(), "Evict; Deregister i-0"),
        ("but a Local Service", |f| { f.pod().host_ports.clear(); f.service().local_ports = vec![80]; }, "wait: LoadBalancer; Deregister i-0"),
        ("the delay is over", |f| drained_from(f, "nodes", 20), "Evict"),
        ("but not a network load balancer's hold", |f| drained_from(f, "network", 119), "wait: LoadBalancer"),
        ("that is over too", |f| drained_from(f, "network", 120), "Evict"),
        ("a spot notice is too short for it", |f| { drained_from(f, "network", 0); f.spot(); f.elapsed = 84; }, "Evict"),
        ("the drain is over", |f| f.node.drain_requested = false, "nothing; Register i-0"),
        ("but our label is still on", |f| (f.node.drain_requested, f.stored().labelled) = (false, true), "nothing"),
        ("a controller has registered it again", |f| { drained_from(f, "nodes", 20); f.target("nodes", INSTANCE, Health::Serving); }, "wait: LoadBalancer; Deregister i-0"),
        ("an only endpoint that cannot be evacuated", only_replica, "wait: LoadBalancer; Deregister i-0"),
        ("goes once the delay is over", |f| { only_replica(f); drained_from(f, "nodes", 20); }, "Evict"),
    ]);
}

#[test]
#[rustfmt::skip]
fn a_wait_that_no_spot_notice_could_hold_raises_no_alarm() {
    let base = || {
        let mut facts = Facts { elapsed: 120, pods: Vec::new(), ..through_node() };
        facts.spot();
        facts.stored().drain = Some(Drain { started: at(0), closed: Some(at(-5)), ..Drain::default() });
        drained_from(&mut facts, "network", -1);
        facts
    };
    check_facts(base, |facts| facts.reported().into_iter().find(|reason| matches!(reason, Reason::Drained | Reason::DeadlineReached)), &[
        ("it began at once", |_| {}, Some(Reason::Drained)),
        ("it began late", |f| drained_from(f, "network", -30), Some(Reason::DeadlineReached)),
        ("a pod is left too", |f| f.add_pod(NODE).terminating = Some(at(200)), Some(Reason::DeadlineReached)),
    ]);
}

/// [`POD`] is a `Local` Service's only pod, and is detached. Its replacement is ready on the node `other`.
pub fn only_endpoint() -> Facts {
    let mut facts = through_node();
    facts.workload(WorkloadKind::Deployment, &[NODE]);
    facts.detach();
    facts.service().local_ports = vec![80];
    facts.add_pod("other").ready_since = Some(at(0));
    facts.other_nodes.push(Node { name: "other".into(), instance: Some("i-1".into()), ..Node::default() });
    facts.target("nodes", "i-1", Health::Serving);
    facts
}

#[test]
#[rustfmt::skip]
fn the_node_stays_in_its_load_balancers_while_it_has_the_only_endpoint() {
    check(only_endpoint, calls, &[
        ("the other node is healthy", |_| {}, "Deregister i-0"),
        ("it is not", |f| set_health(f, 1, Health::Unready), ""),
        ("for a minute", |f| { set_health(f, 1, Health::Unready); f.elapsed = 60; }, "Deregister i-0"),
        ("it is leaving too", |f| f.other_nodes[0].cordoned = true, ""),
        ("the replacement is not ready", |f| f.pods[1].ready_since = None, ""),
        ("it has long waited to be detached", |f| { f.workload(WorkloadKind::Deployment, &[NODE]); f.elapsed = 60; }, ""),
        ("the cordon is slow", |f| { f.workload(WorkloadKind::Deployment, &[NODE]); (f.node.cordoned, f.elapsed) = (false, 20); }, ""),
        ("and so are the endpoints", |f| { f.silent.push(Kind::Endpoints); (f.node.cordoned, f.elapsed) = (false, 9); }, ""),
        ("until the surge timeout", |f| (f.pods[1].ready_since, f.elapsed) = (None, 300), "Deregister i-0"),
        ("the other pod is detached too", |f| f.detach_pod(1), ""),
    ]);
}

#[test]
fn advice_leaves_the_node_in_its_load_balancers_while_its_only_pod_has_nowhere_to_go() {
    let mut facts = through_node();
    facts.workload(WorkloadKind::StatefulSet, &[NODE]);
    (facts.pod().host_ports, facts.node.drain_requested, facts.policy.on_rebalance) =
        (vec![80], false, OnRebalance::Drain);
    facts.hear(Notice::new(Cause::Rebalance, Source::Imds, at(0)));
    assert_eq!(next_and_calls(&facts.plan()), "wait: NoReplacement");
    facts.node_groups.push(NodeGroup { is_schedulable: true, names: ["other".into()].into(), ..NodeGroup::default() });
    assert_eq!(next_and_calls(&facts.plan()), "wait: LoadBalancer; Deregister i-0");
}

#[test]
#[rustfmt::skip]
fn a_full_nodes_instances_change_in_a_few_transactions() {
    let base = || {
        let mut facts = Facts::draining();
        facts.policy.consul_buffer = Some(seconds(5));
        for _ in 0..110 {
            let name = facts.add_pod(NODE).id.name.clone();
            let id = ServiceInstanceId { id: format!("{name}-web"), ..ServiceInstanceId::default() };
            facts.consul.entries.push(ServiceInstance { id, pod_name: name.clone(), pod_uid: Some(name), ..ServiceInstance::default() });
        }
        facts
    };
    fn failed(facts: &mut Facts, count: usize) {
        facts.consul.critical = Some(facts.consul.entries[..count].iter().map(|entry| entry.id.clone()).collect());
        facts.stored().in_consul = true;
    }
    check(base, |plan| (calls(plan).matches("Fail").count(), calls(plan).matches("Remove").count()), &[
        ("as many as Consul takes", |_| {}, (64, 0)),
        ("then the rest", |f| failed(f, 64), (46, 0)),
        ("the pods have gone", |f| { failed(f, 110); f.pods.clear(); f.elapsed = 40; }, (0, 64)),
    ]);
}

#[test]
#[rustfmt::skip]
fn an_instance_of_an_earlier_pod_of_the_same_name_is_removed_while_the_present_one_stays_healthy() {
    let base = || {
        let mut facts = in_consul();
        facts.budget(0);
        facts.pod().mark = None;
        let mut earlier = facts.consul.entries[0].clone();
        (earlier.id.id, earlier.pod_uid) = ("earlier".into(), Some("earlier".into()));
        facts.consul.entries.insert(0, earlier);
        facts
    };
    fn changes(plan: &Plan) -> String {
        let written = plan.actions.iter().flat_map(|action| match action {
            Action::Consul(ConsulCall::Write(changes)) => changes.clone(),
            _ => Vec::new(),
        });
        let named = written.map(|change| match &change {
            ConsulChange::Fail(entry) | ConsulChange::Remove(entry) => format!("{} {}", variant(&change), entry.id.id),
            other => variant(other),
        });
        named.collect::<Vec<_>>().join(", ")
    }
    check(base, changes, &[
        ("both pass", |_| {}, "Fail earlier"),
        ("it is critical", |f| { critical(f); f.elapsed = 39; }, ""),
        ("and consul-k8s has had its time", |f| { critical(f); f.elapsed = 40; }, "Remove earlier"),
    ]);
}
