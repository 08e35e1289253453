//! What the notices in force ask for, taken together.

use std::time::Duration;

use super::fact::Unknown;
use super::wait::{Wait, WaitKind};
use crate::model::time::Time;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Response {
    pub cordon: bool,
    pub evacuate: bool,
    /// Without it, a pod that cannot be evacuated is left to another drainer, until that asks the gate for it.
    pub evict: bool,
    /// Only the pods that another drainer has asked the gate for are moved.
    pub on_request: bool,
    pub leave_load_balancers: bool,
    /// EC2 takes the instance within two minutes.
    pub urgent: bool,
    /// A rebalance recommendation is among the causes.
    pub on_advice: bool,
    /// Nothing new begins.
    pub pause: Option<Pause>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Deadline {
    pub at: Time,
    /// When the warning began.
    pub from: Time,
}

impl Deadline {
    pub fn half_of_notice(self) -> Duration {
        self.at.since(self.from) / 2
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Pause {
    Cluster,
    Node,
    /// The agent has only just started, and does not know yet.
    NotRead,
}

impl Pause {
    pub fn wait(self) -> Wait {
        match self {
            Self::Cluster => Wait::new(WaitKind::Paused, "lastcall is paused in the whole cluster"),
            Self::Node => Wait::new(WaitKind::Paused, "lastcall is paused on this node"),
            Self::NotRead => Unknown::pending("whether the cluster is paused").into(),
        }
    }
}
