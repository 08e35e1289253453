//! The Node's condition, which shows people where the drain stands.

use super::planner::Planner;
use super::wait::{Wait, summary};
use super::{hook, notices};
use crate::model::{Condition, Node, Saved};

pub fn of_node(planner: &Planner<'_>, node: &Node, waits: &[Wait]) -> Condition {
    let (response, undoing) = (planner.response, || format!("undoing a drain; {}", summary(waits)));
    let is_undoing = !waits.is_empty() || node.saved.as_ref().is_some_and(Saved::has_changes);
    let (reason, message) = match &planner.saved.drain {
        Some(drain) if drain.withdrawn.is_some() => (Condition::RETURNING, undoing()),
        Some(drain) => {
            let (reason, state) = if !waits.is_empty() {
                let under_way = if response.evict { "Draining" } else { "Assisting" };
                let is_blocked = waits.iter().any(|wait| wait.kind.is_blocker());
                match response.pause.filter(|_| drain.paused.is_some()) {
                    Some(pause) => (Condition::PAUSED, pause.wait().to_string()),
                    None => (if is_blocked { Condition::BLOCKED } else { under_way }, summary(waits)),
                }
            } else if response.leave_load_balancers {
                let hook = hook::trouble(planner).map(|error| format!("; cannot complete the hook: {error}"));
                (Condition::DRAINED, format!("nothing needs this node{}", hook.unwrap_or_default()))
            } else {
                ("Assisting", "the pods have gone, but the node is still in its load balancers".to_owned())
            };
            (reason, format!("{}: {state}", drain.cause_names()))
        }
        None if response.cordon => ("Cordoned", "cordoned on a rebalance recommendation".to_owned()),
        None if is_undoing => (Condition::RETURNING, undoing()),
        None if notices::awaits_place(planner) => (
            Condition::WATCHING,
            "rebalance: waiting until fewer nodes than --max-rebalancing drain on advice".to_owned(),
        ),
        None => (Condition::WATCHING, "no drain under way".to_owned()),
    };
    Condition {
        drained: reason == Condition::DRAINED,
        reason: reason.to_owned(),
        message: message.trim_end_matches("; ").to_owned(),
    }
}
