//! Which Auto Scaling groups are a cluster's, and where its agents run.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use super::time::Time;
use super::{GroupFacts, Instance, Labels, Placement, Selector, Taint, Term, names};

/// On an Auto Scaling group, `true` says that it is meant to have no hook of lastcall's.
pub const SKIP_TAG: &str = "lastcall/skip";
/// The cluster autoscaler's way to give the labels of a group that has no instance.
const LABEL_TAG: &str = "k8s.io/cluster-autoscaler/node-template/label/";
const TAINT_TAG: &str = "k8s.io/cluster-autoscaler/node-template/taint/";
const OS_LABEL: &str = "kubernetes.io/os";

/// Where agents run, or will.
#[derive(Clone, Debug, Default)]
pub struct AgentPlacement {
    /// `None` before the chart is installed, and under systemd.
    pub daemon_set: Option<Placement>,
}

impl AgentPlacement {
    pub fn includes(&self, labels: &Labels, taints: &[Taint]) -> bool {
        self.selectors().iter().any(|selector| selector.matches(labels)) && self.tolerates(taints)
    }

    fn tolerates(&self, taints: &[Taint]) -> bool {
        let is_lasting = |taint: &&Taint| {
            taint.effect != "PreferNoSchedule"
                && !["node.kubernetes.io/", "node.cloudprovider."].iter().any(|start| taint.key.starts_with(start))
                && !names::AUTOSCALER_TAINTS.contains(&taint.key.as_str())
        };
        let tolerates = |placement: &Placement| {
            taints.iter().filter(is_lasting).all(|taint| placement.tolerations.iter().any(|it| it.tolerates(taint)))
        };
        self.daemon_set.iter().all(tolerates)
    }

    /// For a node of which only these labels are known.
    fn may_include(&self, known: &Labels) -> bool {
        self.selectors().into_iter().any(|Selector(terms)| {
            Selector(terms.into_iter().filter(|term| known.contains_key(&term.key)).collect()).matches(known)
        })
    }

    fn selectors(&self) -> Vec<Selector> {
        let none_of = |key: &str, values: &[&str]| Term {
            key: key.to_owned(),
            values: values.iter().map(|value| (*value).to_owned()).collect(),
            negated: true,
        };
        match &self.daemon_set {
            Some(placement) => placement.node_selectors.clone(),
            None => vec![Selector(vec![
                none_of(OS_LABEL, &["windows"]),
                none_of("eks.amazonaws.com/compute-type", &["fargate", "hybrid", "auto"]),
            ])],
        }
    }
}

/// A Node, as far as setting a cluster up and checking it go.
#[derive(Clone, Debug, Default)]
pub struct NodeSummary {
    pub name: String,
    pub instance: Option<Instance>,
    pub region: Option<String>,
    pub pool: String,
    /// Where a label names it.
    pub cluster: Option<String>,
    pub made_by: Distribution,
    pub is_control_plane: bool,
    pub ready_since: Option<Time>,
    pub is_meant_to_have_agent: bool,
    pub has_run_agent: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Distribution {
    #[default]
    Other,
    Kops,
    Eks,
}

#[derive(Clone, Debug)]
pub struct ClusterGroup {
    pub facts: GroupFacts,
    pub is_control_plane: bool,
    /// Why a hook there would only delay each scale-in.
    pub no_agent: Option<NoAgent>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum NoAgent {
    Tagged,
    Bastion,
    NotSelected,
    /// Unlike the others, this may pass by itself.
    NotJoined,
}

impl fmt::Display for NoAgent {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tagged => write!(formatter, "it has the tag {SKIP_TAG}"),
            Self::Bastion => write!(formatter, "it holds bastions"),
            Self::NotSelected => write!(formatter, "the agent does not run on its nodes"),
            Self::NotJoined => write!(formatter, "none of its instances is a Node"),
        }
    }
}

/// An account's Auto Scaling groups, each with its Nodes in one cluster.
pub struct GroupsWithNodes<'a> {
    groups: Vec<(GroupFacts, Vec<&'a NodeSummary>)>,
    nodes: &'a [NodeSummary],
}

