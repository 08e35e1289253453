//! One search of the account's target groups, shared by a fleet.

use sandbox::fleet::{self, Shape};

use crate::support::*;

const SHARED: &str = "/api/v1/namespaces/{ns}/configmaps/lastcall-survey";

async fn twenty_nodes_stay_within_the_limits(surveyed: bool) {
    heavy().await;
    let world = world().await;
    let departure = fleet::scale_in(&world, Shape { surveyed, ..Shape::TWENTY }).await;
    assert!(
        departure.calls <= 600 && departure.throttled <= 30,
        "{} calls, {} throttled",
        departure.calls,
        departure.throttled
    );
    assert!(!world.aws.calls("DescribeTargetHealth").iter().any(|call| call.about.contains("/other-")));
    until("every request is taken down", async || !world.get(SHARED).await["data"].to_string().contains("\"want."))
        .await;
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
        let lease = world
            .request("GET", "/apis/coordination.k8s.io/v1/namespaces/{ns}/leases/lastcall-survey", Value::Null)
            .await
            .ok()?;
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
    assert!(agents[1 - leader].lines("cannot share").is_empty());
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
    assert!(world.aws.calls("").len() < 2 * 30, "{} calls", world.aws.calls("").len());
    let most = machines.iter().map(|machine| world.plane.requests_of(&machine.node).len()).max().unwrap();
    assert!(most <= 40, "{most} requests");
}
