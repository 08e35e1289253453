//! Whether a pod that stays until it is replaced would block or misplace its replacement, under its own anti-affinity or
//! spread rule. The scheduler counts a detached pod, but not one that has been evicted.

use std::collections::{BTreeMap, BTreeSet};

use super::nodes::{group_of, open_to};
use crate::model::{NodeGroup, Pod, Spread, TopologyRule};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Effect {
    None,
    /// The replacement may land in a domain that it would not after an eviction.
    Misplaces,
    Blocks,
}

/// Pods by domain.
type Counts<'a> = BTreeMap<&'a str, u32>;

/// `counted` are the running pods that the rule selects. `unplaced` more of the workload are yet to be scheduled.
pub fn effect(rule: &TopologyRule, pod: &Pod, counted: &[&Pod], unplaced: u32, nodes: &[NodeGroup]) -> Effect {
    let Some(own) = group_of(nodes, pod).and_then(|group| domain(rule, group)) else { return Effect::None };
    let open: BTreeSet<&str> = open_to(nodes, pod).filter_map(|group| domain(rule, group)).collect();
    let is_counted = |group: &&NodeGroup| {
        rule.spread.as_ref().is_none_or(|spread| {
            (spread.ignores_node_affinity || pod.placement.selects(group))
                && (!spread.honors_taints || pod.placement.tolerates(group) && group.is_schedulable)
        })
    };
    let mut without: Counts<'_> =
        nodes.iter().filter(is_counted).filter_map(|group| Some((domain(rule, group)?, 0))).collect();
    for other in counted.iter().filter(|other| other.id != pod.id) {
        let domain = group_of(nodes, other).filter(is_counted).and_then(|group| domain(rule, group));
        domain.into_iter().for_each(|domain| *without.entry(domain).or_default() += 1);
    }
    let Some(spread) = &rule.spread else {
        // Its own domain may have no other node yet, but no autoscaler adds one that the pod rules out.
        let has_free_domain = open.iter().any(|domain| *domain != own && without[domain] == 0);
        return if has_free_domain || open.is_empty() { Effect::None } else { Effect::Blocks };
    };
    // Under `nodeTaintsPolicy: Honor`, the pods of a cordoned node do not count.
    if spread.honors_taints {
        return Effect::None;
    }
    let mut with = without.clone();
    *with.entry(own).or_default() += 1;
    for _ in 0..unplaced {
        let Some(next) = choices(spread, &with, &open).into_iter().min_by_key(|domain| with[domain]) else { break };
        [&mut with, &mut without].into_iter().for_each(|counts| *counts.entry(next).or_default() += 1);
    }
    match (choices(spread, &with, &open), choices(spread, &without, &open)) {
        (_, after_eviction) if after_eviction.is_empty() => Effect::None,
        (beside_it, _) if beside_it.is_empty() => Effect::Blocks,
        (beside_it, after_eviction) if beside_it.is_subset(&after_eviction) => Effect::None,
        _ => Effect::Misplaces,
    }
}

pub fn domain<'a>(rule: &TopologyRule, group: &'a NodeGroup) -> Option<&'a str> {
    group.labels.get(&rule.key).map(String::as_str)
}

/// The domains among `open` that the scheduler may choose for one more pod.
fn choices<'a>(spread: &Spread, counts: &Counts<'_>, open: &BTreeSet<&'a str>) -> BTreeSet<&'a str> {
    let limit = match spread.max_skew {
        Some(skew) if counts.len() < spread.min_domains => skew,
        Some(skew) => skew.saturating_add(counts.values().copied().min().unwrap_or(0)),
        None => open.iter().map(|domain| counts[domain]).min().unwrap_or(0) + 1,
    };
    open.iter().copied().filter(|domain| counts[domain] < limit).collect()
}
