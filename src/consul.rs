//! The Consul adapter.

mod connection;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use reqwest::{Method, StatusCode};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::OnceCell;

use crate::model::time::seconds;
use crate::model::{ConsulChange, ConsulListing, Outcome, ServiceInstance, ServiceInstanceId, VirtualNode};

pub use connection::Connection;

/// For a whole operation of a drain, however many requests it takes.
const TIMEOUT: Duration = seconds(4);
const CHECK_NAME: &str = "lastcall drain";
/// Before this version, Consul does not say when an ACL has filtered a list.
const FIRST_TO_FLAG_FILTERING: (u32, u32) = (1, 11);

pub struct Consul {
    connection: Connection,
    traits: OnceCell<Traits>,
}

/// What does not change about a Consul while an agent runs.
#[derive(Clone, Copy)]
pub struct Traits {
    has_namespaces: bool,
    /// A list that is not flagged as filtered is whole.
    pub shows_filtering: bool,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Row {
    #[serde(rename = "ID")]
    id: String,
    node: String,
    service: String,
    address: String,
    namespace: String,
    meta: Option<BTreeMap<String, String>>,
    modify_index: u64,
    #[serde(rename = "ServiceID")]
    service_id: String,
    status: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct NodeServices {
    node: Option<Row>,
    services: Option<Vec<Row>>,
}

impl Row {
    fn meta(&self, key: &str) -> Option<String> {
        self.meta.as_ref()?.get(key).filter(|value| !value.is_empty()).cloned()
    }

    /// `None` for a service that consul-k8s has not registered for a pod.
    fn entry(&self, node: &str) -> Option<ServiceInstance> {
        let synced = self.meta("external-k8s-ref-kind").is_some_and(|kind| kind == "Pod");
        let [namespace, name] =
            if synced { ["external-k8s-ns", "external-k8s-ref-name"] } else { ["k8s-namespace", "pod-name"] };
        // For an Ingress's host name, catalog sync names the pod of the first endpoint.
        let is_managed = synced && self.address.parse::<IpAddr>().is_ok()
            || self.meta("managed-by").is_some_and(|by| by == "consul-k8s-endpoints-controller");
        // With no id, a deregistration would take the whole node.
        (is_managed && !self.id.is_empty()).then_some(ServiceInstance {
            id: ServiceInstanceId { node: node.to_owned(), namespace: self.namespace.clone(), id: self.id.clone() },
            service: self.service.clone(),
            version: self.modify_index,
            address: self.address.clone(),
            pod_namespace: self.meta(namespace)?,
            pod_name: self.meta(name)?,
            pod_uid: self.meta("pod-uid"),
            synced,
        })
    }
}

async fn in_time<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::time::timeout(TIMEOUT, work).await.ok().context("Consul did not answer in time")?
}

impl Consul {
    pub fn new(connection: Connection) -> Self {
        Self { connection, traits: OnceCell::new() }
    }

    pub async fn traits(&self) -> Result<Traits> {
        let learn = async || {
            let status = async |path: &[&str], query: &[(&str, &str)]| {
                self.connection.send(Method::GET, path, query, None).await
            };
            let (token, namespaces) = tokio::try_join!(
                status(&["acl", "token", "self"], &[]),
                status(&["catalog", "node-services", "lastcall"], &[("ns", "*")])
            )?;
            let has_namespaces = match namespaces.status {
                StatusCode::BAD_REQUEST => false,
                _ => namespaces.read::<Value>().map(|_| true)?,
            };
            if token.status == StatusCode::UNAUTHORIZED {
                // ACLs are off.
                return Ok(Traits { has_namespaces, shows_filtering: true });
            }
            // An anonymous caller is never told of filtering.
            let agent = status(&["agent", "self"], &[]).await?;
            let agent: Value = if agent.text.contains("Permission denied") { Value::Null } else { agent.read()? };
            let mut version = agent["Config"]["Version"]
                .as_str()
                .unwrap_or_default()
                .split('.')
                .map(|part| part.parse().unwrap_or(0));
            let is_recent =
                version.next().zip(version.next()).is_some_and(|version| version >= FIRST_TO_FLAG_FILTERING);
            anyhow::Ok(Traits { has_namespaces, shows_filtering: is_recent && self.connection.has_token() })
        };
        self.traits.get_or_try_init(learn).await.copied()
    }

    /// A list from every namespace, and whether Consul says that it is filtered.
    async fn list<T: for<'de> Deserialize<'de> + Default>(
        &self,
        path: &[&str],
        query: &[(&str, &str)],
    ) -> Result<(T, bool)> {
        let everywhere = self.traits().await?.has_namespaces.then_some(("ns", "*"));
        let query: Vec<_> = query.iter().copied().chain(everywhere).collect();
        let answer = self.connection.send(Method::GET, path, &query, None).await?;
        Ok((answer.read::<Option<T>>()?.unwrap_or_default(), answer.filtered))
    }

    /// The names of the catalog's nodes that have this metadata.
    pub async fn nodes_with(&self, meta: &str) -> Result<(Vec<String>, bool)> {
        let (nodes, filtered) = self.list::<Vec<Row>>(&["catalog", "nodes"], &[("node-meta", meta)]).await?;
        Ok((nodes.into_iter().map(|node| node.node).collect(), filtered))
    }

    pub async fn virtual_node(&self, name: &str) -> Result<ConsulListing> {
        let (found, filtered) = self.list::<NodeServices>(&["catalog", "node-services", name], &[]).await?;
        let (services, is_whole) =
            (found.services.unwrap_or_default(), !filtered && self.traits().await?.shows_filtering);
        let virtual_node = found.node.map(|node| VirtualNode {
            name: name.to_owned(),
            version: node.modify_index,
            // Every agent has an id, and consul-k8s gives its nodes none.
            synthetic: node.id.is_empty() && node.meta("synthetic-node").is_some_and(|value| value == "true"),
            services: is_whole.then_some(services.len()),
        });
        Ok(ConsulListing {
            entries: services.iter().filter_map(|row| row.entry(name)).collect(),
            critical: None,
            virtual_node,
            filtered,
        })
    }

