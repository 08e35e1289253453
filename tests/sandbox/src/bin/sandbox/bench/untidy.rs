//! Drains with no deadline, in which a pod is in its replacement's way.

use std::time::Instant;

use sandbox::{App, Machine, World, eventually, seconds, until};
use serde_json::json;

use super::{BASELINE, Bench, Figures, OURS};

const ZONE: &str = "topology.kubernetes.io/zone";

#[derive(Clone, Copy, PartialEq)]
pub enum Obstacle {
    AntiAffinity,
    Quota,
}

/// Each app has one pod on the old node and one in another zone. The last node is new, and in the old one's zone.
async fn two_zones(bench: &Bench<'_>, apps: &[App]) -> (World, Machine, Machine) {
    let world = bench.world().await;
    let old = world.machine_in("old", "a").await;
    world.machine_in("other", "b").await;
    world.deploy(apps.to_vec()).await;
    let new = world.machine_in("new", "a").await;
    (world, old, new)
}

/// Returns when the drain began, once the node is empty.
async fn drain(world: &World, node: &Machine, by_kubectl: bool) -> Instant {
    let _agent = if by_kubectl { None } else { Some(world.agent(node, &[]).await) };
    let began = Instant::now();
    if by_kubectl {
        world.kubectl(&["drain", &node.node]).await;
    } else {
        world.patch_node(node, json!({"metadata": {"annotations": {"lastcall/drain": "true"}}})).await;
    }
    world.emptied(node, "").await;
    began
}

/// Until the first pod has gone. It takes 1 s to stop.
pub async fn in_the_way(bench: &Bench<'_>, obstacle: Obstacle) -> Figures {
    let key = if obstacle == Obstacle::Quota { "kubernetes.io/hostname" } else { ZONE };
    let mut figures = Vec::new();
    for (name, by_kubectl) in [(OURS, false), (BASELINE, true)] {
        let (world, old, _) = two_zones(bench, &[App::deployment("web", 2).apart_by(key).stops_in(seconds(1))]).await;
        if obstacle == Obstacle::Quota {
            world.quota("pods", "2", "2").await;
        }
        let began = drain(&world, &old, by_kubectl).await;
        let gone =
            eventually("a pod has gone", async || world.pods_on(&old, "").iter().filter_map(|pod| pod.gone).min());
        figures.push((name, (gone.await - began).as_secs_f64()));
    }
    figures
}

pub async fn spread(bench: &Bench<'_>) -> Figures {
    let app = |index: usize| App::deployment(&format!("app-{index}"), 2).spread_by(ZONE, "DoNotSchedule", &[]);
    let (apps, mut figures) = (Vec::from_iter((0..12).map(app)), Vec::new());
    for (name, by_kubectl) in [("apps in one zone", false), ("kubectl drain: apps in one zone", true)] {
        let (world, old, new) = two_zones(bench, &apps).await;
        drain(&world, &old, by_kubectl).await;
        until("the apps are whole", async || world.pods("").iter().filter(|pod| pod.is_serving()).count() == 24).await;
        figures.push((name, apps.iter().filter(|app| world.pods_on(&new, &app.name).is_empty()).count() as f64));
    }
    figures
}
