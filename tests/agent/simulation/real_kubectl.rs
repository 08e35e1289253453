//! Checks the model of `kubectl drain` against the real one, on a real control plane.

use super::kubectl::{self, Ending};
use super::scenario::{AppKind, AppSpec, Rule, Scenario, Warning};
use crate::support::{App, json, millis, until, world};

const ZONE: &str = "topology.kubernetes.io/zone";

fn app(index: usize, spec: &AppSpec) -> App {
    let (name, replicas) = (format!("app-{index}"), spec.replicas as usize);
    let app = if spec.kind == AppKind::StatefulSet {
        App::stateful_set(&name, replicas)
    } else {
        App::deployment(&name, replicas)
    };
    let app = match spec.rule {
        Rule::None => app,
        Rule::Apart => app.apart_by(ZONE),
        Rule::Spread { is_required } => {
            app.spread_by(ZONE, if is_required { "DoNotSchedule" } else { "ScheduleAnyway" }, &[])
        }
    };
    let app = spec.max_unavailable.into_iter().fold(app, |app, most| app.budget(json!({"maxUnavailable": most})));
    app.starts_in(millis(spec.start)).stops_in(millis(spec.stop))
}

/// Node 0 is drained, and there is room from the start.
async fn agrees(nodes: usize, zones: usize, apps: Vec<AppSpec>) {
    let notices = vec![(0, 1000, Warning::Request { withdrawn_after: Warning::NEVER })];
    let scenario = Scenario { nodes, more_zones: zones - 1, room: Some(0), apps, notices, ..Scenario::default() };
    let (expected, world, mut machines) = (kubectl::drain(&scenario), world().await, Vec::new());
    let apps: Vec<App> = scenario.apps.iter().enumerate().map(|(index, spec)| app(index, spec)).collect();
    for node in 0..nodes + zones {
        if node == nodes {
            world.deploy(apps.clone()).await;
        }
        machines.push(world.machine_in(&node.to_string(), &(node % zones).to_string()).await);
    }
    if let [AppSpec { quota_room: Some(0), replicas, .. }] = scenario.apps[..] {
        world.quota("pods", &replicas.to_string(), &replicas.to_string()).await;
    }
    // Only a drain that the model says will hang is cut short.
    let timeout = if expected.emptied.is_empty() { "--timeout=8s" } else { "--timeout=170s" };
    let has_finished = world.kubectl(&["drain", &machines[0].node, timeout]).await.code == 0;
    let in_zone = |app: &App, zone: usize| {
        let pods = machines.iter().skip(zone).step_by(zones).flat_map(|machine| world.pods_on(machine, &app.name));
        pods.filter(|pod| pod.is_serving()).count() as u32
    };
    let by_zone = |app: &App| Vec::from_iter((0..zones).map(|zone| in_zone(app, zone)));
    until("each app is whole", async || {
        apps.iter().all(|app| by_zone(app).iter().sum::<u32>() as usize == app.replicas)
    })
    .await;
    let real = Ending {
        emptied: has_finished.then_some(0).into_iter().collect(),
        fewest_ready: apps.iter().map(|app| world.extremes(&app.name).fewest_ready as u32).collect(),
        by_zone: apps.iter().map(by_zone).collect(),
    };
    assert_eq!(real, expected);
}

fn deployment(replicas: u32) -> AppSpec {
    AppSpec { kind: AppKind::Deployment { max_surge: 1 }, replicas, start: 4000, stop: 1000, ..AppSpec::default() }
}

#[tokio::test]
async fn with_and_without_budgets() {
    let budgeted = AppSpec { max_unavailable: Some(1), ..deployment(3) };
    agrees(1, 1, vec![deployment(2), budgeted, AppSpec { kind: AppKind::StatefulSet, ..deployment(1) }]).await;
}

#[tokio::test]
async fn with_a_budget_that_pins_its_pods() {
    agrees(1, 1, vec![AppSpec { max_unavailable: Some(0), ..deployment(2) }]).await;
}

#[tokio::test]
async fn with_zone_rules() {
    let rules = [Rule::Apart, Rule::Spread { is_required: true }];
    agrees(2, 2, rules.map(|rule| AppSpec { rule, ..deployment(2) }).into()).await;
}

#[tokio::test]
async fn with_a_full_quota() {
    agrees(1, 1, vec![AppSpec { quota_room: Some(0), max_unavailable: Some(1), ..deployment(2) }]).await;
}
