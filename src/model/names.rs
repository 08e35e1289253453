//! The labels, annotations and taints that lastcall reads and writes.

use sha2::{Digest, Sha256};

pub const USER_AGENT: &str = concat!("lastcall/", env!("CARGO_PKG_VERSION"));

pub const INSTANCE_LABEL: &str = "lastcall/instance-id";
pub const EXCLUSION_LABEL: &str = "node.kubernetes.io/exclude-from-external-load-balancers";
pub const DRAIN_REQUEST: &str = "lastcall/drain";
pub const DEADLINE: &str = "lastcall/deadline";
/// A label, and an annotation that says since when.
pub const PAUSED: &str = "lastcall/paused";
pub const SAVED_STATE: &str = "lastcall/state";
pub const RELAYED_PREFIX: &str = "lastcall/notice-";
/// Both a label and an annotation.
pub const LOAD_BALANCER_REQUEST: &str = "lastcall/load-balancer-request";
pub const CONDITION: &str = "LastcallDrained";

pub const CORDON_TAINT: &str = "node.kubernetes.io/unschedulable";
pub const KARPENTER_TAINT: &str = "karpenter.sh/disrupted";
pub const CLUSTER_AUTOSCALER_TAINT: &str = "ToBeDeletedByClusterAutoscaler";
pub const AUTOSCALER_TAINTS: [&str; 2] = [CLUSTER_AUTOSCALER_TAINT, KARPENTER_TAINT];

pub const HASH_LABEL: &str = "pod-template-hash";
pub const ROLLOUT_HASH_LABEL: &str = "rollouts-pod-template-hash";
pub const HASH_LABELS: [&str; 2] = [HASH_LABEL, ROLLOUT_HASH_LABEL];
pub const HOSTNAME_LABEL: &str = "kubernetes.io/hostname";
pub const ZONE_LABEL: &str = "topology.kubernetes.io/zone";
pub const NAME_LABEL: &str = "app.kubernetes.io/name";
pub const SERVICE_LABEL: &str = "kubernetes.io/service-name";
pub const DETACHED: &str = "lastcall/released";
/// Has a name of its own, since an agent that knows only Deployments would put the wrong label back.
pub const DETACHED_FROM_ROLLOUT: &str = "lastcall/detached-from-rollout";
pub const LEAVING: &str = "lastcall/leaving";
pub const EVICTION_REQUEST: &str = "lastcall/eviction-request";
pub const SURGE: &str = "lastcall/surge";
pub const MAX_SURGE: &str = "lastcall/max-surge";
pub const MIN_AVAILABLE: &str = "lastcall/min-available";
pub const ENDPOINT_HOLD: &str = "lastcall/endpoint-hold";
/// The reason of a `Ready` condition that lastcall has set to false.
pub const NOT_READY_REASON: &str = "LastcallEndpointHold";
pub const WAIT: &str = "lastcall/wait";
pub const SAFE_TO_EVICT: &str = "cluster-autoscaler.kubernetes.io/safe-to-evict";
pub const DO_NOT_DISRUPT: &str = "karpenter.sh/do-not-disrupt";

/// A termination hook that `lastcall setup` has made is ours, whatever `--lifecycle-hook` says.
pub const SETUP_HOOK_PREFIX: &str = "lastcall-setup-";

/// The ConfigMap that the fleet shares.
pub const SHARED: &str = "lastcall-survey";
/// The cluster is paused while this ConfigMap exists.
pub const PAUSE: &str = "lastcall-pause";
/// Both a ConfigMap and a Lease.
pub const SHARED_FOR_CONSUL: &str = "lastcall-consul";

/// The name of the gate's Service and Secret, and the value of its pods' name label.
pub const GATE: &str = "lastcall-gate";
/// The ValidatingWebhookConfiguration.
pub const WEBHOOK: &str = "lastcall";
/// On an Eviction, it skips the gate.
pub const SKIP_GATE: &str = "lastcall/skip-gate";
/// The pod whose dry-run eviction the gate answers with [`GATE_PROBE_ANSWER`].
pub const GATE_PROBE: &str = "lastcall-gate-probe";
pub const GATE_PROBE_ANSWER: &str = "the API server reaches lastcall's gate";

/// Whether a Node, a namespace or a pod could have this name.
pub fn is_valid(name: &str) -> bool {
    name.len() <= 253
        && name.starts_with(|first: char| first.is_ascii_alphanumeric())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-.".contains(&byte))
}

pub fn sha256(text: &str) -> String {
    hex::encode(Sha256::digest(text))
}

/// A short stand-in for `text` that is valid in any Kubernetes name.
pub fn fingerprint(text: &str) -> String {
    let mut digest = sha256(text);
    digest.truncate(12);
    digest
}
