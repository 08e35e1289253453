//! What a deadline would force, and the question whether to go on.

use std::time::Duration;

use anyhow::Result;
use futures::{StreamExt, TryStreamExt};
use serde::Serialize;

use crate::commands::forecast::{Forecaster, NODES_AT_ONCE};
use crate::commands::print::{self, plain};
use crate::k8s::Kubernetes;
use crate::model::notice::{Cause, Notice, Source};
use crate::model::time::{Time, spell};
use crate::model::{Node, counted};
use crate::plan::{Method, PodForecast};

#[derive(Serialize)]
pub struct Forced {
    node: String,
    pod: String,
    in_seconds: u64,
    why: String,
}

pub async fn forced_pods(kubernetes: &Kubernetes, nodes: &[Node], within: Duration) -> Result<Vec<Forced>> {
    let forecaster = Forecaster::new(kubernetes).await;
    let each = futures::stream::iter(nodes).map(|node| of_node(&forecaster, node, within));
    each.buffered(NODES_AT_ONCE).try_concat().await
}

/// Only Kubernetes is asked, so a pod whose move depends on AWS or Consul is listed too.
async fn of_node(forecaster: &Forecaster<'_>, node: &Node, within: Duration) -> Result<Vec<Forced>> {
    let now = Time::now();
    let forecasts =
        forecaster.pods_of(node, Notice::new(Cause::Requested, Source::Host, now).due(now + within)).await?;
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
    Ok(forecasts.iter().filter_map(forced).collect())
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
    print::confirm(
        &format!("Delete any pod that has not moved in time for a deadline of {}?", spell(within)),
        "--deadline",
    )
}
