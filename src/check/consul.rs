//! Whether Consul can be read and written.

use anyhow::Result;

use super::Finding;
use crate::consul::Consul;
use crate::model::{ConsulChange, ServiceInstance, ServiceInstanceId, counted};

const CHECK: &str = "Consul";
const FIX: &str = "check CONSUL_HTTP_ADDR and its TLS variables, and give the token the policy in docs/consul.md";

pub async fn check_consul(consul: Option<&Consul>, node: Option<&str>) -> Finding {
    let Some(consul) = consul else { return Finding::skipped(CHECK, "CONSUL_HTTP_ADDR is not set") };
    try_catalog(consul, node.unwrap_or("lastcall-check"))
        .await
        .unwrap_or_else(|error| Finding::failed(CHECK, format!("{error:#}"), FIX))
}

async fn try_catalog(consul: &Consul, node: &str) -> Result<Finding> {
    let listing = consul.listing(node, false).await?;
    // Consul checks permissions first, and then finds no such node or check to remove.
    let node = format!("{node}-check-virtual");
    let id = ServiceInstanceId { node: node.clone(), namespace: String::new(), id: "lastcall-check".into() };
    let check = ServiceInstance { service: id.id.clone(), id, ..ServiceInstance::default() };
    consul.change(&[ConsulChange::RemoveNode { name: node, version: 1 }, ConsulChange::Unfail(check)]).await?;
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
