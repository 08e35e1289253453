//! Whose Node it is, and what is written to it.

use std::collections::BTreeMap;
use std::time::Duration;

use super::{Planner, Wait, WaitKind, notices, progress};
use crate::model::names;
use crate::model::notice::Cause;
use crate::model::time::seconds;
use crate::model::{
    Action, CallKey, Drain, Event, JOIN_WAIT, Node, NodeChange, NodeIdentity, Outcome, Query, Reason, Saved,
};

const SEARCH_INTERVAL: Duration = seconds(5);
/// A search may list every Node, so with no drain under way it is made less and less often, down to this.
const LONGEST_SEARCH_INTERVAL: Duration = seconds(600);
/// Progress is written at this pace at most; what a crash must not lose is written at once.
const PROGRESS_INTERVAL: Duration = seconds(1);

pub enum Standing<'a> {
    Ours(&'a Node),
    /// The instance has no Node.
    Absent,
    Unknown(Wait),
}

impl<'a> Standing<'a> {
    pub fn node(&self) -> Option<&'a Node> {
        if let Self::Ours(node) = self { Some(node) } else { None }
    }
}

pub fn identify<'a>(planner: &mut Planner<'a>) -> Standing<'a> {
    let name = match &planner.picture.node {
        NodeIdentity::Named(name) => name,
        NodeIdentity::Unknown => return search(planner),
        NodeIdentity::None => return Standing::Absent,
    };
    let seen = planner.look::<Node>(Query::node(name), "the Node");
    let (node, us) = (seen.iter().next(), &planner.picture.instance.id);
    planner.plan.ready = seen.doubt.is_none();
    match (node, seen.doubt) {
        (Some(Node { instance: Some(other), .. }), _) if other != us => {
            planner.plan.ready = false;
            let why = format!("Node {name} belongs to instance {other}, not to {us}, so it is left alone");
            planner.report(None, Event::new(Reason::WrongNode, &why));
            Standing::Unknown(Wait::new(WaitKind::Fault, why))
        }
        (Some(node), _) => Standing::Ours(node),
        (None, Some(doubt)) => Standing::Unknown(doubt),
        (None, None) => {
            planner.plan.ready = false;
            // The name may be mistaken, so only a search by provider id shows that there is no Node.
            search(planner)
        }
    }
}

fn search<'a>(planner: &mut Planner<'a>) -> Standing<'a> {
    let Some(drain) = &planner.picture.saved.drain else {
        let interval = (planner.now.since(planner.picture.since) / 4).clamp(SEARCH_INTERVAL, LONGEST_SEARCH_INTERVAL);
        planner.every(interval, Action::FindNode);
        return Standing::Unknown(Wait::unknown("the Node", None));
    };
    // A Node that was there and has been deleted is not waited for.
    let wait_policy = if planner.picture.resumed { Duration::ZERO } else { JOIN_WAIT };
    let given_up = drain.started + wait_policy;
    if !planner.reached(given_up) {
        planner.every(SEARCH_INTERVAL, Action::FindNode);
        return Standing::Unknown(Wait::new(
            WaitKind::Turn,
            "this instance has no Node; waiting for its kubelet to join",
        ));
    }
    match planner.read(Action::FindNode, given_up, "the Node").map(|answer| &answer.outcome) {
        Ok(Outcome::Node(None)) => {
            if drain.finished.is_none() {
                planner.every(SEARCH_INTERVAL, Action::FindNode);
            }
            Standing::Absent
        }
        Ok(_) => {
            planner.every(SEARCH_INTERVAL, Action::FindNode);
            Standing::Unknown(Wait::unknown("the Node", None))
        }
        Err(wait) => Standing::Unknown(wait),
    }
}

/// Whether the drain annotation was meant for an earlier instance of the same name.
pub fn has_inherited_request(planner: &Planner<'_>, node: &Node) -> bool {
    node.saved.as_ref().is_some_and(|stored| {
        stored.instance != planner.picture.instance.id && stored.notices.contains_key(Cause::Requested.name())
    })
}

/// Notes when new pods are first kept off the node. Pods do not move before that, or they might come back.
pub fn await_closed(planner: &mut Planner<'_>, standing: &Standing<'_>, drain: &mut Drain) {
    match standing {
        Standing::Ours(node) if node.cordoned || node.autoscaler_taint.is_some() && !planner.plan.response.cordon => {
            drain.closed.get_or_insert(planner.now);
        }
        Standing::Ours(_) => {
            drain.closed = None;
            planner.wait(match planner.error_of(&CallKey::UPDATE_NODE) {
                Some(error) => Wait::new(WaitKind::Fault, format!("cannot cordon the node: {error}")),
                None => Wait::new(WaitKind::Turn, "cordoning the node"),
            });
        }
        Standing::Unknown(wait) => planner.wait(wait.clone()),
        Standing::Absent => {}
    }
}

