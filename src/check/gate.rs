//! Whether the API server reaches the gate. It lets every eviction through when it does not, and says nothing.

use futures::future::try_join_all;

use super::Finding;
use crate::k8s::Kubernetes;
use crate::model::names::GATE;

const CHECK: &str = "Gate";
/// Made at once, so that they go to every replica.
const PROBES: usize = 8;

pub async fn check_gate(kubernetes: &Kubernetes) -> Finding {
    let namespace = match kubernetes.gate_namespace().await {
        Ok(Some(namespace)) => namespace,
        Ok(None) => return Finding::skipped(CHECK, "not installed, so other drainers' evictions are not held"),
        Err(failure) => return Finding::skipped(CHECK, failure),
    };
    let probes = try_join_all((0..PROBES).map(|_| kubernetes.probe_gate(&namespace))).await;
    match probes.map(|answers| answers.into_iter().all(|is_reached| is_reached)) {
        Ok(true) => Finding::ok(CHECK, "the API server reaches it"),
        Ok(false) => Finding::failed(
            CHECK,
            "the API server does not reach it, or not each replica, so other drainers' evictions are not held",
            format!(
                "see that the pods of deployment/{GATE} in {namespace} are ready, and that security groups and network \
                 policies let the control plane reach gate.port (9443 by default); with an overlay network, set gate.hostNetwork"
            ),
        ),
        Err(failure) => Finding::skipped(CHECK, failure),
    }
}
