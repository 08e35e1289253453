//! The gate's verdict, and what the agent makes of a request.

use lastcall::gate::verdict::{Answer, Eviction, SilentAgents, decide};

use super::facts::*;

fn request(first: i64, last: i64) -> Option<EvictionRequest> {
    Some(EvictionRequest { first: at(first), last: at(last), ..EvictionRequest::default() })
}

/// Someone else has cordoned the node, and the gate has recorded a request for [`POD`].
fn asked(mut facts: Facts) -> Facts {
    (facts.node.drain_requested, facts.has_gate, facts.pod().request) = (false, true, request(0, 0));
    facts
}

/// The agent has stored that it was at work at that second, on requests that began at second 0.
fn heartbeat(facts: &mut Facts, second: i64) {
    let requests = NodeRequests { first_refusal: Some(at(0)), last: at(second), heartbeat: Some(at(second)) };
    facts.stored().drain = Some(Drain { requests: Some(requests), ..Drain::default() });
    let notice = Notice::new(Cause::OtherDrainer, Source::Node, at(0));
    facts.stored().notices.insert(notice.key(), Heard { notice, heard: at(0), boot: None, unconfirmed: false });
}

fn verdict(facts: &Facts) -> String {
    let (pod, own) = (&facts.pods[0], facts.pods[0].id.namespace == "lastcall");
    let eviction =
        Eviction { pod, node: &facts.node, grace_seconds: None, by_name: false, gate_pods: own.then_some(&facts.pods) };
    let verdict = decide(&eviction, &mut SilentAgents::default(), at(facts.elapsed));
    let answer = if let Answer::Pass(why) = verdict.answer { format!("{why:?}") } else { "held".to_owned() };
    answer + if verdict.record.is_some() { ", recorded" } else { "" }
}

#[test]
#[rustfmt::skip]
fn the_gate_holds_an_eviction_only_while_that_can_help() {
    fn clear(facts: &mut Facts, version: u64) {
        facts.stored().drain.get_or_insert_default().cleared = [(POD.into(), Clearance { since: at(0), version })].into();
    }
    fn own(facts: &mut Facts) {
        (facts.pod().id.namespace, facts.pod().request, facts.elapsed) = ("lastcall".into(), request(0, 15), 15);
        heartbeat(facts, 15);
    }
    check_facts(Facts::deployment, verdict, &[
        ("the first try", |_| {}, "held, recorded"),
        ("the node is not leaving", |f| f.node.cordoned = false, "NotLeaving"),
        ("a taint is enough", |f| { f.node.cordoned = false; f.assist(); }, "held, recorded"),
        ("the node has never had an agent", |f| f.node.agent = None, "NoAgent"),
        ("its agent was an earlier instance's", |f| f.node.agent = Some("i-1".into()), "NoAgent"),
        ("the pod is not ready", |f| f.pod().ready_since = None, "NothingToAdd"),
        ("but it may be Karpenter's last", |f| { f.pod().ready_since = None; f.assist(); }, "held, recorded"),
        ("a Job's pod", |f| f.pod().runs_to_completion = true, "NothingToAdd"),
        ("that asks to finish", |f| { f.pod().runs_to_completion = true; f.pod().annotations.safe_to_evict = Some(false); }, "held, recorded"),
        ("the agent has cleared it", |f| clear(f, 0), "Cleared"),
        ("but it has changed since", |f| { clear(f, 0); f.pod().version = 1; }, "held, recorded"),
        ("a request that begins after it ends", |f| f.pod().request = request(9000, 0), "held, recorded"),
        ("another try", |f| (f.pod().request, f.elapsed) = (request(0, 0), 14), "held"),
        ("no agent has taken it up", |f| (f.pod().request, f.elapsed) = (request(0, 0), 15), "AgentSilent, recorded"),
        ("an agent has", |f| { (f.pod().request, f.elapsed) = (request(0, 50), 60); heartbeat(f, 46); }, "held"),
        ("and has gone silent", |f| { (f.pod().request, f.elapsed) = (request(0, 50), 60); heartbeat(f, 45); }, "AgentSilent"),
        ("a request that has lapsed begins anew", |f| (f.pod().request, f.elapsed) = (request(0, 0), 180), "held, recorded"),
        ("a new pod, just within the node's limit", |f| { f.elapsed = 599; heartbeat(f, 599); }, "held, recorded"),
        ("and at it", |f| { f.elapsed = 600; heartbeat(f, 599); }, "TimeUp, recorded"),
        ("the cluster autoscaler's limit", |f| { f.elapsed = 90; heartbeat(f, 89); f.node.autoscaler_taint = Some(names::CLUSTER_AUTOSCALER_TAINT); }, "TimeUp, recorded"),
        ("its own pod, with no room", |f| { own(f); f.add_pod("other").created = at(1); f.pods[1].node = None; }, "NoRoom"),
        ("its own pod, which is new itself", |f| { own(f); f.pod().created = at(-1); }, "NoRoom"),
        ("its own pod, whose replacement is starting", |f| { own(f); f.add_pod("other").created = at(1); }, "held"),
    ]);
}

