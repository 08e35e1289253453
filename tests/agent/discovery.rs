//! One search of the account's target groups, shared by a fleet.

use sandbox::fleet::{self, Departure, Shape};

use crate::support::*;

const LEASE: &str = "/apis/coordination.k8s.io/v1/namespaces/{ns}/leases/lastcall-load-balancers";

/// The benchmark has twenty nodes and 200 candidates, with and without an earlier discovery.
#[tokio::test]
async fn nodes_that_drain_together_share_one_pass() {
    heavy().await;
    let world = world().await;
    let shape = Shape { nodes: 8, leaving: 8, candidates: 60, others: 30, used: 12, ..Shape::TWENTY };
    let Departure { calls, throttled, .. } = fleet::scale_in(&world, shape).await;
    // Each on its own, they would make over 500.
    assert!(calls <= 250 && throttled <= 10, "{calls} calls, {throttled} throttled");
    assert!(!world.aws.calls("DescribeTargetHealth").iter().any(|call| call.about.contains("/other-")));
    let asking = format!("/api/v1/nodes?labelSelector=lastcall/load-balancer-request,{}", world.selector());
    until("every request is taken down", async || world.get(&asking).await["items"] == json!([])).await;
}

#[tokio::test]
async fn at_the_quota_of_groups_the_known_ones_come_first_and_a_new_one_is_still_found() {
    early().await;
    let (world, node) = one_node().await;
    fleet::make_groups(
        &world,
        std::slice::from_ref(&node),
        Shape { candidates: 60, others: 2939, used: 3, ..Shape::TWENTY },
    );
    let agent = world.agent(&node, &[]).await;
    agent.says("start-up is over").await;
    world.add(Balancer::application("zz-new", 1).with(&node.id, 80));
    let before = world.aws.calls("DescribeTargetHealth").len();
    world.scale_in(&node);
    world.completed(&node).await;

    let first: Vec<String> =
        world.aws.calls("DescribeTargetHealth")[before..before + 8].iter().map(|call| call.about.clone()).collect();
    for known in ["candidate-0019", "candidate-0039", "candidate-0059"] {
        assert!(first.contains(&world.balancer(known).arn()), "{known} is not among {first:?}");
    }
    assert!(world.aws.account().balancers.values().all(|balancer| !balancer.holds(&node.id)));
}

#[tokio::test]
async fn another_agent_takes_over_from_a_leader_that_dies() {
    let world = world().await;
    let machines = world.machines(2).await;
    fleet::make_groups(&world, &machines, Shape { candidates: 100, others: 0, used: 6, ..Shape::TWENTY });
    let mut agents = world.agents(&machines, &[]).await;
    machines.iter().for_each(|machine| world.scale_in(machine));
    let leader = eventually("one of them has read a third of the groups", async || {
        let lease = world.request("GET", LEASE, Value::Null).await.ok()?;
        let holder = lease["spec"]["holderIdentity"].as_str()?.to_owned();
        machines
            .iter()
            .position(|machine| holder.starts_with(&machine.id))
            .filter(|_| world.aws.calls("DescribeTargetHealth").len() > 35)
    })
    .await;
    agents[leader].stop("KILL").await;

    let survivor = &machines[1 - leader];
    world.completed(survivor).await;
    assert!(world.aws.account().balancers.values().all(|balancer| !balancer.holds(&survivor.id)));
    agents[1 - leader].says("making the fleet's").await;
}

#[tokio::test]
async fn a_leader_whose_node_goes_hands_over_to_a_later_one() {
    let world = world().await;
    let machines = world.machines(2).await;
    fleet::make_groups(&world, &machines, Shape { candidates: 60, others: 0, used: 6, ..Shape::TWENTY });
    let mut agents = world.agents(&machines, &[]).await;
    world.scale_in(&machines[0]);
    until("the first is half way", async || world.aws.calls("DescribeTargetHealth").len() > 40).await;
    let noticed = Instant::now();
    world.scale_in(&machines[1]);
    world.completed(&machines[0]).await;
    agents[0].stop("KILL").await;

    world.completed(&machines[1]).await;
    let calls = world.aws.calls("DescribeTargetHealth");
    for balancer in world.aws.account().balancers.values() {
        assert!(
            calls.iter().any(|call| call.at > noticed && call.error.is_none() && call.about == balancer.arn()),
            "{}",
            balancer.name
        );
    }
}

#[tokio::test]
async fn an_agent_that_may_not_share_searches_alone() {
    for resource in ["configmaps", "leases"] {
        let (mut world, node) = one_node().await;
        world.withhold(resource).await;
        world.add(Balancer::application("web", 1).with(&node.id, 80));
        let _agent = world.agent(&node, &[]).await;
        world.scale_in(&node);
        world.completed(&node).await;
        assert!(!world.balancer("web").holds(&node.id), "{resource}");
    }
}

#[tokio::test]
async fn discovery_backs_off_while_another_tool_uses_up_the_limit() {
    let (world, node) = one_node().await;
    fleet::make_groups(
        &world,
        std::slice::from_ref(&node),
        Shape { candidates: 30, others: 0, used: 3, ..Shape::TWENTY },
    );
    let agent = world.agent(&node, &[]).await;
    agent.says("start-up is over").await;
    let reads = || world.aws.calls("DescribeTarget").len();
    let (before, began) = (reads(), Instant::now());
    world.aws.account().exhaust_limits(seconds(10));
    world.scale_in(&node);
    until("the limit is free again", async || began.elapsed() > seconds(10)).await;
    // At its ordinary pace it would have made 70 calls.
    assert!(reads() - before <= 35, "{} calls", reads() - before);
    world.completed(&node).await;
}

