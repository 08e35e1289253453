//! The real planner in seeded random worlds, on a virtual clock. Kubernetes, AWS and Consul are models here.
//!
//! `WORLDS=100000` runs more of them, and `SEED=n` replays one and prints what happens in it.
//! With both, the worlds are counted from that seed.

mod api_server;
mod cluster;
mod drainers;
mod kubectl;
mod leader;
mod on_call;
mod promises;
mod queue;
mod races;
mod real_kubectl;
mod routes;
mod run;
mod scenario;
mod scheduler;

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use lastcall::model::Policy;
use lastcall::model::notice::HookName;
use lastcall::model::time::{Time, seconds};
use lastcall::model::{Action, Object, Picture, PodChange, Saved};
use lastcall::plan::{Plan, WaitKind, plan};

use promises::{Breach, Promise};
pub use run::yield_to_scenarios;
use run::{Planner, run};
use scenario::Scenario;

const MOST_SHOWN: usize = 20;

fn number(variable: &str) -> Option<u64> {
    std::env::var(variable).ok().map(|text| text.parse().unwrap())
}

/// Takes things out of the scenario for as long as the same promise is still broken.
fn shrink(mut scenario: Scenario, planner: Planner, mut breach: Breach) -> (Scenario, Breach) {
    let still_fails = |simpler: Scenario, promise: Promise| {
        Some((run(&simpler, planner, false).err().filter(|found| found.promise == promise)?, simpler))
    };
    while let Some(smaller) =
        scenario.simplifications().into_iter().find_map(|simpler| still_fails(simpler, breach.promise))
    {
        (breach, scenario) = smaller;
    }
    (scenario, breach)
}

/// The first of `seeds` whose world breaks a promise that `counts`, found on all cores.
fn first_breach(seeds: Range<u64>, planner: Planner, counts: impl Fn(Promise) -> bool + Sync) -> Option<(u64, Breach)> {
    let next = AtomicU64::new(seeds.start);
    let search = || {
        yield_to_scenarios();
        let mut untried = std::iter::repeat_with(|| next.fetch_add(1, Relaxed)).take_while(|seed| *seed < seeds.end);
        let breach = |seed: u64| {
            Some((seed, run(&Scenario::random(seed), planner, false).err().filter(|breach| counts(breach.promise))?))
        };
        untried.find_map(breach).inspect(|_| next.store(seeds.end, Relaxed))
    };
    std::thread::scope(|scope| {
        let searches: Vec<_> =
            (0..std::thread::available_parallelism().unwrap().get()).map(|_| scope.spawn(search)).collect();
        searches.into_iter().filter_map(|search| search.join().unwrap()).min_by_key(|(seed, _)| *seed)
    })
}

