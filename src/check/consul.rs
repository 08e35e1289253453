//! Whether Consul can be read and written.

use anyhow::Result;

use super::Finding;
use crate::consul::Consul;
use crate::model::{CatalogChange, Entry, EntryId, counted};

const CHECK: &str = "Consul";
const MEND: &str = "check CONSUL_HTTP_ADDR and its TLS variables, and give the token the policy in docs/consul.md";

pub async fn check_catalog(consul: Option<&Consul>, node: Option<&str>) -> Finding {
    let Some(consul) = consul else { return Finding::skipped(CHECK, "CONSUL_HTTP_ADDR is not set") };
    try_catalog(consul, node.unwrap_or("lastcall-check"))
        .await
        .unwrap_or_else(|error| Finding::failed(CHECK, format!("{error:#}"), MEND))
}

async fn try_catalog(consul: &Consul, node: &str) -> Result<Finding> {
    let listing = consul.listing(node, false).await?;
    // Consul checks permissions first, and then finds no such node or check to remove.
    let node = format!("{node}-check-virtual");
    let id = EntryId { node: node.clone(), namespace: String::new(), id: "lastcall-check".into() };
    let check = Entry { service: id.id.clone(), id, ..Entry::default() };
    consul.change(&[CatalogChange::RemoveNode { name: node, version: 1 }, CatalogChange::Unfail(check)]).await?;
    Ok(if listing.filtered || !consul.traits().await?.shows_filtering {
        Finding::warning(
            CHECK,
            "an ACL may hide services, so no virtual node will be removed",
            "use Consul 1.11 or later, and the policy in docs/consul.md",
        )
    } else {
        Finding::ok(CHECK, format!("{} on this node", counted(listing.entries.len(), "instance")))
    })
}
