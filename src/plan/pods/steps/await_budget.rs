//! Waits until the pod's PodDisruptionBudget is likely to allow its eviction. The Eviction API has the last word; this
//! spares it refusals, and keeps a pod from leaving traffic in vain.

use std::time::Duration;

use crate::model::Budget;
use crate::model::time::seconds;
use crate::plan::inputs::Inputs;
use crate::plan::pods::forecast::PodForecast;
use crate::plan::pods::leaving_pod::{LeavingPod, Phase};
use crate::plan::pods::step::{Context, Halt, Step, Subject};
use crate::plan::routes::{self, Scope};
use crate::plan::wait::WaitKind;

/// Behind the watch, in case it has missed a change.
const RETRY_INTERVAL: Duration = seconds(10);
const RECOUNT_WAIT: Duration = seconds(2);

pub struct AwaitBudget;

/// How the Eviction API checks a pod.
enum Check<'a> {
    /// A pending pod skips its budgets.
    Skipped,
    /// No budget is known to count it, but one may still refuse it.
    Uncounted,
    Counted(&'a Budget),
    /// Several budgets cover it.
    Impossible,
}

fn check<'a>(inputs: Inputs<'_>, leaving: &LeavingPod<'a>) -> Check<'a> {
    match leaving.budgets[..] {
        _ if leaving.pod.pending => Check::Skipped,
        [budget] if leaving.pod.ready_since.is_some() && !inputs.is_in_endpoint_hold(leaving.pod) => {
            Check::Counted(budget)
        }
        [] | [_] => Check::Uncounted,
        _ => Check::Impossible,
    }
}

impl Step for AwaitBudget {
    fn take<'a>(&self, subject: &Subject<'_, 'a>, context: &mut Context<'_, 'a>) -> Result<(), Halt> {
        let (inputs, leaving) = (subject.inputs, subject.leaving);
        routes::await_known(inputs, &leaving.backend).map_err(|unknown| Halt::Hold(unknown.into()))?;
        let (refusal, version) = (inputs.refusal(leaving.pod), leaving.budget_version());
        let was_just_refused =
            refusal.is_some_and(|(at, then)| then == version && !inputs.reached(at + RETRY_INTERVAL));
        // A budget counts again a moment after a pod's readiness has changed, and that is no reason to put the pod back.
        if was_just_refused
            && inputs.is_in_endpoint_hold(leaving.pod)
            && refusal.is_some_and(|(at, _)| !inputs.reached(at + RECOUNT_WAIT))
        {
            return Err(Halt::Busy);
        }
        let is_open = match check(inputs, leaving) {
            Check::Skipped => true,
            Check::Uncounted => !was_just_refused,
            Check::Counted(budget) => !was_just_refused && take_disruption(subject, context, budget)?,
            Check::Impossible => false,
        };
        if is_open { Ok(()) } else { Halt::wait(WaitKind::Budget, refusal_by(&leaving.budgets)) }
    }

    fn forecast(&self, subject: &Subject<'_, '_>, ahead: u32, forecast: &mut PodForecast) {
        let leaving = subject.leaving;
        match check(subject.inputs, leaving) {
            Check::Impossible => forecast.block(&refusal_by(&leaving.budgets)),
            // Its replacement gives the budget a pod to spare.
            _ if leaving.evacuated_from().is_some() => {}
            Check::Counted(budget) if budget.allowed == 0 => forecast.block(&refusal_by(&leaving.budgets)),
            Check::Counted(budget) => {
                let takes = leaving.turn(subject.inputs).saturating_mul(ahead / budget.allowed);
                forecast.add(&format!("within PodDisruptionBudget {}", budget.name), takes);
            }
            Check::Skipped | Check::Uncounted => {}
        }
    }
}

/// Returns whether the budget has a disruption for the pod, or is to be tried although it looks closed.
fn take_disruption<'a>(
    subject: &Subject<'_, 'a>,
    context: &mut Context<'_, 'a>,
    budget: &'a Budget,
) -> Result<bool, Halt> {
    let (inputs, leaving) = (subject.inputs, subject.leaving);
    let allowance = context.allowances.entry(&budget.uid).or_default();
    // A pod is neither marked nor taken out of traffic for an eviction that is likely to be refused.
    let may_probe =
        leaving.others_needed(inputs) == 0 && routes::reaching(inputs, &leaving.backend, Scope::Pod).next().is_none();
    let is_probe_due =
        allowance.taken == 0 && allowance.last_refusal.is_none_or(|at| inputs.reached(at + RETRY_INTERVAL));
    if allowance.taken < budget.allowed || may_probe && is_probe_due {
        allowance.taken += 1;
        return Ok(true);
    }
    // A pod that is on its way out is not put back on a guess.
    let is_on_its_way = leaving.pod.mark.is_some() || leaving.phase == Phase::OutOfTraffic;
    if is_on_its_way && allowance.taken - allowance.in_flight < budget.allowed { Err(Halt::Busy) } else { Ok(false) }
}

pub fn refusal_by(budgets: &[&Budget]) -> String {
    let names = budgets.iter().map(|budget| budget.name.as_str()).collect::<Vec<_>>().join(" and ");
    match budgets.len() {
        0 => "a PodDisruptionBudget refuses its eviction".to_owned(),
        1 => format!("PodDisruptionBudget {names} allows no disruption"),
        _ => format!("PodDisruptionBudgets {names} both cover it, and Kubernetes evicts no such pod"),
    }
}
