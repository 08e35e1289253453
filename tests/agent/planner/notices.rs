//! What each notice asks for, and when it is over.

use lastcall::model::notice::metadata::Topic;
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

/// The queue said that long ago that the instance was stopping.
fn stopped_ago(facts: &mut Facts, elapsed: i64) {
    facts.hear(Notice::new(Cause::Stopping, Source::Queue, at(0)).due(at(0)));
    facts.elapsed = elapsed;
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
        ("whose lead then begins", |f| { maintenance(f, 901, false); f.elapsed = 1; }, DRAIN),
        ("a stop, with no IMDS to tell of a new start", |f| { stopped_ago(f, 299); f.started = None; }, DRAIN),
        ("an old stop, where IMDS tells of none", |f| stopped_ago(f, 300), DRAIN),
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
        ("a stop that it has outlived, with no IMDS", |f| { stopped_ago(f, 300); f.started = None; }, ""),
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
    fn ours(facts: &mut Facts) {
        (facts.node.cordoned, facts.stored().cordoned) = (true, true);
    }
    fn advised_ago(facts: &mut Facts, elapsed: i64) {
        let body = serde_json::json!({"noticeTime": at(-1000)}).to_string();
        facts.observed.push(Observation::Metadata(Topic::Rebalance, Topic::Rebalance.read(&body, at(0)).unwrap()));
        (facts.policy.on_rebalance, facts.elapsed) = (OnRebalance::Cordon, elapsed - 1000);
    }
    let cordon = |plan: &Plan| {
        plan.actions.iter().find_map(|action| if let Action::UpdateNode(change) = action { change.cordon } else { None })
    };
    check(Facts::idle, cordon, &[
        ("a drain begins", |f| f.node.drain_requested = true, Some(true)),
        ("ours", ours, Some(false)),
        ("ours, on advice", |f| { ours(f); advised_ago(f, 1799); }, None),
        ("which has expired", |f| { ours(f); advised_ago(f, 1800); }, Some(false)),
        ("ours, for a stop that it has outlived", |f| { ours(f); stopped_ago(f, 300); f.started = None; }, Some(false)),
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

#[test]
#[rustfmt::skip]
fn a_forged_notice_starts_nothing_and_is_dropped_once_aws_has_had_time_to_show_it() {
    const NAME: &str = "lastcall/notice-1";
    fn forge(facts: &mut Facts, cause: Cause) -> &mut Notice {
        let hook = cause.runs_hooks().then(|| HookName { group: "workers".into(), name: "lastcall".into() });
        let event = Maintenance { id: "1".into(), ends: None, reboots: false, called_off: false, keeps_running: false };
        let maintenance = (cause == Cause::Maintenance).then_some(event);
        let notice = Notice { hook, maintenance, ..Notice::new(cause, Source::Queue, at(0)).due(at(0)) };
        let relayed = facts.node.relayed.entry(NAME.into()).or_default();
        &mut relayed.insert(Addressed { instance: INSTANCE.into(), notice }).notice
    }
    fn fate(facts: &Facts) -> String {
        let plan = facts.plan();
        let is_dropped = plan.actions.iter().any(|action| matches!(action, Action::UpdateNode(change) if change.annotations.get(NAME) == Some(&None)));
        let is_told = facts.events().iter().any(|event| event.reason == Reason::BadAnnotation && event.message.contains("AWS does not bear out"));
        let has_drained = plan.response.cordon || facts.reported().contains(&Reason::DrainStarted);
        let parts = [(has_drained, "drained"), (is_dropped, "dropped"), (is_told, "told")];
        parts.into_iter().filter_map(|(is_so, part)| is_so.then_some(part)).collect::<Vec<_>>().join(" ")
    }
    let base = || {
        let mut facts = Facts::idle();
        (facts.policy.on_rebalance, facts.elapsed) = (OnRebalance::Drain, 60);
        facts
    };
    check_facts(base, fate, &[
        ("spot", |f| _ = forge(f, Cause::Spot), "dropped told"),
        ("while AWS may lag", |f| { forge(f, Cause::Spot); f.elapsed = 59; }, ""),
        ("posing as IMDS", |f| forge(f, Cause::Spot).source = Source::Imds, "dropped"),
        ("stopping", |f| _ = forge(f, Cause::Stopping), "dropped told"),
        ("termination", |f| _ = forge(f, Cause::Termination), "dropped told"),
        ("a warm pool", |f| _ = forge(f, Cause::WarmPool), "dropped told"),
        ("advice", |f| _ = forge(f, Cause::Rebalance), "dropped told"),
        ("maintenance", |f| _ = forge(f, Cause::Maintenance), "dropped told"),
        ("a request, which is never relayed", |f| { forge(f, Cause::Requested); f.elapsed = 0; }, "dropped told"),
    ]);
}
