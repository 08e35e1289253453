//! The names of this cluster's Nodes, and which of them have gone and are due to be cleared out of Consul.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::fleet::Clock;
use crate::model::CONTROLLER_WAIT;
use crate::model::time::{Time, seconds};

/// A name that was ours longer ago than this may be another cluster's by now.
const MEMORY: Duration = seconds(15 * 60);
const SAVE_SPACING: Duration = seconds(4);

/// As stored in the ConfigMap.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Known {
    at: Time,
    nodes: BTreeSet<String>,
}

impl Known {
    /// `at` is by another machine's clock, so a list from the far future is doubted too.
    pub fn still_ours(self, wall: Time) -> BTreeSet<String> {
        if wall < self.at + MEMORY && self.at < wall + MEMORY { self.nodes } else { BTreeSet::new() }
    }
}

#[derive(Default)]
pub struct NodeList {
    nodes: BTreeSet<String>,
    pub has_changed: bool,
    saved: Time,
    missing_since: BTreeMap<String, Time>,
}

impl NodeList {
    pub fn new(nodes: BTreeSet<String>) -> Self {
        Self { nodes, ..Self::default() }
    }

    pub fn take_in(&mut self, seen: BTreeSet<String>, existing: &BTreeSet<String>, now: Time) {
        seen.into_iter().for_each(|node| self.has_changed |= self.nodes.insert(node));
        self.missing_since.retain(|node, _| !existing.contains(node));
        for node in self.nodes.difference(existing) {
            self.missing_since.entry(node.clone()).or_insert(now);
        }
    }

    /// A Node that is only being registered again also comes back within consul-k8s's turn.
    pub fn due(&self, clock: &Clock) -> Vec<String> {
        let due = self.missing_since.iter().filter(|(_, since)| clock.reached(**since + CONTROLLER_WAIT));
        due.map(|(node, _)| node.clone()).collect()
    }

    pub fn attempted(&mut self, node: &str, is_cleared: bool, now: Time) {
        if is_cleared || self.missing_since.get(node).is_some_and(|since| now > *since + MEMORY) {
            self.has_changed |= self.nodes.remove(node);
            self.missing_since.remove(node);
        }
    }

    /// What to store, if it has changed or the stored copy is getting old.
    pub fn unsaved(&mut self, clock: &Clock) -> Option<Known> {
        clock.reached(self.saved + if self.has_changed { SAVE_SPACING } else { MEMORY / 3 }).then(|| {
            (self.saved, self.has_changed) = (clock.now, false);
            Known { at: clock.wall, nodes: self.nodes.clone() }
        })
    }
}
