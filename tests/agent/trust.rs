//! One node cannot harm another: relayed notices, the IAM policy, and a host's identity.

use crate::support::*;

async fn forge(world: &World, node: &Machine, name: &str, mut notice: Value) {
    (notice["instance"], notice["issued"]) = (json!(node.id), json!(timestamp(0)));
    notice["source"] = notice.get("source").cloned().unwrap_or(json!("queue"));
    world
        .patch_node(node, json!({"metadata": {"annotations": {format!("lastcall/notice-{name}"): notice.to_string()}}}))
        .await;
}

async fn hints_are_gone(world: &World, node: &Machine) {
    until("the hints are off the Node", async || {
        !world.node(node).await["metadata"]["annotations"].to_string().contains("lastcall/notice-")
    })
    .await;
}

#[tokio::test]
async fn forged_notices_start_nothing() {
    let (world, node) = one_node().await;
    let agent = world.agent(&node, &["--on-rebalance=drain"]).await;
    let (now, hook) = (timestamp(0), json!({"group": GROUP, "name": "lastcall"}));
    let event = json!({"id": "1", "ends": null, "reboots": false, "called_off": false});
    for (index, notice) in [
        json!({"cause": "spot", "deadline": now}),
        json!({"cause": "spot", "deadline": now, "source": "imds"}),
        json!({"cause": "stopping", "deadline": now}),
        json!({"cause": "termination", "deadline": now, "hook": hook}),
        json!({"cause": "warm-pool", "hook": hook}),
        json!({"cause": "rebalance"}),
        json!({"cause": "maintenance", "deadline": now, "maintenance": event}),
        json!({"cause": "requested", "deadline": now}),
    ]
    .into_iter()
    .enumerate()
    {
        forge(&world, &node, &index.to_string(), notice).await;
    }
    // The last is refuted at once. Those that AWS is asked about get a minute, for its state to catch up.
    assert!(world.event(&node, "BadAnnotation").await.contains("AWS does not bear out"));
    until("the last is off the Node", async || {
        world.node(&node).await["metadata"]["annotations"]["lastcall/notice-7"].is_null()
    })
    .await;
    let reads = || world.aws.calls("ec2:DescribeInstances").len();
    let before = reads();
    until("AWS has been asked several times", async || reads() >= before + 3).await;
    assert!(agent.lines("DrainStarted").is_empty() && !world.is_cordoned(&node).await);
}

#[tokio::test]
async fn a_notice_that_cannot_be_checked_drains_within_budgets_and_lapses() {
    let (world, node) = one_node().await;
    world.deploy([immovable("guarded"), App::pod("free")]).await;
    let _agent = world.agent(&node, &[]).await;
    forge(&world, &node, "1", json!({"cause": "capacity-reservation", "deadline": timestamp(-5 * 60 + 20)})).await;
    world.emptied(&node, "free").await;
    world.back_in_service(&node).await;
    hints_are_gone(&world, &node).await;
    assert!(world.pods("guarded")[0].told_to_stop.is_none());
}

#[tokio::test]
async fn true_notices_outlast_a_state_that_lags() {
    let world = world().await;
    let (hooked, stopping) = (world.machine("hooked").await, world.machine("stopping").await);
    world.aws.account().add_group(GROUP, vec![Hook::new("lastcall", 300).through(Envelope::Bare)]);
    world.aws.account().instance(&hooked.id).imds_silent = true;
    world.aws.account().instance(&hooked.id).shown_state = Some("InService".into());
    let _owners = world.agents(&[hooked.clone(), stopping.clone()], &[]).await;
    let _receiver = world.agent(&world.machine("receiver").await, &["--queue-url", &world.aws.queue_url()]).await;
    world.scale_in(&hooked);
    let stop =
        event("EC2 Instance State-change Notification", json!({"instance-id": stopping.id, "state": "stopping"}));
    world.aws.account().queue.send(stop);
    let reads =
        || world.aws.calls("ec2:DescribeInstances").iter().filter(|call| call.about.contains(&stopping.id)).count();
    until("the state has been read several times", async || reads() > 8).await;
    assert!(!world.is_cordoned(&hooked).await && !world.is_cordoned(&stopping).await);

    world.aws.account().instance(&hooked.id).shown_state = None;
    world.aws.account().instance(&stopping.id).is_stopping = true;
    world.completed(&hooked).await;
    world.drained(&stopping).await;
    assert!(world.saved(&stopping).await["drain"]["deadline"].is_string());
}

