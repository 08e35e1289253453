//! The checks that an agent runs as it starts, of which a node pool shares the costly ones.

use std::sync::Arc;

use futures::FutureExt;
use serde::Deserialize;
use serde_json::json;
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};

use super::{Finding, Level, check_cloud, check_consul, cluster, rights};
use crate::driver::drive;
use crate::fleet::checks::{self, Call, SharedChecks};
use crate::model::names::SHARED;
use crate::model::{Event, Instance, Office, Reason};
use crate::services::{Services, candidates};

/// Runs the checks as an agent starts, and reports what fails.
pub async fn at_start(services: &Arc<Services>, instance: &Instance, node: Option<&str>, dry_run: bool) {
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
async fn shared_round(services: &Arc<Services>, instance: &Instance, pool: &str, dry_run: bool) -> Vec<Finding> {
    let ((events, inbox), (findings, mut found)) = (unbounded_channel(), unbounded_channel());
    let io = Io { services: services.clone(), instance: instance.clone(), events, findings };
    let machine = SharedChecks::new(&instance.id, pool, !dry_run, fastrand::u64(..));
    let collected = async {
        let mut all = Vec::new();
        while let Some(Some(findings)) = found.recv().await {
            all.extend(findings);
        }
        all
    };
    tokio::select! {
        never = drive(machine, inbox, |call| Some(io.clone().call(call).boxed()), |()| async {}.boxed()) => match never {},
        all = collected => all,
    }
}

#[derive(Clone)]
struct Io {
    services: Arc<Services>,
    instance: Instance,
    events: UnboundedSender<checks::Event>,
    /// `None` ends the round.
    findings: UnboundedSender<Option<Vec<Finding>>>,
}

impl Io {
    async fn call(self, call: Call) {
        let kubernetes = &self.services.kubernetes;
        let event = match call {
            Call::Lease(call) => checks::Event::Lease(kubernetes.call_lease(Office::CHECKS, call).await),
            Call::Read => {
                let read = kubernetes.config_map(SHARED).await;
                checks::Event::Read(read.map(|shared| shared.entries).map_err(|failure| failure.code == 403))
            }
            Call::Check => {
                let findings = Box::pin(self.check()).await;
                let notable = json!(Vec::from_iter(findings.iter().filter(|finding| finding.level >= Level::Warning)));
                let _ = self.findings.send(Some(findings));
                checks::Event::Checked(notable)
            }
            Call::Publish(entries) => {
                let _ = kubernetes.post(SHARED, entries, None).await;
                checks::Event::Published
            }
            Call::Finish(theirs) => {
                let (by, findings) = theirs.unwrap_or_default();
                let mut findings = Vec::<Finding>::deserialize(findings).unwrap_or_default();
                findings.iter_mut().for_each(|finding| finding.message.push_str(&format!(" (as checked on {by})")));
                return [Some(findings), None].into_iter().for_each(|part| drop(self.findings.send(part)));
            }
        };
        let _ = self.events.send(event);
    }

    async fn check(&self) -> Vec<Finding> {
        let (kubernetes, known) = (&self.services.kubernetes, candidates(&self.services.kubernetes).await);
        let (cloud, cluster) =
            tokio::join!(check_cloud(&self.services, &self.instance, &known), cluster::check_cluster(kubernetes));
        [cloud, cluster.findings].concat()
    }
}
