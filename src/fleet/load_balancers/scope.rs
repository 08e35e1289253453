//! Which load balancers are candidates for holding a node.

use serde::{Deserialize, Serialize};

use crate::model::{GroupSummary, Instance, Policy, TargetGroup, TargetType};

/// Agents share a discovery only if they search the same groups.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Scope {
    pub vpc: Option<String>,
    pub named: Vec<String>,
}

impl Scope {
    pub fn of(instance: &Instance, policy: &Policy) -> Self {
        Self { vpc: instance.vpc.clone(), named: policy.target_groups.clone() }
    }

    pub fn covers(&self, listed: &GroupSummary) -> bool {
        if self.named.is_empty() {
            listed.holds == TargetType::Instances && (self.vpc.is_none() || listed.vpc == self.vpc)
        } else {
            listed.holds != TargetType::Other && self.named.iter().any(|name| is_named(&listed.group, name))
        }
    }
}

pub fn is_named(group: &TargetGroup, name: &str) -> bool {
    group.0 == name || group.name().eq_ignore_ascii_case(name)
}
