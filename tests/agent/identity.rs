//! An agent drains only its own instance's Node.

use crate::support::*;

#[tokio::test]
async fn a_node_that_names_another_instance_is_left_alone() {
    let (world, theirs) = one_node().await;
    let ours = Machine { node: theirs.node.clone(), ..world.launch("b") };
    world.deploy([App::pod("work")]).await;
    let before = world.node(&theirs).await;
    let agent = world.start_agent(&ours, &["--node-name", &theirs.node]).await;
    world.scale_in(&ours);

    assert!(agent.says("Blocked").await["message"].as_str().unwrap().contains(&theirs.id));
    assert_eq!(world.node(&theirs).await["metadata"]["labels"], before["metadata"]["labels"]);
    assert!(!world.is_cordoned(&theirs).await && world.pods("work")[0].is_serving() && !world.is_completed(&ours));
    assert_eq!(agent.get("/readyz").await.0, 503);
}

#[tokio::test]
async fn the_drain_of_an_earlier_instance_of_the_same_name_is_undone_and_not_resumed() {
    let world = world().await;
    let (earlier, later) = (world.launch("a"), world.launch("a"));
    // With no provider id, the Node outlives its instance.
    let labels = json!({"sandbox/world": world.name});
    world.create(json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": earlier.node, "namespace": "", "labels": labels}})).await;
    let mut agent = world.agent(&earlier, &["--node-name", &earlier.node]).await;
    world.request_drain(&earlier).await;
    world.scale_in(&earlier);
    world.completed(&earlier).await;
    agent.stop("KILL").await;
    world.deploy([App::pod("work").pod_spec(json!({"nodeName": later.node}))]).await;

    let agent = world.agent(&later, &["--node-name", &later.node]).await;
    world.back_in_service(&later).await;
    assert!(agent.lines("DrainStarted").is_empty() && world.pods("work")[0].is_serving());
    assert_eq!(world.node(&later).await["metadata"]["labels"]["lastcall/instance-id"], later.id);
}

#[tokio::test]
async fn a_node_with_an_unusual_name_is_found_by_its_provider_id() {
    let world = world().await;
    let node = Machine { node: format!("{}-unusual", world.name), ..world.launch("a") };
    world.join(&node).await;
    let _agent = world.agent(&node, &[]).await;
    world.scale_in(&node);
    world.completed(&node).await;
    assert!(world.is_cordoned(&node).await);
}

#[tokio::test]
async fn a_host_whose_kubelet_never_joined_leaves_its_balancers_and_is_released() {
    early().await;
    let mut world = world().await;
    world.withhold("nothing").await;
    let host = world.launch("a");
    world.add(Balancer::application("web", 1).with(&host.id, 80));
    let _agent = world.start_agent(&host, &[]).await;
    world.scale_in(&host);
    world.completed(&host).await;
    assert!(!world.balancer("web").holds(&host.id));
}
