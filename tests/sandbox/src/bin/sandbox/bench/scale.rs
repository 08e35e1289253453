//! Fleets, large accounts, the commands, and rest.

use std::time::Instant;

use sandbox::fleet::{self, Shape};
use sandbox::{App, seconds, tools};
use serde_json::json;

use super::{Bench, Figures};

pub const SURVEYED: Shape = Shape { surveyed: true, ..Shape::TWENTY };

pub async fn idle(bench: &Bench<'_>) -> Figures {
    let world = bench.world().await;
    let machine = world.machine("a").await;
    world.deploy([App::deployment("web", 30)]).await;
    fleet::make_groups(
        &world,
        std::slice::from_ref(&machine),
        Shape { candidates: 10, others: 0, used: 3, ..Shape::TWENTY },
    );
    let agent = world.agent(&machine, &["--queue-url", &world.aws.queue_url()]).await;
    agent.says("start-up is over").await;
    let cpu_seconds = || tools::cpu_seconds(agent.id());
    let imds_calls = || world.aws.account().instance(&machine.id).imds_calls as f64;
    let before = (cpu_seconds(), imds_calls());
    tokio::time::sleep(seconds(20)).await;
    vec![
        ("memory, MiB", agent.memory("VmRSS")),
        ("CPU, % of a core", (cpu_seconds() - before.0) / 20.0 * 100.0),
        ("IMDS calls a second", (imds_calls() - before.1) / 20.0),
        ("binary, MiB", std::fs::metadata(bench.binary).unwrap().len() as f64 / f64::from(1 << 20)),
    ]
}

pub async fn fleet(bench: &Bench<'_>, shape: Shape) -> Figures {
    let departure = fleet::scale_in(&bench.world().await, shape).await;
    vec![
        ("all deregistered, s", departure.deregistered.as_secs_f64()),
        ("all hooks completed, s", departure.completed.as_secs_f64()),
        ("ELB calls", departure.calls as f64),
        ("throttled", departure.throttled as f64),
    ]
}

/// The first survey of 3,000 groups, of which 500 are candidates, and then one node's drain.
pub async fn quota_of_groups(bench: &Bench<'_>) -> Figures {
    let world = bench.world().await;
    let departure =
        fleet::scale_in(&world, Shape { nodes: 1, leaving: 1, candidates: 500, others: 2500, used: 3, ..SURVEYED })
            .await;
    let shared = world.get("/api/v1/namespaces/{ns}/configmaps/lastcall-survey").await;
    vec![
        ("deregistered, s", departure.deregistered.as_secs_f64()),
        ("hook completed, s", departure.completed.as_secs_f64()),
        ("ConfigMap, KiB", shared["data"]["survey"].as_str().unwrap().len() as f64 / 1024.0),
        ("peak memory, MiB", departure.agents[0].memory("VmHWM")),
    ]
}

pub async fn relay(bench: &Bench<'_>) -> Figures {
    let times = fleet::relay(&bench.world().await, 40, 200, 10).await;
    vec![("slowest of 10 notices, s", times.iter().max().unwrap().as_secs_f64())]
}

/// On a node of 110 pods, in a cluster of 1,000 nodes.
pub async fn commands(bench: &Bench<'_>) -> Figures {
    let world = bench.world().await;
    let (busy, empty) = (world.machine("busy").await, world.launch("empty"));
    world
        .deploy((0..55).map(|index| {
            App::deployment(&format!("app-{index}"), 2).service(json!({})).budget(json!({"maxUnavailable": 1}))
        }))
        .await;
    world.machines(998).await;
    world.join(&empty).await;
    world.agent(&empty, &[]).await.says("start-up is over").await;
    let _agent = world.agent(&empty, &[]).await;
    let mut figures = Vec::new();
    for (figure, arguments) in [
        ("plan, s", ["plan", &busy.node].as_slice()),
        ("status, s", &["status"]),
        ("check, s", &["check", "--remote", "--node-name", &busy.node]),
        ("drain of an empty node, s", &["drain", &empty.node]),
        ("undrain, s", &["undrain", &empty.node]),
    ] {
        let began = Instant::now();
        let run = world.lastcall(arguments).await;
        assert_eq!(run.code, 0, "{run:?}");
        figures.push((figure, began.elapsed().as_secs_f64()));
    }
    figures
}
