//! Whose Node it is, which pods are on it, and whether new pods are kept off it.

use std::time::Duration;

use super::fact::{Unknown, Watched};
use super::planner::{Planner, Reader};
use super::wait::{Progress, Wait, WaitKind};
use crate::model::time::seconds;
use crate::model::{Action, CallKey, Drain, Event, JOIN_WAIT, Node, NodeIdentity, Outcome, Pod, Query, Reason};

const SEARCH_INTERVAL: Duration = seconds(5);
/// A search may list every Node, so with no drain under way it is made less and less often, down to this.
const LONGEST_SEARCH_INTERVAL: Duration = seconds(600);

pub struct NodeFacts<'a> {
    pub lookup: Lookup<'a>,
    pub pods: Watched<'a, Pod>,
    /// The Node is ours, and the watches of it and of its pods are working.
    pub is_current: bool,
}

pub enum Lookup<'a> {
    Ours(&'a Node),
    /// The instance has no Node.
    Absent,
    Unknown(Wait),
}

impl<'a> NodeFacts<'a> {
    pub fn own(&self) -> Option<&'a Node> {
        if let Lookup::Ours(node) = self.lookup { Some(node) } else { None }
    }

    fn without_node(lookup: Lookup<'a>) -> Self {
        let pods = if matches!(lookup, Lookup::Absent) { Watched::Current(Vec::new()) } else { Watched::NotStarted };
        Self { lookup, pods, is_current: false }
    }
}

pub fn identify<'a>(planner: &mut Planner<'a>) -> NodeFacts<'a> {
    let (picture, drain) = (planner.inputs.picture, planner.saved.drain.as_ref());
    let name = match &picture.node {
        NodeIdentity::Named(name) => name,
        NodeIdentity::Unknown => return NodeFacts::without_node(search(&mut planner.reader, drain)),
        NodeIdentity::None => return NodeFacts::without_node(Lookup::Absent),
    };
    let (watched, us) = (planner.reader.watch::<Node>(Query::node(name), "the Node"), &picture.instance.id);
    let lookup = match (watched.iter().next(), watched.unknown()) {
        (Some(Node { instance: Some(other), .. }), _) if other != us => {
            let why = format!("Node {name} belongs to instance {other}, not to {us}, so it is left alone");
            planner.report(None, Event::new(Reason::WrongNode, &why));
            Lookup::Unknown(Wait::new(WaitKind::Fault, why))
        }
        (Some(node), unknown) => {
            let pods = planner.reader.watch(Query::pods_on(&node.name), "the node's pods");
            let is_current = unknown.is_none() && pods.unknown().is_none();
            return NodeFacts { lookup: Lookup::Ours(node), pods, is_current };
        }
        (None, Some(unknown)) => Lookup::Unknown(unknown.clone().into()),
        // The name may be mistaken, so only a search by provider id shows that there is no Node.
        (None, None) => search(&mut planner.reader, drain),
    };
    NodeFacts::without_node(lookup)
}

fn search<'a>(reader: &mut Reader<'a>, drain: Option<&Drain>) -> Lookup<'a> {
    let (inputs, searching) = (reader.inputs, Lookup::Unknown(Unknown::pending("the Node").into()));
    let Some(drain) = drain else {
        let interval = (inputs.now.since(inputs.picture.since) / 4).clamp(SEARCH_INTERVAL, LONGEST_SEARCH_INTERVAL);
        reader.poll(interval, Action::FindNode);
        return searching;
    };
    // A Node that was there and has been deleted is not waited for.
    let joins_by = drain.started + if inputs.picture.resumed { Duration::ZERO } else { JOIN_WAIT };
    let lookup = if inputs.reached(joins_by) {
        match reader.read(Action::FindNode, joins_by, "the Node").map(|answer| &answer.outcome) {
            Ok(Outcome::Node(None)) if drain.finished.is_some() => return Lookup::Absent,
            Ok(Outcome::Node(None)) => Lookup::Absent,
            Ok(_) => searching,
            Err(unknown) => return Lookup::Unknown(unknown.into()),
        }
    } else {
        Lookup::Unknown(Wait::new(WaitKind::Turn, "this instance has no Node; waiting for its kubelet to join"))
    };
    reader.poll(SEARCH_INTERVAL, Action::FindNode);
    lookup
}

/// No new pod can be scheduled onto the instance.
pub struct Unschedulable(());

/// Records when new pods are first kept off the node. Pods do not move before that, or they might come back.
pub fn await_cordon(planner: &Planner<'_>, node: &NodeFacts<'_>, drain: &mut Drain) -> Progress<Unschedulable> {
    match &node.lookup {
        _ if drain.withdrawn.is_some() => {}
        Lookup::Ours(node) if node.cordoned || node.autoscaler_taint.is_some() && !planner.response.cordon => {
            drain.closed.get_or_insert(planner.inputs.now);
        }
        Lookup::Ours(_) => {
            drain.closed = None;
            let error = planner.inputs.error(&CallKey::UPDATE_NODE);
            return Err(Wait::new(WaitKind::Turn, "cordoning the node").unless_failed("cordon the node", error).into());
        }
        Lookup::Unknown(wait) => return Err(wait.clone().into()),
        Lookup::Absent => {}
    }
    Ok(Unschedulable(()))
}
