//! Facts about Consul's catalog, and the changes that can be made to it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::time::{Time, millis, seconds};
use super::{Outcome, Pod};

/// The most operations that every version of Consul takes in one transaction.
pub const TRANSACTION: usize = 64;
/// consul-k8s goes first, since it cleans up a pod's ACL tokens only if it deregisters the instance itself.
pub const CONTROLLER_WAIT: Duration = seconds(10);
/// An answer that takes longer than this has held the drain up.
const PROMPT: Duration = millis(250);

/// Names a service instance.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct ServiceInstanceId {
    pub node: String,
    /// Empty outside Consul Enterprise.
    pub namespace: String,
    pub id: String,
}

/// A service instance that consul-k8s has registered for a pod.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ServiceInstance {
    pub id: ServiceInstanceId,
    pub service: String,
    pub version: u64,
    pub pod_namespace: String,
    pub pod_name: String,
    pub pod_uid: Option<String>,
    /// By catalog sync, rather than for the mesh.
    pub synced: bool,
}

impl ServiceInstance {
    /// A StatefulSet's next pod has the same name, so the UID decides where there is one.
    pub fn is_of(&self, pod: &Pod) -> bool {
        self.pod_uid
            .as_ref()
            .map_or(self.pod_name == pod.id.name && self.pod_namespace == pod.id.namespace, |uid| *uid == pod.id.uid)
    }
}

/// What the catalog holds for one Kubernetes node.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ConsulListing {
    pub entries: Vec<ServiceInstance>,
    /// The entries that have our check, if that was asked.
    pub critical: Option<BTreeSet<ServiceInstanceId>>,
    pub virtual_node: Option<VirtualNode>,
    /// Consul said that an ACL has hidden something.
    pub filtered: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct VirtualNode {
    pub name: String,
    pub version: u64,
    /// consul-k8s made it, and no Consul agent stands behind it.
    pub synthetic: bool,
    /// Of any kind and namespace. `None` if an ACL may have hidden some.
    pub services: Option<usize>,
}

impl VirtualNode {
    /// Consul removes a node's services with it, and has no "only if empty".
    pub fn removal(&self) -> Option<ConsulChange> {
        (self.synthetic && self.services == Some(0))
            .then(|| ConsulChange::RemoveNode { name: self.name.clone(), version: self.version })
    }
}

impl ConsulListing {
    /// The next step in clearing away a node that is gone. A partial listing removes nothing.
    pub fn clearance(&self) -> Vec<ConsulChange> {
        match self.entries.as_slice() {
            _ if self.filtered => Vec::new(),
            [] => self.virtual_node.iter().filter_map(VirtualNode::removal).collect(),
            entries => entries.iter().cloned().map(ConsulChange::Remove).collect(),
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum ConsulChange {
    Fail(ServiceInstance),
    Unfail(ServiceInstance),
    Remove(ServiceInstance),
    RemoveNode { name: String, version: u64 },
}

#[derive(Clone, Debug, PartialEq)]
pub enum ConsulCall {
    Read { node: String, checks: bool },
    Write(Vec<ConsulChange>),
}

/// What is known of the catalog during a drain.
#[derive(Clone, Debug, Default)]
pub struct ConsulState {
    pub listing: Option<ConsulListing>,
    /// When the listing was asked for.
    pub listed: Time,
    /// A write has found it out of date, or has made it so.
    pub outdated: bool,
    /// The entries that have our check, and since when.
    pub critical: BTreeMap<ServiceInstanceId, Time>,
    /// How long slow answers have taken, in all.
    pub delay: Duration,
    /// When each pod left the node, by namespace and name.
    pub departed: BTreeMap<(String, String), Time>,
}

impl ConsulState {
    pub fn record_duration(&mut self, took: Duration) {
        self.delay += took.saturating_sub(PROMPT);
    }

    pub fn record(&mut self, call: &ConsulCall, outcome: Outcome, asked: Time, now: Time) {
        match (call, outcome) {
            (_, Outcome::Consul(listing)) => {
                if let Some(critical) = &listing.critical {
                    self.critical =
                        critical.iter().map(|id| (id.clone(), self.critical.get(id).copied().unwrap_or(now))).collect();
                }
                self.critical.retain(|id, _| listing.entries.iter().any(|entry| entry.id == *id));
                (self.listing, self.listed, self.outdated) = (Some(listing), asked, false);
            }
            (ConsulCall::Write(changes), Outcome::Done) => {
                for change in changes {
                    match change {
                        ConsulChange::Fail(entry) => _ = self.critical.insert(entry.id.clone(), now),
                        ConsulChange::Unfail(entry) => _ = self.critical.remove(&entry.id),
                        ConsulChange::Remove(_) | ConsulChange::RemoveNode { .. } => self.outdated = true,
                    }
                }
            }
            _ => {
                self.outdated = true;
                self.delay += PROMPT * 2;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_filtered_listing_clears_nothing() {
        let mut listing = ConsulListing { entries: vec![ServiceInstance::default()], ..ConsulListing::default() };
        assert_eq!(listing.clearance().len(), 1);
        listing.filtered = true;
        assert_eq!(listing.clearance(), []);
    }
}
