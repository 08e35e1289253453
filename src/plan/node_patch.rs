//! What is written to the Node: the cordon, the labels, the saved state and the condition.

use std::collections::BTreeMap;
use std::time::Duration;

use super::planner::Planner;
use crate::model::time::seconds;
use crate::model::{Action, CallKey, Condition, Event, Node, NodeChange, Reason, Saved, names};

/// Progress is written at this pace at most; what a crash must not lose is written at once.
const PROGRESS_INTERVAL: Duration = seconds(1);

pub fn write(planner: &mut Planner<'_>, node: &Node, condition: Condition) {
    let inputs = planner.inputs;
    for mistake in &node.mistakes {
        planner.report(None, Event::new(Reason::BadAnnotation, mistake).on(mistake));
    }
    let (change, is_urgent) = change(planner, node);
    // Both calls move the Node's version on, so the guarded one would fail if they overlapped.
    if [CallKey::UPDATE_NODE, CallKey::SET_CONDITION].iter().any(|key| inputs.is_writing(key, node.version)) {
        return;
    }
    let is_due = |key: &CallKey| inputs.call(key).is_none_or(|call| inputs.reached(call.started + PROGRESS_INTERVAL));
    if let Some(change) = change.filter(|_| is_urgent || is_due(&CallKey::UPDATE_NODE)) {
        planner.call(Action::UpdateNode(change));
    }
    if !planner.is_calling(&CallKey::UPDATE_NODE) && node.condition.as_ref() != Some(&condition) {
        let flips = node.condition.as_ref().is_none_or(|shown| shown.drained != condition.drained);
        let is_news = flips || node.condition.as_ref().is_some_and(|shown| shown.reason != condition.reason);
        if is_news || is_due(&CallKey::SET_CONDITION) {
            planner.call(Action::SetCondition { node: node.name.clone(), condition, flips });
        }
    }
}

/// The difference between the Node and what it should be, and whether it cannot wait.
fn change(planner: &mut Planner<'_>, node: &Node) -> (Option<NodeChange>, bool) {
    let unchanged = NodeChange { name: node.name.clone(), version: node.version, ..NodeChange::default() };
    let mut change = NodeChange { annotations: outdated_annotations(planner, node), ..unchanged.clone() };
    let blank = Saved::new(&planner.inputs.picture.instance.id);
    let stored = node.saved.as_ref().unwrap_or(&blank);
    let (saved, policy) = (&mut planner.saved, planner.inputs.policy);

    let needs_label = saved.drain.as_ref().is_some_and(|drain| drain.leaving.is_some());
    let label;
    (change.cordon, saved.cordoned) = claim(planner.response.cordon, node.cordoned, stored.cordoned);
    (label, saved.labelled) = claim(needs_label, node.excluded, stored.labelled);
    saved.was_included = saved.labelled && (node.included || stored.was_included);
    saved.unassisted = if policy.in_place_of_agent { stored.unassisted } else { !policy.assist };
    if let Some(set) = label {
        change.labels.insert(names::EXCLUSION_LABEL.into(), (set || stored.was_included).then(|| set.to_string()));
    }
    if policy.in_place_of_agent && node.has_load_balancer_request {
        change.labels.insert(names::LOAD_BALANCER_REQUEST.into(), None);
        change.annotations.insert(names::LOAD_BALANCER_REQUEST.into(), None);
    }
    if node.agent.as_ref() != Some(&saved.instance) {
        change.labels.insert(names::INSTANCE_LABEL.into(), Some(saved.instance.clone()));
    }
    if saved != stored {
        let text = (*saved != blank).then(|| serde_json::to_string(saved).unwrap_or_default());
        change.annotations.insert(names::SAVED_STATE.into(), text);
    }

    let milestones = |saved: &Saved| {
        saved
            .drain
            .as_ref()
            .map(|drain| (drain.finished, drain.hooks_completed.len(), drain.fallen_back.len(), drain.owners.len()))
    };
    let is_urgent = change.cordon.is_some()
        || !change.labels.is_empty()
        || saved.in_consul != stored.in_consul
        || saved.notices != stored.notices
        || saved.deregistrations != stored.deregistrations
        || saved.drain.as_ref().map(|drain| &drain.cleared) != stored.drain.as_ref().map(|drain| &drain.cleared)
        || milestones(saved) != milestones(stored);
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

fn outdated_annotations(planner: &Planner<'_>, node: &Node) -> BTreeMap<String, Option<String>> {
    let instance = &planner.inputs.picture.instance.id;
    let inherited = (node.drain_requested && node.has_inherited_request(instance)).then_some(names::DRAIN_REQUEST);
    // It would force the pods of the next drain that someone asks for.
    let is_stale = node.requested_deadline.is_some() && (!node.drain_requested || inherited.is_some());
    planner
        .spent_relays
        .iter()
        .map(String::as_str)
        .chain(inherited)
        .chain(is_stale.then_some(names::DEADLINE))
        .map(|name| (name.to_owned(), None))
        .collect()
}
