//! The gate is never in the way, and leaves nothing behind.

use super::*;

const LONGEST_HOLD_WITHOUT_AGENT: std::time::Duration = seconds(20);

async fn gate_finding(world: &World, node: &Machine) -> Value {
    let check = world.lastcall(&["check", "--remote", "--node-name", &node.node, "-o", "json"]).await.json();
    check["findings"].as_array().unwrap().iter().find(|finding| finding["check"] == "Gate").unwrap()["level"].clone()
}

async fn reviews(world: &World) -> usize {
    let metrics = world.kubectl(&["get", "--raw=/metrics"]).await.stdout;
    let counts = metrics.lines().filter(|line| line.starts_with("apiserver_admission_webhook_request_total"));
    counts.map(|line| line.rsplit(' ').next().unwrap().parse::<usize>().unwrap()).sum()
}

pub async fn an_eviction_passes_where_there_is_nothing_to_add_or_nobody_to_add_it(cluster: &Cluster) {
    let nothing_to_add = async {
        let apps = ["descheduled", "rehearsed"].map(|name| App::deployment(name, 1));
        let others = [App::daemon_set("logs", 1), App::pod("bare")];
        let (world, node, _agent) = cluster.node_with([apps, others].concat(), &[]).await;
        assert_eq!(world.evict(&pod_of(&world, "descheduled")).await, Evicted::Yes);
        cordon(&world, &node, true).await;
        let rehearsed = pod_of(&world, "rehearsed");
        assert_eq!(world.evict_with(&rehearsed, json!({"dryRun": ["All"]})).await, Evicted::Yes);
        for app in ["logs", "bare"] {
            assert_eq!(world.evict(&pod_of(&world, app)).await, Evicted::Yes, "{app}");
        }
        world.waits_for(&node, "left to the other drainer").await;
        assert!(world.pods("rehearsed")[0].released.is_none());
        assert_eq!(world.evict(&rehearsed).await, Evicted::HeldByGate);
    };
    let does_not_assist = async {
        let (world, node, _agent) = cluster.node_with([App::deployment("web", 1)], &["--assist=false"]).await;
        cordon(&world, &node, true).await;
        assert_eq!(world.evict(&pod_of(&world, "web")).await, Evicted::Yes);
    };
    let has_no_working_agent = async |is_replaced_by_dry_run: bool| {
        let (world, node, mut agent) = cluster.node_with([App::deployment("web", 2)], &[]).await;
        agent.stop("KILL").await;
        let _dry_run = if is_replaced_by_dry_run { Some(world.agent(&node, &["--dry-run"]).await) } else { None };
        cordon(&world, &node, true).await;
        let (pods, began) = (world.pods("web"), Instant::now());
        assert_eq!(world.evict(&pods[0].name).await, Evicted::HeldByGate);
        assert!(world.evict_with_retries(&pods[0].name).await - began < LONGEST_HOLD_WITHOUT_AGENT);
        assert_eq!(world.evict(&pods[1].name).await, Evicted::Yes, "the next pod waited again");
    };
    tokio::join!(nothing_to_add, does_not_assist, has_no_working_agent(false), has_no_working_agent(true));

    let own = App::deployment("own", 1).namespace("lastcall").label("app.kubernetes.io/name", "lastcall-gate");
    let (world, node, _agent) = cluster.node_with([own.clone()], &[]).await;
    cordon(&world, &node, true).await;
    let (pod, began) = (format!("lastcall/{}", pod_of(&world, "own")), Instant::now());
    let held = world.evict_with_retries(&pod).await - began;
    assert!(held >= seconds(15) && held < seconds(60), "with no room, its own pod was held for {held:?}");
    world.request("DELETE", "/apis/apps/v1/namespaces/lastcall/deployments/own", Value::Null).await.unwrap();
}

