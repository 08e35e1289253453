//! The calls to Elastic Load Balancing, and their outcomes.

use std::time::Duration;

use crate::model::{GroupSummary, Target, TargetGroup, TargetHealth};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Read {
    List { classic: bool },
    Targets(TargetGroup),
    Delay(TargetGroup),
    Summary(TargetGroup),
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum AwsCall {
    Read(Read),
    Deregister(TargetGroup, Vec<Target>),
}

#[derive(Clone, Debug)]
pub enum AwsOutcome {
    /// With the number of pages.
    Listed(Vec<GroupSummary>, u32),
    Targets(Vec<TargetHealth>),
    Delay(Duration),
    Summary(Option<GroupSummary>),
    Deregistered,
    /// AWS refused the whole call because of at least one of its targets.
    InvalidTarget,
    Throttled(String),
    Failed(String),
}
