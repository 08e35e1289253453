//! A pause, a requested deadline, and an annotation in mid-drain.

use super::facts::*;

fn paused() -> Facts {
    let mut facts = Facts::deployment();
    facts.node.paused = true;
    facts
}

#[test]
#[rustfmt::skip]
fn a_pause_holds_a_drain_for_as_long_as_it_can_still_finish() {
    check(paused, next, &[
        ("with no deadline", |f| f.elapsed = 100_000, "wait: Paused"),
        ("a marked pod gives up its mark", |f| f.mark(), "Unmark"),
        ("under a spot notice", |f| f.spot(), "Detach"),
        ("an hour before its deadline", |f| f.deadline(3600), "wait: Paused"),
        ("with the surge timeout and its grace left", |f| { f.deadline(3600); f.elapsed = 3600 - 300 - 35; }, "Detach"),
        ("a requested deadline that is near", |f| f.node.requested_deadline = Some(at(200)), "Detach"),
    ]);
}

#[test]
#[rustfmt::skip]
fn an_agent_waits_only_so_long_to_learn_whether_the_cluster_is_paused() {
    fn was_paused(facts: &mut Facts) {
        facts.stored().drain = Some(Drain { started: at(-100), paused: Some(at(-100)), ..Drain::default() });
        facts.denied.push(Kind::Pause);
    }
    check(Facts::deployment, next, &[
        ("no answer yet", |f| f.silent.push(Kind::Pause), "wait: Reading"),
        ("none after 2 s", |f| { f.silent.push(Kind::Pause); f.elapsed = 2; }, "Detach"),
        ("a spot notice does not wait for it", |f| { f.silent.push(Kind::Pause); f.spot(); }, "Detach"),
        ("it is denied", |f| f.denied.push(Kind::Pause), "Detach"),
        ("it was paused before its restart", |f| { was_paused(f); f.elapsed = 119; }, "wait: Reading"),
        ("and cannot read the pause for long", |f| { was_paused(f); f.elapsed = 120; }, "Detach"),
    ]);
}

#[test]
#[rustfmt::skip]
fn a_deadline_counts_only_beside_a_request() {
    check(Facts::deployment, next, &[
        ("beside one", |f| f.node.requested_deadline = Some(at(10)), "Delete"),
        ("left over, under another drain", |f| { f.assist(); f.node.requested_deadline = Some(at(10)); }, "Detach"),
    ]);
}

#[test]
#[rustfmt::skip]
fn a_detached_pod_that_opts_out_goes_back_unless_its_replacement_is_there() {
    fn opted_out() -> Facts {
        let mut facts = Facts::deployment();
        facts.detach();
        facts.pod().annotations.surge = Some(false);
        facts
    }
    check(opted_out, next, &[
        ("no replacement", |_| {}, "Reattach"),
        ("a ready one", |f| { f.add_pod("other"); }, "Mark"),
    ]);
}

#[test]
#[rustfmt::skip]
fn a_pause_holds_a_termination_only_while_our_hook_leaves_time() {
    let base = || {
        let mut facts = paused();
        facts.hear(Notice::new(Cause::Termination, Source::Imds, at(0)));
        (facts.node.drain_requested, facts.lifecycle_state) = (false, "Terminating:Wait");
        (facts.policy.drain_timeout, facts.policy.surge_timeout) = (Some(seconds(50)), seconds(20));
        facts.pod().grace = seconds(1);
        facts.hooks = vec![Hook { name: "lastcall".into(), heartbeat: seconds(300), global_timeout: seconds(1000), target_arn: None, abandons: false }];
        facts
    };
    let outcome = |facts: &Facts| {
        let reported = facts.reported();
        let events = Vec::from_iter([Reason::Paused, Reason::PauseIgnored].into_iter().filter(|reason| reported.contains(reason)));
        format!("{}; {events:?}", next(&facts.plan()))
    };
    check_facts(base, outcome, &[
        ("there is time", |f| f.elapsed = 5, "wait: Paused; [Paused]"),
        ("just enough to evacuate", |f| f.elapsed = 20, "Detach; [Paused, PauseIgnored]"),
        ("only another's hook holds it", |f| (f.hooks[0].name, f.elapsed) = ("anothers".into(), 5), "Detach; [Paused, PauseIgnored]"),
    ]);
    let mut facts = base();
    (facts.hooks[0].name, facts.elapsed) = ("anothers".into(), 5);
    assert!(facts.events().iter().any(|event| event.reason == Reason::PauseIgnored && event.message.contains("no hook holds")));
}
