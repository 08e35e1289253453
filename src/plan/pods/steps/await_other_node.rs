//! Advice is no reason to stop a workload's only pod while no other node could take it.

use crate::model::Drain;
use crate::model::names::ZONE_LABEL;
use crate::model::notice::Cause;
use crate::plan::planner::Reader;
use crate::plan::pods::facts::PodFacts;
use crate::plan::pods::leaving_pod::LeavingPod;
use crate::plan::pods::nodes;
use crate::plan::pods::step::{Context, Halt, Step, Subject};
use crate::plan::wait::{Wait, WaitKind};

pub struct AwaitOtherNode;

impl Step for AwaitOtherNode {
    fn take<'a>(&self, subject: &Subject<'_, 'a>, context: &mut Context<'_, 'a>) -> Result<(), Halt> {
        await_other_node(&mut context.planner.reader, subject.all, subject.leaving, context.drain).map_err(Halt::Wait)
    }
}

pub fn await_other_node(
    reader: &mut Reader<'_>,
    all: &PodFacts<'_>,
    leaving: &LeavingPod<'_>,
    drain: &Drain,
) -> Result<(), Wait> {
    let pod = leaving.pod;
    let is_evicted = pod.controller.is_some() && leaving.is_ready() && leaving.evacuated_from().is_none();
    let has_others = || leaving.replicas().is_some_and(|replicas| replicas.available().any(|other| other.id != pod.id));
    if !drain.causes.iter().eq([&Cause::Rebalance]) || !is_evicted || has_others() {
        return Ok(());
    }
    let groups = nodes::read(reader, all.leaving.iter().map(|leaving| leaving.pod))?;
    // An EBS volume attaches only within its zone.
    let zone = nodes::group_of(groups, pod).and_then(|own| own.labels.get(ZONE_LABEL)).filter(|_| pod.has_volume());
    match nodes::open_to(groups, pod).any(|group| zone.is_none() || group.labels.get(ZONE_LABEL) == zone) {
        true => Ok(()),
        false => {
            Err(Wait::new(WaitKind::NoReplacement, "it is its workload's only pod, and no other node could take it")
                .about(&pod.id))
        }
    }
}
