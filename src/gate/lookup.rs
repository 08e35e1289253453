//! Reads an evicted pod and its Node. The gate watches nothing, so it cannot miss a cordon and does not grow with the
//! cluster. Instead, reviews that arrive together share their reads.

use std::collections::BTreeMap;
use std::sync::{Arc, PoisonError, Weak};
use std::time::Duration;

use tokio::sync::Mutex;
use tokio::time::{Instant, timeout};

use crate::k8s::{Failure, Kubernetes};
use crate::model::time::{millis, seconds};
use crate::model::{Node, Pod};

/// From this many reviews at once, a drain is likely, and listing the node's pods is cheaper than reading each.
const BURST: usize = 8;
/// For another review's read, which may have stalled.
const LONGEST_WAIT: Duration = millis(500);
const LISTING_LIFETIME: Duration = seconds(1);

/// A read of one Node, with the time at which it began.
type NodeRead = Mutex<Option<(Instant, Option<Arc<Node>>)>>;

pub struct Lookup {
    kubernetes: Kubernetes,
    /// Each review under way holds a reference.
    listing: Arc<Mutex<Listing>>,
    /// By name. An entry lasts only while a review waits for it.
    nodes: std::sync::Mutex<BTreeMap<String, Weak<NodeRead>>>,
}

/// The pods of the node of the last burst.
struct Listing {
    ended: Instant,
    pods: Vec<Pod>,
}

impl Lookup {
    pub fn new(kubernetes: Kubernetes) -> Self {
        let listing = Arc::new(Mutex::new(Listing { ended: Instant::now(), pods: Vec::new() }));
        Self { kubernetes, listing, nodes: Default::default() }
    }

    /// `None` for a pod that does not exist or has no Node.
    pub async fn pod_and_node(&self, namespace: &str, name: &str) -> Result<Option<(Pod, Arc<Node>)>, Failure> {
        let arrived = Instant::now();
        let Some(pod) = self.pod(namespace, name, arrived).await? else { return Ok(None) };
        let Some(node) = &pod.node else { return Ok(None) };
        let Some(node) = self.node(node, arrived).await? else { return Ok(None) };
        // A clearance is for one version of the pod, which a listing may be too old to judge.
        let pod = if node.clearance(&pod).is_some() { self.kubernetes.pod(namespace, name).await? } else { Some(pod) };
        Ok(pod.map(|pod| (pod, node)))
    }

    async fn pod(&self, namespace: &str, name: &str, arrived: Instant) -> Result<Option<Pod>, Failure> {
        let shared = self.listing.clone();
        let Ok(mut listing) = timeout(LONGEST_WAIT, shared.lock()).await else {
            return self.kubernetes.pod(namespace, name).await;
        };
        let listed = listing.pods.iter().find(|pod| pod.id.name == name && pod.id.namespace == namespace);
        if let Some(pod) = listed.filter(|_| arrived < listing.ended + LISTING_LIFETIME) {
            return Ok(Some(pod.clone()));
        }
        // No review waits for more than one other's reads.
        if listing.ended > arrived {
            drop(listing);
            return self.kubernetes.pod(namespace, name).await;
        }
        let pod = self.kubernetes.pod(namespace, name).await;
        let pods = match pod.iter().flatten().find_map(|pod| pod.node.as_ref()) {
            Some(node) if Arc::strong_count(&shared) > BURST => self.kubernetes.cached_pods_on(node).await.ok(),
            _ => None,
        };
        *listing = Listing { ended: Instant::now(), pods: pods.unwrap_or_default() };
        pod
    }

    /// From a read that began after the review arrived, and so after the cordon that came before it.
    async fn node(&self, name: &str, arrived: Instant) -> Result<Option<Arc<Node>>, Failure> {
        let shared = self.shared_read(name);
        let mut read = shared.lock().await;
        if let Some((_, node)) = read.as_ref().filter(|(began, _)| *began >= arrived) {
            return Ok(node.clone());
        }
        let (began, node) = (Instant::now(), self.kubernetes.node(name).await?.map(Arc::new));
        *read = Some((began, node.clone()));
        Ok(node)
    }

    fn shared_read(&self, name: &str) -> Arc<NodeRead> {
        let mut nodes = self.nodes.lock().unwrap_or_else(PoisonError::into_inner);
        nodes.retain(|_, read| read.strong_count() > 0);
        let read = nodes.get(name).and_then(Weak::upgrade).unwrap_or_default();
        nodes.insert(name.to_owned(), Arc::downgrade(&read));
        read
    }
}
