//! When an eviction is worth trying. The Eviction API has the last word; this only spares it refusals.

use std::collections::BTreeMap;
use std::time::Duration;

use super::app::may_be_out_of_traffic;
use super::steps::Step;
use super::subject::Subject;
use super::{Planner, Wait, WaitKind};
use crate::model::time::{Time, seconds};
use crate::model::{Budget, CallKey, PodHistory};

/// Behind the watch, in case it has missed a change.
const RETRY_INTERVAL: Duration = seconds(10);
/// A budget that has not changed by then was not charged for the eviction.
const WATCH_LAG: Duration = seconds(1);

/// What is left of each budget in this plan, by UID.
#[derive(Default)]
pub struct Allowances<'a>(BTreeMap<&'a str, Allowance>);

#[derive(Default)]
struct Allowance {
    taken: u32,
    /// The part of `taken` that is calls under way, which may be no evictions or be in the budget already.
    in_flight: u32,
    last_refusal: Option<Time>,
}

impl<'a> Allowances<'a> {
    pub fn new(planner: &mut Planner<'_>, subjects: &[Subject<'a>]) -> Self {
        let (mut allowances, history) = (Self::default(), &planner.picture.history);
        for subject in subjects {
            let id = &subject.pod.id;
            let in_flight = planner.is_in_flight(&CallKey::change_pod(id));
            let refused = planner.refusal(subject.pod);
            for budget in &subject.budgets {
                let mut is_unseen = |history: &&PodHistory| is_charge_unseen(planner, history, budget);
                let allowance = allowances.0.entry(&budget.uid).or_insert_with(|| Allowance {
                    taken: history.values().filter(&mut is_unseen).count() as u32,
                    ..Allowance::default()
                });
                let in_flight = u32::from(in_flight && history.get(&id.uid).filter(is_unseen).is_none());
                allowance.taken += in_flight;
                allowance.in_flight += in_flight;
                allowance.last_refusal = allowance.last_refusal.max(refused.map(|(at, _)| at));
            }
        }
        allowances
    }

    /// Takes one disruption for the pod, and returns the version of its budget.
    /// With `may_probe`, an eviction is now and then tried although the budget looks closed.
    pub fn take(
        &mut self,
        planner: &mut Planner<'_>,
        subject: &Subject<'a>,
        may_probe: bool,
    ) -> Result<Option<u64>, Step> {
        let pod = subject.pod;
        let refused = planner.refusal(pod);
        let version = subject.budgets.first().map(|budget| budget.version);
        let is_unchanged = refused.is_some_and(|(at, then)| then == version && !planner.reached(at + RETRY_INTERVAL));
        let is_open = match subject.budgets.as_slice() {
            _ if pod.pending => true,
            [] => !is_unchanged,
            [_] if pod.ready_since.is_none() => !is_unchanged,
            [budget] => {
                let allowance = self.0.entry(&budget.uid).or_default();
                let is_probe_due = allowance.taken == 0
                    && allowance.last_refusal.is_none_or(|at| planner.reached(at + RETRY_INTERVAL));
                let is_open = !is_unchanged && (allowance.taken < budget.allowed || may_probe && is_probe_due);
                // A pod that is on its way out is not put back on a guess.
                let may_be_open = !is_unchanged && allowance.taken - allowance.in_flight < budget.allowed;
                if !is_open && may_be_open && (pod.mark.is_some() || may_be_out_of_traffic(planner, pod)) {
                    return Err(Step::Busy);
                }
                allowance.taken += u32::from(is_open);
                is_open
            }
            _ => false,
        };
        if is_open { Ok(version) } else { Err(Step::Wait(Wait::new(WaitKind::Budget, describe(&subject.budgets)))) }
    }
}

/// Whether the pod's eviction has gone out, and the budget's watch has yet to show it.
fn is_charge_unseen(planner: &mut Planner<'_>, history: &PodHistory, budget: &Budget) -> bool {
    history.charged.is_some_and(|(sent, version)| version == budget.version && !planner.reached(sent + WATCH_LAG))
}

pub fn describe(budgets: &[&Budget]) -> String {
    let names = budgets.iter().map(|budget| budget.name.as_str()).collect::<Vec<_>>().join(" and ");
    match budgets.len() {
        0 => "a disruption budget refuses its eviction".to_owned(),
        1 => format!("budget {names} allows no disruption"),
        _ => format!("budgets {names} both cover it, and Kubernetes evicts no such pod"),
    }
}