    /// The instances of a Kubernetes node's pods. With `checks`, also which of them have our check.
    pub async fn listing(&self, node: &str, checks: bool) -> Result<ConsulListing> {
        in_time(async {
            let name = format!("{node}-virtual");
            let (mut listing, (sync_nodes, _)) =
                tokio::try_join!(self.virtual_node(&name), self.nodes_with("external-source:kubernetes"))?;
            let of_node = format!("Meta[\"external-k8s-node-name\"] == {}", json!(node));
            for sync_node in &sync_nodes {
                let (found, filtered) = self
                    .list::<NodeServices>(&["catalog", "node-services", sync_node], &[("filter", &of_node)])
                    .await?;
                listing.entries.extend(found.services.iter().flatten().filter_map(|row| row.entry(sync_node)));
                listing.filtered |= filtered;
            }
            if checks {
                let (mut critical, ours) = (BTreeSet::new(), format!("Name == {}", json!(CHECK_NAME)));
                for holder in listing.entries.iter().map(|entry| entry.id.node.as_str()).collect::<BTreeSet<_>>() {
                    let (rows, _) = self.list::<Vec<Row>>(&["health", "node", holder], &[("filter", &ours)]).await?;
                    critical.extend(rows.into_iter().map(|row| ServiceInstanceId {
                        node: row.node,
                        namespace: row.namespace,
                        id: row.service_id,
                    }));
                }
                listing.critical = Some(critical);
            }
            Ok(listing)
        })
        .await
    }

    /// The ids of these services' instances whose checks all pass.
    pub async fn passing(&self, services: &BTreeSet<String>) -> Result<BTreeSet<String>> {
        // Consul's parser of filters is recursive, and refuses a long chain.
        const NAMES_A_REQUEST: usize = 40;
        let (mut passing, mut failing) = (BTreeSet::new(), BTreeSet::new());
        let tests: Vec<String> = services.iter().map(|service| format!("ServiceName == {}", json!(service))).collect();
        let reads = tests.chunks(NAMES_A_REQUEST).map(async |tests| {
            self.list::<Vec<Row>>(&["health", "state", "any"], &[("filter", &tests.join(" or "))]).await
        });
        for row in in_time(futures::future::try_join_all(reads)).await?.into_iter().flat_map(|(rows, _)| rows) {
            if row.status == "passing" { &mut passing } else { &mut failing }.insert(row.service_id);
        }
        Ok(&passing - &failing)
    }

    /// One transaction. It is a conflict if the catalog has changed under any of its operations.
    pub async fn change(&self, changes: &[ConsulChange]) -> Result<Outcome> {
        let operations = changes.iter().map(operation).collect::<Result<Vec<_>>>()?;
        let answer = in_time(self.connection.send(Method::PUT, &["txn"], &[], Some(json!(operations)))).await?;
        match answer.status {
            StatusCode::CONFLICT if answer.text.contains("Permission denied") => {
                bail!("Consul refuses the change: permission denied")
            }
            StatusCode::CONFLICT => Ok(Outcome::Conflict),
            _ => answer.read::<serde::de::IgnoredAny>().map(|_| Outcome::Done),
        }
    }
}

fn operation(change: &ConsulChange) -> Result<Value> {
    let scoped = |id: &ServiceInstanceId, mut fields: Value| {
        ensure!(!id.id.is_empty(), "an instance with no id");
        if !id.namespace.is_empty() {
            fields["Namespace"] = json!(id.namespace);
        }
        Ok(fields)
    };
    // Its own id keeps it apart from the check that consul-k8s keeps writing.
    let check = |ServiceInstance { id, service, .. }: &ServiceInstance| {
        scoped(
            id,
            json!({"Node": id.node, "CheckID": format!("lastcall/{}", id.id), "ServiceID": id.id, "ServiceName": service}),
        )
    };
    Ok(match change {
        ConsulChange::Fail(entry) => {
            let mut check = check(entry)?;
            (check["Name"], check["Status"]) = (json!(CHECK_NAME), json!("critical"));
            check["Output"] = json!("The pod's node is being drained");
            json!({"Check": {"Verb": "set", "Check": check}})
        }
        ConsulChange::Unfail(entry) => json!({"Check": {"Verb": "delete", "Check": check(entry)?}}),
        ConsulChange::Remove(ServiceInstance { id, service, version, .. }) => {
            json!({"Service": {"Verb": "delete-cas", "Node": id.node, "Service": scoped(id, json!({"ID": id.id, "Service": service, "ModifyIndex": version}))?}})
        }
        ConsulChange::RemoveNode { name, version } => {
            json!({"Node": {"Verb": "delete-cas", "Node": {"Node": name, "ModifyIndex": version}}})
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_instance_with_no_id_is_neither_read_nor_written() {
        let meta =
            json!({"managed-by": "consul-k8s-endpoints-controller", "pod-name": "web-1", "k8s-namespace": "shop"});
        let row = |id: &str| Row::deserialize(json!({"ID": id, "Service": "web", "Meta": meta})).unwrap();
        assert_eq!(row("").entry("k8s-sync"), None);

        let mut entry = row("web-1-web").entry("k8s-sync").unwrap();
        assert!(operation(&ConsulChange::Remove(entry.clone())).is_ok());
        entry.id.id.clear();
        assert!(operation(&ConsulChange::Remove(entry)).is_err());
    }
}