#[test]
#[rustfmt::skip]
fn only_a_pod_that_is_asked_for_moves() {
    fn another_is_asked_for(facts: &mut Facts) {
        facts.pod().request = None;
        facts.add_pod(NODE).request = request(0, 0);
    }
    check(|| asked(Facts::deployment()), next, &[
        ("it is asked for", |_| {}, "Detach"),
        ("it cannot be replaced first", |f| f.pod().annotations.surge = Some(false), "Evict"),
        ("it came after the cordon", |f| f.pod().created = at(60), "Detach"),
        ("another is asked for", another_is_asked_for, "wait: Turn"),
        ("Karpenter's taint", |f| { f.assist(); f.pod().request = None; }, "wait: Turn"),
        ("Karpenter's taint, with no gate", |f| { f.assist(); (f.pod().request, f.has_gate) = (None, false); }, "Detach"),
        ("or one that cannot be probed", |f| { f.assist(); f.pod().request = None; f.failing.push("probe_gate"); }, "Detach"),
        ("the cluster autoscaler's taint", |f| (f.node.autoscaler_taint, f.pod().request) = (Some(names::CLUSTER_AUTOSCALER_TAINT), None), "Detach"),
        ("the cordon has gone", |f| (f.node.cordoned, f.elapsed) = (false, 2), "ClearRequest"),
        ("or may not have shown yet", |f| f.node.cordoned = false, "wait: Turn"),
        ("assisting is off", |f| (f.policy.assist, f.elapsed) = (false, 2), "ClearRequest"),
        ("the request is dated far ahead", |f| f.pod().request = request(500, 500), "ClearRequest"),
    ]);
}

#[test]
#[rustfmt::skip]
fn a_pod_whose_successor_has_its_name_is_left_to_the_drainers_next_try() {
    let base = || {
        let mut facts = asked(Facts::stateful_set());
        facts.mark();
        facts.pod().request = Some(EvictionRequest { by_name: true, ..request(0, 0).unwrap() });
        facts
    };
    check(base, |plan| (next(plan), plan.saved.drain.as_ref().unwrap().cleared.len()), &[
        ("it may go", |_| {}, ("wait: Turn".into(), 1)),
        ("no try has come", |f| f.elapsed = 15, ("Evict".into(), 1)),
        ("the drainer names its UID", |f| f.pod().request = request(0, 0), ("Evict".into(), 0)),
        ("it may not go", |f| f.pods[1].ready_since = None, ("Unmark".into(), 0)),
    ]);
}

