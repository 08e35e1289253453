//! The route through Consul: a pod's service instances turn critical before it stops, and are cleared away after.

mod catalog;
mod health;
mod sync;

use std::time::Duration;

use super::backend::Backend;
use super::route::{Changes, Presence, Route, Scope, Wanted};
use crate::model::{CallKey, Drain, Event, Pod, Reason, Saved, counted};
use crate::plan::fact::Fact;
use crate::plan::inputs::Inputs;
use crate::plan::node::NodeFacts;
use crate::plan::planner::Planner;
use crate::plan::wait::{Progress, Wait, Waits};
use catalog::instances_of;

pub use catalog::trouble;
pub use health::read_passing;

pub struct Consul;

impl Route for Consul {
    fn scope(&self) -> Scope {
        Scope::Pod
    }

    fn serves(&self, inputs: Inputs<'_>, backend: &Backend<'_>) -> Fact<bool> {
        catalog::await_listing(inputs).map(|()| instances_of(inputs, backend.pod).next().is_some())
    }

    fn presence(&self, inputs: Inputs<'_>, _: &Saved, pod: &Pod) -> Presence {
        if catalog::is_critical(inputs, pod) {
            Presence::Out
        } else if instances_of(inputs, pod).next().is_some() && inputs.is_in_flight(&CallKey::CONSUL_CATALOG) {
            Presence::MaybeOut
        } else {
            Presence::In
        }
    }

    fn lead(&self, inputs: Inputs<'_>, _: &Backend<'_>) -> Option<Duration> {
        inputs.policy.consul_buffer
    }

    fn await_quiet(&self, planner: &mut Planner<'_>, _: &Drain, backend: &Backend<'_>) -> Result<(), Wait> {
        catalog::await_quiet(planner.inputs, backend.pod)
    }

    fn apply(
        &self,
        planner: &mut Planner<'_>,
        node: &NodeFacts<'_>,
        drain: &Drain,
        mut changes: Changes,
        pods_gone: bool,
    ) -> Progress<()> {
        let inputs = planner.inputs;
        let (Some(own), Some(_)) = (node.own(), inputs.policy.consul_buffer) else { return Ok(()) };
        let mut waits = Vec::new();
        // DaemonSet pods serve to the end, which is now.
        for pod in node.pods.iter().filter(|pod| pods_gone && drain.deadline.is_some() && pod.is_running()) {
            changes.insert(pod.id.uid.clone(), Wanted::Out);
            waits.extend(catalog::await_quiet(inputs, pod).err().map(|wait| wait.about(&pod.id)));
        }
        let in_sync = sync::advance(planner, own, &node.pods, drain, &changes, pods_gone);
        let Some(why) = trouble(inputs) else { return Waits::both(Waits::until_none(waits), in_sync).map(drop) };
        let event = Event::new(Reason::ConsulTrouble, format!("the drain goes on without Consul: {why}"));
        planner.report(Some(drain), event);
        Ok(())
    }

    fn undo(&self, planner: &mut Planner<'_>, node: &NodeFacts<'_>) -> Vec<Wait> {
        Vec::from_iter(node.own().and_then(|own| sync::remove_checks(planner, own).err()))
    }

    fn describe(&self, inputs: Inputs<'_>, backend: &Backend<'_>) -> Option<String> {
        Some(format!("{} critical first", counted(instances_of(inputs, backend.pod).count(), "Consul instance")))
    }
}
