//! What a drain would do to a node's pods, going by Kubernetes alone.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};

use super::plan::settle;
use super::{config_from, engine, services};
use crate::config::cli::Settings;
use crate::k8s::Kubernetes;
use crate::model::names::SHARED;
use crate::model::notice::Notice;
use crate::model::{Instance, Node, Observation};
use crate::plan::PodForecast;

pub const NODES_AT_ONCE: usize = 8;

pub struct Forecaster<'a> {
    kubernetes: &'a Kubernetes,
    /// The shared ConfigMap's, with the agents' settings.
    entries: BTreeMap<String, String>,
}

impl<'a> Forecaster<'a> {
    pub async fn new(kubernetes: &'a Kubernetes) -> Self {
        Self { kubernetes, entries: kubernetes.config_map(SHARED).await.unwrap_or_default().entries }
    }

    pub async fn pods_of(&self, node: &Node, notice: Notice) -> Result<Vec<PodForecast>> {
        let (config, _) = config_from(&self.entries, &node.pool, &Settings::default())?;
        let instance = Instance { id: node.instance_id().unwrap_or_default().to_owned(), ..Instance::default() };
        // Each node's watches may fill a connection.
        let services = services(&config, self.kubernetes.on_new_connection(), node.region.clone()).await;
        let mut engine = engine(services, instance, &node.name, true);
        engine.books.only_kubernetes = true;
        let _ = engine.observer().send(Observation::Heard(notice));
        settle(&mut engine).await;
        ensure!(engine.books.plan.ready, "cannot read the pods of {}", node.name);
        Ok(engine.books.plan.forecasts)
    }
}
