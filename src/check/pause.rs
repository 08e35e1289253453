//! A pause that may have been forgotten.

use super::Finding;
use crate::k8s::Kubernetes;
use crate::model::counted;
use crate::model::time::{Time, spell};

pub async fn check_pause(kubernetes: &Kubernetes) -> Finding {
    let age =
        |since: Option<Time>| since.map(|at| format!(" for {}", spell(Time::now().since(at)))).unwrap_or_default();
    let fix = "lastcall resume --all, once the incident is over";
    match tokio::try_join!(kubernetes.cluster_pause(), kubernetes.paused_nodes()) {
        Err(failure) => Finding::skipped("Pause", failure),
        Ok((since @ Some(_), _)) => {
            Finding::warning("Pause", format!("the cluster has been paused{}", age(since)), fix)
        }
        Ok((None, nodes)) => match nodes.iter().min_by_key(|node| node.paused_since) {
            None => Finding::ok("Pause", "nothing is paused"),
            Some(oldest) => {
                let (count, age) = (counted(nodes.len(), "node"), age(oldest.paused_since));
                Finding::warning("Pause", format!("{count} paused, such as {}{age}", oldest.name), fix)
            }
        },
    }
}
