//! Reads what the scheduler and quota admission go by.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::core::v1::{
    Affinity, NodeSelectorTerm, PodAffinityTerm, ScopeSelector, TopologySpreadConstraint,
};
use kube::api::ListParams;
use serde::Deserialize;

use super::raw::{Container, Nothing, Quantities, Raw, Spec, core};
use super::selectors::{self, term};
use super::{Failure, Kubernetes};
use crate::model::{Labels, NodeGroup, Placement, Quota, Selector, Spread, TopologyRule, Usage, names};

impl Kubernetes {
    /// Every Node, with only these of its labels, so that thousands of Nodes are a few groups.
    pub async fn node_groups(&self, keys: &BTreeSet<String>) -> Result<Vec<NodeGroup>, Failure> {
        let mut groups: BTreeMap<_, BTreeSet<String>> = BTreeMap::new();
        let add = |mut node: Raw| {
            let mut labels = node.metadata.labels.take().unwrap_or_default();
            labels.retain(|key, _| keys.contains(key));
            let is_schedulable = !node.spec.unschedulable && node.status.true_condition("Ready").is_some();
            node.spec.taints.retain(|taint| taint.effect != "PreferNoSchedule");
            let name = node.name();
            groups.entry((labels, node.spec.taints, is_schedulable)).or_default().insert(name);
        };
        self.visit(&core("Node"), "", ListParams::default(), add).await?;
        let groups = groups.into_iter();
        Ok(groups
            .map(|((labels, taints, is_schedulable), names)| NodeGroup { labels, taints, is_schedulable, names })
            .collect())
    }

    pub async fn quotas(&self, namespace: &str) -> Result<Vec<Quota>, Failure> {
        self.list(&core("ResourceQuota"), namespace, ListParams::default(), |raw| Some(quota(raw))).await
    }

