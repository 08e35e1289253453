//! Keeps the drain's waits in the saved state, where `lastcall status` reads them.

use std::collections::BTreeMap;
use std::time::Duration;

use super::inputs::Inputs;
use super::pods::PodFacts;
use super::wait::Wait;
use crate::model::time::{Time, seconds};
use crate::model::{Drain, StoredWait, WaitKind};

/// Each change goes to everything that watches Nodes, so the waits of a quick drain are never stored.
const INTERVAL: Duration = seconds(2);
/// Of the waits' text. A Node's annotations may have 256 KiB in all.
const MOST_BYTES: usize = 32_000;
/// More than a node has pods and targets.
const MOST_WAITS: usize = 300;

pub fn record(inputs: Inputs<'_>, drain: &mut Drain, facts: &PodFacts<'_>, waits: &[Wait]) {
    if waits.is_empty() {
        return drain.waits.clear();
    }
    let pods: BTreeMap<_, _> = facts.leaving.iter().map(|leaving| (&leaving.pod.id, leaving)).collect();
    let earlier: BTreeMap<_, Time> = drain.waits.iter().map(|wait| (subject(wait), wait.since)).collect();
    let first_seen = if drain.waits_stored.is_none() { drain.started } else { inputs.now };
    let room = (MOST_BYTES / waits.len().min(MOST_WAITS)).min(500);
    let store = |wait: &Wait| {
        let leaving = wait.pod.as_ref().and_then(|pod| pods.get(pod));
        let last = leaving.and_then(|leaving| leaving.pod.terminating.or(leaving.last_moment));
        let mut stored = StoredWait {
            kind: wait.kind,
            pod: wait.pod.as_ref().map(ToString::to_string),
            workload: leaving.map(|leaving| leaving.pod.workload_name()),
            why: format!("{:.room$}", wait.why),
            since: first_seen,
            until: wait.until.into_iter().chain(last).min(),
        };
        stored.since = earlier.get(&subject(&stored)).copied().unwrap_or(first_seen);
        stored
    };
    let current: Vec<StoredWait> = waits.iter().take(MOST_WAITS).map(store).collect();
    if current != drain.waits && inputs.reached(drain.waits_stored.unwrap_or(drain.started) + INTERVAL) {
        (drain.waits, drain.waits_stored) = (current, Some(inputs.now));
    }
}

/// A pod's wait goes on while its kind stays the same. The node's waits are told apart by their words.
fn subject(wait: &StoredWait) -> (WaitKind, String) {
    let words = || wait.why.split(':').next().unwrap_or_default().replace(char::is_numeric, "");
    (wait.kind, wait.pod.clone().unwrap_or_else(words))
}
