//! Other drainers' evictions, with and without the gate.

use std::time::Instant;

use futures::future::join_all;
use sandbox::gate::Evicted;
use sandbox::{Agent, App, Machine, World, seconds, until};
use serde_json::json;

use super::drains::add_other_pods;
use super::{Bench, Figures};

const PODS: usize = 110;

/// A node with the apps and an agent, and a new one beside it.
async fn node_with(bench: &Bench<'_>, apps: &[App]) -> (World, Machine, Agent) {
    let world = bench.world().await;
    let node = world.machine("old").await;
    world.deploy(apps.to_vec()).await;
    world.machine("new").await;
    let agent = world.agent(&node, &[]).await;
    until("the agent has labelled its Node", async || world.node(&node).await.to_string().contains("lastcall/")).await;
    (world, node, agent)
}

async fn start_gate(bench: &Bench<'_>) -> Agent {
    let world = bench.world().await;
    world.gate(world.install_webhook().await).await
}

/// The real `kubectl drain` on 13 pods under mixed budgets, with an agent that assists.
pub async fn kubectl_drain(bench: &Bench<'_>) -> Figures {
    let apps = App::under_mixed_budgets();
    let drain = async || {
        let (world, node, _agent) = node_with(bench, &apps).await;
        let began = Instant::now();
        assert_eq!(world.kubectl(&["drain", &node.node, "--timeout=2m"]).await.code, 0);
        let short = apps.iter().filter(|app| world.extremes(&app.name).fewest_ready < app.replicas);
        (began.elapsed().as_secs_f64(), short.count() as f64)
    };
    let without = drain().await;
    let _gate = start_gate(bench).await;
    let with = drain().await;
    vec![
        ("with the gate, s", with.0),
        ("apps short", with.1),
        ("without, s", without.0),
        ("without: apps short", without.1),
    ]
}

/// Evicts all of a full node's pods at once, and returns the 99th percentile of the time to an answer, in ms.
async fn evict_at_once(bench: &Bench<'_>, is_cordoned: bool, expected: Evicted) -> f64 {
    let (world, node, mut agent) = node_with(bench, &[App::replica_set("web", PODS).stops_in(seconds(30))]).await;
    // What the agent then does is no part of the answer.
    agent.stop("TERM").await;
    world.patch_node(&node, json!({"spec": {"unschedulable": is_cordoned}})).await;
    let pods = world.pods("web");
    // The client's connections are opened beforehand, as a drainer's are.
    join_all(pods.iter().map(|_| world.node(&node))).await;
    tokio::time::sleep(seconds(2)).await;
    let evict = async |name: &str| {
        let began = Instant::now();
        assert_eq!(world.evict(name).await, expected);
        began.elapsed().as_secs_f64() * 1000.0
    };
    let mut times = join_all(pods.iter().map(|pod| evict(&pod.name))).await;
    times.sort_by(f64::total_cmp);
    tokio::time::sleep(seconds(5)).await;
    times[PODS * 99 / 100]
}

pub async fn burst(bench: &Bench<'_>) -> Figures {
    // The first burst finds the API server cold.
    evict_at_once(bench, true, Evicted::Yes).await;
    let without = evict_at_once(bench, true, Evicted::Yes).await;
    let gate = start_gate(bench).await;
    let idle = gate.memory("VmRSS");
    let held = evict_at_once(bench, true, Evicted::HeldByGate).await;
    let passed = evict_at_once(bench, false, Evicted::Yes).await;
    vec![
        ("added where held, ms", held - without),
        ("added where let through, ms", passed - without),
        ("without the gate, ms", without),
        ("idle memory, MiB", idle),
        ("peak memory, MiB", gate.memory("VmHWM")),
    ]
}

pub async fn crowded_cluster(bench: &Bench<'_>) -> Figures {
    add_other_pods(&bench.world().await).await;
    let gate = start_gate(bench).await;
    let held = evict_at_once(bench, true, Evicted::HeldByGate).await;
    vec![("peak memory, MiB", gate.memory("VmHWM")), ("held in, ms", held)]
}
