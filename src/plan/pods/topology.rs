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

/// One rule's view of the cluster, for one pod.
pub struct Domains<'a> {
    rule: &'a TopologyRule,
    own: &'a str,
    /// Those with another node that the pod's successor may be scheduled to.
    open: BTreeSet<&'a str>,
    /// The pods that the rule counts, without this one.
    others: Counts<'a>,
}

impl<'a> Domains<'a> {
    /// `counted` are the running pods that the rule selects. `None` if the rule does not count this pod.
    pub fn of(rule: &'a TopologyRule, pod: &Pod, counted: &[&Pod], nodes: &'a [NodeGroup]) -> Option<Self> {
        let domain = |group: &'a NodeGroup| group.labels.get(&rule.key).map(String::as_str);
        // Under `nodeTaintsPolicy: Honor`, the pods of a cordoned node do not count.
        let is_counted = !rule.spread.as_ref().is_some_and(|spread| spread.honors_taints);
        let own = group_of(nodes, pod).and_then(domain).filter(|_| is_counted)?;
        let is_selected = |group: &&NodeGroup| {
            pod.placement.selects(group) || rule.spread.as_ref().is_some_and(|spread| spread.ignores_node_affinity)
        };
        let mut others: Counts<'_> =
            nodes.iter().filter(is_selected).filter_map(domain).map(|domain| (domain, 0)).collect();
        let placed = counted.iter().filter(|other| other.id != pod.id).filter_map(|other| group_of(nodes, other));
        for domain in placed.filter(|group| rule.spread.is_none() || is_selected(group)).filter_map(domain) {
            *others.entry(domain).or_default() += 1;
        }
        Some(Self { rule, own, open: open_to(nodes, pod).filter_map(domain).collect(), others })
    }

    fn with_own(&self) -> Counts<'a> {
        let mut counts = self.others.clone();
        *counts.entry(self.own).or_default() += 1;
        counts
    }

    /// `unplaced` more of the workload's pods are yet to be scheduled.
    pub fn effect(&self, unplaced: u32) -> Effect {
        let Some(spread) = &self.rule.spread else {
            return if self.is_every_domain_taken() { Effect::Blocks } else { Effect::None };
        };
        let (mut with, mut without) = (self.with_own(), self.others.clone());
        for _ in 0..unplaced {
            let Some(next) = choices(spread, &with, &self.open).into_iter().min_by_key(|domain| with[domain]) else {
                break;
            };
            [&mut with, &mut without].into_iter().for_each(|counts| *counts.entry(next).or_default() += 1);
        }
        match (choices(spread, &with, &self.open), choices(spread, &without, &self.open)) {
            (_, after_eviction) if after_eviction.is_empty() => Effect::None,
            (beside_it, _) if beside_it.is_empty() => Effect::Blocks,
            (beside_it, after_eviction) if beside_it.is_subset(&after_eviction) => Effect::None,
            _ => Effect::Misplaces,
        }
    }

    /// The pod's own domain may have no other node yet, but no autoscaler adds one that the pod rules out. Where no other
    /// domain is known and no node is open, the next node may still come up in a new one.
    fn is_every_domain_taken(&self) -> bool {
        let is_free = |domain: &str| domain != self.own && self.others[domain] == 0;
        match self.open.is_empty() {
            true => self.others.len() > 1 && !self.others.keys().copied().any(is_free),
            false => !self.open.iter().copied().any(is_free),
        }
    }

    /// For a replacement that the scheduler has found no node for: whether the pod's going would open a domain to it.
    pub fn would_open_up(&self) -> bool {
        match &self.rule.spread {
            Some(spread) => {
                let is_allowed = |counts: &Counts<'_>| choices(spread, counts, &self.open).contains(self.own);
                is_allowed(&self.others) && !is_allowed(&self.with_own())
            }
            None => self.open.contains(self.own) || self.is_every_domain_taken(),
        }
    }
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
