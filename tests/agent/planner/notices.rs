//! What each notice asks for, and when it is over.

use lastcall::model::notice::{Addressed, Maintenance};

use super::facts::*;

fn response(plan: &Plan) -> String {
    let asked = plan.response;
    let parts = [
        (asked.cordon, "cordon"),
        (asked.evacuate, "evacuate"),
        (asked.evict, "evict"),
        (asked.leave_load_balancers, "deregister"),
        (asked.urgent, "urgent"),
    ];
    parts.into_iter().filter_map(|(is_asked, part)| is_asked.then_some(part)).collect::<Vec<_>>().join(" ")
}

const DRAIN: &str = "cordon evacuate evict deregister";

fn advice(facts: &mut Facts, on_rebalance: OnRebalance, issued: i64) {
    facts.policy.on_rebalance = on_rebalance;
    facts.hear(Notice::new(Cause::Rebalance, Source::Imds, at(issued)));
}

fn place_taken(facts: &mut Facts, nodes: u32, until: i64) {
    facts.advice_places = AdvicePlaces { version: 1, holders: [("i-1".into(), at(until))].into(), nodes };
}

fn maintenance(facts: &mut Facts, start: i64, called_off: bool) {
    let maintenance = Some(Maintenance {
        id: "1".into(),
        ends: Some(at(start + 600)),
        reboots: false,
        called_off,
        keeps_running: false,
    });
    facts.hear(Notice { maintenance, ..Notice::new(Cause::Maintenance, Source::Queue, at(-3600)).due(at(start)) });
}

fn relay(facts: &mut Facts, instance: &str) {
    let notice = Notice::new(Cause::Termination, Source::Queue, at(0));
    facts.node.relayed.insert("lastcall/notice-1".into(), Some(Addressed { instance: instance.into(), notice }));
}

fn evicted_by_another(facts: &mut Facts) {
    (facts.node.cordoned, facts.add_pod(NODE).evicted) = (true, Some(at(0)));
}

#[test]
#[rustfmt::skip]
fn each_cause_has_its_response() {
    check(Facts::idle, response, &[
        ("none", |_| {}, ""),
        ("requested", |f| f.node.drain_requested = true, DRAIN),
        ("spot", |f| f.spot(), "cordon evacuate evict deregister urgent"),
        ("relayed", |f| { relay(f, INSTANCE); f.lifecycle_state = "Terminating:Wait"; }, DRAIN),
        ("advice, by default", |f| advice(f, OnRebalance::Ignore, 0), ""),
        ("advice, to cordon", |f| advice(f, OnRebalance::Cordon, 0), "cordon"),
        ("advice, to drain", |f| advice(f, OnRebalance::Drain, 0), DRAIN),
        ("while another node has the one place", |f| { advice(f, OnRebalance::Drain, 0); place_taken(f, 19, 60); }, ""),
        ("in a cluster that has two", |f| { advice(f, OnRebalance::Drain, 0); place_taken(f, 20, 60); }, DRAIN),
        ("when its place has expired", |f| { advice(f, OnRebalance::Drain, 0); place_taken(f, 19, 0); }, DRAIN),
        ("when the places cannot be read", |f| { advice(f, OnRebalance::Drain, 0); f.failing.push("read_rebalancing"); }, ""),
        ("maintenance within its lead", |f| maintenance(f, 900, false), DRAIN),
        ("maintenance before its lead", |f| maintenance(f, 901, false), ""),
        ("an autoscaler's taint", |f| f.assist(), "evacuate deregister"),
        ("with --assist off", |f| { f.assist(); f.policy.assist = false; }, ""),
        ("someone's cordon", |f| f.node.cordoned = true, ""),
        ("and their eviction", evicted_by_another, "evacuate"),
        ("and their exclusion label", |f| { evicted_by_another(f); f.node.excluded = true; }, "evacuate deregister"),
    ]);
}

#[test]
#[rustfmt::skip]
fn a_notice_that_is_over_or_is_anothers_starts_nothing() {
    fn inherited(facts: &mut Facts) {
        let heard = Heard { notice: Notice::new(Cause::Requested, Source::Node, at(0)), heard: at(0), boot: None, unconfirmed: false };
        facts.node.saved = Some(Saved { notices: [("requested".into(), heard)].into(), ..Saved::new("i-earlier") });
        facts.node.drain_requested = true;
    }
    check(Facts::idle, response, &[
        ("from before the instance's start", |f| f.hear(Notice::new(Cause::Spot, Source::Queue, at(-5001))), ""),
        ("relayed for another instance", |f| relay(f, "i-1"), ""),
        ("requested of an earlier instance", inherited, ""),
        ("advice of half an hour ago", |f| advice(f, OnRebalance::Drain, -1800), ""),
        ("maintenance that is called off", |f| maintenance(f, 60, true), ""),
        ("maintenance whose window has ended", |f| maintenance(f, -600, false), ""),
        ("a warm pool that it is back from", |f| f.hear(Notice::new(Cause::WarmPool, Source::Queue, at(-60))), ""),
    ]);
}

