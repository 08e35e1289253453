//! The commands for people. Each returns whether all is well.

pub mod check;
pub mod drain;
pub mod iam_policy;
pub mod plan;
mod print;
pub mod prune;
pub mod status;
pub mod undrain;

use std::sync::Arc;

use anyhow::Result;
use clap::CommandFactory;
use futures::{StreamExt, TryStreamExt};

use crate::agent::engine::Engine;
use crate::agent::load_balancers::LoadBalancers;
use crate::config::{Config, parse_name};
use crate::k8s::Kubernetes;
use crate::model::Node;
use crate::model::{Instance, NodeIdentity};
use crate::report::Reporter;
use crate::services::Services;

/// A mistake in the command line or the settings.
#[derive(Debug)]
pub struct Mistake(pub String);

impl std::fmt::Display for Mistake {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str(&self.0)
    }
}

impl std::error::Error for Mistake {}

pub fn completions(shell: clap_complete::Shell) {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut crate::config::cli::Cli::command(), "lastcall", &mut script);
    print::line(String::from_utf8_lossy(&script).trim_end());
}

async fn services(config: &Config, kubernetes: Kubernetes, region: Option<String>) -> Arc<Services> {
    Services::connect(config, kubernetes, None, region, Reporter::default()).await
}

/// A command makes its own load balancer calls, and takes no part in the fleet's.
fn engine(services: Arc<Services>, instance: Instance, node: &str, dry_run: bool) -> Engine {
    let load_balancers = LoadBalancers::start(services.clone(), &instance, false);
    Engine::new(services, &load_balancers, instance, NodeIdentity::Named(node.to_owned()), dry_run)
}

async fn named_node(kubernetes: &Kubernetes, name: &str) -> Result<Node> {
    let name = parse_name(name).map_err(|why| Mistake(format!("\"{name}\" is {why}")))?;
    Ok(kubernetes.node(&name).await?.ok_or_else(|| Mistake(format!("there is no Node {name}")))?)
}

/// Each Node once. Nothing is returned unless all of them exist.
async fn named_nodes(kubernetes: &Kubernetes, names: &[String]) -> Result<Vec<Node>> {
    let mut nodes: Vec<Node> =
        futures::stream::iter(names).map(|name| named_node(kubernetes, name)).buffered(16).try_collect().await?;
    let mut seen = std::collections::BTreeSet::new();
    nodes.retain(|node| seen.insert(node.name.clone()));
    Ok(nodes)
}

async fn selected_nodes(kubernetes: &Kubernetes, selector: &str) -> Result<Vec<Node>> {
    match kubernetes.nodes(selector, Some).await {
        Err(failure) if failure.code == 400 => Err(Mistake(format!("--selector: {failure}")).into()),
        nodes => Ok(nodes?),
    }
}
