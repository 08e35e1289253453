//! One node's drain.

use std::time::Instant;

use futures::StreamExt;
use sandbox::aws::{Balancer, BalancerKind};
use sandbox::{Agent, App, Machine, World, millis, seconds, tools};
use serde_json::json;

use super::{BASELINE, Bench, Figures, OURS};

struct Node {
    world: World,
    machine: Machine,
    apps: Vec<App>,
}

impl Node {
    async fn new(world: World, apps: impl IntoIterator<Item = App>) -> Self {
        let (machine, apps) = (world.machine("old").await, Vec::from_iter(apps));
        world.deploy(apps.clone()).await;
        world.machine("new").await;
        Self { world, machine, apps }
    }

    /// An agent whose start-up is over, on a control plane that has come to rest.
    async fn agent(&self) -> Agent {
        let agent = self.world.agent(&self.machine, &[]).await;
        agent.says("start-up is over").await;
        tokio::time::sleep(seconds(2) + millis(fastrand::u64(..500))).await;
        agent
    }

    /// From the start of the drain, which is its cordon, to the last pod's end.
    async fn drain(&self) -> Figures {
        let (world, machine, agent) = (&self.world, &self.machine, self.agent().await);
        let before = world.plane.requests_of(&machine.node).len();
        let cpu =
            || [tools::cpu_seconds(agent.id()), world.plane.cpu_seconds(), tools::cpu_seconds(std::process::id())];
        let (cpu_before, began) = (cpu(), Instant::now());
        world.patch_node(machine, json!({"metadata": {"annotations": {"lastcall/drain": "true"}}})).await;
        let emptied = world.emptied(machine, "").await;
        let cpu_after = cpu();
        agent.says("\"Drained\"").await;
        let requests = world.plane.requests_of(&machine.node).len() - before;
        vec![
            (OURS, (emptied - began).as_secs_f64()),
            ("API requests", requests as f64),
            ("peak memory, MiB", agent.memory("VmHWM")),
            ("CPU of the agent, s", cpu_after[0] - cpu_before[0]),
            ("CPU of the control plane, s", cpu_after[1] - cpu_before[1]),
            ("CPU of the stand-in kubelets, s", cpu_after[2] - cpu_before[2]),
        ]
    }

    async fn kubectl_drain(&self, timeout: &str) -> Option<f64> {
        let began = Instant::now();
        let run = self.world.kubectl(&["drain", &self.machine.node, "--force", "--timeout", timeout]).await;
        if run.code == 0 { Some((self.world.emptied(&self.machine, "").await - began).as_secs_f64()) } else { None }
    }

    fn apps_short(&self) -> f64 {
        self.apps.iter().filter(|app| self.world.extremes(&app.name).fewest_ready < app.replicas).count() as f64
    }
}

async fn beside_baseline(bench: &Bench<'_>, apps: Vec<App>) -> Figures {
    let mut figures = Node::new(bench.world().await, apps.clone()).await.drain().await;
    figures.push((BASELINE, Node::new(bench.world().await, apps).await.kubectl_drain("5m").await.unwrap()));
    figures
}

fn bare_pods(count: usize) -> Vec<App> {
    (0..count).map(|index| App::pod(&format!("pod-{index}")).stops_in(seconds(2))).collect()
}

pub async fn free_pods(bench: &Bench<'_>, count: usize) -> Figures {
    beside_baseline(bench, bare_pods(count)).await
}

pub async fn budget_chain(bench: &Bench<'_>) -> Figures {
    beside_baseline(
        bench,
        vec![App::replica_set("chain", 6).starts_in(seconds(1)).budget(json!({"maxUnavailable": 1}))],
    )
    .await
}

pub async fn mixed_budgets(bench: &Bench<'_>) -> Figures {
    let apps = App::under_mixed_budgets();
    let ours = Node::new(bench.world().await, apps.clone()).await;
    let mut figures = ours.drain().await;
    let baseline = Node::new(bench.world().await, apps).await;
    baseline.kubectl_drain("20s").await;
    let stuck = baseline.world.pods_on(&baseline.machine, "").iter().filter(|pod| pod.is_running()).count();
    figures.extend([
        ("apps short", ours.apps_short()),
        ("kubectl drain: apps short", baseline.apps_short()),
        ("kubectl drain: pods stuck", stuck as f64),
    ]);
    figures
}

/// `pods` Deployments of one pod, each ready in 3 s, with `variables` in its environment.
pub async fn evacuate(
    bench: &Bench<'_>,
    pods: usize,
    namespaces: usize,
    variables: usize,
    has_service: bool,
) -> Figures {
    let world = bench.world().await;
    for index in 0..namespaces {
        world.namespace(&format!("team-{index}")).await;
    }
    let environment: Vec<_> =
        (0..variables).map(|index| json!({"name": format!("SETTING_{index}"), "value": "x".repeat(60)})).collect();
    let app = |index: usize| {
        let app = App::deployment(&format!("app-{index}"), 1).namespace(&format!("team-{}", index % namespaces));
        if has_service { app.service(json!({})) } else { app }
    };
    let node = Node::new(
        world,
        (0..pods).map(|index| app(index).starts_in(seconds(3)).container(json!({"env": environment}))),
    )
    .await;
    let mut figures = node.drain().await;
    figures.push(("apps short", node.apps_short()));
    figures
}

/// 20,000 of them, on 200 nodes.
pub async fn add_other_pods(world: &World) {
    let others = world.machines(200).await;
    let create = async |index: usize| {
        let spec =
            json!({"nodeName": others[index % others.len()].node, "containers": [{"name": "app", "image": "app"}]});
        world.create(json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": format!("other-{index}")}, "spec": spec})).await;
    };
    futures::stream::iter(0..20_000).for_each_concurrent(8, create).await;
}

/// 110 pods, with 20,000 more on other nodes.
pub async fn crowded_cluster(bench: &Bench<'_>) -> Figures {
    let world = bench.world().await;
    add_other_pods(&world).await;
    let machine = world.machine("old").await;
    let apps: Vec<App> = bare_pods(110).into_iter().map(|app| app.on([&machine])).collect();
    world.deploy(apps.clone()).await;
    Node { world, machine, apps }.drain().await
}

pub async fn notice_to_cordon(bench: &Bench<'_>) -> Figures {
    let world = bench.world().await;
    let machines = world.machines(10).await;
    let agents = world.agents(&machines, &[]).await;
    let mut total = 0.0;
    for (machine, agent) in machines.iter().zip(&agents) {
        tokio::time::sleep(millis(500 + fastrand::u64(..500))).await;
        let began = Instant::now();
        world.aws.account().interrupt(&machine.id, 120);
        agent.says("cordoned the node").await;
        total += began.elapsed().as_secs_f64();
    }
    vec![("mean of 10, s", total / 10.0)]
}

pub async fn notice_to_hook(bench: &Bench<'_>) -> Figures {
    let node = Node::new(bench.world().await, bare_pods(20)).await;
    let (world, id) = (&node.world, &node.machine.id);
    let balancers = [
        Balancer::application("long", 20).with(id, 80),
        Balancer::application("ports", 10).with(id, 30080).with(id, 30443),
        Balancer::application("short", 5).with(id, 80),
        Balancer::new("classic", BalancerKind::Classic, 10).with(id, 80),
    ];
    balancers.into_iter().for_each(|balancer| world.aws.account().add_balancer(balancer));
    let _agent = node.agent().await;
    let began = Instant::now();
    world.aws.account().scale_in(id);
    vec![(OURS, (world.completed(&node.machine).await - began).as_secs_f64())]
}
