//! Looks now and then for what the cluster has gained and its set-up does not cover: a load balancer outside the IAM
//! policy, or an Auto Scaling group with no hook.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use futures::FutureExt;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::load_balancers::LoadBalancers;
use crate::check::{self, load_balancer_rights};
use crate::fleet::checks::{SharedChecks, Topic};
use crate::inventory::{self, Nodes};
use crate::model::TargetGroup;
use crate::services::{Services, candidates};

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Uncovered {
    denied: Vec<TargetGroup>,
    /// `None` if they could not be read.
    groups_without_hook: Option<Vec<String>>,
}

/// Each agent shows the latest result, so that the alerts do not go with the node that found it.
pub async fn run(services: Arc<Services>, load_balancers: LoadBalancers, instance: String, interval: Duration) {
    loop {
        tokio::time::sleep(interval.mul_f64(0.5 + fastrand::f64())).await;
        let (ours, load_balancers) = (services.clone(), load_balancers.clone());
        let check = async move {
            let groups = Box::pin(find_groups_without_hook(&ours)).await;
            let groups_without_hook = groups.inspect_err(|error| tracing::warn!(%error, "cannot check the hooks")).ok();
            load_balancers.discover_cluster(true).await;
            json!(Uncovered { denied: find_denied(&ours).await, groups_without_hook })
        };
        let machine = SharedChecks::new(&instance, Topic::Recheck(interval), true, fastrand::u64(..));
        if let Ok(found) = Uncovered::deserialize(check::share(&services, machine, check.boxed()).await.findings) {
            let metrics = &services.reporter.metrics;
            metrics.show_denied(&found.denied);
            found.groups_without_hook.iter().for_each(|groups| metrics.show_groups_without_hook(groups));
        }
    }
}

pub async fn find_denied(services: &Services) -> Vec<TargetGroup> {
    let groups = load_balancer_rights::of_cluster(services, &candidates(&services.kubernetes).await).await;
    let denied = load_balancer_rights::denied(&services.aws, groups).await;
    for group in &denied {
        tracing::warn!(mend = check::IAM_FIX, "not allowed to deregister from {group}");
    }
    denied
}

async fn find_groups_without_hook(Services { kubernetes, aws, policy, .. }: &Services) -> Result<Vec<String>> {
    let mut groups = Nodes::read(kubernetes).await?.groups(aws).await?;
    groups.retain(|group| group.no_agent.is_none());
    let mut groups = inventory::with_hooks(aws, groups).await?;
    groups.retain(|(_, hooks)| policy.own_hook(&hooks.termination).is_none());
    let names: Vec<String> = groups.into_iter().map(|(group, _)| group.facts.name).collect();
    for name in &names {
        tracing::warn!(mend = "run lastcall setup", "Auto Scaling group {name} has no hook of lastcall's");
    }
    Ok(names)
}
