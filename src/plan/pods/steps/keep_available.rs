//! Keeps enough of a workload's pods available, however many nodes drain: all of them for an evacuated pod, and otherwise
//! the minimum available.

use super::await_replacement::wait_for_replacement;
use super::mark;
use crate::model::time::spell;
use crate::model::{Event, Reason};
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
            let marked = mark::hold(subject, replicas);
            if matches!(marked, Err(Halt::Change(_))) {
                context.counts.staying.remove(pod.id.uid.as_str());
            }
            return marked;
        }
        let wait = match leaving.is_for_evacuation() {
            true => wait_for_replacement(),
            false if goes_below_minimum(subject, replicas, context) => return Ok(()),
            false => wait_for_minimum(replicas, needed),
        };
        let halt = mark::halt_for_too_few(subject, replicas, wait);
        // Waiting gives up any mark, so the pod is one more for our other pods to count on.
        if matches!(halt, Halt::Wait(_)) && replicas.is_available(pod) {
            context.counts.staying.insert(&pod.id.uid);
        }
        Err(halt)
    }

    fn forecast(&self, subject: &Subject<'_, '_>, ahead: u32, forecast: &mut PodForecast) {
        let (leaving, minimum) = (subject.leaving, subject.leaving.minimum(subject.inputs));
        let Some(replicas) = leaving.replicas().filter(|_| minimum > 0 && !leaving.is_for_evacuation()) else { return };
        let at_a_time = replicas.available_count().saturating_sub(minimum).max(1);
        let takes = replicas.start_up(subject.inputs, leaving.pod).saturating_mul(ahead / at_a_time);
        forecast.add(&format!("{minimum} of {} stay ready", replicas.workload.replicas), takes);
    }
}

fn wait_for_minimum(replicas: &Replicas<'_>, needed: u32) -> Wait {
    let (workload, trouble) =
        (replicas.workload, replicas.trouble().map(|why| format!(" ({why})")).unwrap_or_default());
    let why = format!("{workload} keeps {needed} of its {} replicas ready{trouble}", workload.replicas);
    Wait::new(WaitKind::MinAvailable, why)
}

/// In a drain with a deadline, one pod goes below the minimum after each `--surge-timeout` without progress.
fn goes_below_minimum(subject: &Subject<'_, '_>, replicas: &Replicas<'_>, context: &mut Context<'_, '_>) -> bool {
    let (inputs, pod, timeout) = (subject.inputs, subject.leaving.pod, subject.inputs.policy.surge_timeout);
    let may_go =
        context.drain.deadline.is_some() && !context.counts.has_gone_below_minimum && !replicas.has_unseen_write;
    if !may_go || !inputs.reached(replicas.last_progress(inputs, pod, context.drain) + timeout) {
        return false;
    }
    context.counts.has_gone_below_minimum = true;
    let (workload, timeout) = (replicas.workload, spell(timeout));
    let message =
        format!("{workload} made no progress in {timeout}, so this pod is evicted below its minimum available");
    context.planner.report(Some(context.drain), Event::new(Reason::FloorGaveWay, message).about(&pod.id));
    true
}
