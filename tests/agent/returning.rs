//! Advice, and coming back when the reason for a drain is gone.

use crate::support::*;

pub fn in_imds(world: &World, node: &Machine, path: &str, body: Value) {
    world.aws.account().instance(&node.id).metadata.insert(path.into(), body.to_string());
}

fn schedule(world: &World, node: &Machine, state: &str, start: &str) {
    let start = start.parse::<jiff::Timestamp>().unwrap().strftime("%-d %b %Y %H:%M:%S GMT").to_string();
    in_imds(
        world,
        node,
        "events/maintenance/scheduled",
        json!([{"Code": "system-reboot", "State": state, "EventId": "instance-event-0a", "NotBefore": start}]),
    );
}

#[tokio::test]
async fn withdrawing_a_request_undoes_the_cordon_the_label_the_targets_and_released_pods() {
    let (world, node) = one_node().await;
    world.add(Balancer::application("ports", 60).with(&node.id, 30080).with(&node.id, 30443));
    world.add(Balancer::new("classic", BalancerKind::Classic, 0).with(&node.id, 80));
    world.deploy([App::deployment("web", 2).budget(json!({"maxUnavailable": 0}))]).await;
    let _agent = world.agent(&node, &[]).await;
    for _ in 0..2 {
        world.request_drain(&node).await;
        world.waits_for(&node, "no replacement yet").await;
        until("it has left", async || {
            ["ports", "classic"].iter().all(|name| world.balancer(name).deregistered(&node.id).is_some())
        })
        .await;

        world.withdraw_drain(&node).await;
        world.back_in_service(&node).await;
        world.settled("web", 2).await;
        for (name, port) in [("ports", 30080), ("ports", 30443), ("classic", 80)] {
            assert!(world.balancer(name).is_registered(&node.id, port), "{name} {port}");
        }
    }
    assert_eq!(world.extremes("web").fewest_ready, 2);
    assert!(!world.balancer("ports").is_registered(&node.id, 80));
}

#[tokio::test]
async fn an_administrators_cordon_and_label_stay() {
    let (world, node) = one_node().await;
    world.deploy([App::pod("slow").stops_in(seconds(20))]).await;
    world.patch_node(&node, json!({"metadata": {"labels": {EXCLUSION: ""}}, "spec": {"unschedulable": true}})).await;
    let agent = world.agent(&node, &[]).await;
    world.request_drain(&node).await;
    world.waits_for(&node, "stopping").await;
    world.withdraw_drain(&node).await;
    world.waits_for(&node, "Watching").await;
    polled(&world, &node).await;
    assert!(world.is_cordoned(&node).await);
    assert_eq!(world.node(&node).await["metadata"]["labels"][EXCLUSION], "");
    assert_eq!(agent.lines("DrainStarted").len(), 1, "its own eviction was taken for another drainer's");
}

#[tokio::test]
async fn a_termination_cannot_be_withdrawn() {
    let (world, node) = one_node().await;
    world.deploy([immovable("guarded")]).await;
    let _agent = world.agent(&node, &[]).await;
    world.request_drain(&node).await;
    world.scale_in(&node);
    world.waits_for(&node, "termination").await;
    let run = world.lastcall(&["undrain", &node.node]).await;
    assert!(run.code == 1 && run.stdout.contains("cannot be withdrawn"), "{run:?}");

    world.patch_node(&node, json!({"spec": {"unschedulable": null}})).await;
    until("it is cordoned again", async || world.is_cordoned(&node).await).await;
}

#[tokio::test]
async fn maintenance_drains_only_within_its_lead_and_comes_back_when_cancelled() {
    let (world, node) = one_node().await;
    schedule(&world, &node, "active", &timestamp(14 * 86400));
    let agent = world.agent(&node, &[]).await;
    agent.says("maintenance notice from IMDS").await;
    polled(&world, &node).await;
    assert!(!world.is_cordoned(&node).await);

    let start = timestamp(890);
    schedule(&world, &node, "active", &start);
    world.drained(&node).await;

    schedule(&world, &node, "canceled", &start);
    world.back_in_service(&node).await;
}

#[tokio::test]
async fn a_completed_event_drains_nothing() {
    let (world, node) = one_node().await;
    schedule(&world, &node, "completed", &timestamp(60));
    let agent = world.agent(&node, &[]).await;
    polled(&world, &node).await;
    assert!(agent.lines("DrainStarted").is_empty());
}

#[tokio::test]
async fn a_health_event_that_is_closed_calls_off_its_drain_whatever_the_order_of_delivery() {
    let (world, node) = one_node().await;
    let agent = world.agent(&node, &["--queue-url", &world.aws.queue_url()]).await;
    let detail = json!({"service": "EC2", "eventTypeCategory": "scheduledChange", "eventArn": "arn:aws:health:::event/1",
        "startTime": timestamp(600), "affectedEntities": [{"entityValue": node.id}]});
    let opened = event("AWS Health Event", detail.clone());
    world.aws.account().queue.send(&opened);
    world.drained(&node).await;

    let mut closed = event("AWS Health Event", detail);
    closed["detail"]["statusCode"] = json!("closed");
    world.aws.account().queue.send(closed);
    world.back_in_service(&node).await;
    world.aws.account().queue.send(opened);
    queue_is_empty(&world).await;
    polled(&world, &node).await;
    assert_eq!(agent.lines("DrainStarted").len(), 1);
}

