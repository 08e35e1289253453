//! Which pods go, in what order, and what is waited for.

use crate::support::*;

#[tokio::test]
async fn daemon_set_static_and_finished_pods_stay_and_critical_ones_go_last() {
    let (world, node) = one_node().await;
    let bound = json!({"nodeName": node.node});
    world
        .deploy([
            App::daemon_set("proxy", 1),
            App::pod("static").annotate("kubernetes.io/config.mirror", "x").pod_spec(bound),
            App::pod("finished").finishes_in(millis(300)),
            App::pod("critical").pod_spec(json!({"priorityClassName": "system-cluster-critical"})),
            App::pod("ordinary").stops_in(seconds(2)),
        ])
        .await;
    until("it has finished", async || world.pods("finished")[0].finished.is_some()).await;
    let _agent = world.agent(&node, &[]).await;
    world.scale_in(&node);
    world.completed(&node).await;

    world.emptied(&node, "critical").await;
    assert!(first_stopped(&world, &node, "critical") >= world.pods("ordinary")[0].gone.unwrap());
    for app in ["proxy", "static", "finished"] {
        assert_eq!(world.pods(app)[0].told_to_stop, None, "{app}");
    }
}

#[tokio::test]
async fn a_pod_bound_after_the_cordon_is_evicted() {
    let (world, node) = one_node().await;
    let _agent = world.agent(&node, &[]).await;
    // It keeps the drain open, however long the late pod takes to be created.
    world.deploy([immovable("first")]).await;
    world.scale_in(&node);
    until("the node is cordoned", async || world.is_cordoned(&node).await).await;
    world
        .deploy([App::pod("late")
            .pod_spec(json!({"nodeName": node.node}))
            .never_starts("ContainerCreating")
            .stops_in(seconds(3))])
        .await;
    world.request("DELETE", "/api/v1/namespaces/{ns}/pods/first", Value::Null).await.unwrap();
    let completed = world.completed(&node).await;
    assert!(world.pods("late")[0].evicted && completed >= first_stopped(&world, &node, "late") + seconds(3));
}

#[tokio::test]
async fn a_pod_that_tolerates_every_taint_is_evicted_once_and_last() {
    let (world, node) = one_node().await;
    let stubborn = App::deployment("stubborn", 1).pod_spec(json!({"tolerations": [{"operator": "Exists"}]}));
    world.deploy([stubborn, App::pod("ordinary").stops_in(seconds(2))]).await;
    let _agent = world.agent(&node, &[]).await;
    world.scale_in(&node);
    world.completed(&node).await;

    world.settled("stubborn", 1).await;
    assert_eq!(world.pods_on(&node, "stubborn").len(), 2);
    assert!(first_stopped(&world, &node, "stubborn") >= world.pods("ordinary")[0].gone.unwrap());
}

#[tokio::test]
async fn a_workload_pinned_to_the_node_does_not_prolong_the_drain_for_ever() {
    let (world, node) = one_node().await;
    world.deploy([App::replica_set("pinned", 1).pod_spec(json!({"nodeName": node.node})).stops_in(seconds(1))]).await;
    let _agent = world.agent(&node, &[]).await;
    world.scale_in(&node);
    world.completed(&node).await;
    assert!(world.pods("pinned").iter().any(|pod| pod.evicted));
}

#[tokio::test]
async fn a_budget_is_followed_step_by_step_without_a_storm_of_refusals() {
    let (world, node, _spare) = two_nodes().await;
    world
        .deploy([App::replica_set("chain", 6).on([&node]).starts_in(millis(500)).budget(json!({"maxUnavailable": 1}))])
        .await;
    let _agent = world.agent(&node, &[]).await;
    world.scale_in(&node);
    world.completed(&node).await;
    assert_eq!(world.extremes("chain").fewest_ready, 5);
    let evictions =
        world.plane.requests_of(&node.node).iter().filter(|request| *request == "create pods/eviction").count();
    assert!((6..=18).contains(&evictions), "{evictions}");
}

#[tokio::test]
async fn a_malformed_annotation_is_reported_on_its_pod_and_the_default_is_used() {
    let (world, node, _spare) = two_nodes().await;
    world.deploy([App::deployment("typo", 1).on([&node]).annotate("lastcall/surge", "flase")]).await;
    let _agent = world.agent(&node, &[]).await;
    world.scale_in(&node);
    world.completed(&node).await;
    assert_eq!(world.extremes("typo").fewest_ready, 1);
    assert_eq!(
        world.event(&node, "BadAnnotation").await,
        "lastcall/surge: \"flase\" is neither true nor false; the default is used"
    );
    assert_eq!(world.events(&node, "BadAnnotation").await[0]["involvedObject"]["kind"], "Pod");
}

async fn attached(world: &World, node: &Machine, volumes: usize) {
    until("the volumes are attached", async || {
        world.node(node).await["status"]["volumesAttached"].as_array().is_some_and(|all| all.len() == volumes)
    })
    .await;
}

#[tokio::test]
async fn a_volume_that_detaches_slowly_delays_completion_and_a_daemon_sets_does_not() {
    let (world, node) = one_node().await;
    world.volume("data", Some(seconds(6))).await;
    world.volume("logs", None).await;
    world.deploy([App::pod("database").claim("data"), App::daemon_set("shipper", 1).claim("logs")]).await;
    attached(&world, &node, 2).await;
    let _agent = world.agent(&node, &[]).await;
    world.scale_in(&node);
    assert!(world.completed(&node).await >= first_stopped(&world, &node, "database") + seconds(6));
    assert_eq!(world.events(&node, "VolumeStuck").await, [] as [Value; 0]);
}
