//! A pod that is set not ready uses a disruption of its PodDisruptionBudget, with no check by the Eviction API. So the
//! nodes count the budget's pods themselves, and agree by their marks on who gets each disruption.

use super::await_budget::refusal_by;
use super::mark;
use crate::model::{Budget, CallKey, Pod};
use crate::plan::fact::Fact;
use crate::plan::pods::covered::Covered;
use crate::plan::pods::step::{Context, Halt, Step, Subject};
use crate::plan::wait::{Wait, WaitKind};

/// About 5 s of trying.
const MOST_FAILED_MARKS: u32 = 7;

pub enum ShareBudget {
    /// Before any step marks the pod, and so again once its mark shows.
    Count,
    Mark,
}

impl Step for ShareBudget {
    /// A pod with no hold takes part where another under its budget may have one, which the budget would show too late.
    fn applies(&self, subject: &Subject<'_, '_>) -> bool {
        let has_hold = subject.leaving.backend.endpoint_hold(subject.inputs.policy).is_some();
        covered(subject)
            .is_some_and(|(_, covered)| has_hold || !covered.as_ref().is_ok_and(|covered| !covered.is_mixed))
    }

    fn take<'a>(&self, subject: &Subject<'_, 'a>, context: &mut Context<'_, 'a>) -> Result<(), Halt> {
        let (inputs, leaving, uid) = (subject.inputs, subject.leaving, subject.leaving.pod.id.uid.as_str());
        let Some((budget, covered)) = covered(subject) else { return Ok(()) };
        let covered = covered.as_ref().map_err(|unknown| Halt::Hold(unknown.clone().into()))?;
        let own = covered.running.get(uid).filter(|own| !inputs.is_changing(own)).ok_or(Halt::Busy)?;
        if matches!(self, Self::Mark) {
            return mark::hold(inputs, own, false);
        }
        // A write to another of our pods may be its mark. Once this pod has its own, later ones count it as gone.
        let is_marked = own.live_mark(inputs.now).is_some();
        let is_in_doubt =
            |other: &&&Pod| !is_marked && (inputs.is_changing(other) || context.planner.is_changing(other));
        let ours =
            subject.all.awaited().map(|other| other.pod.id.uid.as_str()).filter(|uid| covered.staying.contains(uid));
        let going = ours.filter_map(|uid| covered.running.get(uid)).filter(|pod| pod.id == own.id || is_in_doubt(pod));
        if covered.staying.len() - going.count() >= budget.desired_healthy as usize {
            return Ok(());
        }
        let healthy = covered.running.values().copied().filter(|pod| pod.shows_ready());
        let wait = Wait::new(WaitKind::Budget, refusal_by(&leaving.budgets));
        Err(mark::halt_among(subject, healthy, budget.desired_healthy, wait))
    }
}

/// Whether the pod's budget, if it has one, is shared out in this way, and will let it go once it is not ready.
pub fn allows_hold(subject: &Subject<'_, '_>) -> bool {
    let Some((budget, Ok(covered))) = covered(subject) else { return subject.leaving.budgets.is_empty() };
    let own = covered.running.get(subject.leaving.pod.id.uid.as_str());
    // A budget that wants no healthy pod lets one that is not ready go only while it has one all the same.
    budget.desired_healthy > 0 || covered.healthy > usize::from(own.is_some_and(|own| own.shows_ready()))
}

/// The pod's one budget and that budget's pods, unless those cannot be read or the pod cannot be marked.
fn covered<'s, 'a>(subject: &Subject<'s, 'a>) -> Option<(&'a Budget, &'s Fact<Covered<'a>>)> {
    let leaving = subject.leaving;
    let failures = subject.inputs.call(&CallKey::change_pod(&leaving.pod.id)).map_or(0, |call| call.failures);
    let budget = leaving.counting_budget().filter(|_| !leaving.has_failed_patch || failures < MOST_FAILED_MARKS)?;
    Some((budget, subject.all.covered.get(budget.uid.as_str())?.as_ref()?))
}
