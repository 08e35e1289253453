//! Other drainers' evictions, with and without the gate.

use std::time::Instant;

use futures::StreamExt;
use futures::future::join_all;
use sandbox::gate::Evicted;
use sandbox::{Agent, App, Machine, World, seconds, tools, until};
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

#[derive(Clone, Copy, PartialEq)]
enum Burst {
    FromCordonedNode,
    FromOrdinaryNode,
    /// The gate answers these without reading anything, so they show what any webhook costs.
    DryRun,
}

/// Evicts all of a full node's pods, `at_once` at a time. Returns the 99th percentile of the time to an answer, in ms.
async fn evict(bench: &Bench<'_>, burst: Burst, at_once: usize, expected: Evicted) -> f64 {
    // With no controller, no replacement competes for the machine.
    let pod = |index: usize| {
        App::pod(&format!("pod-{index}")).container(json!({"ports": [{"containerPort": 80}]})).never_stops()
    };
    let (world, node, mut agent) = node_with(bench, &Vec::from_iter((0..PODS).map(pod))).await;
    // What the agent then does is no part of the answer.
    agent.stop("TERM").await;
    world.patch_node(&node, json!({"spec": {"unschedulable": burst == Burst::FromCordonedNode}})).await;
    let (pods, options) =
        (world.pods(""), json!({"dryRun": Vec::from_iter((burst == Burst::DryRun).then_some("All"))}));
    // The client's connections are opened beforehand, as a drainer's are.
    join_all(pods.iter().map(|_| world.node(&node))).await;
    tokio::time::sleep(seconds(2)).await;
    let evict = async |name: &str| {
        let began = Instant::now();
        assert_eq!(world.evict_with(name, options.clone()).await, expected);
        began.elapsed().as_secs_f64() * 1000.0
    };
    let mut times: Vec<f64> =
        futures::stream::iter(&pods).map(|pod| evict(&pod.name)).buffer_unordered(at_once).collect().await;
    times.sort_by(f64::total_cmp);
    tokio::time::sleep(seconds(2)).await;
    times[PODS * 99 / 100]
}

pub async fn latency(bench: &Bench<'_>, at_once: usize) -> Figures {
    // The first burst finds the API server cold.
    evict(bench, Burst::FromOrdinaryNode, at_once, Evicted::Yes).await;
    let without = evict(bench, Burst::FromOrdinaryNode, at_once, Evicted::Yes).await;
    let dry_run_without = evict(bench, Burst::DryRun, at_once, Evicted::Yes).await;
    let gate = start_gate(bench).await;
    let (idle, cpu_before) = (gate.memory("VmRSS"), tools::cpu_seconds(gate.id()));
    let dry_run = evict(bench, Burst::DryRun, at_once, Evicted::Yes).await;
    let held = evict(bench, Burst::FromCordonedNode, at_once, Evicted::HeldByGate).await;
    let passed = evict(bench, Burst::FromOrdinaryNode, at_once, Evicted::Yes).await;
    vec![
        ("added where held, ms", held - without),
        ("added where let through, ms", passed - without),
        ("added by any webhook, ms", dry_run - dry_run_without),
        ("without the gate, ms", without),
        (
            "CPU of the gate for each review, ms",
            (tools::cpu_seconds(gate.id()) - cpu_before) * 1000.0 / (3 * PODS) as f64,
        ),
        ("idle memory, MiB", idle),
        ("peak memory, MiB", gate.memory("VmHWM")),
    ]
}

pub async fn crowded_cluster(bench: &Bench<'_>) -> Figures {
    add_other_pods(&bench.world().await).await;
    let gate = start_gate(bench).await;
    let held = evict(bench, Burst::FromCordonedNode, PODS, Evicted::HeldByGate).await;
    vec![("peak memory, MiB", gate.memory("VmHWM")), ("held in, ms", held)]
}
