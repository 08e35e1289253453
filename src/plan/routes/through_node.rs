//! The route from a load balancer through this node: a host port, the host network, or a `Local` Service.

use std::time::Duration;

use super::backend::{Backend, have_long_been_out};
use super::route::{Route, Scope};
use crate::model::time::seconds;
use crate::model::{Action, Drain, Health, Node, Outcome, Pod, Saved, TargetGroup};
use crate::plan::fact::Fact;
use crate::plan::inputs::Inputs;
use crate::plan::node::NodeFacts;
use crate::plan::planner::{Planner, Reader};
use crate::plan::wait::{Wait, WaitKind};
use crate::plan::{load_balancers, targets};

const HEALTH_POLL: Duration = seconds(1);
const NODE_POLL: Duration = seconds(2);
/// A few other nodes are enough to find one that is healthy.
const NODES_ASKED: usize = 5;

pub struct ThroughNode;

impl Route for ThroughNode {
    fn scope(&self) -> Scope {
        Scope::Node
    }

    fn serves(&self, _: Inputs<'_>, backend: &Backend<'_>) -> Fact<bool> {
        Ok(backend.is_reached_through_node())
    }

    fn await_quiet(&self, planner: &mut Planner<'_>, drain: &Drain, backend: &Backend<'_>) -> Result<(), Wait> {
        let is_leaving = planner.response.leave_load_balancers && drain.load_balancers_left.is_none();
        match is_leaving && backend.is_reached_through_node() {
            true => {
                Err(Wait::new(WaitKind::LoadBalancer, "takes a load balancer's traffic here until that has drained"))
            }
            false => Ok(()),
        }
    }

    fn is_nearly_quiet(&self, planner: &Planner<'_>, _: &Pod) -> bool {
        have_long_been_out(planner.saved.node_targets(), planner.inputs.now)
    }

    fn undo(&self, planner: &mut Planner<'_>, node: &NodeFacts<'_>) -> Vec<Wait> {
        load_balancers::rejoin(planner, node)
    }

    fn describe(&self, _: Inputs<'_>, _: &Backend<'_>) -> Option<String> {
        Some("held until the load balancers drain".to_owned())
    }
}

/// Those of the first few of these Nodes that are known not to be leaving.
pub fn read_staying_nodes<'a, 'n>(reader: &mut Reader<'a>, names: impl Iterator<Item = &'n str>) -> Vec<&'a Node> {
    let read = |name: &str| match &reader.poll(NODE_POLL, Action::ReadNode(name.to_owned()))?.outcome {
        Outcome::Node(node) => node.as_deref().filter(|node| !node.is_leaving()),
        _ => None,
    };
    names.take(NODES_ASKED).filter_map(read).collect()
}

/// Returns whether each target group that leads to the pod has one of `nodes` as a healthy target.
pub fn read_health_elsewhere(
    reader: &mut Reader<'_>,
    saved: &Saved,
    drain: &Drain,
    backend: &Backend<'_>,
    nodes: &[&Node],
) -> bool {
    let ports: Vec<i32> = backend.node_ports().collect();
    let leads_here = |port: Option<i32>| ports.is_empty() || port.is_none_or(|port| ports.contains(&port));
    let groups: Vec<&TargetGroup> =
        saved.node_targets().filter(|known| leads_here(known.target.port)).map(|known| &known.group).collect();
    if groups.is_empty() {
        return drain.discovered.is_some();
    }
    let staying: Vec<&str> = nodes
        .iter()
        .flat_map(|node| node.instance_id().into_iter().chain(node.addresses.iter().map(String::as_str)))
        .collect();
    let interval = HEALTH_POLL * groups.len() as u32;
    let readings: Vec<_> =
        groups.into_iter().map(|group| reader.poll(interval, Action::ReadTargets(group.clone()))).collect();
    readings.into_iter().all(|answer| {
        let mut listed = answer.into_iter().flat_map(targets::listed);
        listed.any(|listed| listed.health == Health::Serving && staying.contains(&listed.target.id.as_str()))
    })
}