/// It needs the cluster to itself.
pub async fn the_iam_policy_covers_this_cluster_and_no_other_and_a_later_group_is_named(world: World) {
    world.define("elbv2.k8s.aws", "v1beta1", "TargetGroupBinding").await;
    let (node, stranger) = (world.machine("a").await, world.launch("stranger"));
    let tagged = Balancer {
        tags: [("elbv2.k8s.aws/cluster".into(), "ours".into())].into(),
        ..Balancer::application("tagged", 1)
    };
    for balancer in [tagged, Balancer::application("hand-made", 1), Balancer::new("classic", BalancerKind::Classic, 1)]
    {
        world.add(balancer.with(&node.id, 80));
    }
    world.add(Balancer::application("another-clusters", 1).with(&stranger.id, 80));
    world.bind("web", Balancer { target_type: "ip".into(), ..Balancer::application("bound", 1) }, millis(100)).await;
    world.aws.account().add_group("theirs", vec![Hook::new("lastcall", 300)]);
    world.aws.account().instance(&stranger.id).group = Some("theirs".into());

    let policy = world.lastcall(&["iam-policy", "--cluster", "ours"]).await.json();
    let text = policy.to_string();
    assert!(["/hand-made/", "/classic", "/bound/", "Name/workers"].iter().all(|name| text.contains(name)), "{text}");
    assert!(!["tagged", "another-clusters", "theirs", "sqs:"].iter().any(|name| text.contains(name)), "{text}");
    let elsewhere = world.lastcall(&["iam-policy", "--cluster", "ours", "--partition", "aws-us-gov"]).await.stdout;
    assert!(elsewhere.contains("arn:aws-us-gov:autoscaling:"), "{elsewhere}");
    world.aws.account().policy = Some(policy);

    let agent = world.agent(&node, &["--recheck-interval=2s"]).await;
    agent.says("start-up is over").await;
    let check = async |machine: &Machine| {
        Run::of(world.command(Some(machine)).await.args(["check", "--node-name", &machine.node])).await.stdout
    };
    assert!(!check(&node).await.contains("not allowed"));
    assert!(check(&stranger).await.contains("autoscaling:CompleteLifecycleAction"));

    world.add(Balancer::application("later", 1).with(&node.id, 80));
    let denied = async || {
        agent
            .get("/metrics")
            .await
            .1
            .lines()
            .filter(|line| line.starts_with("lastcall_load_balancer_denied"))
            .collect::<String>()
    };
    until("the metric names it", async || denied().await == r#"lastcall_load_balancer_denied{name="later"} 1"#).await;
    assert!(check(&node).await.contains("later"));
    world.aws.account().balancer("later").tags.insert("kubernetes.io/cluster/ours".into(), "owned".into());
    until("the metric is clear", async || denied().await.is_empty()).await;

    world.scale_in(&node);
    world.completed(&node).await;
    assert!(world.aws.account().balancers.values().all(|balancer| !balancer.holds(&node.id)));
}

#[tokio::test]
async fn an_agent_with_the_policy_of_version_1_drains_and_check_names_what_it_lacks() {
    early().await;
    let (world, node) = one_node().await;
    world.aws.account().denied.extend(["ec2:*", "autoscaling:DescribeTrafficSources"].map(String::from));
    world.add(Balancer::application("web", 1).with(&node.id, 80));
    world.aws.account().groups.get_mut(GROUP).unwrap().attached.push("web".into());
    let run = Run::of(world.command(Some(&node)).await.arg("check")).await;
    let lacks = ["ec2:DescribeInstances", "autoscaling:DescribeTrafficSources"];
    assert!(run.code == 0 && lacks.iter().all(|action| run.stdout.contains(action)), "{run:?}");
    let _agent = world.agent(&node, &[]).await;
    world.scale_in(&node);
    world.completed(&node).await;
}

#[tokio::test]
async fn a_host_whose_identity_names_its_node_drains_and_one_that_does_not_is_told() {
    early().await;
    let world = world().await;
    let node = Machine { node: "own".into(), ..world.launch("own") };
    world.join(&node).await;
    world.deploy([App::deployment("web", 1).on([&node]).service(json!({}))]).await;
    world.machine("spare").await;
    let command = async |token: String| {
        let mut command = world.command(Some(&node)).await;
        edit_kubeconfig(&command, |config| config["users"][0]["user"]["token"] = json!(token));
        command.env("LASTCALL_NODE_NAME", "own");
        command
    };
    let is_confined =
        async |token: String| !Run::of(command(token).await.arg("check")).await.stdout.contains("does not confine");
    assert!(
        is_confined(world.plane.token_of("lastcall:node:own")).await
            && !is_confined(world.plane.token_of("admin")).await
    );

    let mut run = command(world.plane.token_of("lastcall:node:own")).await;
    run.args(["run", "--namespace", "lastcall"]);
    let agent = Agent::spawn(run, "own").ready().await;
    world.scale_in(&node);
    world.completed(&node).await;
    assert_eq!((world.extremes("web").fewest_ready, agent.lines("a call failed")), (1, Vec::new()));
}
