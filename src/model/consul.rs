//! Facts about Consul's catalog, and the changes that can be made to it.

use std::collections::BTreeSet;
use std::time::Duration;

use super::Pod;
use super::time::seconds;

/// The most operations that every version of Consul takes in one transaction.
pub const TRANSACTION: usize = 64;
/// consul-k8s goes first, since it cleans up a pod's ACL tokens only if it deregisters the instance itself. It
/// looks at a terminating pod again after 36 s.
pub const CONTROLLER_WAIT: Duration = seconds(40);
/// Catalog sync has no tokens to clean up.
const SYNC_WAIT: Duration = seconds(10);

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
    pub address: String,
    pub pod_namespace: String,
    pub pod_name: String,
    pub pod_uid: Option<String>,
    /// By catalog sync, rather than for the mesh.
    pub synced: bool,
}

impl ServiceInstance {
    /// How long consul-k8s gets to deregister it, once its pod has gone.
    pub fn controller_wait(&self) -> Duration {
        if self.synced { SYNC_WAIT } else { CONTROLLER_WAIT }
    }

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
