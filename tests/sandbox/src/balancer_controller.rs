//! A stand-in for the AWS Load Balancer Controller, for one `ip` target group.
//!
//! Like the real one, it acts a while after its endpoints change, and only then. It registers every
//! wanted address that is absent or draining, deregisters the others, and opens readiness gates.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use kube::Api;
use kube::api::{Patch, PatchParams};
use serde_json::json;

use crate::aws::Aws;
use crate::kubelet::{PodRecord, Records, condition};
use crate::millis;

pub async fn run(pods: Api<Pod>, records: Arc<Mutex<Records>>, aws: Aws, app: String, lag: Duration) {
    let endpoints = || -> Vec<PodRecord> {
        let is_wanted = |pod: &&PodRecord| {
            pod.app == app && pod.is_running() && (pod.ready || pod.containers_ready && !pod.gates.is_empty())
        };
        records.lock().unwrap().pods.values().filter(is_wanted).cloned().collect()
    };
    let addresses = || -> BTreeSet<String> { endpoints().into_iter().filter_map(|pod| pod.address).collect() };
    let mut checkpoint = BTreeSet::new();
    loop {
        tokio::time::sleep(millis(50)).await;
        if addresses() != checkpoint {
            tokio::time::sleep(lag).await;
            checkpoint = addresses();
            let mut account = aws.account();
            let balancer = account.balancer(&app);
            let port = balancer.port;
            let registered: BTreeSet<String> = balancer
                .targets
                .iter()
                .filter(|target| target.deregistered.is_none())
                .map(|target| target.id.clone())
                .collect();
            registered.difference(&checkpoint).for_each(|address| balancer.deregister(address, port));
            checkpoint.difference(&registered).for_each(|address| balancer.register(address, port));
        }
        for pod in endpoints().into_iter().filter(|pod| pod.first_ready.is_none()) {
            if aws.account().balancer(&app).healthy().contains(pod.address.as_ref().unwrap()) {
                let patch = Patch::Strategic(json!({"status": {"conditions": [condition(&pod.gates[0], true)]}}));
                let _ = pods.patch_status(&pod.name, &PatchParams::default(), &patch).await;
            }
        }
    }
}
