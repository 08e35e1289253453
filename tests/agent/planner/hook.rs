//! Which hooks are kept alive, when they are completed, and the deadline that they set.

use super::facts::*;

fn hook(name: &str) -> Hook {
    Hook {
        name: name.into(),
        heartbeat: seconds(300),
        global_timeout: seconds(1000),
        target_arn: None,
        abandons: false,
    }
}

/// An empty, cordoned node, just after our hook was seen to hold it.
pub fn held() -> Facts {
    let mut facts = Facts::idle();
    facts.hear(Notice::new(Cause::Termination, Source::Imds, at(0)));
    (facts.node.cordoned, facts.lifecycle_state, facts.elapsed) = (true, "Terminating:Wait", 1);
    facts.hooks = vec![hook("lastcall"), hook("logs")];
    facts.stored().drain =
        Some(Drain { started: at(-9), closed: Some(at(-9)), pods_gone: Some(at(-9)), ..Drain::default() });
    facts
}

fn heartbeat() -> Action {
    Action::Heartbeat(HookName { group: "workers".into(), name: "lastcall".into() })
}

fn send_heartbeat(facts: &mut Facts) {
    facts.answered.push((heartbeat(), Ok(Outcome::Done)));
}

fn lose_heartbeats(facts: &mut Facts, count: usize) {
    facts.answered.extend(vec![(heartbeat(), Err("denied".into())); count]);
}

#[test]
#[rustfmt::skip]
fn the_hook_is_completed_only_when_every_stage_is_done() {
    const HELD: &str = "Heartbeat lastcall";
    const COMPLETED: &str = "Heartbeat lastcall, Complete lastcall";
    fn in_consul(facts: &mut Facts) {
        (facts.policy.consul_buffer, facts.consul.entries) = (Some(seconds(5)), vec![ServiceInstance::default()]);
        facts.consul.critical = Some([ServiceInstanceId::default()].into());
    }
    check(held, calls, &[
        ("nothing needs the node", |_| {}, COMPLETED),
        ("it is not cordoned", |f| f.node.cordoned = false, HELD),
        ("the Node cannot be read", |f| f.denied.push(Kind::Node), HELD),
        ("its pods are not listed yet", |f| f.silent.push(Kind::Pod), HELD),
        ("its pods cannot be read", |f| f.denied.push(Kind::Pod), HELD),
        ("for longer than the heartbeat timeout", |f| { f.denied.push(Kind::Pod); f.elapsed = 400; }, HELD),
        ("nor listed afresh", |f| f.failing.push("count_pods"), HELD),
        ("a pod is stopping", |f| f.add_pod(NODE).terminating = Some(at(30)), HELD),
        ("for longer than the heartbeat timeout too", |f| (f.add_pod(NODE).terminating, f.elapsed) = (Some(at(600)), 400), HELD),
        ("for under a minute after its grace", |f| (f.add_pod(NODE).terminating, f.elapsed) = (Some(at(30)), 89), HELD),
        ("for a minute after it", |f| (f.add_pod(NODE).terminating, f.elapsed) = (Some(at(30)), 90), COMPLETED),
        ("a volume is attached", |f| f.node.volumes = ["vol-1".into()].into(), HELD),
        ("for under two minutes", |f| (f.node.volumes, f.elapsed) = (["vol-1".into()].into(), 119), HELD),
        ("for two minutes", |f| (f.node.volumes, f.elapsed) = (["vol-1".into()].into(), 120), COMPLETED),
        ("a target is draining", |f| f.target("nodes", INSTANCE, Health::Draining), HELD),
        ("Consul has a leftover", in_consul, HELD),
        ("a group that retains, with a pod left", |f| { f.add_pod(NODE).terminating = Some(at(2000)); (f.retains, f.elapsed) = (true, 998); }, "Heartbeat lastcall, Abandon lastcall"),
        ("or a volume that was given up on", |f| (f.node.volumes, f.retains, f.elapsed) = (["vol-1".into()].into(), true, 120), "Heartbeat lastcall, Abandon lastcall"),
        ("heartbeats fail, and nothing needs the node", |f| { lose_heartbeats(f, 5); f.elapsed = 280; }, COMPLETED),
        ("the deadline has come", |f| (f.node.cordoned, f.elapsed) = (false, 998), COMPLETED),
    ]);
}

