//! Pods that a balancer reaches on this very node.

use crate::support::*;

pub fn local(app: App) -> App {
    app.service(json!({"type": "NodePort", "externalTrafficPolicy": "Local"}))
}

pub async fn node_port(world: &World, service: &str) -> u16 {
    let service = world.get(&format!("/api/v1/namespaces/{{ns}}/services/{service}")).await;
    service["spec"]["ports"][0]["nodePort"].as_u64().unwrap().try_into().unwrap()
}

#[tokio::test]
async fn pods_that_take_traffic_here_outlive_the_delay_and_others_do_not_wait() {
    let (world, node, spare) = two_nodes().await;
    let apps = [
        local(App::deployment("local", 2).max_surge(1)),
        App::deployment("host-port", 1).on_host_port(8080),
        App::deployment("plain", 1).service(json!({"type": "NodePort"})),
    ];
    world.deploy(apps.map(|app| app.on([&node]))).await;
    let port = node_port(&world, "local").await;
    world.add(Balancer::application("web", 30).with(&node.id, port).with(&spare.id, port));
    let _agent = world.agent(&node, &[]).await;
    world.scale_in(&node);
    world.completed(&node).await;

    let drained = world.balancer("web").deregistered(&node.id).unwrap() + seconds(30);
    assert!(first_stopped(&world, &node, "plain") < drained);
    for (app, replicas) in [("local", 2), ("host-port", 1)] {
        assert!(first_stopped(&world, &node, app) >= drained, "{app}");
        assert!(
            world.pods_on(&spare, app).iter().all(|replacement| replacement.first_ready.unwrap() < drained),
            "{app}"
        );
        assert_eq!(world.extremes(app).fewest_ready, replicas);
    }
}

#[tokio::test]
async fn a_services_only_endpoint_stays_in_its_balancer_until_another_is_healthy() {
    let (world, node, spare) = two_nodes().await;
    world.deploy([local(App::deployment("web", 1)).on([&node]).starts_in(seconds(2))]).await;
    let port = node_port(&world, "web").await;
    world.add(Balancer::application("web", 1).with(&node.id, port).with(&spare.id, port));
    // A node with no pod of a Local Service fails its health check.
    world.aws.account().balancer("web").targets[1].failing = true;
    let _agent = world.agent(&node, &[]).await;
    world.scale_in(&node);
    until("the replacement is ready", async || world.pods_on(&spare, "web").iter().any(|pod| pod.ready)).await;
    let reads = || world.aws.calls("DescribeTargetHealth").len();
    let before = reads();
    until("the agent has looked at the group", async || reads() >= before + 3).await;
    assert!(world.balancer("web").is_registered(&node.id, port));
    assert_eq!(world.node(&node).await["metadata"]["labels"][EXCLUSION], Value::Null);

    world.aws.account().balancer("web").targets[1].failing = false;
    world.completed(&node).await;
    assert!(
        first_stopped(&world, &node, "web") < world.pods_on(&spare, "web")[0].first_ready.unwrap() + seconds(60),
        "it sat out the limit"
    );
}

#[tokio::test]
async fn a_withdrawn_drain_keeps_a_replacement_that_already_takes_traffic() {
    let (world, node, spare) = two_nodes().await;
    world.deploy([local(App::deployment("web", 1)).on([&node])]).await;
    let port = node_port(&world, "web").await;
    world.add(Balancer::application("web", 8).with(&node.id, port).with(&spare.id, port));
    let _agent = world.agent(&node, &[]).await;
    world.request_drain(&node).await;
    let deregistered = eventually("it is deregistered", async || world.balancer("web").deregistered(&node.id)).await;

    assert_eq!(world.lastcall(&["undrain", &node.node]).await.code, 0);
    world.settled("web", 1).await;
    assert!(
        world.pods_on(&spare, "web")[0].is_serving()
            && first_stopped(&world, &node, "web") >= deregistered + seconds(8)
    );
    assert!(world.balancer("web").is_registered(&node.id, port) && !world.is_cordoned(&node).await);
}
