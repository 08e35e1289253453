//! A model of the scheduler's zone rules. Each node is in the zone of its number, modulo the number of zones.

use std::collections::BTreeSet;

use lastcall::model::{NodeGroup, Placement, Spread, TopologyRule, names};

use super::cluster::{Cluster, Running, selector};
use super::scenario::Rule;

pub fn placement(app: usize, rule: Rule) -> Placement {
    let spread = match rule {
        Rule::None => return Placement::default(),
        Rule::Apart => None,
        Rule::Spread { is_required } => Some(Spread { max_skew: is_required.then_some(1), ..Spread::default() }),
    };
    Placement {
        rules: vec![TopologyRule { key: names::ZONE_LABEL.into(), selector: selector(app), spread }],
        ..Placement::default()
    }
}

/// How many of the app's pods that `counts` are in each zone.
pub fn by_zone(cluster: &Cluster, app: usize, counts: impl Fn(&Running) -> bool) -> Vec<u32> {
    let mut zones = vec![0; cluster.zones];
    let nodes = cluster.pods.iter().filter(|pod| pod.app == app && counts(pod)).filter_map(|pod| pod.node);
    nodes.for_each(|node| zones[node % cluster.zones] += 1);
    zones
}

/// Those of the `open` nodes that the app's rule leaves for one more pod, if only the pods that `exist` did.
pub fn allowed(cluster: &Cluster, app: usize, mut open: Vec<usize>, exist: impl Fn(&Running) -> bool) -> Vec<usize> {
    let rule = cluster.apps[app].rule;
    // Anti-affinity counts a terminating pod, and a spread rule does not.
    let zones = by_zone(cluster, app, |pod| exist(pod) && (rule == Rule::Apart || pod.facts.is_running()));
    let count = |node: &usize| zones[node % cluster.zones];
    let most = match rule {
        Rule::None => None,
        Rule::Apart => Some(0),
        Rule::Spread { is_required: true } => zones.iter().copied().min(),
        Rule::Spread { is_required: false } => open.iter().map(count).min(),
    };
    open.retain(|node| most.is_none_or(|most| count(node) <= most));
    open
}

pub fn node_groups(cluster: &Cluster, now: u64) -> Vec<NodeGroup> {
    let joined = cluster.machines.iter().enumerate().filter(|(node, _)| cluster.has_joined(*node, now));
    let groups = joined.map(|(node, machine)| NodeGroup {
        labels: [(names::ZONE_LABEL.into(), (node % cluster.zones).to_string())].into(),
        is_schedulable: machine.alive && !machine.facts.cordoned,
        names: BTreeSet::from([node.to_string()]),
        ..NodeGroup::default()
    });
    groups.collect()
}
