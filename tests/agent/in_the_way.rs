//! The old pod is in its replacement's way: by anti-affinity, a spread rule, a quota or a lease.

use crate::support::*;

const ZONE: &str = "topology.kubernetes.io/zone";

/// The node to drain, in zone `a`, and one in zone `b`.
async fn two_zones() -> (World, Machine, Machine) {
    let world = world().await;
    let (node, other) = (world.machine_in("old", "a").await, world.machine_in("other", "b").await);
    (world, node, other)
}

async fn planned(world: &World, node: &Machine, app: &str) -> (Value, String) {
    let plan = world.lastcall(&["plan", &node.node, "-o", "json"]).await.json();
    let pod =
        plan["pods"].as_array().unwrap().iter().find(|pod| pod["name"].as_str().unwrap().starts_with(app)).unwrap();
    (pod["fate"].clone(), pod["why"].as_str().unwrap().to_owned())
}

fn was_detached(world: &World, app: &str) -> bool {
    world.pods(app).iter().any(|pod| pod.released.is_some())
}

#[tokio::test]
async fn one_replica_a_zone_is_evicted_first_unless_a_zone_is_free() {
    let (world, node, _other) = two_zones().await;
    world
        .deploy([App::deployment("apart", 2).apart_by(ZONE), App::deployment("single", 1).apart_by(ZONE).on([&node])])
        .await;
    let new = world.machine_in("new", "a").await;
    let expected = format!("its anti-affinity on {ZONE} leaves no place for a second pod; 1 of 2 stay ready");
    assert_eq!(planned(&world, &node, "apart").await, (json!("evict"), expected));
    assert_eq!(planned(&world, &node, "single").await.0, "evacuate");

    let _agent = world.agent(&node, &[]).await;
    world.request_drain(&node).await;
    world.drained(&node).await;
    world.settled("apart", 2).await;
    assert_eq!(["apart", "single"].map(|app| world.extremes(app).fewest_ready), [1, 1]);
    assert!(!was_detached(&world, "apart") && world.pods_on(&new, "apart").len() == 1);
    assert!(world.event(&node, "EvacuationFailed").await.contains("anti-affinity"));
}

#[tokio::test]
async fn a_free_zone_with_no_room_shows_in_the_schedulers_answer() {
    let (world, node, _other) = two_zones().await;
    world
        .deploy([App::deployment("apart", 2)
            .apart_by(ZONE)
            .container(json!({"resources": {"requests": {"cpu": "2"}}}))])
        .await;
    let (_new, small) = (world.machine_in("new", "a").await, world.machine_in("small", "c").await);
    world
        .patch(&format!("/api/v1/nodes/{}/status", small.node), json!({"status": {"allocatable": {"cpu": "1"}}}))
        .await;
    let _agent = world.agent(&node, &[]).await;
    world.request_drain(&node).await;
    world.drained(&node).await;
    world.settled("apart", 2).await;
    assert!(was_detached(&world, "apart") && world.extremes("apart").fewest_ready == 1);
}

#[tokio::test]
async fn apps_that_are_spread_over_two_zones_stay_so() {
    let (world, node, other) = two_zones().await;
    let spread = |index: usize| {
        App::deployment(&format!("app-{index}"), 2).spread_by(
            ZONE,
            if index < 6 { "DoNotSchedule" } else { "ScheduleAnyway" },
            &[],
        )
    };
    let apps: Vec<App> = (0..12).map(spread).collect();
    world.deploy(apps.clone()).await;
    let new = world.machine_in("new", "a").await;
    assert!(planned(&world, &node, "app-0").await.1.contains("would misplace"));
    let _agent = world.agent(&node, &[]).await;
    world.request_drain(&node).await;
    world.drained(&node).await;
    for app in &apps {
        world.settled(&app.name, 2).await;
        assert_eq!([&new, &other].map(|machine| world.pods_on(machine, &app.name).len()), [1, 1], "{}", app.name);
        assert_eq!(world.extremes(&app.name).fewest_ready, 1);
    }
}

