//! Clears away the catalog entries of nodes that died without a drain.
//!
//! The holder of a Lease watches the Nodes' names, and keeps them in a ConfigMap so that its successor can
//! tell which have gone meanwhile. Only those names are ever cleared: another cluster may share this Consul.

mod node_list;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use futures::StreamExt;

use serde_json::json;
use tokio::sync::watch;
use tokio::time::sleep;

use self::node_list::{Known, NodeList};
use crate::consul::Consul;
use crate::k8s::Kubernetes;
use crate::k8s::shared::CONSUL;
use crate::model::TRANSACTION;
use crate::model::time::{Time, millis, seconds};
use crate::services::Services;

const ENTRY: &str = "nodes";
const ROUND: Duration = seconds(4);
/// However large the fleet, its agents try for the Lease about four times a second in all.
const TRY_SPACING: Duration = millis(500);
const QUICKEST_TRIES: Duration = seconds(10);
/// Keeps a round shorter than the Lease.
const NODES_A_ROUND: usize = 32;

pub async fn run(services: Arc<Services>, instance: String) {
    let (kubernetes, Some(consul)) = (services.kubernetes.sharing(CONSUL), &services.consul) else { return };
    let mut fleet = 0;
    loop {
        let attempt = async {
            // The list is large, and the fleet's size changes slowly.
            if fleet == 0 || fastrand::u32(..20) == 0 {
                fleet = recall(&kubernetes).await?.len() as u32;
            }
            match kubernetes.take_lease(&instance).await? {
                Some(lease) => lead(&kubernetes, consul, &instance, lease).await,
                None => Ok(()),
            }
        };
        if let Err(error) = attempt.await {
            services.reporter.metrics.failed("sweep_consul");
            tracing::warn!(error = format!("{error:#}"), "cannot look for dead nodes in Consul");
        }
        sleep((TRY_SPACING * fleet).max(QUICKEST_TRIES).mul_f64(fastrand::f64())).await;
    }
}

async fn recall(kubernetes: &Kubernetes) -> Result<BTreeSet<String>> {
    let known: Option<Known> =
        kubernetes.config_map().await?.entries.get(ENTRY).and_then(|text| serde_json::from_str(text).ok());
    Ok(known.unwrap_or_default().still_ours(Time::now()))
}

async fn lead(kubernetes: &Kubernetes, consul: &Consul, instance: &str, mut lease: u64) -> Result<()> {
    let (sender, _) = watch::channel(None::<BTreeMap<String, bool>>);
    let rounds = async {
        let mut nodes = NodeList::new(recall(kubernetes).await?);
        loop {
            let now = Time::now();
            sender.send_modify(|seen| seen.iter_mut().for_each(|seen| nodes.take_in(seen, now)));
            let mut due = nodes.due(now);
            fastrand::shuffle(&mut due);
            let attempts =
                due.into_iter().take(NODES_A_ROUND).map(async |node| (clear(kubernetes, consul, &node).await, node));
            for (result, node) in
                futures::stream::iter(attempts).buffer_unordered(NODES_A_ROUND / 2).collect::<Vec<_>>().await
            {
                if let Err(error) = &result {
                    tracing::warn!(node, error = format!("{error:#}"), "cannot clear a dead node out of Consul");
                }
                nodes.attempted(&node, result.is_ok(), now);
            }
            if let Some(known) = nodes.unsaved(now) {
                kubernetes.post(json!({ENTRY: json!(known).to_string()}), None).await?;
            }
            let Some(renewed) = kubernetes.pass_lease(lease, Some(instance)).await? else { return Ok(()) };
            lease = renewed;
            sleep(ROUND).await;
        }
    };
    tokio::select! {
        failure = kubernetes.follow_node_names(&sender) => Err(failure.into()),
        lost = rounds => lost,
    }
}

async fn clear(kubernetes: &Kubernetes, consul: &Consul, node: &str) -> Result<()> {
    // Its instances, then the node, then a look that finds nothing; and room for a conflict or two.
    for _ in 0..5 {
        let listing = consul.listing(node, false).await?;
        ensure!(!listing.filtered, "an ACL hides part of its listing");
        let changes = listing.clearance();
        if changes.is_empty() || kubernetes.node(node).await?.is_some() {
            return Ok(());
        }
        for batch in changes.chunks(TRANSACTION) {
            consul.change(batch).await?;
        }
        tracing::info!(node, entries = changes.len(), "removed a dead node's entries from Consul");
    }
    anyhow::bail!("its entries keep changing")
}
