//! Pods that are themselves the targets of a load balancer.

use crate::support::*;

/// Without the start-up checks' tries, which name an instance that does not exist.
fn changes(world: &World, action: &str) -> Vec<sandbox::aws::Call> {
    world.aws.calls(action).into_iter().filter(|call| !call.about.contains("i-00000000000000000")).collect()
}

/// Checks from the records that `least` healthy targets were serving at every moment since `from`.
fn assert_keeps_targets(world: &World, app: &str, least: usize, from: Instant) {
    let (balancer, pods) = (world.balancer(app), world.pods(app));
    let spans = balancer.targets.iter().map(|target| {
        let pod = pods.iter().find(|pod| pod.address.as_ref() == Some(&target.id)).unwrap();
        (target.registered + balancer.warm_up, target.deregistered.into_iter().chain(pod.told_to_stop).min())
    });
    let spans: Vec<(Instant, Option<Instant>)> = spans.collect();
    for moment in spans.iter().filter_map(|(_, end)| *end).filter(|end| *end > from) {
        let serving =
            spans.iter().filter(|(start, end)| *start <= moment && end.is_none_or(|end| end > moment)).count();
        assert!(serving >= least, "{app} had {serving} targets {:?} in", moment - from);
    }
}

#[tokio::test]
async fn pods_that_are_targets_keep_their_healthy_count_and_stop_only_once_out_of_traffic() {
    early().await;
    let world = world().await;
    let node = world.machine("a").await;
    let gate = json!({"readinessGates": [{"conditionType": "target-health.elbv2.k8s.aws/web"}]});
    let pre_stop = json!({"lifecycle": {"preStop": {"sleep": {"seconds": 20}}}});
    let apps = [
        App::deployment("plain", 4).max_surge(1),
        App::deployment("gated", 1).pod_spec(gate.clone()),
        App::deployment("sleeping", 1).container(pre_stop.clone()),
        App::deployment("both", 1).pod_spec(gate).container(pre_stop),
        App::deployment("many", 10).max_surge(10),
        App::stateful_set("store", 2).budget(json!({"maxUnavailable": 1})),
        App::deployment("network", 1),
        App::deployment("auto-mode", 1),
        App::deployment("stock-hook", 1)
            .container(json!({"lifecycle": {"preStop": {"exec": {"command": ["/wait-shutdown"]}}}})),
    ]
    .map(|app| app.service(json!({})));
    for app in &apps {
        let kind = if app.name == "network" { BalancerKind::Network } else { BalancerKind::Application };
        let api = if app.name == "auto-mode" { "eks.amazonaws.com/v1" } else { "elbv2.k8s.aws/v1beta1" };
        world
            .bind_in(
                api,
                &app.name,
                Balancer { target_type: "ip".into(), warm_up: seconds(6), ..Balancer::new(&app.name, kind, 30) },
                seconds(1),
            )
            .await;
    }
    world.deploy(apps.clone()).await;
    until("all are healthy", async || apps.iter().all(|app| world.balancer(&app.name).healthy().len() == app.replicas))
        .await;
    world.machine("spare").await;
    let agent = world.agent(&node, &["--nlb-hold=20s"]).await;
    agent.says("start-up is over").await;
    let began = Instant::now();
    world.scale_in(&node);
    until("one is deregistered", async || world.balancer("gated").targets[0].deregistered.is_some()).await;
    // As the controller does for a closed readiness gate, only more often.
    let (aws, again) = (world.aws.clone(), world.balancer("gated").targets[0].id.clone());
    world.spawn(async move {
        for _ in 0..3 {
            sleep(seconds(4)).await;
            aws.account().balancer("gated").register(&again, 80);
        }
    });
    let completed = world.completed(&node).await;

    for app in &apps {
        assert_keeps_targets(&world, &app.name, if app.name == "store" { 1 } else { app.replicas }, began);
    }
    assert_eq!(changes(&world, "RegisterTargets").len(), 0, "a pod was taken out and put back");
    for (app, lead) in [
        ("plain", 15),
        ("gated", 15),
        ("many", 15),
        ("store", 15),
        ("auto-mode", 15),
        ("stock-hook", 15),
        ("network", 20),
    ] {
        for pod in world.pods_on(&node, app) {
            let balancer = world.balancer(app);
            let before_stop = balancer.targets.iter().filter(|target| {
                Some(&target.id) == pod.address.as_ref() && target.registered < pod.told_to_stop.unwrap()
            });
            let served =
                before_stop.filter(|target| target.deregistered.unwrap() > target.registered + balancer.warm_up);
            let out = served.map(|target| target.deregistered.unwrap()).max().unwrap();
            assert!(pod.evicted && pod.told_to_stop.unwrap() >= out + seconds(lead), "{}", pod.name);
        }
    }
    let deregistrations = |app: &str| {
        changes(&world, "DeregisterTargets").iter().filter(|call| call.about.contains(&format!("/{app}/"))).count()
    };
    assert!(
        deregistrations("sleeping") + deregistrations("both") == 0 && deregistrations("many") < 10,
        "{}",
        deregistrations("many")
    );
    let calls = Vec::from_iter(world.aws.calls("elasticloadbalancing").into_iter().filter(|call| call.at >= began));
    assert!(
        calls.iter().all(|call| call.error != Some("ThrottlingException"))
            && (calls.len() as f64) < 40.0 + 5.0 * (completed - began).as_secs_f64()
    );
    world.unbind().await;
}

