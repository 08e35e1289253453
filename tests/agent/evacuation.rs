//! Make before break, the floor, and what happens when no replacement comes.

use crate::support::*;

fn generations(deployments: &Value) -> Vec<Value> {
    deployments["items"]
        .as_array()
        .unwrap()
        .iter()
        .map(|deployment| deployment["metadata"]["generation"].clone())
        .collect()
}

#[tokio::test]
async fn deployments_lose_no_ready_pod_under_any_budget() {
    let (world, node, _spare) = two_nodes().await;
    let apps = [
        App::deployment("single", 1),
        App::deployment("single-guarded", 1).budget(json!({"minAvailable": 1})),
        App::deployment("none-unavailable", 2).budget(json!({"maxUnavailable": 0})),
        App::deployment("all-available", 3).budget(json!({"minAvailable": "100%"})),
        App::deployment("all-here", 4).service(json!({})),
    ]
    .map(|app| app.on([&node]).starts_in(seconds(1)));
    world.deploy(apps.clone()).await;
    let before = generations(&world.get("/apis/apps/v1/namespaces/{ns}/deployments").await);
    let _agent = world.agent(&node, &[]).await;
    world.scale_in(&node);
    world.completed(&node).await;

    for app in &apps {
        world.settled(&app.name, app.replicas).await;
        let seen = world.extremes(&app.name);
        assert_eq!((seen.fewest_ready, seen.most_running), (app.replicas, app.replicas + 1), "{}", app.name);
        assert!(world.pods_on(&node, &app.name).iter().all(|pod| pod.evicted), "{}", app.name);
    }
    assert_eq!(generations(&world.get("/apis/apps/v1/namespaces/{ns}/deployments").await), before);
}

#[tokio::test]
async fn a_replacement_counts_only_after_min_ready_seconds() {
    let (world, node, spare) = two_nodes().await;
    world.deploy([App::deployment("web", 1).on([&node]).spec(json!({"minReadySeconds": 5}))]).await;
    let _agent = world.agent(&node, &[]).await;
    world.scale_in(&node);
    world.emptied(&node, "web").await;
    // Kubernetes records readiness to the second, and the sandbox sees it a moment later.
    assert!(first_stopped(&world, &node, "web") >= world.pods_on(&spare, "web")[0].first_ready.unwrap() + seconds(3));
}

