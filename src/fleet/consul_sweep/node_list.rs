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
    /// How long each has been gone, so that a change of leader does not make the memory of it last longer.
    #[serde(rename = "missingSeconds", skip_serializing_if = "BTreeMap::is_empty")]
    missing: BTreeMap<String, u64>,
}

impl Known {
    /// `at` is by another machine's clock, so a list from the far future is doubted too.
    pub fn still_ours(self, clock: &Clock) -> NodeList {
        if clock.wall >= self.at + MEMORY || self.at >= clock.wall + MEMORY {
            return NodeList::default();
        }
        let missing_since = self.missing.into_iter().map(|(node, gone)| (node, clock.now - seconds(gone))).collect();
        NodeList { nodes: self.nodes, missing_since, ..NodeList::default() }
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
    pub fn size(&self) -> usize {
        self.nodes.len()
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
            self.nodes.remove(node);
            self.missing_since.remove(node);
        }
        self.has_changed = true;
    }

    /// What to store, if it has changed or the stored copy is getting old.
    pub fn unsaved(&mut self, clock: &Clock) -> Option<Known> {
        clock.reached(self.saved + if self.has_changed { SAVE_SPACING } else { MEMORY / 3 }).then(|| {
            (self.saved, self.has_changed) = (clock.now, false);
            let missing =
                self.missing_since.iter().map(|(node, since)| (node.clone(), clock.now.since(*since).as_secs()));
            Known { at: clock.wall, nodes: self.nodes.clone(), missing: missing.collect() }
        })
    }
}
