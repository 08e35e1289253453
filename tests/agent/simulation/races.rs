//! Races that random worlds seldom hold. Each world is run under many latencies and placements.

use lastcall::plan::plan;

use super::run::{run, yield_to_scenarios};
use super::scenario::{AppKind, AppSpec, Drainer, Exposure, Fault, Scenario, Service, Warning};

fn holds(scenario: Scenario) {
    yield_to_scenarios();
    for seed in 0..super::number("WORLDS").unwrap_or(15) {
        run(&Scenario { seed, ..scenario.clone() }, plan, false)
            .unwrap_or_else(|breach| panic!("seed {seed}: {breach:?}"));
    }
}

fn deployment(replicas: u32, max_surge: u32, start: u64, exposure: Exposure) -> AppSpec {
    AppSpec { kind: AppKind::Deployment { max_surge }, replicas, start, exposure, ..AppSpec::default() }
}

#[test]
fn a_pod_shows_as_stopping_before_its_budget_shows_the_eviction() {
    let app = AppSpec {
        replicas: 2,
        max_unavailable: Some(1),
        exposure: Exposure::Consul { warm_up: 4000 },
        ..AppSpec::default()
    };
    let notices = vec![(0, 1000, Warning::Request { withdrawn_after: 30_000 })];
    holds(Scenario { nodes: 1, room: Some(0), apps: vec![app], notices, ..Scenario::default() });
}

#[test]
fn a_pod_turns_ready_after_its_target_group_was_read() {
    let target =
        AppSpec { max_unavailable: Some(1), stop: 2000, ..deployment(2, 2, 5601, Exposure::Target { warm_up: 2161 }) };
    let apps = vec![target, deployment(4, 1, 3204, Exposure::HostPort)];
    let notices = vec![
        (0, 10_232, Warning::ScaleIn { hook_after: 13_760 }),
        (0, 10_430, Warning::Spot),
        (1, 1000, Warning::Request { withdrawn_after: 19_074 }),
        (1, 7258, Warning::Spot),
        (2, 4553, Warning::ScaleIn { hook_after: 0 }),
        (2, 9740, Warning::Spot),
    ];
    holds(Scenario { nodes: 3, room: Some(66_003), apps, balancers: vec![21_000], notices, ..Scenario::default() });
}

#[test]
fn a_pod_turns_ready_after_consul_was_listed() {
    let app = AppSpec { max_unavailable: Some(0), ..deployment(2, 2, 5600, Exposure::Consul { warm_up: 7000 }) };
    let notices = vec![(0, 8500, Warning::Spot), (1, 14_160, Warning::ScaleIn { hook_after: 1000 })];
    holds(Scenario { nodes: 2, room: Some(35_000), apps: vec![app], notices, ..Scenario::default() });
}

#[test]
fn a_pod_is_in_consul_and_a_stalled_watch_has_not_shown_it() {
    let meshed =
        AppSpec { max_unavailable: Some(1), grace: 1000, ..deployment(2, 2, 3521, Exposure::Consul { warm_up: 4102 }) };
    let bare = AppSpec { kind: AppKind::BarePod, exposure: Exposure::LocalService, grace: 1000, ..AppSpec::default() };
    let apps = vec![AppSpec { stop: 1717, ..deployment(2, 1, 5152, Exposure::None) }, bare, meshed];
    let notices = vec![
        (0, 1000, Warning::Request { withdrawn_after: 11_457 }),
        (1, 1000, Warning::Spot),
        (1, 1000, Warning::Request { withdrawn_after: 26_135 }),
    ];
    let faults = vec![Fault::StaleWatches { node: 1, from: 500, until: 20_061 }];
    holds(Scenario { nodes: 3, room: Some(0), apps, notices, faults, ..Scenario::default() });
}

#[test]
fn another_node_takes_its_pod_out_of_a_target_group_and_puts_it_back() {
    let apps = vec![deployment(2, 0, 4486, Exposure::Target { warm_up: 5969 })];
    let notices = vec![(0, 1000, Warning::Request { withdrawn_after: 25_326 }), (1, 1000, Warning::Spot)];
    let faults = vec![Fault::Outage { service: Service::Kubernetes, from: 500, until: 25_146 }];
    holds(Scenario { nodes: 2, room: Some(0), apps, notices, faults, ..Scenario::default() });
}

#[test]
fn a_node_that_was_drained_long_before_its_scale_in_is_not_late() {
    let notices = vec![
        (0, 1000, Warning::Request { withdrawn_after: 500_000 }),
        (0, 300_000, Warning::ScaleIn { hook_after: 3000 }),
    ];
    run(&Scenario { nodes: 1, notices, ..Scenario::default() }, plan, false).unwrap();
}

#[test]
fn with_no_room_or_a_dead_agent_no_drainer_is_held_until_it_gives_up() {
    let apps =
        vec![deployment(2, 1, 3000, Exposure::None), AppSpec { exposure: Exposure::HostPort, ..AppSpec::default() }];
    for drainer in [Drainer::ClusterAutoscaler, Drainer::Karpenter, Drainer::Eks] {
        for faults in [vec![], vec![Fault::Crash { node: 0, at: 30_000, down: Warning::NEVER }]] {
            let (apps, notices) = (apps.clone(), vec![(0, 1000, Warning::Drainer(drainer))]);
            let scenario =
                Scenario { nodes: 1, apps, balancers: vec![300_000], notices, faults, ..Scenario::default() };
            run(&scenario, plan, false).unwrap();
        }
    }
}

#[test]
fn nodes_with_lagging_watches_share_one_disruption() {
    let app = AppSpec { replicas: 4, max_unavailable: Some(1), exposure: Exposure::Service, ..AppSpec::default() };
    let notices = Vec::from_iter((0..3).map(|node| (node, 1000, Warning::ScaleIn { hook_after: 0 })));
    for from in [1100, 1200, 1300] {
        let (apps, faults) = (vec![app.clone()], vec![Fault::StaleWatches { node: 1, from, until: 9000 }]);
        holds(Scenario { nodes: 3, room: Some(0), apps, notices: notices.clone(), faults, ..Scenario::default() });
    }
}

#[test]
fn the_pod_that_holds_karpenter_back_is_being_detached_while_another_is_out_of_traffic() {
    let app = AppSpec { max_unavailable: Some(1), ..deployment(3, 2, 1178, Exposure::Consul { warm_up: 3583 }) };
    let notices = vec![(0, 1000, Warning::Drainer(Drainer::Karpenter))];
    let (apps, balancers) = (vec![AppSpec { stop: 3606, ..app }], vec![4000, 11_000]);
    let scenario = Scenario { seed: 14_609, nodes: 1, room: Some(0), apps, balancers, notices, ..Scenario::default() };
    run(&scenario, plan, false).unwrap();
}

#[test]
fn the_nodes_watch_shows_a_stop_before_the_workloads_watch_shows_an_earlier_replacement() {
    run(&Scenario::random(7023), plan, false).unwrap();
}

#[test]
fn a_replacement_on_the_cordoned_node_is_ready_in_one_watch_and_not_in_the_other() {
    run(&Scenario::random(22_640), plan, false).unwrap();
}

#[test]
fn a_pod_goes_back_to_its_replica_set_while_it_is_critical_in_consul() {
    run(&Scenario::random(15_442), plan, false).unwrap();
}

#[test]
fn a_sibling_turns_ready_during_the_endpoint_hold_of_a_pod_that_was_not_replaced() {
    run(&Scenario::random(40_260), plan, false).unwrap();
}
