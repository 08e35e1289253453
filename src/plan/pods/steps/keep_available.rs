//! Keeps enough of a workload's pods available, however many nodes drain: all of them for an evacuated pod, and otherwise
//! the minimum available.

use super::await_replacement::wait_for_replacement;
use super::{fall_back, mark};
use crate::model::time::spell;
use crate::model::{Event, Pod, Reason, WorkloadKind};
use crate::plan::pods::forecast::PodForecast;
use crate::plan::pods::replicas::Replicas;
use crate::plan::pods::step::{Context, Halt, Step, Subject};
use crate::plan::wait::{Wait, WaitKind};

pub struct KeepAvailable;

impl Step for KeepAvailable {
    fn applies(&self, subject: &Subject<'_, '_>) -> bool {
        subject.leaving.others_needed(subject.inputs) > 0
    }

    fn take<'a>(&self, subject: &Subject<'_, 'a>, context: &mut Context<'_, 'a>) -> Result<(), Halt> {
        let (leaving, pod) = (subject.leaving, subject.leaving.latest());
        let (Some(replicas), needed) = (leaving.replicas(), leaving.others_needed(subject.inputs)) else {
            return Ok(());
        };
        if context.counts.others_staying(pod) >= needed {
            // Where pods cannot be marked, the count holds at least among this node's.
            let cannot_mark = leaving.has_given_up_on_calls && leaving.has_failed_patch;
            let marked = match cannot_mark {
                true if replicas.has_unseen_write => Err(Halt::Busy),
                true => Ok(()),
                false => mark::hold(subject.inputs, pod, replicas.has_unseen_write),
            };
            if matches!(marked, Ok(()) | Err(Halt::Change(_))) {
                context.counts.staying.remove(pod.id.uid.as_str());
            }
            return marked;
        }
        let wait = match leaving.evacuated_from().is_some() {
            true => wait_for_replacement(),
            false if goes_below_minimum(subject, replicas, context) => return Ok(()),
            false => wait_for_minimum(replicas, needed),
        };
        let halt = mark::halt_for_too_few(subject, replicas, context.counts, wait);
        // Waiting gives up any mark, so the pod is one more for our other pods to count on.
        if matches!(halt, Halt::Wait(_)) && replicas.is_available(pod) {
            context.counts.staying.insert(&pod.id.uid);
        }
        Err(halt)
    }

    fn forecast(&self, subject: &Subject<'_, '_>, ahead: u32, forecast: &mut PodForecast) {
        let (leaving, minimum) = (subject.leaving, subject.leaving.minimum(subject.inputs));
        let Some(replicas) = leaving.replicas().filter(|_| minimum > 0 && leaving.evacuated_from().is_none()) else {
            return;
        };
        let at_a_time = replicas.available_count().saturating_sub(minimum).max(1);
        let takes = leaving.turn(subject.inputs).saturating_mul(ahead / at_a_time);
        forecast.add(&format!("{minimum} of {} stay ready", replicas.workload.replicas), takes);
    }
}

fn wait_for_minimum(replicas: &Replicas<'_>, needed: u32) -> Wait {
    let (workload, trouble) =
        (&replicas.workload, replicas.trouble().map(|why| format!(" ({why})")).unwrap_or_default());
    let why = format!("{workload} keeps {needed} of its {} replicas ready{trouble}", workload.replicas);
    Wait::new(WaitKind::MinAvailable, why)
}

/// In a drain with a deadline, one pod goes below the minimum after each `--surge-timeout` without progress.
/// In any drain, all do once an unknown controller has created no successor in that time.
fn goes_below_minimum(subject: &Subject<'_, '_>, replicas: &Replicas<'_>, context: &mut Context<'_, '_>) -> bool {
    let (pod, timeout) = (subject.leaving.pod, subject.inputs.policy.surge_timeout);
    let has_no_successor = replicas.workload.kind == WorkloadKind::Other && replicas.lacks_pods();
    // The pod that goes keeps its turn while it is not ready.
    let is_held = |own: &Pod| own.node == pod.node && subject.inputs.is_in_endpoint_hold(own);
    let is_turn = is_held(subject.leaving.latest())
        || !context.counts.has_gone_below_minimum && !replicas.has_unseen_write && !replicas.pods().any(is_held);
    let may_go = (context.drain.deadline.is_some() || has_no_successor) && is_turn;
    if !may_go || !fall_back::is_stalled(subject, replicas, context) {
        return false;
    }
    if has_no_successor {
        context.drain.fallen_back.insert(replicas.workload.uid.clone());
    }
    context.counts.has_gone_below_minimum = true;
    let (workload, timeout) = (&replicas.workload, spell(timeout));
    let message =
        format!("{workload} made no progress in {timeout}, so this pod is evicted below its minimum available");
    context.planner.report(Some(context.drain), Event::new(Reason::FloorGaveWay, message).about(&pod.id));
    true
}
