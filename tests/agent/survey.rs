//! One search of the account's target groups, shared by a fleet.

use sandbox::fleet::{self, Shape};

use crate::support::*;

const LEASE: &str = "/apis/coordination.k8s.io/v1/namespaces/{ns}/leases/lastcall-load-balancers";

async fn twenty_nodes_stay_within_the_limits(surveyed: bool) {
    heavy().await;
    let world = world().await;
    let departure = fleet::scale_in(&world, Shape { surveyed, ..Shape::TWENTY }).await;
    assert!(
        departure.calls <= 500 && departure.throttled <= 10,
        "{} calls, {} throttled",
        departure.calls,
        departure.throttled
    );
    assert!(!world.aws.calls("DescribeTargetHealth").iter().any(|call| call.about.contains("/other-")));
    let asking = format!("/api/v1/nodes?labelSelector=lastcall/load-balancer-request,{}", world.selector());
    until("every request is taken down", async || world.get(&asking).await["items"] == json!([])).await;
}

#[tokio::test]
async fn twenty_nodes_share_one_pass_with_no_earlier_survey() {
    twenty_nodes_stay_within_the_limits(false).await;
}

#[tokio::test]
async fn twenty_nodes_share_one_pass_after_an_earlier_survey() {
    twenty_nodes_stay_within_the_limits(true).await;
}

#[tokio::test]
async fn at_the_quota_of_groups_the_known_ones_come_first_and_a_new_one_is_still_found() {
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
async fn another_agent_takes_over_from_a_surveyor_that_dies() {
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
async fn a_surveyor_whose_node_goes_hands_over_to_a_later_one() {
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
async fn an_agent_that_may_not_share_surveys_alone() {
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
async fn the_survey_backs_off_while_another_tool_uses_up_the_limit() {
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
    let machines = world.machines(30).await;
    fleet::make_groups(&world, &machines, Shape { candidates: 10, others: 0, used: 6, ..Shape::TWENTY });
    for agent in &world.agents(&machines, &[]).await {
        agent.says("start-up is over").await;
    }
    // A round has about 25 calls, and a slow start may see a second.
    assert!(world.aws.calls("").len() < 4 * 30, "{} calls", world.aws.calls("").len());
    let most = machines.iter().map(|machine| world.plane.requests_of(&machine.node).len()).max().unwrap();
    assert!(most <= 50, "{most} requests");
}

#[tokio::test]
async fn a_crowd_is_deregistered_in_batches_though_one_of_its_instances_has_gone() {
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
async fn the_pods_of_a_crowd_leave_their_target_groups_within_the_accounts_limits() {
    let world = alone().await;
    world.define("elbv2.k8s.aws", "v1beta1", "TargetGroupBinding").await;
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
}

/// `.ci/released` builds the binary.
#[tokio::test]
#[ignore = "needs RELEASED_BINARY"]
async fn agents_of_the_last_release_drain_beside_new_ones() {
    let mut world = alone().await;
    let machines = world.machines(7).await;
    fleet::make_groups(&world, &machines, Shape { candidates: 30, others: 0, used: 3, ..Shape::TWENTY });
    let _new = world.agents(&machines[..3], &[]).await;
    world.binary = std::env::var("RELEASED_BINARY").unwrap().into();
    let _old = world.agents(&machines[3..], &[]).await;
    machines[..6].iter().for_each(|machine| world.scale_in(machine));
    for machine in &machines[..6] {
        let completed = world.completed(machine).await;
        for group in ["candidate-0009", "candidate-0019", "candidate-0029"].map(|name| world.balancer(name)) {
            assert!(completed >= group.deregistered(&machine.id).unwrap() + group.delay);
            assert!(group.is_registered(&machines[6].id, 30080));
        }
    }
}
