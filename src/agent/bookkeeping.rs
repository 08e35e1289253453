//! What an agent knows and has under way between two plans. It does no I/O, so the simulation runs it too.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::fleet::load_balancers::{Order, Situation, is_for_fleet};
use crate::model::time::{Time, seconds};
use crate::model::{
    Action, Instance, Kind, Node, NodeIdentity, Observation, Outcome, Picture, Query, Saved, View, Viewed,
};
use crate::plan::Plan;

/// An agent does not stay the fleet's leader this close to its deadline. Plans are at most half of this apart.
const LAST_SECONDS: Duration = seconds(10);

pub struct Bookkeeping {
    pub picture: Picture,
    /// The last plan, less its actions. It holds the saved state, which only a plan changes.
    pub plan: Plan,
    /// The queries of each running watch.
    watches: Vec<Vec<Query>>,
    /// What the fleet was last told.
    situation: Situation,
    /// Nothing is changed, in Kubernetes or in AWS.
    pub dry_run: bool,
    /// Nothing is changed, and neither AWS nor Consul is asked.
    pub only_kubernetes: bool,
}

/// What has to start and stop for a plan.
#[derive(Default)]
pub struct Work {
    /// A watch is known by the queries that it answers.
    pub watches_to_stop: Vec<Vec<Query>>,
    pub watches_to_start: Vec<Vec<Query>>,
    pub calls: Vec<Action>,
    /// For the agent's part in the fleet, which makes the calls to Elastic Load Balancing.
    pub orders: Vec<Order>,
}

impl Bookkeeping {
    /// `chance`, from 0 to 1, sets this agent apart from others that drain at the same time.
    pub fn new(instance: Instance, node: NodeIdentity, dry_run: bool, now: Time, chance: f64) -> Self {
        let plan = Plan { saved: Saved::new(&instance.id), wake: Some(now), ..Plan::default() };
        Self {
            picture: Picture::new(instance, node, now, chance),
            plan,
            watches: Vec::new(),
            situation: Situation::default(),
            dry_run,
            only_kubernetes: false,
        }
    }

    /// `chance`, from 0 to 1, spreads retries.
    pub fn observe(&mut self, observation: Observation, now: Time, chance: f64) {
        self.picture.observe(observation, &self.plan.saved, now, chance);
    }

    /// Takes over a plan that was made from the picture as it is now.
    pub fn adopt(&mut self, mut plan: Plan, now: Time) -> Work {
        self.picture.unrecorded.clear();
        for uid in plan.counted_pods.drain(..) {
            self.picture.stopped_pods.entry(uid).and_modify(|stopped| stopped.is_counted = true);
        }
        if self.only_kubernetes {
            plan.discovery = None;
            plan.actions.retain(Action::reads_only_kubernetes);
        }
        if plan.drain_changed {
            self.picture.forget_drain();
        }
        let leaving = |plan: &Plan| plan.saved.drain.as_ref().map(|drain| drain.leaving.is_some());
        let mut orders = Vec::from_iter((leaving(&plan) < leaving(&self.plan)).then_some(Order::Withdraw));
        orders.extend((leaving(&plan) == Some(true) && leaving(&self.plan) != Some(true)).then_some(Order::LeaveAgain));
        orders.extend((plan.discovery != self.plan.discovery).then(|| Order::Discover(plan.discovery.clone())));
        let mut calls = std::mem::take(&mut plan.actions);
        calls.retain(|action| !self.dry_run || action.only_reads());
        self.plan = plan;
        let (watches_to_stop, watches_to_start) = (self.stop_unused_watches(), self.start_new_watches());
        calls.iter().for_each(|action| self.picture.begin(action, now));
        let situation = self.situation(now);
        if std::mem::replace(&mut self.situation, situation) != self.situation {
            orders.insert(0, Order::Situation(self.situation.clone()));
        }
        let shared = calls.extract_if(.., |action| is_for_fleet(action));
        orders.extend(shared.map(|action| Order::Call(Box::new(action), self.other_instances())));
        Work { watches_to_stop, watches_to_start, calls, orders }
    }

    pub fn own_node(&self) -> Option<&Node> {
        let views = self.picture.views.iter().filter(|(query, _)| query.kind == Kind::Node);
        let mut nodes = views
            .filter_map(|(_, view)| view.objects.as_ref())
            .flat_map(BTreeMap::values)
            .filter_map(Node::from_object);
        nodes.find(|node| node.instance_id() == Some(&self.picture.instance.id))
    }

    fn situation(&self, now: Time) -> Situation {
        let (own, drain) = (self.own_node(), self.plan.saved.drain.as_ref());
        Situation {
            node: own.map(|node| (node.name.clone(), node.has_load_balancer_request)),
            can_lead: drain.is_some_and(|drain| {
                drain.finished.is_none() && drain.deadline.is_none_or(|at| now + LAST_SECONDS < at)
            }),
            has_hook: drain.is_some_and(|drain| drain.hook_heard.is_some()),
        }
    }

    /// Those of the Nodes that the drain has looked up, whose health in a target group it may need.
    fn other_instances(&self) -> Vec<String> {
        let answers = self.picture.calls.values().filter_map(|call| call.answer.as_ref());
        let nodes =
            answers.filter_map(|answer| if let Outcome::Node(node) = &answer.outcome { node.as_ref() } else { None });
        nodes
            .filter_map(|node| node.instance_id())
            .filter(|id| *id != self.picture.instance.id)
            .map(str::to_owned)
            .collect()
    }

    pub fn cannot_read_node(&self) -> bool {
        self.picture.views.iter().any(|(query, view)| query.kind == Kind::Node && view.error.is_some())
            || self.picture.calls.get(&Action::FindNode.key()).is_some_and(|call| call.error.is_some())
    }

    fn stop_unused_watches(&mut self) -> Vec<Vec<Query>> {
        let is_unused = |watch: &mut Vec<Query>| !watch.iter().any(|query| self.plan.queries.contains(query));
        let stopped: Vec<Vec<Query>> = self.watches.extract_if(.., is_unused).collect();
        stopped.iter().flatten().for_each(|query| _ = self.picture.views.remove(query));
        stopped
    }

    /// Queries that differ only in their values share one watch.
    fn start_new_watches(&mut self) -> Vec<Vec<Query>> {
        let mut by_shape: BTreeMap<_, Vec<Query>> = BTreeMap::new();
        for query in self.plan.queries.iter().filter(|query| !self.picture.views.contains_key(query)) {
            by_shape.entry(query.shape()).or_default().push(query.clone());
        }
        let started: Vec<Vec<Query>> = by_shape.into_values().collect();
        self.picture.views.extend(started.iter().flatten().map(|query| (query.clone(), View::default())));
        self.watches.extend(started.iter().cloned());
        started
    }

    /// Whether everything that the plan asked to know has been answered, or has failed.
    pub fn is_settled(&self) -> bool {
        let Picture { views, calls, discovery, .. } = &self.picture;
        views.values().all(|view| view.objects.is_some() || view.error.is_some())
            && calls.values().all(|call| !call.in_flight || call.error.is_some() || call.answer.is_some())
            && (self.plan.discovery.is_none() || discovery.as_ref().is_some_and(|(_, found)| found.error.is_some()))
    }

    pub fn has_call_in_flight(&self) -> bool {
        self.picture.calls.values().any(|call| call.in_flight)
    }
}
