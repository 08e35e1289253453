//! The checks that an agent runs as it starts, of which a node pool shares the costly ones.

use std::collections::BTreeSet;
use std::sync::Arc;

use futures::FutureExt;
use serde::Deserialize;
use serde_json::json;

use super::cloud::{CLUSTER_NAME, check_cloud};
use super::consul::check_consul;
use super::host::{check_clocks, check_confinement};
use super::shared::share;
use super::{Finding, Level, cluster, rights};
use crate::fleet::checks::{Outcome, SharedChecks, Topic};
use crate::model::{Event, Instance, Node, Reason};
use crate::services::{Services, candidates};

/// Runs the checks, and returns the names of those that fail. It reports those that are not among `known` failures.
pub async fn at_start(
    services: &Arc<Services>,
    instance: &Instance,
    node: Option<&Node>,
    dry_run: bool,
    known: &BTreeSet<String>,
) -> BTreeSet<String> {
    let kubernetes = &services.kubernetes;
    let (node, pool) = node.map(|node| (node.name.as_str(), node.pool.clone())).unzip();
    let mut findings = rights::check_rights(kubernetes).await;
    findings.extend(shared_round(services, instance, pool.unwrap_or_default(), dry_run).await);
    findings.push(check_consul(services.consul.as_deref(), node).await);
    findings.push(check_clocks());
    if let Some(node) = node.filter(|_| !dry_run) {
        findings.push(check_confinement(kubernetes, node).await);
    }
    let failures = || findings.iter().filter(|finding| finding.level == Level::Failed);
    let failed = failures().count();
    services.reporter.metrics.checks_failed.set(failed as i64);
    for Finding { check, level, message, fix, .. } in &findings {
        match level {
            Level::Failed if !known.contains(check) => {
                let event = Event::new(
                    Reason::CheckFailed,
                    format!("{check}: {message}; {}", fix.as_deref().unwrap_or_default()),
                );
                let topic = format!("{} {check} {message}", instance.id);
                services.reporter.report(kubernetes, &instance.id, node.filter(|_| !dry_run), &event.on(topic)).await;
            }
            Level::Warning if known.is_empty() => tracing::warn!(check, mend = fix, "{message}"),
            _ => tracing::debug!(check, "{message}"),
        }
    }
    tracing::info!(failed, "start-up checks are done");
    failures().map(|finding| finding.check.clone()).collect()
}

/// Runs the costly checks if no agent of the pool has just now, and otherwise repeats what that agent found.
async fn shared_round(services: &Arc<Services>, instance: &Instance, pool: String, dry_run: bool) -> Vec<Finding> {
    let machine = SharedChecks::new(&instance.id, Topic::StartUp(pool), !dry_run, fastrand::u64(..));
    let (ours, instance) = (services.clone(), instance.clone());
    let check = async move {
        let known = candidates(&ours.kubernetes).await;
        let (cloud, cluster) =
            tokio::join!(check_cloud(&ours, &instance, &known), cluster::check_cluster(&ours.kubernetes));
        let is_shared = |finding: &Finding| finding.level >= Level::Warning || finding.check == CLUSTER_NAME;
        json!(Vec::from_iter(cloud.into_iter().chain(cluster.findings).filter(is_shared)))
    };
    let Outcome { by, findings } = share(services, machine, check.boxed()).await;
    let mut findings = Vec::<Finding>::deserialize(findings).unwrap_or_default();
    for name in findings.extract_if(.., |finding| finding.check == CLUSTER_NAME) {
        services.reporter.learn_cluster_name(name.message);
    }
    let source = by.map(|by| format!(" (as checked on {by})")).unwrap_or_default();
    findings.iter_mut().for_each(|finding| finding.message.push_str(&source));
    findings
}
