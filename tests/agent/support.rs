//! What most scenarios need.

use std::sync::Arc;
pub use std::time::Instant;

pub use sandbox::aws::{Balancer, BalancerKind, Envelope, GROUP, Hook, event, timestamp};
pub use sandbox::{Agent, App, ControlPlane, Machine, Run, World, eventually, millis, seconds, until};
pub use serde_json::{Value, json};
use tokio::sync::OnceCell;
pub use tokio::time::sleep;

use crate::pacing;
pub use crate::pacing::{at_once, heavy};

pub const EXCLUSION: &str = "node.kubernetes.io/exclude-from-external-load-balancers";

/// `AGENT_BINARY` puts another build under test, such as an installed one.
pub fn binary() -> String {
    std::env::var("AGENT_BINARY").unwrap_or(env!("CARGO_BIN_EXE_lastcall").into())
}

/// A world on the control plane that most scenarios share, which has both kinds of TargetGroupBinding.
pub async fn world() -> World {
    let plane = shared_plane().await;
    pacing::light().await;
    World::new(plane, binary().as_ref()).await
}

/// See [`pacing::early`]. It waits for the control plane first, or the idle machine would let them all start together.
pub async fn early() {
    shared_plane().await;
    pacing::early().await;
}

async fn shared_plane() -> Arc<ControlPlane> {
    static SHARED: OnceCell<Arc<ControlPlane>> = OnceCell::const_new();
    let start = async || {
        let first = World::new(ControlPlane::lean(), binary().as_ref()).await;
        first.define("elbv2.k8s.aws", "v1beta1", "TargetGroupBinding").await;
        first.define("eks.amazonaws.com", "v1", "TargetGroupBinding").await;
        first.plane.clone()
    };
    SHARED.get_or_init(start).await.clone()
}

/// A world on a control plane of its own.
pub async fn alone() -> World {
    heavy().await;
    World::new(ControlPlane::lean(), binary().as_ref()).await
}

/// A world with one machine, which is where most scenarios begin.
pub async fn one_node() -> (World, Machine) {
    let world = world().await;
    let machine = world.machine("a").await;
    (world, machine)
}

/// A world with a machine to drain, and a spare one.
pub async fn two_nodes() -> (World, Machine, Machine) {
    let (world, machine) = one_node().await;
    let spare = world.machine("spare").await;
    (world, machine, spare)
}

pub trait Scenario {
    fn scale_in(&self, machine: &Machine);
    fn balancer(&self, name: &str) -> Balancer;
    fn add(&self, balancer: Balancer);
    fn is_completed(&self, machine: &Machine) -> bool;
    async fn request_drain(&self, machine: &Machine);
    async fn withdraw_drain(&self, machine: &Machine);
    async fn is_cordoned(&self, machine: &Machine) -> bool;
    async fn saved(&self, machine: &Machine) -> Value;
    async fn condition(&self, machine: &Machine) -> Value;
    async fn waits_for(&self, machine: &Machine, text: &str);
    async fn drained(&self, machine: &Machine);
    async fn back_in_service(&self, machine: &Machine);
    async fn events(&self, machine: &Machine, reason: &str) -> Vec<Value>;
    async fn event(&self, machine: &Machine, reason: &str) -> String;
    async fn settled(&self, app: &str, replicas: usize);
    async fn scale(&self, app: &str, replicas: usize);
}

impl Scenario for World {
    fn scale_in(&self, machine: &Machine) {
        self.aws.account().scale_in(&machine.id);
    }

    fn balancer(&self, name: &str) -> Balancer {
        self.aws.account().balancer(name).clone()
    }

    fn add(&self, balancer: Balancer) {
        self.aws.account().add_balancer(balancer);
    }

    fn is_completed(&self, machine: &Machine) -> bool {
        !self.aws.account().instance(&machine.id).completed.is_empty()
    }

    async fn request_drain(&self, machine: &Machine) {
        self.patch_node(machine, json!({"metadata": {"annotations": {"lastcall/drain": "true"}}})).await;
    }

    async fn withdraw_drain(&self, machine: &Machine) {
        self.patch_node(machine, json!({"metadata": {"annotations": {"lastcall/drain": null}}})).await;
    }

    async fn is_cordoned(&self, machine: &Machine) -> bool {
        self.node(machine).await["spec"]["unschedulable"] == true
    }

    async fn saved(&self, machine: &Machine) -> Value {
        let node = self.node(machine).await;
        node["metadata"]["annotations"]["lastcall/state"]
            .as_str()
            .map_or(Value::Null, |text| serde_json::from_str(text).unwrap())
    }

    async fn condition(&self, machine: &Machine) -> Value {
        let node = self.node(machine).await;
        node["status"]["conditions"]
            .as_array()
            .unwrap()
            .iter()
            .find(|shown| shown["type"] == "LastcallDrained")
            .cloned()
            .unwrap_or_default()
    }

    /// Waits until the Node's condition mentions `text`.
    async fn waits_for(&self, machine: &Machine, text: &str) {
        until(&format!("the condition of {} mentions '{text}'", machine.node), async || {
            self.condition(machine).await.to_string().contains(text)
        })
        .await;
    }

