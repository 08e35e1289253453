//! One queue, shared by a fleet.

use sandbox::fleet;

use crate::support::*;

/// A fleet whose notices come only from the queue, where a message dies after three receives.
async fn queue_only(count: usize) -> (World, Vec<Machine>) {
    let world = world().await;
    let machines = world.machines(count).await;
    let mut account = world.aws.account();
    account.add_group(GROUP, vec![Hook::new("lastcall", 30).through(Envelope::Bare)]);
    account.queue.redrive_limit = Some(3);
    machines.iter().for_each(|machine| account.instance(&machine.id).imds_silent = true);
    drop(account);
    (world, machines)
}

async fn receiver(world: &World, machine: &Machine) -> Agent {
    world.agent(machine, &["--queue-url", &world.aws.queue_url()]).await
}

fn send(world: &World, message: impl ToString) {
    world.aws.account().queue.send(message);
}

#[tokio::test]
async fn each_of_twelve_agents_hears_its_notice_behind_two_hundred_strangers() {
    heavy().await;
    let world = world().await;
    world.aws.account().queue.redrive_limit = Some(3);
    fleet::relay(&world, 12, 200, 12).await;
    let queue = &world.aws.account().queue;
    assert_eq!((queue.deleted.len(), queue.dead_letters.len()), (212, 0));
    assert!(queue.deleted.iter().all(|message| message.receives == 1));
}

#[tokio::test]
async fn every_kind_of_notice_is_passed_to_an_owner_that_does_not_read_the_queue() {
    let (world, machines) = queue_only(8).await;
    let _owners = world.agents(&machines[1..], &["--on-rebalance=drain"]).await;
    let _receiver = receiver(&world, &machines[0]).await;
    let about = |index: usize| json!({"instance-id": machines[index].id, "state": "stopping", "instance-termination-time": timestamp(120)});
    let entities = [6, 7].map(|index| json!({"entityValue": machines[index].id}));
    let health = json!({"service": "EC2", "eventTypeCategory": "scheduledChange", "startTime": timestamp(600), "affectedEntities": entities});

    world.scale_in(&machines[1]);
    world.aws.account().instance(&machines[5].id).is_stopping = true;
    send(&world, Envelope::EventBridgeThenSns.wrap(&spot_warning(&machines[2])));
    send(&world, event("EC2 Capacity Reservation Instance Interruption Warning", about(3)));
    send(&world, event("EC2 Instance Rebalance Recommendation", about(4)));
    send(&world, event("EC2 Instance State-change Notification", about(5)));
    send(&world, Envelope::EventBridgeThenSns.wrap(&event("AWS Health Event", health)));

    let causes = ["termination", "spot", "capacity-reservation", "rebalance", "stopping", "maintenance", "maintenance"];
    for (machine, cause) in machines[1..].iter().zip(causes) {
        world.drained(machine).await;
        assert_eq!(world.saved(machine).await["drain"]["causes"], json!([cause]));
    }
    world.completed(&machines[1]).await;
    queue_is_empty(&world).await;
    assert!(!world.is_cordoned(&machines[0]).await);
}

#[tokio::test]
async fn notices_relayed_to_one_node_at_once_all_reach_it_though_its_agent_is_down() {
    let (world, machines) = queue_only(4).await;
    world.agent(&machines[0], &[]).await;
    let (_one, _two, _three) =
        tokio::join!(receiver(&world, &machines[1]), receiver(&world, &machines[2]), receiver(&world, &machines[3]));
    for age in 0..25 {
        let mut warning = spot_warning(&machines[0]);
        warning["time"] = json!(timestamp(-age));
        send(&world, warning);
    }
    queue_is_empty(&world).await;

    let _owner = world.agent(&machines[0], &[]).await;
    world.drained(&machines[0]).await;
    assert_eq!(world.saved(&machines[0]).await["notices"].as_object().unwrap().len(), 25);
}

#[tokio::test]
async fn a_receiver_that_loses_kubernetes_hands_its_message_back_and_receives_no_more_until_that_is_over() {
    let (world, machines) = queue_only(2).await;
    let _owner = world.agent(&machines[0], &[]).await;
    world.waits_for(&machines[0], "Watching").await;
    let receiver = receiver(&world, &machines[1]).await;
    world.set_api_reachable(false);
    send(&world, spot_warning(&machines[0]));
    receiver.says("leaving the queue to the other agents").await;
    until("the message is back", async || world.aws.account().queue.has_visible()).await;
    sleep(seconds(3)).await;
    assert!(world.aws.account().queue.has_visible());

    world.set_api_reachable(true);
    world.drained(&machines[0]).await;
    queue_is_empty(&world).await;
    assert!(world.aws.account().queue.dead_letters.is_empty());
}

