//! Advice is no reason to stop a workload's only pod while no other node could take it.

use crate::model::names::ZONE_LABEL;
use crate::model::notice::Cause;
use crate::plan::pods::nodes;
use crate::plan::pods::step::{Context, Halt, Step, Subject};
use crate::plan::wait::WaitKind;

pub struct AwaitOtherNode;

impl Step for AwaitOtherNode {
    fn applies(&self, subject: &Subject<'_, '_>) -> bool {
        let leaving = subject.leaving;
        leaving.pod.controller.is_some() && leaving.is_ready() && leaving.evacuated_from().is_none()
    }

    fn take<'a>(&self, subject: &Subject<'_, 'a>, context: &mut Context<'_, 'a>) -> Result<(), Halt> {
        let (leaving, pod) = (subject.leaving, subject.leaving.pod);
        let has_others =
            leaving.replicas().is_some_and(|replicas| replicas.available().any(|other| other.id != pod.id));
        if has_others || !context.drain.causes.iter().eq([&Cause::Rebalance]) {
            return Ok(());
        }
        let own_pods = subject.all.leaving.iter().map(|leaving| leaving.pod);
        let all = nodes::read(&mut context.planner.reader, own_pods).map_err(|unknown| Halt::Wait(unknown.into()))?;
        // An EBS volume attaches only within its zone.
        let zone = nodes::group_of(all, pod).and_then(|own| own.labels.get(ZONE_LABEL)).filter(|_| pod.has_volume());
        match nodes::open_to(all, pod).any(|group| zone.is_none() || group.labels.get(ZONE_LABEL) == zone) {
            true => Ok(()),
            false => {
                Halt::wait(WaitKind::NoReplacement, "it is its workload's only pod, and no other node could take it")
            }
        }
    }
}
