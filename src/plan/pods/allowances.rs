//! What is left of each PodDisruptionBudget while one plan is made.

use std::collections::BTreeMap;
use std::time::Duration;

use super::facts::PodFacts;
use crate::model::time::{Time, seconds};
use crate::model::{Budget, CallKey, PodHistory};
use crate::plan::inputs::Inputs;

/// A budget that has not changed by then was not charged for the eviction.
const WATCH_LAG: Duration = seconds(1);

/// By the budget's UID.
pub type Allowances<'a> = BTreeMap<&'a str, Allowance>;

#[derive(Default)]
pub struct Allowance {
    /// The disruptions that the budget's status does not show yet.
    pub taken: u32,
    /// The part of `taken` that is calls under way, which may be no evictions or be in the budget already.
    pub in_flight: u32,
    pub last_refusal: Option<Time>,
}

pub fn allowances<'a>(inputs: Inputs<'_>, facts: &PodFacts<'a>) -> Allowances<'a> {
    let mut allowances = Allowances::new();
    for (pod, budget) in facts.awaited().flat_map(|leaving| leaving.budgets.iter().map(|budget| (leaving.pod, budget)))
    {
        let is_unseen = |history: &&PodHistory| is_charge_unseen(inputs, history, budget);
        let allowance = allowances.entry(&budget.uid).or_insert_with(|| Allowance {
            taken: inputs.picture.history.values().filter(is_unseen).count() as u32,
            ..Allowance::default()
        });
        if inputs.is_in_flight(&CallKey::change_pod(&pod.id)) && inputs.history(pod).filter(is_unseen).is_none() {
            allowance.taken += 1;
            allowance.in_flight += 1;
        }
        allowance.last_refusal = allowance.last_refusal.max(inputs.refusal(pod).map(|(at, _)| at));
    }
    allowances
}

/// Whether the pod's eviction has gone out, and the budget's watch has yet to show it.
fn is_charge_unseen(inputs: Inputs<'_>, history: &PodHistory, budget: &Budget) -> bool {
    history.charged.is_some_and(|(sent, version)| version == budget.version && !inputs.reached(sent + WATCH_LAG))
}