#[test]
#[rustfmt::skip]
fn only_our_own_cordon_is_taken_off() {
    let cordon = |plan: &Plan| {
        plan.actions.iter().find_map(|action| if let Action::UpdateNode(change) = action { change.cordon } else { None })
    };
    check(Facts::idle, cordon, &[
        ("a drain begins", |f| f.node.drain_requested = true, Some(true)),
        ("ours", |f| (f.node.cordoned, f.stored().cordoned) = (true, true), Some(false)),
        ("someone else's", |f| f.node.cordoned = true, None),
    ]);
}

#[test]
#[rustfmt::skip]
fn a_relayed_notice_counts_only_as_far_as_aws_bears_it_out() {
    fn hint(facts: &mut Facts, notice: Notice) {
        facts.node.relayed.insert("lastcall/notice-1".into(), Some(Addressed { instance: INSTANCE.into(), notice }));
    }
    fn spot(facts: &mut Facts) {
        hint(facts, Notice::new(Cause::Spot, Source::Queue, at(0)).due(at(1)));
    }
    fn cancellation(facts: &mut Facts) {
        maintenance(facts, 600, false);
        let event = Maintenance { id: "1".into(), ends: None, reboots: false, called_off: true, keeps_running: false };
        hint(facts, Notice { maintenance: Some(event), ..Notice::new(Cause::Maintenance, Source::Queue, at(0)).due(at(600)) });
    }
    fn still_scheduled(facts: &mut Facts) {
        let event = Maintenance { id: "2".into(), ends: None, reboots: false, called_off: false, keeps_running: false };
        facts.in_imds.push(Notice { maintenance: Some(event), ..Notice::new(Cause::Maintenance, Source::Imds, at(0)).due(at(600)) });
    }
    fn rescheduled(facts: &mut Facts) {
        maintenance(facts, 600, false);
        let maintenance = Some(Maintenance { id: "1".into(), ends: None, reboots: false, called_off: false, keeps_running: false });
        let later = Notice { maintenance, ..Notice::new(Cause::Maintenance, Source::Queue, at(0)).due(at(90_000)) };
        facts.in_imds.push(Notice { source: Source::Imds, ..later.clone() });
        hint(facts, later);
    }
    fn scheduled_later(facts: &mut Facts) {
        still_scheduled(facts);
        let shown = facts.in_imds.remove(0);
        facts.hear(shown);
    }
    fn unconfirmed(facts: &mut Facts, notice: Notice) {
        facts.stored().notices.insert(notice.key(), Heard { notice, heard: at(0), boot: None, unconfirmed: true });
    }
    check(Facts::idle, |plan| plan.saved.drain.as_ref().map(|drain| drain.deadline), &[
        ("IMDS shows none", spot, None),
        ("IMDS's deadline is the one", |f| { spot(f); f.in_imds.push(Notice::new(Cause::Spot, Source::Imds, at(0)).due(at(120))); }, Some(Some(at(120)))),
        ("IMDS is down", |f| { spot(f); f.failing.push("read_imds"); }, Some(None)),
        ("and it has lapsed", |f| { spot(f); f.failing.push("read_imds"); f.elapsed = 301; }, None),
        ("a far deadline lapses too", |f| { hint(f, Notice::new(Cause::CapacityReservation, Source::Queue, at(0)).due(at(9999))); f.elapsed = 420; }, None),
        ("it poses as IMDS beside a true notice", |f| { f.spot(); hint(f, Notice::new(Cause::Spot, Source::Imds, at(0)).due(at(1))); }, Some(Some(at(120)))),
        ("a hook, in service", |f| relay(f, INSTANCE), None),
        ("a hook, with Auto Scaling down", |f| { relay(f, INSTANCE); f.failing.push("read_lifecycle"); f.policy.drain_timeout = Some(seconds(9)); }, Some(None)),
        ("a stop, while it runs", |f| hint(f, Notice::new(Cause::Stopping, Source::Queue, at(0)).due(at(0))), None),
        ("a cancellation", cancellation, None),
        ("a new start", rescheduled, None),
        ("a cancellation of what IMDS then shows", |f| { cancellation(f); f.observed.clear(); scheduled_later(f); }, Some(Some(at(600)))),
        ("one that the queue then brings itself", |f| { let due = Notice::new(Cause::CapacityReservation, Source::Queue, at(0)).due(at(120)); unconfirmed(f, due.clone()); hint(f, due.clone()); f.hear(due); }, Some(Some(at(120)))),
        ("that IMDS belies", |f| { cancellation(f); still_scheduled(f); }, Some(Some(at(600)))),
    ]);
}

#[test]
#[rustfmt::skip]
fn a_hooks_notice_is_over_once_the_instance_is_in_service_for_longer_than_the_state_lags() {
    fn hook(facts: &mut Facts, issued: i64) {
        facts.hear(Notice::new(Cause::Termination, Source::Queue, at(issued)));
    }
    check(Facts::idle, response, &[
        ("the state may lag", |f| hook(f, -59), DRAIN),
        ("it is back", |f| hook(f, -60), ""),
        ("its root volume is being replaced", |f| { hook(f, -600); f.lifecycle_state = "ReplacingRootVolume:Proceed"; }, DRAIN),
        ("a warm pool's state may lag too", |f| f.hear(Notice::new(Cause::WarmPool, Source::Queue, at(-30))), DRAIN),
    ]);
}
