//! `pause` and `resume`.

use super::*;
use crate::whole_cluster::with_bindings;

async fn succeed(world: &World, arguments: &[&str]) -> String {
    let run = world.lastcall(arguments).await;
    assert_eq!(run.code, 0, "{run:?}");
    run.stdout
}

#[tokio::test]
async fn a_paused_cluster_keeps_its_hook_alive_and_changes_nothing_but_under_a_spot_notice() {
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
async fn a_pause_in_mid_drain_puts_a_pod_back_in_its_target_group() {
    let world = with_bindings().await;
    let (node, _spare) = (world.machine("a").await, world.machine("spare").await);
    world.deploy([App::deployment("web", 1).service(json!({})).on([&node])]).await;
    world
        .bind(
            "web",
            Balancer { target_type: "ip".into(), ..Balancer::new("web", BalancerKind::Network, 300) },
            millis(0),
        )
        .await;
    let address = world.pods("web")[0].address.clone().unwrap();
    let agent = world.agent(&node, &["--nlb-hold=15s"]).await;
    world.request_drain(&node).await;
    until("the pod is deregistered", async || world.balancer("web").deregistered(&address).is_some()).await;

    let paused = world.lastcall(&["pause", &node.node, "-o", "json"]).await.json();
    assert!(paused["cluster_paused_since"].is_null() && paused["paused_nodes"].to_string().contains(&node.node));
    agent.says("registered again").await;
    world.waits_for(&node, "paused on this node").await;
    assert!(world.pods_on(&node, "web")[0].is_serving() && world.is_cordoned(&node).await);

    succeed(&world, &["resume", &node.node]).await;
    world.drained(&node).await;
    assert!(world.event(&node, "Drained").await.starts_with("no app lost a replica"));
    assert!(!world.node(&node).await["metadata"]["labels"].to_string().contains("paused"));
}

#[tokio::test]
async fn a_paused_drain_with_a_deadline_goes_on_in_time_to_evacuate() {
    let (world, node, _spare) = two_nodes().await;
    world.deploy([App::deployment("web", 2).grace(1).on([&node])]).await;
    let agent = world.agent(&node, &["--drain-timeout=50s", "--surge-timeout=20s"]).await;
    succeed(&world, &["pause", &node.node]).await;
    until("the agent knows", async || agent.get("/metrics").await.1.contains("lastcall_paused{scope=\"node\"} 1"))
        .await;
    let began = Instant::now();
    world.scale_in(&node);
    world.completed(&node).await;
    assert!(world.pods_on(&node, "web").iter().all(|pod| pod.evicted && pod.released.unwrap() > began + seconds(4)));
    assert!(world.event(&node, "Paused").await.contains("on this node") && world.extremes("web").fewest_ready == 2);
    world.event(&node, "PauseIgnored").await;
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

#[tokio::test]
async fn a_pause_does_not_hold_a_termination_that_no_hook_of_ours_holds() {
    let (world, node) = one_node().await;
    world.aws.account().groups.get_mut(GROUP).unwrap().hooks[0].name = "anothers".into();
    world.deploy([App::pod("work")]).await;
    let _agent = world.agent(&node, &[]).await;
    succeed(&world, &["pause", &node.node]).await;
    world.scale_in(&node);
    world.drained(&node).await;
    assert!(world.event(&node, "PauseIgnored").await.contains("no hook holds") && world.pods("work")[0].evicted);
}
