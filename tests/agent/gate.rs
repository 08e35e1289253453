//! Other drainers' evictions, through the real gate. `kubectl drain` is the real program; the others are replayed.
//!
//! The webhook holds for a whole cluster, so these tests take turns on a control plane of their own.

mod drainers;
mod faults;
mod server;

use std::sync::{Arc, LazyLock};

use sandbox::CHART_VALUES;
use sandbox::gate::{Evicted, WEBHOOK};
use tokio::sync::{Mutex, MutexGuard};

use crate::support::*;

const SECRET: &str = "/api/v1/namespaces/lastcall/secrets/lastcall-gate";

type Turn = MutexGuard<'static, Arc<ControlPlane>>;

/// Waits for the control plane, and gives it back the chart as it is shipped, with no gate.
async fn take_turn() -> (World, Turn) {
    static PLANE: LazyLock<Mutex<Arc<ControlPlane>>> = LazyLock::new(|| Mutex::new(ControlPlane::lean()));
    let plane = PLANE.lock().await;
    at_once();
    plane.install_chart(CHART_VALUES);
    let world = World::new(plane.clone(), binary().as_ref()).await;
    for left_over in [WEBHOOK, SECRET] {
        let _ = world.request("DELETE", left_over, Value::Null).await;
    }
    (world, plane)
}

pub struct Cluster {
    world: World,
    port: u16,
    gate: Agent,
    plane: Turn,
}

impl Cluster {
    async fn start() -> Self {
        let (world, plane) = take_turn().await;
        let port = world.install_webhook().await;
        Self { plane, gate: world.gate(port).await, world, port }
    }

    /// A world of its own, whose one node has the apps and an agent.
    async fn node_with(&self, apps: impl IntoIterator<Item = App>, flags: &[&str]) -> (World, Machine, Agent) {
        let world = World::new(self.plane.clone(), binary().as_ref()).await;
        let node = world.machine("old").await;
        world.deploy(apps).await;
        let agent = world.agent(&node, flags).await;
        world.waits_for(&node, "Watching").await;
        (world, node, agent)
    }
}

async fn cordon(world: &World, node: &Machine, is_on: bool) {
    world.patch_node(node, json!({"spec": {"unschedulable": is_on.then_some(true)}})).await;
}

/// Tries each of the node's pods until it is evicted or has gone, and returns when the last was.
async fn evict_all(world: &World, node: &Machine) -> Instant {
    let pods = world.pods_on(node, "");
    let each = pods.iter().filter(|pod| pod.is_running()).map(|pod| world.evict_with_retries(&pod.name));
    futures::future::join_all(each).await.into_iter().max().unwrap()
}

async fn has_no_requests(world: &World) {
    until("no pod has a request", async || {
        let pods = world.get("/api/v1/namespaces/{ns}/pods").await;
        let mut annotations = pods["items"].as_array().unwrap().iter().map(|pod| &pod["metadata"]["annotations"]);
        annotations.all(|all| all["lastcall/eviction-request"].is_null())
    })
    .await;
}

fn pod_of(world: &World, app: &str) -> String {
    world.pods(app).into_iter().find(|pod| pod.is_running()).unwrap().name
}

#[tokio::test]
async fn scenarios_that_share_a_working_gate() {
    let cluster = Cluster::start().await;
    let in_turn = async {
        drainers::under_kubectl_eks_and_kops_no_app_is_short_and_only_the_pods_that_are_asked_for_move(&cluster).await;
        faults::an_eviction_passes_where_there_is_nothing_to_add_or_nobody_to_add_it(&cluster).await;
    };
    tokio::join!(
        Box::pin(in_turn),
        Box::pin(drainers::under_the_autoscalers_apps_stay_whole_and_neither_is_held_for_too_long(&cluster)),
        Box::pin(the_gate_holds_through_a_pause_that_outlasts_its_wait_for_a_silent_agent(&cluster))
    );
}

async fn the_gate_holds_through_a_pause_that_outlasts_its_wait_for_a_silent_agent(cluster: &Cluster) {
    let (world, node, _agent) = cluster.node_with([App::deployment("web", 1)], &[]).await;
    world.machine("spare").await;
    assert_eq!(world.lastcall(&["pause", &node.node]).await.code, 0);
    cordon(&world, &node, true).await;
    let (pod, began) = (pod_of(&world, "web"), Instant::now());
    until("the gate has held it for longer than it waits for a heartbeat", async || {
        assert_eq!(world.evict(&pod).await, Evicted::HeldByGate);
        began.elapsed() > seconds(20)
    })
    .await;
    assert!(world.pods("web").iter().all(|pod| pod.released.is_none()));
    world.lastcall(&["resume", &node.node]).await;
    evict_all(&world, &node).await;
    assert_eq!(world.extremes("web").fewest_ready, 1);
}
