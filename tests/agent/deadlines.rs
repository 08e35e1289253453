//! Budgets hold until the deadline, and the deadline survives everything.

use crate::support::*;

#[tokio::test]
async fn blocked_pods_are_deleted_with_their_grace_before_a_spot_deadline() {
    let (world, node) = one_node().await;
    world.add(Balancer::application("web", 2).with(&node.id, 80));
    let twice = App::pod("twice").budget(json!({"minAvailable": 0})).budget(json!({"minAvailable": 0}));
    world
        .deploy([immovable("closed").grace(6), twice.grace(6), immovable("endless").grace(3600), App::pod("free")])
        .await;
    let _agent = world.agent(&node, &[]).await;
    let deadline = world.aws.account().interrupt(&node.id, 30);

    let free = world.emptied(&node, "free").await;
    world.emptied(&node, "").await;
    for app in ["closed", "twice"] {
        let (pod, stopped) = (&world.pods(app)[0], first_stopped(&world, &node, app));
        assert_eq!((pod.grace, pod.evicted), (Some(6), false), "{app}");
        assert!(stopped >= deadline - seconds(11) - millis(50) && stopped + seconds(6) < deadline, "{app}");
        assert!(free < stopped && world.balancer("web").deregistered(&node.id).unwrap() < stopped);
    }
    // Its grace is longer than the notice, and reserves only half of it.
    assert!(first_stopped(&world, &node, "endless") >= deadline - seconds(20) - millis(50));
    until("each deletion has an Event", async || world.events(&node, "ForcedDeletion").await.len() == 3).await;
}

#[tokio::test]
async fn a_restart_keeps_the_deadline_although_no_source_repeats_the_notice() {
    let (world, node) = one_node().await;
    world.deploy([immovable("closed").grace(2)]).await;
    let mut agent = world.agent(&node, &[]).await;
    let deadline = world.aws.account().interrupt(&node.id, 20);
    until("it is cordoned", async || world.is_cordoned(&node).await).await;
    agent.stop("KILL").await;
    world.aws.account().instance(&node.id).imds_silent = true;

    let _agent = world.agent(&node, &[]).await;
    assert!(world.emptied(&node, "closed").await < deadline);
    assert!(first_stopped(&world, &node, "closed") >= deadline - seconds(7) - millis(50));
}

#[tokio::test]
async fn an_agent_killed_at_each_stage_carries_on_one_drain() {
    let (world, node, _spare) = two_nodes().await;
    world.add(Balancer::application("web", 6).with(&node.id, 30080));
    world
        .deploy([
            App::deployment("web", 2).on([&node]).starts_in(seconds(1)),
            App::pod("slow").on([&node]).stops_in(seconds(3)),
        ])
        .await;
    let mut agent = world.agent(&node, &[]).await;
    world.scale_in(&node);

    let stages: [&dyn Fn(&Agent) -> bool; 6] = [
        &|agent| !agent.lines("DrainStarted").is_empty(),
        &|_| world.pods("slow")[0].told_to_stop.is_some(),
        &|_| world.balancer("web").deregistered(&node.id).is_some(),
        &|_| world.pods_on(&node, "web").iter().any(|pod| pod.gone.is_some()),
        &|_| world.pods_on(&node, "").iter().all(|pod| pod.gone.is_some()),
        &|_| !world.balancer("web").holds(&node.id),
    ];
    let mut starts = std::collections::BTreeSet::new();
    for (index, is_reached) in stages.iter().enumerate() {
        until(&format!("stage {index} is reached"), async || is_reached(&agent)).await;
        agent.stop("KILL").await;
        starts.extend(world.saved(&node).await["drain"]["started"].as_str().map(str::to_owned));
        agent = world.start_agent(&node, &[]).await;
    }

    assert!(world.completed(&node).await >= world.balancer("web").deregistered(&node.id).unwrap() + seconds(6));
    assert_eq!(starts.len(), 1, "{starts:?}");
    assert_eq!(world.extremes("web").fewest_ready, 2);
    world.settled("web", 2).await;
    assert_eq!(world.aws.calls("CompleteLifecycleAction").iter().filter(|call| call.error.is_none()).count(), 1);
}

#[tokio::test]
async fn a_pod_that_asks_to_finish_is_replaced_first_and_is_deleted_as_a_disruption() {
    let (world, node, _spare) = two_nodes().await;
    world.deploy([App::deployment("worker", 1).on([&node]).annotate("lastcall/wait", "true").grace(2)]).await;
    let _agent = world.agent(&node, &[]).await;
    let deadline = world.aws.account().interrupt(&node.id, 22);
    world.emptied(&node, "worker").await;
    let pod = &world.pods_on(&node, "worker")[0];
    assert!(pod.disrupted && !pod.evicted && pod.told_to_stop.unwrap() >= deadline - seconds(8));
    assert_eq!(world.extremes("worker").fewest_ready, 1);
}

#[tokio::test]
async fn a_grace_period_is_cut_so_that_its_volume_detaches_in_time() {
    let (world, node) = one_node().await;
    let slow = |name: &str| App::pod(name).claim(name).grace(3600).stops_in(seconds(3600));
    for name in ["early", "late"] {
        world.volume(name, Some(seconds(1))).await;
    }
    world.deploy([slow("early"), slow("late"), App::pod("no-volume").grace(3600)]).await;
    world.request("DELETE", "/api/v1/namespaces/{ns}/pods/early", Value::Null).await.unwrap();
    let _agent = world.agent(&node, &[]).await;
    world.aws.account().interrupt(&node.id, 80);
    let grace = async |app: &str| eventually("it is told to stop", async || world.pods(app)[0].grace).await;
    let (late, no_volume) = (grace("late").await, grace("no-volume").await);
    assert!(late <= 45 && no_volume == 3600, "{late}, {no_volume}");

    // A nearer deadline spares the wait for the moment at which a stopping pod's grace is ended.
    world.aws.account().interrupt(&node.id, 16);
    world.emptied(&node, "").await;
}

#[tokio::test]
async fn a_node_that_has_long_not_been_ready_does_not_wait_out_a_grace_period() {
    let (world, node) = one_node().await;
    world.deploy([App::pod("orphan").grace(3600).never_stops()]).await;
    let not_ready = json!({"type": "Ready", "status": "Unknown", "lastTransitionTime": timestamp(-600)});
    world.patch(&format!("/api/v1/nodes/{}/status", node.node), json!({"status": {"conditions": [not_ready]}})).await;
    let _agent = world.agent(&node, &[]).await;
    world.scale_in(&node);
    world.completed(&node).await;
    assert!(world.event(&node, "PodStuck").await.contains("not been ready"));
}
