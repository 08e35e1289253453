//! Some operators, such as Strimzi and KubeVirt, keep a pod's budget closed and take a refused eviction as the signal to
//! move that pod. So each such pod's eviction is tried, as `kubectl drain` would. It will be refused, so the pod stays in
//! traffic.

use std::time::Duration;

use crate::model::time::seconds;
use crate::model::{Budget, WorkloadKind};
use crate::plan::pods::step::{Context, Halt, Step, Subject};
use crate::plan::routes::{self, Scope};
use crate::plan::wait::{Wait, WaitKind};

const RETRY_INTERVAL: Duration = seconds(10);
/// For a pod that may be taken out of traffic for each attempt.
const ROUTED_RETRY_INTERVAL: Duration = seconds(60);
const PINNED_FOR: Duration = seconds(5);

pub struct SignalOperator;

impl Step for SignalOperator {
    fn take<'a>(&self, subject: &Subject<'_, 'a>, _: &mut Context<'_, 'a>) -> Result<(), Halt> {
        let (inputs, leaving, pod) = (subject.inputs, subject.leaving, subject.leaving.pod);
        // Meanwhile it holds neither a mark nor a disruption, so that the next pod gets its attempt.
        if let Some((at, why)) = inputs.history(pod).and_then(|history| history.denied.as_ref()) {
            let is_routed = routes::reaching(inputs, &leaving.backend, Scope::Pod).next().is_some();
            if !inputs.reached(*at + if is_routed { ROUTED_RETRY_INTERVAL } else { RETRY_INTERVAL }) {
                return Err(Halt::Wait(denial(why)));
            }
        }
        let kind = pod.workload().map(|(kind, _)| kind);
        let is_of_operator = kind.is_none() && pod.controller.is_some();
        let is_closed = match leaving.budgets[..] {
            [] => false,
            [budget] => {
                budget.allowed == 0
                    && (is_of_operator || kind == Some(WorkloadKind::StatefulSet) && stays_pinned(subject, budget))
            }
            _ => is_of_operator,
        };
        let last_try = inputs.history(pod).and_then(|history| history.eviction_tried);
        if is_closed
            && leaving.is_ready()
            && !inputs.is_in_endpoint_hold(pod)
            && last_try.is_none_or(|at| inputs.reached(at + RETRY_INTERVAL))
        {
            return Err(Halt::Change(leaving.eviction(inputs.now)));
        }
        Ok(())
    }
}

/// A budget with `minAvailable` looks pinned between one pod's end and its successor's creation. An eviction that then got
/// through would stop a pod that is still in traffic.
fn stays_pinned(subject: &Subject<'_, '_>, budget: &Budget) -> bool {
    let (inputs, backend) = (subject.inputs, &subject.leaving.backend);
    let is_routed =
        [Scope::Pod, Scope::Endpoints].iter().any(|scope| routes::reaching(inputs, backend, *scope).next().is_some());
    let since = inputs.picture.pinned_since.get(&budget.uid);
    budget.is_pinned && (!is_routed || since.is_some_and(|since| inputs.reached(*since + PINNED_FOR)))
}

pub fn denial(why: &str) -> Wait {
    Wait::new(WaitKind::Budget, format!("its eviction is refused: {why}"))
}
