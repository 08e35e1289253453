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
async fn the_agent_is_killed() {
    let (world, node, mut agent) = evacuating(App::deployment("web", 2).budget(json!({"maxUnavailable": 0}))).await;
    agent.stop("KILL").await;
    world.machine("new").await;
    let _agent = world.agent(&node, &[]).await;
    ends_cleanly(&world, &node, 2).await;
    assert_eq!((world.extremes("web").fewest_ready, world.extremes("web").most_running), (2, 3));
}
