//! Sets, reads and lifts the pause of the cluster and of Nodes.

use kube::api::DeleteParams;
use serde::de::IgnoredAny;
use serde_json::json;

use super::raw::{Nothing, Raw, core};
use super::{Failure, Kubernetes, path};
use crate::model::Node;
use crate::model::names::{PAUSE, PAUSED};
use crate::model::time::Time;

impl Kubernetes {
    /// Since when the cluster has been paused, if it is.
    pub async fn cluster_pause(&self) -> Result<Option<Time>, Failure> {
        let found = self.get::<Raw<Nothing, Nothing>>(&core("ConfigMap"), self.namespace(), PAUSE).await?;
        Ok(found.map(|raw| raw.metadata.creation_timestamp.map(|at| Time::of_api_server(at.0)).unwrap_or_default()))
    }

    /// Returns whether that changed anything.
    pub async fn set_cluster_pause(&self, is_paused: bool) -> Result<bool, Failure> {
        let kind = core("ConfigMap");
        let answer: Result<IgnoredAny, Failure> = match is_paused {
            true => self.create(&kind, self.namespace(), &json!({"metadata": {"name": PAUSE}})).await,
            false => self.send(path(&kind, self.namespace()).delete(PAUSE, &DeleteParams::default())).await,
        };
        match answer {
            Err(Failure { code, .. }) if code == if is_paused { 409 } else { 404 } => Ok(false),
            answer => answer.map(|_| true),
        }
    }

    pub async fn paused_nodes(&self) -> Result<Vec<Node>, Failure> {
        self.nodes(PAUSED, |node| node.paused.then_some(node)).await
    }

    pub async fn set_node_pause(&self, node: &str, since: Option<Time>) -> Result<(), Failure> {
        let metadata = json!({"labels": {PAUSED: since.map(|_| "true")}, "annotations": {PAUSED: since}});
        self.patch_node(node, metadata).await.map(drop)
    }
}
