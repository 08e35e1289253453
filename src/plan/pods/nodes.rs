//! The other nodes, as far as they decide where a pod's successor can go.

use std::collections::BTreeSet;
use std::time::Duration;

use crate::model::time::{Time, seconds};
use crate::model::{Action, NodeGroup, Outcome, Pod, names};
use crate::plan::fact::Fact;
use crate::plan::planner::Reader;

/// For each 500 Nodes, since a listing costs the API server in proportion.
const POLL: Duration = seconds(10);
const WHAT: &str = "the other Nodes";

/// One listing, with every label that one of `own_pods` depends on, serves them all.
pub fn read<'a, 'p>(reader: &mut Reader<'a>, own_pods: impl Iterator<Item = &'p Pod>) -> Fact<&'a [NodeGroup]> {
    let keys = own_pods.flat_map(|pod| pod.placement.keys().cloned());
    let keys: BTreeSet<String> = keys.chain([names::ZONE_LABEL.to_owned()]).collect();
    let list = Action::ListNodes(keys.clone());
    let answer = reader.read_patiently(list.clone(), Time::default(), WHAT)?;
    match &answer.outcome {
        Outcome::NodeGroups(listed, groups) if listed.is_superset(&keys) => {
            let count: usize = groups.iter().map(|group| group.names.len()).sum();
            reader.poll(POLL * (count as u32 / 500 + 1), list);
            Ok(groups)
        }
        _ => {
            reader.poll(Duration::ZERO, list.clone());
            Err(reader.unanswered(&list.key(), WHAT))
        }
    }
}

pub fn group_of<'a>(nodes: &'a [NodeGroup], pod: &Pod) -> Option<&'a NodeGroup> {
    nodes.iter().find(|group| pod.node.as_ref().is_some_and(|node| group.names.contains(node)))
}

/// The groups with another node that the pod's successor may be scheduled to. Whether it has room is not known.
pub fn open_to<'a>(nodes: &'a [NodeGroup], pod: &Pod) -> impl Iterator<Item = &'a NodeGroup> {
    nodes.iter().filter(|group| {
        let has_other = group.names.iter().any(|name| Some(name) != pod.node.as_ref());
        has_other && group.is_schedulable && pod.placement.selects(group) && pod.placement.tolerates(group)
    })
}
