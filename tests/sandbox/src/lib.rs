//! A real Kubernetes control plane and a simulated AWS, all on loopback.
//!
//! Real: etcd, kube-apiserver, kube-controller-manager, kube-scheduler, and the agent's binary under
//! the shipped RBAC and admission policy. Simulated: kubelets, a CSI attacher, the AWS Load Balancer
//! Controller, IMDS, Auto Scaling, Elastic Load Balancing and SQS.

// This is test support: a set-up step that fails should stop the run where it failed.
#![allow(clippy::unwrap_used)]

mod agent;
mod app;
mod attacher;
pub mod aws;
mod balancer_controller;
pub mod consul;
mod control_plane;
pub mod fleet;
pub mod gate;
mod kubelet;
pub mod moto;
mod proxy;
pub mod tools;
mod world;

use std::time::Duration;

pub use agent::{Agent, Run};
pub use app::App;
pub use control_plane::{CHART_VALUES, ControlPlane, free_port};
pub use kubelet::{Extremes, PodRecord, Records};
pub use proxy::{Behaviour, Proxy};
pub use world::{Machine, World, request};

pub const fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

pub const fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}

/// Polls until `probe` gives a value. The limit is only there to end a run that has gone wrong.
pub async fn eventually<T>(what: &str, mut probe: impl AsyncFnMut() -> Option<T>) -> T {
    let began = std::time::Instant::now();
    loop {
        if let Some(value) = probe().await {
            return value;
        }
        assert!(began.elapsed() < seconds(180), "gave up waiting until {what}");
        tokio::time::sleep((began.elapsed() / 20).clamp(millis(20), millis(300))).await;
    }
}

pub async fn until(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    eventually(what, async || holds().await.then_some(())).await;
}

/// Merges `patch` into `target`, as a JSON merge patch does.
fn merge(target: &mut serde_json::Value, patch: serde_json::Value) {
    match (target, patch) {
        (serde_json::Value::Object(target), serde_json::Value::Object(patch)) => {
            for (key, value) in patch {
                if value.is_null() {
                    target.remove(&key);
                } else {
                    merge(target.entry(key).or_insert(serde_json::Value::Null), value);
                }
            }
        }
        (target, patch) => *target = patch,
    }
}
