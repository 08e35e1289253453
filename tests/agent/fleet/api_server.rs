//! A model of the Nodes, the Leases and the shared ConfigMaps.

use std::collections::BTreeMap;
use std::sync::Arc;

use lastcall::fleet::consul_sweep::Known;
use lastcall::fleet::load_balancers::protocol::{Publication, Request};
use lastcall::model::{Action, Node, Outcome, names};

use super::account::instance;
use crate::hosted::Leases;

/// Writes to Nodes queue behind each other, at this many a second.
const WRITES_A_SECOND: u64 = 1000;

#[derive(Default)]
pub struct ApiServer {
    pub nodes: Vec<Node>,
    pub deleted: Vec<usize>,
    pub requests: BTreeMap<String, Request>,
    pub publication: Arc<Publication>,
    pub consul_nodes: Known,
    pub leases: Leases,
    version: u64,
    busy_until: u64,
    pub flaky_percent: u32,
    pub posts: u32,
    pub largest_publication: usize,
    /// The bytes of all publications that were sent to watches.
    pub traffic: usize,
}

impl ApiServer {
    pub fn new(nodes: usize) -> Self {
        let node = |index: usize| Node {
            name: index.to_string(),
            instance: Some(instance(index)),
            agent: Some(instance(index)),
            ..Node::default()
        };
        Self { nodes: (0..nodes).map(node).collect(), ..Self::default() }
    }

    /// When a write to a Node that is sent now is made.
    pub fn queue_write(&mut self, now: u64) -> u64 {
        self.busy_until = self.busy_until.max(now * 1000) + 1_000_000 / WRITES_A_SECOND;
        self.busy_until / 1000
    }

    pub fn edit(&mut self, node: usize) -> &mut Node {
        self.version += 1;
        self.nodes[node].version = self.version;
        &mut self.nodes[node]
    }

    pub fn has_deregistration_request(&self, node: usize) -> bool {
        let mut questions = self.requests.get(&node.to_string()).into_iter().flat_map(|request| &request.questions);
        questions.any(|(_, question)| question.is_deregistration())
    }

    pub fn carry_out(&mut self, index: usize, action: &Action) -> Outcome {
        match action {
            Action::UpdateNode(change) if change.version != self.nodes[index].version => return Outcome::Conflict,
            Action::UpdateNode(change) => {
                let node = self.edit(index);
                node.cordoned = change.cordon.unwrap_or(node.cordoned);
                node.excluded = change.labels.get(names::EXCLUSION_LABEL).map_or(node.excluded, Option::is_some);
                node.relayed.retain(|name, _| !change.annotations.contains_key(name));
                if let Some(text) = change.annotations.get(names::SAVED_STATE) {
                    node.saved = text.as_ref().map(|text| serde_json::from_str(text).unwrap());
                }
            }
            Action::SetCondition { condition, .. } => self.edit(index).condition = Some(condition.clone()),
            Action::CountPods(_) => return Outcome::Pods(Vec::new()),
            Action::Report(_) | Action::RecordHistory(_) | Action::ProbeGate => return Outcome::Done,
            other => panic!("{other:?} is not modelled"),
        }
        Outcome::Written(self.version)
    }
}