#[tokio::test]
async fn pods_that_must_not_overlap_are_evicted_in_the_ordinary_way() {
    let (world, node, _spare) = two_nodes().await;
    world.volume("data", Some(seconds(0))).await;
    let apps = [
        App::deployment("recreate", 1).spec(json!({"strategy": {"type": "Recreate"}})),
        App::deployment("no-surge", 1).max_surge(0),
        App::deployment("one-writer", 1).claim("data"),
        App::deployment("opted-out", 1).annotate("lastcall/surge", "false"),
        App::deployment("by-hash", 1),
    ]
    .map(|app| app.on([&node]));
    world.deploy(apps.clone()).await;
    let pods = world.get("/api/v1/namespaces/{ns}/pods?labelSelector=app%3Dby-hash").await;
    let spec = json!({"selector": {"pod-template-hash": pods["items"][0]["metadata"]["labels"]["pod-template-hash"]}, "ports": [{"port": 80}]});
    world.create(json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": "canary"}, "spec": spec})).await;
    let _agent = world.agent(&node, &[]).await;
    world.scale_in(&node);
    world.completed(&node).await;

    for app in &apps {
        world.settled(&app.name, 1).await;
        let old = &world.pods_on(&node, &app.name)[0];
        assert!(old.evicted && old.released.is_none() && world.extremes(&app.name).most_running == 1, "{}", app.name);
    }
}

#[tokio::test]
async fn with_no_replacement_pods_are_evicted_after_the_timeout_and_the_reason_is_given() {
    let (world, node, spare) = two_nodes().await;
    let limited = format!("{}-quota", world.name);
    world.namespace(&limited).await;
    let apart = json!({"labelSelector": {"matchLabels": {"app": "apart"}}, "topologyKey": "sandbox/world"});
    let pinned = json!({"nodeSelector": {"kubernetes.io/hostname": node.node}});
    let apps = [
        App::deployment("no-room", 1).pod_spec(pinned).budget(json!({"maxUnavailable": 1})),
        App::deployment("apart", 1).pod_spec(
            json!({"affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [apart]}}}),
        ),
        App::deployment("quota", 1).namespace(&limited),
        App::deployment("image", 1).starts_in(seconds(2)),
    ];
    world.deploy(apps.map(|app| app.on([&node]))).await;
    let quota = json!({"name": "one-pod", "namespace": limited});
    world
        .create(json!({"apiVersion": "v1", "kind": "ResourceQuota", "metadata": quota, "spec": {"hard": {"pods": 1}}}))
        .await;
    until("the quota is counted", async || {
        world.get(&format!("/api/v1/namespaces/{limited}/resourcequotas/one-pod")).await["status"]["used"]["pods"]
            == "1"
    })
    .await;
    // From now on, the image of any new pod of this ReplicaSet cannot be pulled.
    let sets = world.get("/apis/apps/v1/namespaces/{ns}/replicasets?labelSelector=app%3Dimage").await;
    world.patch("/apis/apps/v1/namespaces/{ns}/deployments/image", json!({"spec": {"paused": true}})).await;
    let broken = json!({"spec": {"template": {"metadata": {"annotations": {"sandbox/broken": "ImagePullBackOff"}}}}});
    world
        .patch(
            &format!(
                "/apis/apps/v1/namespaces/{{ns}}/replicasets/{}",
                sets["items"][0]["metadata"]["name"].as_str().unwrap()
            ),
            broken,
        )
        .await;

    let _agent = world.agent(&node, &["--surge-timeout=8s"]).await;
    let began = Instant::now();
    world.scale_in(&node);
    world.completed(&node).await;

    until("each has its Event", async || world.events(&node, "EvacuationFailed").await.len() == 4).await;
    let events = world.events(&node, "EvacuationFailed").await;
    for (app, why) in [
        ("no-room", "Unschedulable"),
        ("apart", "anti-affinity"),
        ("quota", "ResourceQuota one-pod"),
        ("image", "ImagePullBackOff"),
    ] {
        let message = events
            .iter()
            .filter_map(|event| event["message"].as_str())
            .find(|text| text.starts_with(&format!("Deployment {app} ")))
            .unwrap();
        assert!(message.contains(why), "{message}");
        world.emptied(&node, app).await;
        // The other two are in their replacements' way, so nothing is waited for.
        assert!(["apart", "quota"].contains(&app) || first_stopped(&world, &node, app) >= began + seconds(8), "{app}");
    }
    assert!(world.pods_on(&node, "no-room")[0].evicted && world.pods_on(&spare, "no-room").is_empty());
}

#[tokio::test]
async fn four_nodes_drain_together_without_breaking_an_app_or_deadlocking() {
    let world = world().await;
    let nodes = world.machines(4).await;
    let apps = [
        App::stateful_set("store", 4),
        App::stateful_set("queue", 8),
        App::deployment("web", 4).max_surge(1),
        App::deployment("api", 8).max_surge(2),
    ];
    world.deploy(apps.map(|app| app.starts_in(seconds(1)))).await;
    world.machine("spare").await;
    let _agents = world.agents(&nodes, &[]).await;
    // With hooks, a node that has learned its deadline would take a place under `maxSurge` from one that has not yet.
    futures::future::join_all(nodes.iter().map(|node| world.request_drain(node))).await;
    for node in &nodes {
        world.drained(node).await;
    }

    for (app, replicas, fewest, most) in [("store", 4, 2, 4), ("queue", 8, 4, 8), ("web", 4, 4, 5), ("api", 8, 8, 10)] {
        world.settled(app, replicas).await;
        let seen = world.extremes(app);
        assert!(seen.fewest_ready >= fewest && seen.most_running <= most, "{app}: {seen:?}");
    }
}

#[tokio::test]
async fn a_pod_that_may_not_be_released_is_evicted_after_the_timeout() {
    let (mut world, node, _spare) = two_nodes().await;
    world.withhold_verb("pods", Some("patch")).await;
    world.deploy([App::deployment("web", 2).on([&node]).budget(json!({"maxUnavailable": 1}))]).await;
    let _agent = world.agent(&node, &["--surge-timeout=4s"]).await;
    let began = Instant::now();
    world.scale_in(&node);
    world.completed(&node).await;
    assert!(first_stopped(&world, &node, "web") >= began + seconds(4) && world.extremes("web").fewest_ready == 1);
}
