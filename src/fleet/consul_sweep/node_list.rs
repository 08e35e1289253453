//! The names of this cluster's Nodes, and which of them have gone and are due to be cleared out of Consul.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::model::CONTROLLER_WAIT;
use crate::model::time::{Time, seconds};

/// A name that was ours longer ago than this may be another cluster's by now.
const MEMORY: Duration = seconds(15 * 60);

/// As stored in the ConfigMap.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Known {
    at: Time,
    nodes: BTreeSet<String>,
}

impl Known {
    pub fn still_ours(self, now: Time) -> BTreeSet<String> {
        if now < self.at + MEMORY { self.nodes } else { BTreeSet::new() }
    }
}

#[derive(Default)]
pub struct NodeList {
    known: Known,
    has_changed: bool,
    missing_since: BTreeMap<String, Time>,
}

impl NodeList {
    pub fn new(nodes: BTreeSet<String>) -> Self {
        Self { known: Known { nodes, ..Known::default() }, ..Self::default() }
    }

    /// `seen` says whether each Node seen since the last round still exists. Only those that do are left in it.
    pub fn take_in(&mut self, seen: &mut BTreeMap<String, bool>, now: Time) {
        seen.keys().for_each(|node| self.has_changed |= self.known.nodes.insert(node.clone()));
        seen.retain(|_, exists| *exists);
        self.missing_since.retain(|node, _| !seen.contains_key(node));
        for node in self.known.nodes.iter().filter(|node| !seen.contains_key(*node)) {
            self.missing_since.entry(node.clone()).or_insert(now);
        }
    }

    /// A Node that is only being registered again also comes back within consul-k8s's turn.
    pub fn due(&self, now: Time) -> Vec<String> {
        let due = self.missing_since.iter().filter(|(_, since)| now >= **since + CONTROLLER_WAIT);
        due.map(|(node, _)| node.clone()).collect()
    }

    pub fn attempted(&mut self, node: &str, is_cleared: bool, now: Time) {
        if is_cleared || self.missing_since.get(node).is_some_and(|since| now > *since + MEMORY) {
            self.has_changed |= self.known.nodes.remove(node);
            self.missing_since.remove(node);
        }
    }

    /// What to store, if it has changed or the stored copy is getting old.
    pub fn unsaved(&mut self, now: Time) -> Option<&Known> {
        (std::mem::take(&mut self.has_changed) || now > self.known.at + MEMORY / 3).then(|| {
            self.known.at = now;
            &self.known
        })
    }
}