#[test]
fn the_promises_hold_in_random_worlds() {
    let (replay, worlds) = (number("SEED"), number("WORLDS"));
    let mut first = replay.unwrap_or(0);
    let count = worlds.unwrap_or(if replay.is_some() { 1 } else { 200 });
    let (end, mut failures) = (first + count, Vec::new());
    while let Some((seed, breach)) = first_breach(first..end, plan, |_| true) {
        let (scenario, breach) = shrink(Scenario::random(seed), plan, breach);
        let _ = run(&scenario, plan, count == 1);
        failures.push(format!("SEED={seed}: {breach:?}\nin {scenario:?}"));
        first = if failures.len() < MOST_SHOWN { seed + 1 } else { end };
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

fn hook(name: &str) -> Action {
    Action::Complete(HookName { group: "workers".into(), name: name.into() })
}

/// Each is the real planner with one fault put in, after the seed at which the search for a breach begins.
/// The seeds only save time, since some of the faults show in few worlds.
const BROKEN: [(Promise, u64, Planner); 13] = [
    (Promise::OutOfTrafficFirst, 1454, |policy, picture, saved, now| {
        plan(&Policy { endpoint_hold: seconds(1), ..policy.clone() }, picture, saved, now)
    }),
    (Promise::BudgetsHold, 1458, |policy, picture, saved, now| {
        // Each node goes by the budget's own count alone.
        let mut picture = picture.clone();
        for object in picture.views.values_mut().flat_map(|view| view.objects.iter_mut().flatten()) {
            if let (_, Object::Budget(budget)) = object {
                Arc::make_mut(budget).desired_healthy = 1;
            }
        }
        plan(policy, &picture, saved, now)
    }),
    (Promise::WhoeverDrains, 1454, |policy, picture, saved, now| {
        let mut plan = plan(policy, picture, saved, now);
        let is_asked = plan.response.on_request;
        plan.actions.retain(|action| !is_asked || !matches!(action, Action::UpdateNode(_)));
        plan
    }),
    (Promise::NeverWorse, 1502, |policy, picture, saved, now| {
        let mut plan = plan(policy, picture, saved, now);
        plan.actions.retain(|action| !matches!(action, Action::ListNodes(_)));
        plan
    }),
    (Promise::NeverWorse, 1453, |policy, picture, saved, now| {
        plan(&Policy { surge_timeout: seconds(3600), ..policy.clone() }, picture, saved, now)
    }),
    (Promise::NeverEarly, 1465, |policy, picture, saved, now| {
        let mut plan = plan(policy, picture, saved, now);
        let only_balancers = plan.waits.iter().all(|wait| wait.kind == WaitKind::LoadBalancer);
        plan.actions.extend(
            plan.saved
                .drain
                .iter()
                .filter(|drain| only_balancers && drain.hook_began.is_some())
                .map(|_| hook("lastcall")),
        );
        plan
    }),
    (Promise::NeverLate, 1527, |policy, picture, saved, now| {
        let mut plan = plan(policy, picture, saved, now);
        plan.wake = plan.wake.map(|wake| wake + seconds(2));
        plan
    }),
    (Promise::MakeBeforeBreak, 1452, |policy, picture, saved, now| {
        replacing(policy, picture, saved, now, |change| matches!(change, PodChange::Detach(_)), PodChange::EVICT)
    }),
    (Promise::BudgetsHold, 1450, |policy, picture, saved, now| {
        replacing(
            policy,
            picture,
            saved,
            now,
            |change| matches!(change, PodChange::Evict { budget: Some(_), .. }),
            PodChange::Delete { grace: seconds(1) },
        )
    }),
    (Promise::OneFaultStopsOneThing, 1460, |policy, picture, saved, now| {
        let mut plan = plan(policy, picture, saved, now);
        let is_blocked = plan.waits.iter().any(|wait| wait.kind.is_blocker());
        plan.actions.retain(|action| !is_blocked || !matches!(action, Action::Heartbeat(_)));
        plan
    }),
    (Promise::CrashAnywhere, 1611, |policy, picture, saved, now| {
        let mut saved = saved.clone();
        saved.deregistrations.retain(|deregistration| deregistration.since >= picture.since);
        plan(policy, picture, &saved, now)
    }),
    (Promise::GoodNeighbour, 1452, |policy, picture, saved, now| {
        plan(&Policy { hook_pattern: wildmatch::WildMatch::new("*"), ..policy.clone() }, picture, saved, now)
    }),
    (Promise::EveryDrainEnds, 1452, |policy, picture, saved, now| {
        let mut plan = plan(policy, picture, saved, now);
        plan.actions.retain(|action| !matches!(action, Action::ChangePod(_, PodChange::Mark(_))));
        plan
    }),
];

fn replacing(
    policy: &Policy,
    picture: &Picture,
    saved: &Saved,
    now: Time,
    is_replaced: fn(&PodChange) -> bool,
    with: PodChange,
) -> Plan {
    let mut plan = plan(policy, picture, saved, now);
    for action in &mut plan.actions {
        match action {
            Action::ChangePod(_, change) if is_replaced(change) => *change = with.clone(),
            _ => {}
        }
    }
    plan
}

#[test]
fn each_promise_is_caught_when_it_is_broken_on_purpose() {
    for (promise, first, planner) in BROKEN {
        let (seed, breach) = first_breach(first..20_000, planner, |broken| broken == promise)
            .unwrap_or_else(|| panic!("{promise:?} was not caught"));
        println!("SEED={seed}: {breach:?}");
        assert!(run(&Scenario::random(seed), plan, false).is_ok(), "the sound planner fails there too");
    }
}
