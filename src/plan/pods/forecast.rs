//! What is expected to become of a pod, for people. Each step adds its own part.

use std::time::Duration;

use serde::Serialize;

use crate::model::time::Time;
use crate::model::{Pod, PodId};

#[derive(Clone, Debug)]
pub struct PodForecast {
    pub pod: PodId,
    /// Its workload, or else its controller or itself, with the kind.
    pub app: String,
    /// How many replicas that has, if this pod is a ready one that is not meant to end.
    pub serving_replicas: Option<u32>,
    pub method: Method,
    pub why: String,
    /// How long until it is told to stop, the node's load balancers apart; `None` if that cannot be known.
    pub expected: Option<Duration>,
    pub held_for_traffic: bool,
    pub grace: Duration,
    pub last_moment: Option<Time>,
    pub has_budget: bool,
    pub is_stopping: bool,
    /// It is told to stop at the same moment as its Services are told to drop it.
    pub races_proxies: bool,
    /// A step has found that what comes after it cannot be foreseen.
    is_settled: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Method {
    Unknown,
    Blocked,
    Wait,
    Evacuate,
    Evict,
    Stay,
}

impl PodForecast {
    pub(super) fn new(pod: &Pod, method: Method, why: &str) -> Self {
        Self {
            pod: pod.id.clone(),
            app: pod.controller.as_ref().map_or_else(|| format!("Pod {}", pod.id.name), ToString::to_string),
            serving_replicas: (pod.ready_since.is_some() && !pod.runs_to_completion).then_some(1),
            method,
            why: why.to_owned(),
            expected: Some(Duration::ZERO),
            held_for_traffic: false,
            grace: pod.grace,
            last_moment: None,
            has_budget: false,
            is_stopping: !pod.is_running(),
            races_proxies: false,
            is_settled: false,
        }
    }

    pub(super) fn is_settled(&self) -> bool {
        self.is_settled
    }

    /// Gives the whole forecast, to which later steps add only remarks.
    pub(super) fn settle(&mut self, method: Method, why: String, expected: Option<Duration>) {
        if !std::mem::replace(&mut self.is_settled, true) {
            (self.method, self.why, self.expected) = (method, why, expected);
        }
    }

    /// Adds a step that takes that long.
    pub(super) fn add(&mut self, what: &str, takes: Duration) {
        if !self.is_settled {
            self.remark(what);
            self.expected = self.expected.map(|so_far| so_far.saturating_add(takes));
        }
    }

    /// Adds a step that may never end.
    pub(super) fn block(&mut self, why: &str) {
        if !self.is_settled {
            self.remark(why);
            (self.method, self.expected) = (Method::Blocked, None);
        }
    }

    pub(super) fn remark(&mut self, what: &str) {
        self.why.push_str(if self.why.is_empty() { "" } else { "; " });
        self.why.push_str(what);
    }
}