#[tokio::test]
async fn a_withdrawn_drain_registers_its_pod_targets_again() {
    let (world, node) = one_node().await;
    world.bind("store", Balancer { target_type: "ip".into(), ..Balancer::application("store", 0) }, millis(100)).await;
    world.deploy([App::stateful_set("store", 2).service(json!({}))]).await;
    until("both are healthy", async || world.balancer("store").healthy().len() == 2).await;
    let _agent = world.agent(&node, &[]).await;
    world.request_drain(&node).await;
    until("one is deregistered", async || world.balancer("store").healthy().len() == 1).await;
    world.withdraw_drain(&node).await;
    world.back_in_service(&node).await;
    world.settled("store", 2).await;
    assert_eq!((world.balancer("store").healthy().len(), world.extremes("store").fewest_ready), (2, 2));
    world.unbind().await;
}

#[tokio::test]
async fn a_target_group_in_which_no_other_pod_can_be_healthy_holds_no_drain() {
    let (world, node, spare) = two_nodes().await;
    let leader = json!({"selector": {"statefulset.kubernetes.io/pod-name": "leader-0"}});
    let store = App::stateful_set("leader", 2).budget(json!({"maxUnavailable": 1})).on([&node]);
    world.apply([store.service(leader), App::deployment("redirects", 1).service(json!({})).on([&node])]).await;
    until("all are ready", async || world.pods("").iter().filter(|pod| pod.ready).count() == 3).await;
    for app in ["leader", "redirects"] {
        let group = Balancer { target_type: "ip".into(), ..Balancer::application(app, 0) };
        let spec = json!({"targetType": "ip", "targetGroupARN": group.arn(), "serviceRef": {"name": app, "port": 80}});
        world.add(group);
        world.create(json!({"apiVersion": "elbv2.k8s.aws/v1beta1", "kind": "TargetGroupBinding", "metadata": {"name": app}, "spec": spec})).await;
    }
    let register = |pod: &sandbox::PodRecord| {
        let mut account = world.aws.account();
        let group = account.balancer(&pod.app);
        group.register(pod.address.as_ref().unwrap(), group.port);
        group.targets.iter_mut().for_each(|target| target.failing = pod.app == "redirects");
    };
    world.pods("").iter().filter(|pod| pod.name != "leader-1").for_each(register);
    let _agent = world.agent(&node, &[]).await;
    world.request_drain(&node).await;
    let replacement = async || world.pods_on(&spare, "redirects").into_iter().find(|pod| pod.ready);
    register(&eventually("the replacement is ready", replacement).await);
    world.drained(&node).await;
    assert_eq!(changes(&world, "DeregisterTargets").len(), 1, "the leader had no other pod to leave its group to");
    world.unbind().await;
}
