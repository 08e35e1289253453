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