#[tokio::test]
async fn a_fleet_that_starts_together_makes_one_round_of_aws_calls() {
    heavy().await;
    let world = world().await;
    let machines = world.machines(12).await;
    fleet::make_groups(&world, &machines, Shape { candidates: 60, others: 0, used: 6, ..Shape::TWENTY });
    for agent in &world.agents(&machines, &[]).await {
        agent.says("start-up is over").await;
    }
    // Each on its own, they would make over 900. A slow start may see a second round, and each looks for a launch hook.
    // The groups that are not found are those of other scenarios' TargetGroupBindings.
    let calls = world.aws.calls("").iter().filter(|call| call.error != Some("TargetGroupNotFound")).count();
    assert!(calls < 250, "{calls} calls");
    let used = world.aws.account().balancers.values().find(|group| group.holds(&machines[0].id)).unwrap().arn();
    let tries = world.aws.calls("DeregisterTargets").iter().filter(|call| call.about.contains(&used)).count();
    assert!((1..=4).contains(&tries), "the right to deregister from one group was tried {tries} times");
    let most = machines.iter().map(|machine| world.plane.requests_of(&machine.node).len()).max().unwrap();
    assert!(most <= 50, "{most} requests");
}

#[tokio::test]
async fn many_nodes_are_deregistered_in_batches_though_one_of_their_instances_has_gone() {
    heavy().await;
    let world = world().await;
    let machines = world.machines(12).await;
    world.add(machines.iter().fold(Balancer::application("web", 2), |web, machine| web.with(&machine.id, 80)));
    let _agents = world.agents(&machines, &[]).await;
    fleet::surveyed(&world).await;
    let (gone, staying, leaving) = (&machines[0], &machines[1], &machines[2..]);
    world.aws.account().instances.remove(&gone.id);
    futures::future::join_all(leaving.iter().chain([gone]).map(|machine| world.request_drain(machine))).await;
    for machine in leaving {
        world.drained(machine).await;
        assert!(!world.balancer("web").holds(&machine.id));
    }
    assert!(world.balancer("web").is_registered(&staying.id, 80));
    assert!(world.aws.calls("DeregisterTargets").iter().any(|call| call.about.matches("i-").count() > 1));
}

#[tokio::test]
async fn an_agent_without_load_balancer_rights_gives_up_the_lease_and_is_served_by_another() {
    let world = world().await;
    let machines = world.machines(2).await;
    world.add(machines.iter().fold(Balancer::application("web", 1), |web, machine| web.with(&machine.id, 80)));
    // The healthy node stays to confirm for the other.
    world.add(Balancer::application("slow", 20).with(&machines[1].id, 80));
    world.aws.account().denied_to.push(("control-plane".into(), "elasticloadbalancing:".into()));
    let mut command = world.command(Some(&machines[0])).await;
    command.arg("run").env("AWS_ACCESS_KEY_ID", "control-plane");
    let denied = Agent::spawn(command, &machines[0].node).ready().await;
    world.scale_in(&machines[0]);
    denied.says("since they fail here").await;

    let _healthy = world.agent(&machines[1], &[]).await;
    world.scale_in(&machines[1]);
    for machine in &machines {
        world.completed(machine).await;
        assert!(!world.balancer("web").holds(&machine.id));
    }
}

#[tokio::test]
async fn a_lease_from_a_fast_clock_lapses_and_one_that_is_renewed_in_vain_is_passed_by() {
    early().await;
    for is_renewed in [false, true] {
        let (world, node) = one_node().await;
        world.add(Balancer::application("web", 1).with(&node.id, 80));
        let agent = world.agent(&node, &[]).await;
        agent.says("start-up is over").await;
        let hold = async || {
            let tomorrow = timestamp(86_400).replace('Z', "000Z");
            world.patch(LEASE, json!({"spec": {"holderIdentity": "i-0a", "renewTime": tomorrow}})).await;
        };
        hold().await;
        world.scale_in(&node);
        until("the hook is completed", async || {
            if is_renewed {
                hold().await;
                sleep(millis(500)).await;
            }
            world.is_completed(&node)
        })
        .await;
        assert!(!world.balancer("web").holds(&node.id));
        assert_eq!(world.get(LEASE).await["spec"]["holderIdentity"] == "i-0a", is_renewed);
    }
}

#[tokio::test]
async fn the_pods_of_many_nodes_leave_their_target_groups_within_the_accounts_limits() {
    heavy().await;
    let world = world().await;
    let machines = world.machines(12).await;
    // Two nodes share each app. With all twelve, each move would have its controller register the others' pods again.
    let apps = Vec::from_iter((0..12).map(|index| format!("app-{index}")));
    let on_two = |(index, app): (usize, &String)| {
        App::deployment(app, 2).service(json!({})).on([&machines[index], &machines[(index + 1) % 12]])
    };
    world.deploy(apps.iter().enumerate().map(on_two)).await;
    for app in &apps {
        world.bind(app, Balancer { target_type: "ip".into(), ..Balancer::application(app, 1) }, millis(100)).await;
    }
    world.machine("spare").await;
    let agents = world.agents(&machines, &[]).await;
    for agent in &agents {
        agent.says("start-up is over").await;
    }
    machines.iter().for_each(|machine| world.scale_in(machine));
    for machine in &machines {
        world.completed(machine).await;
    }
    assert!(!world.aws.calls("DeregisterTargets").is_empty());
    let throttled = world.aws.calls("").iter().filter(|call| call.error == Some("ThrottlingException")).count();
    assert!(throttled <= 10, "{throttled} throttled");
    world.unbind().await;
}
