//! What a drain has learned of Consul's catalog.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::time::{Time, millis};
use super::{ConsulCall, ConsulChange, ConsulListing, Node, Outcome, Pod, ServiceInstance, ServiceInstanceId};

/// An answer that takes longer than this has held the drain up.
const PROMPT: Duration = millis(250);

/// What is known of the catalog during a drain.
#[derive(Clone, Debug, Default)]
pub struct ConsulState {
    ingresses: BTreeSet<ServiceInstanceId>,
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
    /// Catalog sync may register an Ingress by its load balancer's address, and name some pod. That shows only while the
    /// pod is there, so it is remembered. A NodePort Service's instance has the node's address.
    pub fn leave_out_ingresses(&mut self, pods: &[&Pod], node: Option<&Node>) {
        let Some(listing) = &mut self.listing else { return };
        let is_elsewhere = |instance: &&ServiceInstance| {
            let pod = pods.iter().find(|pod| instance.synced && instance.is_of(pod) && !pod.addresses.is_empty());
            pod.zip(node).is_some_and(|(pod, node)| {
                !pod.addresses.iter().chain(&node.addresses).any(|own| *own == instance.address)
            })
        };
        self.ingresses.extend(listing.entries.iter().filter(is_elsewhere).map(|instance| instance.id.clone()));
        listing.entries.retain(|instance| !self.ingresses.contains(&instance.id));
        self.critical.retain(|id, _| !self.ingresses.contains(id));
    }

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
