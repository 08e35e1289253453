//! Where the scheduler may put a pod, and what a ResourceQuota charges for it.

use std::collections::BTreeSet;

use super::{Labels, Selector};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Placement {
    /// Its `nodeSelector` and required node affinity. A node must match one of these, if there are any.
    pub node_selectors: Vec<Selector>,
    pub tolerations: Vec<Taint>,
    /// The rules that would count this pod against its own replacement, in a domain wider than one node.
    pub rules: Vec<TopologyRule>,
}

/// A taint that keeps pods off a node, or a toleration of one.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, serde::Deserialize)]
#[serde(default)]
pub struct Taint {
    pub key: String,
    pub operator: String,
    pub value: String,
    pub effect: String,
}

#[derive(Clone, Debug, PartialEq)]
pub struct TopologyRule {
    /// The node label whose values are the domains.
    pub key: String,
    pub selector: Selector,
    /// `None` for required anti-affinity.
    pub spread: Option<Spread>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Spread {
    /// `None` for `ScheduleAnyway`, under which the scheduler prefers the emptiest domain.
    pub max_skew: Option<u32>,
    pub min_domains: usize,
    pub ignores_node_affinity: bool,
    pub honors_taints: bool,
}

/// Nodes that the scheduler cannot tell apart by the labels that were asked for.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeGroup {
    pub labels: Labels,
    pub taints: Vec<Taint>,
    /// Ready, and not cordoned.
    pub is_schedulable: bool,
    pub names: BTreeSet<String>,
}

impl Taint {
    pub fn tolerates(&self, taint: &Self) -> bool {
        let is_any_value = self.operator == "Exists";
        (self.effect.is_empty() || self.effect == taint.effect)
            && (self.key == taint.key || self.key.is_empty() && is_any_value)
            && (is_any_value || self.value == taint.value)
    }
}

impl Placement {
    pub fn selects(&self, nodes: &NodeGroup) -> bool {
        self.node_selectors.is_empty() || self.node_selectors.iter().any(|selector| selector.matches(&nodes.labels))
    }

    pub fn tolerates(&self, nodes: &NodeGroup) -> bool {
        nodes.taints.iter().all(|taint| self.tolerations.iter().any(|toleration| toleration.tolerates(taint)))
    }

    pub fn has_spread(&self) -> bool {
        self.rules.iter().any(|rule| rule.spread.is_some())
    }

    /// The node labels that it depends on.
    pub fn keys(&self) -> impl Iterator<Item = &String> {
        let selected = self.node_selectors.iter().flat_map(|selector| &selector.0).map(|term| &term.key);
        selected.chain(self.rules.iter().map(|rule| &rule.key))
    }
}

/// Thousandths of each resource, by its name in a quota: `pods`, `requests.cpu`, `limits.memory`.
pub type Resources = Vec<(String, i64)>;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Usage {
    pub resources: Resources,
    pub priority_class: String,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Quota {
    pub name: String,
    /// Over the names of scopes, as [`Usage::scopes`] gives them.
    pub scopes: Selector,
    /// What is not used yet.
    pub free: Resources,
}

impl Usage {
    /// A replicated pod has no active deadline, so it is never in the scope `Terminating`.
    fn scopes(&self) -> Labels {
        let asks = self.resources.iter().any(|(name, _)| name.ends_with(".cpu") || name.ends_with(".memory"));
        let plain = ["NotTerminating", if asks { "NotBestEffort" } else { "BestEffort" }].map(|scope| (scope, ""));
        let class = Some(("PriorityClass", self.priority_class.as_str())).filter(|(_, class)| !class.is_empty());
        plain.into_iter().chain(class).map(|(scope, value)| (scope.to_owned(), value.to_owned())).collect()
    }

    /// What the quota charges for that resource.
    pub fn charge(&self, quota: &Quota, resource: &str) -> i64 {
        let amount = self.resources.iter().find(|(name, _)| name == resource);
        amount
            .filter(|_| quota.scopes.0.is_empty() || quota.scopes.matches(&self.scopes()))
            .map_or(0, |(_, amount)| *amount)
    }
}
