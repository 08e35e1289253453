//! What an agent does beside its drain once it has started: its checks, the first discovery, and the fleet's chores.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use serde_json::{Map, Value};
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::load_balancers::LoadBalancers;
use super::{consul_sweep, recheck};
use crate::check;
use crate::config::{Config, shared};
use crate::model::time::seconds;
use crate::model::{Instance, Node};
use crate::services::{Services, candidates};

/// A fleet's checks and its first discovery are spread over this long. Notices are heard from the first moment.
const SPREAD: Duration = seconds(15);
/// Checks that have failed are run again about this often.
const RETRY_INTERVAL: Duration = seconds(300);

pub struct StartUp {
    services: Arc<Services>,
    instance: Instance,
    node: Option<String>,
    dry_run: bool,
    recheck_interval: Duration,
    flags: Map<String, Value>,
    /// This agent's place in the spread.
    pub pause: Duration,
}

impl StartUp {
    pub fn new(services: Arc<Services>, instance: Instance, config: &Config) -> Self {
        let (node, flags) = (config.node_name.clone(), config.flags.clone());
        Self {
            services,
            instance,
            node,
            dry_run: config.dry_run,
            recheck_interval: config.recheck_interval,
            flags,
            pause: SPREAD.mul_f64(fastrand::f64()),
        }
    }

    pub async fn run(self, load_balancers: LoadBalancers) {
        let Self { services, instance, dry_run, .. } = &self;
        sleep(self.pause).await;
        let _sweeper = JoinSet::from_iter((!dry_run).then(|| consul_sweep::run(services.clone(), instance.id.clone())));
        let mut failed = self.check(&BTreeSet::new()).await;
        // Each try of a right is a deregistration, and the account has few of those. So only one agent makes them.
        if !dry_run && !candidates(&services.kubernetes).await.whole && load_balancers.discover_cluster(false).await {
            services.reporter.metrics.show_denied(&Box::pin(recheck::find_denied(services)).await);
        }
        tracing::debug!("start-up is over");
        let recheck = || recheck::run(services.clone(), load_balancers, instance.id.clone(), self.recheck_interval);
        let recheck = JoinSet::from_iter((!dry_run).then(recheck));
        while !failed.is_empty() {
            sleep(RETRY_INTERVAL.min(self.recheck_interval).mul_f64(0.5 + fastrand::f64())).await;
            failed = self.check(&failed).await;
        }
        recheck.join_all().await;
    }

    async fn check(&self, known: &BTreeSet<String>) -> BTreeSet<String> {
        let (kubernetes, node) = (&self.services.kubernetes, self.find_node().await);
        if let Some(node) = node.as_ref().filter(|_| !self.dry_run)
            && let Err(error) = shared::publish(kubernetes, &node.pool, &self.flags).await
        {
            tracing::debug!(%error, "cannot publish the settings");
        }
        Box::pin(check::at_start(&self.services, &self.instance, node.as_ref(), self.dry_run, known)).await
    }

    async fn find_node(&self) -> Option<Node> {
        let kubernetes = &self.services.kubernetes;
        match &self.node {
            Some(name) => kubernetes.node(name).await.ok()?,
            None => {
                // The agent labels its Node as it starts.
                for _ in 0..5 {
                    if let Some(node) = kubernetes.labelled_node(&self.instance.id).await.ok()? {
                        return Some(node);
                    }
                    sleep(seconds(1)).await;
                }
                None
            }
        }
    }
}
