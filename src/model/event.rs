//! What the agent reports to people.

use std::collections::BTreeSet;

use serde::Serialize;

use super::notice::Cause;
use super::time::Time;
use super::{Harm, PodCounts, PodId};

#[derive(Clone, Debug, PartialEq)]
pub struct Event {
    pub reason: Reason,
    /// The pod that it is about, or else it is about the node.
    pub pod: Option<PodId>,
    /// Events with one reason, subject, topic and drain are one Event.
    pub topic: String,
    pub drain: Option<Time>,
    pub message: String,
    pub report: Option<Box<Report>>,
    /// Those of its drain.
    pub causes: BTreeSet<Cause>,
    pub location: Location,
}

/// Where a node is, as far as its labels say.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Location {
    pub cluster: Option<String>,
    pub pool: String,
    pub zone: String,
}

impl Event {
    pub fn new(reason: Reason, message: impl Into<String>) -> Self {
        Self {
            reason,
            pod: None,
            topic: String::new(),
            drain: None,
            message: message.into(),
            report: None,
            causes: BTreeSet::new(),
            location: Location::default(),
        }
    }

    pub fn about(self, pod: &PodId) -> Self {
        Self { pod: Some(pod.clone()), ..self }
    }

    pub fn on(self, topic: impl Into<String>) -> Self {
        Self { topic: topic.into(), ..self }
    }

    pub fn is_warning(&self) -> bool {
        self.reason >= Reason::BadAnnotation || self.report.as_ref().is_some_and(|report| !report.hurt.is_empty())
    }

    pub fn key(&self) -> String {
        let pod = self.pod.as_ref().map_or("", |pod| &pod.uid);
        let drain = self.drain.unwrap_or_default().timestamp().as_millisecond();
        format!("{:?} {pod} {} {drain}", self.reason, self.topic)
    }
}

/// The reason of the Kubernetes Event. Those from `BadAnnotation` on are warnings.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub enum Reason {
    NoticeReceived,
    DrainStarted,
    Evacuating,
    Drained,
    HookCompleted,
    LaunchHookCompleted,
    DrainCalledOff,
    Paused,
    BadAnnotation,
    Blocked,
    CheckFailed,
    ConsulTrouble,
    DrainOverdue,
    DeadlineReached,
    EndpointHoldRefused,
    EvacuationFailed,
    FloorGaveWay,
    ForcedDeletion,
    PauseIgnored,
    PodStuck,
    VolumeStuck,
    WrongNode,
    NoAgent,
}

/// The closing report of a drain. Phases overlap, so each is timed from the start.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Report {
    pub causes: BTreeSet<Cause>,
    pub complete: bool,
    pub seconds: f64,
    pub cordon_seconds: Option<f64>,
    pub pods_seconds: Option<f64>,
    pub balancers_seconds: Option<f64>,
    pub pods: PodCounts,
    pub targets: usize,
    pub hurt: Vec<Harm>,
}
