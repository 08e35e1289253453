//! What every route answers.

use std::collections::BTreeMap;
use std::time::Duration;

use super::backend::Backend;
use crate::model::{Drain, Pod, Saved};
use crate::plan::fact::Fact;
use crate::plan::inputs::Inputs;
use crate::plan::node::NodeFacts;
use crate::plan::planner::{Planner, Reader};
use crate::plan::wait::{Progress, Wait};

/// One way that requests reach a pod. The defaults are those of a route that lastcall does not change.
pub trait Route {
    fn scope(&self) -> Scope;

    /// Whether the pod serves on this route.
    fn serves(&self, inputs: Inputs<'_>, backend: &Backend<'_>) -> Fact<bool>;

    /// Those of `replicas`, which are ready pods of the same workload as `backend`, that count as healthy here.
    fn read_healthy<'a>(
        &self,
        _: &mut Reader<'a>,
        _backend: &Backend<'a>,
        replicas: Vec<&'a Pod>,
    ) -> Fact<Vec<&'a Pod>> {
        Ok(replicas)
    }

    /// Whether lastcall has taken the pod out.
    fn presence(&self, _: Inputs<'_>, _: &Saved, _: &Pod) -> Presence {
        Presence::In
    }

    /// How long before its last moment the pod has to be taken out.
    fn lead(&self, _: Inputs<'_>, _: &Backend<'_>) -> Option<Duration> {
        None
    }

    /// For a pod that this plan takes out: waits until no new request reaches it this way.
    fn await_quiet(&self, _: &mut Planner<'_>, _: &Drain, _: &Backend<'_>) -> Result<(), Wait> {
        Ok(())
    }

    /// Whether the pod has been out for so long that, with no time left, the rest of the wait is not worth an alarm.
    fn is_nearly_quiet(&self, _: &Planner<'_>, _: &Pod) -> bool {
        false
    }

    /// Makes the calls that take pods out and put them back, and waits for any that the node's end depends on.
    fn apply(&self, _: &mut Planner<'_>, _: &NodeFacts<'_>, _: &Drain, _: Changes, _pods_gone: bool) -> Progress<()> {
        Ok(())
    }

    /// Puts everything back, once there is no drain.
    fn undo(&self, _: &mut Planner<'_>, _: &NodeFacts<'_>) -> Vec<Wait> {
        Vec::new()
    }

    /// What happens on this route to a pod that serves on it, for `lastcall plan`.
    fn describe(&self, _: Inputs<'_>, _: &Backend<'_>) -> Option<String> {
        None
    }
}

/// When a pod leaves a route.
#[derive(Clone, Copy, PartialEq)]
pub enum Scope {
    /// The node leaves it for all of its pods, early in the drain.
    Node,
    /// Each pod is taken out once nothing else holds it.
    Pod,
    /// The same, but after all of those, since it does not last.
    Endpoints,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Presence {
    In,
    /// A call that may take it out is under way.
    MaybeOut,
    Out,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Wanted {
    In,
    Out,
}

/// By pod UID. A pod that is not named stays as it is.
pub type Changes = BTreeMap<String, Wanted>;