#[test]
#[rustfmt::skip]
fn only_our_own_hooks_are_touched_and_only_once_they_have_begun() {
    fn announce(facts: &mut Facts) {
        let hook = Some(HookName { group: "workers".into(), name: "lastcall".into() });
        facts.hear(Notice { hook, ..Notice::new(Cause::Termination, Source::Queue, at(0)) });
    }
    fn complete(facts: &mut Facts) {
        let hook = HookName { group: "workers".into(), name: "lastcall".into() };
        facts.answered.push((Action::Complete(hook), Ok(Outcome::Done)));
    }
    check(held, |plan| (calls(plan).contains("Complete lastcall"), plan.may_terminate), &[
        ("it has begun", |_| {}, (true, false)),
        ("it has not", |f| f.lifecycle_state = "Terminating", (false, false)),
        ("but its message has come", |f| { announce(f); f.lifecycle_state = "InService"; }, (true, false)),
        ("it has been completed", complete, (false, true)),
        ("the instance is past its hooks", |f| f.lifecycle_state = "Terminating:Proceed", (false, true)),
        ("the state is that of its warm pool", |f| f.lifecycle_state = "Warmed:Stopped", (false, false)),
        ("its root volume is to be replaced", |f| f.lifecycle_state = "ReplacingRootVolume:Wait", (true, false)),
        ("only another's hook holds it", |f| _ = f.hooks.remove(0), (false, true)),
        ("the hooks cannot be read", |f| f.failing.push("read_hooks"), (false, false)),
    ]);
}

#[test]
#[rustfmt::skip]
fn the_deadline_comes_from_the_hooks() {
    check(held, |plan| plan.saved.drain.as_ref().unwrap().deadline, &[
        ("our hook's global timeout", |_| {}, Some(at(998))),
        ("--drain-timeout", |f| f.policy.drain_timeout = Some(seconds(60)), Some(at(60))),
        ("an earlier notice", |f| f.spot(), Some(at(120))),
        ("one lost heartbeat", |f| { lose_heartbeats(f, 1); f.elapsed = 200; }, Some(at(998))),
        ("a short run of them", |f| { lose_heartbeats(f, 5); f.elapsed = 149; }, Some(at(998))),
        ("for half of the timeout", |f| { lose_heartbeats(f, 5); f.elapsed = 150; }, Some(at(300))),
        ("until one gets through", |f| { lose_heartbeats(f, 5); send_heartbeat(f); f.elapsed = 150; }, Some(at(998))),
        ("a group that retains", |f| f.retains = true, None),
        ("under a spot notice", |f| { f.retains = true; f.spot(); }, Some(at(120))),
        ("whose hook would continue", |f| { lose_heartbeats(f, 5); (f.retains, f.elapsed) = (true, 150); }, Some(at(300))),
        ("only another's hook", |f| _ = f.hooks.remove(0), None),
        ("which --drain-timeout does not apply to", |f| { f.hooks.remove(0); f.policy.drain_timeout = Some(seconds(60)); }, None),
        ("no hook", |f| f.hooks.clear(), Some(at(0))),
        ("but a load balancer", |f| { f.hooks.clear(); f.target("nodes", INSTANCE, Health::Draining); }, Some(at(20))),
    ]);
}

#[test]
#[rustfmt::skip]
fn a_heartbeat_is_sent_three_times_in_its_timeout() {
    let base = || {
        let mut facts = held();
        facts.add_pod(NODE).terminating = Some(at(600));
        send_heartbeat(&mut facts);
        facts
    };
    check(base, calls, &[
        ("it is not due", |f| f.elapsed = 99, ""),
        ("it is", |f| f.elapsed = 100, "Heartbeat lastcall"),
    ]);
}

#[test]
#[rustfmt::skip]
fn a_blocked_pod_gets_its_grace_before_a_hook_lapses_for_want_of_heartbeats() {
    let base = || {
        let mut facts = held();
        facts.add_pod(NODE);
        facts.budget(0);
        lose_heartbeats(&mut facts, 5);
        facts
    };
    check(base, |plan| next(plan) == "Delete", &[
        ("a second before its last moment", |f| f.elapsed = 264, false),
        ("at its last moment", |f| f.elapsed = 265, true),
        ("a heartbeat has got through", |f| { send_heartbeat(f); f.elapsed = 265; }, false),
    ]);
}

