//! Things that happen to a Deployment while it is being evacuated.

use crate::support::*;

const DEPLOYMENT: &str = "/apis/apps/v1/namespaces/{ns}/deployments/web";

/// Starts a drain whose first replacement has no room until the scenario makes some.
async fn evacuating(app: App) -> (World, Machine, Agent) {
    let (world, node) = one_node().await;
    world.deploy([app.max_surge(1)]).await;
    let agent = world.agent(&node, &[]).await;
    world.scale_in(&node);
    released(&world, "web").await;
    (world, node, agent)
}

/// The surge timeout is 5 minutes, so completion within the sandbox's patience shows that nothing sat it out.
async fn ends_cleanly(world: &World, node: &Machine, replicas: usize) {
    world.completed(node).await;
    world.settled("web", replicas).await;
    let patches = world.plane.requests_of(&node.node).iter().filter(|request| *request == "patch pods").count();
    assert!(patches <= 6 * world.pods_on(node, "web").len(), "{patches} patches");
}

#[tokio::test]
async fn the_replica_count_goes_up() {
    let (world, node, _agent) = evacuating(App::deployment("web", 2)).await;
    world.scale("web", 5).await;
    world.machine("new").await;
    ends_cleanly(&world, &node, 5).await;
    assert_eq!(world.extremes("web").fewest_ready, 2);
}

#[tokio::test]
async fn the_replica_count_goes_down() {
    let (world, node, _agent) = evacuating(App::deployment("web", 3)).await;
    world.scale("web", 1).await;
    until("the Deployment has shrunk", async || world.pods("web").iter().filter(|pod| pod.is_running()).count() <= 2)
        .await;
    world.machine("new").await;
    ends_cleanly(&world, &node, 1).await;
    assert_eq!(world.extremes("web").fewest_ready, 1);
}

#[tokio::test]
async fn the_replica_count_goes_to_zero_under_a_budget() {
    let (world, node, _agent) = evacuating(App::deployment("web", 1).budget(json!({"maxUnavailable": 0}))).await;
    world.scale("web", 0).await;
    ends_cleanly(&world, &node, 0).await;
}

#[tokio::test]
async fn a_rollout_starts() {
    let (world, node, _agent) = evacuating(App::deployment("web", 2)).await;
    let strategy = json!({"rollingUpdate": {"maxUnavailable": 0}});
    world.patch(DEPLOYMENT, json!({"spec": {"strategy": strategy, "revisionHistoryLimit": 0, "template": {"metadata": {"annotations": {"version": "2"}}}}})).await;
    world.machine("new").await;
    ends_cleanly(&world, &node, 2).await;
    assert_eq!(world.extremes("web").fewest_ready, 2);
}

#[tokio::test]
async fn the_deployment_is_deleted() {
    let (world, node, _agent) = evacuating(App::deployment("web", 2).budget(json!({"maxUnavailable": 0}))).await;
    world.request("DELETE", DEPLOYMENT, Value::Null).await.unwrap();
    ends_cleanly(&world, &node, 0).await;
}

#[tokio::test]
async fn a_sibling_is_crash_looping() {
    let (world, node, spare) = two_nodes().await;
    let hosts = json!({"maxSkew": 1, "topologyKey": "kubernetes.io/hostname", "whenUnsatisfiable": "ScheduleAnyway", "labelSelector": {"matchLabels": {"app": "web"}}});
    world
        .deploy([App::deployment("web", 4).max_surge(1).pod_spec(json!({"topologySpreadConstraints": [hosts]}))])
        .await;
    let crash = json!({"metadata": {"annotations": {"sandbox/broken": "CrashLoopBackOff"}}});
    world.patch(&format!("/api/v1/namespaces/{{ns}}/pods/{}", world.pods_on(&spare, "web")[0].name), crash).await;
    until("it has crashed", async || world.extremes("web").fewest_ready == 3).await;
    let _agent = world.agent(&node, &[]).await;
    world.scale_in(&node);
    world.completed(&node).await;
    assert!(world.pods_on(&node, "web").iter().all(|pod| pod.released.is_some()));
    assert_eq!(world.extremes("web").fewest_ready, 3);
}

#[tokio::test]
async fn the_replacement_lands_on_a_node_that_then_drains() {
    let (world, node, _agent) = evacuating(App::deployment("web", 1).starts_in(seconds(3))).await;
    let second = world.machine("second").await;
    let _second_agent = world.agent(&second, &[]).await;
    until("the replacement has landed", async || !world.pods_on(&second, "web").is_empty()).await;
    world.scale_in(&second);
    world.machine("third").await;
    world.completed(&second).await;
    ends_cleanly(&world, &node, 1).await;
    assert_eq!(world.extremes("web").fewest_ready, 1);
}

#[tokio::test]
async fn the_agent_is_killed() {
    let (world, node, mut agent) = evacuating(App::deployment("web", 2).budget(json!({"maxUnavailable": 0}))).await;
    agent.stop("KILL").await;
    world.machine("new").await;
    let _agent = world.agent(&node, &[]).await;
    ends_cleanly(&world, &node, 2).await;
    assert_eq!((world.extremes("web").fewest_ready, world.extremes("web").most_running), (2, 3));
}

#[tokio::test]
async fn the_agent_is_restarted_when_the_drain_is_older_than_the_surge_timeout() {
    let (world, node, _spare) = two_nodes().await;
    world
        .deploy([App::deployment("web", 2)
            .max_surge(1)
            .on([&node])
            .starts_in(seconds(1))
            .annotate("lastcall/wait", "32s")])
        .await;
    let flags = ["--surge-timeout=30s"];
    let mut agent = world.agent(&node, &flags).await;
    world.scale_in(&node);
    released(&world, "web").await;
    agent.stop("KILL").await;
    let _agent = world.agent(&node, &flags).await;
    ends_cleanly(&world, &node, 2).await;
    assert_eq!(world.extremes("web").fewest_ready, 2);
}