    pub async fn count_nodes(&self) -> Result<u32, Failure> {
        let first: super::raw::List<Nothing> =
            self.send(super::path(&core("Node"), "").list(&ListParams::default().limit(1))).await?;
        Ok(first
            .metadata
            .remaining_item_count
            .unwrap_or(0)
            .saturating_add(first.items.map_or(0, |items| items.len() as u32)))
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct QuotaFields {
    scopes: Vec<String>,
    scope_selector: ScopeSelector,
    hard: Quantities,
    used: Quantities,
}

fn quota(raw: Raw<QuotaFields, QuotaFields>) -> Quota {
    let (name, QuotaFields { hard, used, .. }) = (raw.name(), raw.status);
    let free = hard.iter().map(|(resource, limit)| {
        let name = match resource.as_str() {
            "count/pods" => "pods".to_owned(),
            "cpu" | "memory" | "ephemeral-storage" => format!("requests.{resource}"),
            other => other.to_owned(),
        };
        (name, thousandths(limit).saturating_sub(used.get(resource).map_or(0, |used| thousandths(used))))
    });
    let expressions = raw.spec.scope_selector.match_expressions.into_iter().flatten();
    let terms = expressions.map(|scope| term(scope.scope_name, &scope.operator, scope.values));
    let scopes = raw.spec.scopes.into_iter().map(|scope| term(scope, "Exists", None)).chain(terms);
    Quota { name, scopes: Selector(scopes.collect()), free: free.collect() }
}

/// A quantity, as the API server has written it.
fn thousandths(quantity: &str) -> i64 {
    let number = quantity.trim_end_matches(char::is_alphabetic);
    let power = |prefix: &str| "KMGTPE".find(&prefix.to_uppercase()).map_or(0, |index| index as i32 + 1);
    let factor = match &quantity[number.len()..] {
        "" => 1.0,
        "n" => 1e-9,
        "u" => 1e-6,
        "m" => 1e-3,
        suffix => suffix.strip_suffix('i').map_or(1000_f64.powi(power(suffix)), |prefix| 1024_f64.powi(power(prefix))),
    };
    (number.parse::<f64>().unwrap_or(0.0) * factor * 1000.0).round() as i64
}

/// The containers and sidecars together, or the largest other init container if that is more.
pub fn usage(spec: &Spec) -> Usage {
    let mut total = BTreeMap::from([("pods".to_owned(), 1000_i64)]);
    let (sidecars, init): (Vec<&Container>, Vec<_>) =
        spec.init_containers.iter().partition(|init| init.restart_policy == "Always");
    let mut add = |container: &Container, combine: fn(i64, i64) -> i64| {
        for (kind, quantities) in [("requests", &container.resources.requests), ("limits", &container.resources.limits)]
        {
            for (resource, quantity) in quantities {
                let so_far = total.entry(format!("{kind}.{resource}")).or_default();
                *so_far = combine(*so_far, thousandths(quantity));
            }
        }
    };
    spec.containers.iter().chain(sidecars).for_each(|container| add(container, i64::saturating_add));
    init.into_iter().for_each(|container| add(container, i64::max));
    Usage { resources: total.into_iter().collect(), priority_class: spec.priority_class_name.clone() }
}

pub fn placement(spec: &Spec, namespace: &str, labels: &Labels) -> Placement {
    let Affinity { node_affinity, pod_anti_affinity, .. } = spec.affinity.as_deref().cloned().unwrap_or_default();
    let by_label = Selector::equal(spec.node_selector.clone());
    let with_labels = |affinity: NodeSelectorTerm| {
        let terms = affinity.match_expressions.into_iter().flatten().map(|it| term(it.key, &it.operator, it.values));
        Selector(terms.chain(by_label.0.clone()).collect())
    };
    let node_selectors = match node_affinity.and_then(|it| it.required_during_scheduling_ignored_during_execution) {
        Some(required) => required.node_selector_terms.into_iter().map(with_labels).collect(),
        None => vec![by_label],
    };
    let apart = pod_anti_affinity.and_then(|it| it.required_during_scheduling_ignored_during_execution);
    let apart = apart.into_iter().flatten().filter_map(|term| anti_affinity(term, namespace));
    let rules = apart.chain(spec.topology_spread_constraints.iter().filter_map(spread));
    Placement {
        node_selectors,
        tolerations: spec.tolerations.clone(),
        // The pod's own node is cordoned, so a domain of one node is closed to its replacement in any case.
        rules: rules.filter(|rule| rule.key != names::HOSTNAME_LABEL && rule.selector.matches(labels)).collect(),
    }
}

fn anti_affinity(term: PodAffinityTerm, namespace: &str) -> Option<TopologyRule> {
    let namespaces = term.namespaces.unwrap_or_default();
    let is_here =
        namespaces.is_empty() || term.namespace_selector.is_some() || namespaces.iter().any(|name| name == namespace);
    let selector = selectors::of_labels(term.label_selector.filter(|_| is_here)?);
    Some(TopologyRule { key: term.topology_key, selector, spread: None })
}

/// A rule that goes by the hash label does not count a detached pod.
fn spread(constraint: &TopologySpreadConstraint) -> Option<TopologyRule> {
    let selector = selectors::of_labels(constraint.label_selector.clone()?);
    let by_hash =
        |hash: &&str| selector.uses(hash) || constraint.match_label_keys.iter().flatten().any(|key| key == hash);
    let spread = Spread {
        max_skew: (constraint.when_unsatisfiable == "DoNotSchedule").then_some(constraint.max_skew.unsigned_abs()),
        min_domains: constraint.min_domains.unwrap_or(1).unsigned_abs() as usize,
        ignores_node_affinity: constraint.node_affinity_policy.as_deref() == Some("Ignore"),
        honors_taints: constraint.node_taints_policy.as_deref() == Some("Honor"),
    };
    let counts_detached = !names::HASH_LABELS.iter().any(by_hash);
    counts_detached.then(|| TopologyRule { key: constraint.topology_key.clone(), selector, spread: Some(spread) })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantities_are_read_in_each_notation() {
        let read = ["2", "250m", "1500u", "1k", "1Ki", "3M", "1Gi", "12e3", "100E", ""].map(thousandths);
        assert_eq!(read, [2000, 250, 2, 1_000_000, 1_024_000, 3_000_000_000, 1000 << 30, 12_000_000, i64::MAX, 0]);
    }
}
