//! The checks that an agent runs as it starts, of which a node pool shares the costly ones.

use std::sync::Arc;

use futures::FutureExt;
use serde::Deserialize;
use serde_json::json;

use super::cloud::check_cloud;
use super::consul::check_consul;
use super::host::{check_clocks, check_confinement};
use super::shared::share;
use super::{Finding, Level, cluster, rights};
use crate::fleet::checks::{Outcome, SharedChecks, Topic};
use crate::model::{Event, Instance, Reason};
use crate::services::{Services, candidates};

/// Runs the checks as an agent starts, and reports what fails.
pub async fn at_start(services: &Arc<Services>, instance: &Instance, node: Option<&str>, dry_run: bool) {
    let kubernetes = &services.kubernetes;
    let found =
        if let Some(name) = node { kubernetes.node(name).await } else { kubernetes.labelled_node(&instance.id).await };
    let (node, pool) = found.ok().flatten().map(|node| (node.name, node.pool)).unzip();
    let mut findings = rights::check_rights(kubernetes).await;
    findings.extend(shared_round(services, instance, pool.unwrap_or_default(), dry_run).await);
    findings.push(check_consul(services.consul.as_deref(), node.as_deref()).await);
    findings.push(check_clocks());
    if let Some(node) = &node {
        findings.push(check_confinement(kubernetes, node).await);
    }
    let failed = findings.iter().filter(|finding| finding.level == Level::Failed).count();
    services.reporter.metrics.checks_failed.set(failed as i64);
    for Finding { check, level, message, fix } in &findings {
        match level {
            Level::Failed => {
                let event = Event::new(
                    Reason::CheckFailed,
                    format!("{check}: {message}; {}", fix.as_deref().unwrap_or_default()),
                );
                let topic = format!("{} {check} {message}", instance.id);
                services
                    .reporter
                    .report(&services.kubernetes, &instance.id, node.as_deref().filter(|_| !dry_run), &event.on(topic))
                    .await;
            }
            Level::Warning => tracing::warn!(check, mend = fix, "{message}"),
            Level::Ok | Level::Skipped => tracing::debug!(check, "{message}"),
        }
    }
    tracing::info!(failed, "start-up checks are done");
}

/// Runs the costly checks if no agent of the pool has just now, and otherwise repeats what that agent found.
async fn shared_round(services: &Arc<Services>, instance: &Instance, pool: String, dry_run: bool) -> Vec<Finding> {
    let machine = SharedChecks::new(&instance.id, Topic::StartUp(pool), !dry_run, fastrand::u64(..));
    let (ours, instance) = (services.clone(), instance.clone());
    let check = async move {
        let known = candidates(&ours.kubernetes).await;
        let (cloud, cluster) =
            tokio::join!(check_cloud(&ours, &instance, &known), cluster::check_cluster(&ours.kubernetes));
        json!(Vec::from_iter(
            cloud.into_iter().chain(cluster.findings).filter(|finding| finding.level >= Level::Warning)
        ))
    };
    let Outcome { by, findings } = share(services, machine, check.boxed()).await;
    let mut findings = Vec::<Finding>::deserialize(findings).unwrap_or_default();
    let source = by.map(|by| format!(" (as checked on {by})")).unwrap_or_default();
    findings.iter_mut().for_each(|finding| finding.message.push_str(&source));
    findings
}