#[test]
#[rustfmt::skip]
fn what_is_given_up_on_is_named() {
    fn volume(facts: &mut Facts, elapsed: i64) {
        (facts.node.volumes, facts.elapsed) = (["kubernetes.io/csi/ebs.csi.aws.com^vol-1".into()].into(), elapsed);
    }
    fn stuck(facts: &Facts) -> String {
        let events = facts.events().into_iter().filter(|event| matches!(event.reason, Reason::PodStuck | Reason::VolumeStuck));
        events.map(|event| format!("{:?} on {}: {}", event.reason, event.pod.map_or(NODE.to_owned(), |pod| pod.name), event.message)).collect()
    }
    check_facts(held, stuck, &[
        ("a pod that is still waited for", |f| (f.add_pod(NODE).terminating, f.elapsed) = (Some(at(30)), 89), ""),
        ("a pod", |f| (f.add_pod(NODE).terminating, f.elapsed) = (Some(at(30)), 90), "PodStuck on web-0: still there 1m after its grace period, and no longer waited for"),
        ("a volume that is still waited for", |f| volume(f, 119), ""),
        ("a volume", |f| volume(f, 120), "VolumeStuck on here: volume vol-1 has not detached in 2m, and is no longer waited for"),
    ]);
}

#[test]
#[rustfmt::skip]
fn a_pod_that_its_budget_blocks_is_deleted_with_its_grace_before_whichever_deadline_there_is() {
    let base = || {
        let mut facts = held();
        facts.add_pod(NODE).grace = seconds(3);
        facts.budget(0);
        facts
    };
    fn timeout(facts: &mut Facts, elapsed: i64) {
        (facts.policy.drain_timeout, facts.elapsed) = (Some(seconds(60)), elapsed);
    }
    fn no_hook(facts: &mut Facts, elapsed: i64) {
        facts.target("nodes", INSTANCE, Health::Draining);
        (facts.hooks, facts.elapsed) = (Vec::new(), elapsed);
    }
    let grace = |plan: &Plan| plan.actions.iter().find_map(|action| match action {
        Action::ChangePod(_, PodChange::Delete { grace }) => Some(grace.as_secs()),
        _ => None,
    });
    check(base, grace, &[
        ("a second early for --drain-timeout", |f| timeout(f, 51), None),
        ("--drain-timeout", |f| timeout(f, 52), Some(3)),
        ("never with no grace", |f| { timeout(f, 59); f.pod().grace = seconds(0); }, Some(1)),
        ("another's hook sets none", |f| { timeout(f, 900); f.hooks.remove(0); }, None),
        ("a second early for the group's deregistration", |f| no_hook(f, 11), None),
        ("its end, where there is no hook", |f| no_hook(f, 12), Some(3)),
        ("a second early for a spot notice", |f| { f.spot(); f.elapsed = 111; }, None),
        ("a spot notice during the hook", |f| { f.spot(); f.elapsed = 112; }, Some(3)),
    ]);
}

#[test]
fn the_drain_timeout_completes_the_hook_and_names_what_was_left() {
    let mut facts = Facts { elapsed: 60, ..held() };
    facts.target("endless", INSTANCE, Health::Draining);
    facts.policy.drain_timeout = Some(seconds(60));
    let closing = facts.events().into_iter().find(|event| event.reason == Reason::DeadlineReached).unwrap();
    assert!(closing.message.contains("target group endless"), "{}", closing.message);
    assert!(calls(&facts.plan()).contains("Complete lastcall"));
}

#[test]
fn a_spot_notice_joins_the_drain_of_a_hook() {
    let mut facts = held();
    facts.spot();
    let drain = facts.plan().saved.drain.unwrap();
    assert_eq!((drain.started, drain.causes), (at(-9), [Cause::Spot, Cause::Termination].into()));
    let starts = facts.events().into_iter().filter(|event| event.reason == Reason::DrainStarted);
    assert_eq!(Vec::from_iter(starts.map(|event| event.drain)), [Some(at(-9))]);
}
