//! What a drain waits for, as it is stored for `lastcall status`.

use serde::{Deserialize, Serialize};

use super::names;
use super::time::Time;

/// In the order in which waits are worth naming. Those up to `Annotation` may never end by themselves.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum WaitKind {
    Fault,
    Budget,
    NoReplacement,
    MinAvailable,
    Annotation,
    Paused,
    Volume,
    Replacement,
    LoadBalancer,
    Consul,
    Endpoints,
    /// Another part of the drain goes first.
    Turn,
    Stopping,
    /// An answer that is on its way.
    #[serde(other)]
    Reading,
}

impl WaitKind {
    pub fn is_blocker(self) -> bool {
        self <= Self::Annotation
    }

    /// Its value in the metric `lastcall_drain_waits`.
    pub fn label(self) -> String {
        match self {
            Self::MinAvailable => "Floor".to_owned(),
            Self::LoadBalancer => "Balancer".to_owned(),
            other => format!("{other:?}"),
        }
    }

    /// What will end such a wait, which for a blocker is what to do. `pod` is `NAMESPACE/NAME`, and the `why` of an
    /// annotation begins with its name.
    pub fn remedy(self, node: &str, pod: Option<&str>, why: &str) -> String {
        let (namespace, name) = pod.and_then(|pod| pod.split_once('/')).unwrap_or(("NAMESPACE", "POD"));
        let annotate = |change: &str| format!("kubectl -n {namespace} annotate --overwrite pod {name} {change}");
        let force = format!("force it with lastcall drain {node} --deadline DURATION");
        match self {
            Self::Fault => "fix the fault, which lastcall check on the node may name; the call is retried".to_owned(),
            Self::Budget => format!("see kubectl -n {namespace} get pdb, and add a ready pod or relax it; or {force}"),
            Self::NoReplacement => {
                format!(
                    "let a replacement run, or evict this pod first with {}",
                    annotate(&format!("{}=false", names::SURGE))
                )
            }
            Self::MinAvailable => {
                format!(
                    "get another replica ready, or let this pod go with {}",
                    annotate(&format!("{}=0", names::MIN_AVAILABLE))
                )
            }
            Self::Annotation => {
                format!(
                    "it ends when the pod finishes; or let it go with {}",
                    annotate(&format!("{}-", why.split(' ').next().unwrap_or(names::WAIT)))
                )
            }
            Self::Paused => format!("lastcall resume, or lastcall resume {node}"),
            Self::Volume => "the volume's detachment".to_owned(),
            Self::Replacement => "a new pod that is available on another node".to_owned(),
            Self::LoadBalancer => "the load balancer's answer, and then its deregistration delay".to_owned(),
            Self::Consul => "Consul's answer, and then --consul-buffer".to_owned(),
            Self::Endpoints => "its Services' endpoints, and then --endpoint-hold".to_owned(),
            Self::Turn => "the part of the drain that goes first".to_owned(),
            Self::Stopping => "the pod's exit, or the end of its grace period".to_owned(),
            Self::Reading => "an answer that is on its way".to_owned(),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StoredWait {
    pub kind: WaitKind,
    /// `NAMESPACE/NAME`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pod: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub workload: Option<String>,
    pub why: String,
    pub since: Time,
    /// When it ends at the latest, where that is before the drain's deadline.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub until: Option<Time>,
}