#[test]
#[rustfmt::skip]
fn a_drain_is_undone_when_its_drainer_stops_asking() {
    let is_withdrawn = |plan: &Plan| plan.saved.drain.as_ref().is_none_or(|drain| drain.withdrawn.is_some());
    check(|| asked(Facts::deployment()), is_withdrawn, &[
        ("it asked under 3 minutes ago", |f| f.elapsed = 179, false),
        ("3 minutes ago", |f| f.elapsed = 180, true),
        ("with its pod detached", |f| { f.detach(); f.elapsed = 180; }, true),
        ("only a pod that came back is left", |f| { f.add_pod(NODE).tolerates = vec![names::CORDON_TAINT]; (f.pod().terminating, f.elapsed) = (Some(at(30)), 180); heartbeat(f, 0); }, false),
        ("it has asked again", |f| (f.pod().request, f.elapsed) = (request(0, 100), 180), false),
    ]);
}

#[test]
#[rustfmt::skip]
fn the_agent_shows_that_it_is_at_work_unless_only_a_fault_holds_the_pods() {
    let is_beating = |plan: &Plan| plan.saved.drain.as_ref().unwrap().requests.unwrap().heartbeat > Some(at(50));
    check(|| Facts { elapsed: 60, ..asked(Facts::deployment()) }, is_beating, &[
        ("it waits for a replacement", |f| f.detach(), true),
        ("it cannot read the Services", |f| f.denied.push(Kind::Service), false),
        ("the gate has stopped holding", |f| { heartbeat(f, 0); f.stored().drain.as_mut().unwrap().requests.as_mut().unwrap().first_refusal = Some(at(-540)); }, false),
    ]);
}

#[test]
#[rustfmt::skip]
fn under_kubectl_the_node_leaves_its_load_balancers_only_for_a_pod_behind_it() {
    let is_leaving = |plan: &Plan| plan.response.leave_load_balancers;
    check(|| asked(Facts::bare_pod()), is_leaving, &[
        ("an ordinary pod", |_| {}, false),
        ("one with a host port", |f| f.pod().host_ports = vec![80], true),
        ("that is not asked for", |f| f.add_pod(NODE).host_ports = vec![80], false),
    ]);
}

#[test]
#[rustfmt::skip]
fn under_karpenter_or_kops_one_pod_stays_until_the_load_balancers_have_drained() {
    let base = || {
        let mut facts = asked(Facts::bare_pod());
        facts.assist();
        facts.target("web", INSTANCE, Health::Serving);
        facts
    };
    check(base, |plan| [next(plan), next_for(plan, "web-1")], &[
        ("the only pod", |_| {}, ["wait: LoadBalancer", "nothing"]),
        ("one of two", |f| f.add_pod(NODE).request = request(0, 0), ["Evict", "wait: LoadBalancer"]),
        ("the other is not asked for", |f| _ = f.add_pod(NODE), ["wait: LoadBalancer", "wait: Turn"]),
        ("kops", |f| (f.node.autoscaler_taint, f.node.excluded, f.node.is_of_kops) = (None, true, true), ["wait: LoadBalancer", "nothing"]),
        ("EKS, whose termination runs the hook", |f| (f.node.autoscaler_taint, f.node.excluded) = (None, true), ["Evict", "nothing"]),
        ("there is no load balancer", |f| f.targets.clear(), ["Evict", "nothing"]),
        ("its last moment is near", |f| { f.spot(); f.elapsed = 65; }, ["Evict", "nothing"]),
    ]);
}

#[test]
#[rustfmt::skip]
fn a_cordon_alone_starts_nothing() {
    let base = || {
        let mut facts = Facts { elapsed: 3600, ..Facts::deployment() };
        facts.node.drain_requested = false;
        facts.target("web", INSTANCE, Health::Serving);
        facts
    };
    check(base, |plan| plan.saved.drain.is_none() && next(plan) == "nothing" && calls(plan).is_empty(), &[
        ("however long it lasts", |_| {}, true),
        ("nor with the exclusion label", |f| f.node.excluded = true, true),
    ]);
}
