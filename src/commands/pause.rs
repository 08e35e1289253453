//! `lastcall pause` and `lastcall resume`.

use anyhow::Result;
use futures::{StreamExt, TryStreamExt};
use serde_json::json;

use super::{chosen_nodes, connect_to_agents, print};
use crate::config::cli::{Format, NodeChoice};
use crate::k8s::{Access, Kubernetes};
use crate::model::time::Time;
use crate::model::{Node, counted};

const PARALLEL_NODES: usize = 32;

pub async fn pause(access: &Access, choice: &NodeChoice, format: Format) -> Result<bool> {
    let kubernetes = connect_to_agents(access, choice.is_empty()).await?;
    if choice.is_empty() {
        kubernetes.set_cluster_pause(true).await?;
    } else {
        let nodes = chosen_nodes(&kubernetes, choice).await?;
        set(&kubernetes, nodes.iter().filter(|node| !node.paused), Some(Time::now())).await?;
    }
    show(&kubernetes, format).await
}

pub async fn resume(access: &Access, choice: &NodeChoice, all: bool, format: Format) -> Result<bool> {
    let kubernetes = connect_to_agents(access, choice.is_empty()).await?;
    if choice.is_empty() {
        kubernetes.set_cluster_pause(false).await?;
    }
    let nodes = match (all, choice.is_empty()) {
        (true, _) => kubernetes.paused_nodes().await?,
        (_, true) => Vec::new(),
        _ => chosen_nodes(&kubernetes, choice).await?,
    };
    set(&kubernetes, nodes.iter().filter(|node| node.paused), None).await?;
    show(&kubernetes, format).await
}

async fn set(kubernetes: &Kubernetes, nodes: impl Iterator<Item = &Node>, since: Option<Time>) -> Result<()> {
    let writes = futures::stream::iter(nodes).map(|node| kubernetes.set_node_pause(&node.name, since));
    Ok(writes.buffer_unordered(PARALLEL_NODES).try_collect().await?)
}

/// All that is paused now, so that nobody takes one `resume` for the end of every pause.
async fn show(kubernetes: &Kubernetes, format: Format) -> Result<bool> {
    let (cluster, nodes) = tokio::try_join!(kubernetes.cluster_pause(), kubernetes.paused_nodes())?;
    let names: Vec<&str> = nodes.iter().map(|node| node.name.as_str()).collect();
    if format == Format::Json {
        print::json(&json!({"cluster_paused_since": cluster, "paused_nodes": names}));
        return Ok(true);
    }
    if cluster.is_some() {
        print::line("The cluster is paused. lastcall resume ends that.");
    }
    if !names.is_empty() {
        let count = counted(names.len(), "node");
        print::line(format!("{count} paused: {}. lastcall resume NODE, or --all, ends that.", names.join(", ")));
    }
    print::line(match cluster.is_some() || !names.is_empty() {
        true => "A drain whose deadline is near, as under a spot notice, still goes on.",
        false => "Nothing is paused.",
    });
    Ok(true)
}
