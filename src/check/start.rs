//! The checks that an agent runs as it starts, of which a node pool shares the costly ones.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{Finding, Level, check_cloud, check_consul, cluster, rights};
use crate::model::names::fingerprint;
use crate::model::time::{Time, seconds};
use crate::model::{Event, Instance, Reason};
use crate::services::Services;

const SHARED_PREFIX: &str = "checks.";
/// However many agents of one node pool start, the account sees one round of checks in this long.
const SHARED_FOR: Duration = seconds(30);
/// An API server that is too busy to answer would only get more listings from an agent that checks alone.
const READ_RETRIES: u32 = 3;

/// A node pool's latest round of the checks that cost AWS calls or cluster-wide listings.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct SharedRound {
    at: Time,
    by: String,
    /// `None` while it is under way.
    findings: Option<Vec<Finding>>,
}

/// Runs the checks as an agent starts, and reports what fails.
pub async fn at_start(services: &Services, instance: &Instance, node: Option<&str>, dry_run: bool) {
    let kubernetes = &services.kubernetes;
    let found =
        if let Some(name) = node { kubernetes.node(name).await } else { kubernetes.labelled_node(&instance.id).await };
    let (node, pool) = found.ok().flatten().map(|node| (node.name, node.pool)).unzip();
    let mut findings = rights::check_rights(kubernetes).await;
    findings.extend(shared_round(services, instance, &pool.unwrap_or_default(), dry_run).await);
    findings.push(check_consul(services.consul.as_deref(), node.as_deref()).await);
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
async fn shared_round(services: &Services, instance: &Instance, pool: &str, dry_run: bool) -> Vec<Finding> {
    let (kubernetes, entry) = (&services.kubernetes, format!("{SHARED_PREFIX}{}", fingerprint(pool)));
    let read = |text: &String| serde_json::from_str::<SharedRound>(text).unwrap_or_default();
    let ours = |findings: Option<Vec<Finding>>| {
        json!(SharedRound { at: Time::now(), by: instance.id.clone(), findings }).to_string()
    };
    let pause = || tokio::time::sleep(seconds(1) + seconds(2).mul_f64(fastrand::f64()));
    let mut failures = 0;
    let discovery = loop {
        let config_map = match kubernetes.config_map().await {
            Ok(config_map) => config_map,
            Err(failure) if failure.code == 403 || failures == READ_RETRIES => break None,
            Err(_) => {
                failures += 1;
                pause().await;
                continue;
            }
        };
        let round = config_map
            .entries
            .get(&entry)
            .map(read)
            .filter(|round| Time::now() < round.at + SHARED_FOR && round.by != instance.id);
        match round {
            Some(SharedRound { by, findings: Some(mut findings), .. }) => {
                findings.iter_mut().for_each(|finding| finding.message.push_str(&format!(" (as checked on {by})")));
                return findings;
            }
            Some(_) => {}
            None => {
                let outdated = config_map
                    .entries
                    .iter()
                    .filter(|(key, text)| key.starts_with(SHARED_PREFIX) && Time::now() >= read(text).at + SHARED_FOR);
                let mut claim: Value = outdated.map(|(key, _)| (key.clone(), Value::Null)).collect();
                claim[&entry] = json!(ours(None));
                if dry_run
                    || !kubernetes.post(claim, Some(config_map.version)).await.is_err_and(|failure| failure.code == 409)
                {
                    break crate::fleet::discovery::published(&config_map);
                }
            }
        }
        pause().await;
    };
    let (mut findings, cluster) =
        tokio::join!(check_cloud(services, instance, discovery.as_ref()), cluster::check_cluster(kubernetes));
    findings.extend(cluster.findings);
    if !dry_run {
        let notable = findings.iter().filter(|finding| finding.level >= Level::Warning).cloned().collect();
        let _ = kubernetes.post(json!({entry: ours(Some(notable))}), None).await;
    }
    findings
}
