//! Which pods stay on the node, and in what order the others stop.

use std::time::Duration;

use crate::model::time::seconds;
use crate::model::{Drain, Pod, names};
use crate::plan::inputs::Inputs;
use crate::plan::node::NodeFacts;
use crate::plan::response::Response;

/// The scheduler has seen the cordon by then, so a controller's later pod was put here on purpose.
const SCHEDULER_LAG: Duration = seconds(5);
/// The highest that a user's PriorityClass can have.
const VOLUME_SERVER_PRIORITY: i32 = 1_000_000_000;
/// That of `system-cluster-critical`; `system-node-critical` is above it.
const CRITICAL_PRIORITY: i32 = 2_000_000_000;

/// A pod is stopped only when those of an earlier order have gone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Order {
    Ordinary,
    Critical,
    Tolerating,
    /// It may serve volumes to any other pod, as Mountpoint for S3 and JuiceFS do.
    VolumeServer,
}

impl Order {
    pub fn of(inputs: Inputs<'_>, response: Response, pod: &Pod) -> Self {
        match (tolerates_cordon(inputs, response, pod), pod.priority) {
            (_, VOLUME_SERVER_PRIORITY) => Self::VolumeServer,
            (true, _) => Self::Tolerating,
            (false, CRITICAL_PRIORITY..) => Self::Critical,
            (false, _) => Self::Ordinary,
        }
    }
}

/// Or, on a node that only an autoscaler's taint keeps pods off, that taint.
pub fn tolerates_cordon(inputs: Inputs<'_>, response: Response, pod: &Pod) -> bool {
    match inputs.picture.cordoned_since.is_some() || response.cordon {
        true => pod.tolerates.contains(&names::CORDON_TAINT),
        false => names::AUTOSCALER_TAINTS.iter().any(|taint| pod.tolerates.contains(taint)),
    }
}

/// Records the tolerating pods that were here at the start, to tell them from their successors.
pub fn record_tolerating(node: &NodeFacts<'_>, drain: &mut Drain) {
    if node.pods.is_listed() && drain.tolerating.is_none() {
        let tolerating = node.pods.iter().filter(|pod| !pod.stays() && !pod.tolerates.is_empty());
        drain.tolerating = Some(tolerating.map(|pod| pod.id.uid.clone()).collect());
    }
}

/// Why a pod does not have to leave, if it does not.
pub fn reason_to_stay(inputs: Inputs<'_>, response: Response, drain: &Drain, pod: &Pod) -> Option<&'static str> {
    let is_successor = if tolerates_cordon(inputs, response, pod) {
        drain.tolerating.as_ref().is_some_and(|first| !first.contains(&pod.id.uid))
    } else {
        pod.controller.is_some() && drain.closed.is_some_and(|closed| pod.created > closed + SCHEDULER_LAG)
    };
    [
        (pod.is_static, "static pod"),
        (pod.stays(), "DaemonSet pod"),
        (pod.finished, "finished"),
        (drain.withdrawn.is_some() && !pod.detached, "the drain is withdrawn"),
        (is_successor && inputs.request(pod).is_none(), "came back to the cordoned node"),
    ]
    .into_iter()
    .find_map(|(applies, why)| applies.then_some(why))
}
