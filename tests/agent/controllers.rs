//! Pods of Argo Rollouts, operators and Jobs. No such controller runs here: the scenarios play their parts.

use std::collections::BTreeSet;
use std::process::Stdio;
use std::sync::{Arc, Mutex};

use tokio::io::{AsyncBufReadExt, BufReader};

use crate::support::*;

/// A Rollout's one ReplicaSet, as Argo makes it.
async fn rollout(world: &World, node: &Machine, name: &str, strategy: Value) -> App {
    let spec = json!({"selector": {"matchLabels": {"app": format!("{name}-abc")}}, "strategy": strategy});
    world
        .create(
            json!({"apiVersion": "argoproj.io/v1alpha1", "kind": "Rollout", "metadata": {"name": name}, "spec": spec}),
        )
        .await;
    let by_hash = json!({"selector": {"matchLabels": {"rollouts-pod-template-hash": "abc"}}});
    App::replica_set(&format!("{name}-abc"), 1)
        .label("rollouts-pod-template-hash", "abc")
        .spec(by_hash)
        .on([node])
        .starts_in(seconds(1))
}

#[tokio::test]
async fn a_rollout_is_replaced_first_where_nothing_routes_by_its_hash() {
    let (world, node) = one_node().await;
    world.define("argoproj.io", "v1alpha1", "Rollout").await;
    let by_hash = json!({"selector": {"rollouts-pod-template-hash": "abc"}});
    let apps = [
        rollout(&world, &node, "plain", json!({"canary": {}})).await.service(json!({})),
        rollout(&world, &node, "routed", json!({"canary": {"trafficRouting": {"alb": {}}}})).await,
        rollout(&world, &node, "selected", json!({"canary": {}})).await.service(by_hash),
    ];
    world.deploy(apps).await;
    let plan = world.lastcall(&["plan", &node.node, "-o", "json"]).await.json();
    let why: Vec<&Value> = plan["pods"].as_array().unwrap().iter().map(|pod| &pod["why"]).collect();
    assert_eq!(
        why,
        [
            "Rollout plain replaces it first; not ready for 3s first",
            "its Rollout has trafficRouting",
            "a Service selects it by its hash"
        ]
    );

    let _agent = world.agent(&node, &[]).await;
    world.request_drain(&node).await;
    world.waits_for(&node, "no replacement yet").await;
    let pods = async || world.get("/api/v1/namespaces/{ns}/pods?labelSelector=app%3Dplain-abc").await.to_string();
    assert!(pods().await.contains("lastcall/detached-from-rollout") && !pods().await.contains("lastcall/released"));
    world.withdraw_drain(&node).await;
    world.back_in_service(&node).await;
    world.settled("plain-abc", 1).await;
    assert!(!pods().await.contains("lastcall/detached-from-rollout"));

    world.machine("spare").await;
    world.scale_in(&node);
    world.completed(&node).await;
    assert_eq!(world.extremes("plain-abc").fewest_ready, 1);
}

