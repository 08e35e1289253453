//! What a pause allows, and whether the closing report tells the truth.

use lastcall::model::{Action, PodChange, Report};
use lastcall::plan::plan;

use super::promises::{Breach, Promise, require};
use super::run::{World, is_withdrawn, run, yield_to_scenarios};
use super::scenario::{AppKind, Fault, Readiness, Scenario};

/// Calls that are on their way as a pause is set still take effect.
const LAG: u64 = 500;

pub fn permit(world: &World, node: usize, action: &Action) -> Result<(), Breach> {
    let (now, instance) = (world.now, &world.instances[node]);
    match (action, &world.scenario.faults[..]) {
        (Action::Report(event), []) => event.report.iter().try_for_each(|report| judge_report(world, report)),
        (_, [Fault::Pause { from, until }]) if (from + LAG..*until).contains(&now) => {
            let begins_something = match action {
                Action::UpdateNode(change) => change.cordon == Some(true),
                Action::ChangePod(_, change) => {
                    change.stop_method().is_some()
                        || matches!(change, PodChange::Detach(_) | PodChange::SetNotReady { .. })
                }
                other => matches!(other, Action::Deregister(..)),
            };
            let drain = world.cluster.machines[node].facts.drain();
            let may_go_on = instance.reclaimed.or(instance.scaled_in).is_some()
                || drain.is_some_and(|drain| drain.withdrawn.is_some())
                || is_withdrawn(world, node);
            require!(!begins_something || may_go_on, GoodNeighbour, "{action:?} during a pause, at {now}");
            Ok(())
        }
        _ => Ok(()),
    }
}

/// With one drain and nothing else that stops pods, the report names just the apps whose ready pods fell, and how far.
fn judge_report(world: &World, report: &Report) -> Result<(), Breach> {
    if world.scenario.nodes > 1 || world.scenario.notices.len() > 1 || !report.complete {
        return Ok(());
    }
    for (app, spec) in world.scenario.apps.iter().enumerate() {
        if spec.scaling.is_some() || spec.readiness != Readiness::Nothing {
            continue;
        }
        let is_of_app = |name: &str| name.split([' ', '-']).nth(1) == Some(&app.to_string());
        let told = report.hurt.iter().filter(|harm| is_of_app(&harm.workload)).map(|harm| harm.fewest_ready).min();
        let fewest = world.cluster.fewest_ready[app];
        let is_true = match spec.kind {
            AppKind::BarePod => told.is_some() == (fewest < spec.replicas),
            _ => told == (fewest < spec.replicas).then_some(Some(fewest)),
        };
        require!(
            is_true,
            MakeBeforeBreak,
            "app {app} fell to {fewest} of {}, and the report has {:?}",
            spec.replicas,
            report.hurt
        );
    }
    Ok(())
}

/// A pause may cost time, and put back a pod that was on its way out. It must cost nothing else.
#[test]
fn a_pause_at_any_moment_harms_nothing() {
    yield_to_scenarios();
    for seed in 0..super::number("WORLDS").unwrap_or(50) {
        let mut scenario = Scenario::random(seed);
        let mut random = fastrand::Rng::with_seed(seed);
        let from = scenario.notices.iter().map(|(_, at, _)| *at).min().unwrap_or(0).saturating_sub(2000)
            + random.u64(0..20_000);
        scenario.faults = vec![Fault::Pause { from, until: from + random.u64(100..40_000) }];
        let breach =
            run(&scenario, plan, false).err().filter(|breach| breach.promise != Promise::OneFaultStopsOneThing);
        assert!(breach.is_none(), "seed {seed}: {breach:?}\nin {scenario:?}");
    }
}
