//! What a deadline would force, and the question whether to go on.

use std::time::Duration;

use anyhow::{Result, bail};
use futures::{StreamExt, TryStreamExt};
use serde::Serialize;

use crate::commands::plan::settle;
use crate::commands::print::{self, plain};
use crate::commands::{agents_config, engine, services};
use crate::config::cli::Settings;
use crate::k8s::Kubernetes;
use crate::model::notice::{Cause, Notice, Source};
use crate::model::time::{Time, spell};
use crate::model::{Instance, Mistake, Node, Observation, counted};
use crate::plan::{Method, PodForecast};

const PARALLEL_NODES: usize = 8;

#[derive(Serialize)]
pub struct Forced {
    node: String,
    pod: String,
    in_seconds: u64,
    why: String,
}

pub async fn forced_pods(kubernetes: &Kubernetes, nodes: &[Node], within: Duration) -> Result<Vec<Forced>> {
    let each = futures::stream::iter(nodes).map(|node| of_node(kubernetes, node, within));
    each.buffered(PARALLEL_NODES).try_concat().await
}

/// Only Kubernetes is asked, so a pod whose move depends on AWS or Consul is listed too.
async fn of_node(kubernetes: &Kubernetes, node: &Node, within: Duration) -> Result<Vec<Forced>> {
    let (config, _) = agents_config(kubernetes, node, &Settings::default()).await?;
    let instance = Instance { id: node.instance_id().unwrap_or_default().to_owned(), ..Instance::default() };
    let mut engine =
        engine(services(&config, kubernetes.clone(), node.region.clone()).await, instance, &node.name, true);
    engine.books.only_kubernetes = true;
    let now = Time::now();
    let _ =
        engine.observer().send(Observation::Heard(Notice::new(Cause::Requested, Source::Host, now).due(now + within)));
    settle(&mut engine).await;
    if !engine.books.plan.ready {
        bail!("cannot read the pods of {}", node.name);
    }
    let forced = |forecast: &PodForecast| {
        let left = forecast.last_moment?.since(now);
        let why = match forecast.expected {
            _ if forecast.method == Method::Stay || forecast.is_stopping => return None,
            _ if forecast.held_for_traffic => format!("{}; it waits for the node's load balancers", forecast.why),
            Some(expected) if expected < left => return None,
            _ => forecast.why.clone(),
        };
        Some(Forced { node: node.name.clone(), pod: forecast.pod.to_string(), in_seconds: left.as_secs(), why })
    };
    Ok(engine.books.plan.forecasts.iter().filter_map(forced).collect())
}

/// The list and the question go to stderr, so that they show while the result goes to a pipe.
pub fn confirm(forced: &[Forced], within: Duration) -> Result<bool> {
    print::progress(match forced.len() {
        0 => "No pod is expected to be forced.".to_owned(),
        count => format!("{} may be deleted, whatever a PodDisruptionBudget says:", counted(count, "pod")),
    });
    for Forced { node, pod, in_seconds, why } in forced {
        print::progress(plain(&format!("  {pod} on {node}, in {}: {why}", spell(Duration::from_secs(*in_seconds)))));
    }
    print::progress(format!("Delete any pod that has not moved in time for a deadline of {}? [y/N]", spell(within)));
    let mut answer = String::new();
    if std::io::stdin().read_line(&mut answer)? == 0 {
        bail!(Mistake("--deadline needs an answer, or --yes; nothing was changed".into()));
    }
    Ok(matches!(answer.trim().to_lowercase().as_str(), "y" | "yes"))
}