    async fn drained(&self, machine: &Machine) {
        until(&format!("{} is drained", machine.node), async || self.condition(machine).await["status"] == "True")
            .await;
    }

    async fn back_in_service(&self, machine: &Machine) {
        until(&format!("{} is back in service", machine.node), async || {
            let node = self.node(machine).await;
            let is_watching = node["status"]["conditions"].to_string().contains("Watching");
            is_watching && node["spec"]["unschedulable"].is_null() && node["metadata"]["labels"][EXCLUSION].is_null()
        })
        .await;
    }

    /// The Events that a machine's agent has recorded, on its Node and on pods.
    async fn events(&self, machine: &Machine, reason: &str) -> Vec<Value> {
        let all = self.get(&format!("/api/v1/events?fieldSelector=reason%3D{reason},source%3Dlastcall")).await;
        all["items"]
            .as_array()
            .unwrap()
            .iter()
            .filter(|event| event["source"]["host"] == machine.node)
            .cloned()
            .collect()
    }

    /// Waits for an Event, and returns its message.
    async fn event(&self, machine: &Machine, reason: &str) -> String {
        eventually(&format!("{} has the Event {reason}", machine.node), async || {
            let event = self.events(machine, reason).await.pop();
            if event.is_none() {
                // The API server reads every Event in the cluster for each listing.
                sleep(seconds(1)).await;
            }
            Some(event?["message"].as_str()?.to_owned())
        })
        .await
    }

    /// Waits until the app has exactly its replicas, all ready, and none bears a trace of an evacuation.
    async fn settled(&self, app: &str, replicas: usize) {
        until(&format!("{app} has {replicas} ordinary pods"), async || {
            let listed = self.get(&format!("/api/v1/namespaces/{{ns}}/pods?labelSelector=app%3D{app}")).await;
            let is_ordinary = |pod: &Value| {
                !pod["metadata"]["annotations"].to_string().contains("lastcall/released")
                    && ["lastcall/leaving", "cluster-autoscaler.kubernetes.io/safe-to-evict"]
                        .iter()
                        .all(|name| pod["metadata"]["annotations"][name].is_null())
                    && pod["metadata"]["ownerReferences"]
                        .as_array()
                        .is_some_and(|owners| owners.len() == 1 && owners[0]["controller"] == true)
            };
            let pods = listed["items"].as_array().unwrap();
            pods.len() == replicas
                && pods.iter().all(is_ordinary)
                && self.pods(app).iter().filter(|pod| pod.is_serving()).count() == replicas
        })
        .await;
    }

    async fn scale(&self, app: &str, replicas: usize) {
        self.patch(
            &format!("/apis/apps/v1/namespaces/{{ns}}/deployments/{app}"),
            json!({"spec": {"replicas": replicas}}),
        )
        .await;
    }
}

/// Waits until one of the app's pods is released, and returns its name.
pub async fn released(world: &World, app: &str) -> String {
    eventually(&format!("a pod of {app} is released"), async || {
        Some(world.pods(app).into_iter().find(|pod| pod.released.is_some())?.name)
    })
    .await
}

/// When the first of the app's pods on the machine was told to stop.
pub fn first_stopped(world: &World, machine: &Machine, app: &str) -> Instant {
    world.pods_on(machine, app).iter().filter_map(|pod| pod.told_to_stop).min().unwrap()
}

/// Waits until the agent has polled IMDS twice more for each urgent path, so it has seen whatever is there now.
pub async fn polled(world: &World, machine: &Machine) {
    let calls = || world.aws.account().instance(&machine.id).imds_calls;
    let before = calls();
    until("the agent has polled IMDS", async || calls() >= before + 8).await;
}

pub async fn queue_is_empty(world: &World) {
    until("the queue is empty", async || world.aws.account().queue.messages.is_empty()).await;
}

pub fn spot_warning(machine: &Machine) -> Value {
    event("EC2 Spot Instance Interruption Warning", json!({"instance-id": machine.id, "instance-action": "terminate"}))
}

/// Whether anything but Kubernetes' own controllers has written to the Node since it joined.
pub async fn is_touched(world: &World, machine: &Machine) -> bool {
    let node = world.node(machine).await;
    node["spec"]["unschedulable"] == true || node.to_string().to_lowercase().contains("lastcall")
}

/// A pod that its budget never lets go.
pub fn immovable(name: &str) -> App {
    App::pod(name).budget(json!({"minAvailable": 1}))
}

/// Makes that the Node's one taint.
pub async fn taint(world: &World, node: &Machine, key: Option<&str>) {
    world
        .patch_node(node, json!({"spec": {"taints": key.map(|key| [json!({"key": key, "effect": "NoSchedule"})])}}))
        .await;
}

/// Changes the kubeconfig of a command from `World::command`.
pub fn edit_kubeconfig(command: &tokio::process::Command, edit: impl FnOnce(&mut Value)) {
    let path = command.as_std().get_envs().find(|(name, _)| *name == "KUBECONFIG").unwrap().1.unwrap();
    let mut config = serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
    edit(&mut config);
    std::fs::write(path, config.to_string()).unwrap();
}
