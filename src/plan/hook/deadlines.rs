//! When the hooks stop holding the instance.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::model::notice::HookName;
use crate::model::time::{Time, seconds};
use crate::model::{Action, Drain, Hook, Outcome};
use crate::plan::inputs::Inputs;
use crate::plan::planner::Reader;
use crate::plan::response::Deadline;

/// The hook is completed this long before a timeout would apply its default result.
const TIMEOUT_MARGIN: Duration = seconds(2);

/// The deadline at which pods are forced, and the moment at which the drain is given up without that.
pub fn of_hooks(
    reader: &mut Reader<'_>,
    drain: &Drain,
    group: &str,
    ours: &BTreeMap<HookName, Option<&Hook>>,
    from: Time,
    drain_timeout: Option<Duration>,
) -> (Option<Deadline>, Option<Time>) {
    let inputs = reader.inputs;
    let known = || ours.iter().filter_map(|(name, hook)| Some((name, (*hook)?)));
    let global = known().filter_map(|(_, hook)| Some(drain.hook_began? + hook.global_timeout - TIMEOUT_MARGIN));
    let timeouts = global.chain(drain_timeout.map(|timeout| from + timeout));
    // With heartbeats failing we cannot answer either, so the hook's default result decides whether the instance is kept.
    let holding = known().filter(|(name, _)| !drain.hooks_completed.contains(&name.name));
    let lapses = holding.filter_map(|(name, hook)| Some((lapse(inputs, drain, name, hook)?, hook.abandons)));
    let all = timeouts.map(|at| (Deadline { at, from }, true)).chain(lapses);

    let retention = reader.read(Action::ReadRetention(group.to_owned()), from, "the instance lifecycle policy");
    let retains = retention.as_ref().is_ok_and(|answer| answer.outcome == Outcome::Retains(true));
    let is_pending = retention.is_err_and(|unknown| unknown.is_pending());
    let (kept, lost): (Vec<_>, Vec<_>) = all.partition(|(_, can_abandon)| *can_abandon && (retains || is_pending));
    let earliest =
        |all: Vec<(Deadline, bool)>| all.into_iter().map(|(deadline, _)| deadline).min_by_key(|deadline| deadline.at);
    (earliest(lost), earliest(kept).filter(|_| retains).map(|deadline| deadline.at))
}

/// While heartbeats keep failing, and half of the hook's heartbeat timeout has gone since one worked.
fn lapse(inputs: Inputs<'_>, drain: &Drain, name: &HookName, hook: &Hook) -> Option<Deadline> {
    let heartbeat = Action::Heartbeat(name.clone());
    inputs.call(&heartbeat.key()).filter(|call| call.failures > 1)?;
    // An earlier run may have sent one just before this one began.
    let last = inputs.answer(&heartbeat).map_or(drain.hook_began?.max(inputs.picture.since), |answer| answer.asked);
    let from = last + hook.heartbeat / 2;
    inputs.reached(from).then_some(Deadline { at: last + hook.heartbeat, from })
}
