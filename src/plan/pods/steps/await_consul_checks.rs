//! The pods that a pod counts on must pass their checks in Consul too, or have had time to.

use std::time::Duration;

use super::mark;
use crate::model::time::seconds;
use crate::plan::pods::step::{Context, Halt, Step, Subject};
use crate::plan::routes;
use crate::plan::wait::{Wait, WaitKind};

const PASSING_WAIT: Duration = seconds(30);

pub struct AwaitConsulChecks;

impl Step for AwaitConsulChecks {
    fn applies(&self, subject: &Subject<'_, '_>) -> bool {
        subject.inputs.policy.consul_buffer.is_some()
    }

    fn take<'a>(&self, subject: &Subject<'_, 'a>, context: &mut Context<'_, 'a>) -> Result<(), Halt> {
        let (inputs, leaving, pod) = (subject.inputs, subject.leaving, subject.leaving.latest());
        let (Some(replicas), needed) = (leaving.replicas(), leaving.others_needed(inputs)) else { return Ok(()) };
        if !(1..=context.counts.others_staying(pod)).contains(&needed) {
            return Ok(());
        }
        let others = || {
            replicas.pods().filter(|other| other.id != pod.id && context.counts.staying.contains(other.id.uid.as_str()))
        };
        let newest = others().filter_map(|other| other.ready_since).max();
        if newest.is_none_or(|newest| inputs.reached(newest + replicas.workload.min_ready + PASSING_WAIT))
            || routes::read_passing(&mut context.planner.reader, pod, others(), needed as usize)
        {
            return Ok(());
        }
        let wait = Wait::new(WaitKind::Replacement, "waiting for a replacement to pass its checks in Consul");
        Err(mark::halt_for_too_few(subject, replicas, context.counts, wait))
    }
}
