//! Whether a pod's replacements pass their checks in Consul.

use std::time::Duration;

use sha1::{Digest, Sha1};

use super::catalog::{buffer, instances, instances_of, is_critical};
use crate::model::time::millis;
use crate::model::{Action, Outcome, Pod, ServiceInstance};
use crate::plan::planner::Reader;

pub const HEALTH_POLL: Duration = millis(500);

/// Returns whether `needed` of `others` are known to pass in each of the pod's services, or the question does not arise.
pub fn read_passing<'p>(
    reader: &mut Reader<'_>,
    pod: &Pod,
    others: impl Iterator<Item = &'p Pod>,
    needed: usize,
) -> bool {
    let inputs = reader.inputs;
    let own: Vec<&ServiceInstance> =
        instances_of(inputs, pod).filter(|instance| twin_ids(instance, pod).contains(&instance.id.id)).collect();
    if own.is_empty() || buffer(inputs).is_none() || is_critical(inputs, pod) {
        return true;
    }
    // One reading serves every pod of the node.
    let services = instances(inputs).map(|instance| instance.service.clone()).collect();
    let answer = reader.poll(HEALTH_POLL, Action::ReadPassing(services));
    let Some(Outcome::Passing(passing)) = answer.map(|answer| &answer.outcome) else { return false };
    let passes = |other: &&Pod| own.iter().all(|own| twin_ids(own, other).iter().any(|id| passing.contains(id)));
    others.filter(passes).take(needed).count() == needed
}

/// The ids that consul-k8s would give this instance if it were `pod`'s.
fn twin_ids(instance: &ServiceInstance, pod: &Pod) -> Vec<String> {
    let service = &instance.service;
    if instance.synced {
        let hash = |address: &String| hex::encode(Sha1::digest(format!("{service}-{address}")));
        pod.addresses.iter().map(|address| format!("{service}-{:.12}", hash(address))).collect()
    } else {
        Vec::from_iter(instance.id.id.strip_prefix(&instance.pod_name).map(|rest| format!("{}{rest}", pod.id.name)))
    }
}
