//! Looks now and then for a load balancer that has come to hold the cluster's nodes or pods, and that IAM does not cover.

use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use serde::Deserialize;
use serde_json::{Value, json};

use super::load_balancers::LoadBalancers;
use crate::check::{self, load_balancer_rights};
use crate::fleet::checks::{SharedChecks, Topic};
use crate::model::TargetGroup;
use crate::services::{Services, candidates};

/// Each agent shows the latest result, so that the alert does not go with the node that found it.
pub async fn run(services: Arc<Services>, load_balancers: LoadBalancers, instance: String, interval: Duration) {
    loop {
        tokio::time::sleep(interval.mul_f64(0.5 + fastrand::f64())).await;
        let (ours, load_balancers) = (services.clone(), load_balancers.clone());
        let check = async move {
            load_balancers.discover_cluster(true).await;
            find_denied(&ours).await
        };
        let machine = SharedChecks::new(&instance, Topic::Recheck(interval), true, fastrand::u64(..));
        show(&services, check::share(&services, machine, check.boxed()).await.findings);
    }
}

pub async fn find_denied(services: &Services) -> Value {
    let groups = load_balancer_rights::of_cluster(services, &candidates(&services.kubernetes).await).await;
    let denied = load_balancer_rights::denied(&services.aws, groups).await;
    for group in &denied {
        tracing::warn!(mend = check::IAM_FIX, "not allowed to deregister from {group}");
    }
    json!(denied)
}

pub fn show(services: &Services, denied: Value) {
    if let Ok(denied) = Vec::<TargetGroup>::deserialize(denied) {
        services.reporter.metrics.show_denied(&denied);
    }
}
