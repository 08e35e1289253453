//! What a drain would do to a node's pods, going by Kubernetes alone.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Result, ensure};

use super::plan::settle;
use super::{config_from, engine};
use crate::aws::Aws;
use crate::config::cli::Settings;
use crate::k8s::Kubernetes;
use crate::model::names::SHARED;
use crate::model::notice::Notice;
use crate::model::{Instance, Node, Observation};
use crate::plan::PodForecast;
use crate::report::Reporter;
use crate::services::Services;

pub const NODES_AT_ONCE: usize = 8;

pub struct Forecaster<'a> {
    kubernetes: &'a Kubernetes,
    /// Every engine has one, though these never call it.
    aws: Aws,
    /// The shared ConfigMap's, with the agents' settings.
    entries: BTreeMap<String, String>,
}

impl<'a> Forecaster<'a> {
    pub async fn new(kubernetes: &'a Kubernetes) -> Self {
        let entries = kubernetes.config_map(SHARED).await.unwrap_or_default().entries;
        Self { kubernetes, aws: Aws::connect_in(None).await, entries }
    }

    pub async fn pods_of(&self, node: &Node, notice: Notice) -> Result<Vec<PodForecast>> {
        let (config, _) = config_from(&self.entries, &node.pool, &Settings::default())?;
        let instance = Instance { id: node.instance_id().unwrap_or_default().to_owned(), ..Instance::default() };
        let services = Services {
            policy: config.policy,
            // Each node's watches may fill a connection.
            kubernetes: self.kubernetes.on_new_connection(),
            aws: self.aws.clone(),
            imds: None,
            consul: config.consul,
            reporter: Reporter::default(),
        };
        let mut engine = engine(Arc::new(services), instance, &node.name, true);
        engine.books.only_kubernetes = true;
        let _ = engine.observer().send(Observation::Heard(notice));
        settle(&mut engine).await;
        ensure!(engine.books.plan.ready, "cannot read the pods of {}", node.name);
        Ok(engine.books.plan.forecasts)
    }
}