#[tokio::test]
async fn a_spread_rule_that_is_not_in_the_way_costs_no_replica() {
    let (world, node, other) = two_zones().await;
    let apps = [
        App::deployment("by-host", 2).spread_by("kubernetes.io/hostname", "DoNotSchedule", &[]),
        App::deployment("by-hash", 2).spread_by(ZONE, "DoNotSchedule", &["pod-template-hash"]),
        App::deployment("pinned", 2).spread_by(ZONE, "DoNotSchedule", &[]).budget(json!({"maxUnavailable": 0})),
        App::deployment("only", 1).spread_by(ZONE, "DoNotSchedule", &[]).on([&node]),
        App::deployment("uneven", 3).spread_by(ZONE, "DoNotSchedule", &[]).on([&other]),
    ];
    world.deploy(apps.clone()).await;
    world.machine_in("new", "a").await;
    let _agent = world.agent(&node, &[]).await;
    world.request_drain(&node).await;
    world.drained(&node).await;
    for app in &apps {
        assert!(was_detached(&world, &app.name), "{}", app.name);
        assert_eq!(world.extremes(&app.name).fewest_ready, app.replicas, "{}", app.name);
    }
}

#[tokio::test]
async fn under_a_full_quota_pods_are_evicted_within_the_minimum() {
    let (world, node, _spare) = two_nodes().await;
    let requests = json!({"resources": {"requests": {"memory": "512Mi"}}});
    world.deploy([App::deployment("web", 2).container(requests).on([&node]).starts_in(seconds(1))]).await;
    world.quota("memory", "1200Mi", "1Gi").await;
    let expected = "ResourceQuota memory has no room for a second pod; 1 of 2 stay ready";
    assert_eq!(planned(&world, &node, "web").await, (json!("evict"), expected.to_owned()));
    let _agent = world.agent(&node, &[]).await;
    world.request_drain(&node).await;
    world.drained(&node).await;
    world.settled("web", 2).await;
    // The second may be detached, if the quota is read between the first one's end and its successor's creation.
    let first = world.pods_on(&node, "web").into_iter().min_by_key(|pod| pod.told_to_stop).unwrap();
    assert_eq!((first.released, world.extremes("web").fewest_ready), (None, 1));
}

#[tokio::test]
async fn a_quota_with_room_for_one_pod_is_used_in_turn() {
    let (world, node, _spare) = two_nodes().await;
    world.deploy(["a", "b", "c"].map(|name| App::deployment(name, 1).on([&node]).stops_in(seconds(1)))).await;
    world.quota("pods", "4", "3").await;
    let _agent = world.agent(&node, &[]).await;
    world.request_drain(&node).await;
    world.drained(&node).await;
    assert_eq!(["a", "b", "c"].map(|app| world.extremes(app).fewest_ready), [1; 3]);
}

#[tokio::test]
async fn a_quota_that_could_not_be_read_does_not_take_an_app_down_under_a_spot_notice() {
    let (mut world, node, _spare) = two_nodes().await;
    world.withhold("resourcequotas").await;
    world.deploy([App::deployment("web", 2).on([&node]).starts_in(seconds(1))]).await;
    world.quota("pods", "2", "2").await;
    let _agent = world.agent(&node, &[]).await;
    world.aws.account().interrupt(&node.id, 120);
    world.drained(&node).await;
    world.settled("web", 2).await;
    assert!(was_detached(&world, "web") && world.pods_on(&node, "web").iter().all(|pod| pod.evicted && pod.owned));
    assert_eq!(world.extremes("web").fewest_ready, 1);
}

#[tokio::test]
async fn plan_takes_a_quota_that_it_may_not_read_to_have_room() {
    let (mut world, node, _spare) = two_nodes().await;
    world.withhold("resourcequotas").await;
    world.deploy([App::deployment("web", 1).on([&node])]).await;
    let run = Run::of(world.command(Some(&node)).await.args(["plan", &node.node, "-o", "json"])).await;
    assert_eq!((run.code, &run.json()["pods"][0]["fate"]), (0, &json!("evacuate")), "{run:?}");
}

#[tokio::test]
async fn a_replacement_that_needs_the_old_pods_lease_gets_it_within_max_unavailable() {
    let (world, node, _spare) = two_nodes().await;
    let app = |name: &str| App::deployment(name, 1).on([&node]).needs_lease();
    world.deploy([app("may").max_surge(1), app("may-not")]).await;
    let _agent = world.agent(&node, &["--surge-timeout=4s"]).await;
    let began = Instant::now();
    world.request_drain(&node).await;
    world.emptied(&node, "may").await;
    world.settled("may", 1).await;
    assert!(first_stopped(&world, &node, "may") >= began + seconds(4) && world.pods_on(&node, "may")[0].owned);
    world.waits_for(&node, "Deployment may-not got no ready replacement in 4s, and its maxUnavailable is 0").await;
    assert_eq!(world.extremes("may-not").fewest_ready, 1);
}
