//! What the notices in force ask for, taken together.

use std::time::Duration;

use crate::model::time::Time;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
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
