//! `pause` and `resume`.

use super::*;

async fn succeed(world: &World, arguments: &[&str]) -> String {
    let run = world.lastcall(arguments).await;
    assert_eq!(run.code, 0, "{run:?}");
    run.stdout
}

#[tokio::test]
async fn a_paused_cluster_keeps_its_hook_alive_and_changes_nothing_but_under_a_spot_notice() {
    early().await;
    let (world, node, _spare) = two_nodes().await;
    let spot = world.machine("spot").await;
    world.add(Balancer::application("web", 1).with(&node.id, 80));
    world.deploy([App::deployment("web", 2).on([&node]), App::pod("doomed").on([&spot])]).await;
    let mut agent = started_agent(&world, &node, &[]).await;
    let _spot_agent = world.agent(&spot, &[]).await;
    assert!(succeed(&world, &["pause"]).await.contains("The cluster is paused"));
    until("the agent knows", async || agent.get("/metrics").await.1.contains("lastcall_paused{scope=\"cluster\"} 1"))
        .await;

    // An agent that starts with the notice already there must not act before it has heard of the pause.
    agent.stop("TERM").await;
    world.scale_in(&node);
    let agent = world.agent(&node, &[]).await;
    agent.says("sent a heartbeat").await;
    world.aws.account().interrupt(&spot.id, 120);
    world.drained(&spot).await;
    assert!(world.event(&spot, "PauseIgnored").await.contains("cannot wait"));

    world.waits_for(&node, "paused in the whole cluster").await;
    assert!(succeed(&world, &["status", "-l", &world.selector()]).await.contains("The cluster has been paused for"));
    let check = world.lastcall(&["check", "--remote", "--node-name", &node.node]).await.stdout;
    assert!(check.contains("the cluster has been paused for"), "{check}");
    let untouched = world.pods("web").iter().all(|pod| pod.is_serving() && pod.released.is_none());
    assert!(untouched && world.balancer("web").is_registered(&node.id, 80) && !world.is_completed(&node));
    assert!(!world.is_cordoned(&node).await && world.node(&node).await["metadata"]["labels"][EXCLUSION].is_null());

    assert!(!succeed(&world, &["resume"]).await.contains("The cluster is paused"));
    world.completed(&node).await;
    assert_eq!(world.extremes("web").fewest_ready, 2);
}

#[tokio::test]
async fn a_node_that_is_paused_in_mid_drain_keeps_its_pod_and_its_cordon_until_it_is_resumed() {
    let (world, node) = one_node().await;
    world.deploy([App::deployment("web", 1)]).await;
    let agent = started_agent(&world, &node, &[]).await;
    world.request_drain(&node).await;
    released(&world, "web").await;

    let paused = world.lastcall(&["pause", &node.node, "-o", "json"]).await.json();
    assert!(paused["cluster_paused_since"].is_null() && paused["paused_nodes"].to_string().contains(&node.node));
    until("the agent knows", async || agent.get("/metrics").await.1.contains("lastcall_paused{scope=\"node\"} 1"))
        .await;
    let spare = world.machine("spare").await;
    until("the replacement is ready", async || world.pods_on(&spare, "web").iter().any(|pod| pod.ready)).await;
    world.waits_for(&node, "paused on this node").await;
    assert!(world.event(&node, "Paused").await.contains("on this node"));
    assert!(world.pods_on(&node, "web")[0].is_serving() && world.is_cordoned(&node).await);

    succeed(&world, &["resume", &node.node]).await;
    world.drained(&node).await;
    assert!(world.event(&node, "Drained").await.starts_with("no app lost a replica"));
    assert!(!world.node(&node).await["metadata"]["labels"].to_string().contains("paused"));
}

#[tokio::test]
async fn a_requested_drain_waits_out_a_pause_and_then_finds_what_has_come_to_the_node_meanwhile() {
    let (world, node) = one_node().await;
    let _agent = world.agent(&node, &[]).await;
    succeed(&world, &["pause", &node.node]).await;
    let run = world.lastcall(&["drain", &node.node, "--timeout=3s"]).await;
    assert!(run.stdout.contains("timed-out") && run.stdout.contains("paused on this node"), "{run:?}");

    world.add(Balancer::application("later", 1).with(&node.id, 80));
    world.deploy([App::pod("tolerating").pod_spec(json!({"tolerations": [{"operator": "Exists"}]}))]).await;
    succeed(&world, &["resume", &node.node]).await;
    world.drained(&node).await;
    assert!(world.pods("tolerating")[0].evicted && !world.balancer("later").is_registered(&node.id, 80));
}