impl<'a> GroupsWithNodes<'a> {
    pub fn new(groups: Vec<GroupFacts>, nodes: &'a [NodeSummary]) -> Self {
        let by_instance: BTreeMap<&str, &NodeSummary> =
            nodes.iter().filter_map(|node| Some((node.instance.as_ref()?.id.as_str(), node))).collect();
        let with_nodes = |group: GroupFacts| {
            let members = group.instances.iter().filter_map(|id| by_instance.get(id.as_str()).copied()).collect();
            (group, members)
        };
        Self { groups: groups.into_iter().map(with_nodes).collect(), nodes }
    }

    pub fn names(self) -> Vec<String> {
        self.groups.into_iter().map(|(group, _)| group.name).collect()
    }

    /// What the Nodes' labels and their groups' tags call the cluster.
    pub fn cluster_names(&self) -> BTreeSet<String> {
        let with_nodes = || self.groups.iter().filter(|(_, nodes)| !nodes.is_empty()).map(|(group, _)| group);
        let labelled = self.nodes.iter().filter_map(|node| node.cluster.as_deref());
        let mut names = BTreeSet::from_iter(with_nodes().flat_map(GroupFacts::clusters).chain(labelled));
        if names.is_empty() {
            names.extend(with_nodes().flat_map(mentioned_clusters));
        }
        names.into_iter().map(str::to_owned).collect()
    }

    /// Those that hold a Node, and those that are tagged with one of the names.
    pub fn of_cluster(self, names: &BTreeSet<String>, placement: &AgentPlacement) -> Vec<ClusterGroup> {
        let is_ours = |(group, nodes): &(GroupFacts, Vec<&NodeSummary>)| {
            !nodes.is_empty() || names.iter().any(|name| is_tagged_for(group, name))
        };
        self.groups.into_iter().filter(is_ours).map(|(facts, nodes)| describe(facts, &nodes, placement)).collect()
    }
}

/// By tags that do not say that the cluster owns the group.
fn mentioned_clusters(group: &GroupFacts) -> impl Iterator<Item = &str> {
    let names = group.tags.keys().filter_map(|key| {
        key.strip_prefix("kubernetes.io/cluster/").or(key.strip_prefix("k8s.io/cluster-autoscaler/"))
    });
    names.filter(|name| *name != "enabled" && !name.contains('/'))
}

fn is_tagged_for(group: &GroupFacts, cluster: &str) -> bool {
    match group.clusters() {
        owners if owners.is_empty() => mentioned_clusters(group).any(|name| name == cluster),
        owners => owners.contains(cluster),
    }
}

fn describe(facts: GroupFacts, nodes: &[&NodeSummary], placement: &AgentPlacement) -> ClusterGroup {
    let has_role = |role: &str| facts.tags.contains_key(&format!("k8s.io/role/{role}"));
    let labels =
        facts.tags.iter().filter_map(|(key, value)| Some((key.strip_prefix(LABEL_TAG)?.into(), value.clone())));
    let taints = facts.tags.iter().filter_map(|(key, value)| {
        let (key, (value, effect)) = (key.strip_prefix(TAINT_TAG)?.into(), value.rsplit_once(':')?);
        Some(Taint { key, value: value.into(), effect: effect.into(), ..Taint::default() })
    });
    let is_selected = match nodes {
        [] => placement.may_include(&labels.collect()) && placement.tolerates(&Vec::from_iter(taints)),
        _ => nodes.iter().any(|node| node.is_meant_to_have_agent),
    };
    let reasons = [
        (facts.tags.get(SKIP_TAG).is_some_and(|value| super::parse_switch(value) != Ok(false)), NoAgent::Tagged),
        (has_role("bastion") && nodes.is_empty(), NoAgent::Bastion),
        (!is_selected, NoAgent::NotSelected),
        (nodes.is_empty() && facts.has_instance_in_service, NoAgent::NotJoined),
    ];
    ClusterGroup {
        is_control_plane: has_role("control-plane")
            || has_role("master")
            || nodes.iter().any(|node| node.is_control_plane),
        no_agent: reasons.into_iter().find_map(|(applies, reason)| applies.then_some(reason)),
        facts,
    }
}
