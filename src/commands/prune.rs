//! `lastcall consul prune`.

use anyhow::Result;
use futures::{StreamExt, TryStreamExt};
use serde_json::json;

use super::print;
use crate::config::Config;
use crate::config::cli::Format;
use crate::model::Mistake;
use crate::model::{ConsulListing, Outcome, VirtualNode, counted};

const PARALLEL_NODES: usize = 16;

pub async fn run(config: Config, remove: bool, format: Format) -> Result<bool> {
    let consul = config.consul.ok_or_else(|| Mistake("CONSUL_HTTP_ADDR is not set".into()))?;
    let (mut names, _) = consul.nodes_with("synthetic-node:true").await?;
    names.retain(|name| name.ends_with("-virtual"));
    let inspect = async |name: &String| {
        let ConsulListing { virtual_node, .. } = consul.virtual_node(name).await?;
        // Each is removed straight after its own listing, so that nothing is added in between.
        let result = match virtual_node.as_ref().and_then(VirtualNode::removal) {
            Some(_) if !remove => "empty",
            Some(removal) if consul.change(std::slice::from_ref(&removal)).await? == Outcome::Done => "removed",
            None if virtual_node.is_some_and(|node| node.services.is_none()) => "unknown",
            _ => "in use",
        };
        anyhow::Ok((name.clone(), result))
    };
    let results: Vec<(String, &str)> =
        futures::stream::iter(&names).map(inspect).buffered(PARALLEL_NODES).try_collect().await?;
    let named =
        |wanted: &str| results.iter().filter(|(_, result)| *result == wanted).map(|(name, _)| name).collect::<Vec<_>>();
    let (empty, removed, unknown) = (named("empty"), named("removed"), named("unknown"));

    if format == Format::Json {
        print::json(&json!({"empty": empty, "removed": removed, "unknown": unknown}));
    } else {
        empty.iter().chain(&removed).for_each(|name| print::line(print::plain(name)));
        print::progress(match (remove, empty.len()) {
            (true, _) => format!("Removed {}.", counted(removed.len(), "empty virtual node")),
            (false, 0) => "No virtual node is known to be empty.".to_owned(),
            (false, count) => format!("{}; --yes removes them.", counted(count, "empty virtual node")),
        });
        if !unknown.is_empty() {
            print::progress(format!(
                "Left {} whose services an ACL may hide; see docs/consul.md.",
                counted(unknown.len(), "node")
            ));
        }
    }
    Ok(unknown.is_empty())
}
