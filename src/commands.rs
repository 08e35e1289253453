//! The commands for people. Each returns whether all is well.

pub mod check;
pub mod drain;
mod forecast;
pub mod history;
pub mod iam_policy;
pub mod migrate;
pub mod pause;
pub mod plan;
mod print;
pub mod prune;
pub mod setup;
pub mod status;
pub mod undrain;

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use clap::CommandFactory;
use futures::{StreamExt, TryStreamExt};
use serde_json::{Map, Value};

use crate::agent::engine::Engine;
use crate::agent::load_balancers::LoadBalancers;
use crate::config::cli::{AgentSettings, NodeChoice, Settings};
use crate::config::{Config, parse_name, shared};
use crate::k8s::{Access, Kubernetes};
use crate::model::names::SHARED;
use crate::model::{Instance, Mistake, Node, NodeIdentity};
use crate::report::Reporter;
use crate::services::Services;

pub fn completions(shell: clap_complete::Shell) {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut crate::config::cli::Cli::command(), "lastcall", &mut script);
    print::line(String::from_utf8_lossy(&script).trim_end());
}

/// Connects in the agents' namespace. With `is_needed`, a namespace that has no agents is a mistake.
async fn connect_to_agents(access: &Access, is_needed: bool) -> Result<Kubernetes> {
    let kubernetes = Kubernetes::connect(access).await?;
    if access.namespace.is_some() && !is_needed {
        return Ok(kubernetes);
    }
    let found = Vec::from_iter(kubernetes.agent_namespaces().await);
    match (&found[..], kubernetes.namespace()) {
        (_, own) if found.iter().any(|namespace| namespace == own) => Ok(kubernetes),
        ([only], _) if access.namespace.is_none() => Ok(kubernetes.in_namespace(only.clone())),
        _ if !is_needed => Ok(kubernetes),
        ([], _) if access.namespace.is_some() => Ok(kubernetes),
        // An agent's own identity may not list, and an API server that is down is to be named as such.
        ([], _) if kubernetes.config_map(SHARED).await?.version > 0 => Ok(kubernetes),
        ([], _) => bail!(Mistake("found no lastcall agents; name their namespace with --namespace".into())),
        (_, own) => bail!(Mistake(format!(
            "namespace {own} has no lastcall agents; use --namespace with one of {}",
            found.join(", ")
        ))),
    }
}

/// The settings of that node pool's agents, but for those in `own`. Also returns the flags that came from the agents.
async fn agents_config(kubernetes: &Kubernetes, pool: &str, own: &Settings) -> Result<(Config, Map<String, Value>)> {
    config_from(&kubernetes.config_map(SHARED).await.unwrap_or_default().entries, pool, own)
}

fn config_from(entries: &BTreeMap<String, String>, pool: &str, own: &Settings) -> Result<(Config, Map<String, Value>)> {
    let (settings, theirs) = shared::fill_in(entries, pool, own)?;
    Ok((Config::from_environment(&settings, &AgentSettings::default())?, theirs))
}

async fn services(config: &Config, kubernetes: Kubernetes, region: Option<String>) -> Arc<Services> {
    Services::connect(config, kubernetes, None, region, Reporter::default()).await
}

/// A command makes its own load balancer calls, and takes no part in the fleet's.
fn engine(services: Arc<Services>, instance: Instance, node: &str, dry_run: bool) -> Engine {
    let load_balancers = LoadBalancers::start(services.clone(), &instance, false);
    Engine::new(services, &load_balancers, instance, NodeIdentity::Named(node.to_owned()), dry_run)
}

fn node_name(name: &str) -> Result<String, Mistake> {
    parse_name(name).map_err(|why| Mistake(format!("\"{}\" is {why}", name.escape_debug())))
}

/// At least one.
async fn chosen_nodes(kubernetes: &Kubernetes, choice: &NodeChoice) -> Result<Vec<Node>> {
    let Some(selector) = &choice.selector else { return named_nodes(kubernetes, &choice.names).await };
    let nodes = selected_nodes(kubernetes, selector).await?;
    ensure!(!nodes.is_empty(), Mistake(format!("no Node matches the selector {selector}")));
    Ok(nodes)
}

async fn named_node(kubernetes: &Kubernetes, name: &str) -> Result<Node> {
    let name = node_name(name)?;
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
