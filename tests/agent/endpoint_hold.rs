//! A pod leaves its Services' endpoints before it is told to stop.

use sandbox::PodRecord;

use crate::support::*;

fn served(app: App) -> App {
    app.service(json!({}))
}

/// How long the pod had been not ready when it was told to stop, or `None` if it was ready.
fn held_for(pod: &PodRecord) -> Option<std::time::Duration> {
    Some(pod.told_to_stop? - pod.not_ready_since?)
}

/// The test's own watch sees both moments a little late, so the agent's log has the exact hold.
fn assert_held(world: &World, node: &Machine, agent: &Agent, app: &str, hold: u64) {
    for pod in world.pods_on(node, app) {
        let times = |text: &str| -> Vec<jiff::Timestamp> {
            let lines = agent.lines(text).into_iter().filter(|line| line["pod"].as_str().unwrap().ends_with(&pod.name));
            lines.map(|line| line["timestamp"].as_str().unwrap().parse().unwrap()).collect()
        };
        let (set, evicted) = (times("set a pod not ready"), times("evicted a pod")[0]);
        let held = evicted.duration_since(*set.last().unwrap()).unsigned_abs();
        // The kubelet may set it ready again as the eviction is on its way.
        assert!(pod.evicted && held >= seconds(hold) && pod.times_set_not_ready > 0, "{}: {held:?}", pod.name);
    }
}

#[tokio::test]
async fn a_replica_is_not_ready_for_the_hold_unless_that_gains_nothing() {
    let (world, node, spare) = two_nodes().await;
    let sleeps =
        |seconds: u32| json!({"lifecycle": {"preStop": {"exec": {"command": ["sleep", seconds.to_string()]}}}});
    let gated = json!({"readinessGates": [{"conditionType": "ContainersReady"}]});
    let held = [
        App::deployment("web", 2).budget(json!({"maxUnavailable": 0})),
        App::stateful_set("store", 3).budget(json!({"maxUnavailable": 1})),
        App::replica_set("short-sleep", 2).container(sleeps(1)),
        App::deployment("longer", 1).annotate("lastcall/endpoint-hold", " 5S"),
        App::deployment("gated", 1).pod_spec(gated),
    ];
    let skipped = [
        served(App::deployment("sleeping", 1).container(sleeps(5))),
        served(App::deployment("off", 1).annotate("lastcall/endpoint-hold", "0")),
        served(App::stateful_set("only", 1)),
        App::deployment("published", 1).service(json!({"publishNotReadyAddresses": true})),
        App::deployment("no-service", 1),
    ];
    world.deploy([held.map(served), skipped.clone()].concat().into_iter().map(|app| app.on([&node]))).await;
    let bare = |name: &str, machine: &Machine| App::pod("bare").named(name).on([machine]);
    world.apply([served(bare("plain", &node)), bare("opted-in", &node).annotate("lastcall/endpoint-hold", "3s")]).await;
    world.deploy([bare("elsewhere", &spare)]).await;
    until("all three are ready", async || world.pods("bare").iter().filter(|pod| pod.ready).count() == 3).await;
    let plan = world.lastcall(&["plan", &node.node, "-o", "json"]).await.json();
    assert!(plan["pods"].to_string().contains("replaces it first; not ready for 5s first"), "{plan}");
    assert!(plan["risks"].to_string().contains("3 pods behind a Service may get a request"), "{plan}");

    let agent = world.agent(&node, &[]).await;
    world.request_drain(&node).await;
    world.drained(&node).await;
    for (app, hold, fewest) in
        [("web", 3, 2), ("store", 3, 2), ("short-sleep", 3, 1), ("longer", 5, 1), ("gated", 3, 1)]
    {
        assert_held(&world, &node, &agent, app, hold);
        assert_eq!(world.extremes(app).fewest_ready, fewest, "{app}");
    }
    for pod in skipped.iter().flat_map(|app| world.pods_on(&node, &app.name)) {
        assert_eq!((pod.times_set_not_ready, held_for(&pod)), (0, None), "{}", pod.name);
    }
    for pod in world.pods_on(&node, "bare") {
        assert_eq!(pod.times_set_not_ready > 0, pod.name == "opted-in", "{}", pod.name);
    }
}

#[tokio::test]
async fn nodes_that_drain_together_never_count_on_one_disruption() {
    let world = world().await;
    let machines = world.machines(3).await;
    let sets = ["first", "second"].map(|name| App::stateful_set(name, 3).label("team", "shared"));
    let store = App::stateful_set("store", 6).budget(json!({"maxUnavailable": 1}));
    let spread = |app: App| served(app.spread_by("kubernetes.io/hostname", "ScheduleAnyway", &[]));
    world.deploy(sets.into_iter().chain([store]).map(spread)).await;
    // One budget over two workloads.
    let spec = json!({"minAvailable": 5, "selector": {"matchLabels": {"team": "shared"}}});
    let budget =
        json!({"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": {"name": "team"}, "spec": spec});
    world.create(budget).await;
    world.count_together("team", &["first", "second"]);
    world.machine("spare").await;
    let _agents = world.agents(&machines, &["--endpoint-hold=1s"]).await;
    futures::future::join_all(machines.iter().map(|machine| world.request_drain(machine))).await;
    for machine in &machines {
        world.drained(machine).await;
        assert!(world.pods_on(machine, "").iter().all(|pod| pod.evicted && pod.times_set_not_ready > 0));
    }
    assert_eq!(["store", "team"].map(|app| world.extremes(app).fewest_ready), [5, 5]);
}

#[tokio::test]
async fn a_pod_is_ready_again_when_its_drain_is_withdrawn_or_its_agent_dies() {
    let (world, node, _spare) = two_nodes().await;
    world.deploy([served(App::stateful_set("store", 2).on([&node]))]).await;
    let mut agent = world.agent(&node, &["--endpoint-hold=8s"]).await;
    let times_out = || world.pods("store").iter().map(|pod| pod.times_set_not_ready).sum::<u32>();
    world.request_drain(&node).await;
    agent.says("set a pod not ready").await;
    world.withdraw_drain(&node).await;
    world.back_in_service(&node).await;
    world.settled("store", 2).await;

    let before = times_out();
    world.request_drain(&node).await;
    until("a pod is out again", async || times_out() > before).await;
    agent.stop("KILL").await;
    until("both are ready", async || world.pods("store").iter().filter(|pod| pod.is_serving()).count() == 2).await;
    assert_eq!((world.pods("store").len(), world.extremes("store").fewest_ready), (2, 1));
}

#[tokio::test]
async fn where_the_write_is_refused_the_drain_goes_on_and_says_so_once() {
    let (mut world, node, _spare) = two_nodes().await;
    world.deploy([served(App::deployment("web", 3).on([&node]))]).await;
    world.withhold("pods/status").await;
    let agent = world.agent(&node, &[]).await;
    world.request_drain(&node).await;
    world.drained(&node).await;
    assert!(world.event(&node, "EndpointHoldRefused").await.contains("pods/status"));
    assert_eq!((agent.lines("EndpointHoldRefused").len(), world.extremes("web").fewest_ready), (1, 3));
}

#[tokio::test]
async fn a_hold_that_could_never_end_is_a_mistake() {
    let run = world().await.lastcall(&["plan", "any", "--endpoint-hold=9s"]).await;
    assert!(run.code == 2 && run.stderr.contains("longer than 8s"), "{run:?}");
}
