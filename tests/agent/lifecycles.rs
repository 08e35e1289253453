//! The less travelled parts of Auto Scaling's lifecycle, and scheduled events that take nothing away.

use crate::support::*;

#[tokio::test]
async fn an_instance_whose_root_volume_is_replaced_comes_back_into_service() {
    let (world, node) = one_node().await;
    world.aws.account().add_group(GROUP, vec![Hook::new("lastcall", 300).through(Envelope::EventBridge)]);
    world.add(Balancer::application("web", 1).with(&node.id, 80));
    let _owner = world.agent(&node, &[]).await;
    let _receiver = world.agent(&world.machine("receiver").await, &["--queue-url", &world.aws.queue_url()]).await;
    world.aws.account().replace_root_volume(&node.id);
    world.completed(&node).await;
    assert!(world.is_cordoned(&node).await && !world.balancer("web").holds(&node.id));

    world.aws.account().return_to_service(&node.id, false);
    world.back_in_service(&node).await;
    assert!(world.balancer("web").is_registered(&node.id, 80));
    world.scale_in(&node);
    world.completed(&node).await;
}

#[tokio::test]
async fn a_group_that_retains_gets_abandon_and_no_pod_is_forced() {
    let world = world().await;
    let (stuck, empty) = (world.machine("stuck").await, world.machine("empty").await);
    world.aws.account().groups.get_mut(GROUP).unwrap().retains = true;
    world.add(Balancer::application("slow", 600).with(&empty.id, 80));
    world.deploy([immovable("guarded").on([&stuck]).grace(1)]).await;
    let _agents = world.agents(&[stuck.clone(), empty.clone()], &["--drain-timeout=12s"]).await;
    world.scale_in(&stuck);
    world.scale_in(&empty);
    for (machine, state) in [(&stuck, "Terminating:Retained"), (&empty, "Terminating:Proceed")] {
        world.completed(machine).await;
        until(state, async || world.aws.account().instance(&machine.id).state == state).await;
    }
    assert!(world.pods("guarded")[0].told_to_stop.is_none());
    assert!(world.event(&stuck, "HookCompleted").await.contains("ABANDON"));
}

#[tokio::test]
async fn a_warm_instance_whose_state_lags_has_its_hook_completed() {
    let (world, node) = one_node().await;
    let _agent = world.agent(&node, &[]).await;
    world.aws.account().move_to_warm_pool(&node.id);
    world.completed(&node).await;
    until("it is warm", async || world.aws.account().instance(&node.id).state == "Warmed:Running").await;
    world.aws.account().instance(&node.id).shown_state = Some("Warmed:Running".into());
    let reads = || world.aws.calls("DescribeAutoScalingInstances").len();
    let before = reads();
    world.aws.account().terminate_warm(&node.id);
    until("the stale state has been read", async || reads() > before).await;
    world.aws.account().instance(&node.id).shown_state = None;
    world.completed(&node).await;
}

#[tokio::test]
async fn a_traffic_source_counts_as_attached_and_one_of_another_kind_is_named() {
    early().await;
    let (world, node) = one_node().await;
    world.add(Balancer::application("web", 16).with(&node.id, 80));
    {
        let mut account = world.aws.account();
        let group = account.groups.get_mut(GROUP).unwrap();
        (group.hooks, group.attached, group.uses_traffic_sources) = (Vec::new(), vec!["web".into()], true);
        group.lattice_groups.push("arn:aws:vpc-lattice:eu-west-1:111122223333:targetgroup/tg-0a".into());
    }
    let check = Run::of(world.command(Some(&node)).await.arg("check")).await.stdout;
    assert!(check.contains("vpc-lattice"), "{check}");
    world.deploy([immovable("guarded").grace(2)]).await;
    let _agent = world.agent(&node, &[]).await;
    let began = Instant::now();
    world.scale_in(&node);
    world.emptied(&node, "guarded").await;
    assert!(first_stopped(&world, &node, "guarded") >= began + seconds(8));
}

#[tokio::test]
async fn only_maintenance_that_stops_the_instance_overrides_a_budget() {
    let world = world().await;
    let machines = world.machines(4).await;
    let [network, power, unsaid, from_health] = &machines[..] else { unreachable!() };
    world
        .deploy(
            machines
                .iter()
                .enumerate()
                .map(|(index, machine)| immovable(&format!("guarded-{index}")).on([machine]).grace(1)),
        )
        .await;
    for (machine, description) in
        [(network, "Network maintenance"), (power, "Power maintenance"), (unsaid, "Scheduled maintenance")]
    {
        let event = json!([{"Code": "system-maintenance", "State": "active", "EventId": "1", "Description": description, "NotBefore": timestamp(0)}]);
        world
            .aws
            .account()
            .instance(&machine.id)
            .metadata
            .insert("events/maintenance/scheduled".into(), event.to_string());
    }
    let health = |code: &str| {
        let arn = format!("arn:aws:ec2:eu-west-1:111122223333:instance/{}", from_health.id);
        let detail = json!({"service": "EC2", "eventTypeCategory": "scheduledChange", "eventTypeCode": code, "startTime": timestamp(0), "affectedEntities": [{"entityValue": arn}]});
        world.aws.account().queue.send(event("AWS Health Event", detail));
    };
    health("AWS_EC2_PLANNED_LIFECYCLE_EVENT");
    let receiver = world.agent(from_health, &["--queue-url", &world.aws.queue_url()]).await;
    receiver.says("starts no drain").await;
    health("AWS_EC2_INSTANCE_NETWORK_MAINTENANCE_SCHEDULED");
    let _agents = world.agents(&machines[..3], &[]).await;
    tokio::join!(world.emptied(power, "guarded-1"), world.emptied(unsaid, "guarded-2"));
    tokio::join!(world.event(network, "Blocked"), world.waits_for(from_health, "guarded-3"));
    assert!(["guarded-0", "guarded-3"].iter().all(|app| world.pods(app)[0].told_to_stop.is_none()));

    health("AWS_EC2_INSTANCE_RETIREMENT_SCHEDULED");
    world.emptied(from_health, "guarded-3").await;
}