pub fn write(planner: &mut Planner<'_>, node: &Node) {
    for mistake in &node.mistakes {
        planner.report(None, Event::new(Reason::BadAnnotation, mistake).on(mistake));
    }
    let (change, is_urgent) = change(planner, node);
    // Both calls move the Node's version on, so the guarded one would fail if they overlapped.
    if [CallKey::UPDATE_NODE, CallKey::SET_CONDITION].iter().any(|key| planner.is_writing(key, node.version)) {
        return;
    }
    let is_due = |planner: &mut Planner<'_>, key: &CallKey| {
        planner.call_of(key).is_none_or(|call| planner.reached(call.started + PROGRESS_INTERVAL))
    };
    let planned = planner.plan.actions.len();
    if let Some(change) = change.filter(|_| is_urgent || is_due(planner, &CallKey::UPDATE_NODE)) {
        planner.call(Action::UpdateNode(change));
    }
    let condition = progress::condition(planner, node);
    if planner.plan.actions.len() == planned && node.condition.as_ref() != Some(&condition) {
        let flips = node.condition.as_ref().is_none_or(|shown| shown.drained != condition.drained);
        let is_news = flips || node.condition.as_ref().is_some_and(|shown| shown.reason != condition.reason);
        if is_news || is_due(planner, &CallKey::SET_CONDITION) {
            planner.call(Action::SetCondition { node: node.name.clone(), condition, flips });
        }
    }
}

/// The difference between the Node and what it should be, and whether it cannot wait.
fn change(planner: &mut Planner<'_>, node: &Node) -> (Option<NodeChange>, bool) {
    let unchanged = NodeChange { name: node.name.clone(), version: node.version, ..NodeChange::default() };
    let mut change = NodeChange { annotations: outdated_annotations(planner, node), ..unchanged.clone() };
    let blank = Saved::new(&planner.picture.instance.id);
    let stored = node.saved.as_ref().unwrap_or(&blank);
    let saved = &mut planner.plan.saved;

    let wants_label = saved.drain.as_ref().is_some_and(|drain| drain.leaving.is_some());
    let (cordon, label);
    (cordon, saved.cordoned) = claim(planner.plan.response.cordon, node.cordoned, stored.cordoned);
    (label, saved.labelled) = claim(wants_label, node.excluded, stored.labelled);
    change.cordon = cordon;
    saved.was_included = saved.labelled && (node.included || stored.was_included);
    if let Some(set) = label {
        change.labels.insert(names::EXCLUSION_LABEL.into(), (set || stored.was_included).then(|| set.to_string()));
    }
    if node.agent.as_ref() != Some(&saved.instance) {
        change.labels.insert(names::INSTANCE_LABEL.into(), Some(saved.instance.clone()));
    }
    if saved != stored {
        let text = (*saved != blank).then(|| serde_json::json!(saved).to_string());
        change.annotations.insert(names::SAVED_STATE.into(), text);
    }

    let finished = |saved: &Saved| saved.drain.as_ref().map(|drain| (drain.finished, drain.hooks_completed.len()));
    let is_urgent = cordon.is_some()
        || !change.labels.is_empty()
        || saved.in_consul != stored.in_consul
        || saved.notices != stored.notices
        || saved.deregistrations != stored.deregistrations
        || finished(saved) != finished(stored);
    ((change != unchanged).then_some(change), is_urgent)
}

/// For a cordon or a label: what to set it to, and whether it is then ours. Only our own is taken off.
fn claim(wanted: bool, present: bool, ours: bool) -> (Option<bool>, bool) {
    match (wanted, present) {
        (true, false) => (Some(true), true),
        (true, true) => (None, ours),
        (false, true) if ours => (Some(false), false),
        (false, _) => (None, false),
    }
}

fn outdated_annotations(planner: &mut Planner<'_>, node: &Node) -> BTreeMap<String, Option<String>> {
    let mut removals = BTreeMap::new();
    let offered = notices::offered(planner, Some(node));
    for (name, relayed) in &node.relayed {
        let ours = relayed.as_ref().filter(|to| to.instance == planner.picture.instance.id);
        if ours.is_none_or(|to| notices::is_void(planner, &to.notice, &offered)) {
            removals.insert(name.clone(), None);
        }
    }
    if node.drain_requested && has_inherited_request(planner, node) {
        removals.insert(names::DRAIN_REQUEST.into(), None);
    }
    removals
}