#[tokio::test]
async fn a_receiver_that_dies_between_passing_on_and_deleting_causes_no_second_drain() {
    let (world, machines) = queue_only(2).await;
    let _owner = world.agent(&machines[0], &[]).await;
    let mut first = receiver(&world, &machines[1]).await;
    world.aws.account().denied.push("sqs:DeleteMessage".into());
    send(&world, spot_warning(&machines[0]));
    world.drained(&machines[0]).await;
    first.stop("KILL").await;
    world.aws.account().denied.clear();

    let _second = receiver(&world, &machines[1]).await;
    queue_is_empty(&world).await;
    assert_eq!(world.saved(&machines[0]).await["notices"].as_object().unwrap().len(), 1);
    assert_eq!(world.events(&machines[0], "DrainStarted").await.len(), 1);
}

#[tokio::test]
async fn instances_with_no_agent_are_released_only_if_they_are_ours_and_not_alive() {
    early().await;
    let (world, machines) = queue_only(3).await;
    let [with_agent, dead, agentless] = &machines[..] else { unreachable!() };
    let (never_joined, of_empty_group, stranger) =
        (world.launch("never"), world.launch("tagged"), world.launch("stranger"));
    let failed = json!({"type": "Ready", "status": "Unknown", "lastTransitionTime": timestamp(-3600)});
    world.patch(&format!("/api/v1/nodes/{}/status", dead.node), json!({"status": {"conditions": [failed]}})).await;
    for (group, cluster, machine) in
        [(GROUP, "ours", with_agent), ("empty", "ours", &of_empty_group), ("theirs", "theirs", &stranger)]
    {
        let mut account = world.aws.account();
        account.add_group(group, vec![Hook::new("lastcall", 30).through(Envelope::Bare)]);
        account.groups.get_mut(group).unwrap().tags.insert(format!("kubernetes.io/cluster/{cluster}"), "owned".into());
        account.instance(&machine.id).group = Some(group.into());
    }
    let leaving = [dead, agentless, &never_joined, &of_empty_group, &stranger];
    world.add(leaving.iter().fold(Balancer::application("web", 1), |balancer, machine| balancer.with(&machine.id, 80)));
    let _receiver = receiver(&world, with_agent).await;
    leaving.iter().for_each(|machine| world.scale_in(machine));

    for machine in [dead, &never_joined, &of_empty_group] {
        assert!(
            world.completed(machine).await >= world.balancer("web").deregistered(&machine.id).unwrap() + seconds(1)
        );
    }
    queue_is_empty(&world).await;
    assert!(world.event(agentless, "NoAgent").await.contains("its hook is not completed"));
    for machine in [agentless, &stranger] {
        assert!(
            !world.is_completed(machine) && world.balancer("web").is_registered(&machine.id, 80),
            "{}",
            machine.node
        );
    }
}

#[tokio::test]
async fn an_instance_that_joins_twenty_seconds_after_its_notice_is_drained() {
    let (world, machines) = queue_only(1).await;
    let late = world.launch("late");
    world.aws.account().instance(&late.id).imds_silent = true;
    let first = receiver(&world, &machines[0]).await;
    world.scale_in(&late);
    sleep(seconds(20)).await;
    world.join(&late).await;
    world.deploy([App::pod("work").on([&late])]).await;
    let _owner = world.agent(&late, &[]).await;

    world.completed(&late).await;
    assert!(world.pods_on(&late, "work")[0].evicted && first.lines("no working Node").is_empty());
}

#[tokio::test]
async fn a_notice_from_before_the_instances_latest_start_is_stale() {
    let (world, machines) = queue_only(1).await;
    let node = &machines[0];
    world.aws.account().return_to_service(&node.id, true);
    let agent = receiver(&world, node).await;
    let mut stopping =
        event("EC2 Instance State-change Notification", json!({"instance-id": node.id, "state": "stopping"}));
    stopping["time"] = json!(timestamp(-60));
    send(&world, stopping);
    queue_is_empty(&world).await;
    until("the notice is off the Node", async || {
        !world.node(node).await["metadata"]["annotations"].to_string().contains("lastcall/notice-")
    })
    .await;
    assert!(agent.lines("DrainStarted").is_empty());
}

#[tokio::test]
async fn a_warm_pool_message_is_stale_once_the_instance_is_back_in_service() {
    let (world, machines) = queue_only(1).await;
    let node = &machines[0];
    let agent = receiver(&world, node).await;
    let mut old = world.aws.account().hook_message(&node.id, "lastcall");
    (old["Destination"], old["Time"]) = (json!("WarmPool"), json!(timestamp(-600)));
    send(&world, old);
    queue_is_empty(&world).await;
    until("the return is recorded", async || world.saved(node).await["leftWarmPool"].is_string()).await;
    assert!(agent.lines("DrainStarted").is_empty());

    world.aws.account().move_to_warm_pool(&node.id);
    world.completed(node).await;
}