#[tokio::test]
async fn the_node_comes_back_after_its_reboot_although_imds_still_lists_it() {
    let (world, node) = one_node().await;
    let (began, start) = (Instant::now(), timestamp(8));
    schedule(&world, &node, "active", &start);
    let mut agent = world.agent(&node, &[]).await;
    world.drained(&node).await;
    agent.stop("KILL").await;
    until("the event has begun", async || began.elapsed() > seconds(8)).await;
    world
        .patch(&format!("/api/v1/nodes/{}/status", node.node), json!({"status": {"nodeInfo": {"bootID": "second"}}}))
        .await;

    for _ in 0..2 {
        let agent = world.agent(&node, &[]).await;
        world.back_in_service(&node).await;
        polled(&world, &node).await;
        assert!(
            agent.lines("cordoned the node\"").iter().all(|line| line["message"] == "uncordoned the node"),
            "{:?}",
            agent.log()
        );
    }
}

#[tokio::test]
async fn rebalance_advice_follows_the_setting() {
    let world = world().await;
    let machines = world.machines(3).await;
    let mut agents = Vec::new();
    for (machine, action) in machines.iter().zip(["ignore", "cordon", "drain"]) {
        world.deploy([App::pod(action).on([machine])]).await;
        in_imds(&world, machine, "events/recommendations/rebalance", json!({"noticeTime": timestamp(0)}));
        agents.push(world.agent(machine, &["--on-rebalance", action]).await);
    }
    assert!(world.event(&machines[0], "NoticeReceived").await.starts_with("rebalance"));
    world.waits_for(&machines[1], "Cordoned").await;
    world.emptied(&machines[2], "drain").await;
    assert!(!world.is_cordoned(&machines[0]).await && world.is_cordoned(&machines[1]).await);
    assert!(world.pods("ignore")[0].is_serving() && world.pods("cordon")[0].is_serving());
}

#[tokio::test]
async fn an_instance_back_from_the_warm_pool_returns_to_service_and_can_leave_again() {
    let (world, node) = one_node().await;
    world.add(Balancer::application("web", 1).with(&node.id, 30080));
    let _agent = world.agent(&node, &[]).await;
    for _ in 0..2 {
        world.aws.account().move_to_warm_pool(&node.id);
        world.completed(&node).await;
        assert!(!world.balancer("web").holds(&node.id));
        world.aws.account().return_to_service(&node.id, false);
        world.back_in_service(&node).await;
        assert!(world.balancer("web").is_registered(&node.id, 30080));
    }
}

#[tokio::test]
async fn an_instance_started_again_after_a_spot_stop_returns_to_service() {
    let (world, node) = one_node().await;
    world.add(Balancer::application("web", 1).with(&node.id, 30080));
    let mut agent = world.agent(&node, &[]).await;
    world.aws.account().interrupt(&node.id, 120);
    world.drained(&node).await;
    agent.stop("KILL").await;
    world.aws.account().return_to_service(&node.id, true);

    let _agent = world.agent(&node, &[]).await;
    world.back_in_service(&node).await;
    assert!(world.balancer("web").is_registered(&node.id, 30080));
}

#[tokio::test]
async fn an_exclusion_label_of_false_is_true_for_as_long_as_the_drain_lasts() {
    let (world, node) = one_node().await;
    world.patch_node(&node, json!({"metadata": {"labels": {EXCLUSION: "false"}}})).await;
    let _agent = world.agent(&node, &[]).await;
    world.request_drain(&node).await;
    world.drained(&node).await;
    assert_eq!(world.node(&node).await["metadata"]["labels"][EXCLUSION], "true");
    world.withdraw_drain(&node).await;
    world.waits_for(&node, "Watching").await;
    assert_eq!(world.node(&node).await["metadata"]["labels"][EXCLUSION], "false");
}

#[tokio::test]
async fn undrain_leaves_alone_a_drain_for_maintenance_under_a_long_lead() {
    let (world, node) = one_node().await;
    schedule(&world, &node, "active", &timestamp(90 * 60));
    let agent = world.agent(&node, &["--maintenance-lead", "2h"]).await;
    world.drained(&node).await;
    let run = world.lastcall(&["undrain", &node.node]).await;
    assert!(run.code == 1 && run.stdout.contains("maintenance notice is still in force"), "{run:?}");
    assert_eq!(agent.lines("cordoned the node").len(), 1);
}

#[tokio::test]
async fn undrain_leaves_alone_an_instance_that_outlives_its_stop() {
    let (world, node) = one_node().await;
    let agent = world.agent(&node, &["--queue-url", &world.aws.queue_url()]).await;
    let mut stop =
        event("EC2 Instance State-change Notification", json!({"instance-id": node.id, "state": "stopping"}));
    stop["time"] = json!(timestamp(-6 * 60));
    world.aws.account().queue.send(stop);
    world.drained(&node).await;
    let run = world.lastcall(&["undrain", &node.node, "--timeout", "20s"]).await;
    assert!(run.code == 1 && run.stdout.contains("stopping notice is still in force"), "{run:?}");
    assert_eq!(agent.lines("cordoned the node").len(), 1);
}