#[tokio::test]
async fn a_gate_that_is_broken_holds_nothing_and_check_says_so() {
    let mut cluster = Cluster::start().await;
    let apps = ["forbidden", "hanging", "untrusted", "down", "spot"].map(|name| App::deployment(name, 1));
    let (world, node, mut agent) = cluster.node_with(apps, &[]).await;
    cordon(&world, &node, true).await;
    assert_eq!(gate_finding(&world, &node).await, "ok");

    // Its requests cannot be written, so no agent would ever hear of them.
    let rules = json!({"rules": [{"apiGroups": [""], "resources": ["nodes", "pods"], "verbs": ["get"]}]});
    world.patch("/apis/rbac.authorization.k8s.io/v1/clusterroles/lastcall-gate", rules).await;
    cluster.gate.says("cannot register the gate").await;
    world.evict_with_retries(&pod_of(&world, "forbidden")).await;
    cluster.gate.says("cannot record the request").await;
    world.waits_for(&node, "left to the other drainer").await;

    // With that role it cannot mend this either.
    let trusted = world.get(WEBHOOK).await["webhooks"].clone();
    let mut untrusted = trusted.clone();
    untrusted[0]["clientConfig"]["caBundle"] = Value::Null;
    world.patch(WEBHOOK, json!({"webhooks": untrusted})).await;
    until("the gate is not trusted", async || !world.reaches_gate().await).await;
    assert_eq!(world.evict(&pod_of(&world, "untrusted")).await, Evicted::Yes);
    assert_eq!(gate_finding(&world, &node).await, "failed");
    world.patch(WEBHOOK, json!({"webhooks": trusted})).await;
    until("the gate is trusted", async || world.reaches_gate().await).await;

    sandbox::tools::signal(cluster.gate.id(), "STOP");
    assert_eq!(world.evict(&pod_of(&world, "hanging")).await, Evicted::Yes);
    cluster.gate.stop("KILL").await;
    assert_eq!(world.evict(&pod_of(&world, "down")).await, Evicted::Yes);

    // As on a systemd host, with an identity that the webhook configuration does not know.
    agent.stop("TERM").await;
    let mut world = world;
    world.withhold("nothing").await;
    world.machine("new").await;
    let (_agent, before) = (world.agent(&node, &[]).await, reviews(&world).await);
    world.aws.account().interrupt(&node.id, 120);
    world.drained(&node).await;
    assert!(world.pods_on(&node, "spot")[0].evicted && before > 0);
    assert_eq!(reviews(&world).await, before, "an agent's eviction went to the gate");
}

#[tokio::test]
async fn nothing_leaks_when_the_gate_or_the_agent_is_killed_or_the_drainer_is_interrupted() {
    let mut cluster = Cluster::start().await;
    let apps = [App::deployment("web", 2), App::stateful_set("store", 1).budget(json!({"minAvailable": 1}))];
    let (world, node, mut agent) = cluster.node_with(apps, &[]).await;
    let interrupted = world.kubectl(&["drain", &node.node, "--timeout=6s"]).await;
    assert_ne!(interrupted.code, 0);
    released(&world, "web").await;
    agent.stop("KILL").await;
    cluster.gate.stop("KILL").await;
    world.kubectl(&["uncordon", &node.node]).await;
    let mut agent = world.agent(&node, &[]).await;
    world.back_in_service(&node).await;
    world.settled("web", 2).await;
    has_no_requests(&world).await;
    assert_eq!(world.extremes("web").fewest_ready, 2);

    // What was asked for before both were killed is still carried out.
    cluster.gate = cluster.world.gate(cluster.port).await;
    cordon(&world, &node, true).await;
    let pod = pod_of(&world, "web");
    assert_eq!(world.evict(&pod).await, Evicted::HeldByGate);
    world.waits_for(&node, "no replacement yet").await;
    agent.stop("KILL").await;
    cluster.gate.stop("KILL").await;
    let _agent = world.agent(&node, &[]).await;
    world.machine("new").await;
    until("it has gone", async || world.pods("web").iter().any(|gone| gone.name == pod && gone.gone.is_some())).await;
    world.settled("web", 2).await;
    assert_eq!(world.extremes("web").fewest_ready, 2);
    assert_eq!(world.pods_on(&node, "web").iter().filter(|pod| pod.is_serving()).count(), 1);
}