/// Makes pods whose controller is a ConfigMap, which stands for an operator's own kind.
async fn operator(world: &World, app: &str) -> impl Fn(usize) -> App {
    let owner = world.create(json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": app}})).await;
    let app = app.to_owned();
    move |index| App::pod(&app).named(&format!("{app}-{index}")).owned_by(&owner)
}

async fn create_all(world: &World, pods: impl IntoIterator<Item = App>) {
    let pods = Vec::from_iter(pods);
    let (name, before) = (pods[0].name.clone(), world.pods(&pods[0].name).len());
    let count = before + pods.len();
    world.apply(pods).await;
    until("they are ready", async || world.pods(&name).iter().filter(|pod| pod.first_ready.is_some()).count() == count)
        .await;
}

#[tokio::test]
async fn an_operators_pods_keep_the_minimum_for_as_long_as_it_creates_successors() {
    let (world, node) = one_node().await;
    let pod = operator(&world, "db").await;
    create_all(&world, (0..3).map(&pod)).await;
    world.machine("spare").await;
    let _agent = world.agent(&node, &[]).await;
    world.request_drain(&node).await;
    let running = || world.pods_on(&node, "db").iter().filter(|pod| pod.is_running()).count();
    for (successor, left) in [(3, 2), (4, 1)] {
        until("one more has gone", async || running() <= left).await;
        world.waits_for(&node, "ConfigMap db keeps 2 of its 3 replicas ready").await;
        assert_eq!(running(), left);
        create_all(&world, [pod(successor)]).await;
    }
    world.drained(&node).await;
}

#[tokio::test]
async fn an_owner_that_creates_no_successor_holds_a_drain_for_one_surge_timeout() {
    let (world, node) = one_node().await;
    create_all(&world, (0..3).map(operator(&world, "db").await)).await;
    let _agent = world.agent(&node, &["--surge-timeout=3s"]).await;
    let began = Instant::now();
    world.request_drain(&node).await;
    world.drained(&node).await;
    let late = world.pods("db").iter().filter(|pod| pod.told_to_stop.unwrap() >= began + seconds(3)).count();
    assert!(late >= 2 && world.events(&node, "FloorGaveWay").await.len() == 1);
}

#[tokio::test]
async fn each_pod_of_an_operator_that_waits_for_a_refused_eviction_gets_one() {
    let (world, node) = one_node().await;
    let (closed, open) = (operator(&world, "closed").await, operator(&world, "open").await);
    create_all(&world, [closed(0).budget(json!({"minAvailable": 3})), closed(1), closed(2)]).await;
    create_all(&world, [open(0).budget(json!({"minAvailable": 2})), open(1), open(2)]).await;

    let (port, certificate) = (sandbox::free_port(), world.plane.folder.join("apiserver.crt"));
    let mut command = tokio::process::Command::new("python3");
    command.arg(sandbox::tools::checkout().join("tests/sandbox/operator_webhook.py")).arg(port.to_string());
    command
        .arg(&certificate)
        .arg(world.plane.folder.join("apiserver.key"))
        .stdout(Stdio::piped())
        .stderr(Stdio::null());
    let mut webhook = command.kill_on_drop(true).spawn().unwrap();
    let (mut lines, attempts) =
        (BufReader::new(webhook.stdout.take().unwrap()).lines(), Arc::<Mutex<BTreeSet<String>>>::default());
    let sink = attempts.clone();
    world.spawn(async move {
        while let Ok(Some(name)) = lines.next_line().await {
            sink.lock().unwrap().insert(name);
        }
    });
    let bundle = k8s_openapi::ByteString(std::fs::read(certificate).unwrap());
    let rule =
        json!({"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods/eviction"]});
    let hook = json!({
        "name": "operator.sandbox.invalid",
        "clientConfig": {"url": format!("https://127.0.0.1:{port}/"), "caBundle": bundle},
        "rules": [rule],
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": world.name}},
        "sideEffects": "NoneOnDryRun",
        "admissionReviewVersions": ["v1"],
    });
    let (version, metadata) = ("admissionregistration.k8s.io/v1", json!({"name": world.name, "namespace": ""}));
    world.create(json!({"apiVersion": version, "kind": "ValidatingWebhookConfiguration", "metadata": metadata, "webhooks": [hook]})).await;
    until("the webhook answers", async || {
        let eviction = json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": "open-0"}});
        let answer = world.request("POST", "/api/v1/namespaces/{ns}/pods/open-0/eviction?dryRun=All", eviction).await;
        answer.is_err_and(|error| error.to_string().contains("the operator will move"))
    })
    .await;

    let _agent = world.agent(&node, &[]).await;
    world.request_drain(&node).await;
    until("each pod has had its attempt", async || attempts.lock().unwrap().len() == 6).await;
    world.waits_for(&node, "the operator will move this pod").await;
}

#[tokio::test]
async fn work_that_is_not_safe_to_evict_may_finish_and_volume_servers_stop_last() {
    let (world, node) = one_node().await;
    let class = json!({"name": world.name, "namespace": ""});
    world.create(json!({"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "metadata": class, "value": 1_000_000_000})).await;
    let _agent = world.agent(&node, &[]).await;
    let not_safe = |name: &str| App::pod(name).annotate("cluster-autoscaler.kubernetes.io/safe-to-evict", "false");
    let initializing = App::pod("initializing")
        .annotate("lastcall/wait", "1d")
        .initializes()
        .starts_in(seconds(8))
        .finishes_in(seconds(1));
    world.deploy([not_safe("server"), App::pod("mount").pod_spec(json!({"priorityClassName": world.name}))]).await;
    world.apply([initializing]).await;
    world.deploy([not_safe("job").finishes_in(seconds(8))]).await;
    world.request_drain(&node).await;
    world.drained(&node).await;

    world.emptied(&node, "mount").await;
    for app in ["job", "initializing"] {
        let pod = &world.pods(app)[0];
        assert!(pod.told_to_stop.is_none() && pod.finished.unwrap() <= first_stopped(&world, &node, "mount"), "{app}");
    }
    assert!(world.pods("server")[0].evicted);
}
